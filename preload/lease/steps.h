/* What the switch machine's files share: small facts about a machine, and each other's steps. */
#pragma once

#include "base/check.h"
#include "lease/machine.h"

#define HANGUP (POLLRDHUP | POLLHUP | POLLERR)

/* Each takes one step of its part of the machine, or returns false if none is possible. */
bool step_course(struct machine *machine);
bool step_tx_resend(struct machine *machine);
bool step_tx(struct machine *machine);
bool step_rx(struct machine *machine);

void report_consumed(struct machine *machine);
void begin_leaving(struct machine *machine, enum reason reason);
void take_news(struct machine *machine, uint32_t news);
void abandon_lane(struct machine *machine);
void finish_tx(struct machine *machine);
void shut_leg_for_reading(struct machine *machine);

/* The leg has hung up, with no word on the lane. */
void lose_peer(struct machine *machine);

/* Whether the peer, whenever it next runs, will resend bare from just where we have read to. */
bool is_owed_the_rest(const struct machine *machine);

static inline bool has_told(const struct machine *machine, enum lane_note note)
{
	return machine->told & LANE_HEARD(note);
}

static inline void tell(struct machine *machine, enum lane_note note, uint64_t value)
{
	INVARIANT(!has_told(machine, note));
	machine->told |= LANE_HEARD(note);
	machine->is_delivered = false;
	machine->lane->ops->tell(machine->lane, note, value);
}

static inline uint64_t value_of(const struct machine *machine, enum lane_note note)
{
	return machine->lane->ops->heard(machine->lane, note);
}

static inline struct lane_status lane_status(const struct machine *machine)
{
	struct lane_status status;

	machine->lane->ops->status(machine->lane, 0, false, &status);
	return status;
}

static inline bool keeps_bytes(const struct machine *machine)
{
	struct kept kept = machine_kept(machine);

	return kept.from != kept.to;
}

/* Whether a writer's death can take bytes with it, which its reader must then learn by a reset. */
static inline bool can_lose_bytes(const struct machine *machine)
{
	return !machine->lane->ops->is_lossless;
}

/* Idle, with all our bytes consumed: our death may look like the end of the stream. */
static inline bool is_at_rest(const struct machine *machine)
{
	return machine->requests->is_quiet && !keeps_bytes(machine);
}

/* Whether a note can come after what its teller then did on the leg, or never. */
static inline bool can_lose_notes(const struct machine *machine)
{
	return !machine->lane->ops->is_lossless;
}

static inline bool is_broken(const struct machine *machine)
{
	return machine->news & LANE_BROKEN;
}

static inline bool is_hung_up(const struct machine *machine)
{
	return machine->leg_events & HANGUP;
}

static inline bool has_peer_left(const struct machine *machine)
{
	return machine_heard(machine, LANE_NOTE_LEAVE) || machine_heard(machine, LANE_NOTE_FOLLOW);
}

static inline bool is_closed_everywhere(const struct machine *machine)
{
	return machine->requests->closed && !machine->requests->hands_over;
}

static inline bool has_left_lane(const struct machine *machine)
{
	return machine->requests->forsakes || machine->requests->closed;
}

/* Before the lane: whatever made the peer touch the leg was told on the lane first. */
static inline void look_at_leg(struct machine *machine)
{
	uint32_t events = leg_poll(machine->leg, POLLIN | POLLOUT | POLLWRNORM | POLLRDHUP);

	machine->changes += ((events ^ machine->leg_events) & HANGUP) != 0;
	machine->leg_events = events;
}

static inline void give_reason(struct machine *machine, enum reason reason)
{
	if (machine->reason == REASON_NONE)
		machine->reason = reason;
}

/*
 * The lane's unread bytes are the only copy that would outlive their writer, until its kernel has
 * them. Where a death loses bytes anyway, it shows as a reset.
 */
static inline bool holds_only_copy(const struct machine *machine)
{
	return !can_lose_bytes(machine) && !machine_heard(machine, LANE_NOTE_RESENT) &&
	       !has_left_lane(machine) && machine_lane_unread(machine);
}

/* Something has read from the leg, and perhaps the bytes of which the lane has a copy. */
static inline bool leg_was_read_unseen(const struct machine *machine)
{
	return !leg_has_received(machine->leg, machine->requests->hands_over);
}

/* As TCP does when its last holder closes it with unread bytes. Later ones come after the FIN. */
static inline bool must_abort(const struct machine *machine)
{
	return is_closed_everywhere(machine) && machine->closed_with_unread &&
	       machine_lane_unread(machine) &&
	       (machine->rx != RX_DONE ||
		(machine->leg->received < machine->return_mark && !leg_was_read_unseen(machine)));
}

/* A closed leg stays open for what the peer resends, which would otherwise draw a reset. */
static inline bool lingers(const struct machine *machine)
{
	return is_closed_everywhere(machine) && machine->course == COURSE_LEFT &&
	       machine->rx != RX_DONE && !must_abort(machine);
}
