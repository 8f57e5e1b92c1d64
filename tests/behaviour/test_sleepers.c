/* Many threads asleep at once: they take no descriptors and no CPU, and each is woken alone. */
#include <dirent.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/select.h>

#include "common.h"

/* Twice the few descriptors that sleepers may borrow. */
#define THREADS 16
#define BORROWED_DESCRIPTORS 8

enum kind {
	PPOLL,
	EPOLL_PWAIT,
	POLL,
	PSELECT,
	PPOLL_ON_LANE_ALONE,
	RECV,
	KIND_COUNT,
};

enum outcome {
	ASLEEP,
	BY_LANE,
	BY_OWN_EVENT,
	BY_COMMON_EVENT,
	BY_SIGNAL,
	OTHERWISE,
};

static struct sleeper {
	struct task task;
	struct pair pair;
	int event, set;
	_Atomic enum outcome outcome;
} sleepers[THREADS];

static enum kind kind;
static int common_event;
static struct sleeper *_Atomic starting;
static _Thread_local volatile sig_atomic_t signalled;

static void note_signal(int signal)
{
	signalled = signal;
}

static bool takes_mask(void)
{
	return kind != POLL && kind != RECV;
}

/* Which of the three is ready, or -1. */
static int sleep_on(const struct sleeper *sleeper, const sigset_t *mask)
{
	struct pollfd fds[] = {{sleeper->pair.server.fd, POLLIN, 0},
			       {sleeper->event, POLLIN, 0},
			       {common_event, POLLIN, 0}};
	struct epoll_event event;
	fd_set input;

	FD_ZERO(&input);
	for (int i = 0; i < COUNT(fds); i++)
		FD_SET(fds[i].fd, &input);
	if (kind == RECV)
		return recv(fds[0].fd, &(char){0}, 1, MSG_PEEK) == 1 ? 0 : -1;
	if (kind == EPOLL_PWAIT)
		return epoll_pwait(sleeper->set, &event, 1, -1, mask) == 1 ? (int)event.data.u32
									   : -1;
	int count = kind == PSELECT ? pselect(FD_SETSIZE, &input, NULL, NULL, NULL, mask)
		    : kind == POLL  ? poll(fds, COUNT(fds), -1)
				    : ppoll(fds, kind == PPOLL ? COUNT(fds) : 1, NULL, mask);
	for (int i = 0; count == 1 && i < COUNT(fds); i++)
		if (kind == PSELECT ? FD_ISSET(fds[i].fd, &input) : fds[i].revents == POLLIN)
			return i;
	return -1;
}

static void sleep_once(void)
{
	struct sleeper *sleeper = starting;
	sigset_t blocked, during;

	sigemptyset(&blocked);
	sigemptyset(&during);
	if (takes_mask())
		sigaddset(&blocked, SIGUSR1);
	sigaddset(&during, SIGUSR2);
	pthread_sigmask(SIG_SETMASK, &blocked, NULL);
	int ready = sleep_on(sleeper, &during);
	bool was_interrupted = errno == EINTR && signalled == SIGUSR1;

	pthread_sigmask(SIG_SETMASK, NULL, &blocked);
	expect(sigismember(&blocked, SIGUSR1), takes_mask());
	expect(sigismember(&blocked, SIGUSR2), false);
	sleeper->outcome = ready >= 0 ? BY_LANE + ready : was_interrupted ? BY_SIGNAL : OTHERWISE;
}

static int count_descriptors(void)
{
	DIR *folder = opendir("/proc/self/fd");
	int count = 0;

	expect_true(folder);
	while (folder && readdir(folder))
		count++;
	if (folder)
		closedir(folder);
	return count;
}

/* Of every thread but the caller, ours included. */
static long times_others_slept(void)
{
	struct rusage all, own;

	getrusage(RUSAGE_THREAD, &own);
	getrusage(RUSAGE_SELF, &all);
	return all.ru_nvcsw - own.ru_nvcsw;
}

static void prepare(struct sleeper *sleeper)
{
	pair_open(&sleeper->pair);
	sleeper->event = eventfd(0, 0);
	sleeper->set = epoll_create1(0);
	const int fds[] = {sleeper->pair.server.fd, sleeper->event, common_event};
	for (int i = 0; kind == EPOLL_PWAIT && i < COUNT(fds); i++)
		expect(epoll_ctl(sleeper->set, EPOLL_CTL_ADD, fds[i],
				 &(struct epoll_event){EPOLLIN, {.u32 = (uint32_t)i}}),
		       0);
}

static void prepare_all(enum kind chosen)
{
	kind = chosen;
	common_event = eventfd(0, 0);
	expect(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = note_signal}, NULL), 0);
	for (int i = 0; i < THREADS; i++)
		prepare(&sleepers[i]);
}

static void start_all(void)
{
	for (int i = 0; i < THREADS; i++) {
		starting = &sleepers[i];
		task_start_blocked(&sleepers[i].task, sleep_once);
	}
}

static void expect_outcome(struct sleeper *sleeper, enum outcome outcome)
{
	task_join(&sleeper->task);
	expect(sleeper->outcome, outcome);
}

static void wake(struct sleeper *sleeper, enum outcome how)
{
	expect(sleeper->outcome, ASLEEP);
	/* It holds a signal back until the thread next calls libc. */
	if (HAS_THREAD_SANITIZER && how == BY_SIGNAL)
		how = BY_LANE;
	if (how == BY_LANE)
		put(sleeper->pair.client.fd, "x");
	else if (how == BY_OWN_EVENT)
		expect(eventfd_write(sleeper->event, 1), 0);
	else
		expect(pthread_kill(sleeper->task.thread, SIGUSR1), 0);
	expect_outcome(sleeper, how);
}

/* Our thread has timers of its own, but fewer than one wake-up for each sleeper. */
static void expect_idleness(void)
{
	int64_t deadline = now_ms() + PATIENCE_MS;
	long before;

	do {
		expect_true(now_ms() < deadline);
		before = times_others_slept();
		usleep(10 * MOMENT_MS * 1000);
	} while (times_others_slept() - before >= THREADS / 2);
}

START_TEST(sleepers_take_nothing_and_wake_for_their_own_cause)
{
	bool has_events = _i < PPOLL_ON_LANE_ALONE;

	prepare_all(_i);
	int before = count_descriptors();
	uint64_t on_leg = leg_bytes(sleepers[THREADS - 1].pair.server.fd);
	start_all();
	expect_true(count_descriptors() <= before + BORROWED_DESCRIPTORS);
	expect_idleness();

	/* From the last, since the first may have borrowed the descriptors. */
	for (int i = THREADS - 1; i >= 0; i--) {
		if (i % 4 == 3 || (!has_events && i % 2))
			wake(&sleepers[i], BY_LANE);
		else if (i % 4 == 2 || !has_events)
			wake(&sleepers[i], BY_SIGNAL);
		else if (i % 4 == 1)
			wake(&sleepers[i], BY_OWN_EVENT);
	}
	expect(eventfd_write(common_event, 1), 0);
	for (int i = 0; has_events && i < THREADS; i += 4)
		expect_outcome(&sleepers[i], BY_COMMON_EVENT);
	expect_lane_carried_all(sleepers[THREADS - 1].pair.server.fd, on_leg);
}
END_TEST

START_TEST(sleepers_can_be_cancelled_and_others_sleep_on)
{
	prepare_all(_i ? EPOLL_PWAIT : POLL);
	start_all();
	for (int i = 0; i < THREADS; i += 2) {
		expect(pthread_cancel(sleepers[i].task.thread), 0);
		expect_outcome(&sleepers[i], ASLEEP);
	}
	wake(&sleepers[THREADS - 1], BY_LANE);
	expect(eventfd_write(common_event, 1), 0);
	for (int i = 1; i < THREADS - 1; i += 2)
		expect_outcome(&sleepers[i], BY_COMMON_EVENT);
}
END_TEST

START_TEST(sleepers_leave_the_last_descriptors)
{
	struct rlimit limit;

	prepare_all(POLL);
	int last = dup(0);
	expect(close(last), 0);
	expect(getrlimit(RLIMIT_NOFILE, &limit), 0);
	struct rlimit lowered = {(rlim_t)last + 2, limit.rlim_max};
	expect(setrlimit(RLIMIT_NOFILE, &lowered), 0);
	start_all();
	expect_idleness();
	expect(dup(0), last);
	expect(dup(0), last + 1);
	for (int i = 0; i < THREADS; i++)
		wake(&sleepers[i], i % 2 ? BY_LANE : BY_OWN_EVENT);
	expect(setrlimit(RLIMIT_NOFILE, &limit), 0);
}
END_TEST

static int shared_set;
static _Atomic int served;

static void serve_requests(void)
{
	struct epoll_event event;

	while (epoll_wait(shared_set, &event, 1, -1) == 1) {
		get(event.data.fd, "x");
		event.events = EPOLLIN | EPOLLONESHOT;
		expect(epoll_ctl(shared_set, EPOLL_CTL_MOD, event.data.fd, &event), 0);
		served++;
	}
}

static void join_shared_set(int fd)
{
	if (!shared_set)
		shared_set = epoll_create1(0);
	expect(epoll_ctl(shared_set, EPOLL_CTL_ADD, fd,
			 &(struct epoll_event){EPOLLIN | EPOLLONESHOT, {.fd = fd}}),
	       0);
}

static void await_served(int count)
{
	for (int64_t deadline = now_ms() + PATIENCE_MS; served < count; usleep(500))
		expect_true(now_ms() < deadline);
}

START_TEST(an_event_wakes_one_of_the_threads_on_a_set)
{
	const int requests = 100;

	join_shared_set(SERVER);
	for (int i = 0; i < THREADS; i++)
		task_start_blocked(&sleepers[i].task, serve_requests);
	long before = times_others_slept();
	for (int i = 1; i <= requests; i++) {
		put(CLIENT, "x");
		await_served(i);
	}
	/* On verbs the sender's completions come through the same channel. */
	expect_true(times_others_slept() - before <= requests * (verbs_expected() ? 4 : 2));
}
END_TEST

static void take_one_event(void)
{
	expect(epoll_wait(shared_set, &(struct epoll_event){0}, 1, PATIENCE_MS), 1);
	served++;
}

/* No thread comes back for a second event, so one that is left behind must wake another. */
START_TEST(a_burst_wakes_a_thread_for_each_event)
{
	prepare_all(POLL);
	for (int i = 0; i < THREADS; i++)
		join_shared_set(sleepers[i].pair.server.fd);
	for (int i = 0; i < THREADS; i++)
		task_start_blocked(&sleepers[i].task, take_one_event);
	for (int i = 0; i < THREADS; i++)
		put(sleepers[i].pair.client.fd, "x");
	for (int64_t deadline = now_ms() + PATIENCE_MS / 2; served < THREADS; usleep(1000))
		expect_true(now_ms() < deadline);
	for (int i = 0; i < THREADS; i++)
		task_join(&sleepers[i].task);
}
END_TEST

/* Like wrk, it takes an event without data for an error. */
static void echo_on_events(void)
{
	struct epoll_event events[8];
	char text[64];

	for (int count; (count = epoll_wait(shared_set, events, COUNT(events), -1)) > 0;)
		for (int i = 0; i < count; i++) {
			ssize_t size = recv(events[i].data.fd, text, sizeof(text), MSG_DONTWAIT);

			expect_true(size > 0);
			expect(write(events[i].data.fd, text, (size_t)size), size);
		}
}

START_TEST(a_socket_that_gets_its_lane_during_a_sleep_is_reported_once)
{
	struct task echoer;
	struct pair fresh;

	join_shared_set(SERVER);
	task_start_blocked(&echoer, echo_on_events);
	for (int i = 0; i < (verbs_expected() ? 5 : 100); i++) {
		int64_t deadline = now_ms() + PATIENCE_MS;
		uint64_t before;

		pair_connect(&fresh);
		expect(epoll_ctl(shared_set, EPOLL_CTL_ADD, fresh.server.fd,
				 &(struct epoll_event){EPOLLIN, {.fd = fresh.server.fd}}),
		       0);
		do {
			expect_true(now_ms() < deadline);
			before = leg_bytes(fresh.client.fd);
			put(fresh.client.fd, "x");
			get(fresh.client.fd, "x");
		} while (lanes_expected() && leg_bytes(fresh.client.fd) != before);
	}
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("sleepers");
	TCase *many = ADD_CASE(suite, "many", WITH_NOTHING, sleepers_leave_the_last_descriptors,
			       a_burst_wakes_a_thread_for_each_event);

	/* Emulation is slow to pair so many, and the other kinds sleep in the same ways there. */
	tcase_add_loop_test(many, sleepers_take_nothing_and_wake_for_their_own_cause, 0,
			    verbs_expected() ? POLL : KIND_COUNT);
	tcase_add_loop_test(many, sleepers_can_be_cancelled_and_others_sleep_on, 0,
			    verbs_expected() ? 1 : 2);
	ADD_CASE(suite, "one_set", STAYING_ON_A_LANE, an_event_wakes_one_of_the_threads_on_a_set,
		 a_socket_that_gets_its_lane_during_a_sleep_is_reported_once);
	return suite;
}
