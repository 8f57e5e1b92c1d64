#include "base/heap.h"

#include <stdint.h>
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
