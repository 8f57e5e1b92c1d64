/*
 * Fixed-size objects without malloc(), which a signal handler may have interrupted. Memory never
 * leaves its pool, so a stale pointer still points at an object of the same type. Under ASan a free
 * object is poisoned, but for its first POOL_READABLE_BYTES, which lookups without a lock read.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/check.h"

/* Define one as `{.size = sizeof(...)}`. */
struct pool {
	size_t size;
	bool skips_zeroing;  /* for buffers */
	bool stays_readable; /* any member may be read through a stale pointer */
	void *free;
	char *fresh, *fresh_end;
};

/* The first POOL_KEPT_BYTES keep their last value, zero at first; the rest is zeroed. */
#define POOL_KEPT_BYTES 8
#define POOL_READABLE_BYTES 32
/* Every object starts on a cache line. */
#define POOL_ALIGNMENT 64

MUST_CHECK void *pool_take(struct pool *pool);
void pool_give(struct pool *pool, void *object);

/* Zeroed private pages, or NULL. Both keep errno. */
MUST_CHECK void *pages_take(size_t size);
void pages_give(void *pages, size_t size);
