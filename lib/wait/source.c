#include "wait/source.h"

#include <sys/epoll.h>

#include "base/fork.h"
#include "base/io.h"
#include "base/lock.h"
#include "wait/service.h"
#include "wait/waiter.h"

/* Each rest costs two wake-ups of the service thread, so they get longer while they recur. */
#define FIRST_REST (5 * MILLISECOND)
#define LONGEST_REST (SOURCE_NEGLECT / 2)
/* A watcher that sleeps this often lets the service thread rest, which spares passing the watch. */
#define BUSY_WATCHER (2 * MILLISECOND)
/* A change of host takes several system calls, so a vacancy is not filled at once. */
#define HOST_PAUSE (10 * MILLISECOND)
/* A set replaces the host by waiting this often, while the host waits a quarter as often. */
#define BIDS 32
#define EVERY_SOURCE (-1)

static void serve_sources(struct job *job);
static void end_rest(struct job *job);

static struct sources {
	/* Guards `all`, and is held while a source's function runs. */
	struct lock lock;
	struct source *all[SOURCE_LIMIT];
	/* Copies for readers without the lock. A stale one costs a needless look and no more. */
	_Atomic int fds[SOURCE_LIMIT];
	_Atomic size_t count, pollable;

	/*
	 * Guards who watches. Taken under any lock but the service's and a waiter's. The atomic
	 * ones are also read without it, and sequentially consistent: a drainer that misses a new
	 * sleeper has finished before that sleeper arms.
	 */
	struct lock watch_lock;
	struct waiter *_Atomic watcher;
	struct source_host *_Atomic host;
	uint64_t host_tag;
	_Atomic uint64_t host_changed_at;
	_Atomic bool service_watches;
	_Atomic int sleepers; /* an epoll set counts as one */
	bool resting;
	uint64_t rest, rested_at, watched_at;

	/* Relaxed: a missed update only moves the watch sooner or later. */
	_Atomic bool attended;
	_Atomic unsigned hosts_uses;
} sources;

static struct job serve_job = {.run = serve_sources};
static struct job rest_job = {.run = end_rest};

static void lock_sources(void)
{
	lock_acquire(&sources.lock);
	waiters_postpone();
}

static void unlock_sources(void)
{
	lock_release(&sources.lock);
	waiters_resume();
}

static void arm_locked(void)
{
	for (size_t i = 0; i < sources.count; i++)
		if (sources.all[i]->arm)
			sources.all[i]->arm(sources.all[i]);
}

static void unwatch(void)
{
	for (size_t i = 0; sources.service_watches && i < sources.count; i++)
		service_unwatch(sources.fds[i]);
	sources.service_watches = false;
}

static void rest(void)
{
	uint64_t now = clock_now();
	bool recurs = now - sources.rested_at < FIRST_REST;

	if (sources.resting)
		return;
	sources.resting = true;
	sources.rest = recurs ? size_min(2 * sources.rest, LONGEST_REST) : FIRST_REST;
	service_post_at(&rest_job, now + sources.rest);
}

/* Exclusive waiters are tried in the order in which they came, so this one goes after the host. */
static void watch(void)
{
	int error = 0;

	sources.service_watches = true;
	for (size_t i = 0; i < sources.count; i++)
		error |= service_watch(sources.fds[i], EPOLLIN | EPOLLEXCLUSIVE, &serve_job);
	/* Until the kernel has the memory, the end of each rest serves them. */
	if (error) {
		unwatch();
		rest();
	}
}

static bool has_dependents(void)
{
	const struct source_host *host = sources.host;

	return sources.sleepers > (host && host->asleep);
}

/* Ends a change under watch_lock: the service thread watches if it should. */
static void settle_and_unlock(bool must_arm)
{
	if (sources.count && !sources.watcher && !sources.service_watches &&
	    (!sources.resting || has_dependents())) {
		watch();
		must_arm = true;
	}
	INVARIANT(sources.sleepers >= 0 && !(sources.watcher && sources.service_watches));
	lock_release(&sources.watch_lock);
	if (!must_arm || !sources.pollable)
		return;
	lock_sources();
	arm_locked();
	unlock_sources();
}

/* `is_sleeper` if the caller is itself counted as one. */
static void drain(int fd, bool is_sleeper)
{
	lock_sources();
	for (size_t i = 0; i < sources.count; i++)
		if (fd == EVERY_SOURCE || fd == sources.all[i]->fd)
			sources.all[i]->drain(sources.all[i]);
	/* Draining uses up an arming on which another thread may be sleeping. */
	if (sources.service_watches || sources.sleepers > is_sleeper)
		arm_locked();
	unlock_sources();
}

static void end_rest(struct job *job)
{
	(void)job;
	/* A thread that never has to sleep looks at its own lanes, and at no doorbell. */
	if (!sources.watcher)
		drain(EVERY_SOURCE, false);
	lock_acquire(&sources.watch_lock);
	sources.resting = false;
	sources.rested_at = clock_now();
	atomic_store_explicit(&sources.attended, false, memory_order_relaxed);
	settle_and_unlock(false);
}

static void serve_sources(struct job *job)
{
	(void)job;
	lock_acquire(&sources.watch_lock);
	bool rests = atomic_exchange_explicit(&sources.attended, false, memory_order_relaxed) &&
		     sources.service_watches && !has_dependents();
	if (rests) {
		unwatch();
		rest();
	}
	lock_release(&sources.watch_lock);
	/* The host's next wait will drain them, and learn their place among its other events. */
	if (!rests || !sources.host)
		drain(EVERY_SOURCE, false);
}

void sources_serve_soon(void)
{
	lock_acquire(&sources.watch_lock);
	if (sources.count)
		service_post(&serve_job);
	lock_release(&sources.watch_lock);
}

void sources_attend(void)
{
	if (!atomic_load_explicit(&sources.attended, memory_order_relaxed) && !service_is_current())
		atomic_store_explicit(&sources.attended, true, memory_order_relaxed);
}

bool sources_reach_other_hosts(void)
{
	return sources.pollable;
}

bool sources_have_sleepers(void)
{
	return sources.sleepers;
}

void sources_poll(bool insist)
{
	if (!sources.pollable)
		return;
	if (insist)
		lock_acquire(&sources.lock);
	else if (!lock_try(&sources.lock))
		return;
	waiters_postpone();
	for (size_t i = 0; i < sources.count; i++)
		if (sources.all[i]->poll)
			sources.all[i]->poll(sources.all[i]);
	unlock_sources();
}

size_t sources_describe(struct pollfd *fds)
{
	size_t count = sources.count;

	for (size_t i = 0; i < count; i++)
		fds[i] = (struct pollfd){.fd = sources.fds[i], .events = POLLIN};
	return count;
}

void sources_drain(int fd)
{
	drain(fd, false);
}

void sources_await_drain(void)
{
	if (!lock_is_held(&sources.lock))
		return;
	lock_acquire(&sources.lock);
	lock_release(&sources.lock);
}

static void drain_reported(const struct pollfd *fds, size_t count, bool is_sleeper)
{
	for (size_t i = 0; i < count; i++)
		if (fds[i].revents)
			drain(fds[i].fd, is_sleeper);
	if (count)
		sources_await_drain();
}

bool sources_check_with(int fd)
{
	struct pollfd fds[1 + SOURCE_LIMIT] = {{.fd = fd, .events = POLLIN}};
	size_t count = sources_describe(fds + 1);

	sys_call(SYS_ppoll, fds, 1 + count, &(struct timespec){0});
	drain_reported(fds + 1, count, false);
	return fds[0].revents;
}

/* Among several sleepers the service thread keeps the watch, which spares passing it round. */
bool sources_begin_sleep(struct waiter *waiter)
{
	lock_acquire(&sources.watch_lock);
	bool watches = sources.sleepers++ == 0;
	if (watches) {
		sources.watcher = waiter;
		if (!sources.resting) {
			uint64_t now = clock_now();

			if (sources.service_watches && now - sources.watched_at < BUSY_WATCHER)
				rest();
			sources.watched_at = now;
		}
		unwatch();
	}
	settle_and_unlock(watches);
	return watches;
}

void sources_end_sleep(struct waiter *waiter, const struct pollfd *fds, size_t count)
{
	drain_reported(fds, count, true);
	sources_attend();
	lock_acquire(&sources.watch_lock);
	sources.sleepers--;
	if (sources.watcher == waiter)
		sources.watcher = NULL;
	settle_and_unlock(false);
}

void sources_set_asleep(struct source_host *set, bool asleep)
{
	if (set->asleep == asleep)
		return;
	lock_acquire(&sources.watch_lock);
	set->asleep = asleep;
	sources.sleepers += asleep ? 1 : -1;
	settle_and_unlock(asleep);
}

static int control_host(int operation)
{
	int error = 0;

	for (size_t i = 0; sources.host && i < sources.count; i++) {
		struct epoll_event event = {EPOLLIN | EPOLLET | EPOLLEXCLUSIVE,
					    {.u64 = sources.host_tag + (uint32_t)sources.fds[i]}};

		error |= (int)sys_call(SYS_epoll_ctl, sources.host->fd, operation, sources.fds[i],
				       &event);
	}
	return error;
}

/* A change of the host, or of the sources, goes between these two. */
static void detach(void)
{
	unwatch();
	control_host(EPOLL_CTL_DEL);
}

static void attach(struct source_host *host)
{
	if (host != sources.host)
		sources.host_changed_at = clock_now();
	sources.host = host;
	if (!control_host(EPOLL_CTL_ADD))
		return;
	control_host(EPOLL_CTL_DEL);
	sources.host = NULL;
}

bool sources_are_in(const struct source_host *set)
{
	return sources.host == set;
}

static bool outbids(struct source_host *set, unsigned hosts_uses)
{
	if (!sources.host)
		return !clock_until(sources.host_changed_at + HOST_PAUSE);
	if (!set->bids)
		set->hosts_uses_seen = hosts_uses;
	set->bids = (set->bids + 1) % BIDS;
	return !set->bids && hosts_uses - set->hosts_uses_seen < BIDS / 4;
}

void sources_bid(struct source_host *set, int fd, uint64_t tag)
{
	unsigned uses = atomic_load_explicit(&sources.hosts_uses, memory_order_relaxed);

	if (likely(sources_are_in(set))) {
		atomic_store_explicit(&sources.hosts_uses, uses + 1, memory_order_relaxed);
	} else if (outbids(set, uses)) {
		lock_acquire(&sources.watch_lock);
		detach();
		set->fd = fd;
		sources.host_tag = tag;
		attach(set);
		settle_and_unlock(false);
	}
}

void sources_leave(struct source_host *set)
{
	if (!sources_are_in(set))
		return;
	lock_acquire(&sources.watch_lock);
	if (sources_are_in(set)) {
		detach();
		attach(NULL);
	}
	settle_and_unlock(false);
}

static void change_sources(struct source *added, const struct source *removed)
{
	size_t count = 0, pollable = 0;

	INVARIANT(service_is_current());
	lock_sources();
	lock_acquire(&sources.watch_lock);
	detach();
	for (size_t i = 0; i <= sources.count; i++) {
		struct source *source = i < sources.count ? sources.all[i] : added;

		if (!source || source == removed)
			continue;
		sources.all[count] = source;
		sources.fds[count++] = source->fd;
		pollable += source->poll || source->arm;
	}
	sources.count = count;
	sources.pollable = pollable;
	attach(sources.host);
	if (sources.watcher)
		waiter_wake(sources.watcher);
	else if (count)
		watch();
	if (!count) {
		service_cancel(&serve_job);
		service_cancel(&rest_job);
		sources.resting = false;
	}
	lock_release(&sources.watch_lock);
	arm_locked();
	unlock_sources();
}

int source_add(struct source *source)
{
	if (sources.count == SOURCE_LIMIT)
		return -ENOSPC;
	waiters_prepare();
	change_sources(source, NULL);
	return 0;
}

void source_remove(struct source *source)
{
	change_sources(NULL, source);
}

static void forget_in_child(void)
{
	sources = (struct sources){0};
}

__attribute__((constructor)) static void register_fork_hooks(void)
{
	fork_register(FORK_SOURCES, (struct fork_hooks){.child = forget_in_child});
}
