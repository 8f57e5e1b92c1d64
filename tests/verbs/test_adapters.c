/* What only a real adapter would bring about. It runs behind strict_adapter.c. */
#include <net/if.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/own_fd.h"
#include "cm/acm.h"
#include "rig.h"
#include "rsocket/common/name.h"
#include "transport/verbs/state.h"

#define NOBODY 65534

static struct end a, b;

START_TEST(a_device_that_has_gone_leaves_no_descriptor)
{
	size_t descriptors = rig_descriptor_count();

	own_fd_claims_devices = true;
	rig_pair(&a, &b, &recoverable);
	setenv("TEST_STRICT", "gone", 1);
	rig_destroy(&a);
	rig_destroy(&b);
	ck_assert(service_stop(clock_after(PATIENCE)));
	ck_assert_uint_eq(rig_descriptor_count(), descriptors);
}

START_TEST(our_thread_never_waits_for_ibacm)
{
	char folder[] = "/tmp/acm-XXXXXX";
	struct sockaddr_un name = {.sun_family = AF_UNIX};
	int mute = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);

	acm_run_directory = mkdtemp(folder);
	stpcpy(stpcpy(name.sun_path, folder), "/ibacm.sock");
	ck_assert(!bind(mute, (struct sockaddr *)&name, sizeof(name)) && !listen(mute, 1));
	setenv("TEST_STRICT", "infiniband", 1);
	rig_pair(&a, &b, &recoverable);
	ck_assert_int_eq(accept(mute, NULL, NULL), -1);
	unlink(name.sun_path);
	rmdir(folder);
}

START_TEST(an_old_kernel_is_guarded_against_fork)
{
	rig_pair(&a, &b, &recoverable);
	ck_assert_int_eq(ibv_is_fork_initialized(), IBV_FORK_ENABLED);
}

/* The limit falls in the completion queue, in the queue pair, and in the rings. */
START_TEST(queues_that_cannot_be_locked_are_named)
{
	const rlim_t limits[] = {0, 4 * KIB, 36 * KIB, 48 * KIB};
	struct address nobody = rig_address("TEST_RDMA_ADDRESS");

	nobody.port = 1;
	ck_assert_int_eq(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){limits[_i], limits[_i]}), 0);
	ck_assert(geteuid() || !setuid(NOBODY));
	ck_assert_int_lt(rig_connect(&a, &nobody, &recoverable), 0);
	ck_assert_int_eq(a.setup.shortage, VERBS_SHORT_OF_LOCKED_MEMORY);
}

START_TEST(a_dead_path_shows_whatever_the_device_does)
{
	rig_pair(&a, &b, &recoverable);
	struct verbs_lane *lane = verbs_lane_of(a.lane);

	verbs_watch_init(lane, 200 * MILLISECOND);
	end_send_all(&a, 1);
	end_recv_all(&b, 1);
	await(lane->watch.rests);
	ck_assert_uint_eq(end_news(&a), 0);
	ibv_modify_qp(verbs_lane_of(b.lane)->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RESET},
		      IBV_QP_STATE);
	end_send_all(&a, 1);
	await(end_news(&a) == LANE_BROKEN);
	ck_assert_str_eq(lane->failure, "its path answers nothing");
}

START_TEST(a_smaller_inline_size_is_heeded)
{
	setenv("TEST_STRICT", "hns", 1);
	rig_pair(&a, &b, _i ? &recoverable : &plain);
	ck_assert_uint_eq(a.setup.settings.inline_bytes, 32);
	rig_exchange(&a, &b, 200 * KIB);
}

START_TEST(a_probe_names_a_key)
{
	rig_pair(&a, &b, _i ? &recoverable : &plain);
	const struct verbs_lane *lane = verbs_lane_of(a.lane);

	a.lane->ops->keep_alive(a.lane, MILLISECOND);
	await(lane->queue.marks_done > 1 || end_news(&a));
	ck_assert_uint_eq(end_news(&a), 0);
}

static struct ibv_context_ops provider;
static _Atomic unsigned doorbells, requests;

static int count_sends(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **refused)
{
	bool counts = qp == verbs_lane_of(a.lane)->qp;

	doorbells += counts;
	for (const struct ibv_send_wr *request = first; request; request = request->next)
		requests += counts;
	return provider.post_send(qp, first, refused);
}

START_TEST(the_end_of_the_ring_costs_no_doorbell)
{
	rig_pair(&a, &b, &plain);
	struct ibv_context_ops *operations = &verbs_lane_of(a.lane)->qp->context->ops;

	end_send_all(&a, 100 * KIB);
	end_recv_all(&b, 100 * KIB);
	await(end_released(&a) >= 64 * KIB && verbs_lane_of(a.lane)->out.granted > 128 * KIB);
	provider = *operations;
	operations->post_send = count_sends;
	ck_assert_int_eq(end_send(&a, 64 * KIB), 64 * KIB);
	ck_assert_uint_eq(requests, 3);
	ck_assert_uint_eq(doorbells, 2);
	end_recv_all(&b, 64 * KIB);
}

START_TEST(a_slow_destroy_holds_up_nothing_else)
{
	static char words[] = "TEST_STRICT=slow";
	struct end c, d;

	rig_pair(&a, &b, &recoverable);
	size_t pinned = rig_pinned_memory();
	putenv(words);
	a.lane->ops->abandon(a.lane);
	await(!verbs_lane_of(a.lane)->qp);
	if (_i)
		rig_destroy(&a);
	rig_pair(&c, &d, &recoverable);
	rig_exchange(&c, &d, KIB);
	ck_assert_uint_ge(rig_pinned_memory(), pinned);
	*strchr(words, 's') = 0;
	await(end_news(&b) & LANE_BROKEN);
	for (struct end **end = (struct end *[]){&a, &b, &c, &d, NULL}; *end; end++)
		rig_destroy(*end);
	await(rig_pinned_memory() == 0);
}

START_TEST(no_poll_runs_beside_a_destroy_on_iwarp)
{
	struct end c, d;

	rig_pair(&a, &b, &recoverable);
	rig_pair(&c, &d, &recoverable);
	struct verbs_lane *lane = verbs_lane_of(a.lane);
	lane->cm->verbs->device->transport_type = IBV_TRANSPORT_IWARP;
	setenv("TEST_STRICT", "unlocked", 1);
	a.lane->ops->abandon(a.lane);
	await((a.lane->ops->refresh(a.lane), end_news(&b) & LANE_BROKEN));
	rig_exchange(&c, &d, KIB);
}

/* A datagram's source GID is the one of this interface. Both have the source address. */
START_TEST(the_route_names_the_interface)
{
	struct address source = rig_address(_i ? "TEST_RDMA_ADDRESS6" : "TEST_RDMA_ADDRESS");
	struct address near = rig_address(_i ? "TEST_PEER_ADDRESS6" : "TEST_PEER_ADDRESS");
	struct address far = rig_parse_address(_i ? "2001:db8:1::9" : "198.18.0.9");

	/* NOLINTBEGIN(cert-env33-c): the commands are constants. */
	int failed = system("set -e; ip link add twin up type dummy;"
			    "ip address add $TEST_RDMA_ADDRESS/32 dev twin;"
			    "ip address add $TEST_RDMA_ADDRESS6/128 dev twin nodad;"
			    "ip route add 198.18.0.0/24 dev twin;"
			    "ip route add 2001:db8:1::/64 dev twin");
	unsigned twin = if_nametoindex("twin");
	uint32_t to_far = address_interface(&source, &far);
	uint32_t to_near = address_interface(&source, &near);
	ck_assert(!system("ip link delete twin"));
	/* NOLINTEND(cert-env33-c) */
	ck_assert(!failed);
	ck_assert_uint_eq(to_far, twin);
	ck_assert_uint_eq(to_near, if_nametoindex("eth0"));
}

Suite *test_suite(void)
{
	Suite *suite = suite_create("adapters");
	TCase *all = rig_add_case(suite, "all");

	tcase_add_test(all, a_device_that_has_gone_leaves_no_descriptor);
	tcase_add_test(all, our_thread_never_waits_for_ibacm);
	tcase_add_test(all, an_old_kernel_is_guarded_against_fork);
	tcase_add_loop_test(all, queues_that_cannot_be_locked_are_named, 0, 4);
	tcase_add_test(all, a_dead_path_shows_whatever_the_device_does);
	tcase_add_loop_test(all, a_smaller_inline_size_is_heeded, 0, 2);
	tcase_add_loop_test(all, a_probe_names_a_key, 0, 2);
	tcase_add_test(all, the_end_of_the_ring_costs_no_doorbell);
	tcase_add_loop_test(all, a_slow_destroy_holds_up_nothing_else, 0, 2);
	tcase_add_test(all, no_poll_runs_beside_a_destroy_on_iwarp);
	tcase_add_loop_test(all, the_route_names_the_interface, 0, 2);
	return suite;
}
