/* The public calls that move bytes. */
#include <limits.h>
#include <rdma/rsocket.h>

#include "rsocket/calls/calls.h"
#include "rsocket/datagram/datagram.h"

struct transfer {
	struct msghdr *message;
	int flags;
};

struct buffer_call {
	struct iovec part;
	int flags;
};

static ssize_t run_send(struct endpoint *endpoint, int fd, void *argument)
{
	const struct transfer *call = argument;
	struct io io;

	if (unlikely(!is_stream(endpoint)))
		return is_datagram(endpoint)
			       ? datagram_send(endpoint, fd, call->message, call->flags)
			       : -ENOTSOCK;

	int error = io_init(&io, call->message->msg_iov, call->message->msg_iovlen);
	return error ? error : blocking_send(endpoint, fd, &io, call->flags);
}

static ssize_t run_recv(struct endpoint *endpoint, int fd, void *argument)
{
	const struct transfer *call = argument;
	struct msghdr *message = call->message;
	struct io io;

	if (unlikely(!is_stream(endpoint)))
		return is_datagram(endpoint) ? datagram_recv(endpoint, fd, message, call->flags)
					     : -ENOTSOCK;
	if (unlikely(call->flags & MSG_ERRQUEUE))
		return -EAGAIN;

	ssize_t result = io_init(&io, message->msg_iov, message->msg_iovlen);
	if (!result)
		result = blocking_recv(endpoint, fd, &io, call->flags);
	if (result >= 0)
		message->msg_namelen = message->msg_controllen = message->msg_flags = 0;
	return result;
}

/* Unlike a recv, a read into no room returns at once, and takes no datagram. */
static ssize_t run_read(struct endpoint *endpoint, int fd, void *argument)
{
	const struct msghdr *message = ((const struct transfer *)argument)->message;
	struct io io;
	int error = io_init(&io, message->msg_iov, message->msg_iovlen);

	return error || !io.left ? error : run_recv(endpoint, fd, argument);
}

static ssize_t transfer(int fd, ssize_t (*run)(struct endpoint *endpoint, int fd, void *argument),
			struct msghdr *message, int flags)
{
	if (unlikely(!message || message->msg_iovlen > IOV_MAX))
		return with_errno(message ? -EMSGSIZE : -EFAULT);
	return public_call(fd, run, &(struct transfer){message, flags});
}

ssize_t rsendmsg(int fd, const struct msghdr *message, int flags)
{
	return transfer(fd, run_send, (struct msghdr *)message, flags);
}

ssize_t rsendto(int fd, const void *buffer, size_t size, int flags, const struct sockaddr *address,
		socklen_t length)
{
	struct iovec part = {(void *)buffer, size};
	struct msghdr message = {(void *)address, length, .msg_iov = &part, .msg_iovlen = 1};

	return transfer(fd, run_send, &message, flags);
}

/* blocking_send(), with a direct call, which lets the compiler make one function of it all. */
static ALWAYS_INLINE ssize_t send_buffer(struct endpoint *endpoint, int fd, void *argument)
{
	const struct buffer_call *call = argument;
	struct io io = io_of(&call->part);

	if (unlikely(!is_stream(endpoint)))
		return -ENOTSOCK;
	ssize_t result = rsocket_send(endpoint, &io, call->flags);
	return likely(!io.left) ? result
				: blocking_send_rest(endpoint, fd, &io, call->flags, result);
}

/* The usual call needs no message, and no look at its vector. */
ssize_t rsend(int fd, const void *buffer, size_t size, int flags)
{
	struct buffer_call call = {{(void *)buffer, size}, flags & ~IO_KEEP_ERROR};
	ssize_t result = likely(io_is_simple(buffer, size)) ? blocking_call(fd, send_buffer, &call)
							    : -ENOTSOCK;

	return likely(result != -ENOTSOCK)
		       ? with_errno(result)
		       : rsendto(fd, call.part.iov_base, call.part.iov_len, call.flags, NULL, 0);
}

ssize_t rwrite(int fd, const void *buffer, size_t size)
{
	return rsend(fd, buffer, size, 0);
}

ssize_t rrecvmsg(int fd, struct msghdr *message, int flags)
{
	return transfer(fd, run_recv, message, flags);
}

ssize_t rrecvfrom(int fd, void *buffer, size_t size, int flags, struct sockaddr *address,
		  socklen_t *length)
{
	struct iovec part = {buffer, size};
	struct msghdr message = {.msg_name = address, .msg_iov = &part, .msg_iovlen = 1};

	if (address && (!length || (int)*length < 0))
		return with_errno(length ? -EINVAL : -EFAULT);
	if (address)
		message.msg_namelen = *length;

	ssize_t result = transfer(fd, run_recv, &message, flags);
	if (address && result >= 0)
		*length = message.msg_namelen;
	return result;
}

static ALWAYS_INLINE ssize_t recv_buffer(struct endpoint *endpoint, int fd, void *argument)
{
	const struct buffer_call *call = argument;
	struct io io = io_of(&call->part);

	return likely(is_stream(endpoint)) ? blocking_recv(endpoint, fd, &io, call->flags)
					   : -ENOTSOCK;
}

ssize_t rrecv(int fd, void *buffer, size_t size, int flags)
{
	struct buffer_call call = {{buffer, size}, flags};
	bool is_usual = io_is_simple(buffer, size) && !(flags & MSG_ERRQUEUE);
	ssize_t result = likely(is_usual) ? blocking_call(fd, recv_buffer, &call) : -ENOTSOCK;

	return likely(result != -ENOTSOCK) ? with_errno(result)
					   : rrecvfrom(fd, buffer, size, flags, NULL, NULL);
}

ssize_t rread(int fd, void *buffer, size_t size)
{
	return size ? rrecv(fd, buffer, size, 0) : rreadv(fd, NULL, 0);
}

static ssize_t transfer_vector(int fd,
			       ssize_t (*run)(struct endpoint *endpoint, int fd, void *argument),
			       const struct iovec *vector, int count)
{
	struct msghdr message = {.msg_iov = (struct iovec *)vector, .msg_iovlen = count};

	if (count < 0 || count > IOV_MAX)
		return with_errno(-EINVAL);
	return transfer(fd, run, &message, 0);
}

ssize_t rwritev(int fd, const struct iovec *vector, int count)
{
	return transfer_vector(fd, run_send, vector, count);
}

ssize_t rreadv(int fd, const struct iovec *vector, int count)
{
	return transfer_vector(fd, run_read, vector, count);
}
