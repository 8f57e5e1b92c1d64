/* Orders for `rspreload compare`, which chooses the processes itself. */
#pragma once

#include "command/proc.h"

/* For children that were forked while their parent got its order. */
#define MOST_SWEEPS 4

/* `rspreload off` counts as this many notices, so that a running `compare` can tell it came. */
#define NOTICES_OF_OFF (1 << 16)

#define HOST_IS_OFF "the whole host is turned off; run `rspreload on --host`"

/* Turns this process off or on, and no other. It says what fails. */
void order_switch(const struct listed_process *process, bool off);

/* Waits for the answers to the orders since the last call. Returns whether all were obeyed. */
bool order_finish(void);
