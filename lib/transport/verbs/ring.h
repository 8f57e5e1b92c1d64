/*
 * Where the bytes of one direction of a stream lie in registered memory. A ring can grow once: the
 * positions from `grown_from` on lie in a larger area, and no byte ever moves.
 */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#include "base/io.h"

struct area {
	char *bytes;
	uint32_t size; /* a power of two, for a ring */
	uint32_t local_key, remote_key;
};

/* Pages that are registered with a lane's protection domain. */
struct region {
	struct area area;
	struct ibv_mr *registration;
};

struct ring {
	struct area first;
	struct region grown;
	/* Its release and acquire publish `grown` to a reader that holds no lock. */
	_Atomic uint64_t grown_from;
	uint32_t capacity; /* of the newest area */
	uint32_t wanted;   /* the size to grow to, once that has been asked for */
	bool has_tried_to_grow;
};

static inline void ring_init(struct ring *ring, struct area area)
{
	*ring = (struct ring){.first = area, .grown_from = UINT64_MAX, .capacity = area.size};
}

/* Starts to use `grown`. `from` must be past every position that is in use, or promised. */
static inline void ring_grow(struct ring *ring, uint64_t from)
{
	ring->capacity = ring->grown.area.size;
	atomic_store_explicit(&ring->grown_from, from, memory_order_release);
}

/* The contiguous memory from a position on. */
static inline struct area ring_run(const struct ring *ring, uint64_t position)
{
	uint64_t from = atomic_load_explicit(&ring->grown_from, memory_order_acquire);
	struct area run = position < from ? ring->first : ring->grown.area;
	uint32_t offset = (uint32_t)(position < from ? position : position - from) & (run.size - 1);

	run.bytes += offset;
	run.size -= offset;
	if (position < from)
		run.size = (uint32_t)size_min(run.size, from - position);
	return run;
}
