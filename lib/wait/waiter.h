/*
 * One thread's sleep, and how other threads end it. There are four ways to sleep:
 *
 * - On a *wake word*: a futex in a lane's shared memory, for a wait on that lane alone. The peer
 *   wakes the very thread, and nothing that the process shares is touched.
 * - On the waiter's own futex, if there is no descriptor to watch.
 * - In ppoll(), with a *wake descriptor* among the others. The process has only a few of these.
 * - When they are all taken: on the futex, while the service thread polls (proxy_poll.h).
 */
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

/* The lane keeps this structure and the futex while it has users. */
struct wake_word {
	_Atomic uint32_t *futex;
	_Atomic unsigned users;
};

/* Zeroed at first. */
struct waiter {
	_Atomic uint32_t state;
	struct lock lock; /* keeps wake_fd open, and `word` mapped, while a waker uses them */
	/* These are written before `state` says asleep. */
	int wake_fd; /* -1 in a futex sleep */
	struct wake_word *word;
	uint32_t word_value;
	/* The kernel applies SA_RESTART only to a futex without a timeout, so sleep in that. */
	bool needs_kernels_restart;
};

/* Forgets earlier wake-ups. Call it before looking for the last time. */
void waiter_reset(struct waiter *waiter);

/* The caller holds a lock that the sleeper takes before its waiter goes away. */
void waiter_wake(struct waiter *waiter);

/* Put these around a lock that a woken thread would need at once: it is woken after the second. */
void waiters_postpone(void);
void waiters_resume(void);

/*
 * Sleeps until woken, one of `fds` is ready, a signal comes or the deadline passes, serving the
 * sources if it is this thread's turn. 0 or a negative error number. A cancellation point.
 */
MUST_CHECK int waiter_sleep(struct waiter *waiter, struct pollfd *fds, size_t count,
			    uint64_t deadline, const sigset_t *mask);

/* Until it is called with NULL, a lane that this thread arms may give the waiter its word. */
void waiter_invite_word(struct waiter *waiter);

/* For a word that will not be slept on. A sleep drops its own. */
void waiter_drop_word(struct waiter *waiter);

/*
 * For a lane, before it is armed. True if this thread will sleep on the word: the peer must then
 * call wake_word_ring() on it, and need not notify in any other way.
 */
MUST_CHECK bool wake_word_offer(struct wake_word *word);
/* Whether a thread was asleep on it. */
bool wake_word_ring(_Atomic uint32_t *futex);

/* ppoll() that a postponed signal cannot miss. A cancellation point. */
MUST_CHECK int guarded_ppoll(struct pollfd *fds, size_t count, uint64_t timeout,
			     const sigset_t *mask);

/* The same for epoll_pwait(). A `precise` timeout needs epoll_pwait2(); others are rounded up. */
struct epoll_event;
MUST_CHECK int guarded_epoll_wait(int fd, struct epoll_event *events, int capacity,
				  uint64_t timeout, bool precise, const sigset_t *mask);

/* A signalfd shows only the signals of the thread that polls it, so ours cannot watch it. */
void waiter_note_signalfd(void);

/* If a sleeper has that descriptor, waits until it has given the number up. */
void waiter_vacate(int fd);

/* Makes the descriptors that sleepers will need. Any thread, with a hold on the service thread. */
void waiters_prepare(void);
