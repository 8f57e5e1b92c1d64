/* Peers that are killed or stopped. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/sendfile.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/sys.h"
#include "faults/pattern.h"
#include "support/pair.h"
#include "support/suite.h"

#define PIECE 32768
#define FLOOD ((size_t)64 * 1024 * 1024)
#define FEW_BYTES 5000
#define MORE_THAN_A_LANE ((size_t)1024 * 1024)
#define KILLS_IN_A_CASE 10

struct killer {
	pid_t victim;
	useconds_t delay;
	pthread_t thread;
	uint64_t dead_at;
};

static void *kill_later(void *argument)
{
	struct killer *killer = argument;

	usleep(killer->delay);
	kill(killer->victim, SIGKILL);
	waitpid(killer->victim, NULL, 0);
	killer->dead_at = clock_now();
	return NULL;
}

static void start_killer(struct killer *killer, const struct peer *peer, useconds_t delay)
{
	*killer = (struct killer){.victim = peer->pid, .delay = delay};
	ck_assert_int_eq(pthread_create(&killer->thread, NULL, kill_later, killer), 0);
}

static void expect_prompt_news(struct killer *killer)
{
	uint64_t learned_at = clock_now();

	pthread_join(killer->thread, NULL);
	ck_assert_uint_lt(learned_at, killer->dead_at + SECOND);
}

/* Forced: over verbs a killed writer may have lost bytes, so its reader gets a reset. */
static void expect_end_of_stream(ssize_t size)
{
	if (size < 0 && verbs_expected())
		ck_assert_int_eq(errno, ECONNRESET);
	else
		ck_assert_int_eq(size, 0);
}

/* Each of these returns only when the peer has died. */

static void block_in_peek(int fd)
{
	char bytes[2];

	expect_end_of_stream(recv(fd, bytes, sizeof(bytes), MSG_PEEK | MSG_WAITALL));
}

static void block_in_read(int fd)
{
	expect_end_of_stream(read(fd, &(char){0}, 1));
}

static void block_in_splice(int fd)
{
	int ends[2];

	ck_assert_int_eq(pipe(ends), 0);
	expect_end_of_stream(splice(fd, NULL, ends[1], NULL, 1, 0));
}

static void block_in_poll(int fd)
{
	ck_assert_int_eq(poll(&(struct pollfd){fd, POLLRDHUP, 0}, 1, -1), 1);
	block_in_read(fd);
}

static void block_in_select(int fd)
{
	fd_set readable;

	FD_ZERO(&readable);
	FD_SET(fd, &readable);
	ck_assert_int_eq(select(fd + 1, &readable, NULL, NULL, NULL), 1);
	block_in_read(fd);
}

static void await_epoll(int fd, uint32_t events)
{
	struct epoll_event event = {.events = events};
	int set = epoll_create1(0);

	ck_assert_int_eq(epoll_ctl(set, EPOLL_CTL_ADD, fd, &event), 0);
	ck_assert_int_eq(epoll_wait(set, &event, 1, -1), 1);
}

static void block_in_epoll(int fd)
{
	await_epoll(fd, EPOLLIN);
	block_in_read(fd);
}

static void block_in_edge_epoll(int fd)
{
	await_epoll(fd, EPOLLIN | EPOLLET);
	block_in_read(fd);
}

static const char zeros[PIECE];

static void block_in_send(int fd)
{
	while (send(fd, zeros, sizeof(zeros), MSG_NOSIGNAL) > 0)
		;
	ck_assert_int_eq(errno, ECONNRESET);
}

static void block_in_sendfile(int fd)
{
	int file = memfd_create("zeros", 0);

	ck_assert_int_eq(ftruncate(file, FLOOD), 0);
	(void)signal(SIGPIPE, SIG_IGN);
	while (sendfile(fd, file, NULL, FLOOD) > 0)
		;
	ck_assert(errno == ECONNRESET || errno == EPIPE);
}

static void block_for_room(int fd, bool by_epoll)
{
	while (send(fd, zeros, sizeof(zeros), MSG_NOSIGNAL | MSG_DONTWAIT) > 0 || errno == EAGAIN) {
		if (by_epoll)
			await_epoll(fd, EPOLLOUT | EPOLLET);
		else
			poll(&(struct pollfd){fd, POLLOUT, 0}, 1, -1);
	}
	ck_assert_int_eq(errno, ECONNRESET);
}

static void block_in_poll_for_room(int fd)
{
	block_for_room(fd, false);
}

static void block_in_epoll_for_room(int fd)
{
	block_for_room(fd, true);
}

static void (*const blocking_calls[])(int fd) = {
	block_in_read,	   block_in_peek,	   block_in_splice,	    block_in_poll,
	block_in_select,   block_in_epoll,	   block_in_edge_epoll,	    block_in_send,
	block_in_sendfile, block_in_poll_for_room, block_in_epoll_for_room,
};

START_TEST(a_blocked_call_learns_of_a_death)
{
	struct killer killer;
	struct peer peer;
	struct end end = peer_open(&peer);

	start_killer(&killer, &peer, 100000);
	blocking_calls[_i](end.fd);
	expect_prompt_news(&killer);
}

START_TEST(bytes_that_arrived_outlive_their_sender)
{
	struct peer peer;
	struct end end = peer_open(&peer);

	peer_do(&peer, end_send, 1);
	poll(&(struct pollfd){end.fd, POLLIN, 0}, 1, -1);
	kill_later(&(struct killer){.victim = peer.pid});
	end_receive(&end, 1);
	block_in_read(end.fd);
}

START_TEST(a_stopped_peer_holds_up_no_close)
{
	struct peer peer;
	struct end end = peer_open(&peer);

	peer_stop(&peer);
	end_send(&end, FEW_BYTES);
	if (_i)
		end_shut_down(&end, SHUT_WR);
	end_close(&end, 0);
	peer_continue(&peer);
	peer_do(&peer, end_receive, FEW_BYTES);
	peer_do(&peer, end_expect, 0);
	peer_finish(&peer);
}

/* What the victim's calls have accepted, which the survivor can see after its death. */
static _Atomic uint64_t *accepted;

static void share_count(void)
{
	accepted = mmap(NULL, sizeof(*accepted), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS,
			-1, 0);
	ck_assert_ptr_ne(accepted, MAP_FAILED);
}

static ssize_t send_piece(struct end *end, int flags)
{
	char piece[PIECE];
	size_t size = seeded_size(end->out, sizeof(piece));

	seeded_fill(end->out, piece, size);
	ssize_t sent = send(end->fd, piece, size, flags | MSG_NOSIGNAL);
	end->out.offset += sent > 0 ? (size_t)sent : 0;
	return sent;
}

/* Reads until the stream ends, which it may do short only with a reset. */
static void read_to_the_end(struct end *end, bool sends)
{
	char piece[PIECE];
	bool was_reset = false;
	ssize_t size;

	do {
		if (sends && send_piece(end, MSG_DONTWAIT) < 0)
			was_reset |= errno == ECONNRESET;
		size = read(end->fd, piece, sizeof(piece));
		if (size > 0 && seeded_match(end->in, piece, size) != (size_t)size)
			ck_abort_msg("a wrong byte after %ju", (uintmax_t)end->in.offset);
		end->in.offset += size > 0 ? (size_t)size : 0;
	} while (size > 0);
	if (size < 0)
		ck_assert_int_eq(errno, ECONNRESET);
	else if (!was_reset)
		ck_assert_uint_ge(end->in.offset, *accepted);
}

static void fork_idle_child(struct end *end, size_t unused)
{
	(void)end;
	(void)unused;
	if (fork() == 0)
		_exit(usleep(200000));
}

static void flood(struct end *end, size_t unused)
{
	(void)unused;
	while (send_piece(end, MSG_DONTWAIT) > 0)
		*accepted = end->out.offset;
}

static void send_and_count(struct end *end, size_t size)
{
	end_send(end, size);
	*accepted = end->out.offset;
}

/* The roles are turned round: this process is stopped, by a child that then sees the peer exit. */
START_TEST(a_stopped_peer_holds_up_no_exit)
{
	share_count();
	struct peer peer;
	struct end end = peer_open(&peer);
	int exited = (int)sys_call(SYS_pidfd_open, peer.pid, 0);

	if (_i)
		peer_do(&peer, fork_idle_child, 0);
	peer_do(&peer, send_and_count, FEW_BYTES);
	peer_do(&peer, flood, 0);
	pid_t watcher = fork();
	if (!watcher) {
		kill(getppid(), SIGSTOP);
		peer_begin(&peer, NULL, 0);
		int ready = poll(&(struct pollfd){exited, POLLIN, 0}, 1, 10000);
		kill(getppid(), SIGCONT);
		_exit(ready != 1);
	}
	child_await(watcher);
	child_await(peer.pid);
	read_to_the_end(&end, false);
}

enum {
	VICTIM_IS_STOPPED = 1,
	SURVIVOR_SENDS = 2,
	LEAVES_BY_SHUTDOWN = 4,
	LEAVE_VARIANTS = 6
};

/* Both leave the lane on the calling thread. Returns whether the call has reported the reset. */
static bool leave(int fd, int variant)
{
	static char bytes[MORE_THAN_A_LANE];

	if (variant & LEAVES_BY_SHUTDOWN) {
		shutdown(fd, SHUT_WR);
		return false;
	}
	return send(fd, bytes, sizeof(bytes), MSG_DONTWAIT | MSG_NOSIGNAL) < 0 &&
	       errno == ECONNRESET;
}

/* The tracer kills the peer somewhere between the two stops. */
static _Noreturn void leave_under_trace(_Atomic pid_t *victim, int variant)
{
	struct peer peer;
	struct end end = peer_open(&peer);

	*victim = peer.pid;
	if (variant & VICTIM_IS_STOPPED)
		peer_stop(&peer);
	end_send(&end, FEW_BYTES);
	ck_assert_int_eq(ptrace(PTRACE_TRACEME, 0, NULL, NULL), 0);
	(void)raise(SIGSTOP);
	bool was_reset = leave(end.fd, variant);
	(void)raise(SIGURG);
	ck_assert_int_eq(poll(&(struct pollfd){end.fd, POLLRDHUP, 0}, 1, -1), 1);
	if (variant & SURVIVOR_SENDS && !was_reset)
		block_in_send(end.fd);
	else
		end_expect(&end, was_reset ? 0 : ECONNRESET);
	_exit(0);
}

static int await_stop(pid_t traced)
{
	int status;

	ck_assert_int_eq(waitpid(traced, &status, 0), traced);
	ck_assert(WIFSTOPPED(status));
	return WSTOPSIG(status);
}

/* Returns false if the leave was over before it had made that many system calls. */
static bool kill_in_leave(_Atomic pid_t *victim, int variant, int calls)
{
	pid_t survivor = fork();

	if (!survivor)
		leave_under_trace(victim, variant);
	int stopped_by = await_stop(survivor);
	/* It stops as it enters a call, and as it returns. */
	for (int i = 0; i < 2 * calls && stopped_by != SIGURG; i++) {
		ck_assert_int_eq(ptrace(PTRACE_SYSCALL, survivor, NULL, NULL), 0);
		stopped_by = await_stop(survivor);
	}
	int exited = (int)sys_call(SYS_pidfd_open, *victim, 0);
	kill(*victim, SIGKILL);
	ck_assert_int_eq(poll(&(struct pollfd){exited, POLLIN, 0}, 1, -1), 1);
	close(exited);
	ck_assert_int_eq(ptrace(PTRACE_DETACH, survivor, NULL, NULL), 0);
	child_await(survivor);
	return stopped_by != SIGURG;
}

START_TEST(a_death_with_unread_bytes_is_a_reset_at_each_step_of_a_leave)
{
	_Atomic pid_t *victim = mmap(NULL, sizeof(*victim), PROT_READ | PROT_WRITE,
				     MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	ck_assert_ptr_ne(victim, MAP_FAILED);
	for (int calls = 0; kill_in_leave(victim, _i, calls); calls++)
		;
}

enum last_act {
	GO_ON,
	SHUT_DOWN,
	CLOSE,
	HAND_BACK,
	FORK_AND_CLOSE,
	LAST_ACT_COUNT
};

static void stream_until_killed(struct end *end, size_t seed)
{
	struct seeded dice = {.seed = seed};
	enum last_act act = draw(&dice, LAST_ACT_COUNT);
	uint64_t act_at = end->out.offset + draw(&dice, verbs_expected() ? 300000 : 3000000);
	bool reads = draw(&dice, 2);
	char piece[PIECE];

	while (send_piece(end, 0) > 0) {
		*accepted = end->out.offset;
		if (reads)
			recv(end->fd, piece, sizeof(piece), MSG_DONTWAIT);
		if (act == GO_ON || end->out.offset < act_at)
			continue;
		if (act == FORK_AND_CLOSE && fork() == 0)
			_exit(0);
		if (act == HAND_BACK)
			ck_assert_ptr_nonnull(fdopen(end->fd, "r+"));
		else if (act == SHUT_DOWN)
			shutdown(end->fd, SHUT_WR);
		else
			close(end->fd);
		act = GO_ON;
	}
	pause();
}

static void kill_at_random(uint64_t seed)
{
	struct seeded dice = {.seed = ~seed};
	useconds_t span = verbs_expected() ? 200000 : 10000;
	struct killer killer;
	struct peer peer;
	/* One in four dies as it pairs or switches. */
	struct end end = draw(&dice, 4) ? peer_open(&peer) : peer_connect(&peer);

	*accepted = 0;
	peer_begin(&peer, stream_until_killed, seed);
	start_killer(&killer, &peer, draw(&dice, span));
	if (draw(&dice, 2))
		usleep(draw(&dice, span));
	read_to_the_end(&end, draw(&dice, 3) == 0);
	expect_prompt_news(&killer);
	close(end.fd);
	close(peer.control);
}

START_TEST(a_kill_never_cuts_a_stream_in_silence)
{
	share_count();
	for (int i = 0; i < KILLS_IN_A_CASE; i++)
		kill_at_random((uint64_t)_i * KILLS_IN_A_CASE + i);
}

Suite *test_suite(void)
{
	const char *kills = getenv("TEST_KILLS");
	Suite *suite = suite_create("deaths");
	TCase *killed = tcase_create("killed"), *stopped = tcase_create("stopped"),
	      *leaving = tcase_create("leaving"), *random = tcase_create("random");

	tcase_add_loop_test(killed, a_blocked_call_learns_of_a_death, 0,
			    ARRAY_SIZE(blocking_calls));
	tcase_add_test(killed, bytes_that_arrived_outlive_their_sender);
	tcase_add_loop_test(stopped, a_stopped_peer_holds_up_no_close, 0, 2);
	tcase_add_loop_test(stopped, a_stopped_peer_holds_up_no_exit, 0, 2);
	tcase_add_loop_test(leaving, a_death_with_unread_bytes_is_a_reset_at_each_step_of_a_leave,
			    0, LEAVE_VARIANTS);
	tcase_add_loop_test(random, a_kill_never_cuts_a_stream_in_silence, 0,
			    kills ? (int)strtol(kills, NULL, 10) / KILLS_IN_A_CASE : 1);
	TCase *cases[] = {killed, stopped, leaving, random};
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		tcase_set_timeout(cases[i], 60);
		suite_add_tcase(suite, cases[i]);
	}
	return suite;
}
