/* Orders for `rspreload compare` and `capture`, which choose the processes themselves. */
#pragma once

#include <stdint.h>

#include "command/process_list.h"

/* For children that were forked while their parent got its order. */
#define MOST_SWEEPS 4

/* To these processes and no others. It says what failed, and then returns false. */
bool order_switch(const struct process_list *processes, bool off);

/* What a process's status table shows of the orders that it has had. */
struct order_mark {
	uint64_t birth; /* 0 if it has no table */
	uint32_t notices;
};

struct order_mark order_mark_of(pid_t pid);

/* Whether somebody ran `rspreload off` for it in between, even if it was off already. */
bool order_off_came_between(struct order_mark before, struct order_mark after);

/* Two commands take turns at a status table, until the descriptor is closed or unlocked. */
void order_lock_table(int table);

/* Counts a notice there. With `awaits`, it gives the process's thread a while to read it. */
void order_notify(pid_t pid, int table, bool awaits);
