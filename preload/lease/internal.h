/* The inside of a lease, for the files of this folder. */
#pragma once

#include "core/policy.h"
#include "lease/lease.h"
#include "rsocket/flow.h"

/* A program that polls looks at the leg this often, since our thread may never get its core. */
#define EMPTY_CALLS_PER_LOOK 4096

/* TCP has sent a lost FIN again several times by then, so its sender must be stopped. */
#define FIN_TICKS 3

/* How long a queue's bytes have waited, in checks. */
struct age {
	uint64_t read_to; /* at the last check */
	uint64_t mark;	  /* `checks` have passed since the queue ended here */
	unsigned checks, idle_checks;
};

/* Changing a field takes both of the connection's locks, unless it says otherwise. */
struct lease {
	uint64_t kept_by_pool;
	struct flow flow;

	/* The lane carries the direction, and the machine has nothing to do until there is news. */
	bool rx_settled, tx_settled;
	bool sends_at_once; /* tx_settled, and not quiet */
	bool rx_is_last; /* the peer has gone, and nothing comes before what the lane still has */
	bool stopped, has_acknowledged;
	unsigned empty_calls; /* the receiving lock alone guards it */
	uint64_t next_tuning; /* a count of bytes received; likewise */
	size_t most_shown;    /* by FIONREAD, for which the leg has been given room; likewise */
	size_t call_bytes;    /* of a send that is not done yet; the sending lock alone guards it */

	struct machine machine;
	struct lease_terms terms;
	struct requests requests; /* the connection's, with the lease's own reason to leave */
	enum reason own_reason;	  /* REASON_NONE while it has none */

	bool watches_leg;
	uint32_t watched_events;

	/* Deadlines, or FOREVER. The earliest is the time of the connection's job. */
	uint64_t watch_at; /* until then, a brief lease leaves its leg to the program's own calls */
	uint64_t answer_at;	  /* from LEAVE or FOLLOW on, until the peer has had its time */
	_Atomic uint64_t tick_at; /* either lock may set it, and orders what it announces */
	bool has_waited, is_quiet;

	struct age unread_age, kept_age, backlog_age;

	/* The tick comes once a second, while there is traffic or anything else to look after. */
	unsigned ticks, quiet_ticks; /* the second since anything was sent */
	uint64_t sent_at_tick;
	bool is_slow_to_end; /* a call has waited for its end across a tick */
	unsigned ticks_in_doubt, ticks_without_fin;
	bool probes_lane;
};

/* It is to leave for a reason of its own, when its job next runs. */
void lease_give_up(struct lease *lease, enum reason reason);

/* timers.c */
void lease_timers_start(struct lease *lease);

/* Does what the timers that have run out ask for. The machine must run afterwards. */
void lease_timers_run(struct lease *lease);

/* After the machine has run. */
void lease_review_leg(struct lease *lease);

void lease_set_tick(struct lease *lease);

static inline void lease_note_traffic(struct lease *lease)
{
	if (unlikely(atomic_load_explicit(&lease->tick_at, memory_order_relaxed) == FOREVER))
		lease_set_tick(lease);
}

/*
 * With the receiving lock. Lets the leg's buffer grow with use, as TCP's does. It cannot wait until
 * the lease leaves, since the reader may be stopped by then.
 */
void lease_tune_receive_buffer(struct lease *lease);

/* age.c */
bool lease_has_room(struct lease *lease);

/* For a send that cannot wait, and was refused: true if it should try again. */
bool lease_finds_room(struct lease *lease, int flags);

/* With the receiving lock, for a call that found nothing: whether the machine should run. */
static inline bool lease_is_due_to_look(struct lease *lease)
{
	return unlikely(++lease->empty_calls % EMPTY_CALLS_PER_LOOK == 0);
}

/* The leg's unread bytes, before a run: any later one may lie past a switch not yet heard. */
static inline size_t lease_count_leg(const struct lease *lease)
{
	return machine_receives(&lease->machine) == OVER_LANE ? 0
							      : leg_unread(lease->terms.leg->fd);
}
