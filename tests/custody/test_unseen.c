/*
 * A wait or a read by the system call instruction, as Bun makes them, costs a delay and never a
 * hang. And what the kernel says of a socket is true of its lane.
 */
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>

#include "base/sys.h"
#include "custody.h"

#define REQUEST_BYTES 64
#define REQUESTS_BEFORE_A_LANE 2000
#define REQUESTS_AFTER_A_LANE 5
#define BUSY_MS 1500
#define STUCK_BYTES (500 * KIB)
#define ESTABLISHED 1
#define CLOSE_WAIT 8

enum wait {
	BY_EPOLL,
	BY_EDGE,
	BY_POLL,
	BY_SELECT,
	BY_READ,
	WAIT_COUNT,
};

static int set;

static void register_unseen(enum wait wait)
{
	struct epoll_event event = {.events = EPOLLIN | (wait == BY_EDGE ? EPOLLET : 0)};

	set = (int)sys_call(SYS_epoll_create1, EPOLL_CLOEXEC);
	expect(sys_call(SYS_epoll_ctl, set, EPOLL_CTL_ADD, end.fd, &event), 0);
}

static long wait_unseen(enum wait wait)
{
	struct timespec time = {.tv_sec = PATIENCE_MS / 1000};
	struct pollfd entry = {.fd = end.fd, .events = POLLIN};
	struct epoll_event event;
	fd_set readable;

	if (wait == BY_POLL)
		return sys_call(SYS_ppoll, &entry, 1, &time);
	if (wait != BY_SELECT)
		return sys_call(SYS_epoll_pwait, set, &event, 1, PATIENCE_MS);
	FD_ZERO(&readable);
	FD_SET(end.fd, &readable);
	return sys_call(SYS_pselect6, end.fd + 1, &readable, NULL, NULL, &time);
}

/* With `tries_first` it waits only after a read has found nothing, as an event loop may. */
static void ask(enum wait wait, bool tries_first)
{
	char sent[REQUEST_BYTES], echo[REQUEST_BYTES];
	ssize_t size = -1;

	seeded_fill(end.out, sent, sizeof(sent));
	end.out.offset += sizeof(sent);
	expect(write(end.fd, sent, sizeof(sent)), sizeof(sent));
	if (wait == BY_READ)
		size = sys_recv(end.fd, echo, sizeof(echo), MSG_WAITALL);
	else if (tries_first)
		size = recv(end.fd, echo, sizeof(echo), MSG_DONTWAIT);
	while (wait != BY_READ && size < 0) {
		expect(wait_unseen(wait), 1);
		size = recv(end.fd, echo, sizeof(echo), MSG_DONTWAIT);
	}
	expect(size, sizeof(echo));
	expect(memcmp(sent, echo, sizeof(sent)), 0);
}

/* Were each answer delayed, this would outlast the test's time. */
START_TEST(a_program_whose_waits_are_all_unseen_runs_as_on_tcp)
{
	end = peer_connect(&peer);
	peer_begin(&peer, echo_to_the_end, 0);
	set_timeout(end.fd, SO_RCVTIMEO, PATIENCE_MS);
	register_unseen(_i % WAIT_COUNT);
	for (int i = 0;
	     i < (verbs_expected() ? REQUESTS_BEFORE_A_LANE / 4 : REQUESTS_BEFORE_A_LANE); i++)
		ask(_i % WAIT_COUNT, _i / WAIT_COUNT);
}
END_TEST

START_TEST(an_unseen_wait_beside_a_lane_ends_and_the_lane_returns)
{
	enum wait wait = _i % WAIT_COUNT;

	open_connection();
	peer_begin(&peer, echo_to_the_end, 0);
	set_timeout(end.fd, SO_RCVTIMEO, PATIENCE_MS);
	register_unseen(wait);
	for (int i = 0; i < REQUESTS_AFTER_A_LANE; i++)
		ask(wait, _i / WAIT_COUNT);
	/* A read that we have missed is evidence against a lane. */
	if (wait == BY_READ)
		exchange(&end);
	else
		exchange_until_on_lane(&end);
}
END_TEST

START_TEST(an_unseen_read_goes_on_where_a_seen_one_stopped)
{
	char bytes[10 * KIB];

	open_connection();
	set_timeout(end.fd, SO_RCVTIMEO, PATIENCE_MS);
	/* Then both ends have bytes to send again. */
	if (_i)
		end_send(&end, KIB);
	peer_do(&peer, end_send, 3 * sizeof(bytes));
	end_receive(&end, sizeof(bytes));
	expect(sys_recv(end.fd, bytes, sizeof(bytes), MSG_WAITALL), sizeof(bytes));
	expect(seeded_match(end.in, bytes, sizeof(bytes)), sizeof(bytes));
	end.in.offset += sizeof(bytes);
	end_receive(&end, sizeof(bytes));
	peer_do(&peer, end_receive, _i * KIB);
	peer_do(&peer, end_close, 0);
	end_expect(&end, 0);
}
END_TEST

START_TEST(an_unseen_wait_sees_the_peer_go)
{
	open_connection();
	register_unseen(BY_EPOLL);
	size_t size = end.in.offset;
	peer_begin(&peer, end_by, _i);
	expect(wait_unseen(BY_EPOLL), 1);
	expect_whole_stream(drain(&end), size, _i);
}
END_TEST

START_TEST(the_lane_returns_when_its_reader_does)
{
	open_connection();
	for (int round = 0; round < 2; round++) {
		peer_do(&peer, end_send, 10 * KIB);
		await_on_tcp(10 * KIB);
		end_receive(&end, 10 * KIB);
		peer_reach_lane(&peer, &end);
	}
}
END_TEST

/* A writer on shared memory sees the bytes lie, and does not know what else its reader does. */
START_TEST(a_reader_that_is_busy_elsewhere_gets_longer_and_no_more)
{
	int on_tcp = 0;

	open_connection();
	pair_open(&pair);
	for (int64_t end_at = now_ms() + 3L * MOMENT_MS; now_ms() < end_at;)
		pair_is_on_lane(&pair);

	int64_t sent_at = now_ms();

	peer_do(&peer, end_send, 10 * KIB);
	while (on_tcp < (int)(10 * KIB)) {
		expect_true(now_ms() - sent_at < PATIENCE_MS);
		pair_is_on_lane(&pair);
		expect(sys_call(SYS_ioctl, end.fd, FIONREAD, &on_tcp), 0);
	}
	expect_lane(!verbs_expected() || now_ms() - sent_at > 5L * MOMENT_MS);
	end_receive(&end, 10 * KIB);
}
END_TEST

/* As one among thousands that take turns: each return would cost far more than it gains. */
START_TEST(a_lane_that_keeps_stalling_waits_for_more_traffic)
{
	int leases = 0;

	open_connection();
	for (int round = 0; round < 8; round++) {
		bool is_on_lane = false;

		for (int i = 0; i < 6 && !(is_on_lane = peer_is_on_lane(&peer, &end)); i++)
			usleep(10 * 1000);
		if (!is_on_lane)
			continue;
		leases++;
		usleep(500 * 1000);
		peer_do(&peer, end_send, KIB);
		await_on_tcp(KIB);
		end_receive(&end, KIB);
	}
	expect_true(leases <= 4);
	peer_reach_lane(&peer, &end);
}
END_TEST

/* The kernel's answers. */

static struct tcp_info info(void)
{
	struct tcp_info found = {0};

	expect(getsockopt(end.fd, IPPROTO_TCP, TCP_INFO, &found, &(socklen_t){sizeof(found)}), 0);
	return found;
}

static size_t queued(unsigned long which)
{
	int size;

	expect(ioctl(end.fd, which, &size), 0);
	return size;
}

static void await_queued(unsigned long which, size_t least, size_t most)
{
	for (int64_t deadline = now_ms() + PATIENCE_MS;
	     queued(which) < least || queued(which) > most; usleep(1000))
		if (now_ms() > deadline)
			ck_abort_msg("%zu bytes are queued, not %zu to %zu", queued(which), least,
				     most);
}

/* Servers drop connections that look idle. The ages count from the last bytes, not from the call.
 */
START_TEST(a_busy_connection_does_not_look_idle)
{
	open_connection();
	peer_begin(&peer, echo_to_the_end, 0);
	for (int64_t until = now_ms() + BUSY_MS; now_ms() < until; usleep(5000))
		exchange(&end);
	int64_t began = now_ms();
	exchange_until_on_lane(&end);
	struct tcp_info busy = info();
	int64_t oldest = now_ms() - began + BUSY_MS * 2 / 3;
	ck_assert_int_le(busy.tcpi_last_data_recv, oldest);
	ck_assert_int_le(busy.tcpi_last_data_sent, oldest);
	expect(busy.tcpi_state, ESTABLISHED);

	usleep(BUSY_MS * 1000 / 2);
	ck_assert_int_ge(info().tcpi_last_data_recv, BUSY_MS / 6);
	ck_assert_int_ge(info().tcpi_last_data_sent, BUSY_MS / 6);
}
END_TEST

START_TEST(the_state_shows_a_half_close)
{
	open_connection();
	peer_do(&peer, end_shut_down, SHUT_WR);
	end_expect(&end, 0);
	expect(info().tcpi_state, CLOSE_WAIT);
}
END_TEST

static void shrink_receive_buffer(struct end *own, size_t size)
{
	set_option(own->fd, SOL_SOCKET, SO_RCVBUF, (int)size);
}

START_TEST(the_send_queue_shows_a_stuck_reader)
{
	open_connection();
	peer_do(&peer, shrink_receive_buffer, 32 * KIB);
	if (_i)
		peer_stop(&peer);
	end_send(&end, STUCK_BYTES);
	await_queued(SIOCOUTQ, STUCK_BYTES / 2, STUCK_BYTES);
	await_queued(SIOCOUTQNSD, STUCK_BYTES / 2, STUCK_BYTES);
	expect_true(info().tcpi_notsent_bytes >= STUCK_BYTES / 2);
	peer_continue(&peer);
	peer_do(&peer, end_receive, STUCK_BYTES);
	await_queued(SIOCOUTQ, 0, 0);
}
END_TEST

/* A program that waits for this before it closes must not wait for its reader. */
START_TEST(the_send_queue_empties_into_the_readers_buffer)
{
	open_connection();
	peer_stop(&peer);
	end_send(&end, 10 * KIB);
	await_queued(SIOCOUTQ, 0, 0);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("unseen");

	add_table(suite, "always", a_program_whose_waits_are_all_unseen_runs_as_on_tcp,
		  2 * WAIT_COUNT - 1, 2 * WAIT_COUNT);
	add_table(suite, "later", an_unseen_wait_beside_a_lane_ends_and_the_lane_returns,
		  2 * WAIT_COUNT - 1, 2 * WAIT_COUNT);
	add_table(suite, "read", an_unseen_read_goes_on_where_a_seen_one_stopped, 2, 2);
	add_table(suite, "gone", an_unseen_wait_sees_the_peer_go, ENDING_COUNT, ENDING_COUNT);
	add_table(suite, "return", the_lane_returns_when_its_reader_does, 1, 1);
	add_table(suite, "busy", a_reader_that_is_busy_elsewhere_gets_longer_and_no_more, 1, 1);
	add_table(suite, "stalls", a_lane_that_keeps_stalling_waits_for_more_traffic, 1, 1);
	add_table(suite, "idle", a_busy_connection_does_not_look_idle, 1, 1);
	add_table(suite, "state", the_state_shows_a_half_close, 1, 1);
	add_table(suite, "stuck", the_send_queue_shows_a_stuck_reader, 2, 2);
	add_table(suite, "empty", the_send_queue_empties_into_the_readers_buffer, 1, 1);
	return suite;
}
