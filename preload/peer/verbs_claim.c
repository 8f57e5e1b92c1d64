/*
 * The claiming end. It is rejected until the offer listens, and tries again each time. A try is a
 * request, which a reply, a rejection or silence answers, and then a trial of full-sized packets.
 *
 * Silence or an error on one path to the peer moves on to the next, if there is one.
 */
#include "base/clock.h"
#include "base/heap.h"
#include "peer/verbs.h"
#include "peer/verbs_paths.h"

/* A host with RDMA rejects a request at once. One that lets it wait this long has none. */
#define SILENCE (500 * MILLISECOND)
/*
 * Among several paths, one gets this part of the lane's patience, 250 ms, and more each time round.
 */
#define PATH_SHARE 8
/* A trial gets this part of the patience: 400 ms as a rule. */
#define TRIAL_SHARE 5
/* After 1.9 s the device gives up first, and that says nothing about the size of packets. */
#define LONGEST_TRIAL (1200 * MILLISECOND)
#define LONG_PAUSE (256 * MILLISECOND)
/* The only claim to a host that seems plain waits this long, for an offer to be there. */
#define LONE_CLAIM_DELAY (100 * MILLISECOND)

struct claim {
	struct pairing *pairing;
	struct class_preference preference;
	bool is_lone;
	unsigned paths_left; /* how many have been given up */
	bool was_rejected, met_an_offer;

	/* The present try. */
	struct verbs_paths paths;
	const struct verbs_path *path;
	unsigned turn;
	struct verbs_id id; /* until the request takes it */
	struct verbs_try try;
	uint64_t due;		   /* when it is given up, or before a try when that starts */
	uint64_t unanswered_since; /* 0 if no request is out */
};

static struct verbs_host *host_of(const struct claim *claim)
{
	return verbs_host(&claim->pairing->peer);
}

static void wait_until_due(struct claim *claim)
{
	struct pairing *pairing = claim->pairing;

	if (claim->due < pairing->deadline)
		service_post_at(&pairing->job, claim->due);
}

static void end_try(struct claim *claim)
{
	verbs_id_close(&claim->id);
	verbs_try_end(&claim->try);
	claim->due = 0;
}

static void try_again_now(struct claim *claim)
{
	end_try(claim);
	service_post(&claim->pairing->job);
}

/* Moves on to the next path, unless each has failed at once. */
static void leave_path(struct claim *claim, enum reason reason)
{
	bool timed_out = claim->due && !clock_until(claim->due);

	/* Many connections may find the same path dead. */
	host_of(claim)->turn = claim->turn + 1;
	if (++claim->paths_left >= claim->paths.count && !timed_out)
		pairing_fail(claim->pairing, reason);
	else
		try_again_now(claim);
}

static void try_again_later(struct claim *claim)
{
	end_try(claim);
	pairing_retry(claim->pairing);
}

static void fail_try(struct claim *claim, enum reason reason)
{
	if (reason == REASON_NO_DEVICE || reason == REASON_PEER_SILENT)
		leave_path(claim, reason);
	else if (reason == REASON_PORT_TAKEN) /* iWARP chose a source port that TCP has */
		try_again_later(claim);
	else
		pairing_fail(claim->pairing, reason);
}

static void judge_trial(struct claim *claim)
{
	struct lane *lane = claim->try.lane;
	uint8_t greeting[PROOF_BYTES];

	lane->ops->refresh(lane);
	enum verbs_trial trial = verbs_lane_trial(lane);
	if (trial == VERBS_TRIAL_PASSED) {
		verbs_host_carried(host_of(claim), lane->ops->fabric(lane).mtu);
		proof_write_greeting(&claim->try.transcript, greeting);
		verbs_lane_greet(lane, greeting);
		verbs_try_succeed(&claim->try);
		return;
	}
	if (trial == VERBS_TRIAL_SMALL_PASSED && claim->due == FOREVER)
		claim->due = clock_after(
			size_min(claim->try.setup.patience / TRIAL_SHARE, LONGEST_TRIAL));
	if (!clock_until(claim->due)) {
		verbs_host_dropped(host_of(claim), lane->ops->fabric(lane).mtu);
		claim->pairing->setback = REASON_LARGE_PACKETS;
		try_again_now(claim);
	} else if (lane->ops->news(lane) & LANE_BROKEN) {
		try_again_later(claim);
	} else {
		wait_until_due(claim);
	}
}

static void take_reply(struct claim *claim, struct lane *lane)
{
	claim->try.lane = lane;
	claim->met_an_offer = true;
	claim->try.transcript.ends = claim->try.setup.ends;
	enum reason reason = proof_check_reply(&claim->try.transcript, claim->try.setup.extra);
	if (reason) {
		pairing_fail(claim->pairing, reason);
		return;
	}
	verbs_host_paired(host_of(claim), &claim->try.transcript.others);
	claim->due = FOREVER;
	verbs_lane_begin_trial(lane);
	judge_trial(claim);
}

/* A refusal is not final: the port may still belong to the offer of another connection. */
static void take_rejection(struct claim *claim)
{
	struct pairing *pairing = claim->pairing;
	enum reason reason = proof_read_refusal(claim->try.setup.extra);
	struct class_preference preference;
	bool asks_for_class =
		proof_check_preference(&claim->try.transcript, claim->try.setup.extra, &preference);

	claim->was_rejected = true;
	claim->met_an_offer |= reason || asks_for_class;
	if (asks_for_class) {
		if (preference.source > claim->preference.source)
			claim->preference = preference;
		try_again_now(claim);
		return;
	}
	if (reason)
		pairing->setback = reason;
	if (claim->is_lone) {
		pairing_fail(pairing, pairing->setback);
		return;
	}
	/* Each claim costs a queue pair, so the pauses grow twice as fast as is usual. */
	if (pairing->backoff < LONG_PAUSE)
		pairing->backoff *= 2;
	try_again_later(claim);
}

static void connected(struct verbs_setup *setup, struct lane *lane, int error)
{
	struct claim *claim = container_of(setup, struct claim, try.setup);
	/* On iWARP, this is how a request may end that meets a listener as it closes. */
	bool was_dropped = claim->unanswered_since && claim->paths.count == 1 && !setup->shortage &&
			   (error == -EINVAL || error == -ETIMEDOUT);

	if (lane || error == -ECONNREFUSED)
		claim->unanswered_since = 0;
	if (lane)
		take_reply(claim, lane);
	else if (error == -ECONNREFUSED)
		take_rejection(claim);
	else if (was_dropped)
		try_again_later(claim);
	else
		fail_try(claim, verbs_pairing_reason(error, setup->shortage));
}

static void compose_claim(struct verbs_setup *setup)
{
	struct claim *claim = container_of(setup, struct claim, try.setup);

	claim->try.transcript.ends = setup->ends;
	proof_write_claim(&claim->try.transcript, setup->extra);
	if (!claim->unanswered_since)
		claim->unanswered_since = clock_now();
}

static void send_request(struct claim *claim)
{
	struct verbs_setup *setup = &claim->try.setup;
	union socket_address offer;

	*setup = verbs_pairing_setup(claim->pairing);
	setup->settings.traffic_class = claim->preference.value;
	setup->settings.mtu = verbs_host_mtu(host_of(claim));
	setup->compose = compose_claim;
	setup->done = connected;
	claim->due = claim->paths.count == 1
			     ? FOREVER
			     : clock_after(setup->patience / PATH_SHARE *
					   (1 + claim->paths_left / claim->paths.count));
	address_to_socket(&claim->path->to, &offer);

	int error = verbs_connect(setup, &claim->id, &offer.any);
	if (error)
		connected(setup, NULL, error);
	else
		wait_until_due(claim);
}

static void begin_try(struct claim *claim)
{
	struct pairing *pairing = claim->pairing;
	const struct verbs_host *host = host_of(claim);
	enum reason reason = verbs_host_refusal(host);

	if (!reason)
		reason = verbs_pairing_begin(pairing, &claim->try.transcript);
	if (reason) {
		pairing_fail(pairing, reason);
		return;
	}
	verbs_list_paths(pairing, host, &claim->paths);
	claim->turn = host->turn;
	claim->path = &claim->paths.all[claim->turn % claim->paths.count];
	claim->due = 0;
	reason = verbs_pairing_bind(pairing, &claim->id, &claim->path->from, NULL);
	if (reason)
		fail_try(claim, reason);
	else
		send_request(claim);
}

static struct claim *begin(struct pairing *pairing)
{
	struct claim *claim = pairing->state = heap_take(sizeof(*claim));
	const struct verbs_host *host = verbs_host(&pairing->peer);

	if (!claim)
		return NULL;
	claim->pairing = pairing;
	claim->preference = verbs_pairing_class(pairing);
	claim->is_lone = verbs_host_seems_plain(host);
	if (claim->is_lone && !verbs_host_refusal(host))
		claim->due = clock_after(LONE_CLAIM_DELAY);
	return claim;
}

static void step(struct pairing *pairing)
{
	struct claim *claim = pairing->state ? pairing->state : begin(pairing);

	if (!claim)
		pairing_fail(pairing, REASON_NO_MEMORY);
	else if (claim->try.lane)
		judge_trial(claim);
	else if (clock_until(claim->due))
		wait_until_due(claim);
	else if (claim->try.setup.id.cm)
		leave_path(claim, REASON_PEER_SILENT);
	else
		begin_try(claim);
}

static void release(struct pairing *pairing, enum reason outcome)
{
	struct claim *claim = pairing->state;

	if (outcome == REASON_PEER_SILENT && !claim->met_an_offer) {
		if (claim->was_rejected)
			verbs_host_only_rejected(host_of(claim));
		else if (claim->unanswered_since &&
			 clock_now() - claim->unanswered_since >= SILENCE)
			verbs_host_was_silent(host_of(claim));
	}
	end_try(claim);
}

const struct pairing_method verbs_claim = {.step = step, .release = release};
