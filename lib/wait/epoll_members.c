/* Making and closing epoll sets, and changing what is in them. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/fork.h"
#include "base/guard.h"
#include "base/heap.h"
#include "base/pool.h"
#include "base/text.h"
#include "wait/descriptor.h"
#include "wait/epoll.h"
#include "wait/epoll_set.h"
#include "wait/service.h"

#define EXCLUSIVE_ALLOWS                                                                           \
	(EPOLLIN | EPOLLOUT | EPOLLERR | EPOLLHUP | EPOLLWAKEUP | EPOLLET | EPOLLEXCLUSIVE)

/* Reading a set's registrations under /proc takes time by their number: at most this part of ours.
 */
#define READING_SHARE 50

static struct pool set_pool = {.size = sizeof(struct epoll_set), .stays_readable = true};
static struct pool item_pool = {.size = sizeof(struct epoll_item)};

/* Relaxed: it only ever turns true. */
_Atomic bool epoll_wants_arrival_times;

/* Guards `all_sets`, which exists for fork(). Taken before any set's lock. */
static struct lock all_sets_lock;
static struct list all_sets;

static int kernel_control(const struct epoll_set *set, int operation, int fd,
			  const struct epoll_event *event)
{
	return (int)sys_call(SYS_epoll_ctl, set->fd, operation, fd, event);
}

void epoll_item_set_hint(struct epoll_item *item, uint32_t events)
{
	struct epoll_event hint = {.events = events | EPOLLET,
				   .data.u64 = COOKIE_TAG | (uint32_t)item->fd};

	if (events == item->hint_events)
		return;
	if (item->hint_events)
		kernel_control(item->set, EPOLL_CTL_DEL, item->fd, NULL);
	if (events)
		kernel_control(item->set, EPOLL_CTL_ADD, item->fd, &hint);
	item->hint_events = events;
}

/* Whoever polls the set's descriptor sleeps out of our sight, and needs the sources watched. */
static void count_as_sleeper(struct epoll_set *set)
{
	bool counts = set->is_polled && set->managed_count;

	if (counts != set->counted_as_sleeper)
		sources_count_unseen_sleeper(counts ? 1 : -1);
	set->counted_as_sleeper = counts;
}

/* Makes the item's current state visible to every kind of waiter. */
static void announce(struct epoll_item *item)
{
	struct epoll_set *set = item->set;

	item->unseen = true;
	item->disabled = false;
	/* One that is queued keeps its place, and is looked at again. */
	item->found.look = 0;
	if (!item->active.list)
		item->ready_since = set->looked_at;
	epoll_item_heat(item);
	if (set->sleepers || set->is_polled)
		epoll_set_publish(set);
	if (set->endpoint.plain_waits)
		epoll_set_kick(set);
}

/* A lane asks its peer for the times when it is next looked at. */
static void ask_for_arrival_times(struct endpoint *endpoint)
{
	atomic_store_explicit(&epoll_wants_arrival_times, true, memory_order_relaxed);
	endpoint->ops->poll(endpoint, POLLIN, false, &(struct readiness){0});
}

static void start_managing(struct epoll_item *item)
{
	struct epoll_set *set = item->set;

	item->managed = true;
	set->managed_count++;
	set->endpoint.spin = item->endpoint->spin;
	item->reported_in = set->returns;
	item->listener.notify = epoll_item_wake;
	endpoint_listen(item->endpoint, &item->listener);
	count_as_sleeper(set);
	ask_for_arrival_times(item->endpoint);
	announce(item);
}

static void stop_managing(struct epoll_item *item)
{
	struct epoll_set *set = item->set;

	if (!item->managed)
		return;
	item->armed = false;
	item->managed = false;
	if (!--set->managed_count)
		sources_leave(&set->host);
	endpoint_unlisten(item->endpoint, &item->listener);
	list_remove(&item->active);
	if (set->any_woken) {
		lock_acquire(&set->woken_lock);
		list_remove(&item->woken);
		lock_release(&set->woken_lock);
	}
	count_as_sleeper(set);
	epoll_set_review_kick(set);
}

static void stop_awaiting_change(struct epoll_item *item)
{
	if (item->awaits_change)
		endpoint_end_plain_wait(item->endpoint);
	item->awaits_change = false;
}

static void move_out_of_kernel(struct epoll_item *item)
{
	kernel_control(item->set, EPOLL_CTL_DEL, item->fd, NULL);
	item->set->takeovers++;
	item->has_fired = false;
	start_managing(item);
	stop_awaiting_change(item);
}

static bool is_idle(struct endpoint *endpoint)
{
	return endpoint->ops->is_idle && endpoint->ops->is_idle(endpoint);
}

static int register_in_kernel(struct epoll_item *item, int operation)
{
	bool was_idle = is_idle(item->endpoint);
	int error = kernel_control(item->set, operation, item->fd, &item->event);

	item->has_fired = false;
	item->idle_edit = was_idle ? ++item->set->edits : 0;
	return error;
}

/*
 * The kernel does not say whether it had an edge still to report, so a move normally counts as one.
 * But an idle connection has had only one edge, that of its registration.
 */
static void move_out_unnoticed(struct epoll_item *item)
{
	bool reported = item->idle_edit && item->idle_edit <= item->set->reported_edits;
	struct readiness ready = {0};

	move_out_of_kernel(item);
	if (!reported || !(item->event.events & EPOLLET))
		return;
	item->endpoint->ops->poll(item->endpoint, POLLIN | POLLOUT, false, &ready);
	if ((ready.events & ~(uint32_t)POLLWRNORM) == POLLOUT && is_idle(item->endpoint)) {
		item->unseen = false;
		item->input_edge = ready.input_edge;
		item->output_edge = ready.output_edge;
	}
}

static int move_into_kernel(struct epoll_item *item)
{
	epoll_item_set_hint(item, 0);
	stop_managing(item);
	item->idle_edit = 0;
	int error = kernel_control(item->set, EPOLL_CTL_ADD, item->fd, &item->event);
	/* Another process that shares the set may have been first, with this or with a hint. */
	return error == -EEXIST ? kernel_control(item->set, EPOLL_CTL_MOD, item->fd, &item->event)
				: error;
}

/* A program that waits by the `syscall` instruction would be given our cookies. */
static bool belongs_in_kernel(const struct epoll_item *item)
{
	return !item->endpoint->managed ||
	       (!item->set->is_seen && item->endpoint->ops->kind == ENDPOINT_STREAM);
}

/* Whether a one-shot has fired is known only where it is, so it moves when it is next changed. */
static bool is_misplaced(const struct epoll_item *item)
{
	if (!belongs_in_kernel(item))
		return !item->managed && !item->awaits_change && !item->has_fired;
	return item->managed && !item->disabled;
}

static void place(struct epoll_item *item)
{
	if (!is_misplaced(item))
		return;
	if (item->managed) {
		move_into_kernel(item);
	} else if (item->event.events & EPOLLONESHOT) {
		item->awaits_change = true;
		item->endpoint->plain_input_waits++;
	} else {
		move_out_unnoticed(item);
	}
}

static void join_endpoint(struct epoll_item *item, struct endpoint *endpoint)
{
	endpoint_get(endpoint);
	item->endpoint = endpoint;
	item->is_listening = endpoint->is_listening && !endpoint->managed;
	item->set->listening_count += item->is_listening;
	if (item->set->is_seen)
		endpoint_note_awaited(endpoint);
	else
		endpoint->unseen_sets++;
	lock_acquire(&endpoint->listeners_lock);
	list_append(&endpoint->epoll_items, &item->in_endpoint);
	lock_release(&endpoint->listeners_lock);
}

static void leave_endpoint(struct epoll_item *item)
{
	stop_managing(item);
	stop_awaiting_change(item);
	item->set->listening_count -= item->is_listening;
	if (!item->set->is_seen)
		item->endpoint->unseen_sets--;
	lock_acquire(&item->endpoint->listeners_lock);
	list_remove(&item->in_endpoint);
	lock_release(&item->endpoint->listeners_lock);
	endpoint_put(item->endpoint);
}

static void drop_item(struct epoll_item *item)
{
	leave_endpoint(item);
	list_remove(&item->in_set);
	pool_give(&item_pool, item);
}

/* With a NULL set, any will do. The item stays valid only under its set's lock. */
struct epoll_item *epoll_item_find(struct epoll_set *set, struct endpoint *endpoint, int fd)
{
	struct epoll_item *found = NULL;

	lock_acquire(&endpoint->listeners_lock);
	list_each(item, &endpoint->epoll_items, struct epoll_item, in_endpoint)
		if ((!set || item->set == set) && item->fd == fd)
			found = item;
	lock_release(&endpoint->listeners_lock);
	return found;
}

bool epoll_has_registration(struct endpoint *endpoint, int fd)
{
	return epoll_item_find(NULL, endpoint, fd);
}

/* The first of the endpoint's items with its set locked, or NULL. Then call unlock_set(). */
static struct epoll_item *lock_first_item(struct endpoint *endpoint)
{
	for (;;) {
		lock_acquire(&endpoint->listeners_lock);
		struct epoll_item *item =
			list_first(&endpoint->epoll_items, struct epoll_item, in_endpoint);
		struct epoll_set *set = item ? item->set : NULL;
		int fd = item ? item->fd : -1;
		if (set)
			endpoint_get(&set->endpoint);
		lock_release(&endpoint->listeners_lock);
		if (!set)
			return NULL;

		lock_acquire(&set->lock);
		item = epoll_item_find(set, endpoint, fd);
		if (item)
			return item;
		lock_release(&set->lock);
		endpoint_put(&set->endpoint);
	}
}

static void unlock_set(struct epoll_set *set)
{
	lock_release(&set->lock);
	endpoint_put(&set->endpoint);
}

static void for_each_item(struct endpoint *endpoint, void (*act)(struct epoll_item *item))
{
	struct epoll_item *item;

	/* Each goes to the back in turn. One that is added meanwhile places itself. */
	lock_acquire(&endpoint->listeners_lock);
	size_t count = endpoint->epoll_items.count;
	lock_release(&endpoint->listeners_lock);
	while (count-- && (item = lock_first_item(endpoint))) {
		act(item);
		lock_acquire(&endpoint->listeners_lock);
		list_remove(&item->in_endpoint);
		list_append(&endpoint->epoll_items, &item->in_endpoint);
		lock_release(&endpoint->listeners_lock);
		unlock_set(item->set);
	}
}

void epoll_reconcile(struct endpoint *endpoint)
{
	for_each_item(endpoint, place);
}

/* A flag for each descriptor. */
struct fired {
	bool *flags;
	size_t count;
};

/* The kernel adds EPOLLERR to every registration, and takes it from a one-shot that has fired. */
static void note_if_fired(const char *line, void *context)
{
	const struct fired *fired = context;
	const char *events = strstr(line, " events:");

	if (!events || strncmp(line, "tfd:", strlen("tfd:")) != 0)
		return;
	size_t fd = strtoul(line + strlen("tfd:"), NULL, 10);
	if (fd < fired->count)
		fired->flags[fd] = !(strtoul(events + strlen(" events:"), NULL, 16) & EPOLLERR);
}

/* One reading serves the whole set. Its lock keeps the program from arming any meanwhile. */
static void find_fired_in_set(struct epoll_item *waiting)
{
	static uint64_t next_reading;
	struct epoll_set *set = waiting->set;
	struct fired fired = {0};
	char path[sizeof("/proc/self/fdinfo/2147483647")];

	if (!waiting->awaits_change || clock_until(next_reading))
		return;
	uint64_t start = clock_now();
	list_each(item, &set->items, struct epoll_item, in_set)
		if (item->awaits_change && (size_t)item->fd >= fired.count)
			fired.count = (size_t)item->fd + 1;
	if (!(fired.flags = heap_take(fired.count)))
		return;
	(void)snprintf(path, sizeof(path), "/proc/self/fdinfo/%u", (unsigned)set->fd);
	text_file_lines(path, note_if_fired, &fired);
	next_reading = clock_after(READING_SHARE * (clock_now() - start));
	list_each(item, &set->items, struct epoll_item, in_set)
		if (item->awaits_change && fired.flags[item->fd]) {
			item->has_fired = true;
			stop_awaiting_change(item);
		}
	heap_give(fired.flags);
}

void epoll_find_fired(struct endpoint *endpoint)
{
	for_each_item(endpoint, find_fired_in_set);
}

static void register_again(struct epoll_item *item)
{
	if (!item->managed)
		register_in_kernel(item, EPOLL_CTL_ADD);
}

void epoll_follow_new_file(struct endpoint *endpoint)
{
	for_each_item(endpoint, register_again);
}

static void give_item(struct epoll_item *item, struct endpoint *successor)
{
	bool was_managed = item->managed;

	epoll_item_set_hint(item, 0);
	leave_endpoint(item);
	join_endpoint(item, successor);
	if (!belongs_in_kernel(item))
		move_out_of_kernel(item);
	else if (was_managed)
		move_into_kernel(item);
}

static int withdraw(struct epoll_item *item)
{
	int error = item->managed ? 0 : kernel_control(item->set, EPOLL_CTL_DEL, item->fd, NULL);

	epoll_item_set_hint(item, 0);
	drop_item(item);
	return error;
}

void epoll_transfer(struct endpoint *endpoint, struct endpoint *successor)
{
	struct epoll_item *item;

	while ((item = lock_first_item(endpoint))) {
		struct epoll_set *set = item->set;

		if (successor)
			give_item(item, successor);
		else if (!item->managed && endpoint->ops->lingers &&
			 endpoint->ops->lingers(endpoint))
			withdraw(item);
		else
			drop_item(item);
		unlock_set(set);
	}
}

static int add(struct epoll_set *set, struct endpoint *endpoint, int fd,
	       const struct epoll_event *event)
{
	if (event->events & EPOLLEXCLUSIVE && event->events & ~(uint32_t)EXCLUSIVE_ALLOWS)
		return -EINVAL;
	struct epoll_item *item = pool_take(&item_pool);
	if (!item)
		return -ENOMEM;
	item->set = set;
	item->fd = fd;
	item->event = *event;
	list_append(&set->items, &item->in_set);
	/* Joined before `managed` is read, so a change is seen here or finds the item. */
	join_endpoint(item, endpoint);
	/* Likewise for a close by another thread, of either descriptor. */
	if (!endpoint->opens || set->fd < 0) {
		drop_item(item);
		return -EBADF;
	}
	if (!belongs_in_kernel(item)) {
		start_managing(item);
		return 0;
	}
	if (endpoint->managed)
		ask_for_arrival_times(endpoint);
	int error = register_in_kernel(item, EPOLL_CTL_ADD);
	if (error)
		drop_item(item);
	return error;
}

static int modify(struct epoll_item *item, const struct epoll_event *event)
{
	if ((event->events | item->event.events) & EPOLLEXCLUSIVE)
		return -EINVAL;
	item->event = *event;
	if (belongs_in_kernel(item))
		return item->managed ? move_into_kernel(item)
				     : register_in_kernel(item, EPOLL_CTL_MOD);
	if (item->managed)
		announce(item);
	else
		move_out_of_kernel(item);
	return 0;
}

static int control_item(struct epoll_set *set, int operation, struct endpoint *endpoint, int fd,
			const struct epoll_event *event)
{
	if (operation != EPOLL_CTL_DEL && !event)
		return -EFAULT;

	struct epoll_item *item = epoll_item_find(set, endpoint, fd);
	switch (operation) {
	case EPOLL_CTL_ADD:
		return item ? -EEXIST : add(set, endpoint, fd, event);
	case EPOLL_CTL_MOD:
		return item ? modify(item, event) : kernel_control(set, operation, fd, event);
	case EPOLL_CTL_DEL:
		return item ? withdraw(item) : kernel_control(set, operation, fd, event);
	default:
		return -EINVAL;
	}
}

int epoll_set_control(int epoll_fd, int operation, int fd, struct epoll_event *event)
{
	int result;

	guard_enter();
	struct epoll_set *set = epoll_set_get(epoll_fd);
	struct endpoint *endpoint = descriptor_get(fd);
	if (endpoint && endpoint->ops->use && operation != EPOLL_CTL_DEL)
		endpoint->ops->use(endpoint);
	if (set && endpoint && endpoint->ops->kind != ENDPOINT_EPOLL) {
		lock_acquire(&set->lock);
		result = control_item(set, operation, endpoint, fd, event);
		lock_release(&set->lock);
	} else {
		result = (int)sys_call(SYS_epoll_ctl, epoll_fd, operation, fd, event);
	}
	if (endpoint)
		endpoint_put(endpoint);
	if (set)
		endpoint_put(&set->endpoint);
	guard_leave();
	return result;
}

void epoll_set_note_seen(struct epoll_set *set)
{
	if (likely(set->is_seen))
		return;
	lock_acquire(&set->lock);
	if (!atomic_exchange(&set->is_seen, true))
		list_each(item, &set->items, struct epoll_item, in_set) {
			endpoint_note_awaited(item->endpoint);
			item->endpoint->unseen_sets--;
			if (!item->managed && !belongs_in_kernel(item))
				move_out_of_kernel(item);
		}
	lock_release(&set->lock);
}

/* Each member in turn, with a reference; or NULL. */
static struct endpoint *next_member(struct epoll_set *set)
{
	lock_acquire(&set->lock);
	struct epoll_item *item = list_first(&set->items, struct epoll_item, in_set);
	struct endpoint *endpoint = item ? item->endpoint : NULL;
	if (item) {
		list_remove(&item->in_set);
		list_append(&set->items, &item->in_set);
		endpoint_get(endpoint);
	}
	lock_release(&set->lock);
	return endpoint;
}

void epoll_set_use_members(struct epoll_set *set)
{
	struct endpoint *member;

	if (likely(!set->inherited) || !atomic_exchange(&set->inherited, false))
		return;
	lock_acquire(&set->lock);
	size_t left = set->items.count;
	lock_release(&set->lock);
	for (; left && (member = next_member(set)); left--) {
		if (member->ops->use)
			member->ops->use(member);
		endpoint_put(member);
	}
}

void epoll_set_advance_member(struct epoll_set *set)
{
	struct endpoint *member = next_member(set);

	if (member && member->managed && member->ops->plain_wait_ended)
		member->ops->plain_wait_ended(member);
	if (member)
		endpoint_put(member);
}

static struct epoll_set *set_of(struct endpoint *endpoint)
{
	return container_of(endpoint, struct epoll_set, endpoint);
}

static void note_polled(struct endpoint *endpoint)
{
	struct epoll_set *set = set_of(endpoint);
	struct pollfd sources[SOURCE_LIMIT];

	epoll_set_use_members(set);
	epoll_set_note_seen(set);
	lock_acquire(&set->lock);
	set->is_polled = true;
	sources_leave(&set->host);
	count_as_sleeper(set);
	if (set->managed_count) {
		size_t count = sources_describe(sources);

		sys_call(SYS_ppoll, sources, count, &(struct timespec){0});
		sources_drain(sources, count);
		sources_poll(true);
		epoll_set_publish(set);
	}
	lock_release(&set->lock);
}

static void publish_woken(struct job *job)
{
	(void)job;
	lock_acquire(&all_sets_lock);
	list_each(set, &all_sets, struct epoll_set, in_process) {
		if (!set->is_polled || !set->any_woken)
			continue;
		lock_acquire(&set->lock);
		epoll_set_publish(set);
		lock_release(&set->lock);
	}
	lock_release(&all_sets_lock);
}

static struct job publishing = {.run = publish_woken};

void epoll_publish_soon(void)
{
	service_post(&publishing);
}

static void set_fd(struct epoll_set *set, int fd)
{
	sources_leave(&set->host);
	lock_acquire(&set->woken_lock);
	set->fd = fd;
	lock_release(&set->woken_lock);
}

static void forget_fd(struct endpoint *endpoint, int fd)
{
	struct epoll_set *set = set_of(endpoint);

	lock_acquire(&set->lock);
	if (set->fd == fd)
		set_fd(set, descriptor_next(0, endpoint));
	lock_release(&set->lock);
}

static void close_set(struct endpoint *endpoint)
{
	struct epoll_set *set = set_of(endpoint);

	lock_acquire(&all_sets_lock);
	lock_acquire(&set->lock);
	list_remove(&set->in_process);
	list_each(item, &set->items, struct epoll_item, in_set)
		drop_item(item);
	set_fd(set, -1);
	lock_release(&set->lock);
	lock_release(&all_sets_lock);
}

static void free_set(struct endpoint *endpoint)
{
	pool_give(&set_pool, set_of(endpoint));
}

const struct endpoint_ops epoll_set_ops = {
	.kind = ENDPOINT_EPOLL,
	.use = note_polled,
	.forget_fd = forget_fd,
	.close = close_set,
	.free = free_set,
};

struct epoll_set *epoll_set_get(int fd)
{
	struct endpoint *endpoint = descriptor_get(fd);

	if (endpoint && endpoint->ops != &epoll_set_ops) {
		endpoint_put(endpoint);
		return NULL;
	}
	return endpoint ? set_of(endpoint) : NULL;
}

static int adopt(int fd)
{
	struct epoll_set *set = pool_take(&set_pool);

	if (!set)
		return -ENOMEM;
	set->fd = fd;
	/* Past the numbers of an earlier set in this memory, whose waiter may still write one. */
	set->edits = set->kernel_asked_at = set->looked_at = clock_now();
	endpoint_init(&set->endpoint, &epoll_set_ops, false);
	int error = descriptor_install(fd, &set->endpoint);
	if (!error) {
		lock_acquire(&all_sets_lock);
		list_append(&all_sets, &set->in_process);
		lock_release(&all_sets_lock);
	}
	endpoint_put(&set->endpoint);
	return error;
}

int epoll_set_create(int flags)
{
	guard_enter();
	int fd = (int)sys_call(SYS_epoll_create1, flags);
	int error = fd < 0 ? 0 : adopt(fd);
	if (error)
		sys_close(fd);
	guard_leave();
	return error ? error : fd;
}

static void lock_sets(void)
{
	lock_acquire(&all_sets_lock);
	list_each(set, &all_sets, struct epoll_set, in_process) {
		lock_acquire(&set->lock);
		set->inherited = set->was_forked = true;
		sources_leave(&set->host);
	}
}

static void unlock_sets(void)
{
	list_each(set, &all_sets, struct epoll_set, in_process)
		lock_release(&set->lock);
	lock_release(&all_sets_lock);
}

/* The endpoints have lost their listeners and waits, and the sources their sleepers. */
static void restart_in_child(void)
{
	list_each(set, &all_sets, struct epoll_set, in_process) {
		set->woken_lock = (struct lock){0};
		set->woken = (struct list){0};
		set->is_kicked = false;
		set->sleepers = 0;
		set->kernel_sleepers = 0;
		set->endpoint.plain_waits = 0;
		set->host = (struct source_host){0};
		set->counted_as_sleeper = false;
		list_each(item, &set->items, struct epoll_item, in_set) {
			item->woken = (struct link){0};
			item->listener.link = (struct link){0};
			/* Another thread was closing it, so it is not fit for this process. */
			const struct endpoint *listed = descriptor_peek(item->fd);
			if (!listed || listed != item->endpoint) {
				item->endpoint->listeners_lock = (struct lock){0};
				item->awaits_change = false;
				drop_item(item);
				continue;
			}
			item->endpoint->plain_input_waits += item->awaits_change;
			if (item->managed)
				endpoint_listen(item->endpoint, &item->listener);
			epoll_item_heat(item);
		}
	}
	unlock_sets();
}

__attribute__((constructor)) static void register_fork_hooks(void)
{
	static const struct fork_hooks hooks = {lock_sets, unlock_sets, restart_in_child};

	fork_register(FORK_EPOLL, &hooks);
}
