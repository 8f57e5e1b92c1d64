/*
 * Every call that moves bytes on one of our descriptors goes one of two ways: we carry it, or the
 * wrapper makes the program's own call and we only count the result.
 */
#pragma once

#include <sys/socket.h>

#include "libc/signals.h"
#include "stream/lookup.h"
#include "wait/blocking.h"

/* Not an error number, and not a count. */
#define NOT_CARRIED (-SSIZE_MAX)

#define SHORT_CARRY_FLAGS (MSG_DONTWAIT | MSG_NOSIGNAL | MSG_MORE | MSG_WAITALL)

struct carry {
	enum direction direction;
	int file; /* these two are sendfile()'s */
	const off_t *file_offset;
	/* NULL for a call whose wrapper moves the bytes itself, if the socket is managed. */
	struct msghdr *message;
	int flags;
	bool gives_control; /* the call is recvmsg() */
	bool sends_control;
	ssize_t result;	      /* as the wrapper returns it, with errno set */
	struct stream *plain; /* set while the program's own call runs */
	abandon_handler abandon;
};

/* True if the socket is managed: `result` is then the call's, given a message. */
bool carry_begin(int fd, struct carry *carry);

/* Otherwise: takes the result of the program's own call, and returns it. */
ssize_t carry_end(struct carry *carry, ssize_t result);

#define CARRY(fd, carry, own_call)                                                                 \
	(carry_begin(fd, carry) ? (carry)->result : carry_end(carry, own_call))

struct short_carry {
	enum direction direction;
	const struct iovec *part;
	int flags;
};

static ALWAYS_INLINE ssize_t carry_part(struct endpoint *endpoint, int fd, void *argument)
{
	const struct short_carry *call = argument;
	struct io io = io_of(call->part);

	if (unlikely(endpoint->ops->kind != ENDPOINT_STREAM || !endpoint->managed ||
		     !guard.takes_faults))
		return NOT_CARRIED;
	return call->direction == SENDING ? blocking_send(endpoint, fd, &io, call->flags)
					  : blocking_recv(endpoint, fd, &io, call->flags);
}

/*
 * The short way, for the usual call on a lane: one buffer, and no flag that concerns the kernel. It
 * gives the wrapper's result, or NOT_CARRIED if the call has to go through carry_begin().
 */
static ALWAYS_INLINE ssize_t carry_shortly(int fd, enum direction direction, const void *buffer,
					   size_t size, int flags)
{
	if (!descriptor_seems_managed(fd) || flags & ~SHORT_CARRY_FLAGS ||
	    unlikely(!io_is_simple(buffer, size) || table_was_borrowed()))
		return NOT_CARRIED;
	ssize_t result = blocking_call(
		fd, carry_part,
		&(struct short_carry){direction, &(struct iovec){(void *)buffer, size}, flags});
	return unlikely(result == NOT_CARRIED || result == -EBADF) ? NOT_CARRIED
								   : with_errno(result);
}

/* Before a call that only the kernel can make. Unlike an option, it waits for the lane's bytes. */
void pin_for_call(int fd, enum tcp_only_option option);

/* send() for a wrapper that works in pieces. */
ssize_t carry_send(int fd, const void *buffer, size_t size, int flags);

/* Keeps on TCP the sockets that a message passes to another process. */
void pin_passed_descriptors(const struct msghdr *message);

/* The MSG_ flags for those of preadv2() or pwritev2(). One that we do not know needs the kernel. */
int carry_vector_flags(int fd, int flags);

/* False for an empty or impossible vector, which is left to the kernel. */
bool vector_has_bytes(const struct iovec *vector, int count);
