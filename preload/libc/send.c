/* The calls that write. */
#include <limits.h>

#include "core/next.h"
#include "libc/carry.h"
#include "libc/release.h"
#include "wait/epoll_set.h"

/* The kernel refuses a size that is negative. */
WRAPPER ssize_t write(int fd, const void *buffer, size_t size)
{
	if (descriptor_peek(fd) && (ssize_t)size >= 0)
		return carry_send(fd, buffer, size, 0, CALL_WRITE);
	/* A software RDMA device's doorbell, with our locks held: it must not be cancelled. */
	if (unlikely(guard.depth))
		return with_errno(sys_write(fd, buffer, size));
	return NEXT(write)(fd, buffer, size);
}
ALIAS(__write, write);

WRAPPER ssize_t writev(int fd, const struct iovec *vector, int count)
{
	return descriptor_peek(fd) ? carry_vector(fd, vector, count, 0, CALL_WRITEV)
				   : NEXT(writev)(fd, vector, count);
}

WRAPPER ssize_t pwritev2(int fd, const struct iovec *vector, int count, off_t offset, int flags)
{
	if (offset == -1 && descriptor_peek(fd))
		return carry_vector(fd, vector, count, flags, CALL_WRITEV);
	return NEXT(pwritev2)(fd, vector, count, offset, flags);
}
ALIAS(pwritev64v2, pwritev2);

WRAPPER ssize_t send(int fd, const void *buffer, size_t size, int flags)
{
	if (descriptor_peek(fd))
		return carry_send(fd, buffer, size, flags, CALL_SENDTO);
	return NEXT(send)(fd, buffer, size, flags);
}
ALIAS(__send, send);

WRAPPER ssize_t sendto(int fd, const void *buffer, size_t size, int flags,
		       const struct sockaddr *to, socklen_t to_length)
{
	/* TCP ignores an address, but the kernel refuses a bad one. */
	if (!descriptor_peek(fd) || (to && (to_length > sizeof(struct sockaddr_storage) ||
					    !can_access(to, to_length, false))))
		return NEXT(sendto)(fd, buffer, size, flags, to, to_length);
	if (!to || carry_ignores_address(fd, flags))
		return carry_send(fd, buffer, size, flags, CALL_SENDTO);
	return carry_addressed(fd,
			       (struct carry){CALL_SENDTO, flags, .part = {(void *)buffer, size}},
			       to, &(socklen_t){to_length});
}

/* Keeps on TCP the sockets that a message passes to another process. */
APART static void pin_passed(const struct msghdr *message)
{
	const char *end = (const char *)message->msg_control + message->msg_controllen;

	if (!io_can_access(message->msg_control, message->msg_controllen, false))
		return;
	for (struct cmsghdr *header = CMSG_FIRSTHDR(message); header;
	     header = CMSG_NXTHDR((struct msghdr *)message, header)) {
		size_t length = size_min(header->cmsg_len, (size_t)(end - (char *)header));
		int fd;

		if (header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS)
			continue;
		for (size_t at = CMSG_LEN(0); at + sizeof(fd) <= length; at += sizeof(fd)) {
			memcpy(&fd, (char *)header + at, sizeof(fd));
			/* The receiver of a set waits in the kernel alone, also for later sockets.
			 */
			if (epoll_set_peek(fd) && !fork_memory_was_borrowed())
				release_for_good(REASON_FOREIGN_EPOLL);
			else
				pin_descriptor(fd, REASON_PASSED);
		}
	}
}

/*
 * A process without sockets of ours catches no faults, so it reads a message only once the kernel
 * has. It has no lane to leave first, but an inherited socket is marked as passed too.
 */
WRAPPER ssize_t sendmsg(int fd, const struct msghdr *message, int flags)
{
	if (descriptor_peek(fd))
		return carry_message(fd, message, flags, CALL_SENDMSG);
	if (descriptor_table_is_used()) {
		if (can_access(message, sizeof(*message), false) && message->msg_controllen)
			pin_passed(message);
		return NEXT(sendmsg)(fd, message, flags);
	}
	ssize_t size = NEXT(sendmsg)(fd, message, flags);
	if (size >= 0 && message->msg_controllen)
		pin_passed(message);
	return size;
}

APART static int sendmmsg_ours(int fd, struct mmsghdr *messages, unsigned count, int flags)
{
	int done = 0;

	while ((unsigned)done < size_min(count, IOV_MAX)) {
		const struct msghdr *message = &messages[done].msg_hdr;
		ssize_t size = sendmsg(fd, message, flags);
		struct io whole;

		if (size < 0)
			return done ? done : -1;
		messages[done++].msg_len = (unsigned)size;
		if (!io_init(&whole, message->msg_iov, message->msg_iovlen) &&
		    (size_t)size < whole.left)
			break;
	}
	return done;
}

WRAPPER int sendmmsg(int fd, struct mmsghdr *messages, unsigned count, int flags)
{
	bool has_sockets = descriptor_table_is_used();

	if (descriptor_peek(fd))
		return sendmmsg_ours(fd, messages, count, flags);
	for (size_t i = 0; has_sockets && i < size_min(count, IOV_MAX); i++)
		if (can_access(&messages[i], sizeof(*messages), false))
			pin_passed(&messages[i].msg_hdr);

	int sent = NEXT(sendmmsg)(fd, messages, count, flags);
	for (int i = 0; !has_sockets && i < sent; i++)
		pin_passed(&messages[i].msg_hdr);
	return sent;
}

/* libc's own dprintf() writes through an entry point that no preload sees. */

int libc_checked_vasprintf(char **text, int level, const char *format,
			   va_list arguments) __asm__("__vasprintf_chk");

static int checked_vdprintf(int fd, int level, const char *format, va_list arguments)
{
	ssize_t size = 0;
	char *text;

	if (!descriptor_peek(fd))
		return level ? NEXT(__vdprintf_chk)(fd, level, format, arguments)
			     : NEXT(vdprintf)(fd, format, arguments);
	int length = libc_checked_vasprintf(&text, level, format, arguments);
	if (length < 0)
		return -1;
	for (ssize_t done = 0; size >= 0 && done < length; done += size)
		size = write(fd, text + done, (size_t)(length - done));
	free(text);
	return size < 0 ? -1 : length;
}
ALIAS(__vdprintf_chk, checked_vdprintf);

WRAPPER int vdprintf(int fd, const char *format, va_list arguments)
{
	return checked_vdprintf(fd, 0, format, arguments);
}

WRAPPER int dprintf(int fd, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	int length = checked_vdprintf(fd, 0, format, arguments);
	va_end(arguments);
	return length;
}

static int checked_dprintf(int fd, int level, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	int length = checked_vdprintf(fd, level, format, arguments);
	va_end(arguments);
	return length;
}
ALIAS(__dprintf_chk, checked_dprintf);
