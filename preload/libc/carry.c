#include "libc/carry.h"

#include <limits.h>

#include "core/control.h"
#include "core/next.h"
#include "libc/stamps.h"
#include "rsocket/datagram/datagram.h"

/* These read what only the kernel has, and take nothing from the stream. */
#define BESIDE_THE_STREAM (MSG_OOB | MSG_ERRQUEUE)
#define ADDRESS_SPACE_BYTES (UINT64_C(1) << 47)
#define USUAL_FLAGS (MSG_DONTWAIT | MSG_NOSIGNAL | MSG_MORE | MSG_WAITALL)

/* Flags that a lane obeys, or that mean nothing to a call on TCP. Any other needs the kernel. */
static const int carried_flags[] = {
	[SENDING] = USUAL_FLAGS | MSG_EOR | MSG_DONTROUTE | MSG_CONFIRM | MSG_ZEROCOPY,
	[RECEIVING] = USUAL_FLAGS | MSG_PEEK | MSG_TRUNC | MSG_CMSG_CLOEXEC,
};

/* A call that goes to a stream's leg, outside any guard. It holds a reference. */
struct leg_call {
	struct stream *stream;
	enum direction direction;
	abandon_handler abandon;
};

/* The argument for a body of blocking_call(). */
struct attempt {
	const struct carry *carry;
	struct leg_call *on_leg;
};

static enum direction direction_of(const struct carry *carry)
{
	return carry->call < CALL_WRITE ? RECEIVING : SENDING;
}

static bool sends_control(const struct carry *carry)
{
	return carry->call == CALL_SENDMSG && carry->message && carry->message->msg_controllen;
}

static ALWAYS_INLINE ssize_t call_libc(int fd, const struct carry *carry)
{
	struct msghdr *message = carry->message;
	void *buffer = carry->part.iov_base;
	size_t size = carry->part.iov_len;
	int flags = carry->flags;

	switch (carry->call) {
	case CALL_READ:
		return NEXT(read)(fd, buffer, size);
	case CALL_WRITE:
		return NEXT(write)(fd, buffer, size);
	case CALL_READV:
		return carry->vector_flags
			       ? NEXT(preadv2)(fd, buffer, (int)size, -1, carry->vector_flags)
			       : NEXT(readv)(fd, buffer, (int)size);
	case CALL_WRITEV:
		return carry->vector_flags
			       ? NEXT(pwritev2)(fd, buffer, (int)size, -1, carry->vector_flags)
			       : NEXT(writev)(fd, buffer, (int)size);
	case CALL_RECVFROM:
		return NEXT(recvfrom)(fd, buffer, size, flags, message ? message->msg_name : NULL,
				      message ? &message->msg_namelen : NULL);
	case CALL_SENDTO:
		return NEXT(sendto)(fd, buffer, size, flags, message ? message->msg_name : NULL,
				    message ? message->msg_namelen : 0);
	case CALL_RECVMSG:
		return NEXT(recvmsg)(fd, message, flags);
	case CALL_SENDMSG:
		return NEXT(sendmsg)(fd, message, flags);
	default:
		return NEXT(sendfile)(fd, carry->file, carry->file_offset, size);
	}
}

/* The call's buffers: 0 or a negative error number. */
static int io_of_call(struct io *io, const struct carry *carry)
{
	const struct msghdr *message = carry->message;
	int error = message ? io_init(io, message->msg_iov, message->msg_iovlen)
			    : io_init(io, &carry->part, 1);

	/* Nothing is copied, so a buffer may be NULL. */
	return direction_of(carry) == RECEIVING && carry->flags & MSG_TRUNC && io->part ? 0 : error;
}

__attribute__((noinline, cold)) static void capture_result(struct stream *stream,
							   const struct carry *carry, size_t size)
{
	struct moved moved = {
		.size = size, .is_in_file = carry->call == CALL_SENDFILE, .file = carry->file};
	bool sends = direction_of(carry) == SENDING;

	if (moved.is_in_file)
		moved.position =
			(carry->file_offset ? *carry->file_offset
					    : sys_call(SYS_lseek, carry->file, 0, SEEK_CUR)) -
			(off_t)size;
	else if (io_of_call(&moved.io, carry))
		moved.io = (struct io){0};
	/* No bytes mean the end of the stream only to a receive that had room. */
	if (size || (!sends && moved.io.left))
		capture_plain_call(stream_tap(stream), sends ? CAPTURE_SENT : CAPTURE_RECEIVED,
				   carry->flags, &moved);
}

/* If it did move bytes, our count no longer matches the kernel's, and the stream stays on TCP. */
static void abandon_leg_call(void *argument)
{
	const struct leg_call *call = argument;

	guard_enter();
	stream_end_plain_call(call->stream, call->direction, 0);
	guard_leave();
}

/* False if the stream is managed. Inside the guard, at whose end a handler may jump away. */
static ALWAYS_INLINE bool begin_leg_call(struct leg_call *call, struct stream *stream,
					 enum direction direction)
{
	if (!stream_begin_plain_call(stream, direction))
		return false;
	call->stream = stream;
	call->direction = direction;
	on_abandon(&call->abandon, abandon_leg_call, call);
	return true;
}

static ALWAYS_INLINE ssize_t make_leg_call(struct leg_call *call, int fd, const struct carry *carry)
{
	enum direction direction = call->direction;
	ssize_t result = 0;
	struct io io;

	if (direction == SENDING &&
	    unlikely(syn_secret_wants_send(stream_syn_secret(call->stream))) &&
	    carry->call != CALL_SENDFILE && !sends_control(carry) && !io_of_call(&io, carry))
		result = send_with_stamp(call->stream, fd, &io, carry->flags);
	if (likely(!result))
		result = call_libc(fd, carry);

	bool peeks = direction == RECEIVING && carry->flags & MSG_PEEK;
	size_t moved = result > 0 && !peeks ? (size_t)result : 0;
	int saved_errno = errno;

	guard_enter();
	on_abandon_end(&call->abandon, false);
	if (moved)
		control_heed_notice();
	if (capture_is_on() && (moved || !result))
		capture_result(call->stream, carry, moved);
	stream_end_plain_call(call->stream, direction, moved);
	guard_leave();
	errno = saved_errno;
	return result;
}

void pin_for_call(int fd, enum tcp_only_option option)
{
	pin_for_option(fd, option);
	pin_descriptor(fd, REASON_HIDDEN_IO);
}

/* Goes back to TCP if the call needs that. Returns 0 to go on with it, or else its result. */
static ssize_t heed_rare_flags(struct stream *stream, int fd, const struct carry *carry)
{
	enum direction direction = direction_of(carry);
	int flags = carry->flags;

	/* The error queue may hold only our stamps, which the program must not see. */
	if (direction == RECEIVING && flags & MSG_ERRQUEUE &&
	    syn_secret_clear_errors(stream_syn_secret(stream), fd))
		return -EAGAIN;
	if (direction == RECEIVING && flags & BESIDE_THE_STREAM)
		return NOT_CARRIED;
	/* Its notices come from the kernel's error queue, and only for what TCP has sent. */
	if (direction == SENDING && flags & MSG_ZEROCOPY && !stream_tcp_only_option(stream) &&
	    sys_get_int_option(fd, SOL_SOCKET, SO_ZEROCOPY) > 0)
		pin_for_call(fd, OPTION_SO_ZEROCOPY);
	if (flags & MSG_OOB)
		stream_pin(stream, REASON_URGENT_DATA);
	else if (flags & ~carried_flags[direction] || sends_control(carry))
		pin_for_call(fd, OPTION_UNKNOWN);
	return 0;
}

static ssize_t move_bytes(struct endpoint *endpoint, int fd, const struct carry *carry)
{
	struct msghdr whole = {.msg_iov = (struct iovec *)&carry->part, .msg_iovlen = 1};
	struct msghdr *message = carry->message ? carry->message : &whole;
	bool sends = direction_of(carry) == SENDING;
	struct io io;

	if (unlikely(endpoint->ops->kind == ENDPOINT_DATAGRAM))
		return sends ? datagram_send(endpoint, fd, message, carry->flags)
			     : datagram_recv(endpoint, fd, message, carry->flags);
	int error = io_of_call(&io, carry);
	if (unlikely(error))
		return error;
	if (sends)
		return blocking_send(endpoint, fd, &io, carry->flags);

	ssize_t size = blocking_recv(endpoint, fd, &io, carry->flags);
	if (size >= 0) {
		size_t room = message->msg_controllen;

		if (message->msg_name)
			message->msg_namelen = 0;
		message->msg_controllen = 0;
		message->msg_flags = carry->flags & MSG_CMSG_CLOEXEC;
		if (carry->call == CALL_RECVMSG && stream_of(endpoint))
			stream_add_hint(stream_of(endpoint), fd, message, room);
	}
	return size;
}

/* The body of blocking_call(), for any call on any endpoint. */
static ssize_t move(struct endpoint *endpoint, int fd, void *argument)
{
	const struct attempt *attempt = argument;
	const struct carry *carry = attempt->carry;
	struct stream *stream = stream_of(endpoint);
	ssize_t result;

	if (lookup_is_for_kernel(fd) ||
	    (!stream && (!endpoint->managed ||
			 (direction_of(carry) == RECEIVING && carry->flags & MSG_ERRQUEUE))))
		return NOT_CARRIED;
	if (stream && unlikely(carry->flags & ~USUAL_FLAGS || sends_control(carry)) &&
	    (result = heed_rare_flags(stream, fd, carry)))
		return result;
	if (stream && begin_leg_call(attempt->on_leg, stream, direction_of(carry)))
		return BLOCKING_KEEPS_REFERENCE;
	if (carry->call == CALL_SENDFILE)
		return carry_file(endpoint, fd, carry);
	faults_catch_in_thread();
	result = move_bytes(endpoint, fd, carry);
	faults_block_again();
	return result;
}

APART ssize_t carry_call(int fd, const struct carry *carry)
{
	struct leg_call on_leg;
	ssize_t result = -EBADF;

	on_leg.stream = NULL;
	/* At the first try, dup2() may have been between one socket and the next. */
	for (int tries = 0; tries < 2 && result == -EBADF; tries++)
		result = blocking_call(fd, move, &(struct attempt){carry, &on_leg});
	if (on_leg.stream)
		return make_leg_call(&on_leg, fd, carry);
	/* Closed by another thread since the wrapper looked; the kernel knows what it is now. */
	if (result == NOT_CARRIED || (result == -EBADF && descriptor_has_gone(fd)))
		return call_libc(fd, carry);
	return with_errno(result);
}

struct usual_call {
	enum direction direction;
	int flags;
	struct iovec part;
	struct leg_call *on_leg;
};

/* move(), cut down to a stream, one buffer and USUAL_FLAGS. NOT_CARRIED if that will not do. */
static ALWAYS_INLINE ssize_t move_usual(struct endpoint *endpoint, int fd, void *argument)
{
	const struct usual_call *call = argument;
	struct stream *stream = stream_of(endpoint);

	if (unlikely(!stream))
		return NOT_CARRIED;
	if (!endpoint->managed && begin_leg_call(call->on_leg, stream, call->direction))
		return BLOCKING_KEEPS_REFERENCE;
	if (unlikely(!guard.takes_faults))
		return NOT_CARRIED;

	const struct iovec part = call->part;
	struct io io = io_of(&part);
	return call->direction == SENDING ? blocking_send(endpoint, fd, &io, call->flags)
					  : blocking_recv(endpoint, fd, &io, call->flags);
}

static ALWAYS_INLINE ssize_t carry_buffer(int fd, struct iovec part, int flags, enum call call,
					  enum direction direction)
{
	ssize_t result = NOT_CARRIED;
	struct leg_call on_leg;

	on_leg.stream = NULL;
	if (likely(!(flags & ~USUAL_FLAGS) && io_is_simple(part.iov_base, part.iov_len) &&
		   !fork_memory_was_borrowed()))
		result = blocking_call(fd, move_usual,
				       &(struct usual_call){direction, flags, part, &on_leg});
	if (likely(result >= 0))
		return result;

	/* Whether so long a buffer can lie in the address space is for the kernel to say. */
	if (unlikely(part.iov_len >= ADDRESS_SPACE_BYTES) &&
	    (call == CALL_READ || call == CALL_WRITE)) {
		pin_for_call(fd, OPTION_UNKNOWN);
		return call_libc(fd, &(struct carry){call, .part = part});
	}

	const struct carry carry = {call, flags,
				    .part = {part.iov_base, size_min(part.iov_len, IO_LIMIT)}};
	if (on_leg.stream)
		return make_leg_call(&on_leg, fd, &carry);
	return result == NOT_CARRIED || result == -EBADF ? carry_call(fd, &carry)
							 : with_errno(result);
}

ssize_t carry_recv(int fd, void *buffer, size_t size, int flags, enum call call)
{
	return carry_buffer(fd, (struct iovec){buffer, size}, flags, call, RECEIVING);
}

ssize_t carry_send(int fd, const void *buffer, size_t size, int flags, enum call call)
{
	return carry_buffer(fd, (struct iovec){(void *)buffer, size}, flags, call, SENDING);
}

ssize_t carry_vector(int fd, const struct iovec *vector, int count, int flags, enum call call)
{
	struct msghdr message = {.msg_iov = (struct iovec *)vector, .msg_iovlen = (size_t)count};
	const struct carry carry = {call, flags & RWF_NOWAIT ? MSG_DONTWAIT : 0,
				    .part = {message.msg_iov, (size_t)count}, .message = &message,
				    .vector_flags = flags};

	if (flags & ~(RWF_NOWAIT | RWF_HIPRI | RWF_DSYNC | RWF_SYNC | RWF_APPEND))
		pin_for_call(fd, OPTION_RWF_FLAGS);
	/* A vector that is empty or impossible never reaches the socket. */
	if ((unsigned)count <= IOV_MAX &&
	    can_access(vector, (size_t)count * sizeof(*vector), false))
		for (int i = 0; i < count; i++)
			if (vector[i].iov_len)
				return carry_call(fd, &carry);
	return call_libc(fd, &carry);
}

/* TCP ignores an address, but the kernel refuses a bad one. */
static bool has_sound_name(const struct msghdr *message, enum call call)
{
	size_t length = size_min(message->msg_namelen, sizeof(struct sockaddr_storage));

	return !message->msg_name ||
	       ((int)message->msg_namelen >= 0 &&
		(call == CALL_RECVMSG || can_access(message->msg_name, length, false)));
}

ssize_t carry_message(int fd, const struct msghdr *message, int flags, enum call call)
{
	const struct carry carry = {call, flags, .message = (struct msghdr *)message};

	if (can_access(message, sizeof(*message), call == CALL_RECVMSG) &&
	    (size_t)message->msg_iovlen <= IOV_MAX && has_sound_name(message, call))
		return carry_call(fd, &carry);
	return call_libc(fd, &carry);
}

ssize_t carry_addressed(int fd, struct carry carry, const struct sockaddr *address,
			socklen_t *length)
{
	carry.part.iov_len = size_min(carry.part.iov_len, IO_LIMIT);
	carry.message = &(struct msghdr){.msg_name = (void *)address,
					 .msg_namelen = *length,
					 .msg_iov = &carry.part,
					 .msg_iovlen = 1};
	ssize_t result = carry_call(fd, &carry);
	if (result >= 0)
		*length = carry.message->msg_namelen;
	return result;
}
