/*
 * An endpoint is our side of an open file: an rsocket, a TCP socket that may get a lane, or an
 * epoll set. Descriptors map to endpoints through descriptor.h. While an endpoint is `managed`, its
 * operations say what is ready and move the bytes; otherwise the kernel's descriptor does.
 *
 * Call everything here inside a guard. Lock order: an epoll set, an endpoint's own locks, the
 * sources, a transport's locks, an endpoint's listeners, then leaves (service, pools).
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/check.h"
#include "base/io.h"
#include "base/list.h"
#include "base/lock.h"

/* As a limit on spinning: as long as a sleep would cost (spin.h). Any longer limit overrides it. */
#define DEFAULT_SPIN UINT64_C(1)

/*
 * The kernel too gives up on a low-water mark that the buffer cannot reach. Every lane's receive
 * buffer is at least twice this.
 */
#define LOW_WATER_LIMIT (8 * 1024U)

struct endpoint;
struct waiter;

/* Zeroed by the caller of poll. */
struct readiness {
	uint32_t events; /* POLL* bits; may include bits that were not asked for */
	/* Bits for which the kernel's descriptor must be slept on as well. */
	uint32_t kernel_events;
	/* Optional: another descriptor for the file, in case the program has closed its own. */
	bool has_kernel_fd;
	int kernel_fd;
	/* These change at each arrival or change of state, and when room returns after a lack. */
	uint64_t input_edge, output_edge;
	/* When the oldest unread byte came, as clock_now() gives it; 0 if that is not known. */
	uint64_t unread_since;
};

enum endpoint_kind {
	ENDPOINT_RSOCKET,
	ENDPOINT_DATAGRAM,
	ENDPOINT_STREAM,
	ENDPOINT_EPOLL,
};

struct endpoint_ops {
	enum endpoint_kind kind;
	/*
	 * With `arm`, the next change to `wanted` or to an error must cause endpoint_notify(). The
	 * caller has polled the sources.
	 */
	void (*poll)(struct endpoint *endpoint, uint32_t wanted, bool arm, struct readiness *ready);
	/*
	 * These never wait: bytes moved, 0 at end of file, or a negative error number. They move
	 * `io` on by what they return. With MSG_PEEK, recv starts at the first unread byte. With
	 * IO_KEEP_ERROR, an error that is reported only once stays pending.
	 */
	ssize_t (*send)(struct endpoint *endpoint, struct io *io, int flags);
	ssize_t (*recv)(struct endpoint *endpoint, struct io *io, int flags);
	/* Optional, and not for streams: it is about to be waited for, or added to an epoll set. */
	void (*use)(struct endpoint *endpoint);
	/* Optional: it is connected, and has not moved a byte. Takes no lock. */
	bool (*is_idle)(struct endpoint *endpoint);
	/* Optional: the kernel's file may stay open for a while after the close. Takes no lock. */
	bool (*lingers)(struct endpoint *endpoint);
	/* Optional: takes our entries off the error queue of `fd`. True if no error is left. */
	bool (*clear_own_errors)(struct endpoint *endpoint, int fd);
	/* Optional: a wait that relied on the kernel's descriptor alone has ended. */
	void (*plain_wait_ended)(struct endpoint *endpoint);
	/* Optional: `fd`, still open, is about to be closed, and something else holds the file. */
	void (*forget_fd)(struct endpoint *endpoint, int fd);
	/* The last descriptor is about to close, or the last call blocked on it has returned. */
	void (*close)(struct endpoint *endpoint);
	/* The last reference has gone: give the memory back to its pool. */
	void (*free)(struct endpoint *endpoint);
};

/* What poll() and epoll report whether or not it was asked for. */
#define POLL_ALWAYS (POLLERR | POLLHUP)

/* A flag beside MSG_*: the call has moved bytes already, and will return their count. */
#define IO_KEEP_ERROR 0x10000000

/* A thread's place among those that endpoint_notify() wakes. */
struct listener {
	struct link link;
	struct waiter *waiter; /* NULL unless it listens */
};

/* The first member of an object from a pool (base/pool.h), since lookups race with frees. */
struct endpoint {
	_Atomic uint32_t references;
	/* Threads in libc's epoll_wait(). They hold no reference, so the pool keeps the count. */
	_Atomic uint32_t plain_waits;
	const struct endpoint_ops *ops;
	_Atomic uint32_t opens;		    /* descriptors, and calls that are blocked on it */
	_Atomic uint32_t plain_input_waits; /* threads waiting for input in the kernel alone */
	_Atomic bool managed; /* the last member that is read through a stale pointer */

	/* What the program has set. Relaxed suffices: each stands alone. */
	_Atomic bool nonblocking;
	_Atomic bool is_listening;  /* in the kernel; a hint, which spares epoll system calls */
	_Atomic uint32_t low_water; /* SO_RCVLOWAT; 0 means 1 */
	_Atomic uint64_t send_timeout, recv_timeout; /* 0 means none */
	_Atomic uint64_t spin;			     /* the longest spin before a sleep */

	/* Evidence about the program's waits. Relaxed: acting on an old value only costs speed. */
	_Atomic bool is_awaited;
	_Atomic uint32_t unseen_sets;

	struct lock listeners_lock; /* guards both lists */
	struct list listeners;
	struct list epoll_items; /* a change also needs the lock of the item's set */
};

/* Gives the caller one reference. */
void endpoint_init(struct endpoint *endpoint, const struct endpoint_ops *ops, bool managed);

static inline void endpoint_get(struct endpoint *endpoint)
{
	/* Relaxed: the caller's own reference keeps it alive. */
	atomic_fetch_add_explicit(&endpoint->references, 1, memory_order_relaxed);
}

static inline void endpoint_put(struct endpoint *endpoint)
{
	/* Acquire and release: whoever frees it has seen every holder's writes. */
	uint32_t held = atomic_fetch_sub_explicit(&endpoint->references, 1, memory_order_acq_rel);

	INVARIANT(held);
	if (held == 1)
		endpoint->ops->free(endpoint);
}

/* A poll() of ours has covered it for input, or it has been in an epoll set that we wait on. */
static inline bool endpoint_is_awaited(struct endpoint *endpoint)
{
	return atomic_load_explicit(&endpoint->is_awaited, memory_order_relaxed);
}

static inline void endpoint_note_awaited(struct endpoint *endpoint)
{
	atomic_store_explicit(&endpoint->is_awaited, true, memory_order_relaxed);
}

/* It is in an epoll set on which no wait has come through us. That set watches only the leg. */
static inline bool endpoint_is_in_unseen_set(struct endpoint *endpoint)
{
	return atomic_load_explicit(&endpoint->unseen_sets, memory_order_relaxed);
}

/* Whether that many unread bytes make it readable. */
static inline bool endpoint_has_enough(const struct endpoint *endpoint, size_t unread)
{
	size_t low_water = atomic_load_explicit(&endpoint->low_water, memory_order_relaxed);

	return unread && unread >= size_min(low_water, LOW_WATER_LIMIT);
}

/* Takes a reference through a pointer that may be stale. False if the endpoint was free. */
MUST_CHECK static inline bool endpoint_try_get(struct endpoint *endpoint)
{
	uint32_t seen = atomic_load_explicit(&endpoint->references, memory_order_relaxed);

	/* Acquire: pairs with the release in endpoint_init(). */
	while (seen &&
	       !atomic_compare_exchange_weak_explicit(&endpoint->references, &seen, seen + 1,
						      memory_order_acquire, memory_order_relaxed))
		;
	return seen;
}

/*
 * Begins a wait for input on the kernel's descriptor alone; false if the endpoint is managed.
 * Sequentially consistent: whoever sets `managed` and then reads no plain waits is seen here.
 */
MUST_CHECK bool endpoint_begin_plain_wait(struct endpoint *endpoint);
void endpoint_end_plain_wait(struct endpoint *endpoint);

/* Keeps the file open, as a blocked call does in the kernel. False if it is closed already. */
MUST_CHECK bool endpoint_hold_open(struct endpoint *endpoint);
void endpoint_drop_open(struct endpoint *endpoint);

/* Wakes whoever waits for it. Safe under the endpoint's and the transports' locks. */
void endpoint_notify(struct endpoint *endpoint);

/* Each does nothing if it has been done. */
void endpoint_listen(struct endpoint *endpoint, struct listener *listener, struct waiter *waiter);
void endpoint_unlisten(struct endpoint *endpoint, struct listener *listener);

/* Changes `managed`, and the endpoint's place in epoll sets. Hold none of its locks. */
void endpoint_set_managed(struct endpoint *endpoint, bool managed);

/* Reads O_NONBLOCK, the timeouts and SO_RCVLOWAT from the kernel's socket `fd`. */
void endpoint_load_settings(struct endpoint *endpoint, int fd);
