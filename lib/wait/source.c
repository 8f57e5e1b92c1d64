#include "wait/source.h"

#include <sys/epoll.h>

#include "base/fork.h"
#include "base/io.h"
#include "base/lock.h"
#include "wait/proxy_poll.h"
#include "wait/service.h"
#include "wait/waiter.h"

/* Each rest costs two wake-ups of the service thread, so they get longer while they recur. */
#define FIRST_REST (5 * MILLISECOND)
#define LONGEST_REST (SOURCE_NEGLECT / 2)
/*
 * A watcher that sleeps this often lets the service thread rest, and spares passing the watch.
 */
#define BUSY_WATCHER (2 * MILLISECOND)
/* A change of host takes several system calls, so a vacancy is not filled at once. */
#define HOST_PAUSE (10 * MILLISECOND)
/* A set replaces the host by waiting this often, while the host waits a quarter as often. */
#define BIDS 32

static void serve_sources(struct job *job);
static void end_rest(struct job *job);

static struct sources {
	/* Guards `all`, and is held while a source's function runs. */
	struct lock lock;
	struct source *all[SOURCE_LIMIT];
	/* Copies for readers without the lock. A stale one costs a needless look and no more. */
	_Atomic int fds[SOURCE_LIMIT];
	_Atomic size_t count, pollable;
	_Atomic bool is_prepared;

	/*
	 * Guards who watches. Taken under any lock but the service's and a waiter's. The atomic
	 * ones are also read without it, and sequentially consistent: a drainer that misses a new
	 * sleeper has finished before that sleeper arms.
	 */
	struct lock watch_lock;
	struct waiter *_Atomic watcher;
	struct source_host *_Atomic host;
	uint64_t host_tag;
	_Atomic uint64_t host_left_at;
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

static void arm(void)
{
	if (!sources.pollable)
		return;
	lock_sources();
	arm_locked();
	unlock_sources();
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
	if (must_arm)
		arm();
}

static void drain_all(void)
{
	lock_sources();
	for (size_t i = 0; i < sources.count; i++)
		sources.all[i]->drain(sources.all[i]);
	if (sources.service_watches || sources.sleepers)
		arm_locked();
	unlock_sources();
}

static void end_rest(struct job *job)
{
	(void)job;
	/* A thread that never has to sleep looks at its own lanes, and at no doorbell. */
	if (!sources.watcher)
		drain_all();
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
	/*
	 * The host's next wait will drain them, and learn where they stand among its other events.
	 */
	if (!rests || !sources.host)
		drain_all();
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

/* `is_sleeper` if the caller is itself counted as one. */
static void drain(const struct pollfd *fds, size_t count, bool is_sleeper)
{
	bool any = false;

	for (size_t i = 0; i < count; i++)
		any |= fds[i].revents != 0;
	if (!any && !lock_is_held(&sources.lock))
		return;

	lock_sources();
	for (size_t i = 0; i < count; i++)
		for (size_t j = 0; fds[i].revents && j < sources.count; j++)
			if (fds[i].fd == sources.all[j]->fd)
				sources.all[j]->drain(sources.all[j]);
	/* Draining uses up an arming on which another thread may be sleeping. */
	if (any && (sources.service_watches || sources.sleepers > is_sleeper))
		arm_locked();
	unlock_sources();
}

void sources_drain(const struct pollfd *fds, size_t count)
{
	drain(fds, count, false);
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
	if (count)
		drain(fds, count, true);
	sources_attend();
	lock_acquire(&sources.watch_lock);
	sources.sleepers--;
	if (sources.watcher == waiter)
		sources.watcher = NULL;
	settle_and_unlock(false);
}

void sources_count_unseen_sleeper(int change)
{
	lock_acquire(&sources.watch_lock);
	sources.sleepers += change;
	settle_and_unlock(false);
}

void sources_set_asleep(struct source_host *set, bool asleep)
{
	lock_acquire(&sources.watch_lock);
	INVARIANT(set->asleep != asleep);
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

static void attach(void)
{
	if (!control_host(EPOLL_CTL_ADD))
		return;
	control_host(EPOLL_CTL_DEL);
	sources.host = NULL;
	sources.host_left_at = clock_now();
}

bool sources_are_in(const struct source_host *set)
{
	return sources.host == set;
}

static bool outbids(struct source_host *set, unsigned hosts_uses)
{
	if (!set->bids++)
		set->hosts_uses_seen = hosts_uses;
	if (set->bids < BIDS)
		return false;
	set->bids = 0;
	return hosts_uses - set->hosts_uses_seen < BIDS / 4;
}

bool sources_note_use(const struct source_host *set)
{
	if (!sources_are_in(set))
		return false;
	atomic_store_explicit(&sources.hosts_uses,
			      atomic_load_explicit(&sources.hosts_uses, memory_order_relaxed) + 1,
			      memory_order_relaxed);
	return true;
}

void sources_bid(struct source_host *set, int fd, uint64_t tag)
{
	unsigned uses = atomic_load_explicit(&sources.hosts_uses, memory_order_relaxed);

	if (sources.host ? sources_are_in(set) || !outbids(set, uses)
			 : clock_now() < sources.host_left_at + HOST_PAUSE)
		return;
	lock_acquire(&sources.watch_lock);
	detach();
	set->fd = fd;
	sources.host = set;
	sources.host_tag = tag;
	attach();
	settle_and_unlock(false);
}

void sources_leave(struct source_host *set)
{
	if (!sources_are_in(set))
		return;
	lock_acquire(&sources.watch_lock);
	if (sources_are_in(set)) {
		detach();
		sources.host = NULL;
		sources.host_left_at = clock_now();
	}
	settle_and_unlock(false);
}

static void begin_change(void)
{
	lock_sources();
	lock_acquire(&sources.watch_lock);
	detach();
}

static void end_change(size_t count)
{
	size_t pollable = 0;

	for (size_t i = 0; i < count; i++) {
		sources.fds[i] = sources.all[i]->fd;
		pollable += sources.all[i]->poll || sources.all[i]->arm;
	}
	sources.count = count;
	sources.pollable = pollable;
	attach();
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

static void close_wake_fds(struct job *job)
{
	(void)job;
	sources.is_prepared = false;
	waiter_keep_spares(false);
}

void sources_prepare(void)
{
	static struct job cleanup = {.run = close_wake_fds};

	proxy_poll_prepare();
	if (atomic_exchange(&sources.is_prepared, true))
		return;
	waiter_keep_spares(true);
	service_on_stop(&cleanup);
}

int source_add(struct source *source)
{
	size_t count = sources.count;

	INVARIANT(service_is_current());
	if (count == SOURCE_LIMIT)
		return -ENOSPC;
	sources_prepare();
	begin_change();
	sources.all[count] = source;
	end_change(count + 1);
	return 0;
}

void source_remove(struct source *source)
{
	size_t count = 0;

	INVARIANT(service_is_current());
	begin_change();
	for (size_t i = 0; i < sources.count; i++)
		if (sources.all[i] != source)
			sources.all[count++] = sources.all[i];
	end_change(count);
}

static void forget_in_child(void)
{
	sources = (struct sources){0};
}

__attribute__((constructor)) static void register_fork_hooks(void)
{
	static const struct fork_hooks hooks = {.child = forget_in_child};

	fork_register(FORK_SOURCES, &hooks);
}
