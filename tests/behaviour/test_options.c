/* The flags of a call, and the state of a socket. */
#include <linux/filter.h>
#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/stat.h>

#include "base/sys.h"
#include "common.h"

static char bytes[100];
static struct task task;

START_TEST(a_peek_consumes_nothing)
{
	put(CLIENT, "abcdef");
	await_unread(SERVER, 6);
	expect(recv(SERVER, bytes, 4, MSG_PEEK), 4);
	expect(recv(SERVER, bytes, sizeof(bytes), MSG_PEEK), 6);
	ck_assert_str_eq(bytes, "abcdef");
	get(SERVER, "abcdef");
}
END_TEST

static int waiting_flags;

static void wait_for_six(void)
{
	expect(recv(SERVER, bytes, 6, waiting_flags), 6);
}

static void send_six_in_two_halves(int flags)
{
	waiting_flags = flags;
	task_start_blocked(&task, wait_for_six);
	put(CLIENT, "abc");
	await_state(task.id, 'S');
	put(CLIENT, "def");
	task_join(&task);
	ck_assert_str_eq(bytes, "abcdef");
}

START_TEST(waitall_waits_for_all)
{
	send_six_in_two_halves(MSG_WAITALL);
}
END_TEST

START_TEST(a_peek_can_wait_for_all)
{
	send_six_in_two_halves(MSG_WAITALL | MSG_PEEK);
	get(SERVER, "abcdef");
}
END_TEST

START_TEST(waitall_stops_at_a_timeout_and_at_the_end)
{
	put(CLIENT, "abc");
	await_unread(SERVER, 3);
	expect(recv(SERVER, bytes, 9, MSG_WAITALL | MSG_PEEK | MSG_DONTWAIT), 3);
	set_timeout(SERVER, SO_RCVTIMEO, MOMENT_MS);
	expect(recv(SERVER, bytes, 9, MSG_WAITALL), 3);
	set_timeout(SERVER, SO_RCVTIMEO, 0);
	put(CLIENT, "de");
	end_shut_down(&pair.client, SHUT_WR);
	expect(recv(SERVER, bytes, 9, MSG_WAITALL | MSG_PEEK), 2);
	expect(recv(SERVER, bytes, 9, MSG_WAITALL), 2);
}
END_TEST

START_TEST(trunc_discards)
{
	put(CLIENT, "abcdef");
	await_unread(SERVER, 6);
	expect(recv(SERVER, NULL, 2, MSG_TRUNC), 2);
	expect(recv(SERVER, bytes, 2, MSG_TRUNC), 2);
	expect(bytes[0], 0);
	expect(recv(SERVER, bytes, 50, MSG_TRUNC | MSG_PEEK), 2);
	get(SERVER, "ef");
}
END_TEST

START_TEST(more_and_cork_hold_nothing_back_for_good)
{
	expect(send(CLIENT, "ab", 2, MSG_MORE), 2);
	put(CLIENT, "c");
	get(SERVER, "abc");
	set_option(CLIENT, IPPROTO_TCP, TCP_CORK, true);
	put(CLIENT, "d");
	set_option(CLIENT, IPPROTO_TCP, TCP_CORK, false);
	get(SERVER, "d");
}
END_TEST

static void expect_blocking(bool blocks)
{
	int64_t started = now_ms();

	set_timeout(SERVER, SO_RCVTIMEO, blocks ? 2 * MOMENT_MS : 10 * PATIENCE_MS);
	expect_error(read(SERVER, bytes, 1), EAGAIN);
	expect_true(!blocks || now_ms() - started >= MOMENT_MS);
	expect(fcntl(SERVER, F_GETFL) & O_NONBLOCK, blocks ? 0 : O_NONBLOCK);
}

START_TEST(nonblocking_belongs_to_the_open_file)
{
	int copy = dup(SERVER);

	expect_error(recv(SERVER, bytes, 1, MSG_DONTWAIT), EAGAIN);
	expect_blocking(true);
	set_nonblocking(copy, true);
	expect_blocking(false);
	expect(ioctl(copy, FIONBIO, &(int){false}), 0);
	expect_blocking(true);
	expect(syscall(SYS_ioctl, SERVER, FIONBIO, &(int){true}), 0);
	expect_blocking(false);
}
END_TEST

START_TEST(settings_from_before_the_lane_hold)
{
	pair_connect(&pair);
	set_timeout(SERVER, SO_RCVTIMEO, 50 * MOMENT_MS);
	pair_reach_lane(&pair);
	expect_error(read(SERVER, bytes, 1), EAGAIN);
}
END_TEST

START_TEST(a_send_times_out)
{
	size_t size = fill(&pair.client);

	set_timeout(CLIENT, SO_SNDTIMEO, MOMENT_MS);
	ssize_t more;
	do {
		seeded_fill(pair.client.out, bytes, sizeof(bytes));
		more = write(CLIENT, bytes, sizeof(bytes));
		pair.client.out.offset += more > 0 ? (size_t)more : 0;
		size += more > 0 ? (size_t)more : 0;
	} while (more > 0);
	expect_error(more, EAGAIN);
	end_receive(&pair.server, size);
	await_events(CLIENT, POLLOUT);
}
END_TEST

static int queued(int fd, unsigned long request)
{
	int size = -1;

	expect(ioctl(fd, request, &size), 0);
	return size;
}

START_TEST(the_queues_are_counted)
{
	expect(queued(SERVER, FIONREAD), 0);
	end_send(&pair.client, 5000);
	await_unread(SERVER, 5000);
	end_receive(&pair.server, 1999);
	expect(queued(SERVER, FIONREAD), 3001);
	/* Programs wait for this before they close, whether or not the peer has read. */
	for (int64_t started = now_ms(); queued(CLIENT, SIOCOUTQ); usleep(1000))
		expect_true(now_ms() - started < PATIENCE_MS);
	expect(queued(SERVER, SIOCATMARK), 0);
}
END_TEST

START_TEST(the_low_water_mark_holds_back_waits_and_reads)
{
	set_option(SERVER, SOL_SOCKET, SO_RCVLOWAT, 6);
	send_six_in_two_halves(0);
	put(CLIENT, "abc");
	await_unread(SERVER, 3);
	expect(events_now(SERVER), POLLOUT);
	expect(recv(SERVER, bytes, 9, MSG_DONTWAIT | MSG_PEEK), 3);
	put(CLIENT, "def");
	await_events(SERVER, POLLIN);
}
END_TEST

/* Behind the preload's back, as a network would. A segment with `bytes` in it is too long. */
static void lose_data_segments(int fd, bool loses)
{
	struct sock_filter steps[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_LEN, 0),
		BPF_JUMP(BPF_JMP | BPF_JGT | BPF_K, sizeof(bytes), 0, 1),
		BPF_STMT(BPF_RET | BPF_K, loses ? 0 : UINT32_MAX),
		BPF_STMT(BPF_RET | BPF_K, UINT32_MAX),
	};
	struct sock_fprog program = {COUNT(steps), steps};

	expect(sys_setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof(program)), 0);
}

static void wait_for_the_end(void)
{
	struct pollfd end = {SERVER, POLLIN | POLLRDHUP, 0};

	expect(poll(&end, 1, -1), 1);
	expect(end.revents, POLLIN | POLLRDHUP);
}

static bool server_sends_on_lane(void)
{
	uint64_t before = leg_bytes(CLIENT);

	put(SERVER, "a");
	get(CLIENT, "a");
	usleep(1000);
	return leg_bytes(CLIENT) == before;
}

/* The mark keeps the connection on TCP. In the second round, the end overtakes the bytes. */
START_TEST(the_end_is_readable_below_the_low_water_mark)
{
	pair_connect(&pair);
	set_option(SERVER, SOL_SOCKET, SO_RCVLOWAT, 2 * sizeof(bytes));
	lose_data_segments(SERVER, _i);
	expect(send(CLIENT, bytes, sizeof(bytes), 0), sizeof(bytes));
	for (int i = 0; i < 100; i++) {
		expect(server_sends_on_lane(), false);
		expect(events_now(SERVER), POLLOUT);
	}
	usleep(MOMENT_MS * 1000);
	task_start_blocked(&task, wait_for_the_end);
	expect(shutdown(CLIENT, SHUT_WR), 0);
	usleep(MOMENT_MS * 1000);
	lose_data_segments(SERVER, false);
	task_join(&task);
	expect(recv(SERVER, bytes, sizeof(bytes), 0), sizeof(bytes));
	end_expect(&pair.server, 0);
}
END_TEST

START_TEST(names_and_options_are_the_programs)
{
	struct sockaddr_in peer = {0};
	struct linger linger = {true, 1};
	struct stat file;
	int plain = socket(AF_INET, SOCK_STREAM, 0);

	expect(getpeername(CLIENT, (struct sockaddr *)&peer, &(socklen_t){sizeof(peer)}), 0);
	expect(ntohs(peer.sin_port), local_port(SERVER));
	expect_true(fstat(CLIENT, &file) == 0 && S_ISSOCK(file.st_mode));
	expect(get_option(CLIENT, SOL_SOCKET, SO_ERROR), 0);
	expect(get_option(CLIENT, SOL_SOCKET, SO_KEEPALIVE), false);
	expect(get_option(CLIENT, IPPROTO_TCP, TCP_KEEPIDLE),
	       get_option(plain, IPPROTO_TCP, TCP_KEEPIDLE));
	expect(getsockopt(CLIENT, SOL_SOCKET, SO_LINGER, &linger, &(socklen_t){sizeof(linger)}), 0);
	expect(linger.l_onoff, false);
	set_option(CLIENT, IPPROTO_TCP, TCP_KEEPIDLE, 77);
	set_option(CLIENT, SOL_SOCKET, SO_KEEPALIVE, true);
	expect(get_option(CLIENT, IPPROTO_TCP, TCP_KEEPIDLE), 77);
	expect(get_option(CLIENT, SOL_SOCKET, SO_KEEPALIVE), true);
	expect_error(connect(CLIENT, (struct sockaddr *)&peer, sizeof(peer)), EISCONN);
	expect_error(listen(CLIENT, 1), EINVAL);
	expect_lane(pair_is_on_lane(&pair));
}
END_TEST

START_TEST(an_option_that_is_switched_off_costs_no_lane)
{
	set_option(SERVER, SOL_SOCKET, SO_TIMESTAMP, false);
	set_option(SERVER, IPPROTO_TCP, TCP_INQ, false);
	expect_lane(pair_is_on_lane(&pair));
}
END_TEST

START_TEST(an_option_that_needs_tcp_gets_it)
{
	put(CLIENT, "abcde");
	set_option(SERVER, SOL_SOCKET, SO_MAX_PACING_RATE, 1 << 30);
	get(SERVER, "abcde");
	expect(pair_is_on_lane(&pair), false);
}
END_TEST

START_TEST(such_an_option_is_inherited_from_the_listener)
{
	int listener = listener_open(AF_INET);

	set_option(listener, SOL_SOCKET, SO_TIMESTAMP, true);
	pair.client = end_connect(AF_INET, local_port(listener));
	pair.server = end_accept(listener);
	for (int i = 0; i < 50; i++, usleep(2000))
		expect(pair_is_on_lane(&pair), false);
	expect(get_option(SERVER, SOL_SOCKET, SO_TIMESTAMP), true);
}
END_TEST

START_TEST(such_an_option_can_be_set_after_the_peer_has_gone)
{
	put(CLIENT, "last words");
	end_close(&pair.client, 0);
	await_events(SERVER, POLLRDHUP);
	set_option(SERVER, SOL_SOCKET, SO_TIMESTAMP, true);
	get(SERVER, "last words");
	end_expect(&pair.server, 0);
}
END_TEST

static volatile sig_atomic_t notices;

static void count_notice(int signal)
{
	(void)signal;
	notices++;
}

static void await_notice(void)
{
	for (int64_t started = now_ms(); !notices; usleep(1000))
		expect_true(now_ms() - started < PATIENCE_MS);
}

START_TEST(sigio_comes)
{
	signal(SIGIO, count_notice);
	expect(fcntl(SERVER, F_SETOWN, getpid()), 0);
	expect(ioctl(SERVER, FIOASYNC, &(int){true}), 0);
	put(CLIENT, "a");
	await_notice();
	get(SERVER, "a");
}
END_TEST

/* Iteration 1 is after a half-close by the receiver. */
START_TEST(urgent_data_keeps_its_place)
{
	signal(SIGURG, count_notice);
	expect(fcntl(SERVER, F_SETOWN, getpid()), 0);
	put(SERVER, "the other way");
	put(CLIENT, "before");
	if (_i)
		end_shut_down(&pair.server, SHUT_WR);
	expect(send(CLIENT, "!", 1, MSG_OOB), 1);
	put(CLIENT, "after");
	await_notice();
	await_events(SERVER, POLLPRI);
	expect(sockatmark(SERVER), false);
	expect(read(SERVER, bytes, sizeof(bytes)), 6);
	expect(sockatmark(SERVER), true);
	expect(recv(SERVER, bytes, 1, MSG_OOB), 1);
	expect(bytes[0], '!');
	get(SERVER, "after");
	get(CLIENT, "the other way");
	if (_i)
		end_expect(&pair.client, 0);
}
END_TEST

START_TEST(urgent_data_to_a_peer_that_has_gone_loses_nothing_unread)
{
	put(SERVER, "last words");
	end_close(&pair.server, 0);
	await_events(CLIENT, POLLRDHUP);
	expect(send(CLIENT, "!", 1, MSG_OOB | MSG_NOSIGNAL), 1);
	get(CLIENT, "last words");
}
END_TEST

static void read_up_to_the_mark(void)
{
	expect(recv(SERVER, bytes, sizeof(bytes), MSG_WAITALL), 6);
}

START_TEST(waitall_stops_at_urgent_data)
{
	struct task reader;

	put(CLIENT, "before");
	task_start_blocked(&reader, read_up_to_the_mark);
	expect(send(CLIENT, "!", 1, MSG_OOB), 1);
	if (_i)
		put(CLIENT, "after");
	task_join(&reader);
	expect(recv(SERVER, bytes, 1, MSG_OOB), 1);
	expect(bytes[0], '!');
}
END_TEST

static void expect_urgent_byte(struct end *end, size_t unused)
{
	char byte;

	(void)unused;
	get(end->fd, "before");
	await_events(end->fd, POLLPRI);
	expect(recv(end->fd, &byte, 1, MSG_OOB), 1);
	expect(byte, '!');
	get(end->fd, "after");
}

/* The lease lasts, since only the lane has the stopped peer's bytes. */
START_TEST(urgent_data_to_a_stopped_peer_stays_urgent)
{
	struct peer peer;
	struct end end = peer_open(&peer);

	peer_do(&peer, end_send, KIB);
	peer_stop(&peer);
	put(end.fd, "before");
	expect(send(end.fd, "!", 1, MSG_OOB), 1);
	put(end.fd, "after");
	peer_continue(&peer);
	peer_do(&peer, expect_urgent_byte, 0);
	end_receive(&end, KIB);
}
END_TEST

START_TEST(a_bad_control_message_to_a_stopped_peer_is_refused)
{
	struct cmsghdr control = {
		.cmsg_len = CMSG_LEN(0), .cmsg_level = SOL_SOCKET, .cmsg_type = -1};
	struct msghdr message = {.msg_iov = &(struct iovec){bytes, 1},
				 .msg_iovlen = 1,
				 .msg_control = &control,
				 .msg_controllen = sizeof(control)};
	struct peer peer;
	struct end end = peer_open(&peer);

	peer_do(&peer, end_send, KIB);
	peer_stop(&peer);
	expect_error(sendmsg(end.fd, &message, 0), EINVAL);
	peer_continue(&peer);
	end_receive(&end, KIB);
}
END_TEST

/* Keepalive would not probe while that request is in flight. A few pairings in 100 end so. */
START_TEST(a_reply_acknowledges_the_last_request_on_tcp)
{
	for (int i = 0; i < (verbs_expected() ? 5 : 100); i++) {
		struct peer peer;
		struct end end = peer_open(&peer);

		expect(queued(end.fd, SIOCOUTQ), 0);
		peer_finish(&peer);
		end_close(&end, 0);
	}
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("options");

	ADD_CASE(suite, "flags", STAYING_ON_A_LANE, a_peek_consumes_nothing, waitall_waits_for_all,
		 a_peek_can_wait_for_all, trunc_discards, more_and_cork_hold_nothing_back_for_good);
	ADD_CASE(suite, "state", STAYING_ON_A_LANE, nonblocking_belongs_to_the_open_file,
		 the_queues_are_counted, names_and_options_are_the_programs,
		 an_option_that_is_switched_off_costs_no_lane);
	tcase_add_loop_test(ADD_CASE(suite, "earlier", WITH_NOTHING,
				     settings_from_before_the_lane_hold,
				     such_an_option_is_inherited_from_the_listener),
			    the_end_is_readable_below_the_low_water_mark, 0, 2);
	tcase_add_loop_test(ADD_CASE(suite, "beyond", WITH_A_LANE,
				     waitall_stops_at_a_timeout_and_at_the_end, a_send_times_out,
				     the_low_water_mark_holds_back_waits_and_reads,
				     an_option_that_needs_tcp_gets_it,
				     such_an_option_can_be_set_after_the_peer_has_gone, sigio_comes,
				     urgent_data_to_a_peer_that_has_gone_loses_nothing_unread),
			    urgent_data_keeps_its_place, 0, 2);
	tcase_add_loop_test(ADD_CASE(suite, "mark", WITH_A_LANE, NULL),
			    waitall_stops_at_urgent_data, 0, 2);
	ADD_CASE(suite, "edges", WITH_NOTHING, urgent_data_to_a_stopped_peer_stays_urgent,
		 a_bad_control_message_to_a_stopped_peer_is_refused,
		 a_reply_acknowledges_the_last_request_on_tcp);
	return suite;
}
