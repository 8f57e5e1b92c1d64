/* What is in an epoll set, and whether the kernel or we report it. The terms are in epoll_set.h. */
#include "base/guard.h"
#include "base/pool.h"
#include "wait/epoll_set.h"

#define EXCLUSIVE_ALLOWS                                                                           \
	(EPOLLIN | EPOLLOUT | EPOLLERR | EPOLLHUP | EPOLLWAKEUP | EPOLLET | EPOLLEXCLUSIVE)

struct pool epoll_item_pool = {.size = sizeof(struct epoll_item)};

/* Relaxed: it only ever turns true. */
_Atomic bool epoll_wants_arrival_times;

static int tell_kernel(const struct epoll_item *item, int operation)
{
	return epoll_set_tell_kernel(item->set, operation, item->fd, &item->event);
}

void epoll_item_set_hint(struct epoll_item *item, uint32_t events)
{
	struct epoll_event hint = {.events = events | EPOLLET,
				   .data.u64 = COOKIE_TAG | (uint32_t)item->fd};

	if (events == item->hint_events)
		return;
	if (item->hint_events)
		tell_kernel(item, EPOLL_CTL_DEL);
	if (events)
		epoll_set_tell_kernel(item->set, EPOLL_CTL_ADD, item->fd, &hint);
	item->hint_events = events;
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
	epoll_set_review_sleepers(set);
	ask_for_arrival_times(item->endpoint);
	announce(item);
}

static void stop_managing(struct epoll_item *item)
{
	struct epoll_set *set = item->set;

	if (!item->managed)
		return;
	/* Under this lock, so that no notification is still about to wake it. */
	lock_acquire(&item->endpoint->listeners_lock);
	item->armed = false;
	lock_release(&item->endpoint->listeners_lock);
	item->managed = false;
	if (!--set->managed_count)
		sources_leave(&set->host);
	list_remove(&item->active);
	if (set->any_woken) {
		lock_acquire(&set->woken_lock);
		list_remove(&item->woken);
		lock_release(&set->woken_lock);
	}
	epoll_set_review_sleepers(set);
	epoll_set_review_kick(set);
}

void epoll_item_stop_awaiting_change(struct epoll_item *item)
{
	if (item->awaits_change)
		endpoint_end_plain_wait(item->endpoint);
	item->awaits_change = false;
}

static void take_over(struct epoll_item *item)
{
	item->set->takeovers++;
	item->has_fired = false;
	start_managing(item);
	epoll_item_stop_awaiting_change(item);
}

/* An item that another process has deleted from their shared set is dropped, with -ENOENT. */
static int move_out_of_kernel(struct epoll_item *item)
{
	if (tell_kernel(item, EPOLL_CTL_DEL) == -ENOENT && item->set->was_forked) {
		epoll_item_drop(item);
		return -ENOENT;
	}
	take_over(item);
	return 0;
}

static bool is_idle(struct endpoint *endpoint)
{
	return endpoint->ops->is_idle && endpoint->ops->is_idle(endpoint);
}

static int register_in_kernel(struct epoll_item *item, int operation)
{
	bool was_idle = is_idle(item->endpoint);
	int error = tell_kernel(item, operation);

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

	if (move_out_of_kernel(item) || !reported || !(item->event.events & EPOLLET))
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
	int error = tell_kernel(item, EPOLL_CTL_ADD);
	/* Another process that shares the set may have been first, with this or with a hint. */
	return error == -EEXIST ? tell_kernel(item, EPOLL_CTL_MOD) : error;
}

/* A program that waits by the `syscall` instruction would be given our cookies. */
static bool belongs_in_kernel(const struct epoll_item *item)
{
	return !item->endpoint->managed ||
	       (!item->set->is_seen && item->endpoint->ops->kind == ENDPOINT_STREAM);
}

static void place(struct epoll_item *item, void *unused)
{
	(void)unused;
	if (belongs_in_kernel(item)) {
		if (item->managed && !item->disabled)
			move_into_kernel(item);
		return;
	}
	if (item->managed || item->awaits_change || item->has_fired)
		return;
	/* Only the kernel knows whether a one-shot has fired, so it moves when it is changed. */
	item->awaits_change = item->event.events & EPOLLONESHOT;
	if (item->awaits_change)
		item->endpoint->plain_input_waits++;
	else
		move_out_unnoticed(item);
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
	epoll_item_stop_awaiting_change(item);
	item->set->listening_count -= item->is_listening;
	if (!item->set->is_seen)
		item->endpoint->unseen_sets--;
	lock_acquire(&item->endpoint->listeners_lock);
	list_remove(&item->in_endpoint);
	lock_release(&item->endpoint->listeners_lock);
	endpoint_put(item->endpoint);
}

void epoll_item_drop(struct epoll_item *item)
{
	struct epoll_set *set = item->set;

	leave_endpoint(item);
	item->endpoint = NULL;
	if (set->deleted == item)
		set->deleted = NULL;
	list_remove(&item->in_set);
	list_append(&set->unused, &item->in_set);
}

struct epoll_item *epoll_item_find(const struct epoll_set *set, struct endpoint *endpoint, int fd)
{
	struct epoll_item *found = NULL;

	lock_acquire(&endpoint->listeners_lock);
	list_each(item, &endpoint->epoll_items, struct epoll_item, in_endpoint)
		if (item->set == set && item->fd == fd)
			found = item;
	lock_release(&endpoint->listeners_lock);
	return found;
}

/*
 * A set's lock comes before the one that guards the endpoint's list, which may change meanwhile. So
 * the items are taken in the order of their addresses. One that is added meanwhile places itself.
 */
void epoll_each_item(struct endpoint *endpoint, void (*act)(struct epoll_item *item, void *context),
		     void *context)
{
	struct epoll_item *last = NULL;

	for (size_t left = SIZE_MAX; left > 1;) {
		struct epoll_item *next = NULL;

		left = 0;
		lock_acquire(&endpoint->listeners_lock);
		list_each(item, &endpoint->epoll_items, struct epoll_item, in_endpoint)
			if ((uintptr_t)item > (uintptr_t)last && (!left++ || item < next))
				next = item;
		struct epoll_set *set = next ? next->set : NULL;
		if (set)
			endpoint_get(&set->endpoint);
		lock_release(&endpoint->listeners_lock);
		if (!set)
			return;
		lock_acquire(&set->lock);
		if (next == set->deleted)
			epoll_item_drop(next);
		else if (next->endpoint == endpoint)
			act(next, context);
		lock_release(&set->lock);
		endpoint_put(&set->endpoint);
		last = next;
	}
}

void epoll_reconcile(struct endpoint *endpoint)
{
	epoll_each_item(endpoint, place, NULL);
}

static void cross_off(struct epoll_item *item, void *sought)
{
	if (item->fd == *(int *)sought)
		*(int *)sought = -1;
}

bool epoll_has_registration(struct endpoint *endpoint, int fd)
{
	epoll_each_item(endpoint, cross_off, &fd);
	return fd < 0;
}

static void register_again(struct epoll_item *item, void *unused)
{
	(void)unused;
	if (!item->managed)
		register_in_kernel(item, EPOLL_CTL_ADD);
}

void epoll_follow_new_file(struct endpoint *endpoint)
{
	epoll_each_item(endpoint, register_again, NULL);
}

static void transfer(struct epoll_item *item, void *successor)
{
	struct endpoint *endpoint = item->endpoint;
	bool was_managed = item->managed;

	if (!successor) {
		if (!was_managed && endpoint->ops->lingers && endpoint->ops->lingers(endpoint))
			tell_kernel(item, EPOLL_CTL_DEL);
		epoll_item_drop(item);
		return;
	}
	epoll_item_set_hint(item, 0);
	leave_endpoint(item);
	join_endpoint(item, successor);
	if (belongs_in_kernel(item)) {
		if (was_managed)
			move_into_kernel(item);
		return;
	}
	/* The successor's file may be a new one, which the kernel's set has never had. */
	tell_kernel(item, EPOLL_CTL_DEL);
	take_over(item);
}

void epoll_transfer(struct endpoint *endpoint, struct endpoint *successor)
{
	epoll_each_item(endpoint, transfer, successor);
}

static int add(struct epoll_set *set, struct endpoint *endpoint, int fd,
	       const struct epoll_event *event)
{
	struct epoll_item *item = list_first(&set->unused, struct epoll_item, in_set);

	if (item)
		list_remove(&item->in_set);
	else if (!(item = pool_take(&epoll_item_pool)))
		return -ENOMEM;
	*item = (struct epoll_item){.set = set, .fd = fd, .event = *event};
	list_append(&set->items, &item->in_set);
	/* Joined before `managed` is read, so a change is seen here or finds the item. */
	join_endpoint(item, endpoint);
	/* Likewise for a close by another thread, of either descriptor. */
	if (!endpoint->opens || set->fd < 0) {
		epoll_item_drop(item);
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
		epoll_item_drop(item);
	return error;
}

static int modify(struct epoll_item *item, const struct epoll_event *event)
{
	item->event = *event;
	if (belongs_in_kernel(item))
		return item->managed ? move_into_kernel(item)
				     : register_in_kernel(item, EPOLL_CTL_MOD);
	if (!item->managed)
		return move_out_of_kernel(item);
	announce(item);
	return 0;
}

static int delete_item(struct epoll_item *item)
{
	struct epoll_set *set = item->set;

	if (!item->managed || item->hint_events || set->is_polled) {
		int error = item->managed ? 0 : tell_kernel(item, EPOLL_CTL_DEL);

		epoll_item_set_hint(item, 0);
		epoll_item_drop(item);
		return error;
	}
	if (set->deleted)
		epoll_item_drop(set->deleted);
	set->deleted = item;
	item->disabled = true;
	list_remove(&item->active);
	return 0;
}

static int control_item(struct epoll_set *set, int operation, struct endpoint *endpoint, int fd,
			const struct epoll_event *event)
{
	struct epoll_item *item = set->deleted;
	bool was_deleted = item && item->endpoint == endpoint && item->fd == fd;

	if (operation != EPOLL_CTL_DEL && !event)
		return -EFAULT;
	if (!was_deleted)
		item = epoll_item_find(set, endpoint, fd);
	if (operation == EPOLL_CTL_ADD) {
		if (event->events & EPOLLEXCLUSIVE && event->events & ~(uint32_t)EXCLUSIVE_ALLOWS)
			return -EINVAL;
		if (!item)
			return add(set, endpoint, fd, event);
		/* Another process that shares the set may have deleted it there. */
		if (!was_deleted &&
		    (item->managed || epoll_set_tell_kernel(set, operation, fd, event)))
			return -EEXIST;
		if (was_deleted)
			set->deleted = NULL;
		return modify(item, event);
	}
	if (!item || was_deleted)
		return epoll_set_tell_kernel(set, operation, fd, event);
	if (operation == EPOLL_CTL_DEL)
		return delete_item(item);
	if (operation != EPOLL_CTL_MOD || (event->events | item->event.events) & EPOLLEXCLUSIVE)
		return -EINVAL;
	return modify(item, event);
}

bool epoll_set_may_be_shared(int epoll_fd)
{
	const struct epoll_set *set = epoll_set_peek(epoll_fd);

	return set && set->was_forked;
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
	if (set->is_seen)
		return;
	set->is_seen = true;
	list_each(item, &set->items, struct epoll_item, in_set) {
		endpoint_note_awaited(item->endpoint);
		item->endpoint->unseen_sets--;
		if (!item->managed && !belongs_in_kernel(item))
			move_out_of_kernel(item);
	}
}
