/* The table from descriptor numbers to endpoints. Call it inside a guard, except to peek. */
#pragma once

#include "base/private_table.h"
#include "wait/endpoint.h"

/* The kernel's default for fs.nr_open. */
#define DESCRIPTOR_LIMIT (1 << 20)
#define DESCRIPTORS_IN_BLOCK 1024

/* Blocks after the first are mapped when they are needed, since mlockall() counts every page. */
typedef struct endpoint *_Atomic descriptor_slot;
extern descriptor_slot descriptor_first_block[DESCRIPTORS_IN_BLOCK], descriptor_no_slot;
extern descriptor_slot *_Atomic descriptor_blocks[DESCRIPTOR_LIMIT / DESCRIPTORS_IN_BLOCK];

/* No entry above it has ever been used. */
extern _Atomic int descriptor_highest;

/* In the table while a descriptor closes, so that no call slips past the lane to the kernel. */
extern struct endpoint descriptor_closing;

static inline bool descriptor_table_is_used(void)
{
	return atomic_load_explicit(&descriptor_highest, memory_order_relaxed) >= 0;
}

/* descriptor_no_slot, which stays empty, if its block has never been needed. */
static inline descriptor_slot *descriptor_slot_of(int fd)
{
	if (likely((unsigned)fd < DESCRIPTORS_IN_BLOCK))
		return &descriptor_first_block[fd];
	descriptor_slot *block = (unsigned)fd < DESCRIPTOR_LIMIT
					 ? descriptor_blocks[(unsigned)fd / DESCRIPTORS_IN_BLOCK]
					 : NULL;
	return block ? &block[(unsigned)fd % DESCRIPTORS_IN_BLOCK] : &descriptor_no_slot;
}

/*
 * Whether `fd` is ours. The result may be stale and must not be followed. In the private table,
 * libibverbs calls our wrappers with numbers that name other files than the program's.
 */
static inline struct endpoint *descriptor_peek(int fd)
{
	struct endpoint *endpoint =
		atomic_load_explicit(descriptor_slot_of(fd), memory_order_relaxed);

	return endpoint && likely(thread_role != THREAD_PRIVATE) ? endpoint : NULL;
}

/* The endpoint with a reference for the caller, or NULL. */
MUST_CHECK static inline struct endpoint *descriptor_get(int fd)
{
	descriptor_slot *slot = descriptor_slot_of(fd);
	struct endpoint *endpoint;

	while (likely(endpoint = atomic_load_explicit(slot, memory_order_relaxed))) {
		if (likely(endpoint_try_get(endpoint))) {
			/* It may have been freed and reused. Acquire pairs with the install. */
			if (likely(atomic_load_explicit(slot, memory_order_acquire) == endpoint))
				return endpoint;
			endpoint_put(endpoint);
		} else if (endpoint == &descriptor_closing) {
			break;
		}
	}
	return NULL;
}

/* After a lookup has failed: whether the number is the kernel's again. */
bool descriptor_has_gone(int fd);

/* A hint, without a reference: whether `fd` is ours and managed. */
static inline bool descriptor_seems_managed(int fd)
{
	const struct endpoint *endpoint = descriptor_peek(fd);

	return endpoint && atomic_load_explicit(&endpoint->managed, memory_order_relaxed);
}

/* Makes the open `fd` name the endpoint, taking a reference of its own. 0 or an error. */
MUST_CHECK int descriptor_install(int fd, struct endpoint *endpoint);

/* Call just before `fd` is closed; the caller closes it. False if it was not ours. */
bool descriptor_remove(int fd);

/* The same, but calls on `fd` fail with EBADF until descriptor_end_close(). */
void descriptor_begin_close(int fd);
void descriptor_end_close(int fd);

/* Swaps the endpoint behind every descriptor of `from`, epoll registrations included. */
void descriptor_replace(struct endpoint *from, struct endpoint *to);

/* The lowest descriptor of ours that is at least `fd`, or -1. With `endpoint`, only one of its. */
int descriptor_next(int fd, const struct endpoint *endpoint);

/* Calls `visit` for each descriptor of ours, holding a reference. */
void descriptor_visit(void (*visit)(struct endpoint *endpoint, int fd));
