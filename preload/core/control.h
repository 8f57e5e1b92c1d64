/*
 * Obeys `rspreload off`, `on` and `reload` (status/orders.h). The command leaves its order and then
 * counts a notice in the status table. A process without our thread has no lane, so it need not
 * look before its next call on a socket. One with the thread is woken through a pipe.
 *
 * Call these inside a guard, with no lock.
 */
#pragma once

#include "base/sys.h"
#include "core/status/table.h"

/*
 * `apply` fits the open connections to the rules and the order. It takes no hold of the thread. A
 * notice that changes neither says that a silent peer may now answer.
 */
void control_start(void (*apply)(bool have_changed));

/* For a new socket or connection: this also finds an order that came without a notice. */
void control_heed(void);

extern _Atomic uint32_t control_notices_read;

/* For every call that goes to TCP. Relaxed: the order itself is read by system calls. */
static inline void control_heed_notice(void)
{
	const _Atomic uint32_t *notices =
		atomic_load_explicit(&status_notices, memory_order_acquire);

	if (unlikely(atomic_load_explicit(notices, memory_order_relaxed) !=
		     atomic_load_explicit(&control_notices_read, memory_order_relaxed)))
		control_heed();
}

/* Has our thread listen for orders until it goes. The caller has a hold, and may have locks. */
void control_watch(void);
