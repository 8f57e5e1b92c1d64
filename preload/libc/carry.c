#include "libc/carry.h"

#include <limits.h>
#include <sys/uio.h>

#include "core/control.h"
#include "libc/options.h"
#include "libc/release.h"
#include "libc/stamps.h"
#include "rsocket/datagram/datagram.h"
#include "stream/lookup.h"
#include "wait/blocking.h"
#include "wait/epoll_set.h"

/* These read what only the kernel has, and take nothing from the stream. */
#define BESIDE_THE_STREAM (MSG_OOB | MSG_ERRQUEUE)

/* Flags that a lane obeys, or that mean nothing to a call on TCP. Any other needs the kernel. */
static const int carried_flags[] = {
	[SENDING] = SHORT_CARRY_FLAGS | MSG_EOR | MSG_DONTROUTE | MSG_CONFIRM | MSG_ZEROCOPY,
	[RECEIVING] = SHORT_CARRY_FLAGS | MSG_PEEK | MSG_TRUNC | MSG_CMSG_CLOEXEC,
};

void pin_for_call(int fd, enum tcp_only_option option)
{
	pin_for_option(fd, option);
	pin_descriptor(fd, REASON_HIDDEN_IO);
}

static bool leaves_it_to_kernel(struct endpoint *endpoint, int fd, struct carry *carry)
{
	struct stream *stream = stream_of(endpoint);

	if (!stream)
		return !endpoint->managed ||
		       (carry->direction == RECEIVING && carry->flags & MSG_ERRQUEUE);
	if (unlikely(carry->flags & ~carried_flags[carry->direction] || carry->sends_control)) {
		if (carry->direction == RECEIVING && carry->flags & BESIDE_THE_STREAM)
			return true;
		if (carry->flags & MSG_OOB)
			stream_pin(stream, REASON_URGENT_DATA);
		pin_for_call(fd, carry->flags & MSG_OOB ? OPTION_NONE : OPTION_UNKNOWN);
	}
	if (!stream_begin_plain_call(stream, carry->direction))
		return false;
	carry->plain = stream;
	return true;
}

static ALWAYS_INLINE ssize_t move(struct endpoint *endpoint, int fd, void *argument)
{
	struct carry *carry = argument;
	struct msghdr *message = carry->message;
	struct io io;

	if (unlikely(carry->flags & MSG_ERRQUEUE) && carry->direction == RECEIVING &&
	    error_queue_is_ours(endpoint, fd))
		return -EAGAIN;
	if (unlikely(carry->flags & MSG_ZEROCOPY) && carry->direction == SENDING)
		options_before_zero_copy(endpoint, fd);
	if (leaves_it_to_kernel(endpoint, fd, carry))
		return carry->plain ? BLOCKING_KEEPS_REFERENCE : NOT_CARRIED;
	if (!message)
		return 0;
	faults_catch_in_thread();
	if (unlikely(endpoint->ops->kind == ENDPOINT_DATAGRAM))
		return carry->direction == SENDING
			       ? datagram_send(endpoint, fd, message, carry->flags)
			       : datagram_recv(endpoint, fd, message, carry->flags);
	int error = io_init(&io, message->msg_iov, message->msg_iovlen);
	if (unlikely(error))
		return error;
	if (carry->direction == SENDING)
		return blocking_send(endpoint, fd, &io, carry->flags);

	ssize_t size = blocking_recv(endpoint, fd, &io, carry->flags);
	if (size >= 0) {
		size_t room = message->msg_controllen;

		message->msg_namelen = 0;
		message->msg_controllen = 0;
		message->msg_flags = carry->flags & MSG_CMSG_CLOEXEC;
		if (carry->gives_control && stream_of(endpoint))
			stream_add_hint(stream_of(endpoint), fd, message, room);
	}
	return size;
}

__attribute__((noinline, cold)) static void capture_result(const struct carry *carry, size_t size,
							   bool gave_zero)
{
	const struct msghdr *message = carry->message;
	struct moved moved = {.size = size, .is_in_file = !message, .file = carry->file};

	if (!size && (!gave_zero || carry->direction == SENDING))
		return;
	if (message && io_init(&moved.io, message->msg_iov, message->msg_iovlen))
		moved.io = (struct io){0};
	/* A receive into no room says nothing of the end. */
	if (!size && !moved.io.left)
		return;
	if (!message)
		moved.position =
			(carry->file_offset ? *carry->file_offset
					    : sys_call(SYS_lseek, carry->file, 0, SEEK_CUR)) -
			(off_t)size;
	capture_plain_call(stream_tap(carry->plain),
			   carry->direction == SENDING ? CAPTURE_SENT : CAPTURE_RECEIVED,
			   carry->flags, &moved);
}

static ALWAYS_INLINE void end_plain_call(const struct carry *carry, size_t moved, bool gave_zero)
{
	int saved_errno = errno;

	guard_enter();
	if (moved)
		control_heed_notice();
	if (capture_is_on())
		capture_result(carry, moved, gave_zero);
	stream_end_plain_call(carry->plain, carry->direction, moved);
	guard_leave();
	errno = saved_errno;
}

/* If it did move bytes, our count no longer matches the kernel's, and the stream stays on TCP. */
static void abandon_plain_call(void *carry)
{
	end_plain_call(carry, 0, false);
}

bool carry_begin(int fd, struct carry *carry)
{
	if (lookup_is_for_kernel(fd))
		return false;
	ssize_t result = blocking_call(fd, move, carry);
	faults_block_again();
	/* dup2() may have been between one socket and the next. */
	if (unlikely(result == -EBADF)) {
		result = blocking_call(fd, move, carry);
		faults_block_again();
	}
	if (carry->plain) {
		on_abandon(&carry->abandon, abandon_plain_call, carry);
		return carry->direction == SENDING && send_with_stamp(fd, carry);
	}
	/* Closed by another thread since the wrapper looked; the kernel knows what it is now. */
	if (result == NOT_CARRIED || (result == -EBADF && descriptor_has_gone(fd)))
		return false;
	carry->result = with_errno(result);
	return true;
}

ssize_t carry_end(struct carry *carry, ssize_t result)
{
	bool moved = result > 0 && !(carry->direction == RECEIVING && carry->flags & MSG_PEEK);

	if (carry->plain) {
		on_abandon_end(&carry->abandon, false);
		end_plain_call(carry, moved ? (size_t)result : 0, !result);
	}
	return result;
}

static void pin_passed(int fd)
{
	/* The receiver will wait in the kernel alone, also for sockets that are added later. */
	if (epoll_set_peek(fd) && !table_was_borrowed())
		release_for_good(REASON_FOREIGN_EPOLL);
	else
		pin_descriptor(fd, REASON_PASSED);
}

void pin_passed_descriptors(const struct msghdr *message)
{
	const char *end = (const char *)message->msg_control + message->msg_controllen;

	if (!message->msg_controllen ||
	    !io_can_access(message->msg_control, message->msg_controllen, false))
		return;
	for (struct cmsghdr *header = CMSG_FIRSTHDR(message); header;
	     header = CMSG_NXTHDR((struct msghdr *)message, header)) {
		size_t length = size_min(header->cmsg_len, (size_t)(end - (char *)header));
		int fd;

		if (header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS)
			continue;
		for (size_t at = CMSG_LEN(0); at + sizeof(fd) <= length; at += sizeof(fd)) {
			memcpy(&fd, (char *)header + at, sizeof(fd));
			pin_passed(fd);
		}
	}
}

int carry_vector_flags(int fd, int flags)
{
	if (flags & ~(RWF_NOWAIT | RWF_HIPRI | RWF_DSYNC | RWF_SYNC | RWF_APPEND))
		pin_for_call(fd, OPTION_RWF_FLAGS);
	return flags & RWF_NOWAIT ? MSG_DONTWAIT : 0;
}

bool vector_has_bytes(const struct iovec *vector, int count)
{
	if ((unsigned)count > IOV_MAX ||
	    !can_access(vector, (size_t)count * sizeof(*vector), false))
		return false;
	for (int i = 0; i < count; i++)
		if (vector[i].iov_len)
			return true;
	return false;
}
