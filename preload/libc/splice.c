/* splice() is the kernel's. sendfile() to a lane passes a file's bytes through a buffer of ours. */
#include <limits.h>
#include <stdalign.h>
#include <sys/stat.h>

#include "base/pool.h"
#include "core/next.h"
#include "libc/carry.h"
#include "peer/syn_secret.h"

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
static ssize_t copy_file(struct endpoint *endpoint, int to, const struct carry *carry, char *bytes)
{
	off_t *offset = carry->file_offset;
	off_t start = offset ? *offset : sys_call(SYS_lseek, carry->file, 0, SEEK_CUR);
	size_t limit = size_min(carry->part.iov_len, IO_LIMIT);
	bool may_wait = limit > BUFFER_BYTES && !endpoint->nonblocking, is_same = true;
	ssize_t done = 0, size = 0, sent = 0;
	struct stat file = {0};

	while (sent == size && (size_t)done < limit && !(done && guard.interrupted)) {
		size = sys_call(SYS_pread64, carry->file, bytes,
				size_min(limit - (size_t)done, BUFFER_BYTES), start + done);
		is_same = !may_wait || is_same_file(carry->file, &file);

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
	if (offset)
		*offset = start + done;
	else if (is_same)
		sys_call(SYS_lseek, carry->file, start + done, SEEK_SET);
	return done;
}

/* As in the kernel, the socket stays open for the whole call, whatever becomes of its number. */
ssize_t carry_file(struct endpoint *endpoint, int fd, const struct carry *carry)
{
	if (!endpoint_hold_open(endpoint))
		return -EBADF;

	struct buffer *buffer = pool_take(&buffer_pool);
	ssize_t result = buffer ? copy_file(endpoint, fd, carry, buffer->bytes) : NOT_CARRIED;

	if (buffer)
		pool_give(&buffer_pool, buffer);
	endpoint_drop_open(endpoint);
	if (result != NOT_CARRIED)
		return result;
	/* The kernel gives most of its errors for no bytes too, and these need cost no lane. */
	result = sys_call(SYS_sendfile, fd, carry->file, carry->file_offset, 0);
	if (result < 0)
		return result;
	return leave_to_kernel(fd) ? NOT_CARRIED : -EINVAL;
}

static bool wants_stamp(int fd)
{
	LOOKED_UP struct endpoint *endpoint = lookup_begin(fd);

	return stream_of(endpoint) && !endpoint->managed &&
	       syn_secret_wants_send(stream_syn_secret(stream_of(endpoint)));
}

/* sendfile() can take no stamp (stamps.h), so while one is wanted single bytes go by send(). */
static ssize_t send_file(int to, int from, off_t *offset, size_t size)
{
	ssize_t done = 0, rest = 0;
	char byte;

	for (; (size_t)done < size && wants_stamp(to); done++) {
		off_t at = offset ? *offset : sys_call(SYS_lseek, from, 0, SEEK_CUR);

		if (done == STAMP_TRIES)
			leave_to_kernel(to);
		if (done == STAMP_TRIES || sys_call(SYS_pread64, from, &byte, 1, at) != 1)
			break;
		if (send(to, &byte, 1, 0) != 1)
			return done ? done : -1;
		if (offset)
			++*offset;
		else
			sys_call(SYS_lseek, from, 1, SEEK_CUR);
	}
	if ((size_t)done < size)
		rest = carry_call(to, &(struct carry){CALL_SENDFILE,
						      .part = {NULL, size - (size_t)done},
						      .file = from, .file_offset = offset});
	return done && rest < 0 ? done : done + rest;
}

static void restore_cancel_state(void *state)
{
	pthread_setcancelstate(*(int *)state, NULL);
}

/* Unlike send(), this is no cancellation point. */
APART static ssize_t sendfile_ours(int to, int from, off_t *offset, size_t size)
{
	abandon_handler abandon;
	int cancel_state;

	if ((ssize_t)size <= 0)
		return NEXT(sendfile)(to, from, offset, size);
	if (offset && !can_access(offset, sizeof(*offset), true))
		return with_errno(-EFAULT);
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	on_abandon(&abandon, restore_cancel_state, &cancel_state);
	ssize_t result = send_file(to, from, offset, size);
	on_abandon_end(&abandon, true);
	return result;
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
