/*
 * The switch machine: how a connection's bytes move to a lane, and back to its TCP leg.
 * docs/protocols/leases.md gives the reasons, and tests/model/lease.pml checks the same steps.
 *
 *	kept bytes  those that we wrote on the lane, and that the peer is not known to have consumed
 *	resend      to put the kept bytes on the leg, so that the leg alone carries the stream again
 *	skip        to drop from the leg those resent bytes that were consumed from the lane already
 *
 *	event				course		   tx		      rx
 *	----------------------------------------------------------------------------------
 *	our reader's wait is seen					      TCP -> READY
 *	READY heard					   TCP -> LANE
 *	the leg is read up to SWITCH					      READY -> LANE
 *	a request, or stale bytes	RUNNING -> LEAVING
 *	LEAVE delivered: we lead	LEAVING -> LEFT	   -> RESEND
 *	LEAVE heard			-> FOLLOWING
 *	FOLLOW delivered		FOLLOWING -> LEFT  -> RESEND
 *	the lane breaks			-> LEFT		   -> RESEND
 *	the leg has the kept bytes			   RESEND -> DONE
 *	RESEND heard, or a header					      LANE -> SKIP
 *	the leg has caught up						      SKIP -> DONE
 *	a hang-up without LEAVE		-> PEER_GONE	   -> DONE	      DONE once read
 *
 * close() and shutdown() are requests to leave like any other, so every FIN and reset is the
 * kernel's own. There is no timer, and no step waits for the peer to run.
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
struct requests {
	/* No call is blocked on the leg alone, and the reader's waits come through us. */
	bool may_switch_tx, may_switch_rx;

	enum reason leave; /* why to go back to the leg, or REASON_NONE */
	bool hands_over;   /* something that cannot see the lane is about to use the leg */
	bool forsakes;	   /* this process will not read the lane any more */
	bool shut_write, shut_read, closed;
	bool is_exiting;  /* closed by exit(), after which the program may still write */
	bool has_waited;  /* long enough for the peer to have done its part */
	bool fin_is_late; /* later than a lost one would be */
	bool is_quiet; /* nothing has been sent for a while, and the next send will run it first */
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
	const struct requests *requests;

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
	bool cut;	    /* the stream must end in ECONNRESET */
	bool reset_is_ours; /* the leg's is not for whoever reads the lane to its end */

	uint64_t tx_start;	   /* the position of this lease's first byte */
	uint64_t tx_switch_offset; /* what SWITCH said */
	uint64_t backlog_mark; /* the offset that was acknowledged when the leg was found full */
	uint64_t resend_from;
	struct resync resync;
	size_t resync_left;
	bool sent_fin, has_shut_read;
	bool resend_came_late; /* the peer died before it, and the program has been given a reset */

	uint64_t rx_start;
	bool has_met_close, closed_with_unread;
	bool reached_is_delivered;
	bool leads;		    /* our LEAVE was delivered before we heard one */
	uint64_t reported;	    /* the consumed position that a follower will resend from */
	uint64_t surely_reported;   /* the last of those that was delivered before any FOLLOW */
	uint64_t consumed_at_break; /* the peer can know of no later position */
	uint64_t next_on_leg;	    /* RX_SKIP: the position of the leg's next byte */
	uint64_t resume_offset;	    /* RX_DONE: where the leg has the lane's first unread byte */
	uint64_t return_mark; /* the offset once the lane's unread bytes are back on the leg */
};

/* The three outlive the machine. */
void machine_start(struct machine *machine, struct lane *lane, struct leg *leg,
		   const struct requests *requests);

/* Looks at the leg and the lane, and takes every step that is possible. */
void machine_run(struct machine *machine);

/* A request has changed in a way that the program can see, which is an edge. */
void machine_note_change(struct machine *machine);

void machine_reset(struct machine *machine, enum reason reason);

/* For an orphaned machine, whose unread bytes have been copied to where their reader will look. */
void machine_drop_unread(struct machine *machine);

/* A closed leg waits no longer for the peer's resend, if the peer's kernel has all our bytes. */
void machine_stop_lingering(struct machine *machine);

/* The leg is all that another holder needs, now or when the peer next runs. */
bool machine_is_released(const struct machine *machine);

/* The peer has died, and left unread bytes that nobody can resend. */
bool machine_is_orphaned(const struct machine *machine);

/* A hand-over needs a header, which a peer that heard LEAVE, or missed REACHED, never sends. */
bool machine_may_wait_in_vain(const struct machine *machine);

/* Its next step comes with the peer's, or else with `has_waited`. */
bool machine_awaits_peer(const struct machine *machine);

/* The peer has told END, so the lane has had its last bytes. Its FIN is due; or is late. */
bool machine_awaits_fin(const struct machine *machine);
bool machine_has_outwaited_fin(const struct machine *machine);

/* That, and each of those bytes has been read, or has reached the leg. */
bool machine_lacks_only_fin(const struct machine *machine);

/* The lane has no more use. machine_stop() then makes the leg a plain socket again. */
bool machine_is_finished(const struct machine *machine);
void machine_stop(struct machine *machine);

/* Just before a close that has been put off: bytes that came meanwhile must not make it a reset. */
void machine_prepare_late_close(const struct machine *machine);

/* Whether the lane could break with no header on the leg to tell us, while that matters. */
bool machine_needs_probes(const struct machine *machine);

/* The epoll events of the leg at which it must run again. */
uint32_t machine_leg_interest(const struct machine *machine);

/* Where a direction's next bytes go, or come from. */
enum route_now {
	NOWHERE_YET,
	OVER_LEG,
	OVER_LEG_THEN_LANE, /* reading only: the leg as far as machine_tcp_left() */
	OVER_LANE,
};

enum route_now machine_sends(const struct machine *machine);
enum route_now machine_receives(const struct machine *machine);

/* Bytes of the leg that come before the lane's; UINT64_MAX while the peer has not switched. */
uint64_t machine_tcp_left(const struct machine *machine);

/* Whether the leg's hang-up, if any, lies behind the bytes that reads can reach. */
bool machine_shows_hang_up(const struct machine *machine);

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

static inline bool machine_is_running(const struct machine *machine)
{
	return machine->course == COURSE_RUNNING;
}

static inline bool machine_is_leaving(const struct machine *machine)
{
	return machine->course == COURSE_LEAVING || machine->course == COURSE_FOLLOWING;
}

/* Whether the leg has all that was sent, and takes the rest. */
static inline bool machine_has_resent(const struct machine *machine)
{
	return machine->tx == TX_DONE;
}

/* Whether the leg's next byte is the stream's. */
static inline bool machine_has_returned(const struct machine *machine)
{
	return machine->rx == RX_DONE;
}

static inline bool machine_heard(const struct machine *machine, enum lane_note note)
{
	return machine->news & LANE_HEARD(note);
}
