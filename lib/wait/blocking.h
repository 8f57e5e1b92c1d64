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

#include "wait/endpoint.h"

MUST_CHECK ssize_t blocking_send(struct endpoint *endpoint, int fd, struct io *io, int flags);
MUST_CHECK ssize_t blocking_recv(struct endpoint *endpoint, int fd, struct io *io, int flags);

/* Waits for one of `events` or an error: 0, -EAGAIN at `deadline`, -EINTR or -ERESTART. */
MUST_CHECK int blocking_wait(struct endpoint *endpoint, int fd, uint32_t events, uint64_t deadline);

/*
 * Looks `fd` up and runs `body` in a guard, again after a signal that asks for a restart. Returns
 * the body's result, or -EBADF if `fd` is not ours. Call it outside any guard.
 */
MUST_CHECK ssize_t blocking_call(int fd,
				 ssize_t (*body)(struct endpoint *endpoint, int fd, void *argument),
				 void *argument);
