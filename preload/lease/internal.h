/* The inside of a lease, for the files of this folder. */
#pragma once

#include "base/clock.h"
#include "lease/lease.h"

/* Anybody who holds one of the connection's locks may set it. Its job has the lease advanced. */
struct lease_timer {
	struct job job;
	struct job *owner;
	/* Relaxed would do for both: the connection's locks order what they announce. */
	_Atomic bool is_set, has_run_out;
};

/* Changing a field takes both of the connection's locks, unless it is atomic. */
struct lease {
	uint64_t kept_by_pool;
	/* The lane carries the direction, and the machine has nothing to do until there is news. */
	bool rx_settled, tx_settled;
	bool rx_is_last; /* the peer has gone, and nothing comes before what the lane still has */
	bool stopped;
	struct machine machine;
	struct lease_terms terms;
	struct wishes wishes;	/* the connection's, with the lease's own reason to leave */
	enum reason own_reason; /* REASON_NONE while it has none */
	bool watches_leg;
	uint32_t watched_events;
	/* A brief lease leaves its leg to the program's own calls, until this runs out. */
	struct lease_timer watch_timer;
	bool puts_off_watch;

	_Atomic bool starved; /* a sender has found no room, and has not been told of any since */
	_Atomic uint64_t output_edges;
	uint32_t input_edges;
	uint64_t next_tuning; /* a count of bytes received; the receiving lock alone guards it */

	/* For a writer without room. */
	struct lease_timer stall_timer;
	_Atomic uint64_t stall_mark; /* how far its reader had got when the timer was set */
	_Atomic uint64_t patience;   /* and for how long it was set */
	uint64_t round_trip;	     /* of the leg, under a lossy lane */

	/* For a sender whose bytes have gone back to the leg; see lease_owes_tries(). */
	bool was_refused; /* the last send lacked room; the sending lock alone guards it */
	bool owes_tries;
	uint64_t tries_until;
	struct lease_timer try_timer; /* serves lease_mind_last_bytes() too */

	/* Once a second, while there is traffic or anything else to look after. */
	struct lease_timer tick_timer;
	unsigned ticks, quiet_ticks; /* the second since anything was sent */
	struct kept kept_at_tick;
	bool is_slow_to_end; /* a call has waited for its end across a tick */
	unsigned ticks_in_doubt;

	bool probes_lane;
};

/* timers.c */

void lease_timers_start(struct lease *lease);
void lease_timers_stop(struct lease *lease);
/* Whether the lease must go on for a sender, which the kernel would not tell of room. */
bool lease_owes_tries(struct lease *lease);
/* For a reader about to sleep: has it look again soon, if the kernel may not wake it. */
void lease_mind_last_bytes(struct lease *lease, size_t on_leg);
/* Does what the timers that have run out ask for. The machine must run afterwards. */
void lease_timers_run(struct lease *lease);
/* After the machine has run. */
void lease_review_leg(struct lease *lease);
void lease_set_tick(struct lease *lease);

static inline void lease_note_traffic(struct lease *lease)
{
	if (unlikely(!atomic_load_explicit(&lease->tick_timer.is_set, memory_order_relaxed)))
		lease_set_tick(lease);
}

/*
 * With the receiving lock. Lets the leg's buffer grow with use, as TCP's does. It cannot wait until
 * the lease leaves, since the reader may be stopped by then.
 */
void lease_tune_receive_buffer(struct lease *lease);

/* With either lock: a writer has found no room. */
void lease_mind_stall(struct lease *lease);
/* For a send that cannot wait. True if it should go on over the leg, and the lease now leaves. */
bool lease_overflows_at_once(struct lease *lease);
