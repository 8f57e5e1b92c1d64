#include "base/pool.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

#include "base/fork.h"
#include "base/io.h"
#include "base/lock.h"

/* Without ASan its macros do nothing. Clang has the header only with its sanitizers installed. */
#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, size) ((void)(start), (void)(size))
#define ASAN_UNPOISON_MEMORY_REGION(start, size) ((void)(start), (void)(size))
#endif

/* The leak checker does not look for pointers in memory that we map ourselves. */
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#define SHOW_TO_LEAK_CHECKER(start, size) __lsan_register_root_region(start, size)
#else
#define SHOW_TO_LEAK_CHECKER(start, size) ((void)(start), (void)(size))
#endif

/* Small, since mlockall() pins a slab whole. */
#define OBJECTS_IN_SLAB 64
#define LARGEST_SLAB ((size_t)128 * 1024)

/* Guards every pool. Nothing is locked under it. */
static struct lock pools_lock;

void *pages_take(size_t size)
{
	int saved_errno = errno;
	void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	errno = saved_errno;
	return pages == MAP_FAILED ? NULL : pages;
}

void pages_give(void *pages, size_t size)
{
	if (pages)
		munmap(pages, size);
}

static void **next_free(void *object)
{
	return (void **)((char *)object + POOL_KEPT_BYTES);
}

static void poison(const struct pool *pool, void *object)
{
	if (!pool->stays_readable)
		ASAN_POISON_MEMORY_REGION((char *)object + POOL_READABLE_BYTES,
					  pool->size - POOL_READABLE_BYTES);
}

static void *carve(struct pool *pool)
{
	size_t stride = (pool->size + POOL_ALIGNMENT - 1) / POOL_ALIGNMENT * POOL_ALIGNMENT;

	INVARIANT(pool->size >= POOL_READABLE_BYTES && stride <= LARGEST_SLAB);
	if ((size_t)(pool->fresh_end - pool->fresh) < stride) {
		size_t bytes = size_min(OBJECTS_IN_SLAB * stride, LARGEST_SLAB);
		char *slab = pages_take(bytes);

		if (!slab)
			return NULL;
		ASAN_POISON_MEMORY_REGION(slab, bytes);
		SHOW_TO_LEAK_CHECKER(slab, bytes);
		pool->fresh = slab;
		pool->fresh_end = slab + bytes;
	}
	pool->fresh += stride;
	return pool->fresh - stride;
}

void *pool_take(struct pool *pool)
{
	lock_acquire(&pools_lock);
	void *object = pool->free;
	if (object)
		pool->free = *next_free(object);
	else
		object = carve(pool);
	lock_release(&pools_lock);
	if (!object)
		return NULL;
	ASAN_UNPOISON_MEMORY_REGION(object, pool->size);
	if (!pool->skips_zeroing)
		memset((char *)object + POOL_KEPT_BYTES, 0, pool->size - POOL_KEPT_BYTES);
	return object;
}

void pool_give(struct pool *pool, void *object)
{
	poison(pool, object);
	lock_acquire(&pools_lock);
	INVARIANT(object != pool->free);
	*next_free(object) = pool->free;
	pool->free = object;
	lock_release(&pools_lock);
}

__attribute__((constructor)) static void register_fork_hooks(void)
{
	fork_register(FORK_POOLS, (struct fork_hooks){.lock = &pools_lock});
}
