/* Looking in /proc for other holders of a socket, since one that is killed tells nobody. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "base/check.h"

/* The processes that may have got a socket by a fork or a spawn. */
struct suspects {
	uint64_t since;	 /* on the boot clock: none was started earlier */
	pid_t forker;	 /* but for this one, whose fork shared the socket; or 0 */
	uint64_t latest; /* clock_now() when the last may have been added */
};

struct suspects suspects_from_now(void);
void suspects_merge(struct suspects *suspects, struct suspects more);

/* These bracket a call that starts a process, during which it may not be there to find. */
void spawn_begin(void);
void spawn_end(void);
bool spawn_is_under_way(void);
struct suspects suspects_of_spawns(void);
struct suspects suspects_of_fork(void);

/* Service thread only. True also where it cannot be known, or not cheaply just now. */
MUST_CHECK bool suspects_may_hold(const struct suspects *suspects, uint64_t inode);
