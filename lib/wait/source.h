/*
 * A source is a descriptor on which many lanes' wake-ups arrive: the doorbell, or a completion
 * channel. Whoever finds one readable *drains* it, which notifies the lanes. While a thread sleeps
 * on a lane, somebody has to watch the sources, and it should be the thread that the wake-up is
 * for:
 *
 * - The *host* is the one epoll set that has the sources among its members. The kernel wakes one of
 *   its sleepers for each arrival, and passes on to the service thread only if it has none.
 * - The *watcher* is a thread that sleeps alone, and adds the sources to its own ppoll().
 * - The service thread watches otherwise. If it is woken while the program is *attending* to its
 *   lanes by itself, it *rests* for a while, unless a sleeper depends on it.
 *
 * So a source that the program neglects is served within SOURCE_NEGLECT, and a program that sleeps
 * between requests never wakes the service thread.
 */
#pragma once

#include <poll.h>
#include <stdbool.h>
#include <stddef.h>

#include "base/check.h"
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
MUST_CHECK int source_add(struct source *source);
void source_remove(struct source *source);

/* Says that a thread of the program is making progress by itself. Cheap, and takes no lock. */
void sources_attend(void);

/* The rest is for this folder. */

struct waiter;

bool sources_reach_other_hosts(void);

/* Without `insist`, does nothing while another thread is at it. */
void sources_poll(bool insist);

/* Fills `fds`, which has room for SOURCE_LIMIT, and returns how many. */
size_t sources_describe(struct pollfd *fds);

/* Drains the source whose descriptor was reported. */
void sources_drain(int fd);

/* Waits for a drain that another thread has begun, so that its lanes have been notified. */
void sources_await_drain(void);

/* Asks the kernel about the sources, and drains them. Returns whether `fd` is readable too. */
bool sources_check_with(int fd);

/* True if this waiter is the watcher. The sources are then armed. */
MUST_CHECK bool sources_begin_sleep(struct waiter *waiter);

/* Drains the sources that ppoll() has reported, and passes the watch on. */
void sources_end_sleep(struct waiter *waiter, const struct pollfd *fds, size_t count);

bool sources_have_sleepers(void);

/* An epoll set, as a possible host. Zeroed at first; its owner serialises the calls on it. */
struct source_host {
	int fd;
	bool asleep;
	unsigned bids, hosts_uses_seen;
};

bool sources_are_in(const struct source_host *set);

/*
 * For each wait on a set that may be the host. It becomes that if there is none, or if the host is
 * much less busy. A source then shows in `fd`, edge-triggered, with the data `tag` plus its number.
 */
void sources_bid(struct source_host *set, int fd, uint64_t tag);
void sources_leave(struct source_host *set);

/* Says whether any thread may be asleep in the kernel on the set, host or not. */
void sources_set_asleep(struct source_host *set, bool asleep);

/* For a thread that may have taken a source's edge from the host, and will not drain it. */
void sources_serve_soon(void);
