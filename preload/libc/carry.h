/*
 * Every call that moves bytes on one of our descriptors goes one of two ways: we carry it, or we
 * make the program's own call and only count the result. These return as libc does.
 */
#pragma once

#include <sys/socket.h>

#include "libc/signals.h"
#include "stream/lookup.h"
#include "wait/blocking.h"

/* Not an error number, and not a count. */
#define NOT_CARRIED (-SSIZE_MAX)

/* Those that receive come first. */
enum call {
	CALL_READ,
	CALL_READV,
	CALL_RECVFROM,
	CALL_RECVMSG,
	CALL_WRITE,
	CALL_WRITEV,
	CALL_SENDTO,
	CALL_SENDMSG,
	CALL_SENDFILE,
};

/* A call of the program's. */
struct carry {
	enum call call;
	int flags;		/* MSG_ */
	struct iovec part;	/* its buffer and size, or vector and count */
	struct msghdr *message; /* NULL unless it has a vector or an address */
	int vector_flags;	/* RWF_ */
	int file;		/* these two are sendfile()'s */
	off_t *file_offset;
};

ssize_t carry_call(int fd, const struct carry *carry);

/* The same for each shape of arguments. The first two are the quickest. */
ssize_t carry_recv(int fd, void *buffer, size_t size, int flags, enum call call);
ssize_t carry_send(int fd, const void *buffer, size_t size, int flags, enum call call);
ssize_t carry_vector(int fd, const struct iovec *vector, int count, int flags, enum call call);
ssize_t carry_message(int fd, const struct msghdr *message, int flags, enum call call);

/* On a lane, only these flags give an address any meaning. A hint, as descriptor_peek() is. */
static inline bool carry_ignores_address(int fd, int flags)
{
	struct endpoint *endpoint = descriptor_peek(fd);

	return !(flags & (MSG_FASTOPEN | MSG_ERRQUEUE)) && endpoint && endpoint->managed &&
	       stream_of(endpoint);
}

/* For sendto() and recvfrom(). `length` is the address's, in and out. */
ssize_t carry_addressed(int fd, struct carry carry, const struct sockaddr *address,
			socklen_t *length);

/* sendfile() on a managed endpoint, inside a guard: a count, an error number or NOT_CARRIED. */
ssize_t carry_file(struct endpoint *endpoint, int fd, const struct carry *carry);

/* Before a call that only the kernel can make. Unlike an option, it waits for the lane's bytes. */
void pin_for_call(int fd, enum tcp_only_option option);
