/* Bytes that a send has accepted arrive once, and the stream ends as on TCP, whoever reads it. */
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/wait.h>

#include "custody.h"

#define LAST_WORDS (30 * KIB)
#define EVERYTHING (64 * MIB)
#define PAUSE_MS 300

static void write_and_end(struct end *own, size_t ending)
{
	end_send(own, LAST_WORDS);
	end_by(own, ending);
}

/* Returns the size that the stream will have. */
static size_t begin_last_words(enum ending ending)
{
	open_connection();
	peer_begin(&peer, write_and_end, ending);
	return end.in.offset + LAST_WORDS;
}

START_TEST(the_writer_ends_as_its_reader_hands_over)
{
	enum ending ending = _i % ENDING_COUNT;
	size_t size = begin_last_words(ending);

	await_events(end.fd, POLLIN);
	expect_whole_stream(read_elsewhere(_i / ENDING_COUNT, EVERYTHING), size, ending);
	await_ending(ending);
}
END_TEST

START_TEST(holders_read_a_finished_stream_in_turn)
{
	enum ending ending = _i % ENDING_COUNT;
	enum way way = _i / ENDING_COUNT;
	size_t size = begin_last_words(ending);

	await_ending(ending);
	int error = read_elsewhere(way, 800);
	if (!error)
		error = read_elsewhere((way + 1) % WAY_COUNT, 5000);
	expect_whole_stream(error ? error : drain(&end), size, ending);
}
END_TEST

/* Once bytes have lain unread, their writer is not needed any more. On verbs neither. */
START_TEST(old_bytes_outlive_their_writer)
{
	bool is_killed = _i / WAY_COUNT;

	open_connection();
	size_t size = end.in.offset + LAST_WORDS;
	peer_do(&peer, end_send, LAST_WORDS);
	await_on_tcp(LAST_WORDS);
	peer_stop(&peer);
	if (is_killed) {
		expect(kill(peer.pid, SIGKILL), 0);
		await_ending(BY_SIGKILL);
	}
	expect(read_elsewhere(_i % WAY_COUNT, is_killed ? EVERYTHING : LAST_WORDS), 0);
	expect(end.in.offset, size);
}
END_TEST

static void write_and_stop(struct end *own, size_t size)
{
	end_send(own, size);
	expect(raise(SIGSTOP), 0);
}

static void have_peer_write_and_stop(void)
{
	int status;

	peer_begin(&peer, write_and_stop, LAST_WORDS);
	expect(waitpid(peer.pid, &status, WUNTRACED), peer.pid);
	expect_true(WIFSTOPPED(status));
}

static int late_signal;

static void signal_peer_later(void)
{
	usleep(PAUSE_MS * 1000);
	expect(kill(peer.pid, late_signal), 0);
}

/*
 * Only the writer's socket can put fresh bytes where a new holder finds them. If it is killed
 * first, they may be lost, but never in silence.
 */
START_TEST(fresh_bytes_come_when_their_writer_runs)
{
	struct task task;

	open_connection();
	size_t size = end.in.offset + LAST_WORDS;
	have_peer_write_and_stop();
	late_signal = _i / WAY_COUNT ? SIGKILL : SIGCONT;
	task_start(&task, signal_peer_later);
	int error = read_elsewhere(_i % WAY_COUNT, LAST_WORDS);
	if (late_signal == SIGCONT || !lanes_expected() || error != ECONNRESET)
		expect_whole_stream(error, size, BY_CLOSE);
	task_join(&task);
}
END_TEST

static void change_user_and_back(bool changes_group)
{
	/* Only root can be somebody else. */
	uid_t user = geteuid(), other = user ? user : 65534;
	gid_t group = getegid();

	if (changes_group) {
		expect(setegid(user ? group : other), 0);
		expect(setegid(group), 0);
	} else {
		expect(seteuid(other), 0);
		expect(seteuid(user), 0);
	}
}

/* A verbs lane goes with the old user, so there fresh bytes would need their writer to run. */
START_TEST(a_change_of_user_beside_a_stopped_writer)
{
	open_connection();
	if (_i / 2) {
		have_peer_write_and_stop();
		await_unread(end.fd, LAST_WORDS);
	} else {
		peer_do(&peer, end_send, LAST_WORDS);
		await_on_tcp(LAST_WORDS);
		peer_stop(&peer);
	}
	change_user_and_back(_i % 2);
	if (_i / 2 && verbs_expected())
		peer_continue(&peer);
	end_receive(&end, LAST_WORDS);
	peer_continue(&peer);
	if (_i / 2)
		peer_await(&peer);
	peer_is_on_lane(&peer, &end);
}
END_TEST

/* Its own lane's bytes need nobody else, whatever takes the process off the lane. */
START_TEST(the_reader_keeps_fresh_bytes_beside_a_stopped_writer)
{
	open_connection();
	have_peer_write_and_stop();
	await_unread(end.fd, LAST_WORDS);
	end_receive(&end, KIB);
	switch (_i) {
	case 0:
		expect(read_elsewhere(TO_FORKED, 0), 0);
		break;
	case 1:
		expect(read_elsewhere(TO_SPAWNED_BARE, 0), 0);
		break;
	case 2:
		set_option(end.fd, SOL_SOCKET, SO_RCVLOWAT, 2);
		set_option(end.fd, SOL_SOCKET, SO_RCVLOWAT, 1);
		break;
	default:
		usleep(PAUSE_MS * 1000);
	}
	end_receive(&end, LAST_WORDS - 2 * KIB);
	peer_continue(&peer);
	peer_await(&peer);
	peer_do(&peer, end_send, KIB);
	end_receive(&end, 2 * KIB);
	peer_do(&peer, end_close, 0);
	end_expect(&end, 0);
}
END_TEST

START_TEST(a_socket_passed_after_its_peer_left_is_the_same_socket)
{
	struct sockaddr_in before = {0}, after = {0};
	socklen_t length = sizeof(before);

	open_connection();
	size_t size = end.in.offset + LAST_WORDS;
	expect(getpeername(end.fd, (struct sockaddr *)&before, &length), 0);
	peer_begin(&peer, write_and_end, _i);
	await_ending(_i);
	end.fd = pass_to_self(end.fd);
	expect(get_option(end.fd, SOL_SOCKET, SO_PROTOCOL), IPPROTO_TCP);
	expect(getpeername(end.fd, (struct sockaddr *)&after, &length), 0);
	expect(memcmp(&before, &after, sizeof(before)), 0);
	await_events(end.fd, POLLRDHUP);
	expect(events_now(end.fd), POLLIN | POLLOUT | POLLRDHUP);
	expect_whole_stream(drain(&end), size, _i);
	put(end.fd, "x");
	await_events(end.fd, POLLHUP);
	expect_error(send(end.fd, "x", 1, MSG_NOSIGNAL), EPIPE);
}
END_TEST

/* An event loop goes on after a spawn, with whatever socket then holds a dead writer's bytes. */
START_TEST(an_epoll_entry_outlives_a_hand_over)
{
	struct epoll_event event = {.events = EPOLLIN};
	int set = epoll_create1(EPOLL_CLOEXEC);

	open_connection();
	expect(epoll_ctl(set, EPOLL_CTL_ADD, end.fd, &event), 0);
	peer_reach_lane(&peer, &end);
	size_t size = end.in.offset + LAST_WORDS;
	peer_begin(&peer, write_and_end, BY_SIGKILL);
	await_ending(BY_SIGKILL);
	expect(read_elsewhere(_i, 0), 0);
	expect(epoll_wait(set, &event, 1, PATIENCE_MS), 1);
	expect_whole_stream(drain(&end), size, BY_SIGKILL);
	expect(epoll_ctl(set, EPOLL_CTL_DEL, end.fd, NULL), 0);
}
END_TEST

/* A writer that gives up on a reader that is merely busy. */

static int reports[2];

static void fill_and_end(struct end *own, size_t ending)
{
	fill(own);
	expect(write(reports[1], &own->out.offset, sizeof(uint64_t)), sizeof(uint64_t));
	end_by(own, ending);
}

static void shrink_send_buffer(struct end *own, size_t size)
{
	set_option(own->fd, SOL_SOCKET, SO_SNDBUF, (int)size);
}

static void limit_unsent_bytes(struct end *own, size_t size)
{
	set_option(own->fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, (int)size);
}

static void fill_then_end(end_action *setting, enum ending ending)
{
	uint64_t size;

	expect(pipe2(reports, O_CLOEXEC), 0);
	open_connection();
	if (setting)
		peer_do(&peer, setting, 16 * KIB);
	peer_begin(&peer, fill_and_end, ending);
	await_ending(ending);
	expect(read(reports[0], &size, sizeof(size)), sizeof(size));
	expect_whole_stream(drain(&end), size, ending);
}

static end_action *const settings[] = {shrink_send_buffer, limit_unsent_bytes, NULL};

START_TEST(all_that_a_blocked_writer_got_rid_of_arrives)
{
	fill_then_end(settings[_i / ENDING_COUNT], _i % ENDING_COUNT);
}
END_TEST

START_TEST(also_where_the_host_limits_unsent_bytes)
{
	enter_own_network();
	int fd = open("/proc/sys/net/ipv4/tcp_notsent_lowat", O_WRONLY | O_CLOEXEC);
	put(fd, "131072");
	close(fd);
	fill_then_end(NULL, _i);
}
END_TEST

/* A writer that has never read a byte, and has a thread blocked in a read. */

static struct end *blocked_end;

static void read_for_ever(void)
{
	expect(read(blocked_end->fd, &(char){0}, 1), 0);
}

static void start_reader_thread(struct end *own, size_t unused)
{
	static struct task task;

	(void)unused;
	blocked_end = own;
	task_start_blocked(&task, read_for_ever);
}

START_TEST(a_one_way_writer_with_a_reader_thread_ends_cleanly)
{
	int64_t deadline = now_ms() + 7 * (int64_t)PATIENCE_MS;
	uint64_t before;

	end = peer_connect(&peer);
	peer_do(&peer, start_reader_thread, 0);
	do {
		expect_true(now_ms() < deadline);
		before = leg_bytes(end.fd);
		peer_begin(&peer, end_send, KIB);
		end_receive(&end, KIB);
		peer_await(&peer);
		usleep(500);
	} while ((leg_bytes(end.fd) == before) != lanes_expected());
	size_t size = end.in.offset;
	peer_begin(&peer, end_by, BY_EXIT + _i);
	await_ending(BY_EXIT + _i);
	expect_whole_stream(drain(&end), size, BY_EXIT + _i);
}
END_TEST

/* The kernel's TIME_WAIT is with the end that was first to send a FIN. */

static bool is_in_time_wait(unsigned port, unsigned far_port)
{
	FILE *table = fopen("/proc/net/tcp", "re");
	char line[256], own[16], far[16];
	bool found = false;

	expect_true(table);
	snprintf(own, sizeof(own), ":%04X ", port);
	snprintf(far, sizeof(far), ":%04X 06 ", far_port);
	while (!found && fgets(line, sizeof(line), table))
		found = strstr(line, own) && strstr(line, far);
	fclose(table);
	return found;
}

START_TEST(the_end_that_finishes_first_keeps_time_wait)
{
	/* The later ones may have a spare lane. */
	for (int round = 0; round < 3; round++) {
		pair_open(&pair);
		struct end *first = _i & 1 ? &pair.client : &pair.server;
		struct end *second = _i & 1 ? &pair.server : &pair.client;
		unsigned port = local_port(first->fd), far_port = local_port(second->fd);

		end_send(first, KIB);
		(_i & 2 ? end_close : end_shut_down)(first, SHUT_WR);
		expect(drain(second), 0);
		end_close(second, 0);
		if (first->fd >= 0) {
			end_expect(first, 0);
			end_close(first, 0);
		}
		for (int64_t deadline = now_ms() + PATIENCE_MS; !is_in_time_wait(port, far_port);
		     usleep(1000))
			expect_true(now_ms() < deadline);
		expect(is_in_time_wait(far_port, port), false);
	}
}
END_TEST

/* As a client does that answers the last reply with TLS's close_notify. */
START_TEST(a_send_after_the_peers_close_leaves_the_end_of_file)
{
	open_connection();
	peer_do(&peer, end_send, KIB);
	peer_do(&peer, end_close, 0);
	put(end.fd, "x");
	await_events(end.fd, POLLHUP);
	end_receive(&end, KIB);
	end_expect(&end, 0);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("accepted");

	add_table(suite, "race", the_writer_ends_as_its_reader_hands_over, WAY_COUNT * ENDING_COUNT,
		  13);
	add_table(suite, "turns", holders_read_a_finished_stream_in_turn, WAY_COUNT * ENDING_COUNT,
		  16);
	add_table(suite, "old", old_bytes_outlive_their_writer, 2 * WAY_COUNT, 6);
	add_table(suite, "fresh", fresh_bytes_come_when_their_writer_runs, 2 * WAY_COUNT,
		  2 * WAY_COUNT);
	add_table(suite, "kept", the_reader_keeps_fresh_bytes_beside_a_stopped_writer, 4, 4);
	add_table(suite, "user", a_change_of_user_beside_a_stopped_writer, 4, 3);
	add_table(suite, "passed", a_socket_passed_after_its_peer_left_is_the_same_socket,
		  BY_SIGTERM, BY_SIGTERM);
	add_table(suite, "epoll", an_epoll_entry_outlives_a_hand_over, WAY_COUNT, WAY_COUNT);
	add_table(suite, "full", all_that_a_blocked_writer_got_rid_of_arrives,
		  COUNT(settings) * ENDING_COUNT, 15);
	/* The setting is a whole network namespace's, and a device is in the first. */
	if (!verbs_expected())
		add_table(suite, "host", also_where_the_host_limits_unsent_bytes, ENDING_COUNT, 3);
	add_table(suite, "one-way", a_one_way_writer_with_a_reader_thread_ends_cleanly,
		  ENDING_COUNT - BY_EXIT, ENDING_COUNT);
	add_table(suite, "time-wait", the_end_that_finishes_first_keeps_time_wait, 4, 4);
	add_table(suite, "late", a_send_after_the_peers_close_leaves_the_end_of_file, 12, 4);
	return suite;
}
