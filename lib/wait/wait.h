/* The one waiting loop behind blocking calls, poll() and epoll: look, spin while it pays, sleep. */
#pragma once

#include "wait/endpoint.h"
#include "wait/waiter.h"

struct wait {
	/*
	 * How many things are ready, counting `fds` by their revents, or a negative error number.
	 * With `arm`, a sleep follows a result of 0: listen, arm, and add to `fds` what else to
	 * watch.
	 */
	int (*look)(struct wait *wait, bool arm);
	/* The kernel's descriptors, with room for WAITER_SPARE_FDS more. */
	struct pollfd *fds;
	size_t fd_count;
	uint64_t timeout;
	const sigset_t *mask;
	uint64_t spin;
	bool needs_sources; /* some lanes are not looked at until they ring */

	uint64_t now; /* for look */
	struct waiter waiter;
};

/* Wakes a wait when an endpoint changes. */
struct wait_listener {
	struct listener listener;
	struct wait *wait; /* NULL until it listens */
};

void wait_listen(struct wait *wait, struct wait_listener *listener, struct endpoint *endpoint);
void wait_unlisten(struct wait_listener *listener, struct endpoint *endpoint);

/* The first result of look that is not 0; else 0 at the timeout, or -EINTR. */
int wait_run(struct wait *wait);
