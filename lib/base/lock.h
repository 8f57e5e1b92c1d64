/* A futex mutex that a zeroed struct leaves unlocked, so that a forked child can start afresh. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/check.h"

enum {
	LOCK_FREE,
	LOCK_HELD,
	LOCK_CONTENDED,
};

struct lock {
	_Atomic uint32_t state;
};

/* Sleeps while *word is `expected`, at most until `deadline`. The word may be in shared memory. */
void futex_wait_until(_Atomic uint32_t *word, uint32_t expected, uint64_t deadline);
void futex_wake_all(_Atomic uint32_t *word);

void lock_acquire_contended(struct lock *lock);
void lock_wake_one(struct lock *lock);

MUST_CHECK static inline bool lock_try(struct lock *lock)
{
	uint32_t expected = LOCK_FREE;

	return atomic_compare_exchange_strong_explicit(&lock->state, &expected, LOCK_HELD,
						       memory_order_acquire, memory_order_relaxed);
}

static inline void lock_acquire(struct lock *lock)
{
	if (!lock_try(lock))
		lock_acquire_contended(lock);
}

static inline void lock_release(struct lock *lock)
{
	uint32_t state = atomic_exchange_explicit(&lock->state, LOCK_FREE, memory_order_release);

	INVARIANT(state != LOCK_FREE);
	if (state == LOCK_CONTENDED)
		lock_wake_one(lock);
}

/* By this thread or another. For INVARIANT(), and as a hint. */
static inline bool lock_is_held(const struct lock *lock)
{
	return lock->state != LOCK_FREE;
}

static inline void cpu_relax(void)
{
#if defined(__x86_64__)
	__builtin_ia32_pause();
#else
	__asm__ volatile("yield");
#endif
}
