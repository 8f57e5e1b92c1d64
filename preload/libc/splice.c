/* splice() is the kernel's. sendfile() to a lane passes a file's bytes through a buffer of ours. */
#include <limits.h>
#include <stdalign.h>

#include "base/pool.h"
#include "core/next.h"
#include "libc/carry.h"

#define BUFFER_BYTES ((size_t)64 * 1024 - POOL_ALIGNMENT)

struct buffer {
	char kept_by_pool[POOL_KEPT_BYTES];
	/* Some processors copy five times slower from the page cache to a few bytes past a line. */
	alignas(POOL_ALIGNMENT) char bytes[BUFFER_BYTES];
};

static struct pool buffer_pool = {.size = sizeof(struct buffer), .skips_zeroing = true};

/* False for a direct connection, which has no TCP to go back to. */
static bool leave_to_kernel(int fd)
{
	pin_for_call(fd, OPTION_SPLICE);

	struct endpoint *endpoint = lookup_begin(fd);
	bool is_direct = endpoint && endpoint->managed && !stream_of(endpoint);
	if (endpoint)
		lookup_end(endpoint);
	return !is_direct;
}

WRAPPER ssize_t splice(int from, off64_t *from_offset, int to, off64_t *to_offset, size_t size,
		       unsigned flags)
{
	if ((descriptor_peek(from) && !leave_to_kernel(from)) ||
	    (descriptor_peek(to) && !leave_to_kernel(to)))
		return with_errno(-EINVAL);
	return NEXT(splice)(from, from_offset, to, to_offset, size, flags);
}

/* NOT_CARRIED if the file cannot be read like this. */
static ssize_t copy_file(int to, int from, off_t *offset, size_t limit, char *bytes)
{
	off_t start = offset ? *offset : sys_call(SYS_lseek, from, 0, SEEK_CUR);
	ssize_t done = 0, size = 0, sent = 0;

	while (sent == size && (size_t)done < limit) {
		size = sys_call(SYS_pread64, from, bytes,
				size_min(limit - (size_t)done, BUFFER_BYTES), start + done);
		sent = size > 0 ? carry_send(to, bytes, (size_t)size, done ? MSG_NOSIGNAL : 0) : 0;
		if (sent <= 0)
			break;
		done += sent;
	}
	if (!done)
		return size < 0 ? NOT_CARRIED : sent;
	if (offset)
		*offset = start + done;
	else
		sys_call(SYS_lseek, from, start + done, SEEK_SET);
	return done;
}

struct copy {
	struct buffer *buffer;
	int cancel_state;
};

static void end_copy(void *argument)
{
	const struct copy *copy = argument;

	guard_enter();
	if (copy->buffer)
		pool_give(&buffer_pool, copy->buffer);
	pthread_setcancelstate(copy->cancel_state, NULL);
	guard_leave();
}

APART static ssize_t sendfile_ours(int to, int from, off_t *offset, size_t size)
{
	struct carry carry = {.direction = SENDING};
	struct copy copy = {0};
	ssize_t result = NOT_CARRIED;
	abandon_handler abandon;

	if (!size || size > SSIZE_MAX)
		return NEXT(sendfile)(to, from, offset, size);
	/* Unlike send(), this is no cancellation point. */
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &copy.cancel_state);
	on_abandon(&abandon, end_copy, &copy);
	if (!carry_begin(to, &carry)) {
		result = carry_end(&carry, NEXT(sendfile)(to, from, offset, size));
	} else if (!offset || can_access(offset, sizeof(*offset), true)) {
		guard_enter();
		copy.buffer = pool_take(&buffer_pool);
		guard_leave();
	}
	if (copy.buffer)
		result = copy_file(to, from, offset, size_min(size, IO_LIMIT), copy.buffer->bytes);
	on_abandon_end(&abandon, true);
	if (result != NOT_CARRIED)
		return result;
	/* The kernel gives most of its errors for no bytes too, and these need cost no lane. */
	if (NEXT(sendfile)(to, from, offset, 0) < 0)
		return -1;
	return leave_to_kernel(to) ? NEXT(sendfile)(to, from, offset, size) : with_errno(-EINVAL);
}

WRAPPER ssize_t sendfile(int to, int from, off_t *offset, size_t size)
{
	if (descriptor_peek(to))
		return sendfile_ours(to, from, offset, size);
	if (descriptor_peek(from) && !leave_to_kernel(from))
		return with_errno(-EINVAL);
	return NEXT(sendfile)(to, from, offset, size);
}
ALIAS(sendfile64, sendfile);
