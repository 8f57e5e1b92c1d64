#include "wait/service.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fork.h"
#include "base/guard.h"
#include "base/io.h"
#include "base/lock.h"
#include "base/own_fd.h"
#include "base/private_table.h"
#include "base/thread.h"

/* Spares a program that opens one connection after another a new thread for each. */
#define LINGER SECOND
/* Unhurried jobs wait this long, for others to join them. */
#define ROUND (2 * MILLISECOND)
#define EVENTS_AT_ONCE 64
/* Between looks at a thread that is starting or ending. */
#define LOOK_INTERVAL (200 * MICROSECOND)
/* Bounded, since a fork handler that ran before ours may hold what the thread needs. */
#define STEADYING_LIMIT (250 * MILLISECOND)

static struct {
	/* Held while a job runs, so that fork() never copies half of one. */
	struct lock busy;
	/* Until the thread reaches our code. It carries no other data. */
	_Atomic bool starting;
	/* Guards everything below, and the links of every job. Nothing is locked under it. */
	struct lock lock;
	unsigned holds;
	bool running, asleep, hurried, stays;
	pid_t threads[2]; /* ours and the private table's, once they have begun to end */
	int epoll_fd, timer_fd;
	_Atomic int wake_fd;
	_Atomic bool has_descriptors; /* this and wake_fd are also read without the lock */
	struct list queue, private_queue, cleanups;
	struct list timers;  /* the earliest first */
	uint64_t alarm;	     /* for which `timer_fd` is set, or FOREVER */
	uint64_t round_ends; /* for the unhurried jobs on the queue, or FOREVER */
	uint64_t idle_since;
} service;

bool service_is_current(void)
{
	return thread_role != THREAD_OF_PROGRAM;
}

static void unlock_and_wake(void)
{
	/* Only the thread clears `asleep`: a vfork child's write may have missed the descriptor. */
	if (service.asleep)
		sys_write(service.wake_fd, &(uint64_t){1}, sizeof(uint64_t));
	lock_release(&service.lock);
}

static void enqueue(struct job *job)
{
	if (!job->queued.list)
		list_append(job->is_private ? &service.private_queue : &service.queue,
			    &job->queued);
}

static bool has_work(void)
{
	return service.queue.first || service.private_queue.first;
}

static uint64_t due_at(struct link *timer)
{
	return timer ? container_of(timer, struct job, timed)->due : FOREVER;
}

/* Thousands may be due at one time, and most others well before or after those. */
static void insert_timer(struct job *job)
{
	struct link *early = service.timers.first, *late = service.timers.last;

	while (late && due_at(early) < job->due && due_at(late) > job->due) {
		early = early->next;
		late = late->previous;
	}
	list_insert_after(&service.timers,
			  due_at(late) <= job->due || !late ? late : early->previous, &job->timed);
}

static void enqueue_due_timers(uint64_t now)
{
	while (due_at(service.timers.first) <= now) {
		struct job *job = list_first(&service.timers, struct job, timed);

		list_remove(&job->timed);
		enqueue(job);
	}
}

/* Runs what is on the list now, so that a job that posts itself starves no descriptor. */
static void run_jobs(struct list *jobs)
{
	for (size_t left = jobs->count; left && jobs->first; left--) {
		lock_release(&service.lock);
		lock_acquire(&service.busy);
		lock_acquire(&service.lock);
		struct job *job = list_first(jobs, struct job, queued);
		list_remove(&job->queued);
		lock_release(&service.lock);
		job->run(job);
		lock_release(&service.busy);
		lock_acquire(&service.lock);
	}
}

/* All in one turn of the other thread, since each turn costs two wake-ups. */
static int run_private_jobs(void *unused)
{
	(void)unused;
	lock_acquire(&service.lock);
	run_jobs(&service.private_queue);
	lock_release(&service.lock);
	return 0;
}

static uint64_t stop_time(void)
{
	if (service.holds)
		return FOREVER;
	if (service.hurried)
		return 0;
	return service.stays ? FOREVER : service.idle_since + LINGER;
}

/* Another thread can set it without waking ours, which it could not do with a timeout. */
static void set_alarm(void)
{
	uint64_t due =
		size_min(due_at(service.timers.first), size_min(service.round_ends, stop_time()));
	/* Zero would stop the timer. */
	struct itimerspec time = {.it_value = clock_to_timespec(due == FOREVER ? 0 : due | 1)};

	if (due != service.alarm &&
	    !sys_call(SYS_timerfd_settime, service.timer_fd, TFD_TIMER_ABSTIME, &time, NULL))
		service.alarm = due;
}

static void set_alarm_and_unlock(void)
{
	if (service.asleep)
		set_alarm();
	lock_release(&service.lock);
}

static void gather_jobs(void)
{
	struct epoll_event events[EVENTS_AT_ONCE] = {0};
	bool sleeps = service.asleep = !has_work();

	service.round_ends = FOREVER;
	set_alarm_and_unlock();
	long count = sys_call(SYS_epoll_pwait, service.epoll_fd, events, EVENTS_AT_ONCE, -sleeps);
	lock_acquire(&service.lock);
	service.asleep = false;
	for (long i = 0; i < count; i++)
		if (events[i].data.ptr)
			enqueue(events[i].data.ptr);

	uint64_t now = clock_now();

	if (service.alarm <= now)
		service.alarm = FOREVER;
	enqueue_due_timers(now);
}

static void close_descriptors(void)
{
	service.has_descriptors = false;
	own_fd_close(service.epoll_fd);
	own_fd_close(service.wake_fd);
	own_fd_close(service.timer_fd);
}

static void *serve(void *unused)
{
	(void)unused;
	thread_role = THREAD_SERVICE;
	thread_settle("rspreload");
	service.starting = false;

	lock_acquire(&service.lock);
	do {
		gather_jobs();
		run_jobs(&service.queue);
		if (service.private_queue.first) {
			lock_release(&service.lock);
			in_private_table(run_private_jobs, NULL);
			lock_acquire(&service.lock);
		}
		if (!has_work() && !clock_until(stop_time()))
			run_jobs(&service.cleanups);
	} while (has_work() || service.cleanups.first || clock_until(stop_time()));
	service.threads[0] = gettid();
	service.threads[1] = private_table_close();
	close_descriptors();
	service.running = service.hurried = service.stays = false;
	lock_release(&service.lock);
	return NULL;
}

static int open_descriptors(void)
{
	service.epoll_fd = own_fd((int)sys_call(SYS_epoll_create1, EPOLL_CLOEXEC));
	service.wake_fd = own_fd((int)sys_call(SYS_eventfd2, 0, EFD_CLOEXEC | EFD_NONBLOCK));
	service.timer_fd = own_fd((int)sys_call(SYS_timerfd_create, CLOCK_MONOTONIC, TFD_CLOEXEC));
	service.alarm = FOREVER;
	if (service.epoll_fd < 0 || service.wake_fd < 0)
		return service.epoll_fd < 0 ? service.epoll_fd : service.wake_fd;
	if (service.timer_fd < 0)
		return service.timer_fd;

	/* Each write or expiry is an edge, so neither is ever read. */
	int error = service_watch_new(service.wake_fd, EPOLLIN | EPOLLET, NULL);

	return error ? error : service_watch_new(service.timer_fd, EPOLLIN | EPOLLET, NULL);
}

/* The kernel counts a thread for a moment after it has returned, so ask the kernel. */
static bool is_leaving(void)
{
	for (size_t i = 0; i < ARRAY_SIZE(service.threads); i++)
		if (service.threads[i] && sys_call(SYS_tgkill, getpid(), service.threads[i], 0))
			service.threads[i] = 0;
	return service.threads[0] || service.threads[1];
}

/* libc and the sanitizers take locks as a thread starts or ends, which a fork would copy. */
static void await_steady_thread(void)
{
	uint64_t deadline = clock_after(STEADYING_LIMIT);

	while ((service.starting || is_leaving()) && clock_until(deadline))
		clock_sleep(LOOK_INTERVAL);
	/* An id that is still there has gone to a thread of the program's. */
	service.threads[0] = service.threads[1] = 0;
}

static int start(void)
{
	await_steady_thread();
	int error = open_descriptors();

	service.starting = true;
	if (!error)
		error = thread_start(serve, NULL);
	if (error) {
		service.starting = false;
		close_descriptors();
	}
	service.has_descriptors = service.running = !error;
	return error;
}

int service_hold(void)
{
	lock_acquire(&service.lock);
	int error = service.running ? 0 : start();
	if (!error)
		service.holds++;
	lock_release(&service.lock);
	return error;
}

int service_hold_with_table(void)
{
	int error = service_hold();

	if (error)
		return error;
	lock_acquire(&service.lock);
	error = private_table_open(service.epoll_fd);
	/* A thread that can do nothing must not keep its place under a limit on processes. */
	service.hurried |= error != 0;
	lock_release(&service.lock);
	if (error)
		service_release();
	return error;
}

void service_release(void)
{
	lock_acquire(&service.lock);
	INVARIANT(service.holds);
	if (!--service.holds)
		service.idle_since = clock_now();
	set_alarm_and_unlock();
}

void service_set_staying(bool stays)
{
	lock_acquire(&service.lock);
	service.stays = stays && service.running;
	set_alarm_and_unlock();
}

static bool is_held(void)
{
	lock_acquire(&service.lock);
	bool held = service.holds != 0;
	lock_release(&service.lock);
	return held;
}

static int do_nothing(void *unused)
{
	(void)unused;
	return 0;
}

/* A job may tell of its end before it releases its hold, so wait behind it. */
bool service_is_idle(void)
{
	if (is_held())
		service_call(do_nothing, NULL);
	return !is_held();
}

bool service_may_exist(void)
{
	guard_enter();
	lock_acquire(&service.lock);
	bool may_exist = service.running || service.threads[0] || service.threads[1];
	lock_release(&service.lock);
	guard_leave();
	return may_exist;
}

int service_writable_fd(void)
{
	return service.has_descriptors ? service.wake_fd : -1;
}

void service_post(struct job *job)
{
	lock_acquire(&service.lock);
	enqueue(job);
	unlock_and_wake();
}

void service_post_unhurried(struct job *job)
{
	lock_acquire(&service.lock);
	enqueue(job);
	if (service.round_ends == FOREVER)
		service.round_ends = clock_after(ROUND);
	set_alarm_and_unlock();
}

void service_post_at(struct job *job, uint64_t due)
{
	lock_acquire(&service.lock);
	list_remove(&job->timed);
	job->due = due;
	if (due != FOREVER)
		insert_timer(job);
	set_alarm_and_unlock();
}

/* The caller's hold keeps epoll_fd as it is. */
static int edit_watch(int operation, int fd, uint32_t events, struct job *job)
{
	struct epoll_event event = {.events = events, .data.ptr = job};

	return (int)sys_call(SYS_epoll_ctl, service.epoll_fd, operation, fd, &event);
}

int service_watch(int fd, uint32_t events, struct job *job)
{
	int error = events & EPOLLEXCLUSIVE ? -ENOENT : edit_watch(EPOLL_CTL_MOD, fd, events, job);

	return error == -ENOENT ? edit_watch(EPOLL_CTL_ADD, fd, events, job) : error;
}

int service_watch_new(int fd, uint32_t events, struct job *job)
{
	int error = edit_watch(EPOLL_CTL_ADD, fd, events, job);

	return error == -EEXIST ? edit_watch(EPOLL_CTL_MOD, fd, events, job) : error;
}

bool service_unwatch(int fd)
{
	return sys_call(SYS_epoll_ctl, service.epoll_fd, EPOLL_CTL_DEL, fd, NULL) == 0;
}

void service_cancel(struct job *job)
{
	lock_acquire(&service.lock);
	list_remove(&job->queued);
	list_remove(&job->timed);
	lock_release(&service.lock);
}

void service_on_stop(struct job *cleanup)
{
	lock_acquire(&service.lock);
	if (!cleanup->queued.list)
		list_append(&service.cleanups, &cleanup->queued);
	lock_release(&service.lock);
}

struct call {
	struct job job;
	int (*function)(void *argument);
	void *argument;
	int result;
	_Atomic uint32_t done; /* its store and load also carry `result` */
};

static void run_call(struct job *job)
{
	struct call *call = container_of(job, struct call, job);

	call->result = call->function(call->argument);
	call->done = true;
	/* The caller may have gone: a stray wake-up is within every futex user's contract. */
	futex_wake_all(&call->done);
}

int service_call(int (*function)(void *argument), void *argument)
{
	struct call call = {.job.run = run_call, .function = function, .argument = argument};

	if (service_is_current())
		return function(argument);
	int error = service_hold();
	if (error)
		return error;
	service_post(&call.job);
	while (!call.done)
		futex_wait_until(&call.done, false, FOREVER);
	service_release();
	return call.result;
}

static bool has_gone(void)
{
	lock_acquire(&service.lock);
	service.hurried = service.running;
	bool gone = !service.running && !is_leaving();
	unlock_and_wake();
	return gone;
}

bool service_stop(uint64_t deadline)
{
	while (!has_gone()) {
		if (!clock_until(deadline))
			return false;
		clock_sleep(LOOK_INTERVAL);
	}
	return true;
}

void service_reserve_number(int fd, int target)
{
	if (!service.has_descriptors || service_is_current() || fork_memory_is_borrowed())
		return;
	guard_enter();
	lock_acquire(&service.busy);
	if (sys_fcntl(target, F_GETFD, 0) == -EBADF)
		sys_call(SYS_dup3, fd, target, O_CLOEXEC);
	lock_release(&service.busy);
	guard_leave();
}

static void pause_for_fork(void)
{
	lock_acquire(&service.busy);
}

static void resume_after_fork(void)
{
	lock_release(&service.busy);
}

static void empty(struct list *list)
{
	while (list->first)
		list_remove(list->first);
}

static void lock_lists(void)
{
	lock_acquire(&service.lock);
	await_steady_thread();
}

static void unlock_lists(void)
{
	lock_release(&service.lock);
}

static void forget_in_child(void)
{
	empty(&service.queue);
	empty(&service.private_queue);
	empty(&service.timers);
	empty(&service.cleanups);
	service = (__typeof__(service)){0};
	private_table_forget_in_child();
}

__attribute__((constructor)) static void register_fork_hooks(void)
{
	fork_register(FORK_SERVICE,
		      (struct fork_hooks){.prepare = pause_for_fork, .parent = resume_after_fork});
	fork_register(FORK_SERVICE_LISTS, (struct fork_hooks){.prepare = lock_lists,
							      .parent = unlock_lists,
							      .child = forget_in_child});
}
