/* Two of our own lanes, end to end. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/own_fd.h"
#include "rig.h"
#include "transport/verbs/state.h"

#define NOBODY 65534
#define LANES_IN_BUDGET 200

#ifdef __SANITIZE_THREAD__
#define IS_UNDER_TSAN true
#else
#define IS_UNDER_TSAN false
#endif
#define COMPLETION_BYTES 64

static struct end a, b;

static const struct verbs_settings kinds[] = {
	{0},
	{.recoverable = true},
	{.send_queue = 1, .recv_queue = 1, .inline_bytes = 1, .send_buffer = 1, .recv_buffer = 1},
	{.recoverable = true, .inline_bytes = 1, .send_buffer = 1, .recv_buffer = 1},
};

static void tell(struct end *end, enum lane_note note, uint64_t value)
{
	end->lane->ops->tell(end->lane, note, value);
}

static bool delivered(struct end *end)
{
	return end->lane->ops->delivered(end->lane);
}

static void check_kept(struct end *end)
{
	for (uint64_t position = end_released(end); position < end->sent;) {
		struct iovec run = end->lane->ops->kept(end->lane, position);

		ck_assert_uint_gt(run.iov_len, 0);
		pattern_check(run.iov_base, run.iov_len, position);
		position += run.iov_len;
	}
	ck_assert_uint_eq(end->lane->ops->kept(end->lane, end->sent).iov_len, 0);
}

START_TEST(streams_arrive_intact)
{
	rig_pair(&a, &b, &kinds[_i]);
	rig_exchange(&a, &b, 1024 * KIB);
	ck_assert_uint_eq(end_news(&a) | end_news(&b), 0);
}

START_TEST(ends_may_differ_in_size)
{
	rig_pair_at(rig_address("TEST_RDMA_ADDRESS6"), &a, &b, &kinds[_i], &kinds[_i + 2]);
	rig_exchange(&a, &b, 512 * KIB);
	ck_assert_uint_eq(end_news(&a) | end_news(&b), 0);
}

static void *write_a_stream(void *end)
{
	for (size_t size = 1; size < 300 * KIB; size += size / 8 + 1)
		end_send_all(end, size);
	tell(end, LANE_NOTE_END, 0);
	return NULL;
}

static void *read_a_stream(void *end)
{
	struct lane_status status;

	do {
		await((status = end_status(end, 0, false)).news ||
		      status.arrived > status.consumed);
		end_recv_all(end, status.arrived - status.consumed);
	} while (!status.news);
	return NULL;
}

START_TEST(each_direction_has_its_own_threads)
{
	pthread_t threads[4];

	rig_pair(&a, &b, &kinds[_i]);
	rig_exchange(&a, &b, 1);
	for (int i = 0; i < 4; i++)
		pthread_create(&threads[i], NULL, i < 2 ? write_a_stream : read_a_stream,
			       i % 2 ? &a : &b);
	for (int i = 0; i < 4; i++)
		pthread_join(threads[i], NULL);
	ck_assert_uint_eq(b.received, a.sent);
	ck_assert_uint_eq(a.received, b.sent);
}

START_TEST(both_ends_learn_both_names)
{
	rig_pair(&a, &b, &plain);
	ck_assert_mem_eq(&a.setup.local, &b.setup.peer, sizeof(struct sockaddr_in));
	ck_assert_mem_eq(&a.setup.peer, &b.setup.local, sizeof(struct sockaddr_in));
	ck_assert_mem_eq(&a.setup.ends, &b.setup.ends, sizeof(a.setup.ends));
	struct ibv_device_attr device;
	ck_assert_int_eq(ibv_query_device(verbs_lane_of(a.lane)->qp->context, &device), 0);
	ck_assert_uint_eq(a.setup.settings.send_queue, size_min(device.max_qp_wr, 384));
}

START_TEST(connections_are_refused)
{
	struct rig_listener listener;

	rig_listen(&listener, rig_address("TEST_RDMA_ADDRESS"), &plain, &b, 1);
	ck_assert_int_eq(rig_connect(&a, &listener.address, &recoverable), -ECONNREFUSED);
	ck_assert_int_eq(listener.refusal, -EPROTO);
	rig_stop_listening(&listener);
	ck_assert_int_eq(rig_connect(&a, &listener.address, &plain), -ECONNREFUSED);
}

START_TEST(peeking_and_discarding)
{
	rig_pair(&a, &b, &plain);
	ck_assert_int_eq(end_recv(&b, 1, 0), -EAGAIN);
	end_send_all(&a, 100);
	await(end_status(&b, 0, false).arrived == 100);
	ck_assert_int_eq(end_recv(&b, 200, MSG_PEEK), 100);
	ck_assert_int_eq(end_recv(&b, 30, MSG_TRUNC), 30);
	ck_assert_uint_eq(end_status(&b, 0, false).consumed, 30);
	ck_assert_int_eq(end_recv(&b, 200, 0), 70);
}

START_TEST(tiny_unread_sends_do_not_stall)
{
	rig_pair(&a, &b, &kinds[_i]);
	for (int i = 0; i < 5000; i++)
		end_send_all(&a, 1);
	await(end_status(&b, 0, false).arrived == 5000);
	end_recv_all(&b, 5000);
}

START_TEST(a_record_is_sent_whole_or_refused)
{
	/* No ring's size is a multiple of these, so each wrap falls inside a send. */
	const ssize_t size = _i & 2 ? 24001 : 1021;
	struct verbs_settings settings = {
		.recoverable = true, .send_queue = _i & 1, .recv_queue = _i & 1};

	rig_pair(&a, &b, &settings);
	while (a.sent < 2048 * KIB) {
		ssize_t sent = end_send(&a, size);

		if (sent == size)
			continue;
		ck_assert_int_eq(sent, -EAGAIN);
		end_recv_all(&b, a.sent - b.received);
		await(end_status(&a, POLLOUT, true).writable);
	}
}

START_TEST(an_empty_lane_takes_what_tcp_would)
{
	const size_t size = 32 * KIB;

	rig_pair(&a, &b, &recoverable);
	for (size_t used = 1; used < 100 * KIB; used += used / 2 + 1) {
		ck_assert_int_eq(end_send(&a, size), size);
		end_send_all(&a, used % size);
		end_recv_all(&b, a.sent - b.received);
		await(a.sent - end_released(&a) < 4 * KIB);
	}
}

__attribute__((no_sanitize("thread"))) static bool device_has_written(const volatile char *at,
								      uint8_t expected)
{
	return (uint8_t)*at == expected;
}

/* With its lock held the writer's lane can do nothing, as if its process were stopped. */
START_TEST(accepted_bytes_need_no_more_of_the_writer)
{
	rig_pair(&a, &b, &kinds[_i]);
	struct verbs_lane *writer = verbs_lane_of(a.lane), *reader = verbs_lane_of(b.lane);

	for (int i = 0; i < 1000 && end_send(&a, 40) > 0; i++)
		continue;
	lock_acquire(&writer->lock);
	const struct ring *ring = &reader->in.ring;
	for (uint64_t position = 0; position < a.sent; position++) {
		uint8_t expected;

		pattern_fill(&expected, 1, position);
		await(device_has_written(ring_run(ring, position).bytes, expected));
	}
	lock_release(&writer->lock);
	end_recv_all(&b, a.sent);
}

START_TEST(a_reader_that_keeps_up_leaves_little_kept)
{
	rig_pair(&a, &b, &recoverable);
	for (size_t size = 1; size < 200 * KIB; size += size / 2 + 1) {
		end_send_all(&a, size);
		end_recv_all(&b, size);
		await(a.sent - end_released(&a) < 4 * KIB);
	}
}

START_TEST(a_roomy_end_and_a_lean_one_agree)
{
	struct verbs_settings lean = {.recoverable = true, .send_buffer = 1, .recv_buffer = 1};

	rig_pair_at(rig_address("TEST_RDMA_ADDRESS"), &a, &b, &lean, &recoverable);
	ck_assert_uint_eq(verbs_lane_of(b.lane)->in.ring.capacity, 16 * KIB);
	rig_exchange(&a, &b, 200 * KIB);
}

static bool is_left_out_of_core_files(const void *address)
{
	FILE *maps = fopen("/proc/self/smaps", "re");
	bool is_inside = false, is_left_out = false;
	char line[512], *rest;

	ck_assert_ptr_nonnull(maps);
	while (fgets(line, sizeof(line), maps)) {
		uintptr_t from = strtoul(line, &rest, 16);

		if (*rest == '-')
			is_inside = (uintptr_t)address - from < strtoul(rest + 1, NULL, 16) - from;
		else if (is_inside && strstr(line, "VmFlags:"))
			is_left_out = strstr(line, " dd");
	}
	fclose(maps);
	return is_left_out;
}

START_TEST(rings_stay_out_of_core_files)
{
	rig_pair(&a, &b, &kinds[_i]);
	end_send_all(&a, 100 * KIB);
	ck_assert(is_left_out_of_core_files(verbs_lane_of(a.lane)->memory.area.bytes));
	ck_assert(
		is_left_out_of_core_files(ring_run(&verbs_lane_of(b.lane)->in.ring, a.sent).bytes));
	ck_assert(!is_left_out_of_core_files(&a));
}

START_TEST(a_round_trip_costs_one_request_each_way)
{
	const uint64_t trips = 300;

	rig_pair(&a, &b, &kinds[_i]);
	for (uint64_t i = 0; i < trips; i++) {
		end_send_all(&a, 16);
		await(end_recv(&b, 16, 0) == 16);
		end_send_all(&b, 16);
		await(end_recv(&a, 16, 0) == 16);
	}
	const struct verbs_lane *lane = verbs_lane_of(a.lane);
	/*
	 * A plain lane returns credits in messages of their own. On iWARP a message is a request.
	 */
	uint64_t returns = lane->settings.recoverable ? 1 : trips / (lane->in.credits / 2);
	ck_assert_uint_le(lane->queue.requests, (trips << lane->iwarp) + returns);
	ck_assert_uint_le(lane->queue.marks_made, trips / 20);
}

/* As the strict adapter's do. */
static bool queues_lock_memory(void)
{
	return rig_device_is("strict");
}

START_TEST(rings_grow_for_a_reader_that_does_nothing)
{
	const size_t limit = _i ? 128 * KIB : 256 * KIB;
	struct verbs_settings settings = recoverable;

	settings.send_buffer = settings.recv_buffer = _i ? 200000 : 0;
	rig_pair(&a, &b, &settings);
	size_t first = verbs_memory_size(verbs_lane_of(a.lane)) / KIB;
	ck_assert_uint_le(first, 136);
	size_t queues = queues_lock_memory() ? rig_pinned_memory() - 2 * first : 0;
	ck_assert_uint_eq(rig_pinned_memory() - queues, 2 * first);
	end_send_all(&a, limit);
	await(end_status(&b, 0, false).arrived == limit);
	ck_assert_int_eq(end_send(&a, 1), -EAGAIN);
	ck_assert(!end_status(&a, POLLOUT, true).writable);
	ck_assert_uint_eq(rig_pinned_memory() - queues, 2 * (first + limit / KIB));
	ck_assert_uint_eq(end_released(&a), 0);
	check_kept(&a);

	end_recv_all(&b, limit - 1);
	await(end_status(&a, POLLOUT, true).writable);
	ck_assert_uint_lt(end_released(&a), limit);
	end_send_all(&a, limit / 2);
	check_kept(&a);
	end_recv_all(&b, limit / 2 + 1);
}

static void become_an_ordinary_user(size_t locked_memory)
{
	ck_assert_int_eq(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){locked_memory, locked_memory}),
			 0);
	if (!getuid())
		ck_assert_int_eq(setuid(NOBODY), 0);
}

/* In the first run the sender cannot grow, and in the second only the receiver. */
START_TEST(a_lane_that_cannot_grow_is_cramped)
{
	become_an_ordinary_user(_i ? 500 * KIB : 250 * KIB);
	rig_pair(&a, &b, &recoverable);
	ck_assert_int_eq(end_send(&a, 100 * KIB), LEAST_RING_BYTES);
	await(end_news(&a) == LANE_CRAMPED);
	end_recv_all(&b, a.sent);
	rig_exchange(&a, &b, 200 * KIB);
}

START_TEST(notes_follow_the_bytes_before_them)
{
	rig_pair(&a, &b, &recoverable);
	ck_assert(delivered(&a));
	/* A note after RENEW belongs to the next epoch. */
	for (enum lane_note note = LANE_NOTE_READY; note <= LANE_NOTE_RENEW; note++) {
		for (int i = 0; i < 60; i++)
			end_send_all(&a, 10);
		unsigned events = a.news_events;
		tell(&a, note, UINT64_MAX - note);
		await(a.news_events != events);
		ck_assert(delivered(&a));
		b.lane->ops->refresh(b.lane);
		ck_assert(end_news(&b) & LANE_HEARD(note));
		ck_assert_uint_eq(end_status(&b, 0, false).arrived, a.sent);
		if (lane_note_has_value(note))
			ck_assert_uint_eq(b.lane->ops->heard(b.lane, note), UINT64_MAX - note);
	}
}

START_TEST(a_new_epoch_forgets_notes_and_unread_bytes)
{
	rig_pair(&a, &b, &recoverable);
	end_send_all(&a, 100);
	tell(&a, LANE_NOTE_READY, 0);
	tell(&a, LANE_NOTE_RENEW, 0);
	tell(&b, LANE_NOTE_RENEW, 0);
	await(end_news(&a) & end_news(&b) & LANE_HEARD(LANE_NOTE_RENEW));
	a.lane->ops->renew(a.lane);
	tell(&a, LANE_NOTE_LEAVE, 0);
	await(delivered(&a));
	b.lane->ops->refresh(b.lane);
	ck_assert(!(end_news(&b) & LANE_HEARD(LANE_NOTE_LEAVE)));
	b.lane->ops->renew(b.lane);
	ck_assert_uint_eq(end_news(&b), LANE_HEARD(LANE_NOTE_LEAVE));
	b.received = a.sent;
	rig_exchange(&a, &b, 100 * KIB);
}

START_TEST(a_report_releases_what_was_consumed)
{
	rig_pair(&a, &b, &recoverable);
	end_send_all(&a, 100);
	end_recv_all(&b, 30);
	b.lane->ops->report(b.lane);
	await(delivered(&b));
	ck_assert_uint_eq(end_released(&a), 30);
}

START_TEST(a_stream_may_end_one_way)
{
	rig_pair(&a, &b, &recoverable);
	end_send_all(&a, 100);
	tell(&a, LANE_NOTE_END, 0);
	await(end_news(&b) == LANE_HEARD(LANE_NOTE_END));
	end_recv_all(&b, 100);
	end_send_all(&b, 200 * KIB);
	end_recv_all(&a, 200 * KIB);
}

START_TEST(a_closed_peer_leaves_its_bytes)
{
	rig_pair(&a, &b, &kinds[_i]);
	end_send_all(&a, 10000);
	tell(&a, LANE_NOTE_CLOSED, 0);
	await(delivered(&a));
	rig_destroy(&a);
	await(end_news(&b) & LANE_BROKEN);
	ck_assert_uint_eq(end_news(&b), LANE_BROKEN | LANE_HEARD(LANE_NOTE_CLOSED));
	await(rig_pinned_memory() == 0);
	end_recv_all(&b, 10000);
	ck_assert_int_eq(end_send(&b, 1), -EPIPE);
}

static void fill_both_ways(void)
{
	rig_exchange(&a, &b, 100 * KIB);
	end_send_all(&a, 100 * KIB);
	end_send_all(&b, 3 * KIB);
	tell(&a, LANE_NOTE_SWITCH, 77);
	tell(&b, LANE_NOTE_READY, 0);
	await(delivered(&a) && delivered(&b));
}

static void check_what_survives(void)
{
	await(end_news(&a) & end_news(&b) & LANE_BROKEN);
	await(rig_pinned_memory() == 0);
	check_kept(&a);
	check_kept(&b);
	ck_assert_uint_le(end_released(&a), b.received);
	ck_assert_uint_eq(b.lane->ops->heard(b.lane, LANE_NOTE_SWITCH), 77);
	end_recv_all(&b, 100 * KIB);
	end_recv_all(&a, 3 * KIB);
	ck_assert_int_eq(end_send(&a, 1), -EPIPE);
	tell(&a, LANE_NOTE_LEAVE, 0);
	ck_assert(!delivered(&a));
	rig_destroy(&a);
	rig_destroy(&b);
}

static void set_state(struct end *end, enum ibv_qp_state state)
{
	struct verbs_lane *lane = verbs_lane_of(end->lane);

	lock_acquire(&lane->resources_lock);
	int error = ibv_modify_qp(lane->qp, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE);
	lock_release(&lane->resources_lock);
	ck_assert_int_eq(error, 0);
}

START_TEST(an_abandoned_lane_keeps_its_memory)
{
	rig_pair(&a, &b, &recoverable);
	fill_both_ways();
	b.lane->ops->abandon(b.lane);
	ck_assert(end_news(&b) & LANE_BROKEN);
	check_what_survives();
}

START_TEST(a_queue_pair_error_breaks_both_ends)
{
	rig_pair(&a, &b, &recoverable);
	fill_both_ways();
	set_state(&a, IBV_QPS_ERR);
	check_what_survives();
}

/* A queue pair that has been reset drops every packet, and tells nobody. */
START_TEST(a_black_hole_is_noticed)
{
	rig_pair(&a, &b, &recoverable);
	a.lane->ops->keep_alive(a.lane, _i ? 20 * MILLISECOND : 0);
	rig_pause(100 * MILLISECOND);
	ck_assert_uint_eq(end_news(&a) | end_news(&b), 0);
	set_state(&b, IBV_QPS_RESET);
	if (!_i)
		end_send_all(&a, 1);
	await(end_news(&a) == LANE_BROKEN);
	check_kept(&a);
}

static void run(const char *command)
{
	/* NOLINTNEXTLINE(cert-env33-c): the commands are constants. */
	ck_assert_msg(system(command) == 0, "%s failed", command);
}

START_TEST(a_device_can_be_removed_and_come_back)
{
	own_fd_claims_devices = true;
	run("ip link add spare type dummy && ip addr add 203.0.113.9/24 dev spare && "
	    "ip link set spare up");
	for (int round = 0; round < 2; round++) {
		run("$TEST_ADD_DEVICE spare spare");
		rig_pair_at(rig_parse_address("203.0.113.9"), &a, &b, &recoverable, &recoverable);
		fill_both_ways();
		run("timeout -s KILL 15 rdma link delete spare");
		check_what_survives();
	}
	run("ip link delete spare");
}

START_TEST(everything_is_given_back)
{
	size_t descriptors = rig_descriptor_count();

	own_fd_claims_devices = true;
	rig_pair(&a, &b, &recoverable);
	rig_exchange(&a, &b, 100 * KIB);
	rig_destroy(&a);
	rig_destroy(&b);
	ck_assert(service_stop(clock_after(PATIENCE)));
	ck_assert_uint_eq(rig_descriptor_count(), descriptors);
	ck_assert_uint_eq(rig_pinned_memory(), 0);
}

static void expect_success_of(pid_t child)
{
	int status;

	ck_assert_int_eq(waitpid(child, &status, 0), child);
	ck_assert_int_eq(status, 0);
}

START_TEST(a_forked_child_starts_afresh)
{
	own_fd_claims_devices = true;
	rig_pair(&a, &b, &recoverable);
	pid_t child = check_fork();
	if (!child) {
		rig_pair(&a, &b, &recoverable);
		rig_exchange(&a, &b, 50 * KIB);
		_exit(0);
	}
	expect_success_of(child);
	rig_exchange(&a, &b, 50 * KIB);
}

static int send_a_little(void *end)
{
	return (int)end_send(end, 100);
}

/* Soft-RoCE takes sends only from threads that share the credentials of the device's opener. */
START_TEST(lanes_can_be_made_after_a_change_of_user)
{
	own_fd_claims_devices = true;
	rig_pair(&a, &b, &recoverable);
	rig_destroy(&a);
	rig_destroy(&b);
	become_an_ordinary_user(8192 * KIB);
	rig_pair(&a, &b, &recoverable);
	ck_assert_int_eq(service_call(send_a_little, &a), 100);
	end_recv_all(&b, 100);
}

static struct end many[2 * LANES_IN_BUDGET];

/* The usual limit, and what the device's own queues take of it. */
static size_t locked_budget(void)
{
	return 8192 * KIB + (queues_lock_memory() ? 16 * KIB * LANES_IN_BUDGET : 0);
}

/* Soft-RoCE does not pin its completion queues, as hardware does. */
static size_t completion_memory(void)
{
	size_t entries = 0;
	struct ibv_cq *last = NULL;

	for (size_t i = 0; i < LANES_IN_BUDGET; i++) {
		struct ibv_cq *cq = verbs_lane_of(many[i].lane)->share.cq;

		entries += cq == last ? 0 : cq->cqe + 1;
		last = cq;
	}
	return entries * COMPLETION_BYTES;
}

static void serve_many(int pipe)
{
	struct rig_listener listener;

	rig_listen(&listener, rig_address("TEST_RDMA_ADDRESS"), &recoverable, many,
		   ARRAY_SIZE(many));
	ck_assert_int_eq(write(pipe, &listener.address, sizeof(listener.address)),
			 sizeof(listener.address));
	for (size_t i = 0; i < LANES_IN_BUDGET; i++) {
		await(many[i].done);
		end_send_all(&many[i], 10);
	}
	await(end_news(&many[0]) & LANE_BROKEN);
	_exit(0);
}

START_TEST(two_hundred_lanes_fit_an_ordinary_user)
{
	struct address address;
	int ends[2];

	become_an_ordinary_user(locked_budget());
	ck_assert_int_eq(pipe(ends), 0);
	pid_t child = check_fork();
	if (!child)
		serve_many(ends[1]);
	ck_assert_int_eq(read(ends[0], &address, sizeof(address)), sizeof(address));

	size_t descriptors = rig_descriptor_count();
	for (size_t i = 0; i < LANES_IN_BUDGET; i++)
		ck_assert_msg(!rig_connect(&many[i], &address, &recoverable),
			      "lane %zu, with %zu KiB locked", i, rig_pinned_memory());
	for (size_t i = 0; i < LANES_IN_BUDGET; i++)
		end_recv_all(&many[i], 10);
	/* The device, its channels, our thread and its waiters take a few; a lane takes none. */
	ck_assert_uint_le(rig_descriptor_count(), descriptors + 10);
	ck_assert_uint_le(rig_pinned_memory() * KIB +
				  (queues_lock_memory() ? 0 : completion_memory()),
			  locked_budget());

	struct end *next = &many[LANES_IN_BUDGET];
	while (!rig_connect(next, &address, &recoverable))
		next++;
	ck_assert_int_eq(next->setup.shortage, VERBS_SHORT_OF_LOCKED_MEMORY);
	rig_destroy(&many[0]);
	expect_success_of(child);
}

static void write_all(struct end *end, const char *bytes, size_t size, uint64_t offset)
{
	for (size_t done = 0; done < size;) {
		ssize_t result =
			verbs_lane_write(end->lane, bytes + done, size - done, offset + done, true);

		if (result == -EAGAIN)
			await(end_status(end, POLLOUT, true).writable);
		else if (result <= 0)
			ck_abort_msg("the write gave %zd", result);
		else
			done += result;
	}
	await(!verbs_lane_writing(end->lane));
}

START_TEST(mapped_writes_land_in_the_program)
{
	static char source[400 * KIB], target[sizeof(source)];
	const size_t sizes[] = {1, 64, 65, 5000, sizeof(source)};
	struct verbs_settings settings = kinds[_i == 2 ? 2 : 0];
	bool in_place = _i == 1;

	settings.iomap_entries = 2;
	rig_pair(&a, &b, &settings);
	ck_assert_int_eq(verbs_lane_map(b.lane, target, 100 * KIB, true, 1000), 1000);
	ck_assert_int_eq(
		verbs_lane_map(b.lane, target + 100 * KIB, 300 * KIB, true, 1000 + 100 * KIB),
		1000 + 100 * KIB);
	ck_assert_int_eq(verbs_lane_map(b.lane, source, 1, true, -1), -ENOMEM);
	if (in_place)
		ck_assert_int_eq(verbs_lane_map(a.lane, source, sizeof(source), false, -1),
				 (intptr_t)source);
	rig_exchange(&a, &b, 1);
	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		pattern_fill(source, sizes[i], i);
		uint64_t bounced = verbs_lane_of(a.lane)->iomap.bounced;
		write_all(&a, source, sizes[i], 1000);
		rig_exchange(&a, &b, 1);
		pattern_check(target, sizes[i], i);
		if (sizes[i] == sizeof(source))
			ck_assert_uint_eq(verbs_lane_of(a.lane)->iomap.bounced - bounced,
					  in_place ? 0 : sizes[i]);
	}
	ck_assert_int_eq(verbs_lane_write(a.lane, source, 1, 999, true), -EINVAL);
	ck_assert_int_eq(verbs_lane_write(a.lane, source, 1, 1000 + sizeof(target), true), -EINVAL);

	ck_assert_int_eq(verbs_lane_unmap(b.lane, target, 1), -EINVAL);
	ck_assert_int_eq(verbs_lane_unmap(b.lane, target, 100 * KIB), 0);
	write_all(&a, source + 1, 10, 1000);
	await(end_news(&a) & LANE_BROKEN);
	ck_assert_mem_eq(target, source, 10);
}

START_TEST(mappings_do_not_use_up_credits)
{
	struct verbs_settings settings = {.recv_queue = 16, .iomap_entries = 1};
	char target[1];

	rig_pair(&a, &b, &settings);
	for (int i = 0; i < 40; i++) {
		ck_assert_int_eq(verbs_lane_map(b.lane, target, 1, true, i), i);
		rig_exchange(&a, &b, 1);
		write_all(&a, &(char){(char)i}, 1, i);
		rig_exchange(&a, &b, 1);
		ck_assert_int_eq(target[0], i);
		ck_assert_int_eq(verbs_lane_unmap(b.lane, target, 1), 0);
	}
}

Suite *test_suite(void)
{
	Suite *suite = suite_create("verbs lanes");
	TCase *streams = rig_add_case(suite, "streams");
	TCase *breakage = rig_add_case(suite, "breakage");
	TCase *resources = rig_add_case(suite, "resources");
	TCase *iomap = rig_add_case(suite, "iomap");
	TCase *lab = rig_add_case(suite, "lab");

	tcase_add_loop_test(streams, streams_arrive_intact, 0, ARRAY_SIZE(kinds));
	tcase_add_loop_test(streams, ends_may_differ_in_size, 0, 2);
	tcase_add_loop_test(streams, each_direction_has_its_own_threads, 0, 2);
	tcase_add_test(streams, both_ends_learn_both_names);
	tcase_add_test(streams, connections_are_refused);
	tcase_add_test(streams, peeking_and_discarding);
	tcase_add_loop_test(streams, tiny_unread_sends_do_not_stall, 0, 2);
	tcase_add_loop_test(streams, a_record_is_sent_whole_or_refused, 0, 4);
	tcase_add_test(streams, an_empty_lane_takes_what_tcp_would);
	tcase_add_loop_test(streams, accepted_bytes_need_no_more_of_the_writer, 0, 4);
	tcase_add_test(streams, a_reader_that_keeps_up_leaves_little_kept);
	tcase_add_test(streams, a_roomy_end_and_a_lean_one_agree);
	tcase_add_loop_test(resources, rings_stay_out_of_core_files, 0, 2);
	tcase_add_loop_test(streams, a_round_trip_costs_one_request_each_way, 0, 2);
	tcase_add_test(streams, notes_follow_the_bytes_before_them);
	tcase_add_test(streams, a_new_epoch_forgets_notes_and_unread_bytes);
	tcase_add_test(streams, a_report_releases_what_was_consumed);
	tcase_add_test(streams, a_stream_may_end_one_way);
	tcase_add_loop_test(breakage, a_closed_peer_leaves_its_bytes, 0, 2);
	tcase_add_test(breakage, an_abandoned_lane_keeps_its_memory);
	tcase_add_test(breakage, a_queue_pair_error_breaks_both_ends);
	/* A reset makes no black hole of siw, whose packets are TCP's. */
	const char *kind = getenv("TEST_RDMA_KIND");
	if (!kind || strcmp(kind, "siw") != 0)
		tcase_add_loop_test(breakage, a_black_hole_is_noticed, 0, 2);
	tcase_add_test(resources, everything_is_given_back);
	/* TSan refuses a thread in the child of a process with threads. */
	if (!IS_UNDER_TSAN)
		tcase_add_test(resources, a_forked_child_starts_afresh);
	tcase_add_loop_test(iomap, mapped_writes_land_in_the_program, 0, 3);
	tcase_add_test(iomap, mappings_do_not_use_up_credits);

	/* These need to be root, or count on what Soft-RoCE pins. */
	tcase_set_tags(lab, "lab");
	tcase_add_loop_test(lab, rings_grow_for_a_reader_that_does_nothing, 0, 2);
	tcase_add_loop_test(lab, a_lane_that_cannot_grow_is_cramped, 0, 2);
	tcase_add_test(lab, lanes_can_be_made_after_a_change_of_user);
	/* siw's provider refuses the 40th queue pair, though its kernel has made it. */
	if (!rig_device_is("siw"))
		tcase_add_test(lab, two_hundred_lanes_fit_an_ordinary_user);
	tcase_add_test(lab, a_device_can_be_removed_and_come_back);
	return suite;
}
