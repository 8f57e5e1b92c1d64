/* One thread's sleep, and how other threads end it. */
#pragma once

#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#include "base/lock.h"
#include "wait/source.h"

/* Entries that waiter_sleep() needs after the caller's. */
#define WAITER_SPARE_FDS (SOURCE_LIMIT + 1)

/* Zeroed at first. */
struct waiter {
	_Atomic uint32_t state;
	struct lock lock; /* keeps wake_fd open while a waker writes to it */
	int wake_fd;	  /* written before `state` says asleep; -1 in a futex sleep */
};

/* Forgets earlier wake-ups. Call it before looking for the last time. */
void waiter_reset(struct waiter *waiter);

/* The caller holds a lock that the sleeper takes before its waiter goes away. */
void waiter_wake(struct waiter *waiter);

/*
 * Sleeps until woken, one of `fds` is ready, a signal comes or the deadline passes, serving the
 * sources if it is this thread's turn. 0 or a negative error number. A cancellation point.
 */
int waiter_sleep(struct waiter *waiter, struct pollfd *fds, size_t count, uint64_t deadline,
		 const sigset_t *mask);

/* ppoll() that a postponed signal cannot miss. A cancellation point. */
int guarded_ppoll(struct pollfd *fds, size_t count, uint64_t timeout, const sigset_t *mask);

/* Whether to keep a few wake-up descriptors between sleeps. */
void waiter_keep_spares(bool keep);
