/*
 * One direction of a shared-memory lane: a ring with one writer and one reader, in two processes.
 *
 * Positions count bytes since the start. Each side keeps its own position privately and only
 * publishes it, so what the peer writes can make a call fail, and never reach outside the ring.
 * Byte `p` is at offset (p - base) modulo the size. The writer moves `base` when it finds the ring
 * empty, so that small messages keep to one page and to the processor's cache.
 */
#pragma once

#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/io.h"

/* Processors fetch cache lines in pairs. */
#define RING_ALIGNMENT 128
#define RING_PAGE ((size_t)4096)

/* In shared memory. Each position is stored with release after the copy that it announces. */
struct ring_header {
	alignas(RING_ALIGNMENT) _Atomic uint64_t written;
	_Atomic uint64_t base;
	_Atomic uint64_t window; /* tells the reader when to wake the writer, and nothing more */
	/* For a reader that asks: when the writer last found the ring empty. */
	_Atomic uint64_t filled_at;
	/* What the writer had consumed of the other ring when it last wrote; or 0. Only a hint. */
	_Atomic uint64_t answered;
	alignas(RING_ALIGNMENT) _Atomic uint64_t consumed;
};

/* The private positions are atomic to be read under the owner's other lock; relaxed will do. */
struct ring_writer {
	struct ring_header *header;
	char *bytes;
	size_t size;   /* a power of two */
	size_t window; /* the most that may be unconsumed */
	uint64_t base;
	_Atomic uint64_t written, released;
	uint64_t written_at_release; /* when `released` was last seen to move */
	size_t touched;		     /* the bytes from this offset on are not resident */
};

struct ring_reader {
	struct ring_header *header;
	const char *bytes;
	size_t size;
	uint64_t arrived;
	unsigned small_batches; /* in a row; the owner zeroes it when the traffic is not one-way */
	uint64_t looked_at;
	_Atomic uint64_t base, consumed;
};

/* Each moves one piece, so that the peer can work on it meanwhile. A write may give -EPROTO. */
ssize_t ring_write(struct ring_writer *ring, struct io *io);
size_t ring_read(struct ring_reader *ring, struct io *io, bool discard);

/* Before reading: takes in the writer's position, unless `wanted` bytes are known to be there. */
bool ring_look(struct ring_reader *ring, size_t wanted);

/* Everything that is there, without consuming it. */
ssize_t ring_peek(struct ring_reader *ring, struct io *io, bool discard);

void ring_set_window(struct ring_writer *ring, size_t window);

/* Takes in the reader's position. False if that is impossible. */
bool ring_update_released(struct ring_writer *ring);

struct iovec ring_kept(const struct ring_writer *ring, uint64_t from);

/* Gives the pages of an empty ring back. False if it is not empty. */
bool ring_trim(struct ring_writer *ring);

/* As in TCP, a writer is woken only for a good share of the buffer. */
static inline bool ring_has_room(uint64_t window, uint64_t written, uint64_t consumed)
{
	return written - consumed <= window - window / 4;
}

static inline uint64_t ring_position(const _Atomic uint64_t *position)
{
	return atomic_load_explicit(position, memory_order_relaxed);
}

/* Asks for the next bytes along with the position that announces them, and not after it. */
static inline void ring_prefetch(const struct ring_reader *ring)
{
	uint64_t offset = ring_position(&ring->consumed) - ring_position(&ring->base);

	__builtin_prefetch(ring->bytes + (offset & (ring->size - 1)));
}
