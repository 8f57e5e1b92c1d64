/*
 * A thread can sleep on descriptors or on a futex, and not on both. So it sleeps on its futex, and
 * the service thread polls the descriptors for it, in one epoll set for all. Any number of threads
 * can then wait for lanes and descriptors at once, at no descriptor each.
 */
#pragma once

#include <poll.h>
#include <stdbool.h>
#include <stddef.h>

#include "base/check.h"

/* Zeroed at first. */
struct proxy_poll {
	struct waiter *waiter;
	bool was_woken;
	size_t count;
	struct interest *interests; /* NULL unless it has begun */
};

/* Has the waiter woken when one of `fds` is ready. False if that cannot be done. */
MUST_CHECK bool proxy_poll_begin(struct proxy_poll *proxy_poll, struct waiter *waiter,
				 const struct pollfd *fds, size_t count);

/* Whether a descriptor may be ready. Does nothing unless it has begun. */
bool proxy_poll_end(struct proxy_poll *proxy_poll);

/* Opens the epoll set while descriptors can still be had. Needs a hold on the service thread. */
void proxy_poll_prepare(void);
