/* A position in the caller's buffers, which moves on as bytes are copied. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/uio.h>

#include "base/sys.h"

/* The kernel takes an int at any address, and Python passes such. */
typedef int unaligned_int __attribute__((aligned(1)));

/* The kernel moves no more in one call. */
#define IO_LIMIT ((size_t)0x7ffff000)

#define SMALLEST_PAGE 4096

struct io {
	const struct iovec *part; /* the current buffer */
	size_t parts;		  /* buffers from `part` on */
	size_t offset;		  /* into `part` */
	size_t left;		  /* bytes still to move */
	bool has_faulted;	  /* a copy has failed, so no progress means -EFAULT */
};

/* True once the preload handles SIGSEGV and SIGBUS. Until then a bad address is a crash. */
extern _Atomic bool io_catches_faults;

bool io_copy_catching(void *to, const void *from, size_t size);
bool io_touch_pages(const void *start, size_t size, bool writes);

/* For that handler: if the fault is in such a copy, makes the copy fail and returns true. */
bool io_fail_copy(const void *address, void *context);

/* memcpy() to or from the program's memory. False at a fault. */
static inline bool io_copy(void *to, const void *from, size_t size)
{
	/* Relaxed: the thread that is about to copy has seen to the handler itself. */
	if (atomic_load_explicit(&io_catches_faults, memory_order_relaxed))
		return io_copy_catching(to, from, size);
	memcpy(to, from, size);
	return true;
}

/* Whether an array or structure of the program's can be read, and written if need be. */
static inline bool io_can_access(const void *start, size_t size, bool writes)
{
	uintptr_t first = (uintptr_t)start, stack = (uintptr_t)&first;

	/* Most are on the very page of the stack that we are using. */
	return ((first ^ stack) < SMALLEST_PAGE && size <= SMALLEST_PAGE - first % SMALLEST_PAGE) ||
	       io_touch_pages(start, size, writes);
}

/*
 * Checks the vector as the kernel does: 0, -EINVAL or -EFAULT. If only a buffer is NULL, `io` is
 * filled in all the same.
 */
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

/* These move `size` bytes, at most io->left. At a fault they return false, and `io` stays put. */
bool io_take_scattered(struct io *io, void *to, size_t size);
bool io_give_scattered(struct io *io, const void *from, size_t size);
void io_skip(struct io *io, size_t size);

static inline bool io_end_copy(struct io *io, size_t size, bool has_copied)
{
	if (unlikely(!has_copied)) {
		io->has_faulted = true;
		return false;
	}
	io->offset += size;
	io->left -= size;
	return true;
}

static inline bool io_take(struct io *io, void *to, size_t size)
{
	if (unlikely(size > io->part->iov_len - io->offset))
		return io_take_scattered(io, to, size);
	return io_end_copy(io, size, io_copy(to, (char *)io->part->iov_base + io->offset, size));
}

static inline bool io_give(struct io *io, const void *from, size_t size)
{
	if (unlikely(size > io->part->iov_len - io->offset))
		return io_give_scattered(io, from, size);
	return io_end_copy(io, size, io_copy((char *)io->part->iov_base + io->offset, from, size));
}

/* Describes the next `limit` bytes at most, in up to `capacity` buffers. Returns how many. */
size_t io_describe(const struct io *io, size_t limit, struct iovec *vector, size_t capacity);

static inline size_t size_min(size_t a, size_t b)
{
	return a < b ? a : b;
}
