/* The calls that read. */
#include <limits.h>

#include "core/next.h"
#include "libc/carry.h"
#include "libc/fortify.h"
#include "libc/waiting.h"
#include "wait/descriptor.h"

/* Declares `carry` for reading into a vector. */
#define RECEIVE_INTO(vector, count, with_flags)                                                    \
	struct msghdr message = {.msg_iov = (struct iovec *)(vector),                              \
				 .msg_iovlen = (size_t)(count)};                                   \
	struct carry carry = {.direction = RECEIVING, .message = &message, .flags = (with_flags)}

APART static ssize_t read_in_full(int fd, void *buffer, size_t size)
{
	struct iovec part = {buffer, size};
	RECEIVE_INTO(&part, 1, 0);

	if (size > SSIZE_MAX)
		return with_errno(-EFAULT);
	/* Unlike recv(), a read of nothing returns at once. */
	return size ? CARRY(fd, &carry, NEXT(read)(fd, buffer, size)) : NEXT(read)(fd, buffer, 0);
}

APART static ssize_t read_ours(int fd, void *buffer, size_t size)
{
	ssize_t result = carry_shortly(fd, RECEIVING, buffer, size, 0);

	return likely(result != NOT_CARRIED) ? result : read_in_full(fd, buffer, size);
}

WRAPPER ssize_t read(int fd, void *buffer, size_t size)
{
	return descriptor_peek(fd) ? read_ours(fd, buffer, size) : NEXT(read)(fd, buffer, size);
}
ALIAS(__read, read);

APART static ssize_t readv_ours(int fd, const struct iovec *vector, int count, int flags)
{
	RECEIVE_INTO(vector, count, carry_vector_flags(fd, flags));

	if (vector_has_bytes(vector, count) && carry_begin(fd, &carry))
		return carry.result;
	return carry_end(&carry, flags ? NEXT(preadv2)(fd, vector, count, -1, flags)
				       : NEXT(readv)(fd, vector, count));
}

WRAPPER ssize_t readv(int fd, const struct iovec *vector, int count)
{
	return descriptor_peek(fd) ? readv_ours(fd, vector, count, 0)
				   : NEXT(readv)(fd, vector, count);
}

WRAPPER ssize_t preadv2(int fd, const struct iovec *vector, int count, off_t offset, int flags)
{
	if (offset == -1 && descriptor_peek(fd))
		return readv_ours(fd, vector, count, flags);
	return NEXT(preadv2)(fd, vector, count, offset, flags);
}
ALIAS(preadv64v2, preadv2);

APART static ssize_t recvfrom_in_full(int fd, void *buffer, size_t size, int flags,
				      struct sockaddr *from, socklen_t *from_length)
{
	/* With MSG_TRUNC nothing is copied, and the buffer may be NULL. */
	struct iovec part = {!buffer && flags & MSG_TRUNC ? &size : buffer,
			     size_min(size, INT_MAX)};
	RECEIVE_INTO(&part, 1, flags);

	message.msg_name = from;
	message.msg_namelen = message.msg_name ? *from_length : 0;
	if (!carry_begin(fd, &carry))
		return carry_end(&carry,
				 NEXT(recvfrom)(fd, buffer, size, flags, from, from_length));
	if (carry.result >= 0 && from)
		*from_length = message.msg_namelen;
	return carry.result;
}

APART static ssize_t recvfrom_ours(int fd, void *buffer, size_t size, int flags,
				   struct sockaddr *from, socklen_t *from_length)
{
	if (unlikely(from) && !can_access(from_length, sizeof(*from_length), true))
		return with_errno(-EFAULT);

	ssize_t result = carry_shortly(fd, RECEIVING, buffer, size, flags);
	if (unlikely(result == NOT_CARRIED))
		return recvfrom_in_full(fd, buffer, size, flags, from, from_length);
	if (from && result >= 0)
		*from_length = 0;
	return result;
}

WRAPPER ssize_t recv(int fd, void *buffer, size_t size, int flags)
{
	return descriptor_peek(fd) ? recvfrom_ours(fd, buffer, size, flags, NULL, NULL)
				   : NEXT(recv)(fd, buffer, size, flags);
}

WRAPPER ssize_t recvfrom(int fd, void *buffer, size_t size, int flags, __SOCKADDR_ARG from,
			 socklen_t *from_length)
{
	if (descriptor_peek(fd))
		return recvfrom_ours(fd, buffer, size, flags, from.__sockaddr__, from_length);
	return NEXT(recvfrom)(fd, buffer, size, flags, from, from_length);
}

APART static ssize_t recvmsg_ours(int fd, struct msghdr *message, int flags)
{
	struct carry carry = {
		.direction = RECEIVING, .message = message, .flags = flags, .gives_control = true};

	if (can_access(message, sizeof(*message), true) && (size_t)message->msg_iovlen <= IOV_MAX &&
	    carry_begin(fd, &carry))
		return carry.result;
	return carry_end(&carry, NEXT(recvmsg)(fd, message, flags));
}

WRAPPER ssize_t recvmsg(int fd, struct msghdr *message, int flags)
{
	return descriptor_peek(fd) ? recvmsg_ours(fd, message, flags)
				   : NEXT(recvmsg)(fd, message, flags);
}

/* As in the kernel, the timeout is looked at only between messages. */
APART static int recvmmsg_ours(int fd, struct mmsghdr *messages, unsigned count, int flags,
			       struct timespec *timeout)
{
	uint64_t deadline = timeout ? clock_after(clock_from_timespec(*timeout)) : FOREVER;
	int each_flags = flags & ~MSG_WAITFORONE;
	int done = 0, error = 0;

	/* Unlike the other calls, this one reports a pending error ahead of any bytes. */
	if (!(flags & MSG_ERRQUEUE) &&
	    !getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof(error)}) && error)
		return (int)with_errno(-error);
	while ((unsigned)done < size_min(count, IOV_MAX)) {
		ssize_t size = recvmsg_ours(fd, &messages[done].msg_hdr, each_flags);

		if (size < 0)
			return done ? done : -1;
		messages[done++].msg_len = (unsigned)size;
		each_flags |= flags & MSG_WAITFORONE ? MSG_DONTWAIT : 0;
		if (timeout)
			*timeout = clock_to_timespec(clock_until(deadline));
		if (!clock_until(deadline))
			break;
	}
	return done;
}

WRAPPER int recvmmsg(int fd, struct mmsghdr *messages, unsigned count, int flags,
		     struct timespec *timeout)
{
	if (descriptor_peek(fd) && timeout_is_valid(timeout))
		return recvmmsg_ours(fd, messages, count, flags, timeout);
	return NEXT(recvmmsg)(fd, messages, count, flags, timeout);
}

ssize_t checked_read(int fd, void *buffer, size_t size, size_t room) EXPORTED_AS(__read_chk);
ssize_t checked_read(int fd, void *buffer, size_t size, size_t room)
{
	check_fits(size, room);
	return read(fd, buffer, size);
}

ssize_t checked_recv(int fd, void *buffer, size_t size, size_t room, int flags)
	EXPORTED_AS(__recv_chk);
ssize_t checked_recv(int fd, void *buffer, size_t size, size_t room, int flags)
{
	check_fits(size, room);
	return recv(fd, buffer, size, flags);
}

ssize_t checked_recvfrom(int fd, void *buffer, size_t size, size_t room, int flags,
			 struct sockaddr *from, socklen_t *from_length) EXPORTED_AS(__recvfrom_chk);
ssize_t checked_recvfrom(int fd, void *buffer, size_t size, size_t room, int flags,
			 struct sockaddr *from, socklen_t *from_length)
{
	check_fits(size, room);
	return recvfrom(fd, buffer, size, flags, from, from_length);
}
