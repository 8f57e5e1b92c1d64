/* splice() is the kernel's. sendfile() to a lane passes a file's bytes through a buffer of ours. */
#include <limits.h>
#include <stdalign.h>
#include <sys/stat.h>

#include "base/pool.h"
#include "core/next.h"
#include "libc/carry.h"

#define BUFFER_BYTES ((size_t)64 * 1024 - POOL_ALIGNMENT)

/* After so many single bytes, a connection that still wants one stays on TCP. */
#define STAMP_TRIES 8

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

	LOOKED_UP struct endpoint *endpoint = lookup_begin(fd);
	return !endpoint || !endpoint->managed || stream_of(endpoint);
}

WRAPPER ssize_t splice(int from, off64_t *from_offset, int to, off64_t *to_offset, size_t size,
		       unsigned flags)
{
	if ((descriptor_peek(from) && !leave_to_kernel(from)) ||
	    (descriptor_peek(to) && !leave_to_kernel(to)))
		return with_errno(-EINVAL);
	return NEXT(splice)(from, from_offset, to, to_offset, size, flags);
}

struct copy {
	int from;
	off_t *offset;
	size_t limit;
	bool is_on_tcp;
};

/* While a send waits, another thread may close the file, and open another under its number. */
static bool is_same_file(int fd, struct stat *first)
{
	struct stat file;

	if (fstat(fd, &file))
		return false;
	if (!first->st_ino)
		*first = file;
	return file.st_ino == first->st_ino && file.st_dev == first->st_dev;
}

/* NOT_CARRIED if the file cannot be read like this. */
static ssize_t copy_file(struct endpoint *endpoint, int to, const struct copy *copy, char *bytes)
{
	off_t start = copy->offset ? *copy->offset : sys_call(SYS_lseek, copy->from, 0, SEEK_CUR);
	bool may_wait = copy->limit > BUFFER_BYTES && !endpoint->nonblocking, is_same = true;
	ssize_t done = 0, size = 0, sent = 0;
	struct stat file = {0};

	while (sent == size && (size_t)done < copy->limit && !(done && guard.interrupted)) {
		size = sys_call(SYS_pread64, copy->from, bytes,
				size_min(copy->limit - (size_t)done, BUFFER_BYTES), start + done);
		is_same = !may_wait || is_same_file(copy->from, &file);

		struct iovec part = {bytes, (size_t)size};
		struct io io = io_of(&part);

		sent = size > 0 && is_same
			       ? blocking_send(endpoint, to, &io, done ? MSG_NOSIGNAL : 0)
			       : 0;
		if (sent <= 0)
			break;
		done += sent;
	}
	if (!done)
		return size < 0 ? NOT_CARRIED : sent;
	if (copy->offset)
		*copy->offset = start + done;
	else if (is_same)
		sys_call(SYS_lseek, copy->from, start + done, SEEK_SET);
	return done;
}

/* As in the kernel, the socket stays open for the whole call, whatever becomes of its number. */
static ssize_t send_file(struct endpoint *endpoint, int to, void *argument)
{
	struct copy *copy = argument;

	copy->is_on_tcp = !endpoint->managed;
	if (copy->is_on_tcp || !endpoint_hold_open(endpoint))
		return NOT_CARRIED;

	struct buffer *buffer = pool_take(&buffer_pool);
	ssize_t result = buffer ? copy_file(endpoint, to, copy, buffer->bytes) : NOT_CARRIED;

	if (buffer)
		pool_give(&buffer_pool, buffer);
	endpoint_drop_open(endpoint);
	return result;
}

/* NOLINTBEGIN(misc-no-recursion): `tries` bounds it */

static ssize_t sendfile_ours(int to, int from, off_t *offset, size_t size, int tries);

/* On TCP, for a connection that has to see one of its own sends (stamps.h). */
static ssize_t send_byte_then_rest(int to, const struct copy *copy, int tries)
{
	off_t start = copy->offset ? *copy->offset : sys_call(SYS_lseek, copy->from, 0, SEEK_CUR);
	char byte;

	if (sys_call(SYS_pread64, copy->from, &byte, 1, start) != 1)
		return NEXT(sendfile)(to, copy->from, copy->offset, copy->limit);
	if (carry_send(to, &byte, 1, 0) != 1)
		return -1;
	if (copy->offset)
		++*copy->offset;
	else
		sys_call(SYS_lseek, copy->from, 1, SEEK_CUR);

	ssize_t rest = sendfile_ours(to, copy->from, copy->offset, copy->limit - 1, tries - 1);

	return rest > 0 ? rest + 1 : 1;
}

static void restore_cancel_state(void *state)
{
	pthread_setcancelstate(*(int *)state, NULL);
}

APART static ssize_t sendfile_ours(int to, int from, off_t *offset, size_t size, int tries)
{
	struct carry carry = {.direction = SENDING, .file_offset = offset, .file = from};
	struct copy copy = {from, offset, size_min(size, IO_LIMIT), false};
	ssize_t result = NOT_CARRIED;
	abandon_handler abandon;
	int cancel_state;

	if (!size || size > SSIZE_MAX)
		return NEXT(sendfile)(to, from, offset, size);
	/* Unlike send(), this is no cancellation point. */
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	on_abandon(&abandon, restore_cancel_state, &cancel_state);
	if (!carry_begin(to, &carry)) {
		result = carry_end(&carry, NEXT(sendfile)(to, from, offset, size));
	} else if (!offset || can_access(offset, sizeof(*offset), true)) {
		result = blocking_call(to, send_file, &copy);
		if (copy.is_on_tcp && tries)
			result = send_byte_then_rest(to, &copy, tries);
		else if (result != NOT_CARRIED)
			result = with_errno(result);
	}
	on_abandon_end(&abandon, true);
	if (result != NOT_CARRIED)
		return result;
	/* The kernel gives most of its errors for no bytes too, and these need cost no lane. */
	if (NEXT(sendfile)(to, from, offset, 0) < 0)
		return -1;
	return leave_to_kernel(to) ? NEXT(sendfile)(to, from, offset, size) : with_errno(-EINVAL);
}

/* NOLINTEND(misc-no-recursion) */

WRAPPER ssize_t sendfile(int to, int from, off_t *offset, size_t size)
{
	if (descriptor_peek(to))
		return sendfile_ours(to, from, offset, size, STAMP_TRIES);
	if (descriptor_peek(from) && !leave_to_kernel(from))
		return with_errno(-EINVAL);
	return NEXT(sendfile)(to, from, offset, size);
}
ALIAS(sendfile64, sendfile);
