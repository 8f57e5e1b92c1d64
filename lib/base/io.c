#include "base/io.h"

#include <limits.h>

int io_init(struct io *io, const struct iovec *vector, size_t count)
{
	size_t total = 0;

	if (count > IOV_MAX)
		return -EINVAL;
	if (count && !vector)
		return -EFAULT;
	for (size_t i = 0; i < count; i++) {
		if (vector[i].iov_len > SSIZE_MAX)
			return -EINVAL;
		if (vector[i].iov_len && !vector[i].iov_base)
			return -EFAULT;
		total = size_min(total + vector[i].iov_len, IO_LIMIT);
	}
	*io = (struct io){.part = vector, .parts = count, .left = total};
	return 0;
}

/* Steps over the next contiguous run of at most `limit` bytes, and returns it. */
static struct iovec next_run(struct io *io, size_t limit)
{
	while (io->offset == io->part->iov_len) {
		io->part++;
		io->parts--;
		io->offset = 0;
	}
	struct iovec run = {(char *)io->part->iov_base + io->offset,
			    size_min(limit, io->part->iov_len - io->offset)};
	io->offset += run.iov_len;
	io->left -= run.iov_len;
	return run;
}

void io_take_scattered(struct io *io, void *to, size_t size)
{
	for (size_t done = 0; done < size;) {
		struct iovec run = next_run(io, size - done);

		memcpy((char *)to + done, run.iov_base, run.iov_len);
		done += run.iov_len;
	}
}

void io_give_scattered(struct io *io, const void *from, size_t size)
{
	for (size_t done = 0; done < size;) {
		struct iovec run = next_run(io, size - done);

		memcpy(run.iov_base, (const char *)from + done, run.iov_len);
		done += run.iov_len;
	}
}

void io_skip(struct io *io, size_t size)
{
	while (size)
		size -= next_run(io, size).iov_len;
}

size_t io_describe(const struct io *io, size_t limit, struct iovec *vector, size_t capacity)
{
	struct io rest = *io;
	size_t count = 0;

	for (limit = size_min(limit, io->left); limit && count < capacity; count++) {
		vector[count] = next_run(&rest, limit);
		limit -= vector[count].iov_len;
	}
	return count;
}
