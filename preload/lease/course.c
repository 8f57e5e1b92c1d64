/* The switch machine's course: which end leaves the lane first, and how the lease ends. */
#include "lease/steps.h"

void report_consumed(struct machine *machine)
{
	machine->reported = lane_status(machine).consumed;
	machine->is_delivered = false;
	machine->lane->ops->report(machine->lane);
}

static void guard_kept_bytes(struct machine *machine)
{
	if (keeps_bytes(machine))
		leg_set_aborting(machine->leg, true);
}

void begin_leaving(struct machine *machine, enum reason reason)
{
	give_reason(machine, reason);
	guard_kept_bytes(machine);
	report_consumed(machine);
	machine->surely_reported = machine->reported;
	tell(machine, LANE_NOTE_LEAVE, 0);
	machine->course = COURSE_LEAVING;
}

static void begin_following(struct machine *machine)
{
	give_reason(machine,
		    machine->news & LANE_CRAMPED ? REASON_NO_LOCKED_MEMORY : REASON_PEER_LEFT);
	guard_kept_bytes(machine);
	tell(machine, LANE_NOTE_FOLLOW, 0);
	machine->course = COURSE_FOLLOWING;
}

/* The reader learns `from` by a header on the leg, or else by a note. */
static void begin_resending(struct machine *machine, uint64_t from, bool with_header)
{
	struct leg *leg = machine->leg;
	bool had_switched = machine->tx != TX_TCP;

	machine->course = COURSE_LEFT;
	if (had_switched && !is_hung_up(machine) && !leg_has_sent(leg) &&
	    leg_is_established(leg->fd)) {
		machine_reset(machine, REASON_HIDDEN_IO);
		return;
	}
	if (had_switched && with_header) {
		machine->resync = resync_encode(machine->tx_switch_offset, from);
		machine->resync_left = sizeof(machine->resync);
	} else if (had_switched) {
		tell(machine, LANE_NOTE_RESEND, from);
	}
	machine->resend_from = from;
	machine->tx = TX_RESEND;
}

/*
 * Without a word from the reader, which may go on reading the lane. A header behind unread bytes
 * could not be dropped by a reader that has to hand over, so until REACHED all is resent bare.
 */
static void resend_unasked(struct machine *machine, bool with_header)
{
	if (machine_heard(machine, LANE_NOTE_REACHED))
		begin_resending(machine, machine_kept(machine).from, with_header);
	else
		begin_resending(machine, machine->tx_start, false);
}

/*
 * A note can be lost with a lossy lane, and a header cannot. The header is also our guard over a
 * peer that owes us bytes and is not running: while it is unread, that peer's death is a reset.
 */
static void lead(struct machine *machine)
{
	machine->leads = true;
	resend_unasked(machine, !is_lossless(machine) || machine_lane_unread(machine));
}

static void fail_over(struct machine *machine)
{
	/* A dead link looks like a stalled reader at first. */
	if (machine->reason == REASON_STALLED)
		machine->reason = REASON_NONE;
	give_reason(machine, REASON_LANE_FAILED);
	guard_kept_bytes(machine);
	resend_unasked(machine, true);
}

void lose_peer(struct machine *machine, bool cut)
{
	give_reason(machine, REASON_PEER_CLOSED);
	machine->course = COURSE_PEER_GONE;
	machine->cut = cut;
	/* A new holder now needs the leg's last bytes and its FIN, without anybody reading. */
	if (machine->rx == RX_READY && machine_heard(machine, LANE_NOTE_SWITCH) &&
	    leg_unread(machine->leg->fd) < machine_tcp_left(machine))
		leg_take_in(machine->leg->fd, machine_tcp_left(machine));
	/* After a failure, a FIN may be only a half-close: a resend goes on until it is refused. */
	if (machine->tx < TX_RESEND)
		finish_tx(machine);
}

/* The kernel resets for a process that dies with unread bytes. */
static void mourn_peer(struct machine *machine)
{
	bool resets = keeps_bytes(machine) && !machine->saw_end && !(machine->leg_events & POLLHUP);
	/* A reset of our own making would empty the leg, so it waits for those bytes to be read. */
	bool waits = resets && leg_unread(machine->leg->fd);

	if (resets && !waits)
		leg_reset(machine->leg->fd);
	lose_peer(machine, waits);
}

void take_news(struct machine *machine, uint32_t news)
{
	if (news & ~machine->news & LANE_BROKEN)
		machine->consumed_at_break = lane_status(machine).consumed;
	machine->changes += (news & ~machine->news) != 0;
	machine->news |= news;
}

void abandon_lane(struct machine *machine)
{
	machine->lane->ops->abandon(machine->lane);
	take_news(machine, machine->lane->ops->news(machine->lane) | LANE_BROKEN);
}

/* No FIN, and no byte of a switched direction, is sent on the leg before LEAVE or CLOSED. */
static bool react_to_leg(struct machine *machine)
{
	if (!is_hung_up(machine) && !(machine->rx == RX_LANE && machine->leg_events & POLLIN))
		return false;
	if (!is_lossless(machine))
		abandon_lane(machine); /* the peer has failed over, or died */
	else if (is_hung_up(machine))
		mourn_peer(machine);
	else
		machine_reset(machine, REASON_HIDDEN_IO);
	return true;
}

static void tell_closed(struct machine *machine)
{
	const struct wishes *wishes = machine->wishes;

	/* Once both ends have shut down, TCP would have no connection left to reset. */
	if (wishes->closed && wishes->shut_write && machine->saw_end)
		leg_prevent_reset(machine->leg);
	else if (wishes->closed && machine_lane_unread(machine))
		leg_set_aborting(machine->leg, true);
	tell(machine, LANE_NOTE_CLOSED, 0);
}

static void step_shut_both_ways(struct machine *machine)
{
	give_reason(machine, REASON_SHUT_DOWN);
	if (machine_lane_unread(machine) || !is_lossless(machine))
		begin_leaving(machine, REASON_SHUT_DOWN);
	else
		tell_closed(machine);
}

static bool step_open(struct machine *machine)
{
	const struct wishes *wishes = machine->wishes;

	if (react_to_leg(machine))
		return true;
	if (is_closed_everywhere(machine))
		tell_closed(machine);
	else if (wishes->leave || wishes->closed)
		begin_leaving(machine, wishes->leave ? wishes->leave : REASON_SHARED);
	else if (wishes->shut_read && wishes->shut_write)
		step_shut_both_ways(machine);
	else if (machine->news & LANE_CRAMPED)
		begin_leaving(machine,
			      is_lossless(machine) ? REASON_NO_MEMORY : REASON_NO_LOCKED_MEMORY);
	else
		return false;
	return true;
}

static bool step_running(struct machine *machine)
{
	if (machine_heard(machine, LANE_NOTE_LEAVE)) {
		begin_following(machine);
	} else if (has_told(machine, LANE_NOTE_CLOSED) && machine->is_delivered) {
		machine->rx = RX_DONE;
		machine->course = COURSE_LEFT;
		finish_tx(machine);
	} else if (machine_heard(machine, LANE_NOTE_CLOSED)) {
		lose_peer(machine, false);
	} else if (is_broken(machine)) {
		fail_over(machine);
	} else {
		/* On the leg, the answer to CLOSED can overtake the news of its delivery. */
		return !has_told(machine, LANE_NOTE_CLOSED) && step_open(machine);
	}
	return true;
}

/* Of two ends that each look after their note is delivered, at least one hears the other's. */
static bool step_leaving(struct machine *machine)
{
	if (machine_heard(machine, LANE_NOTE_CLOSED)) {
		/* The peer may have heard LEAVE too, and be waiting to learn what we resend. */
		if (machine->tx != TX_TCP)
			tell(machine, LANE_NOTE_RESEND, machine_kept(machine).to);
		lose_peer(machine, false);
	} else if (machine_heard(machine, LANE_NOTE_LEAVE)) {
		begin_following(machine);
	} else if (machine->is_delivered || machine_heard(machine, LANE_NOTE_FOLLOW)) {
		lead(machine);
	} else if (is_broken(machine)) {
		fail_over(machine);
	} else {
		return false;
	}
	return true;
}

/* The leader reads on, and reports it, until it hears FOLLOW. So its position is taken after. */
static bool step_following(struct machine *machine)
{
	if (!machine->is_delivered && !is_broken(machine))
		return false;
	begin_resending(machine, machine_kept(machine).from, false);
	return true;
}

bool step_course(struct machine *machine)
{
	switch (machine->course) {
	case COURSE_RUNNING:
		return step_running(machine);
	case COURSE_LEAVING:
		return step_leaving(machine);
	case COURSE_FOLLOWING:
		return step_following(machine);
	default:
		return false;
	}
}
