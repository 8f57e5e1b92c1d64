/*
 * A thread can sleep on descriptors or on a futex, and not on both. So it sleeps on its futex, and
 * the service thread polls the descriptors for it, in one epoll set for all. Any number of threads
 * can then wait for lanes and descriptors at once, at no descriptor each.
 */
#pragma once

#include <poll.h>
#include <stdbool.h>

#include "base/check.h"
#include "base/list.h"

#define PROXY_POLL_INLINE_INTERESTS 4

struct waiter;

/* One thread's interest in one descriptor. */
struct interest {
	struct link link;
	struct proxy_poll *proxy_poll;
	int fd;
	unsigned events; /* 0 once they have come */
};

/* Zeroed at first. */
struct proxy_poll {
	struct waiter *waiter; /* NULL unless it has begun */
	bool was_woken;
	size_t count;
	struct interest *interests, inline_interests[PROXY_POLL_INLINE_INTERESTS];
};

/* Has the waiter woken when one of `fds` is ready. 0 or a negative error number. */
MUST_CHECK int proxy_poll_begin(struct proxy_poll *proxy_poll, struct waiter *waiter,
				const struct pollfd *fds, size_t count);

/* Whether a descriptor may be ready. Does nothing unless it has begun. */
bool proxy_poll_end(struct proxy_poll *proxy_poll);

/* Opens the epoll set while descriptors can still be had. Needs a hold on the service thread. */
void proxy_poll_prepare(void);
