/*
 * A thread can sleep on descriptors or on a futex, and not on both. One that posts a *lookout*
 * sleeps on its futex, and the service thread watches its descriptors, in one epoll set for all:
 * the *tower*. So any number of threads can wait for lanes and descriptors at once, at no
 * descriptor each.
 */
#pragma once

#include <poll.h>
#include <stdbool.h>

#include "base/check.h"
#include "base/list.h"

#define LOOKOUT_INLINE_INTERESTS 4

struct waiter;

/* One thread's interest in one descriptor. */
struct interest {
	struct link link;
	struct lookout *lookout;
	int fd;
	unsigned events; /* 0 once they have come */
};

/* Zeroed at first. */
struct lookout {
	struct waiter *waiter; /* NULL unless it is posted */
	bool was_called;
	size_t count;
	struct interest *interests, inline_interests[LOOKOUT_INLINE_INTERESTS];
};

/* Has the waiter woken when one of `fds` is ready. 0 or a negative error number. */
MUST_CHECK int lookout_begin(struct lookout *lookout, struct waiter *waiter,
			     const struct pollfd *fds, size_t count);

/* Whether a descriptor may be ready. Does nothing unless it is posted. */
bool lookout_end(struct lookout *lookout);

/* Opens the tower while descriptors can still be had. Needs a hold on the service thread. */
void lookout_prepare(void);
