/* An epoll set's life: it is made, first waited on, polled, inherited and closed. */
#include "wait/epoll_set.h"

#include "base/fork.h"
#include "base/guard.h"
#include "base/pool.h"
#include "wait/service.h"

static struct pool set_pool = {.size = sizeof(struct epoll_set), .stays_readable = true};

/* Guards `all_sets`. Taken before any set's lock. */
static struct lock all_sets_lock;
static struct list all_sets;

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

/* After a fork, this lets direct listeners among the members start again. */
void epoll_set_begin_use(struct epoll_set *set)
{
	struct endpoint *member;

	if (likely(set->is_in_use))
		return;
	lock_acquire(&set->lock);
	epoll_set_note_seen(set);
	size_t left =
		!atomic_exchange(&set->is_in_use, true) && set->was_forked ? set->items.count : 0;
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

	epoll_set_begin_use(set);
	lock_acquire(&set->lock);
	set->is_polled = true;
	sources_leave(&set->host);
	epoll_set_review_sleepers(set);
	if (set->managed_count) {
		sources_check_with(-1);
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

void epoll_publish_soon(void)
{
	static struct job publishing = {.run = publish_woken};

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
		epoll_item_drop(item);
	set_fd(set, -1);
	lock_release(&set->lock);
	lock_release(&all_sets_lock);
}

static void free_set(struct endpoint *endpoint)
{
	list_each(item, &set_of(endpoint)->unused, struct epoll_item, in_set)
		pool_give(&epoll_item_pool, item);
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

bool epoll_set_has_lanes(int epoll_fd)
{
	const struct epoll_set *set = epoll_set_peek(epoll_fd);

	return set && set->managed_count;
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
		set->was_forked = true;
		set->is_in_use = false;
		sources_leave(&set->host);
	}
}

static void unlock_sets(void)
{
	list_each(set, &all_sets, struct epoll_set, in_process)
		lock_release(&set->lock);
	lock_release(&all_sets_lock);
}

static void restart_item(struct epoll_item *item)
{
	const struct endpoint *listed = descriptor_peek(item->fd);

	item->woken = (struct link){0};
	if (listed && listed == item->endpoint) {
		item->endpoint->plain_input_waits += item->awaits_change;
		epoll_item_heat(item);
		return;
	}
	/* Another thread was closing it, so it is not fit for this process. */
	item->endpoint->listeners_lock = (struct lock){0};
	item->endpoint->listeners = (struct list){0};
	item->awaits_change = false;
	epoll_item_drop(item);
}

/* The endpoints have lost their listeners and waits, and the sources their sleepers. */
static void restart_in_child(void)
{
	list_each(set, &all_sets, struct epoll_set, in_process) {
		set->woken_lock = (struct lock){0};
		set->woken = (struct list){0};
		set->is_kicked = false;
		set->sleepers = set->kernel_sleepers = set->endpoint.plain_waits = 0;
		set->host = (struct source_host){0};
		list_each(item, &set->items, struct epoll_item, in_set)
			restart_item(item);
	}
	unlock_sets();
}

__attribute__((constructor)) static void register_fork_hooks(void)
{
	fork_register(FORK_EPOLL, (struct fork_hooks){.prepare = lock_sets,
						      .parent = unlock_sets,
						      .child = restart_in_child});
}
