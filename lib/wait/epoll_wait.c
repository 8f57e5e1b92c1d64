/* Gathering an epoll set's events. */
#include <limits.h>
#include <pthread.h>

#include "base/guard.h"
#include "wait/descriptor.h"
#include "wait/epoll.h"
#include "wait/epoll_set.h"
#include "wait/wait.h"

/* An item goes cold when it has been idle for both. Waking it costs its peer a system call. */
#define HOT_PASSES 16
#define HOT_TIME (500 * MICROSECOND)

#define INPUT_EVENTS (EPOLLIN | EPOLLRDNORM | EPOLLRDHUP)
#define OUTPUT_EVENTS (EPOLLOUT | EPOLLWRNORM)
#define ALWAYS_REPORTED (EPOLLERR | EPOLLHUP)
#define MODE_FLAGS (EPOLLET | EPOLLONESHOT | EPOLLEXCLUSIVE | EPOLLWAKEUP)

struct epoll_call {
	struct wait wait;
	struct wait_listener listener;
	struct undo undo;
	struct epoll_set *set;
	struct epoll_event *events;
	int capacity;
	struct pollfd fds[1 + WAITER_SPARE_FDS];
};

static void heat_woken(struct epoll_set *set)
{
	if (!set->any_woken)
		return;
	lock_acquire(&set->woken_lock);
	list_each(item, &set->woken, struct epoll_item, woken) {
		list_remove(&item->woken);
		epoll_item_heat(item);
	}
	set->any_woken = false;
	lock_release(&set->woken_lock);
}

static bool has_edge(const struct epoll_item *item, const struct readiness *ready)
{
	uint32_t wanted = item->event.events;

	if (item->unseen || (wanted & OUTPUT_EVENTS && ready->output_edge != item->output_edge))
		return true;
	return ready->input_edge != item->input_edge &&
	       (wanted & INPUT_EVENTS || ready->events & ALWAYS_REPORTED);
}

/* What the item has to report. An armed item that has nothing goes cold. */
static uint32_t examine(struct epoll_item *item, bool arm, struct readiness *ready)
{
	uint32_t wanted = item->event.events & ~(uint32_t)MODE_FLAGS;

	if (arm)
		item->armed = true;
	item->endpoint->ops->poll(item->endpoint, wanted, arm, ready);
	uint32_t events = ready->events & (wanted | ALWAYS_REPORTED);
	if (item->event.events & EPOLLET && !has_edge(item, ready))
		events = 0;
	if (arm && !events) {
		epoll_item_set_hint(item, ready->kernel_events);
		list_remove(&item->hot);
	}
	return events;
}

static void mark_reported(struct epoll_item *item, const struct readiness *ready)
{
	item->unseen = false;
	item->input_edge = ready->input_edge;
	item->output_edge = ready->output_edge;
	item->idle_passes = 0;
	item->disabled = item->event.events & EPOLLONESHOT;
	/* To the back, so that a short array starves nobody. */
	list_remove(&item->hot);
	epoll_item_heat(item);
}

static bool has_cooled(struct epoll_item *item, uint64_t now)
{
	if (!item->idle_passes++)
		item->active_at = now;
	return item->idle_passes > HOT_PASSES && now > item->active_at + HOT_TIME;
}

static int gather_ours(struct epoll_set *set, struct epoll_event *events, int capacity, bool arm,
		       uint64_t now)
{
	struct epoll_item *next = list_first(&set->hot, struct epoll_item, hot);
	int count = 0;

	for (size_t left = set->hot.count; left && count < capacity; left--) {
		struct epoll_item *item = next;
		struct readiness ready = {0};

		next = list_entry(item->hot.next, struct epoll_item, hot);
		uint32_t found = examine(item, (arm && !count) || has_cooled(item, now), &ready);
		if (found) {
			events[count++] = (struct epoll_event){found, item->event.data};
			mark_reported(item, &ready);
		}
	}
	return count;
}

static void take_hint(struct epoll_set *set, int fd)
{
	struct endpoint *endpoint = descriptor_get(fd);

	if (!endpoint)
		return;
	struct epoll_item *item = epoll_item_find(set, endpoint, fd);
	if (item)
		epoll_item_heat(item);
	endpoint_put(endpoint);
}

static bool is_cookie(const struct epoll_event *event)
{
	return (event->data.u64 & ~COOKIE_FD_MASK) == COOKIE_TAG;
}

static int remove_cookies(struct epoll_set *set, struct epoll_event *events, int count)
{
	int kept = 0;

	for (int i = 0; i < count; i++) {
		if (!is_cookie(&events[i]))
			events[kept++] = events[i];
		else if (events[i].data.u64 != COOKIE_KICK)
			take_hint(set, (int)(events[i].data.u64 & COOKIE_FD_MASK));
	}
	return kept;
}

/* An array with room to spare got all that the kernel had. */
static void note_harvest(struct epoll_set *set, uint64_t edits, int capacity, long count)
{
	/* Relaxed: a reader that sees an older value only repeats an event. */
	if (count >= 0 && count < capacity)
		atomic_store_explicit(&set->harvested_edits, edits, memory_order_relaxed);
}

static int gather_kernels(struct epoll_set *set, struct epoll_event *events, int capacity)
{
	long count = capacity ? sys_call(SYS_epoll_pwait, set->fd, events, capacity, 0) : 0;

	note_harvest(set, set->edits, capacity, count);
	return count > 0 ? remove_cookies(set, events, (int)count) : 0;
}

static void publish_locked(struct epoll_set *set)
{
	heat_woken(set);
	list_each(item, &set->hot, struct epoll_item, hot)
		examine(item, true, &(struct readiness){0});
	if (set->hot.first && set->exposed)
		epoll_set_kick(set);
	epoll_set_review_kick(set);
}

void epoll_set_publish(struct epoll_set *set)
{
	struct pollfd sources[SOURCE_LIMIT];

	if (!set->managed_count)
		return;
	size_t count = sources_describe(sources);
	sys_call(SYS_ppoll, sources, count, &(struct timespec){0});
	sources_drain(sources, count);
	sources_poll(true);
	lock_acquire(&set->lock);
	publish_locked(set);
	lock_release(&set->lock);
}

static int gather(struct epoll_call *call, bool arm)
{
	struct epoll_set *set = call->set;
	bool kernel_ready = call->fds[0].revents;
	int count = 0;

	call->fds[0].revents = 0;
	if (kernel_ready && (set->kernel_goes_first = !set->kernel_goes_first)) {
		count = gather_kernels(set, call->events, call->capacity);
		kernel_ready = false;
	}
	heat_woken(set);
	count += gather_ours(set, call->events + count, call->capacity - count, arm && !count,
			     call->wait.now);
	if (kernel_ready) {
		count += gather_kernels(set, call->events + count, call->capacity - count);
		/* A hint may have heated an item. */
		if (!count)
			count = gather_ours(set, call->events, call->capacity, arm, call->wait.now);
	}
	return count;
}

static int look(struct wait *wait, bool arm)
{
	struct epoll_call *call = container_of(wait, struct epoll_call, wait);
	struct epoll_set *set = call->set;

	lock_acquire(&set->lock);
	if (arm && !call->listener.wait) {
		wait_listen(wait, &call->listener, &set->endpoint);
		set->sleepers++;
	}
	int count = gather(call, arm);
	/* Hot items ring nobody, so they cannot be left to others who sleep. */
	if (unlikely(set->sleepers > (call->listener.wait != NULL) || set->exposed)) {
		publish_locked(set);
		if (set->hot.first && count)
			endpoint_notify(&set->endpoint);
	}
	epoll_set_review_kick(set);
	call->fds[0].fd = set->fd;
	lock_release(&set->lock);
	return count;
}

static void release(struct undo *undo)
{
	struct epoll_call *call = container_of(undo, struct epoll_call, undo);
	struct epoll_set *set = call->set;

	if (call->listener.wait) {
		lock_acquire(&set->lock);
		set->sleepers--;
		wait_unlisten(&call->listener, &set->endpoint);
		lock_release(&set->lock);
	}
	endpoint_put(&set->endpoint);
}

static int wait_on_set(struct epoll_set *set, int epoll_fd, struct epoll_event *events,
		       int capacity, uint64_t timeout, const sigset_t *mask)
{
	struct epoll_call call;

	call.wait = (struct wait){.look = look,
				  .fds = call.fds,
				  .fd_count = 1,
				  .timeout = timeout,
				  .mask = mask,
				  .needs_sources = true};
	call.listener.wait = NULL;
	call.set = set;
	call.events = events;
	call.capacity = capacity;
	call.fds[0] = (struct pollfd){.fd = epoll_fd, .events = POLLIN};
	undo_push(&call.undo, release);
	epoll_set_use_members(set);
	call.wait.spin = set->managed_count ? set->endpoint.spin : 0;

	int result = -EINVAL;
	if (capacity > 0 && (size_t)capacity <= INT_MAX / sizeof(*events))
		result = events ? wait_run(&call.wait) : -EFAULT;
	undo_pop();
	return result;
}

int epoll_set_wait(int epoll_fd, struct epoll_event *events, int capacity, uint64_t timeout,
		   const sigset_t *mask)
{
	int result;

	if (!guard.depth)
		pthread_testcancel();
	guard_enter();
	struct epoll_set *set = epoll_set_get(epoll_fd);
	if (set)
		result = wait_on_set(set, epoll_fd, events, capacity, timeout, mask);
	else
		result = sys_fcntl(epoll_fd, F_GETFD, 0) < 0 ? -EBADF : -EINVAL;
	guard_leave();
	return result;
}

bool epoll_set_has_lanes(int epoll_fd)
{
	/* Without a reference, but a pool's memory stays mapped and keeps its type. */
	struct endpoint *endpoint = descriptor_peek(epoll_fd);
	const struct endpoint_ops *ops = endpoint ? endpoint->ops : NULL;

	return ops && ops->kind == ENDPOINT_EPOLL &&
	       container_of(endpoint, struct epoll_set, endpoint)->managed_count;
}

bool epoll_set_begin_blind_wait(struct epoll_blind_wait *wait, int epoll_fd)
{
	if (epoll_set_has_lanes(epoll_fd))
		return false;
	guard_enter();
	struct epoll_set *set = epoll_set_get(epoll_fd);
	if (set) {
		epoll_set_use_members(set);
		/* Sequentially consistent, against start_managing(): one sees the other. */
		set->endpoint.blind_waits++;
		if (set->managed_count) {
			set->endpoint.blind_waits--;
			endpoint_put(&set->endpoint);
			set = NULL;
		}
	}
	guard_leave();
	*wait = (struct epoll_blind_wait){set, set ? atomic_load(&set->edits) : 0};
	return set;
}

int epoll_set_end_blind_wait(const struct epoll_blind_wait *wait, struct epoll_event *events,
			     int capacity, int count)
{
	struct epoll_set *set = wait->set;
	bool any_cookie = false;

	note_harvest(set, wait->edits, capacity, count);
	for (int i = 0; i < count; i++)
		any_cookie |= is_cookie(&events[i]);
	guard_enter();
	set->endpoint.blind_waits--;
	if (any_cookie) {
		lock_acquire(&set->lock);
		count = remove_cookies(set, events, count);
		epoll_set_review_kick(set);
		lock_release(&set->lock);
	}
	endpoint_put(&set->endpoint);
	guard_leave();
	return count;
}
