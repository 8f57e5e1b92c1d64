/* Shutting down, closing and exiting, and what the other end then sees. */
#include <stdio.h>

#include "base/sys.h"
#include "common.h"

#define UNREAD 30000

static struct peer peer;
static struct end end;
static volatile sig_atomic_t broken_pipes;

static void count_broken_pipe(int signal)
{
	(void)signal;
	broken_pipes++;
}

START_TEST(a_half_close_leaves_the_other_direction)
{
	end_send(&pair.client, UNREAD);
	end_shut_down(&pair.client, SHUT_WR);
	await_events(SERVER, POLLRDHUP);
	expect(events_now(SERVER), POLLIN | POLLOUT | POLLRDHUP);
	end_receive(&pair.server, UNREAD);
	end_expect(&pair.server, 0);
	end_expect(&pair.server, 0);
	end_send(&pair.server, UNREAD);
	end_receive(&pair.client, UNREAD);
	end_shut_down(&pair.server, SHUT_WR);
	end_expect(&pair.client, 0);
	expect(events_now(CLIENT), POLLIN | POLLOUT | POLLRDHUP | POLLHUP);
}
END_TEST

START_TEST(shutting_down_reading_keeps_what_has_come)
{
	put(CLIENT, "abc");
	await_unread(SERVER, 3);
	end_shut_down(&pair.server, SHUT_RD);
	get(SERVER, "abc");
	end_expect(&pair.server, 0);
	put(SERVER, "d");
	get(CLIENT, "d");
}
END_TEST

START_TEST(writing_after_a_shutdown_raises_sigpipe)
{
	signal(SIGPIPE, count_broken_pipe);
	end_shut_down(&pair.client, SHUT_WR);
	expect_error(send(CLIENT, "a", 1, MSG_NOSIGNAL), EPIPE);
	expect(broken_pipes, 0);
	expect_error(write(CLIENT, "a", 1), EPIPE);
	expect(broken_pipes, 1);
}
END_TEST

START_TEST(the_second_write_to_a_closed_peer_fails)
{
	signal(SIGPIPE, count_broken_pipe);
	put(CLIENT, "kept");
	end_close(&pair.client, 0);
	await_events(SERVER, POLLRDHUP);
	put(SERVER, "a");
	await_events(SERVER, POLLHUP);
	expect_error(write(SERVER, "a", 1), EPIPE);
	expect(broken_pipes, 1);
	get(SERVER, "kept");
	end_expect(&pair.server, 0);
}
END_TEST

START_TEST(closing_with_unread_bytes_resets)
{
	put(SERVER, "unread");
	await_unread(CLIENT, 6);
	end_close(&pair.client, 0);
	await_events(SERVER, POLLERR | POLLHUP);
	expect(get_option(SERVER, SOL_SOCKET, SO_ERROR), ECONNRESET);
	expect(get_option(SERVER, SOL_SOCKET, SO_ERROR), 0);
	end_expect(&pair.server, 0);
}
END_TEST

static void set_linger(int fd, int seconds)
{
	expect(setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){true, seconds},
			  sizeof(struct linger)),
	       0);
}

START_TEST(closing_without_lingering_resets)
{
	put(CLIENT, "kept");
	await_unread(SERVER, 4);
	set_linger(CLIENT, 0);
	end_close(&pair.client, 0);
	get(SERVER, "kept");
	end_expect(&pair.server, ECONNRESET);
}
END_TEST

START_TEST(a_reset_frees_the_port_at_once)
{
	struct sockaddr_storage name;
	socklen_t length = test_address(AF_INET, local_port(CLIENT), &name);
	int next = socket(AF_INET, SOCK_STREAM, 0);

	/* For an iWARP lane, which has the same port. The old socket lacks it, and would conflict.
	 */
	set_option(next, SOL_SOCKET, SO_REUSEADDR, true);
	put(CLIENT, "last");
	set_linger(CLIENT, 0);
	end_close(&pair.client, 0);
	expect(bind(next, (struct sockaddr *)&name, length), 0);
}
END_TEST

static void read_last_words_and_reset(struct end *own, size_t size)
{
	end_receive(own, size);
	end_expect(own, ECONNRESET);
}

/* The lease outlasts the close, and must not send a FIN meanwhile. */
START_TEST(an_abortive_close_is_a_reset_to_a_stopped_peer_too)
{
	end = peer_open(&peer);
	peer_begin(&peer, read_last_words_and_reset, KIB);
	if (_i)
		peer_stop(&peer);
	end_send(&end, KIB);
	set_linger(end.fd, 0);
	end_close(&end, 0);
	usleep((unsigned)_i * 10 * MOMENT_MS * 1000);
	peer_continue(&peer);
	peer_await(&peer);
}
END_TEST

static void half_close_and_stop(struct end *own, size_t unread)
{
	await_unread(own->fd, unread);
	end_shut_down(own, SHUT_WR);
	expect(raise(SIGSTOP), 0);
	end_receive(own, unread);
}

START_TEST(the_fin_of_a_half_close_needs_its_process_no_more)
{
	end = peer_open(&peer);
	end_send(&end, KIB);
	peer_begin(&peer, half_close_and_stop, KIB);
	await_state(peer.pid, 'T');
	/* Between hosts a FIN takes its time. */
	if (verbs_expected())
		await_events(end.fd, POLLIN | POLLOUT | POLLRDHUP);
	expect(events_now(end.fd), POLLIN | POLLOUT | POLLRDHUP);
	end_expect(&end, 0);
	peer_continue(&peer);
	peer_await(&peer);
}
END_TEST

static void send_end_and_stop(struct end *own, size_t closes)
{
	end_send(own, UNREAD);
	if (closes)
		end_close(own, 0);
	else
		end_shut_down(own, SHUT_WR);
	expect(raise(SIGSTOP), 0);
}

/* The reader blocks in read(), or else first waits for the hang-up with every byte unread. */
START_TEST(a_stream_ends_though_its_writer_stops_at_once)
{
	end = peer_open(&peer);
	peer_begin(&peer, send_end_and_stop, _i % 2);
	if (_i / 2)
		expect(poll(&(struct pollfd){.fd = end.fd, .events = POLLRDHUP}, 1, PATIENCE_MS),
		       1);
	end_receive(&end, UNREAD);
	end_expect(&end, 0);
	await_state(peer.pid, 'T');
	peer_continue(&peer);
	peer_await(&peer);
	end_expect(&end, 0);
}
END_TEST

START_TEST(room_that_has_come_back_stays_through_a_half_close)
{
	end_receive(&pair.server, send_until_refused(&pair.client));
	pair_reach_lane(&pair);
	put(CLIENT, "unread");
	await_unread(SERVER, 6);
	end_shut_down(&pair.server, SHUT_WR);
	expect_true(events_now(CLIENT) & POLLOUT);
	expect(send(CLIENT, "a", 1, MSG_DONTWAIT), 1);
	get(SERVER, "unreada");
}
END_TEST

START_TEST(a_lingering_close_delivers)
{
	set_linger(CLIENT, 100);
	end_send(&pair.client, UNREAD);
	end_close(&pair.client, 0);
	end_receive(&pair.server, UNREAD);
	end_expect(&pair.server, 0);
}
END_TEST

START_TEST(disconnecting_resets)
{
	expect(connect(CLIENT, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof(struct sockaddr)),
	       0);
	end_expect(&pair.server, ECONNRESET);
}
END_TEST

static void open_peer(void)
{
	end = peer_open(&peer);
}

static void leave_process(struct end *own, size_t how)
{
	end_send(own, UNREAD);
	if (how == 0)
		exit(EXIT_SUCCESS);
	if (how == 1)
		_exit(EXIT_SUCCESS);
	if (how == 2)
		quick_exit(EXIT_SUCCESS);
	if (how == 3)
		syscall(SYS_exit_group, EXIT_SUCCESS);
	if (how == 4)
		syscall(SYS_exit, EXIT_SUCCESS);
	fcntl(own->fd, F_SETFD, FD_CLOEXEC);
	execl("/bin/true", "true", NULL);
}

START_TEST(what_was_written_outlives_the_process)
{
	open_peer();
	peer_begin(&peer, leave_process, (size_t)_i);
	child_await(peer.pid);
	end_receive(&end, UNREAD);
	end_expect(&end, 0);
}
END_TEST

static ssize_t answer_in_flush(void *own, const char *bytes, size_t size)
{
	(void)bytes;
	/* musl ends a flush with an empty write. */
	if (!size)
		return 0;
	end_receive(own, 1);
	end_send(own, UNREAD);
	return (ssize_t)size;
}

static void exit_with_a_buffer_to_flush(struct end *own, size_t unused)
{
	(void)unused;
	expect_true(fputc('x', fopencookie(own, "w",
					   (cookie_io_functions_t){.write = answer_in_flush})) >=
		    0);
	end_send(own, UNREAD);
	exit(EXIT_SUCCESS);
}

/* stdio is flushed after every exit handler, the preload's among them. */
START_TEST(the_socket_works_until_the_very_end_of_exit)
{
	open_peer();
	peer_begin(&peer, exit_with_a_buffer_to_flush, 0);
	end_receive(&end, UNREAD);
	usleep(MOMENT_MS * 1000);
	end_send(&end, 1);
	end_receive(&end, UNREAD);
	end_expect(&end, 0);
	child_await(peer.pid);
}
END_TEST

START_TEST(a_killed_peer_ends_a_blocked_read)
{
	char byte;

	open_peer();
	peer_do(&peer, end_send, UNREAD);
	await_unread(end.fd, UNREAD);
	kill(peer.pid, SIGKILL);
	end_receive(&end, UNREAD);
	ssize_t size = read(end.fd, &byte, 1);
	/* Forced: over verbs a killed writer may have lost bytes, so its reader gets a reset. */
	if (size != 0 && verbs_expected())
		expect_error(size, ECONNRESET);
	else
		expect(size, 0);
}
END_TEST

/* The kernel's own setting, which libc's call does not show. */
static bool death_would_reset(int fd)
{
	struct linger linger = {0};

	expect(sys_getsockopt(fd, SOL_SOCKET, SO_LINGER, &linger, sizeof(linger)), 0);
	return linger.l_onoff;
}

static void come_to_rest(struct end *own, size_t unused)
{
	(void)unused;
	for (int64_t deadline = now_ms() + PATIENCE_MS; death_would_reset(own->fd); usleep(10000))
		expect_true(now_ms() < deadline);
}

START_TEST(a_peer_that_is_killed_at_rest_ends_the_stream)
{
	open_peer();
	come_to_rest(&end, 0);
	peer_do(&peer, come_to_rest, 0);
	kill(peer.pid, SIGKILL);
	end_expect(&end, 0);
	expect(events_now(end.fd), POLLIN | POLLOUT | POLLRDHUP);
	expect(shutdown(end.fd, SHUT_WR), 0);
}
END_TEST

START_TEST(a_peer_that_is_killed_with_unread_bytes_after_a_rest_resets)
{
	open_peer();
	peer_do(&peer, come_to_rest, 0);
	peer_stop(&peer);
	end_send(&end, KIB);
	kill(peer.pid, SIGKILL);
	end_expect(&end, ECONNRESET);
}
END_TEST

START_TEST(the_first_bytes_after_a_rest_are_guarded)
{
	open_peer();
	come_to_rest(&end, 0);
	uint64_t before = leg_bytes(end.fd);
	peer_begin(&peer, end_receive, 1);
	end_send(&end, 1);
	expect_lane(death_would_reset(end.fd) == verbs_expected());
	peer_await(&peer);
	expect_lane_carried_all(end.fd, before);
}
END_TEST

static void hand_back(struct end *own, size_t unused)
{
	(void)unused;
	expect(fclose(fdopen(dup(own->fd), "r")), 0);
}

START_TEST(both_ends_leave_at_once)
{
	open_peer();
	end_send(&end, UNREAD);
	peer_do(&peer, end_send, UNREAD);
	peer_begin(&peer, hand_back, 0);
	usleep((useconds_t)_i * 20);
	hand_back(&end, 0);
	peer_await(&peer);
	peer_do(&peer, end_receive, UNREAD);
	end_receive(&end, UNREAD);
	expect(peer_is_on_lane(&peer, &end), false);
	peer_finish(&peer);
	end_expect(&end, 0);
}
END_TEST

START_TEST(one_end_leaves_as_the_other_closes)
{
	open_peer();
	peer_do(&peer, end_send, UNREAD);
	peer_begin(&peer, end_close, 0);
	usleep((useconds_t)_i * 20);
	hand_back(&end, 0);
	end_receive(&end, UNREAD);
	end_expect(&end, 0);
}
END_TEST

START_TEST(a_stopped_peer_holds_up_no_close)
{
	open_peer();
	peer_stop(&peer);
	end_send(&end, UNREAD);
	end_close(&end, 0);
	peer_continue(&peer);
	peer_do(&peer, end_receive, UNREAD);
	peer_do(&peer, end_expect, 0);
}
END_TEST

static void resume_peer(void)
{
	usleep(10 * MOMENT_MS * 1000);
	peer_continue(&peer);
}

START_TEST(a_hand_back_sits_out_a_short_stop)
{
	struct task task;

	open_peer();
	peer_do(&peer, end_send, UNREAD);
	peer_stop(&peer);
	end_send(&end, UNREAD);
	task_start(&task, resume_peer);
	hand_back(&end, 0);
	task_join(&task);
	end_receive(&end, UNREAD);
	peer_do(&peer, end_receive, UNREAD);
}
END_TEST

/* Both write it all before either reads, which only works within the kernel's buffers. */
START_TEST(a_writer_can_count_on_tcps_buffers)
{
	const size_t size = 600 * KIB;

	open_peer();
	peer_begin(&peer, end_send, size);
	end_send(&end, size);
	peer_await(&peer);
	peer_begin(&peer, end_receive, size);
	end_receive(&end, size);
	peer_await(&peer);
}
END_TEST

START_TEST(full_buffers_are_handed_back_whole)
{
	size_t forth = fill(&pair.client), back = fill(&pair.server);

	hand_back(&pair.client, 0);
	end_receive(&pair.server, forth);
	end_receive(&pair.client, back);
	expect(pair_is_on_lane(&pair), false);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("ending");

	ADD_CASE(suite, "shutdown", WITH_A_LANE, a_half_close_leaves_the_other_direction,
		 shutting_down_reading_keeps_what_has_come, writing_after_a_shutdown_raises_sigpipe,
		 room_that_has_come_back_stays_through_a_half_close);
	ADD_CASE(suite, "close", WITH_A_LANE, the_second_write_to_a_closed_peer_fails,
		 closing_with_unread_bytes_resets, closing_without_lingering_resets,
		 a_reset_frees_the_port_at_once, a_lingering_close_delivers, disconnecting_resets,
		 full_buffers_are_handed_back_whole);
	tcase_add_loop_test(ADD_CASE(suite, "exit", WITH_NOTHING, a_killed_peer_ends_a_blocked_read,
				     a_peer_that_is_killed_at_rest_ends_the_stream,
				     a_peer_that_is_killed_with_unread_bytes_after_a_rest_resets,
				     the_first_bytes_after_a_rest_are_guarded,
				     the_socket_works_until_the_very_end_of_exit),
			    what_was_written_outlives_the_process, 0, 6);

	TCase *races = ADD_CASE(suite, "races", WITH_NOTHING, NULL);
	tcase_add_loop_test(races, both_ends_leave_at_once, 0, verbs_expected() ? 2 : 10);
	tcase_add_loop_test(races, one_end_leaves_as_the_other_closes, 0,
			    verbs_expected() ? 2 : 10);

	tcase_add_loop_test(races, an_abortive_close_is_a_reset_to_a_stopped_peer_too, 0, 2);
	tcase_add_test(races, the_fin_of_a_half_close_needs_its_process_no_more);
	tcase_add_loop_test(races, a_stream_ends_though_its_writer_stops_at_once, 0, 4);

	ADD_CASE(suite, "stalls", WITH_NOTHING, a_stopped_peer_holds_up_no_close,
		 a_hand_back_sits_out_a_short_stop, a_writer_can_count_on_tcps_buffers);
	return suite;
}
