/* epoll reports sockets in the order in which their data came. */
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sched.h>

#include "common.h"

/* More than the rings that a doorbell queues. */
#define MANY 16

static struct pair pairs[MANY];
static int set, lane_count;
static uint64_t legs_at_start, fins;

/* Emulation is slow to pair, and has no doorbell to overflow. */
static int many(void)
{
	return verbs_expected() ? 4 : MANY;
}

static void join(int index, uint32_t mode)
{
	struct epoll_event event = {EPOLLIN | mode, {.u32 = (uint32_t)index}};

	if (!set) {
		set = epoll_create1(0);
		/* A socket keeps its lane only in a set that is known to be waited on through libc.
		 */
		expect(epoll_wait(set, &(struct epoll_event){0}, 1, 0), 0);
	}
	set_option(pairs[index].client.fd, IPPROTO_TCP, TCP_NODELAY, true);
	expect(epoll_ctl(set, EPOLL_CTL_ADD, pairs[index].server.fd, &event), 0);
}

static uint64_t bytes_on_legs(void)
{
	uint64_t total = 0;

	for (int i = 0; i < lane_count; i++)
		total += leg_bytes(pairs[i].server.fd);
	return total;
}

static void open_pairs(int count, uint32_t mode)
{
	for (int i = 0; i < count; i++)
		pair_open(&pairs[i]);
	for (int i = 0; i < count; i++)
		join(i, mode);
	lane_count = count;
	legs_at_start = bytes_on_legs();
}

/*
 * On a busy machine, bytes can lie unread for long enough to move to TCP, and their order beside a
 * lane is then a guess. Such an attempt does not count. A FIN is one byte.
 */
static void expect_in_place(uint32_t found, int wanted)
{
	if (found != (uint32_t)wanted && lanes_expected() && bytes_on_legs() > legs_at_start + fins)
		expect_lane(false);
	else
		expect(found, wanted);
}

static int unread_on(int index)
{
	int count = 0;

	expect(ioctl(pairs[index].server.fd, FIONREAD, &count), 0);
	return count;
}

/* On a fabric, as on a network, two connections' packets can pass each other. */
static void send_on(int index)
{
	int before = verbs_expected() ? unread_on(index) : 0;

	put(pairs[index].client.fd, "x");
	for (int i = 0; verbs_expected() && i < MOMENT_MS && unread_on(index) <= before; i++)
		usleep(1000);
}

static void expect_nothing(int timeout)
{
	expect(epoll_wait(set, &(struct epoll_event){0}, 1, timeout), 0);
}

/* Takes `count` events, `capacity` at a time, and a byte for each. */
static void expect_order(const int *order, int count, int capacity)
{
	struct epoll_event events[MANY];

	for (int seen = 0; seen < count;) {
		int found = epoll_wait(set, events, capacity, PATIENCE_MS);

		expect_true(found > 0 && seen + found <= count);
		for (int i = 0; i < found; i++, seen++) {
			expect_in_place(events[i].data.u32, order[seen]);
			get(pairs[events[i].data.u32].server.fd, "x");
		}
	}
}

static void send_and_expect(const int *order, int count, int capacity)
{
	for (int i = 0; i < count; i++)
		send_on(order[i]);
	expect_order(order, count, capacity);
}

/* A wait that sleeps leaves the lanes cold, and one that does not leaves them hot. */
START_TEST(sockets_come_in_the_order_of_their_data)
{
	static const int strides[] = {7, 15, 5, 11};
	int timeout = _i & 1, capacity = _i & 2 ? 1 : MANY, order[MANY];

	open_pairs(many(), _i & 4 ? EPOLLET : 0);
	uint64_t before = leg_bytes(pairs[0].server.fd);
	for (int round = 0; round < (verbs_expected() ? 2 : COUNT(strides)); round++) {
		for (int i = 0; i < many(); i++)
			order[i] = (i * strides[round] + round) % many();
		send_and_expect(order, many(), capacity);
		expect_nothing(timeout);
	}
	expect_lane_carried_all(pairs[0].server.fd, before);
}
END_TEST

START_TEST(the_first_unread_byte_counts)
{
	struct epoll_event events[2];

	open_pairs(2, 0);
	send_on(1);
	send_on(0);
	send_on(1);
	expect(epoll_wait(set, events, 2, PATIENCE_MS), 2);
	expect_in_place(events[0].data.u32, 1);
}
END_TEST

START_TEST(a_shutdown_keeps_its_place)
{
	struct epoll_event events[3];

	open_pairs(3, 0);
	send_on(2);
	expect(shutdown(pairs[1].client.fd, SHUT_WR), 0);
	fins = 1;
	await_events(pairs[1].server.fd, POLLRDHUP);
	send_on(0);
	expect(epoll_wait(set, events, 3, PATIENCE_MS), 3);
	/* A shutdown ends the lease, and a kernel descriptor's place among lanes is a guess. */
	if (!lanes_expected())
		expect(events[1].data.u32, 1);
	expect_in_place(events[events[0].data.u32 == 1].data.u32, 2);
}
END_TEST

START_TEST(unread_sockets_take_turns)
{
	struct epoll_event event;

	open_pairs(3, 0);
	for (int i = 0; i < 3; i++)
		send_on(2 - i);
	for (int i = 0; i < 9; i++) {
		expect(epoll_wait(set, &event, 1, PATIENCE_MS), 1);
		expect_in_place(event.data.u32, 2 - i % 3);
	}
}
END_TEST

/* A tight loop over one lane has no other reason to look at the doorbell. */
START_TEST(a_busy_socket_does_not_overtake_a_quiet_one)
{
	open_pairs(2, EPOLLET);
	for (int round = 0; round < (verbs_expected() ? 2 : 20); round++) {
		expect_nothing(1);
		for (int i = 0; i < (verbs_expected() ? 20 : 200); i++)
			send_and_expect((int[]){0}, 1, 2);
		send_and_expect((int[]){1, 0}, 2, 2);
	}
}
END_TEST

START_TEST(one_wait_reports_a_busy_socket_and_a_later_quiet_one)
{
	struct epoll_event events[2];

	open_pairs(2, 0);
	expect_nothing(1);
	send_and_expect((int[]){0}, 1, 2);
	send_on(0);
	send_on(1);
	expect(epoll_wait(set, events, 2, 0), 2);
	expect_in_place(events[1].data.u32, 1);
}
END_TEST

static _Atomic int rounds_served;

static int racing_rounds(void)
{
	return verbs_expected() ? 20 : 3000;
}

static const int *order_of_round(int round)
{
	static const int orders[][2] = {{0, 3}, {3, 0}};

	return orders[round / 3 % 2];
}

static void send_rounds(void)
{
	for (int round = 0; round < racing_rounds(); round++) {
		while (rounds_served < round)
			sched_yield();
		send_on(order_of_round(round)[0]);
		send_on(order_of_round(round)[1]);
	}
}

/* The waiter is in the middle of a scan, or asleep, when the two are written. */
START_TEST(a_waiter_that_is_looking_sees_the_first_write_first)
{
	struct task sender;

	open_pairs(many(), EPOLLET);
	task_start(&sender, send_rounds);
	for (; rounds_served < racing_rounds(); rounds_served++)
		expect_order(order_of_round(rounds_served), 2, MANY);
	task_join(&sender);
}
END_TEST

/* Pair 1 is the kernel's: a TCP connection that stdio keeps there, or a Unix one. */
START_TEST(a_lane_and_a_kernel_socket_keep_their_order)
{
	static const int orders[][2] = {{0, 1}, {1, 0}, {1, 0}, {0, 1}};
	int ends[2];

	open_pairs(1, 0);
	if (_i) {
		expect(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
		pairs[1] = (struct pair){.client.fd = ends[0], .server.fd = ends[1]};
		expect(epoll_ctl(set, EPOLL_CTL_ADD, ends[1],
				 &(struct epoll_event){EPOLLIN, {.u32 = 1}}),
		       0);
	} else {
		pair_connect(&pairs[1]);
		expect_true(fdopen(pairs[1].server.fd, "r"));
		join(1, 0);
	}
	for (int round = 0; round < COUNT(orders); round++) {
		usleep(MOMENT_MS * 1000);
		expect_nothing(0);
		send_and_expect(orders[round], 2, 2);
	}
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("order");
	TCase *lanes = ADD_CASE(suite, "lanes", WITH_NOTHING, the_first_unread_byte_counts,
				a_shutdown_keeps_its_place, unread_sockets_take_turns,
				a_busy_socket_does_not_overtake_a_quiet_one,
				one_wait_reports_a_busy_socket_and_a_later_quiet_one,
				a_waiter_that_is_looking_sees_the_first_write_first);
	TCase *mixed = ADD_CASE(suite, "mixed", WITH_NOTHING, NULL);

	tcase_add_loop_test(lanes, sockets_come_in_the_order_of_their_data, 0,
			    verbs_expected() ? 3 : 8);
	tcase_add_loop_test(mixed, a_lane_and_a_kernel_socket_keep_their_order, 0, 2);
	return suite;
}
