#include "base/heap.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "base/io.h"
#include "base/pool.h"

struct header {
	_Alignas(POOL_ALIGNMENT) uint64_t kept_by_pool;
	size_t size; /* with this header */
};

static struct pool pools[] = {
	{.size = 256}, {.size = 512}, {.size = 1024}, {.size = 2048}, {.size = 4096},
};

/* NULL for a block that has pages of its own. */
static struct pool *pool_for(size_t size)
{
	for (size_t i = 0; i < ARRAY_SIZE(pools); i++)
		if (size <= pools[i].size)
			return &pools[i];
	return NULL;
}

void *heap_take(size_t size)
{
	if (__builtin_add_overflow(size, sizeof(struct header), &size))
		return NULL;
	struct pool *pool = pool_for(size);
	struct header *header = pool ? pool_take(pool) : pages_take(size);

	if (!header)
		return NULL;
	header->size = size;
	return header + 1;
}

void *heap_resize(void *block, size_t size)
{
	void *resized = heap_take(size);

	if (resized && block) {
		const struct header *header = (struct header *)block - 1;

		memcpy(resized, block, size_min(size, header->size - sizeof(*header)));
		heap_give(block);
	}
	return resized;
}

void heap_give(void *block)
{
	if (!block)
		return;
	struct header *header = (struct header *)block - 1;
	struct pool *pool = pool_for(header->size);

	if (pool)
		pool_give(pool, header);
	else
		pages_give(header, header->size);
}

/* Each is NULL unless the process has it. tcmalloc and mimalloc define libc's inner names too. */
#define IF_PRESENT(name) __asm__(name) __attribute__((weak, visibility("default")))
void *malloc_of_libc(size_t size) IF_PRESENT("__libc_malloc");
void *calloc_of_libc(size_t count, size_t size) IF_PRESENT("__libc_calloc");
void sign_of_jemalloc(void) IF_PRESENT("mallctl");
void sign_of_sanitizer(void) IF_PRESENT("__sanitizer_get_allocated_size");
extern char has_one_thread IF_PRESENT("__libc_single_threaded");

bool malloc_is_thread_safe(void)
{
	static _Atomic int answer; /* 0 until it is known; the first caller's stands */

	/* A program that is not position-independent may have its own address for one of them. */
	if (!answer)
		answer = malloc == malloc_of_libc || calloc == calloc_of_libc || sign_of_jemalloc ||
					 sign_of_sanitizer || (&has_one_thread && !has_one_thread)
				 ? 1
				 : -1;
	return answer > 0;
}
