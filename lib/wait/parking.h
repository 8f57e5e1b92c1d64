/*
 * A thread can sleep on descriptors or on a futex, and not on both. One that is *parked* sleeps on
 * its futex, and the service thread watches its descriptors in one epoll set for all, the *lot*. So
 * any number of threads can wait for lanes and descriptors at once, at no descriptor each.
 */
#pragma once

#include <poll.h>
#include <stdbool.h>

#include "base/check.h"
#include "base/list.h"

#define PARKING_INLINE_SPOTS 4

struct waiter;

/* One thread's interest in one descriptor. */
struct spot {
	struct link link;
	struct parking *parking;
	int fd;
	unsigned events; /* 0 once they have come */
};

/* Zeroed at first. */
struct parking {
	struct waiter *waiter; /* NULL unless parked */
	bool was_called;
	size_t count;
	struct spot *spots, inline_spots[PARKING_INLINE_SPOTS];
};

/* Has the waiter woken when one of `fds` is ready. 0 or a negative error number. */
MUST_CHECK int parking_begin(struct parking *parking, struct waiter *waiter,
			     const struct pollfd *fds, size_t count);

/* Whether a descriptor may be ready. Does nothing unless parked. */
bool parking_end(struct parking *parking);

/* Opens the lot while descriptors can still be had. Needs a hold on the service thread. */
void parking_prepare(void);
