/*
 * A source is a descriptor on which many lanes' wake-ups arrive: the doorbell, or a completion
 * channel. One thread at a time sleeps on the sources for all the others. That is a sleeping thread
 * of the program when there is one, so that a single-threaded program is woken directly, and the
 * service thread otherwise. A source that the program neglects is served within SOURCE_NEGLECT.
 */
#pragma once

#include <poll.h>
#include <stdbool.h>
#include <stddef.h>

#include "base/clock.h"

#define SOURCE_LIMIT 8
#define SOURCE_NEGLECT (80 * MILLISECOND)

/* The functions run on any thread, one at a time, and must not call source_add() or _remove(). */
struct source {
	int fd; /* non-blocking */
	/* `fd` was readable: empty it, and notify the lanes. */
	void (*drain)(struct source *source);
	/* Optional: notify the lanes of what can be found without a system call. */
	void (*poll)(struct source *source);
	/* Optional: make the next arrival show on `fd`, then look once more. */
	void (*arm)(struct source *source);
};

/* Service thread only. No function of the source runs after source_remove(). */
int source_add(struct source *source);
void source_remove(struct source *source);

/*
 * Says that a thread of the program is making progress by itself, so that the service thread need
 * not wake for every arrival. Cheap, and safe under any lock but a source's own.
 */
void sources_attend(void);

/* Says that it is still at work on what it found. This does not take the watch back. */
void sources_stay_attended(void);

/* The rest is for the sleepers in this folder. */

struct waiter;

/* Without `insist`, does nothing while another thread is at it. */
void sources_poll(bool insist);

/* Fills `fds`, which has room for SOURCE_LIMIT, and returns how many. */
size_t sources_describe(struct pollfd *fds);

/* Drains the sources that poll() reported, and waits for a drain that another thread has begun. */
bool sources_drain(const struct pollfd *fds, size_t count);

/* True if this waiter is to sleep on the sources, which are then armed. */
bool sources_begin_sleep(struct waiter *waiter);

/* Drains, as above, and passes the watch on. */
void sources_end_sleep(struct waiter *waiter, const struct pollfd *fds, size_t count);

/* Counts a sleeper that we cannot see, such as a poll() on an epoll descriptor. */
void sources_count_unseen_sleeper(int change);
