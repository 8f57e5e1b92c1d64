/*
 * Every call that moves bytes on one of our descriptors goes one of two ways: we carry it, or the
 * wrapper makes the program's own call and we only count the result.
 */
#pragma once

#include <sys/socket.h>

#include "libc/abandon.h"
#include "stream/stream.h"

struct carry {
	enum direction direction;
	/* NULL for a call whose wrapper moves the bytes itself, if the socket is managed. */
	struct msghdr *message;
	int flags;
	bool gives_control;   /* the call is recvmsg() */
	ssize_t result;	      /* as the wrapper returns it, with errno set */
	struct stream *blind; /* set while the program's own call runs */
	abandon_handler abandon;
};

/* True if the socket is managed: `result` is then the call's, given a message. */
bool carry_begin(int fd, struct carry *carry);

/* Otherwise: takes the result of the program's own call, and returns it. */
ssize_t carry_end(struct carry *carry, ssize_t result);

#define CARRY(fd, carry, own_call)                                                                 \
	(carry_begin(fd, carry) ? (carry)->result : carry_end(carry, own_call))

/* send() and recv() for a wrapper that works in pieces. */
ssize_t carry_send(int fd, const void *buffer, size_t size, int flags);
ssize_t carry_recv(int fd, void *buffer, size_t size, int flags);

/* Keeps on TCP the sockets that a message passes to another process. */
void pin_passed_descriptors(const struct msghdr *message);

/* The MSG_ flags for those of preadv2() or pwritev2(). One that we do not know needs the kernel. */
int carry_vector_flags(int fd, int flags);

/* False for an empty or impossible vector, which is left to the kernel. */
bool vector_has_bytes(const struct iovec *vector, int count);
