/* The calls that read. */
#include <limits.h>

#include "core/next.h"
#include "libc/carry.h"
#include "libc/fortify.h"
#include "libc/waiting.h"

/* Unlike recv(), a read of nothing returns at once. The kernel refuses a size that is negative. */
WRAPPER ssize_t read(int fd, void *buffer, size_t size)
{
	return descriptor_peek(fd) && (ssize_t)size > 0 ? carry_recv(fd, buffer, size, 0, CALL_READ)
							: NEXT(read)(fd, buffer, size);
}
ALIAS(__read, read);

WRAPPER ssize_t readv(int fd, const struct iovec *vector, int count)
{
	return descriptor_peek(fd) ? carry_vector(fd, vector, count, 0, CALL_READV)
				   : NEXT(readv)(fd, vector, count);
}

WRAPPER ssize_t preadv2(int fd, const struct iovec *vector, int count, off_t offset, int flags)
{
	if (offset == -1 && descriptor_peek(fd))
		return carry_vector(fd, vector, count, flags, CALL_READV);
	return NEXT(preadv2)(fd, vector, count, offset, flags);
}
ALIAS(preadv64v2, preadv2);

WRAPPER ssize_t recv(int fd, void *buffer, size_t size, int flags)
{
	if (descriptor_peek(fd))
		return carry_recv(fd, buffer, size, flags, CALL_RECVFROM);
	return NEXT(recv)(fd, buffer, size, flags);
}

WRAPPER ssize_t recvfrom(int fd, void *buffer, size_t size, int flags, struct sockaddr *from,
			 socklen_t *from_length)
{
	if (!descriptor_peek(fd))
		return NEXT(recvfrom)(fd, buffer, size, flags, from, from_length);
	if (!from)
		return carry_recv(fd, buffer, size, flags, CALL_RECVFROM);
	if (!can_access(from_length, sizeof(*from_length), true))
		return with_errno(-EFAULT);
	if (!carry_ignores_address(fd, flags))
		return carry_addressed(fd,
				       (struct carry){CALL_RECVFROM, flags, .part = {buffer, size}},
				       from, from_length);

	ssize_t result = carry_recv(fd, buffer, size, flags, CALL_RECVFROM);

	if (result >= 0)
		*from_length = 0;
	return result;
}

WRAPPER ssize_t recvmsg(int fd, struct msghdr *message, int flags)
{
	return descriptor_peek(fd) ? carry_message(fd, message, flags, CALL_RECVMSG)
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
		ssize_t size = recvmsg(fd, &messages[done].msg_hdr, each_flags);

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

static ssize_t checked_read(int fd, void *buffer, size_t size, size_t room)
{
	check_fits(size, room);
	return read(fd, buffer, size);
}
ALIAS(__read_chk, checked_read);

static ssize_t checked_recv(int fd, void *buffer, size_t size, size_t room, int flags)
{
	check_fits(size, room);
	return recv(fd, buffer, size, flags);
}
ALIAS(__recv_chk, checked_recv);

static ssize_t checked_recvfrom(int fd, void *buffer, size_t size, size_t room, int flags,
				struct sockaddr *from, socklen_t *from_length)
{
	check_fits(size, room);
	return recvfrom(fd, buffer, size, flags, from, from_length);
}
ALIAS(__recvfrom_chk, checked_recvfrom);
