/*
 * Obeys `rspreload off`, `on` and `reload` (status/orders.h). The command leaves its order and then
 * counts a knock in the ledger. A process without our thread has no lane, so it need not notice
 * before its next call on a socket. One with the thread is woken through a pipe, the knocker.
 *
 * Call these inside a guard, with no lock.
 */
#pragma once

#include "base/sys.h"
#include "core/status/ledger.h"

/*
 * `apply` fits the open connections to the rules and the order. It takes no hold of the thread. A
 * knock that changes neither says that a silent peer may now answer.
 */
void control_start(void (*apply)(bool have_changed));

/* For a new socket or connection: this also finds an order that came without a knock. */
void control_heed(void);

extern _Atomic uint32_t control_knocks_heard;

/* For every call that goes to TCP. Relaxed: the order itself is read by system calls. */
static inline void control_heed_knock(void)
{
	const _Atomic uint32_t *knocks = atomic_load_explicit(&ledger_knocks, memory_order_acquire);

	if (unlikely(atomic_load_explicit(knocks, memory_order_relaxed) !=
		     atomic_load_explicit(&control_knocks_heard, memory_order_relaxed)))
		control_heed();
}

/* Has our thread listen for orders until it goes. The caller has a hold, and may have locks. */
void control_watch(void);
