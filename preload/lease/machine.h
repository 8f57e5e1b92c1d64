/*
 * The switch machine: how a connection's bytes move to a lane, and back to its TCP leg.
 * tests/model/lease.pml has the same states and steps; docs/protocols/leases.md gives the reasons.
 *
 * Terms:
 *	kept       bytes that we wrote on the lane, and that the peer is not known to have consumed
 *	resend     to put the kept bytes on the leg, so that the leg alone carries the stream again
 *	skip       to drop from the leg those resent bytes that were consumed from the lane already
 *	leader     an end whose LEAVE was delivered before it heard one; it needs nothing more
 *	follower   an end that heard LEAVE; it resends from exactly where the leader stopped reading
 *	guard      SO_LINGER 0, so that if we die owing bytes the peer gets a reset
 *	heir       another holder of the socket, which knows only the leg
 *	released   the leg is all that an heir needs, now or when the peer next runs
 *	stranded   the peer has gone, and left unread bytes that nobody can resend
 *
 * Events: notes from the peer, the delivery of ours, a break of the lane, bytes or a hang-up on the
 * leg, and the connection's wishes. There is no timer, and no step waits for the peer to run.
 *
 * It knows nothing of threads or descriptors. Only machine.c and its steps (steps.h) change a
 * machine, with both of the connection's locks held.
 */
#pragma once

#include "core/status/reason.h"
#include "lease/leg.h"
#include "lease/resync.h"
#include "transport/lane.h"

/* What the connection asks for. The machine only reads them. */
struct wishes {
	/* No call of the program's is blocked on the leg alone. */
	bool may_switch_tx, may_switch_rx;
	enum reason leave; /* why to go back to the leg, or REASON_NONE */
	bool hands_over;   /* something that cannot see the lane may use the leg */
	bool forsakes;	   /* and this process will not read the lane any more */
	bool shut_write, shut_read;
	bool closed;
	bool shared; /* closed here, but perhaps not in another process */
};

enum course {
	COURSE_RUNNING,
	COURSE_LEAVING,	  /* LEAVE is told, and not yet delivered */
	COURSE_FOLLOWING, /* FOLLOW is told, and not yet delivered */
	COURSE_LEFT,	  /* it is settled from where we resend */
	COURSE_PEER_GONE, /* nothing more will come; the lane may hold the rest */
};

enum tx_state {
	TX_TCP,
	TX_SWITCHING, /* SWITCH is told, and the leg is so full that the lane has to wait */
	TX_LANE,
	TX_RESEND,
	TX_DONE, /* on the leg again */
};

enum rx_state {
	RX_TCP,
	RX_READY, /* READY is told; reading the leg up to the peer's SWITCH */
	RX_LANE,
	RX_SKIP, /* the leg repeats the lane, and has yet to catch up with the reader */
	RX_DONE, /* on the leg again */
};

/* Positions are the lane's, and offsets the leg's. */
struct machine {
	struct lane *lane;
	struct leg *leg;
	const struct wishes *wishes;

	enum course course;
	enum tx_state tx;
	enum rx_state rx;
	enum reason reason; /* why the lane is being given up */
	uint64_t changes;   /* counts steps, so that edge-triggered waiters get one for each */

	/* As at the last look. */
	uint32_t news;
	uint32_t leg_events; /* poll() bits */
	bool is_delivered;

	uint32_t told;
	bool saw_end; /* the peer has ended its stream in good order */
	bool cut;     /* the stream must end in ECONNRESET */

	uint64_t tx_start;	   /* the position of this lease's first byte */
	uint64_t tx_switch_offset; /* what SWITCH said */
	uint64_t backlog_mark; /* the offset that was acknowledged when the leg was found full */
	uint64_t resend_from;
	struct resync resync;
	size_t resync_left;
	bool sent_fin;
	bool resend_came_late; /* the peer died before it, and the program has been given a reset */

	uint64_t rx_start;
	bool reached_is_delivered;
	bool leads;
	uint64_t reported;	    /* the consumed position that a follower will resend from */
	uint64_t surely_reported;   /* the last of those that was delivered before any FOLLOW */
	uint64_t consumed_at_break; /* the peer can know of no later position */
	uint64_t next_on_leg;	    /* RX_SKIP: the position of the leg's next byte */
	uint64_t return_mark; /* the offset once the lane's unread bytes are back on the leg */
};

/* The three outlive the machine. */
void machine_start(struct machine *machine, struct lane *lane, struct leg *leg,
		   const struct wishes *wishes);

/* Looks at the leg and the lane, and takes every step that is possible. */
void machine_run(struct machine *machine);

/* A wish has changed in a way that the program can see, which is an edge. */
void machine_note_change(struct machine *machine);

void machine_reset(struct machine *machine, enum reason reason);

/* For a stranded machine, whose unread bytes have been copied to where their reader will look. */
void machine_drop_remainder(struct machine *machine);

/* A closed leg waits no longer for the peer's header, if the peer's kernel has all our bytes. */
void machine_stop_lingering(struct machine *machine);

bool machine_is_released(const struct machine *machine);
bool machine_is_stranded(const struct machine *machine);

/* A hand-over needs a header, which a peer that heard LEAVE, or missed REACHED, never sends. */
bool machine_may_wait_in_vain(const struct machine *machine);

/* The lane has no more use. machine_stop() then makes the leg a plain socket again. */
bool machine_is_finished(const struct machine *machine);
void machine_stop(struct machine *machine);

/* Whether the lane could break with no header on the leg to tell us, while that matters. */
bool machine_needs_probes(const struct machine *machine);

/* The epoll events of the leg at which it must run again. */
uint32_t machine_leg_interest(const struct machine *machine);

/* Bytes of the leg that come before the lane's; UINT64_MAX while the peer has not switched. */
uint64_t machine_tcp_left(const struct machine *machine);

/* The leg's unread bytes, before a run: any later one may lie past a switch not yet heard. */
size_t machine_count_leg(const struct machine *machine);

/* Whether the stream's next bytes are to be read from the lane. */
bool machine_reads_lane(const struct machine *machine);

/* Bytes that had arrived are on their way again, so an empty leg is not the end of the stream. */
bool machine_awaits_return(const struct machine *machine);

size_t machine_lane_unread(const struct machine *machine);

/* The kept bytes. */
struct kept {
	uint64_t from, to;
};

struct kept machine_kept(const struct machine *machine);

/* Bytes that have still to go back to the leg. */
size_t machine_unsent(const struct machine *machine);

static inline bool machine_heard(const struct machine *machine, enum lane_note note)
{
	return machine->news & LANE_HEARD(note);
}
