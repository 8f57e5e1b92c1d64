/*
 * An endpoint may have the kernel put an entry on its socket's error queue, for its own use. The
 * kernel then reports POLLERR, to any thread and at any later time, and the program must not see
 * that. A wait that has nothing else to report goes on.
 */
#pragma once

#include <sys/epoll.h>

#include "wait/endpoint.h"

/* Set before the first such entry. Sequentially consistent, though the kernel orders it too. */
extern _Atomic bool own_errors_are_possible;

/* After POLLERR on the endpoint's `fd`: whether such entries, now removed, were its only cause. */
static inline bool own_errors_clear(struct endpoint *endpoint, int fd)
{
	return endpoint->ops->clear_own_errors && endpoint->ops->clear_own_errors(endpoint, fd);
}

/* A connection that has failed hangs up too, and so costs no search. */
static inline bool own_errors_may_be_in(const struct epoll_event *event)
{
	return (event->events & (EPOLLERR | EPOLLHUP)) == EPOLLERR && own_errors_are_possible;
}

struct epoll_set;

/* With the set's lock. Corrects such an event. False if nothing is left of it. */
bool own_errors_drop_from_event(struct epoll_set *set, struct epoll_event *event);
