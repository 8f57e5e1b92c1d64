/*
 * Heirs are other processes that may hold a socket of ours: a child that a spawn or a fork has
 * made, and any that it makes in turn. One that is killed tells nobody, so we look for them in
 * /proc.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "base/check.h"

struct heirs {
	uint64_t since;	 /* on the boot clock: no heir was started earlier */
	pid_t forker;	 /* but for this one, whose fork shared the socket; or 0 */
	uint64_t latest; /* clock_now() when the last may have been added */
};

struct heirs heirs_from_now(void);
void heirs_merge(struct heirs *heirs, const struct heirs *more);

/* These bracket a call that starts a child, during which it may not be there to find. */
void heirs_begin_spawn(void);
void heirs_end_spawn(void);
bool heirs_are_being_made(void);
struct heirs heirs_of_spawns_under_way(void);

/* Service thread only. True also where it cannot be known, or not cheaply just now. */
MUST_CHECK bool heirs_may_hold(const struct heirs *heirs, uint64_t inode);
