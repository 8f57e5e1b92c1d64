/*
 * What all the lanes of a process may take together. The program's limits were sized for the
 * program, so lanes get a small share of each. Safe from any thread, and under any lock.
 *
 * A charge is made in any case, and needs its refund. False means that it is past the share.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/check.h"

/* Whether RLIMIT_AS has room for our thread, with the arena that malloc() reserves for it. */
MUST_CHECK bool budget_allows_thread(void);

/* Whether address space is limited at all, so that small rings go further. */
bool budget_is_tight(void);

/* A lane that maps `bytes` and touches a few pages. Reads the limits anew. */
MUST_CHECK bool budget_charge_lane(size_t bytes);
void budget_refund_lane(size_t bytes);

/* Whether the lanes that exist would be past their share of this much address space. */
bool budget_exceeds(size_t limit);

/* More resident memory for a lane. */
MUST_CHECK bool budget_charge_memory(size_t bytes);
void budget_refund_memory(size_t bytes);
