#include "base/lock.h"

#include <limits.h>
#include <linux/futex.h>

#include "base/clock.h"
#include "base/sys.h"

#define SPINS_BEFORE_SLEEP 64

void futex_wait_until(_Atomic uint32_t *word, uint32_t expected, uint64_t deadline)
{
	struct timespec timeout = clock_to_timespec(clock_until(deadline));

	sys_call(SYS_futex, word, FUTEX_WAIT, expected, deadline == FOREVER ? NULL : &timeout);
}

void futex_wake_all(_Atomic uint32_t *word)
{
	sys_call(SYS_futex, word, FUTEX_WAKE, INT_MAX);
}

void lock_acquire_contended(struct lock *lock)
{
	for (int spin = 0; spin < SPINS_BEFORE_SLEEP; spin++) {
		/* Relaxed: only a hint; lock_try() does the acquiring. */
		if (atomic_load_explicit(&lock->state, memory_order_relaxed) == LOCK_FREE &&
		    lock_try(lock))
			return;
		cpu_relax();
	}
	while (atomic_exchange_explicit(&lock->state, LOCK_CONTENDED, memory_order_acquire) !=
	       LOCK_FREE)
		sys_call(SYS_futex, &lock->state, FUTEX_WAIT_PRIVATE, LOCK_CONTENDED, NULL);
}

void lock_wake_one(struct lock *lock)
{
	sys_call(SYS_futex, &lock->state, FUTEX_WAKE_PRIVATE, 1);
}
