/* What the switch machine's files share: small facts about a machine, and each other's steps. */
#pragma once

#include "base/check.h"
#include "lease/machine.h"

#define HANGUP (POLLRDHUP | POLLHUP | POLLERR)

/* Each takes one step of its part of the machine, or returns false if none is possible. */
bool step_course(struct machine *machine);
bool step_tx(struct machine *machine);
bool step_rx(struct machine *machine);

void report_consumed(struct machine *machine);
void begin_leaving(struct machine *machine, enum reason reason);
void lose_peer(struct machine *machine, bool cut);
void take_news(struct machine *machine, uint32_t news);
void abandon_lane(struct machine *machine);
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

static inline bool is_lossless(const struct machine *machine)
{
	return machine->lane->ops->is_lossless;
}

static inline bool is_broken(const struct machine *machine)
{
	return machine->news & LANE_BROKEN;
}

static inline bool is_hung_up(const struct machine *machine)
{
	return machine->leg_events & HANGUP;
}

static inline bool is_closed_everywhere(const struct machine *machine)
{
	return machine->wishes->closed && !machine->wishes->shared;
}

/* After a shutdown both ways, only the kernel can answer later bytes with a reset. */
static inline bool hands_over(const struct machine *machine)
{
	const struct wishes *wishes = machine->wishes;

	return wishes->hands_over || wishes->closed || (wishes->shut_read && wishes->shut_write);
}

static inline bool has_left_lane(const struct machine *machine)
{
	return machine->wishes->forsakes || machine->wishes->closed;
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

/* As TCP does when its last holder closes it with unread bytes, unless both ends had shut down. */
static inline bool must_abort(const struct machine *machine)
{
	return is_closed_everywhere(machine) && machine_lane_unread(machine) &&
	       !(machine->wishes->shut_write && machine->saw_end) &&
	       (machine->rx != RX_DONE || has_told(machine, LANE_NOTE_CLOSED) ||
		machine->leg->received < machine->return_mark);
}

static inline void finish_tx(struct machine *machine)
{
	machine->tx = TX_DONE;
	leg_set_aborting(machine->leg, must_abort(machine));
}

static inline bool is_staying(const struct machine *machine)
{
	return machine->course == COURSE_RUNNING && !has_told(machine, LANE_NOTE_CLOSED);
}

/* A closed leg stays open for what the peer resends, which would otherwise draw a reset. */
static inline bool lingers(const struct machine *machine)
{
	return is_closed_everywhere(machine) && machine->course == COURSE_LEFT &&
	       machine->rx != RX_DONE && !must_abort(machine);
}
