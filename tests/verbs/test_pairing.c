/* Pairing over verbs, with both ends and any stranger in this process. No TCP socket is needed. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/own_fd.h"
#include "peer/verbs.h"
#include "peer/verbs_hosts.h"
#include "rig.h"
#include "shortage.h"
#include "transport/verbs/state.h"

#define SERVICE_PORT 6379
#define CLIENT_PORT 21000
#define FLOOD 150

struct party {
	struct pairing pairing;
	struct route route;
	struct end end;
	enum reason reason;
	bool started;
};

static struct party offer, claim;

static void paired(struct pairing *pairing, struct lane *lane, enum reason reason)
{
	struct party *party = container_of(pairing, struct party, pairing);

	party->end.lane = lane;
	party->reason = reason;
	party->end.done = true;
}

static void prepare(struct party *party, struct address client, struct address server)
{
	bool offers = party == &offer;

	client.port = CLIENT_PORT;
	server.port = SERVICE_PORT;
	*party = (struct party){
		.pairing = {.offers = offers,
			    .local = offers ? client : server,
			    .peer = offers ? server : client,
			    .leg = -1,
			    .route = &party->route,
			    .notify = rig_notify,
			    .owner = &party->end,
			    .done = paired},
		.route = {.via = VIA_VERBS,
			  .key_kind = KEY_SECRET,
			  .key = {7},
			  .buffer = RULE_UNSET,
			  .timeout = PATIENCE},
	};
}

static void prepare_both_at(struct address address)
{
	prepare(&offer, address, address);
	prepare(&claim, address, address);
}

static void prepare_both(void)
{
	prepare_both_at(rig_address("TEST_RDMA_ADDRESS"));
}

static int start_now(void *argument)
{
	struct party *party = argument;

	party->started = true;
	pairing_start(&party->pairing);
	return 0;
}

static void start(struct party *party)
{
	service_call(start_now, party);
}

static int read_setback(void *party)
{
	return (int)((struct party *)party)->pairing.setback;
}

static enum reason setback_of(struct party *party)
{
	return service_call(read_setback, party);
}

static int expire_now(void *argument)
{
	struct party *party = argument;

	if (party->started && !party->end.done) {
		party->pairing.deadline = 0;
		service_post(&party->pairing.job);
	}
	return 0;
}

static enum reason outcome_of(struct party *party)
{
	await(party->end.done);
	ck_assert_int_eq(party->end.lane != NULL, party->reason == REASON_NONE);
	return party->reason;
}

static enum reason expire(struct party *party)
{
	service_call(expire_now, party);
	return outcome_of(party);
}

static void expect_a_lane(void)
{
	ck_assert_int_eq(outcome_of(&offer), REASON_NONE);
	ck_assert_int_eq(outcome_of(&claim), REASON_NONE);
	rig_exchange(&offer.end, &claim.end, 40 * KIB);
	end_send_all(&claim.end, 1);
	end_recv_all(&offer.end, 1);
}

static void set_up(void)
{
	own_fd_claims_devices = true;
	ck_assert_int_eq(service_hold(), 0);
	prepare_both();
}

START_TEST(the_two_ends_find_each_other)
{
	if (_i & 1)
		prepare_both_at(rig_address("TEST_RDMA_ADDRESS6"));
	start(_i & 2 ? &claim : &offer);
	rig_pause(100 * MILLISECOND);
	start(_i & 2 ? &offer : &claim);
	expect_a_lane();
}

START_TEST(a_mismatch_is_reported_at_both_ends)
{
	if (_i)
		claim.pairing.local.port++;
	else
		claim.route.key[0]++;
	start(&offer);
	start(&claim);
	await(setback_of(&claim) == REASON_WRONG_KEY);
	ck_assert_int_eq(expire(&claim), REASON_WRONG_KEY);
	ck_assert_int_eq(expire(&offer), REASON_WRONG_KEY);
}

START_TEST(an_end_alone_hears_nothing)
{
	struct party *party = _i ? &claim : &offer;

	start(party);
	rig_pause(300 * MILLISECOND);
	ck_assert_int_eq(expire(party), REASON_PEER_SILENT);
	ck_assert_uint_eq(rig_pinned_memory(), 0);
}

START_TEST(an_address_without_a_device_is_not_tried)
{
	prepare_both_at(rig_parse_address("127.0.0.1"));
	start(&offer);
	start(&claim);
	ck_assert_int_eq(outcome_of(&offer), REASON_NO_DEVICE);
	ck_assert_int_eq(outcome_of(&claim), REASON_NO_DEVICE);
}

/* An offer only listens, so nothing is sent to this address. */
START_TEST(only_a_rule_opens_another_subnet)
{
	prepare(&offer, offer.pairing.local, rig_parse_address("203.0.113.1"));
	offer.route.names_peers = _i;
	start(&offer);
	setback_of(&offer);
	ck_assert_int_eq(expire(&offer), _i ? REASON_PEER_SILENT : REASON_OFF_SUBNET);
}

START_TEST(an_offer_waits_for_its_port)
{
	struct rig_listener squatter;
	struct end unused;

	rig_listen(&squatter, offer.pairing.local, &plain, &unused, 1);
	start(&offer);
	start(&claim);
	await(setback_of(&offer) == REASON_PORT_TAKEN);
	rig_stop_listening(&squatter);
	expect_a_lane();
}

/* A stranger is a set-up whose private data the test chooses. */
static struct stranger {
	struct end end;
	struct transcript transcript;
	bool knows_ticket;
	uint8_t recorded[VERBS_REPLY_EXTRA_BYTES];
	struct verbs_id listener, caller;
	bool talks_nonsense;
	_Atomic unsigned requests;
} stranger;

static void stranger_done(struct verbs_setup *setup, struct lane *lane, int error)
{
	struct end *end = container_of(setup, struct end, setup);

	end->lane = lane;
	end->error = error;
	end->done = true;
}

static void stranger_compose(struct verbs_setup *setup)
{
	stranger.transcript.ends = setup->ends;
	if (stranger.knows_ticket)
		proof_write_claim(&stranger.transcript, stranger.recorded);
	memcpy(setup->extra, stranger.recorded, sizeof(setup->extra));
}

static struct verbs_setup *stranger_setup(void)
{
	stranger.end = (struct end){.setup = verbs_pairing_setup(&claim.pairing)};
	stranger.end.setup.notify = NULL;
	stranger.end.setup.compose = stranger_compose;
	stranger.end.setup.done = stranger_done;
	return &stranger.end.setup;
}

static int stranger_connect(void *unused)
{
	union socket_address name;

	(void)unused;
	address_to_socket(&offer.pairing.local, &name);
	return verbs_connect(stranger_setup(), NULL, &name.any);
}

static int stranger_claims(void)
{
	ck_assert_int_eq(service_call(stranger_connect, NULL), 0);
	await(stranger.end.done);
	return stranger.end.error;
}

static void expect_refusal(enum reason reason)
{
	ck_assert_int_eq(stranger_claims(), -ECONNREFUSED);
	ck_assert_int_eq(proof_read_refusal(stranger.end.setup.extra), reason);
}

static void ignore_event(struct verbs_id *id, const struct rdma_cm_event *event)
{
	(void)id;
	(void)event;
}

/* The version is right, and there are no credits and no buffers. */
static void accept_with_nonsense(const struct rdma_cm_event *request)
{
	static const uint8_t reply[WIRE_HELLO_BYTES + VERBS_REPLY_EXTRA_BYTES] = {1};
	struct ibv_qp_init_attr queues = {.qp_type = IBV_QPT_RC, .cap = {1, 1, 1, 1, 0}};
	struct rdma_conn_param parameters = {
		.private_data = reply, .private_data_len = sizeof(reply), .responder_resources = 1};

	verbs_id_adopt(&stranger.caller, request, ignore_event);
	ck_assert_int_eq(rdma_create_qp(stranger.caller.cm, NULL, &queues), 0);
	ck_assert_int_eq(rdma_accept(stranger.caller.cm, &parameters), 0);
}

static void stranger_answers(struct verbs_id *id, const struct rdma_cm_event *event)
{
	struct verbs_ends ends;

	(void)id;
	if (stranger.requests)
		return;
	if (stranger.talks_nonsense)
		accept_with_nonsense(event);
	else if (stranger.recorded[0])
		verbs_accept(stranger_setup(), event);
	else
		verbs_read_request(event, &ends, stranger.recorded);
	stranger.requests++;
}

static int stranger_listen(void *unused)
{
	(void)unused;
	return verbs_pairing_bind(&offer.pairing, &stranger.listener, &offer.pairing.local,
				  stranger_answers) ||
	       rdma_listen(stranger.listener.cm, 1);
}

static int stranger_leave(void *unused)
{
	(void)unused;
	if (stranger.caller.cm)
		rdma_destroy_qp(stranger.caller.cm);
	verbs_id_close(&stranger.caller);
	verbs_id_close(&stranger.listener);
	return 0;
}

static void let_the_true_peer_claim(void)
{
	prepare(&claim, offer.pairing.local, offer.pairing.local);
	start(&claim);
	expect_a_lane();
}

START_TEST(a_relayed_claim_gets_nothing)
{
	ck_assert_int_eq(service_call(stranger_listen, NULL), 0);
	start(&claim);
	await(stranger.requests);
	expire(&claim);
	service_call(stranger_leave, NULL);
	start(&offer);
	expect_refusal(REASON_WRONG_KEY);
	let_the_true_peer_claim();
}

START_TEST(nonsense_is_not_taken_for_another_version)
{
	stranger.talks_nonsense = true;
	ck_assert_int_eq(service_call(stranger_listen, NULL), 0);
	start(&claim);
	ck_assert_int_eq(outcome_of(&claim), REASON_BAD_PEER);
	service_call(stranger_leave, NULL);
}

/* As if it could forge the addresses of a claim that it had seen. */
static void stranger_claims_with_a_ticket(void)
{
	ck_assert_int_eq(verbs_pairing_begin(&claim.pairing, &stranger.transcript), REASON_NONE);
	stranger.knows_ticket = true;
	ck_assert_int_eq(stranger_claims(), 0);
}

START_TEST(a_ticket_works_once_and_is_no_proof)
{
	uint8_t old_proof[PROOF_BYTES];

	start(&offer);
	stranger_claims_with_a_ticket();
	stranger.transcript.ends = stranger.end.setup.ends;
	proof_write_greeting(&stranger.transcript, old_proof);
	verbs_lane_greet(stranger.end.lane, old_proof);
	await(end_news(&stranger.end) & LANE_BROKEN);
	rig_destroy(&stranger.end);
	expect_refusal(REASON_WRONG_KEY);
	ck_assert(!offer.end.done);
	let_the_true_peer_claim();
}

START_TEST(a_replayed_reply_gets_nothing)
{
	start(&offer);
	stranger_claims_with_a_ticket();
	memcpy(stranger.recorded, stranger.end.setup.extra, sizeof(stranger.recorded));
	rig_destroy(&stranger.end);
	expire(&offer);

	stranger.knows_ticket = false;
	stranger.recorded[0] += _i;
	await(!service_call(stranger_listen, NULL));
	start(&claim);
	ck_assert_int_eq(outcome_of(&claim), _i ? REASON_PEER_VERSION : REASON_WRONG_KEY);
	await(stranger.end.done);
	if (stranger.end.lane) {
		await(end_news(&stranger.end) & LANE_BROKEN);
		ck_assert(!verbs_lane_greeting(stranger.end.lane, stranger.recorded));
	}
}

/* The offer's thread is the stranger's too, so the request is gone before it is looked at. */
static void withdraw(struct job *job)
{
	const struct verbs_lane *lane = stranger.end.setup.lane;

	/* siw does not survive a withdrawal that overtakes its accept. */
	if (lane && lane->iwarp) {
		service_post_at(job, clock_after(50 * MILLISECOND));
		return;
	}
	rig_pause(50 * MILLISECOND);
	verbs_cancel(&stranger.end.setup);
	rig_pause(50 * MILLISECOND);
	stranger.end.done = true;
}

static void compose_and_withdraw(struct verbs_setup *setup)
{
	static struct job job = {.run = withdraw};

	stranger_compose(setup);
	service_post(&job);
}

static int stranger_connect_briefly(void *unused)
{
	int error = stranger_connect(unused);

	stranger.end.setup.compose = compose_and_withdraw;
	return error;
}

START_TEST(a_withdrawn_claim_does_not_end_the_offer)
{
	start(&offer);
	stranger.knows_ticket = true;
	for (int i = 0; i < 5; i++) {
		verbs_pairing_begin(&claim.pairing, &stranger.transcript);
		ck_assert_int_eq(service_call(stranger_connect_briefly, NULL), 0);
		await(stranger.end.done);
		rig_destroy(&stranger.end);
	}
	let_the_true_peer_claim();
}

START_TEST(a_flood_of_claims_costs_no_memory)
{
	start(&offer);
	expect_refusal(REASON_PEER_VERSION);
	stranger.recorded[0] = 3;
	expect_refusal(REASON_PEER_VERSION);
	stranger.recorded[0] = 4;
	for (int i = 0; i < FLOOD; i++) {
		stranger.recorded[1] = (uint8_t)i;
		expect_refusal(REASON_WRONG_KEY);
	}
	await(rig_pinned_memory() == 0);
	let_the_true_peer_claim();
}

START_TEST(claims_that_never_prove_themselves_are_bounded)
{
	static struct end idlers[12];
	size_t alive = 0;

	start(&offer);
	for (size_t i = 0; i < ARRAY_SIZE(idlers); i++) {
		stranger_claims_with_a_ticket();
		idlers[i].lane = stranger.end.lane;
	}
	await(end_news(&idlers[ARRAY_SIZE(idlers) - 5]) & LANE_BROKEN);
	for (size_t i = 0; i < ARRAY_SIZE(idlers); i++)
		alive += !(end_news(&idlers[i]) & LANE_BROKEN);
	ck_assert_uint_eq(alive, 4);
	let_the_true_peer_claim();
	await(end_news(&idlers[ARRAY_SIZE(idlers) - 1]) & LANE_BROKEN);
}

/* An offer that keeps failing would soon make its host seem plain. */
static int forget_host(void *unused)
{
	(void)unused;
	verbs_host_paired(verbs_host(&claim.pairing.peer), NULL);
	return 0;
}

/* During the pairing. The end of a lane allocates too, if the peer's event comes in time. */
static bool was_refused;

/* Returns the reason of the end that failed first. */
static enum reason try_to_pair(void)
{
	prepare_both();
	service_call(forget_host, NULL);
	start(&offer);
	start(&claim);
	await((offer.end.done && (offer.reason || claim.end.done)) ||
	      (claim.end.done && claim.reason));
	enum reason reason = offer.end.done && offer.reason ? offer.reason : claim.reason;
	was_refused = shortage_has_refused();
	expire(&offer);
	expire(&claim);
	rig_destroy(&offer.end);
	rig_destroy(&claim.end);
	return reason;
}

static void expect_nothing_left(size_t descriptors)
{
	service_release();
	ck_assert(service_stop(clock_after(PATIENCE)));
	ck_assert_int_eq(service_hold(), 0);
	ck_assert_uint_eq(rig_descriptor_count(), descriptors);
	ck_assert_uint_eq(rig_pinned_memory(), 0);
}

static const enum reason reasons[] = {
	[RESOURCE_HEAP] = REASON_NO_MEMORY,
	[RESOURCE_PAGES] = REASON_NO_MEMORY,
	[RESOURCE_CHANNEL] = REASON_NO_DESCRIPTORS,
	[RESOURCE_COMPLETION_QUEUE] = REASON_NO_QUEUE_PAIR,
	[RESOURCE_DOMAIN] = REASON_NO_QUEUE_PAIR,
	[RESOURCE_QUEUE_PAIR] = REASON_NO_QUEUE_PAIR,
	[RESOURCE_REGISTRATION] = REASON_NO_LOCKED_MEMORY,
};

START_TEST(each_shortage_has_its_reason)
{
	size_t descriptors = rig_descriptor_count();

	for (int granted = 0;; granted++) {
		shortage_begin(_i, granted);
		enum reason reason = try_to_pair();
		shortage_end();
		if (!was_refused) {
			ck_assert_int_eq(reason, REASON_NONE);
			ck_assert_int_gt(granted, 0);
			break;
		}
		/* The first domain is the connection manager's, and all that it says is ENOMEM. */
		bool first_domain = _i == RESOURCE_DOMAIN && !granted;
		ck_assert_msg(reason == (first_domain ? REASON_NO_MEMORY : reasons[_i]),
			      "%s after %d calls", reason_name(reason), granted);
		expect_nothing_left(descriptors);
	}
}

START_TEST(running_out_of_descriptors_at_any_step)
{
	size_t descriptors = rig_descriptor_count();
	struct rlimit usual;
	enum reason reason;

	getrlimit(RLIMIT_NOFILE, &usual);
	int lowest = dup(0);
	close(lowest);
	for (rlim_t limit = lowest;; limit++) {
		setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit, usual.rlim_max});
		reason = try_to_pair();
		setrlimit(RLIMIT_NOFILE, &usual);
		expect_nothing_left(descriptors);
		if (!reason) {
			ck_assert_uint_gt(limit, lowest);
			break;
		}
		ck_assert_msg(reason == REASON_NO_DESCRIPTORS, "%s with %d to spare",
			      reason_name(reason), (int)limit - lowest);
	}
}

static void on_peer(const char *command)
{
	char line[256];

	snprintf(line, sizeof(line), "$TEST_ON_PEER '%s'", command);
	/* NOLINTNEXTLINE(cert-env33-c): the commands are constants. */
	ck_assert_int_eq(system(line), 0);
}

static void drop_rdma_at_the_peer(void)
{
	on_peer("nft \"add table inet silent; "
		"add chain inet silent in { type filter hook input priority 0; }; "
		"add rule inet silent in udp dport 4791 drop; "
		"add rule inet silent in iif eth0 tcp flags syn drop\"");
}

static void restore_the_peer(void)
{
	on_peer("nft delete table inet silent");
}

START_TEST(a_silent_host_is_remembered)
{
	struct address here = claim.pairing.local;

	for (int attempt = 0; attempt < 2; attempt++) {
		prepare(&claim, rig_address("TEST_PEER_ADDRESS"), here);
		start(&claim);
		await(rig_pinned_memory() > 0);
		rig_pause(700 * MILLISECOND);
		ck_assert(!claim.end.done);
		ck_assert_int_eq(expire(&claim), REASON_PEER_SILENT);
	}
	prepare(&claim, rig_address("TEST_PEER_ADDRESS"), here);
	start(&claim);
	setback_of(&claim);
	ck_assert(claim.end.done);
	ck_assert_int_eq(claim.reason, REASON_PEER_SILENT);
}

static TCase *add_case(Suite *suite, const char *name)
{
	TCase *added = rig_add_case(suite, name);

	tcase_add_checked_fixture(added, set_up, NULL);
	return added;
}

Suite *test_suite(void)
{
	Suite *suite = suite_create("verbs pairing");
	TCase *peers = add_case(suite, "peers");
	TCase *strangers = add_case(suite, "strangers");
	TCase *shortages = add_case(suite, "shortages");
	TCase *lab = add_case(suite, "lab");

	tcase_add_loop_test(peers, the_two_ends_find_each_other, 0, 4);
	tcase_add_loop_test(peers, a_mismatch_is_reported_at_both_ends, 0, 2);
	tcase_add_loop_test(peers, an_end_alone_hears_nothing, 0, 2);
	tcase_add_test(peers, an_address_without_a_device_is_not_tried);
	tcase_add_loop_test(peers, only_a_rule_opens_another_subnet, 0, 2);
	tcase_add_test(peers, an_offer_waits_for_its_port);
	tcase_add_test(strangers, a_relayed_claim_gets_nothing);
	tcase_add_test(strangers, nonsense_is_not_taken_for_another_version);
	tcase_add_test(strangers, a_ticket_works_once_and_is_no_proof);
	tcase_add_loop_test(strangers, a_replayed_reply_gets_nothing, 0, 2);
	tcase_add_test(strangers, a_withdrawn_claim_does_not_end_the_offer);
	tcase_add_test(strangers, a_flood_of_claims_costs_no_memory);
	tcase_add_test(strangers, claims_that_never_prove_themselves_are_bounded);
	tcase_add_loop_test(shortages, each_shortage_has_its_reason, 0, ARRAY_SIZE(reasons));
	tcase_add_test(shortages, running_out_of_descriptors_at_any_step);
	tcase_set_tags(lab, "lab");
	tcase_add_unchecked_fixture(lab, drop_rdma_at_the_peer, restore_the_peer);
	tcase_add_test(lab, a_silent_host_is_remembered);
	return suite;
}
