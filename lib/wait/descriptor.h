/* The table from descriptor numbers to endpoints. Call it inside a guard, except to peek. */
#pragma once

#include "wait/endpoint.h"

/* The kernel's default for fs.nr_open. Only the pages in use are ever resident. */
#define DESCRIPTOR_LIMIT (1 << 20)

extern struct endpoint *_Atomic descriptor_table[DESCRIPTOR_LIMIT];

/* A bit for each of the first 64 that is in the table, for select(). */
#define DESCRIPTOR_LOW_COUNT 64
extern _Atomic uint64_t descriptor_low_bits;

/* Whether `fd` is ours. The result may be stale and must not be followed. */
static inline struct endpoint *descriptor_peek(int fd)
{
	if ((unsigned)fd >= DESCRIPTOR_LIMIT)
		return NULL;
	return atomic_load_explicit(&descriptor_table[fd], memory_order_relaxed);
}

/* The endpoint with a reference for the caller, or NULL. */
MUST_CHECK static inline struct endpoint *descriptor_get(int fd)
{
	struct endpoint *endpoint;

	while (likely(endpoint = descriptor_peek(fd))) {
		if (unlikely(!endpoint_try_get(endpoint)))
			continue;
		/* It may have been freed and reused in between. Acquire pairs with the install. */
		if (likely(atomic_load_explicit(&descriptor_table[fd], memory_order_acquire) ==
			   endpoint))
			break;
		endpoint_put(endpoint);
	}
	return endpoint;
}

/* A hint, without a reference: whether `fd` is ours and managed. */
static inline bool descriptor_seems_managed(int fd)
{
	const struct endpoint *endpoint = descriptor_peek(fd);

	return endpoint && atomic_load_explicit(&endpoint->managed, memory_order_relaxed);
}

/* Makes the open `fd` name the endpoint, taking a reference of its own. 0 or -EMFILE. */
MUST_CHECK int descriptor_install(int fd, struct endpoint *endpoint);

/* Call just before `fd` is closed; the caller closes it. False if it was not ours. */
bool descriptor_remove(int fd);

/* Swaps the endpoint behind every descriptor of `from`, epoll registrations included. */
void descriptor_replace(struct endpoint *from, struct endpoint *to);

/* The lowest descriptor of ours that is at least `fd`, or -1. With `endpoint`, only one of its. */
int descriptor_next(int fd, const struct endpoint *endpoint);

/* Calls `visit` for each descriptor of ours, holding a reference. */
void descriptor_visit(void (*visit)(struct endpoint *endpoint, int fd));
