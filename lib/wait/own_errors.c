#include "wait/own_errors.h"

#include "base/guard.h"
#include "wait/descriptor.h"
#include "wait/epoll_set.h"

_Atomic bool own_errors_are_possible;

static bool error_was_ours(struct endpoint *endpoint, int fd)
{
	return endpoint->ops->clear_own_errors && endpoint->ops->clear_own_errors(endpoint, fd);
}

int own_errors_drop_from_poll(struct pollfd *fds, nfds_t size, int count)
{
	for (nfds_t i = 0; count > 0 && own_errors_are_possible && i < size; i++) {
		if (!(fds[i].revents & POLLERR))
			continue;
		guard_enter();
		struct endpoint *endpoint = descriptor_get(fds[i].fd);
		if (endpoint && error_was_ours(endpoint, fds[i].fd)) {
			fds[i].revents &= ~POLLERR;
			count -= !fds[i].revents;
		}
		if (endpoint)
			endpoint_put(endpoint);
		guard_leave();
	}
	return count;
}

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
		if (error_was_ours(item->endpoint, item->fd))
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
			sys_call(SYS_epoll_ctl, set->fd, EPOLL_CTL_MOD, item->fd, &item->event);
	return false;
}
