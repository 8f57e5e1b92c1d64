/*
 * No call waits for a peer that is stopped, and nothing is lost by that. The order of events is the
 * proof: the peer is continued only once the call has returned, so a call that waits hangs.
 */
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "common.h"
#include "spawns.h"
#include "ways.h"

#define UNREAD 20000
#define SENT_AFTERWARDS 9000
#define NEARLY_A_LANE (480 * KIB)
#define WAY_LIMIT 100
#define NOBODY 65534

/* What is unread when the other end stops: bits of a row's number. */
enum {
	BY_THE_STOPPED_END = 1,
	BY_THE_RUNNING_END = 2,
	SITUATION_COUNT = 4,
};

static int situation, reports[2];

static size_t unread_by(int end)
{
	return situation & end ? UNREAD : 0;
}

/* Starts a process that continues this one at the first report, or when no reporter is left. */
static pid_t start_waker(void)
{
	expect(pipe(reports), 0);
	pid_t waker = fork();
	if (waker)
		return waker;
	close(reports[1]);
	expect_true(read(reports[0], &(char){0}, 1) >= 0);
	_exit(kill(getppid(), SIGCONT));
}

/* Has a peer with a lane call `action` while this process is stopped. */
static struct end stop_during(struct peer *peer, end_action *action)
{
	pid_t waker = start_waker();
	struct end end = peer_open(peer);
	uint64_t before = leg_bytes(end.fd);

	close(reports[1]);
	end_send(&end, unread_by(BY_THE_RUNNING_END));
	peer_do(peer, end_send, unread_by(BY_THE_STOPPED_END));
	expect_lane_carried_all(end.fd, before);
	peer_begin(peer, action, (size_t)getpid());
	expect(raise(SIGSTOP), 0);
	child_await(waker);
	return end;
}

/* The socket passes to something that cannot use the lane. */

static const struct way *ways[WAY_LIMIT], *way;

static void take_the_way(struct end *end, size_t stopped)
{
	/* Forced: a stopped writer's fresh bytes reach a new holder only later, when it runs. */
	struct errand errand = {
		.fd = end->fd,
		.report = reports[1],
		.out = end->out,
		.in = end->in,
		.to_write = SENT_AFTERWARDS,
		.later = unread_by(BY_THE_RUNNING_END) + SENT_AFTERWARDS,
	};

	await_state((pid_t)stopped, 'T');
	exit(way->take(&errand));
}

START_TEST(the_new_holder_goes_on)
{
	struct peer holder;
	char report = 0;

	way = ways[_i / SITUATION_COUNT];
	situation = _i % SITUATION_COUNT;
	struct end end = stop_during(&holder, take_the_way);
	end_receive(&end, unread_by(BY_THE_STOPPED_END) + SENT_AFTERWARDS);
	end_send(&end, SENT_AFTERWARDS);
	end_shut_down(&end, SHUT_WR);
	if (read(reports[0], &report, 1) != 1 || report != ERRAND_DONE)
		ck_abort_msg("%s: the errand was not done", way->name);
	child_await(holder.pid);
	end_expect(&end, 0);
}
END_TEST

static int list_ways(void)
{
	const struct way *const lists[] = {ways_of_executing, ways_of_forking,
					   ways_within_a_process};
	int count = 0;

	for (int i = 0; i < COUNT(lists); i++)
		for (const struct way *each = lists[i]; each->name && count < WAY_LIMIT; each++)
			if (!each->reads_first)
				ways[count++] = each;
	return count;
}

/* The writer goes. */

static void by_close(struct end *end)
{
	end_close(end, 0);
	close(reports[1]);
}

static void by_shutdown_and_close(struct end *end)
{
	end_shut_down(end, SHUT_WR);
	by_close(end);
}

static void by_exit(struct end *end)
{
	(void)end;
	exit(EXIT_SUCCESS);
}

static void by_close_and_bare_exit(struct end *end)
{
	end_close(end, 0);
	_exit(EXIT_SUCCESS);
}

static void by_exec(struct end *end)
{
	expect(fcntl(end->fd, F_SETFD, FD_CLOEXEC), 0);
	expect(execl("/bin/true", "true", NULL), 0);
}

static void by_exit_after_a_spawn(struct end *end)
{
	spawns[0]();
	by_exit(end);
}

static void by_exit_after_a_killed_worker(struct end *end)
{
	fork_worker(SIGKILL);
	by_exit(end);
}

static void (*const departures[])(struct end *end) = {
	by_close,
	by_shutdown_and_close,
	by_exit,
	by_close_and_bare_exit,
	by_exec,
	by_exit_after_a_spawn,
	by_exit_after_a_killed_worker,
};

static void (*departure)(struct end *end);
static bool fills_up;
static uint64_t *accepted; /* shared with the writer */

static void write_and_go(struct end *end, size_t stopped)
{
	await_state((pid_t)stopped, 'T');
	if (fills_up)
		fill(end);
	*accepted = end->out.offset;
	departure(end);
}

START_TEST(what_was_accepted_arrives)
{
	struct peer writer;

	situation = _i % SITUATION_COUNT;
	fills_up = _i / SITUATION_COUNT % 2;
	departure = departures[_i / SITUATION_COUNT / 2];
	accepted = mmap(NULL, sizeof(*accepted), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS,
			-1, 0);
	struct end end = stop_during(&writer, write_and_go);
	int ending = drain(&end);

	/*
	 * Closing with unread bytes is a reset, though a FIN that has been sent comes first.
	 * Forced: once the socket may be given away, those bytes reach it only when their writer
	 * runs.
	 */
	bool surely_resets = departure == by_close || departure == by_exit ||
			     departure == by_close_and_bare_exit;
	bool resets = situation & BY_THE_RUNNING_END && (ending || surely_resets);
	expect(ending, resets ? ECONNRESET : 0);
	if (!resets)
		expect(end.in.offset, *accepted);
}
END_TEST

static void half_close_and_die(struct end *end, size_t stopped)
{
	await_state((pid_t)stopped, 'T');
	end_send(end, KIB);
	end_shut_down(end, SHUT_WR);
	/* For the adapter to send all that. */
	usleep(2 * MOMENT_MS * 1000);
	raise(SIGKILL);
}

START_TEST(a_kill_after_a_half_close_leaves_a_whole_stream)
{
	struct peer writer;
	struct end end = stop_during(&writer, half_close_and_die);

	end_receive(&end, KIB);
	end_expect(&end, 0);
}
END_TEST

/* The reader stays. */

static struct end open_and_stop(struct peer *peer)
{
	struct end end = peer_open(peer);

	peer_do(peer, end_send, UNREAD);
	end_send(&end, unread_by(BY_THE_STOPPED_END));
	await_unread(end.fd, UNREAD);
	peer_stop(peer);
	return end;
}

START_TEST(unread_bytes_can_be_read_after_a_spawn)
{
	struct peer peer;

	situation = _i % 2;
	struct end end = open_and_stop(&peer);
	for (int half = 0; half < 2; half++) {
		spawns[_i / 2]();
		expect_true(events_now(end.fd) & POLLIN);
		await_unread(end.fd, UNREAD - half * UNREAD / 2);
		end_receive(&end, UNREAD / 2);
		end_send(&end, SENT_AFTERWARDS);
	}
	expect(events_now(end.fd), POLLOUT);
	peer_continue(&peer);
	peer_do(&peer, end_receive, unread_by(BY_THE_STOPPED_END) + 2 * SENT_AFTERWARDS);
	peer_reach_lane(&peer, &end);
	peer_finish(&peer);
}
END_TEST

static void kill_peer(const struct peer *peer)
{
	expect(kill(peer->pid, SIGKILL), 0);
	expect(waitpid(peer->pid, NULL, 0), peer->pid);
}

static void write_and_stop(struct end *end, size_t size)
{
	end_send(end, size);
	expect(raise(SIGSTOP), 0);
}

/* The writer then goes on, or is killed. */
START_TEST(unread_bytes_can_be_read_after_a_change_of_user)
{
	struct peer writer;
	struct end end = peer_open(&writer);
	uid_t user = geteuid();

	peer_begin(&writer, write_and_stop, UNREAD);
	expect(waitpid(writer.pid, NULL, WUNTRACED), writer.pid);
	for (int i = 0; i < 2; i++) {
		/* A user namespace may have no other user. */
		if (seteuid(NOBODY) != 0)
			expect_true(errno == EPERM || errno == EINVAL);
		expect(seteuid(user), 0);
		end_receive(&end, UNREAD / 4);
	}
	if (_i) {
		kill_peer(&writer);
		end_receive(&end, UNREAD / 2);
		return;
	}
	peer_continue(&writer);
	peer_await(&writer);
	peer_do(&writer, end_send, SENT_AFTERWARDS);
	end_receive(&end, UNREAD / 2 + SENT_AFTERWARDS);
	peer_reach_lane(&writer, &end);
	peer_finish(&writer);
}
END_TEST

/* Each takes the socket, has the writer killed, and returns whether the stream ended cleanly. */

static bool read_after_fdopen(const struct peer *writer, struct end *end)
{
	expect_true(fdopen(end->fd, "r"));
	kill_peer(writer);
	int ending = drain(end);
	expect_true(!ending || ending == ECONNRESET);
	return !ending;
}

static bool read_after_a_spawn(const struct peer *writer, struct end *end)
{
	spawns[0]();
	kill_peer(writer);
	return !drain(end);
}

static bool read_in_cat(const struct peer *writer, struct end *end)
{
	posix_spawn_file_actions_t actions;
	int output[2], status;
	pid_t cat;

	expect(pipe2(output, O_CLOEXEC), 0);
	posix_spawn_file_actions_init(&actions);
	posix_spawn_file_actions_adddup2(&actions, end->fd, STDIN_FILENO);
	posix_spawn_file_actions_adddup2(&actions, output[1], STDOUT_FILENO);
	posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
	expect(posix_spawnp(&cat, "cat", &actions, NULL, (char *[]){"cat", NULL}, environ), 0);
	close(output[1]);
	end_close(end, 0);
	kill_peer(writer);
	end->fd = output[0];
	expect(drain(end), 0);
	expect(waitpid(cat, &status, 0), cat);
	return !status;
}

static bool (*const readers[])(const struct peer *writer, struct end *end) = {
	read_in_cat, read_after_fdopen, read_after_a_spawn};

/* Forced: the writer dies just as its fresh bytes have to go to TCP, which may end in a reset. */
START_TEST(a_stream_that_a_kill_has_cut_has_no_clean_end)
{
	struct peer writer;

	situation = _i % 2;
	struct end end = open_and_stop(&writer);
	uint64_t whole = end.in.offset + UNREAD;
	if (readers[_i / 2](&writer, &end))
		expect(end.in.offset, whole);
}
END_TEST

static void write_and_die(struct end *end, size_t size)
{
	uint64_t before = leg_bytes(end->fd);

	end_send(end, size);
	expect_lane_carried_all(end->fd, before);
	raise(SIGKILL);
}

START_TEST(a_new_holder_gets_what_a_dead_writer_left)
{
	size_t size = verbs_expected() ? UNREAD : NEARLY_A_LANE;
	struct peer writer;
	struct end end = peer_open(&writer);
	uint64_t whole = end.in.offset + size;

	peer_begin(&writer, write_and_die, size);
	expect(waitpid(writer.pid, NULL, 0), writer.pid);
	/* Root may enlarge any buffer. A user namespace may have no other user, nor that right. */
	if (seteuid(NOBODY) != 0)
		expect_true(errno == EPERM || errno == EINVAL);
	expect_true(fdopen(end.fd, "r"));
	int ending = drain(&end);
	/* Forced: over verbs a killed writer's last bytes may be lost, with a reset. */
	if (ending == ECONNRESET && verbs_expected())
		return;
	expect(ending, 0);
	expect(end.in.offset, whole);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("stopped");

	add_table(suite, "holder", the_new_holder_goes_on, list_ways() * SITUATION_COUNT, 33);
	add_table(suite, "writer", what_was_accepted_arrives,
		  COUNT(departures) * 2 * SITUATION_COUNT, 21);
	add_table(suite, "ended", a_kill_after_a_half_close_leaves_a_whole_stream, 1, 1);
	add_table(suite, "reader", unread_bytes_can_be_read_after_a_spawn, SPAWN_COUNT * 2, 7);
	add_table(suite, "user", unread_bytes_can_be_read_after_a_change_of_user, 2, 1);
	add_table(suite, "killed", a_stream_that_a_kill_has_cut_has_no_clean_end,
		  COUNT(readers) * 2, 3);
	add_table(suite, "dead", a_new_holder_gets_what_a_dead_writer_left, 1, 1);
	return suite;
}
