/*
 * What all the lanes of a process may take together. The program's limits were sized for the
 * program, so lanes get a small share of each. A cgroup's processes divide one share of its
 * memory. Safe from any thread, and under any lock.
 *
 * A charge is made in any case, and needs its refund. False means that it is past the share.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/check.h"

/* Our threads start only where a limit on tasks leaves so many free. */
#define BUDGET_FREE_TASKS 32

/* Whether RLIMIT_NPROC and the cgroup have tasks to spare. It reads several files. */
MUST_CHECK bool budget_allows_threads(void);

/* Whether RLIMIT_AS has this much to spare. */
MUST_CHECK bool budget_allows_mapping(size_t bytes);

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
