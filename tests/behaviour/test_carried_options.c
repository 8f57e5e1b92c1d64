/* Options that widely used libraries set on every socket, and that must not cost it its lane. */
#include <netinet/in.h>
#include <netinet/tcp.h>

#include "common.h"

/* It needs struct timespec first. */
#include <linux/errqueue.h>

#define HINT_SPACE CMSG_SPACE(sizeof(int))

static char bytes[100];
static _Alignas(struct cmsghdr) char control[128];
static struct cmsghdr *const header = (struct cmsghdr *)control;
static struct msghdr message;

static ssize_t receive(int fd, size_t size, size_t room, int flags)
{
	struct iovec part = {bytes, size};

	memset(control, 0, sizeof(control));
	message = (struct msghdr){
		.msg_iov = &part, .msg_iovlen = 1, .msg_control = control, .msg_controllen = room};
	return recvmsg(fd, &message, flags);
}

/* Reads `size` bytes, or with 0 the end, and returns what TCP_INQ says is left. */
static int left_after(size_t size, int flags)
{
	int left;

	expect(receive(SERVER, size ? size : 1, sizeof(control), flags), size);
	expect(message.msg_flags, 0);
	expect(message.msg_controllen, HINT_SPACE);
	expect(header->cmsg_len, CMSG_LEN(sizeof(left)));
	expect(header->cmsg_level, IPPROTO_TCP);
	expect(header->cmsg_type, TCP_CM_INQ);
	memcpy(&left, CMSG_DATA(header), sizeof(left));
	return left;
}

static void queue_five_with_hints(void)
{
	set_option(SERVER, IPPROTO_TCP, TCP_INQ, true);
	put(CLIENT, "abcde");
	await_unread(SERVER, 5);
}

START_TEST(a_read_tells_what_is_left)
{
	queue_five_with_hints();
	expect(left_after(2, MSG_PEEK), 5);
	expect(left_after(2, 0), 3);
	expect(left_after(3, 0), 0);
	expect_error(receive(SERVER, 1, sizeof(control), MSG_DONTWAIT), EAGAIN);
}
END_TEST

START_TEST(the_hint_stops_when_it_is_switched_off)
{
	queue_five_with_hints();
	expect(left_after(1, 0), 4);
	set_option(SERVER, IPPROTO_TCP, TCP_INQ, false);
	expect(receive(SERVER, 1, sizeof(control), 0), 1);
	expect(message.msg_controllen, 0);
	expect(message.msg_flags, 0);
}
END_TEST

START_TEST(the_hint_is_cut_to_fit)
{
	const size_t whole = CMSG_LEN(sizeof(int));
	const size_t rooms[] = {0, CMSG_LEN(0) - 1, CMSG_LEN(0), whole - 1, whole};

	queue_five_with_hints();
	for (int i = 0; i < COUNT(rooms); i++) {
		size_t used = rooms[i] < CMSG_LEN(0) ? 0 : rooms[i];

		expect(receive(SERVER, 1, rooms[i], 0), 1);
		expect(message.msg_flags, rooms[i] < whole ? MSG_CTRUNC : 0);
		expect(message.msg_controllen, used);
		expect(header->cmsg_len, used);
	}
}
END_TEST

/* gRPC takes a hint of 0 for EAGAIN, and waits for the next edge. */
START_TEST(an_edge_follows_a_hint_of_nothing)
{
	int set = epoll_create1(0);
	struct epoll_event event = {.events = EPOLLIN | EPOLLET};

	set_option(SERVER, IPPROTO_TCP, TCP_INQ, true);
	expect(epoll_ctl(set, EPOLL_CTL_ADD, SERVER, &event), 0);
	for (int i = 0; i < 100; i++) {
		put(CLIENT, "a");
		expect(epoll_wait(set, &event, 1, PATIENCE_MS), 1);
		expect(left_after(1, 0), 0);
	}
}
END_TEST

START_TEST(the_end_counts_as_a_byte)
{
	queue_five_with_hints();
	end_shut_down(&pair.client, SHUT_WR);
	await_events(SERVER, POLLRDHUP);
	expect(left_after(2, 0), 4);
	expect(left_after(3, 0), 1);
	expect(left_after(0, 0), 1);
}
END_TEST

static void open_from_listener_with(int level, int name)
{
	int listener = listener_open(AF_INET);

	set_option(listener, level, name, true);
	pair.client = end_connect(AF_INET, local_port(listener));
	pair.server = end_accept(listener);
	pair_reach_lane(&pair);
}

START_TEST(the_hint_is_inherited_from_the_listener)
{
	open_from_listener_with(IPPROTO_TCP, TCP_INQ);
	put(CLIENT, "abcde");
	await_unread(SERVER, 5);
	expect(left_after(2, 0), 3);
}
END_TEST

START_TEST(zero_copy_costs_no_lane_until_it_is_used)
{
	/* Without the option, the flag means nothing. */
	expect(send(CLIENT, "a", 1, MSG_ZEROCOPY), 1);
	get(SERVER, "a");
	set_option(CLIENT, SOL_SOCKET, SO_ZEROCOPY, true);
	put(CLIENT, "b");
	get(SERVER, "b");
	expect(events_now(CLIENT), POLLOUT);
	expect_error(receive(CLIENT, 0, sizeof(control), MSG_ERRQUEUE), EAGAIN);
}
END_TEST

START_TEST(each_zero_copy_send_gets_its_notice)
{
	struct sock_extended_err notice;

	open_from_listener_with(SOL_SOCKET, SO_ZEROCOPY);
	for (unsigned number = 0; number < 3; number++) {
		put(SERVER, "copied,");
		expect(send(SERVER, "not", 3, MSG_ZEROCOPY), 3);
		get(CLIENT, "copied,not");
		await_events(SERVER, POLLERR);
		expect(receive(SERVER, 0, sizeof(control), MSG_ERRQUEUE), 0);
		memcpy(&notice, CMSG_DATA(header), sizeof(notice));
		expect(notice.ee_origin, SO_EE_ORIGIN_ZEROCOPY);
		expect(notice.ee_info, number);
		expect(notice.ee_data, number);
	}
}
END_TEST

START_TEST(tls_without_keys_costs_no_lane)
{
	/* A kernel may lack the module. */
	expect_true(setsockopt(CLIENT, IPPROTO_TCP, TCP_ULP, "tls", sizeof("tls")) == 0 ||
		    errno == ENOENT);
	expect_lane(pair_is_on_lane(&pair));
}
END_TEST

START_TEST(keys_for_tls_need_tcp)
{
	expect(setsockopt(CLIENT, SOL_TLS, 1, bytes, sizeof(bytes)), -1);
	expect(pair_is_on_lane(&pair), false);
}
END_TEST

START_TEST(an_unlimited_rate_costs_no_lane)
{
	uint64_t rate = UINT64_MAX;

	expect(setsockopt(CLIENT, SOL_SOCKET, SO_MAX_PACING_RATE, &rate, sizeof(rate)), 0);
	set_option(SERVER, SOL_SOCKET, SO_MAX_PACING_RATE, -1);
	expect_lane(pair_is_on_lane(&pair));
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("carried options");

	ADD_CASE(suite, "staying", STAYING_ON_A_LANE, a_read_tells_what_is_left,
		 the_hint_stops_when_it_is_switched_off, the_hint_is_cut_to_fit,
		 an_edge_follows_a_hint_of_nothing, zero_copy_costs_no_lane_until_it_is_used,
		 tls_without_keys_costs_no_lane, an_unlimited_rate_costs_no_lane);
	ADD_CASE(suite, "leaving", WITH_A_LANE, the_end_counts_as_a_byte, keys_for_tls_need_tcp);
	ADD_CASE(suite, "inherited", WITH_NOTHING, the_hint_is_inherited_from_the_listener,
		 each_zero_copy_send_gets_its_notice);
	return suite;
}
