#include "wait/own_errors.h"

#include "wait/epoll_set.h"

_Atomic bool own_errors_are_possible;

/*
 * An event names its socket only by the program's data, which several may
 * share: the error is ours if none of them has one of its own.
 */
bool own_errors_drop_from_event(struct epoll_set *set, struct epoll_event *event)
{
	bool any_ours = false;

	list_each(item, &set->items, struct epoll_item, in_set) {
		if (item->event.data.u64 != event->data.u64)
			continue;
		if (own_errors_clear(item->endpoint, item->fd))
			any_ours = true;
		else if (sys_poll_now(item->fd, 0) & POLLERR)
			return true;
	}
	if (any_ours)
		event->events &= ~EPOLLERR;
	if (event->events)
		return true;
	/* A one-shot registration has spent its shot on this. */
	list_each(item, &set->items, struct epoll_item, in_set)
		if (item->event.data.u64 == event->data.u64 && !item->managed &&
		    item->event.events & EPOLLONESHOT)
			epoll_set_tell_kernel(set, EPOLL_CTL_MOD, item->fd, &item->event);
	return false;
}
