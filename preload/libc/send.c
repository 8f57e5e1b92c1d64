/* The calls that write. */
#include <limits.h>

#include "core/next.h"
#include "libc/carry.h"
#include "libc/fortify.h"
#include "wait/descriptor.h"

/* Declares `carry` for writing from a vector. */
#define SEND_FROM(vector, count, with_flags)                                                       \
	struct msghdr message = {.msg_iov = (struct iovec *)(vector),                              \
				 .msg_iovlen = (size_t)(count)};                                   \
	struct carry carry = {.direction = SENDING, .message = &message, .flags = (with_flags)}

APART static ssize_t write_in_full(int fd, const void *buffer, size_t size)
{
	struct iovec part = {(void *)buffer, size};
	SEND_FROM(&part, 1, 0);

	if (size > SSIZE_MAX)
		return with_errno(-EFAULT);
	return CARRY(fd, &carry, NEXT(write)(fd, buffer, size));
}

APART static ssize_t write_ours(int fd, const void *buffer, size_t size)
{
	ssize_t result = carry_shortly(fd, SENDING, buffer, size, 0);

	return likely(result != NOT_CARRIED) ? result : write_in_full(fd, buffer, size);
}

WRAPPER ssize_t write(int fd, const void *buffer, size_t size)
{
	return descriptor_peek(fd) ? write_ours(fd, buffer, size) : NEXT(write)(fd, buffer, size);
}
ALIAS(__write, write);

APART static ssize_t writev_ours(int fd, const struct iovec *vector, int count, int flags)
{
	SEND_FROM(vector, count, carry_vector_flags(fd, flags));

	/* Unlike write(), a writev() of nothing does not reach the socket. */
	if (vector_has_bytes(vector, count) && carry_begin(fd, &carry))
		return carry.result;
	return carry_end(&carry, flags ? NEXT(pwritev2)(fd, vector, count, -1, flags)
				       : NEXT(writev)(fd, vector, count));
}

WRAPPER ssize_t writev(int fd, const struct iovec *vector, int count)
{
	return descriptor_peek(fd) ? writev_ours(fd, vector, count, 0)
				   : NEXT(writev)(fd, vector, count);
}

WRAPPER ssize_t pwritev2(int fd, const struct iovec *vector, int count, off_t offset, int flags)
{
	if (offset == -1 && descriptor_peek(fd))
		return writev_ours(fd, vector, count, flags);
	return NEXT(pwritev2)(fd, vector, count, offset, flags);
}
ALIAS(pwritev64v2, pwritev2);

APART static ssize_t sendto_in_full(int fd, const void *buffer, size_t size, int flags,
				    const struct sockaddr *to, socklen_t to_length)
{
	struct iovec part = {(void *)buffer, size_min(size, INT_MAX)};
	SEND_FROM(&part, 1, flags);

	message.msg_name = (void *)to;
	message.msg_namelen = to_length;
	return CARRY(fd, &carry, NEXT(sendto)(fd, buffer, size, flags, to, to_length));
}

APART static ssize_t sendto_ours(int fd, const void *buffer, size_t size, int flags,
				 const struct sockaddr *to, socklen_t to_length)
{
	ssize_t result = carry_shortly(fd, SENDING, buffer, size, flags);

	return likely(result != NOT_CARRIED)
		       ? result
		       : sendto_in_full(fd, buffer, size, flags, to, to_length);
}

ssize_t carry_send(int fd, const void *buffer, size_t size, int flags)
{
	return sendto_ours(fd, buffer, size, flags, NULL, 0);
}

WRAPPER ssize_t send(int fd, const void *buffer, size_t size, int flags)
{
	return descriptor_peek(fd) ? carry_send(fd, buffer, size, flags)
				   : NEXT(send)(fd, buffer, size, flags);
}
ALIAS(__send, send);

WRAPPER ssize_t sendto(int fd, const void *buffer, size_t size, int flags, __CONST_SOCKADDR_ARG to,
		       socklen_t to_length)
{
	/* TCP ignores an address, but the kernel refuses a bad one. */
	if (descriptor_peek(fd) &&
	    (!to.__sockaddr__ || (to_length <= sizeof(struct sockaddr_storage) &&
				  can_access(to.__sockaddr__, to_length, false))))
		return sendto_ours(fd, buffer, size, flags, to.__sockaddr__, to_length);
	return NEXT(sendto)(fd, buffer, size, flags, to, to_length);
}

APART static ssize_t sendmsg_with_care(int fd, const struct msghdr *message, int flags)
{
	struct carry carry = {
		.direction = SENDING, .message = (struct msghdr *)message, .flags = flags};

	if (!can_access(message, sizeof(*message), false))
		return NEXT(sendmsg)(fd, message, flags);
	carry.sends_control = message->msg_controllen;
	if (!descriptor_peek(fd))
		pin_passed_descriptors(message);
	else if ((size_t)message->msg_iovlen <= IOV_MAX && carry_begin(fd, &carry))
		return carry.result;
	return carry_end(&carry, NEXT(sendmsg)(fd, message, flags));
}

WRAPPER ssize_t sendmsg(int fd, const struct msghdr *message, int flags)
{
	if (descriptor_table_is_used())
		return sendmsg_with_care(fd, message, flags);

	/* An inherited socket is marked as passed too. By now the kernel has checked the message.
	 */
	ssize_t size = NEXT(sendmsg)(fd, message, flags);
	if (size >= 0)
		pin_passed_descriptors(message);
	return size;
}

static size_t length_of(const struct msghdr *message)
{
	struct io io = {0};

	io_init(&io, message->msg_iov, message->msg_iovlen);
	return io.left;
}

APART static int sendmmsg_ours(int fd, struct mmsghdr *messages, unsigned count, int flags)
{
	int done = 0;

	while ((unsigned)done < size_min(count, IOV_MAX)) {
		const struct msghdr *message = &messages[done].msg_hdr;
		ssize_t size = sendmsg_with_care(fd, message, flags);

		if (size < 0)
			return done ? done : -1;
		messages[done++].msg_len = (unsigned)size;
		if ((size_t)size < length_of(message))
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
			pin_passed_descriptors(&messages[i].msg_hdr);

	int sent = NEXT(sendmmsg)(fd, messages, count, flags);
	for (int i = 0; !has_sockets && i < sent; i++)
		pin_passed_descriptors(&messages[i].msg_hdr);
	return sent;
}

/* libc's own dprintf() writes through an entry point that no preload sees. */

int libc_checked_vasprintf(char **text, int level, const char *format,
			   va_list arguments) __asm__("__vasprintf_chk");

static int print_ours(int fd, int level, const char *format, va_list arguments)
{
	char *text;
	int length = libc_checked_vasprintf(&text, level, format, arguments);

	if (length < 0)
		return -1;
	for (ssize_t done = 0, size; done < length; done += size) {
		size = write(fd, text + done, (size_t)(length - done));
		if (size < 0) {
			length = -1;
			break;
		}
	}
	free(text);
	return length;
}

int checked_vdprintf(int fd, int level, const char *format, va_list arguments)
	EXPORTED_AS(__vdprintf_chk);
int checked_vdprintf(int fd, int level, const char *format, va_list arguments)
{
	if (descriptor_peek(fd))
		return print_ours(fd, level, format, arguments);
	return level ? NEXT(__vdprintf_chk)(fd, level, format, arguments)
		     : NEXT(vdprintf)(fd, format, arguments);
}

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

int checked_dprintf(int fd, int level, const char *format, ...) EXPORTED_AS(__dprintf_chk);
int checked_dprintf(int fd, int level, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	int length = checked_vdprintf(fd, level, format, arguments);
	va_end(arguments);
	return length;
}
