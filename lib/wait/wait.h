/*
 * The one waiting loop behind blocking calls, poll() and epoll.
 *
 * A *look* reads the state of the endpoints from memory. To *ask the kernel* about the wait's other
 * descriptors takes a system call, so a tight loop does it only now and then. A wait looks, spins
 * while that pays (spin.h), and then *arms* its endpoints, so that their next change notifies it,
 * and sleeps (waiter.h). A notification, a descriptor, a signal or the deadline ends the sleep.
 */
#pragma once

#include "wait/endpoint.h"
#include "wait/waiter.h"

enum asking {
	ASK_NOT,       /* it has just been asked, by a sleep */
	ASK_FOR_ORDER, /* only if it may have something older than what is reported */
	ASK_AT_WILL,   /* the same in a spin, which may also ask to find something */
	ASK_IF_READY,  /* before anything is reported; a sleep would ask anyway */
	ASK_NOW,
};

struct wait {
	/*
	 * How many things are ready, counting `fds` by their revents, or a negative error number.
	 * With `arm`, a sleep follows a result of 0: listen, arm, and add to `fds` what else to
	 * watch.
	 */
	int (*look)(struct wait *wait, bool arm);
	/*
	 * Optional: replaces waiter_sleep() on `fds`. The look then polls the sources itself, asks
	 * the kernel as `asking` says, and tells wait_note_kernel().
	 */
	int (*sleep)(struct wait *wait, uint64_t deadline);
	/* The kernel's descriptors, with room for WAITER_SPARE_FDS more. */
	struct pollfd *fds;
	size_t fd_count;
	uint64_t timeout;
	const sigset_t *mask;
	uint64_t spin;
	bool is_for_one; /* it waits for one endpoint and nothing else */

	/* For look. */
	enum asking asking;
	uint64_t now; /* read before the look began */
	struct waiter waiter;
};

void wait_note_kernel(const struct wait *wait, bool had_events);

/* The first result of look that is not 0; else 0 at the timeout, or -EINTR. */
MUST_CHECK int wait_run(struct wait *wait);
