/*
 * Whether a wait spins before it sleeps, and for how long.
 *
 * A spin that finds something is *worth* the CPU that a sleep and a wake-up cost on this machine,
 * measured as we go. Each thread keeps a *balance* of that worth against the time that it has spun.
 * When the balance runs out it *rests*: it sleeps at once for some waits, twice as many each time,
 * and then tries again. So spinning as a whole costs no more than it saves.
 *
 * A spin's *budget* is its worth. A thread that has just woken its peer has rests of its own and
 * twice the budget, because the answer cannot come before the peer is up. If it is also *busy*,
 * with hardly a pause between its waits, it gets the longest budget: two ends that both sleep get
 * back to both spinning only if one of them sits out a whole wake-up, however slow.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* For a transport: this thread has made a system call to wake a peer. */
void spin_note_woken_peer(void);

/* How long this wait may spin under the endpoints' `limit`. Unless 0, spin_record() follows. */
uint64_t spin_budget(uint64_t limit, bool is_busy);
void spin_record(uint64_t limit, uint64_t spent, bool has_found);

/* Around a sleep that may be measured: pass the first one's result to the second. */
uint64_t spin_begin_sleep(void);
void spin_end_sleep(uint64_t begun);
