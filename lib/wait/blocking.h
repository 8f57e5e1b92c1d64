/*
 * Blocking calls on one endpoint, with the kernel's rules for O_NONBLOCK, timeouts, MSG_WAITALL,
 * SO_RCVLOWAT, SIGPIPE and signals. Call them inside a guard, holding a reference and no lock; `fd`
 * is the descriptor that the program passed.
 *
 * A wait is a cancellation point, so whatever the caller holds needs an undo entry. -ERESTART means
 * that a signal came and nothing was moved: leave the guard, then call again if guard_leave() says
 * so, or else fail with EINTR. blocking_call() does all of that.
 */
#pragma once

#include <limits.h>
#include <pthread.h>
#include <sys/socket.h>

#include "base/guard.h"
#include "wait/descriptor.h"

/* The parts of the two calls below that a first try, with that `result`, has left to do. */
MUST_CHECK ssize_t blocking_send_rest(struct endpoint *endpoint, int fd, struct io *io, int flags,
				      ssize_t result);
MUST_CHECK ssize_t blocking_recv_rest(struct endpoint *endpoint, int fd, struct io *io, int flags,
				      ssize_t result);
/* A recv that takes no byte of a stream: a peek, or one into no room. */
MUST_CHECK ssize_t blocking_look(struct endpoint *endpoint, int fd, struct io *io, int flags);

MUST_CHECK static inline ssize_t blocking_send(struct endpoint *endpoint, int fd, struct io *io,
					       int flags)
{
	flags &= ~IO_KEEP_ERROR;
	ssize_t result = endpoint->ops->send(endpoint, io, flags);

	return likely(result >= 0 && !io->left)
		       ? result
		       : blocking_send_rest(endpoint, fd, io, flags, result);
}

MUST_CHECK static inline ssize_t blocking_recv(struct endpoint *endpoint, int fd, struct io *io,
					       int flags)
{
	flags &= ~IO_KEEP_ERROR;
	if (unlikely(flags & MSG_PEEK || !io->left))
		return blocking_look(endpoint, fd, io, flags);
	ssize_t result = endpoint->ops->recv(endpoint, io, flags & ~MSG_WAITALL);
	bool takes_any = !(flags & MSG_WAITALL) &&
			 !atomic_load_explicit(&endpoint->low_water, memory_order_relaxed);

	return likely(result >= 0 && (takes_any || !io->left))
		       ? result
		       : blocking_recv_rest(endpoint, fd, io, flags, result);
}

/* Waits for one of `events` or an error: 0, -EAGAIN at `deadline`, -EINTR or -ERESTART. */
MUST_CHECK int blocking_wait(struct endpoint *endpoint, int fd, uint32_t events, uint64_t deadline);

/* A body's result that is no error number and no count: the reference is now its caller's. */
#define BLOCKING_KEEPS_REFERENCE (-SSIZE_MAX + 1)

struct blocking_reference {
	struct undo undo;
	struct endpoint *endpoint;
};

void blocking_drop_reference(struct undo *undo);

/*
 * Looks `fd` up and runs `body` in a guard, again after a signal that asks for a restart. Returns
 * the body's result, or -EBADF if `fd` is not ours. Call it outside any guard. It is inline so that
 * the body is too.
 */
MUST_CHECK static ALWAYS_INLINE ssize_t blocking_call(
	int fd, ssize_t (*body)(struct endpoint *endpoint, int fd, void *argument), void *argument)
{
	for (;;) {
		struct blocking_reference reference;
		ssize_t result = -EBADF;

		guard_test_cancellation();
		guard_enter();
		struct endpoint *endpoint = reference.endpoint = descriptor_get(fd);
		if (likely(endpoint)) {
			undo_push(&reference.undo, blocking_drop_reference);
			result = body(endpoint, fd, argument);
			this_guard()->undo = reference.undo.outer;
			if (result != BLOCKING_KEEPS_REFERENCE)
				endpoint_put(endpoint);
		}
		bool restarts = guard_leave();
		if (likely(result != -ERESTART))
			return result;
		if (!restarts || this_guard()->depth)
			return -EINTR;
	}
}
