/* A connection gets a lane again once what kept it on TCP has passed, and loses nothing by it. */
#include <sched.h>
#include <spawn.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "base/sys.h"
#include "common.h"
#include "spawns.h"

#define UNREAD 20000
#define NOBODY 65534

static int rounds(void)
{
	return verbs_expected() ? 3 : 8;
}

/* Causes. Each is over when it returns. */

static void a_spawn(struct end *end, size_t round)
{
	(void)end;
	spawns[round % SPAWN_COUNT]();
}

static void a_child_uses_it(struct end *end, int ending)
{
	pid_t child = fork();
	int status;

	if (!child) {
		expect(recv(end->fd, &(char){0}, 1, MSG_PEEK), 1);
		exit(ending ? raise(ending) : EXIT_SUCCESS);
	}
	expect(waitpid(child, &status, 0), child);
	expect(status, ending);
}

static void a_child_that_exits(struct end *end, size_t round)
{
	(void)round;
	a_child_uses_it(end, 0);
}

static void a_child_that_is_killed(struct end *end, size_t round)
{
	(void)round;
	a_child_uses_it(end, SIGKILL);
}

static void a_program_that_is_killed(struct end *end, size_t round)
{
	pid_t child;

	(void)end;
	(void)round;
	expect(posix_spawnp(&child, "sleep", NULL, NULL, (char *[]){"sleep", "60", NULL}, environ),
	       0);
	expect(kill(child, SIGKILL), 0);
	expect(waitpid(child, NULL, 0), child);
}

static void a_failed_exec(struct end *end, size_t round)
{
	expect(fcntl(end->fd, F_SETFD, round % 2 ? FD_CLOEXEC : 0), 0);
	expect_error(execl("/", "nothing", NULL), EACCES);
}

static void a_failed_spawn(struct end *end, size_t round)
{
	(void)end;
	(void)round;
	expect(posix_spawn(&(pid_t){0}, "/", NULL, NULL, (char *[]){"nothing", NULL}, environ),
	       EACCES);
}

static void becoming_a_daemon(struct end *end, size_t round)
{
	(void)end;
	(void)round;
	expect(daemon(true, true), 0);
}

/* The kernel refuses this to a process with a second thread. */
static void an_unshare(struct end *end, size_t round)
{
	(void)end;
	(void)round;
	expect(unshare(CLONE_VM), 0);
}

static void a_change_of_credentials(struct end *end, size_t round)
{
	(void)end;
	expect(round % 2 ? setgid(getgid()) : setuid(getuid()), 0);
}

static end_action *const causes[] = {
	a_spawn,       a_child_that_exits,	 a_child_that_is_killed,
	a_failed_exec, a_program_that_is_killed, a_failed_spawn,
	an_unshare,    a_change_of_credentials,	 becoming_a_daemon,
};

/* The peer is the end that connected. Only it may become a daemon: Check waits for this process. */
START_TEST(after_a_cause_that_has_passed)
{
	end_action *cause = causes[_i / 2];
	bool at_both_ends = _i % 2 && cause != becoming_a_daemon;
	struct peer peer;
	struct end end = peer_open(&peer);

	for (int round = 0; round < rounds(); round++) {
		end_send(&end, UNREAD);
		peer_do(&peer, end_send, UNREAD);
		peer_begin(&peer, cause, (size_t)round);
		if (at_both_ends)
			cause(&end, (size_t)round);
		peer_await(&peer);
		end_receive(&end, UNREAD);
		peer_do(&peer, end_receive, UNREAD);
		peer_reach_lane(&peer, &end);
	}
	peer_finish(&peer);
	end_expect(&end, 0);
}
END_TEST

/* Whoever is not root can only be so in a namespace, where there is no other user to become. */
static void drop_privileges(struct end *end, size_t unused)
{
	(void)end;
	(void)unused;
	if (setuid(NOBODY) != 0)
		expect(setuid(getuid()), 0);
}

START_TEST(after_both_ends_have_dropped_privileges)
{
	struct peer peer;
	struct end end = peer_open(&peer);

	peer_do(&peer, drop_privileges, 0);
	drop_privileges(&end, 0);
	peer_reach_lane(&peer, &end);
	spawns[0]();
	peer_reach_lane(&peer, &end);
	peer_finish(&peer);
}
END_TEST

static void await_on_tcp(struct end *end, size_t size)
{
	int unread = 0;

	for (int64_t began = now_ms(); (size_t)unread < size; usleep(1000)) {
		expect(sys_call(SYS_ioctl, end->fd, FIONREAD, &unread), 0);
		expect_true(now_ms() - began < PATIENCE_MS);
	}
}

/* Neither end makes a call of ours while the bytes lie there. */
START_TEST(after_unread_bytes_have_gone_to_tcp)
{
	struct peer peer;
	struct end end = peer_open(&peer);

	for (int round = 0; round < 3; round++) {
		uint64_t before = leg_bytes(end.fd);

		end_send(&end, UNREAD);
		expect_lane_carried_all(end.fd, before);
		peer_do(&peer, await_on_tcp, UNREAD);
		peer_do(&peer, end_receive, UNREAD);
		peer_reach_lane(&peer, &end);
	}
	peer_finish(&peer);
}
END_TEST

START_TEST(after_the_buffers_were_full)
{
	struct peer peer;
	struct end end = peer_open(&peer);

	for (int round = 0; round < 3; round++) {
		peer_do(&peer, end_receive, fill(&end));
		peer_reach_lane(&peer, &end);
	}
	peer_finish(&peer);
}
END_TEST

static void expect_tcp_for_a_while(struct peer *peer, struct end *end)
{
	for (int i = 0; i < 200; i++) {
		expect(peer_is_on_lane(peer, end), false);
		usleep(1000);
	}
}

static void wait_at_gate(int gate)
{
	expect(read(gate, &(char){0}, 1), 1);
}

/* The child never touches the socket. It closes it and lives on, or it starts a program. */
START_TEST(only_when_a_forked_child_has_let_go)
{
	struct peer peer;
	struct end end = peer_open(&peer);
	int gate[2];

	expect(pipe(gate), 0);
	expect(fcntl(end.fd, F_SETFD, FD_CLOEXEC), 0);
	pid_t child = fork();
	if (!child) {
		wait_at_gate(gate[0]);
		if (_i)
			execlp("sleep", "sleep", "60", NULL);
		end_close(&end, 0);
		wait_at_gate(gate[0]);
	}
	expect_tcp_for_a_while(&peer, &end);
	put(gate[1], "a");
	peer_reach_lane(&peer, &end);
	expect(waitpid(child, NULL, WNOHANG), 0);
	expect(kill(child, SIGKILL), 0);
	peer_finish(&peer);
}
END_TEST

/* A fork shares the set, so what one process changes holds for the other too. */
static const struct {
	bool is_by_child;
	int operation;
} edits[] = {
	{true, EPOLL_CTL_MOD},
	{true, EPOLL_CTL_DEL},
	{false, EPOLL_CTL_MOD},
	{false, EPOLL_CTL_DEL},
};

static void expect_edit_to_hold(struct peer *peer, struct end *end, int set, int operation)
{
	struct epoll_event event = {.events = EPOLLOUT};

	if (operation == EPOLL_CTL_MOD) {
		expect_tcp_for_a_while(peer, end);
	} else {
		peer_reach_lane(peer, end);
		peer_do(peer, end_send, 1);
		await_unread(end->fd, 1);
		expect(epoll_wait(set, &(struct epoll_event){0}, 1, 0), 0);
		expect(epoll_ctl(set, EPOLL_CTL_ADD, end->fd, &event), 0);
	}
	expect(epoll_wait(set, &event, 1, 0), 1);
	expect(event.events, EPOLLOUT);
}

START_TEST(with_no_registration_that_another_holder_has_changed)
{
	struct epoll_event event = {.events = EPOLLIN};
	struct peer peer;
	struct end end = peer_open(&peer);
	int set = epoll_create1(0), edited[2];

	expect(epoll_ctl(set, EPOLL_CTL_ADD, end.fd, &event), 0);
	expect(epoll_wait(set, &event, 1, 0), 0);
	expect(event.data.u64, 0);
	expect(pipe(edited), 0);
	event.events = EPOLLOUT;
	pid_t child = fork();
	if (edits[_i].is_by_child == !child) {
		expect(epoll_ctl(set, edits[_i].operation, end.fd, &event), 0);
		end_close(&end, 0);
		put(edited[1], "!");
	} else {
		expect(read(edited[0], &(char){0}, 1), 1);
		expect_edit_to_hold(&peer, &end, set, edits[_i].operation);
	}
	if (!child)
		exit(EXIT_SUCCESS);
	child_await(child);
	peer_finish(&peer);
}
END_TEST

static void get_late_word(struct end *end, size_t unused)
{
	(void)unused;
	get(end->fd, "late");
}

/* The shell leaves at once. Its child waits at a gate, and then writes to the socket. */
START_TEST(only_when_a_grandchild_has_gone)
{
	static const char *const launchers[] = {"", "setsid"};
	int gate[2], reports[2];
	struct peer peer;
	struct end end = peer_open(&peer);
	char *command, report;

	expect(pipe(gate) | pipe(reports), 0);
	expect(fcntl(gate[1], F_SETFD, FD_CLOEXEC), 0);
	expect_true(asprintf(&command,
			     "%s bash -c 'read -u %d; printf late >&%d; echo >&%d' </dev/null &",
			     launchers[_i], gate[0], end.fd, reports[1]) > 0);
	expect(system(command), 0); /* NOLINT(cert-env33-c) */
	expect_tcp_for_a_while(&peer, &end);
	close(gate[1]);
	expect(read(reports[0], &report, 1), 1);
	peer_do(&peer, get_late_word, 0);
	peer_reach_lane(&peer, &end);
	peer_finish(&peer);
}
END_TEST

static const int shortages[] = {
	RLIMIT_NOFILE,
#ifndef __SANITIZE_ADDRESS__
	RLIMIT_AS,
#endif
};

/* The first call begins it, and the second ends it. */
static void toggle_shortage(struct end *end, size_t index)
{
	static struct rlimit usual;
	int resource = shortages[index];
	rlim_t limit = usual.rlim_cur;

	(void)end;
	if (!limit) {
		expect(getrlimit(resource, &usual), 0);
		limit = resource == RLIMIT_AS ? address_space() + MIB : STDERR_FILENO + 1;
	}
	expect(setrlimit(resource, &(struct rlimit){limit, usual.rlim_max}), 0);
}

START_TEST(after_a_shortage)
{
	size_t index = (size_t)_i / 2;
	struct peer peer;
	struct end end = peer_connect(&peer);

	for (int turn = 0; turn < 2; turn++) {
		if (_i % 2)
			toggle_shortage(&end, index);
		else
			peer_do(&peer, toggle_shortage, index);
		if (!turn)
			expect_tcp_for_a_while(&peer, &end);
	}
	peer_reach_lane(&peer, &end);
	peer_finish(&peer);
}
END_TEST

/* Either end of the old connection becomes the client of the new one. */
START_TEST(when_the_socket_is_connected_again)
{
	int listener = listener_open(AF_INET);
	struct sockaddr_storage address;
	socklen_t length = test_address(AF_INET, local_port(listener), &address);

	pair_open(&pair);
	for (int round = 0; round < rounds(); round++) {
		struct end *kept = _i && !round ? &pair.server : &pair.client;
		struct end *other = kept == &pair.client ? &pair.server : &pair.client;
		int fd = kept->fd;

		end_send(other, round % 2 * UNREAD);
		expect(connect(fd, &(struct sockaddr){.sa_family = AF_UNSPEC},
			       sizeof(struct sockaddr)),
		       0);
		expect(drain(other), ECONNRESET);
		end_close(other, 0);
		expect(connect(fd, (struct sockaddr *)&address, length), 0);
		pair.server = end_accept(listener);
		pair.client = (struct end){fd, .out = pair.server.in, .in = pair.server.out};
		pair_reach_lane(&pair);
	}
}
END_TEST

static struct peer busy_peer;
static struct end busy_end;
static _Atomic bool spawning_is_over;
static _Atomic int exchanges_on_a_lane;

static void exchange_until_told(void)
{
	while (!spawning_is_over) {
		peer_begin(&busy_peer, end_receive, 5 * UNREAD);
		peer_begin(&busy_peer, end_send, 5 * UNREAD);
		end_send(&busy_end, 5 * UNREAD);
		end_receive(&busy_end, 5 * UNREAD);
		peer_await(&busy_peer);
		peer_await(&busy_peer);
		exchanges_on_a_lane += peer_is_on_lane(&busy_peer, &busy_end) == lanes_expected();
	}
}

START_TEST(between_spawns_beside_a_busy_thread)
{
	struct task traffic;

	busy_end = peer_open(&busy_peer);
	task_start(&traffic, exchange_until_told);
	for (int round = 0; round < 3 * rounds(); round++) {
		spawns[round % SPAWN_COUNT]();
		for (int seen = exchanges_on_a_lane;
		     round % 3 == 2 && exchanges_on_a_lane < seen + 2;)
			usleep(1000);
	}
	spawning_is_over = true;
	task_join(&traffic);
	peer_finish(&busy_peer);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("returning");

	add_table(suite, "causes", after_a_cause_that_has_passed, COUNT(causes) * 2 - 1, 7);
	add_table(suite, "privileges", after_both_ends_have_dropped_privileges, 1, 1);
	add_table(suite, "stale", after_unread_bytes_have_gone_to_tcp, 1, 1);
	add_table(suite, "full", after_the_buffers_were_full, 1, 1);
	add_table(suite, "child", only_when_a_forked_child_has_let_go, 2, 2);
	add_table(suite, "grandchild", only_when_a_grandchild_has_gone, 2, 2);
	add_table(suite, "epoll", with_no_registration_that_another_holder_has_changed,
		  COUNT(edits), 3);
	add_table(suite, "shortage", after_a_shortage, COUNT(shortages) * 2, 4);
	add_table(suite, "reconnect", when_the_socket_is_connected_again, 2, 2);
	add_table(suite, "busy", between_spawns_beside_a_busy_thread, 1, 1);
	return suite;
}
