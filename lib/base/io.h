/* A position in the caller's buffers, which moves on as bytes are copied. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <string.h>
#include <sys/uio.h>

#include "base/sys.h"

/* The kernel moves no more in one call. */
#define IO_LIMIT ((size_t)0x7ffff000)

struct io {
	const struct iovec *part; /* the current buffer */
	size_t parts;		  /* buffers from `part` on */
	size_t offset;		  /* into `part` */
	size_t left;		  /* bytes still to move */
};

/* Checks the vector as the kernel does: 0, -EINVAL or -EFAULT. */
int io_init(struct io *io, const struct iovec *vector, size_t count);

/* Whether one buffer has bytes and needs no check, so that io_of() may stand for io_init(). */
static inline bool io_is_simple(const void *buffer, size_t size)
{
	return buffer && size - 1 < IO_LIMIT;
}

static inline struct io io_of(const struct iovec *part)
{
	return (struct io){.part = part, .parts = 1, .left = part->iov_len};
}

/* These move `size` bytes, which is at most io->left. */
void io_take_scattered(struct io *io, void *to, size_t size);
void io_give_scattered(struct io *io, const void *from, size_t size);
void io_skip(struct io *io, size_t size);

static inline void io_take(struct io *io, void *to, size_t size)
{
	if (unlikely(size > io->part->iov_len - io->offset)) {
		io_take_scattered(io, to, size);
		return;
	}
	memcpy(to, (const char *)io->part->iov_base + io->offset, size);
	io->offset += size;
	io->left -= size;
}

static inline void io_give(struct io *io, const void *from, size_t size)
{
	if (unlikely(size > io->part->iov_len - io->offset)) {
		io_give_scattered(io, from, size);
		return;
	}
	memcpy((char *)io->part->iov_base + io->offset, from, size);
	io->offset += size;
	io->left -= size;
}

/* Describes the next `limit` bytes at most, in up to `capacity` buffers. Returns how many. */
size_t io_describe(const struct io *io, size_t limit, struct iovec *vector, size_t capacity);

static inline size_t size_min(size_t a, size_t b)
{
	return a < b ? a : b;
}
