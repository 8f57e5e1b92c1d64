/* Waking those who wait on an epoll set. The terms are in epoll_set.h. */
#include "wait/epoll_set.h"
#include "wait/service.h"

/* With woken_lock. The service thread's descriptor serves, so that the kick needs no new one. */
static void register_kick(struct epoll_set *set)
{
	struct epoll_event event = {.events = EPOLLOUT | (set->is_kicked ? 0 : EPOLLONESHOT),
				    .data.u64 = COOKIE_KICK};
	int fd = service_writable_fd();

	INVARIANT(lock_is_held(&set->woken_lock));
	if (!set->is_kicked && !set->is_waking_one)
		epoll_set_tell_kernel(set, EPOLL_CTL_DEL, fd, NULL);
	else if (epoll_set_tell_kernel(set, EPOLL_CTL_MOD, fd, &event) == -ENOENT)
		epoll_set_tell_kernel(set, EPOLL_CTL_ADD, fd, &event);
}

static void set_kick(struct epoll_set *set, bool on)
{
	if (atomic_exchange(&set->is_kicked, on) != on)
		register_kick(set);
}

void epoll_set_kick(struct epoll_set *set)
{
	lock_acquire(&set->woken_lock);
	set_kick(set, true);
	lock_release(&set->woken_lock);
}

/*
 * A thread in libc's own call may be slow to run, and has to find the kick on whenever it does. But
 * it is not needed while another sleeps, whom the kick would keep awake.
 */
void epoll_set_review_kick(struct epoll_set *set)
{
	if (!set->is_kicked && !set->endpoint.plain_waits)
		return;
	lock_acquire(&set->woken_lock);
	bool for_libc = set->managed_count && set->endpoint.plain_waits && !set->sleepers;
	bool for_poller =
		set->is_polled && (set->woken.first || set->hot.first || set->queue.first);
	set_kick(set, for_libc || (for_poller && set->is_kicked));
	lock_release(&set->woken_lock);
}

/* One is enough: whoever leaves something ready behind wakes the next. */
void epoll_set_wake_one(struct epoll_set *set)
{
	if (set->sleepers > set->kernel_sleepers) {
		endpoint_notify(&set->endpoint);
	} else if (set->kernel_sleepers && !atomic_exchange(&set->is_waking_one, true)) {
		lock_acquire(&set->woken_lock);
		register_kick(set);
		lock_release(&set->woken_lock);
	}
}

void epoll_item_wake(struct epoll_item *item)
{
	struct epoll_set *set = item->set;

	if (!item->armed || !atomic_exchange(&item->armed, false))
		return;
	lock_acquire(&set->woken_lock);
	if (!item->woken.list)
		list_append(&set->woken, &item->woken);
	set->any_woken = true;
	lock_release(&set->woken_lock);
	/* Not every notification is an event, and the locks that tell cannot be taken here. */
	if (set->is_polled)
		epoll_publish_soon();
	if (!set->is_looked_at)
		epoll_set_wake_one(set);
}
