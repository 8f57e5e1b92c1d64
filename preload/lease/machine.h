/*
 * The state machine of a connection that has a lane: switching, hand-back, fail-over and ending.
 * tests/model/stream.pml has the same states and steps; docs/protocols.md gives the reasons.
 *
 * It knows a lane and a TCP leg, and nothing of threads or descriptors. The stream calls it with
 * both of its locks held.
 */
#pragma once

#include "core/status/reason.h"
#include "lease/leg.h"
#include "lease/resync.h"
#include "transport/lane.h"

enum course {
	COURSE_RUNNING,
	COURSE_LEAVING,	  /* we have told LEAVE, and wait for the peer's */
	COURSE_LEFT,	  /* both know what the other consumed */
	COURSE_FAILED,	  /* the lane broke first */
	COURSE_PEER_GONE, /* nothing more will come; the lane may hold the rest */
};

enum tx_state {
	TX_TCP,
	TX_SWITCHING, /* SWITCH is told; no byte goes anywhere until the peer has it */
	TX_LANE,
	TX_RESEND, /* kept bytes go to the leg */
	TX_DONE,   /* on TCP for good */
};

enum rx_state {
	RX_TCP,
	RX_READY, /* READY is told; reading the leg up to the peer's SWITCH */
	RX_LANE,
	RX_SKIP, /* dropping resent bytes that were consumed already */
	RX_DONE, /* on TCP for good */
};

struct machine {
	struct lane *lane;
	int leg;
	bool connected_here;
	/* Bytes that the program has moved on the leg. Blind calls add to them without a lock. */
	_Atomic uint64_t tcp_sent, tcp_received;

	/* What the stream asks for. */
	bool may_switch_tx, may_switch_rx; /* no blind call is in that direction */
	bool wants_leave;
	bool shut_write, shut_read;
	bool closed;
	bool shared; /* closed here, but perhaps not in another process */

	enum course course;
	enum tx_state tx;
	enum rx_state rx;
	enum reason reason; /* why the lane is being given up */
	uint32_t news;	    /* as last acted on */
	uint32_t told;
	uint32_t leg_events; /* poll() bits, as last seen */
	bool backlogged;     /* the leg is so full that the lane has to wait */
	bool saw_end;	     /* the peer has ended its stream in good order */
	bool cut;	     /* the stream must end in ECONNRESET */
	int error;	     /* to be reported once */
	uint64_t tx_switch_offset;
	uint64_t left_at; /* what our LEAVE said */
	uint64_t resend_from, skip;
	uint64_t return_mark; /* the leg's offset once the lane's unread bytes are back on it */
	struct resync resync;
	size_t resync_left;
	struct leg_options options;
	uint64_t changes; /* counts steps, so that edge-triggered waiters get one for each */
};

void machine_start(struct machine *machine, struct lane *lane);

/* Looks at the leg and the lane, and takes every step that is possible. */
void machine_run(struct machine *machine);

void machine_reset(struct machine *machine, enum reason reason);

/* The lane has no more use. machine_stop() then makes the leg a plain socket again. */
bool machine_is_finished(const struct machine *machine);
void machine_stop(struct machine *machine);

/* The peer has gone and left bytes that cannot be handed back. */
bool machine_is_stranded(const struct machine *machine);

/* The epoll events of the leg at which it must run again. */
uint32_t machine_leg_interest(const struct machine *machine);

/* Bytes of the leg that come before the lane's; UINT64_MAX while the peer has not switched. */
uint64_t machine_tcp_left(const struct machine *machine);

/* Bytes that had arrived are on their way again, so an empty leg is not the end of the stream. */
bool machine_awaits_return(const struct machine *machine);

size_t machine_lane_unread(const struct machine *machine);

/* Bytes that have still to go back to the leg. */
size_t machine_unsent(const struct machine *machine);

static inline bool machine_heard(const struct machine *machine, enum lane_note note)
{
	return machine->news & LANE_HEARD(note);
}
