/* sendfile() and splice(). On a managed socket the bytes pass through a buffer of ours. */
#include <limits.h>
#include <stdalign.h>

#include "base/clock.h"
#include "base/guard.h"
#include "base/pool.h"
#include "core/next.h"
#include "libc/carry.h"
#include "wait/descriptor.h"
#include "wait/waiter.h"

#define SPLICE_FLAGS (SPLICE_F_MOVE | SPLICE_F_NONBLOCK | SPLICE_F_MORE | SPLICE_F_GIFT)
#define BUFFER_BYTES ((size_t)64 * 1024 - POOL_ALIGNMENT)

struct buffer {
	char kept_by_pool[POOL_KEPT_BYTES];
	/* Some processors copy five times slower from the page cache to a few bytes past a line. */
	alignas(POOL_ALIGNMENT) char bytes[BUFFER_BYTES];
};

struct copy {
	int from, to;
	off_t *offset;
	size_t size;
	bool may_wait_for_pipe;
	char *bytes;
};

static struct pool buffer_pool = {.size = sizeof(struct buffer), .skips_zeroing = true};

static ssize_t with_buffer(ssize_t (*work)(struct copy *copy), struct copy copy)
{
	guard_enter();
	struct buffer *buffer = pool_take(&buffer_pool);
	guard_leave();
	if (!buffer)
		return with_errno(-ENOMEM);

	copy.bytes = buffer->bytes;
	ssize_t result = work(&copy);
	guard_enter();
	pool_give(&buffer_pool, buffer);
	guard_leave();
	return result;
}

/* sendfile() has errors of its own, most of which it gives for no bytes too. */
static ssize_t explain_unreadable(const struct copy *copy)
{
	int error = errno;

	if (NEXT(sendfile)(copy->to, copy->from, copy->offset, 0) < 0)
		return -1;
	return with_errno(error == EISDIR || error == ESPIPE ? -EINVAL : -error);
}

static ssize_t file_to_socket(struct copy *copy)
{
	off_t start = copy->offset ? *copy->offset : lseek(copy->from, 0, SEEK_CUR);
	ssize_t done = 0, size = 0, sent = 0;

	while (sent == size && (size_t)done < size_min(copy->size, INT_MAX)) {
		size = pread(copy->from, copy->bytes,
			     size_min(copy->size - (size_t)done, BUFFER_BYTES), start + done);
		sent = size > 0 ? carry_send(copy->to, copy->bytes, (size_t)size,
					     done ? MSG_NOSIGNAL : 0)
				: size;
		if (sent <= 0)
			break;
		done += sent;
	}
	if (!done)
		return size < 0 ? explain_unreadable(copy) : sent;
	if (copy->offset)
		*copy->offset = start + done;
	else
		lseek(copy->from, start + done, SEEK_SET);
	return done;
}

static bool may_wait_for(int pipe, unsigned flags)
{
	return !(flags & SPLICE_F_NONBLOCK) && !(sys_fcntl(pipe, F_GETFL, 0) & O_NONBLOCK);
}

static int await_pipe(const struct copy *copy, int pipe, short event)
{
	struct pollfd entry = {.fd = pipe, .events = event};
	int ready;
	bool restarts;

	do {
		guard_enter();
		ready = guarded_ppoll(&entry, 1, copy->may_wait_for_pipe ? FOREVER : 0, NULL);
		restarts = guard_leave();
	} while (ready == -EINTR && restarts);
	return (int)with_errno(ready ? ready : -EAGAIN);
}

/* Takes from the socket only what the pipe is sure to accept. */
static ssize_t socket_to_pipe(struct copy *copy)
{
	int queued = 0;

	if (await_pipe(copy, copy->to, POLLOUT) < 0)
		return -1;
	if (sys_poll_now(copy->to, 0) & POLLERR)
		return NEXT(write)(copy->to, "", 1);
	sys_call(SYS_ioctl, copy->to, FIONREAD, &queued);
	size_t room = queued ? PIPE_BUF : (size_t)sys_fcntl(copy->to, F_GETPIPE_SZ, 0);
	ssize_t size = carry_recv(copy->from, copy->bytes,
				  size_min(size_min(copy->size, room), BUFFER_BYTES), 0);
	return size > 0 ? NEXT(write)(copy->to, copy->bytes, (size_t)size) : size;
}

/* A pipe cannot be peeked at, but it can be copied into another. */
static ssize_t peek_at_pipe(int pipe, char *bytes, size_t limit)
{
	int twin[2] = {-1, -1};
	ssize_t size = sys_call(SYS_pipe2, twin, O_CLOEXEC);

	if (size < 0)
		return size;
	size = sys_call(SYS_tee, pipe, twin[1], limit, SPLICE_F_NONBLOCK);
	if (size > 0)
		size = sys_read(twin[0], bytes, (size_t)size);
	sys_close(twin[0]);
	sys_close(twin[1]);
	return size;
}

static ssize_t pipe_to_socket(struct copy *copy)
{
	if (await_pipe(copy, copy->from, POLLIN) < 0)
		return -1;
	ssize_t size = with_errno(
		peek_at_pipe(copy->from, copy->bytes, size_min(copy->size, BUFFER_BYTES)));
	if (size > 0)
		size = carry_send(copy->to, copy->bytes, (size_t)size, 0);
	if (size > 0)
		sys_read(copy->from, copy->bytes, (size_t)size);
	return size;
}

static bool is_pipe(int fd)
{
	return sys_fcntl(fd, F_GETPIPE_SZ, 0) > 0;
}

static bool is_open_for(int pipe, bool reading)
{
	return (sys_fcntl(pipe, F_GETFL, 0) & O_ACCMODE) != (reading ? O_WRONLY : O_RDONLY);
}

APART static ssize_t splice_ours(int from, int to, size_t size, unsigned flags)
{
	bool sends = descriptor_peek(to);
	int pipe = sends ? from : to;
	struct carry carry = {.direction = sends ? SENDING : RECEIVING};
	struct copy copy = {.from = from, .to = to, .size = size};

	if (!size || flags & ~(unsigned)SPLICE_FLAGS || !is_pipe(pipe) ||
	    !is_open_for(pipe, sends) || !carry_begin(sends ? to : from, &carry))
		return carry_end(&carry, NEXT(splice)(from, NULL, to, NULL, size, flags));
	copy.may_wait_for_pipe = may_wait_for(pipe, flags);
	return with_buffer(sends ? pipe_to_socket : socket_to_pipe, copy);
}

WRAPPER ssize_t splice(int from, off64_t *from_offset, int to, off64_t *to_offset, size_t size,
		       unsigned flags)
{
	if ((descriptor_peek(from) || descriptor_peek(to)) && !from_offset && !to_offset)
		return splice_ours(from, to, size, flags);
	return NEXT(splice)(from, from_offset, to, to_offset, size, flags);
}

APART static ssize_t sendfile_ours(int to, int from, off_t *offset, size_t size)
{
	struct carry carry = {.direction = SENDING};
	struct copy copy = {.from = from, .to = to, .offset = offset, .size = size};

	if (!size || !carry_begin(to, &carry))
		return carry_end(&carry, NEXT(sendfile)(to, from, offset, size));
	return with_buffer(file_to_socket, copy);
}

WRAPPER ssize_t sendfile(int to, int from, off_t *offset, size_t size)
{
	if (descriptor_peek(to))
		return sendfile_ours(to, from, offset, size);
	if (descriptor_peek(from) && !offset && is_pipe(to))
		return splice_ours(from, to, size, 0);
	return NEXT(sendfile)(to, from, offset, size);
}
ALIAS(sendfile64, sendfile);
