#include "wait/source.h"

#include <sys/epoll.h>

#include "base/fork.h"
#include "base/io.h"
#include "base/lock.h"
#include "wait/service.h"
#include "wait/waiter.h"

/* Each look takes the core from the program, so they get rarer while it keeps attending. */
#define FIRST_CHECK (5 * MILLISECOND)
#define RAREST_CHECK (SOURCE_NEGLECT / 2)

static void serve_sources(struct job *job);
static void check_for_neglect(struct job *job);

static struct sources {
	/* Guards `all`, and is held while a source's function runs. */
	struct lock lock;
	struct source *all[SOURCE_LIMIT];
	/* Copies for readers without the lock. A stale one costs a needless look and no more. */
	_Atomic int fds[SOURCE_LIMIT];
	_Atomic size_t count, pollable;

	/* Guards who watches. Taken under any lock but the service's and a waiter's. */
	struct lock watch_lock;
	struct waiter *_Atomic watcher;
	_Atomic bool service_watches;
	_Atomic int sleepers;
	bool checking_neglect;
	uint64_t attended_for; /* without a break */

	/* Relaxed: a missed update only moves the watch sooner or later. */
	_Atomic bool attended;
} sources;

static struct job serve_job = {.run = serve_sources};
static struct job neglect_job = {.run = check_for_neglect};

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
	lock_acquire(&sources.lock);
	arm_locked();
	lock_release(&sources.lock);
}

static void set_service_watches(bool watches)
{
	sources.service_watches = watches;
	for (size_t i = 0; i < sources.count; i++)
		service_watch(sources.fds[i], watches ? EPOLLIN : 0, &serve_job);
}

static void check_for_neglect_later(void)
{
	if (sources.checking_neglect || !sources.count)
		return;
	sources.checking_neglect = true;
	uint64_t pause = size_min(FIRST_CHECK + sources.attended_for / 8, RAREST_CHECK);
	sources.attended_for += pause;
	service_post_at(&neglect_job, clock_after(pause));
}

/* With watch_lock, when nobody of the program's watches. True if the caller must arm. */
static bool find_a_watcher(void)
{
	if (sources.watcher || sources.service_watches)
		return false;
	if (!sources.sleepers) {
		check_for_neglect_later();
		return false;
	}
	set_service_watches(true);
	return true;
}

static void check_for_neglect(struct job *job)
{
	bool takes_over = false;

	(void)job;
	lock_acquire(&sources.watch_lock);
	sources.checking_neglect = false;
	if (atomic_exchange_explicit(&sources.attended, false, memory_order_relaxed)) {
		/* A thread that never has to sleep looks at its own lanes, and at no doorbell. */
		if (!sources.watcher)
			service_post(&serve_job);
		check_for_neglect_later();
	} else {
		takes_over = !sources.watcher && !sources.service_watches;
		sources.attended_for = 0;
	}
	if (takes_over)
		set_service_watches(true);
	lock_release(&sources.watch_lock);
	if (takes_over)
		arm();
}

static void serve_sources(struct job *job)
{
	(void)job;
	lock_acquire(&sources.lock);
	for (size_t i = 0; i < sources.count; i++)
		sources.all[i]->drain(sources.all[i]);
	if (sources.service_watches || sources.watcher)
		arm_locked();
	lock_release(&sources.lock);
}

void sources_stay_attended(void)
{
	if (!atomic_load_explicit(&sources.attended, memory_order_relaxed))
		atomic_store_explicit(&sources.attended, true, memory_order_relaxed);
}

void sources_attend(void)
{
	if (service_is_current())
		return;
	sources_stay_attended();
	if (likely(!sources.service_watches) || sources.sleepers)
		return;
	lock_acquire(&sources.watch_lock);
	if (sources.service_watches && !sources.sleepers) {
		set_service_watches(false);
		check_for_neglect_later();
	}
	lock_release(&sources.watch_lock);
}

void sources_poll(bool insist)
{
	if (!sources.pollable)
		return;
	if (insist)
		lock_acquire(&sources.lock);
	else if (!lock_try(&sources.lock))
		return;
	for (size_t i = 0; i < sources.count; i++)
		if (sources.all[i]->poll)
			sources.all[i]->poll(sources.all[i]);
	lock_release(&sources.lock);
}

size_t sources_describe(struct pollfd *fds)
{
	size_t count = sources.count;

	for (size_t i = 0; i < count; i++)
		fds[i] = (struct pollfd){.fd = sources.fds[i], .events = POLLIN};
	return count;
}

static bool drain_for(const struct waiter *self, const struct pollfd *fds, size_t count)
{
	bool any = false;

	for (size_t i = 0; i < count; i++)
		any |= fds[i].revents != 0;
	if (!any && sources.lock.state == LOCK_FREE)
		return false;

	lock_acquire(&sources.lock);
	for (size_t i = 0; i < count && i < sources.count; i++)
		if (fds[i].revents && fds[i].fd == sources.all[i]->fd)
			sources.all[i]->drain(sources.all[i]);
	/* Draining uses up an arming on which another thread may be sleeping. */
	struct waiter *watcher = sources.watcher;
	if (any && (sources.service_watches || (watcher && watcher != self)))
		arm_locked();
	lock_release(&sources.lock);
	return any;
}

bool sources_drain(const struct pollfd *fds, size_t count)
{
	return drain_for(NULL, fds, count);
}

/* Among several sleepers the service thread keeps the watch, which spares passing it round. */
bool sources_begin_sleep(struct waiter *waiter)
{
	lock_acquire(&sources.watch_lock);
	bool watches = sources.sleepers++ == 0;
	if (watches) {
		sources.watcher = waiter;
		if (sources.service_watches)
			set_service_watches(false);
	}
	lock_release(&sources.watch_lock);
	if (watches)
		arm();
	return watches;
}

static void change_sleepers(const struct waiter *leaving, int change)
{
	lock_acquire(&sources.watch_lock);
	sources.sleepers += change;
	if (sources.watcher == leaving)
		sources.watcher = NULL;
	bool must_arm = find_a_watcher();
	lock_release(&sources.watch_lock);
	if (must_arm)
		arm();
}

void sources_end_sleep(struct waiter *waiter, const struct pollfd *fds, size_t count)
{
	if (count)
		drain_for(waiter, fds, count);
	atomic_store_explicit(&sources.attended, true, memory_order_relaxed);
	change_sleepers(waiter, -1);
}

void sources_count_unseen_sleeper(int change)
{
	change_sleepers(NULL, change);
}

/* With both locks. */
static void publish_change(size_t count)
{
	size_t pollable = 0;

	for (size_t i = 0; i < count; i++) {
		sources.fds[i] = sources.all[i]->fd;
		pollable += sources.all[i]->poll || sources.all[i]->arm;
	}
	sources.count = count;
	sources.pollable = pollable;
	waiter_keep_spares(count);
	if (sources.watcher)
		waiter_wake(sources.watcher);
	else
		set_service_watches(count);
}

int source_add(struct source *source)
{
	int error = -ENOSPC;

	lock_acquire(&sources.lock);
	lock_acquire(&sources.watch_lock);
	if (sources.count < SOURCE_LIMIT)
		error = service_watch(source->fd, 0, &serve_job);
	if (!error) {
		sources.all[sources.count] = source;
		publish_change(sources.count + 1);
	}
	lock_release(&sources.watch_lock);
	arm_locked();
	lock_release(&sources.lock);
	return error;
}

void source_remove(struct source *source)
{
	size_t count = 0;

	lock_acquire(&sources.lock);
	lock_acquire(&sources.watch_lock);
	service_unwatch(source->fd);
	for (size_t i = 0; i < sources.count; i++)
		if (sources.all[i] != source)
			sources.all[count++] = sources.all[i];
	publish_change(count);
	if (!count) {
		service_cancel(&serve_job);
		service_cancel(&neglect_job);
		sources.checking_neglect = false;
	}
	lock_release(&sources.watch_lock);
	arm_locked();
	lock_release(&sources.lock);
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
