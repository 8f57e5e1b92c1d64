/*
 * Memory of any size without malloc(), which the program may have replaced with one that takes no
 * lock. Safe on any thread, inside a guard. All of these keep errno.
 */
#pragma once

#include <stddef.h>

#include "base/check.h"

/* Zeroed, and aligned to a cache line; or NULL. */
MUST_CHECK void *heap_take(size_t size);

/* As realloc(), but what is added is zeroed. */
MUST_CHECK void *heap_resize(void *block, size_t size);

/* `block` may be NULL. */
void heap_give(void *block);

/*
 * Whether our thread may call libraries that use malloc(): it is a well-known one, or the program
 * has threads itself. Ask first before any thread of ours has started.
 */
bool malloc_is_thread_safe(void);
