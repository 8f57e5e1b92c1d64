/* The switch machine's course: which end leaves the lane first, and how the lease ends. */
#include "lease/steps.h"

void report_consumed(struct machine *machine)
{
	machine->reported = lane_status(machine).consumed;
	machine->is_delivered = false;
	machine->lane->ops->report(machine->lane);
}

/* Another holder, or an exit handler, may still write after a close. */
static bool is_sure_of_fin(const struct machine *machine)
{
	const struct requests *requests = machine->requests;

	return requests->shut_write ||
	       (is_closed_everywhere(machine) && !requests->is_exiting &&
		!machine->closed_with_unread && !leg_would_abort(machine->leg));
}

/* CLOSED goes first, so that both ends know by the lease's end that the lane is free. */
static void tell_leaving(struct machine *machine, enum lane_note note)
{
	/* Over verbs the FIN waits a round trip, during which this process may be stopped. */
	if (can_lose_notes(machine) && is_sure_of_fin(machine))
		tell(machine, LANE_NOTE_END, 0);
	if (machine->requests->closed || machine->requests->shut_write)
		tell(machine, LANE_NOTE_CLOSED, 0);
	tell(machine, note, 0);
}

void begin_leaving(struct machine *machine, enum reason reason)
{
	give_reason(machine, reason);
	report_consumed(machine);
	machine->surely_reported = machine->reported;
	tell_leaving(machine, LANE_NOTE_LEAVE);
	machine->course = COURSE_LEAVING;
}

static enum reason reason_to_leave(const struct machine *machine)
{
	const struct requests *requests = machine->requests;

	if (requests->leave)
		return requests->leave;
	if (requests->closed || requests->shut_write || requests->shut_read)
		return REASON_SHUT_DOWN;
	if (!(machine->news & LANE_CRAMPED))
		return REASON_NONE;
	return machine->lane->ops->fabric ? REASON_NO_LOCKED_MEMORY : REASON_NO_MEMORY;
}

static void begin_following(struct machine *machine)
{
	give_reason(machine, reason_to_leave(machine));
	give_reason(machine, machine_heard(machine, LANE_NOTE_CLOSED) ? REASON_PEER_CLOSED
								      : REASON_PEER_LEFT);
	/* Two ends that both leave, and then follow, need no header. */
	if (can_lose_notes(machine) && !has_told(machine, LANE_NOTE_LEAVE))
		begin_leaving(machine, machine->reason);
	if (has_told(machine, LANE_NOTE_LEAVE))
		tell(machine, LANE_NOTE_FOLLOW, 0);
	else
		tell_leaving(machine, LANE_NOTE_FOLLOW);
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
 * A header cannot be lost as a note can. It also protects any later holder from a peer that owes
 * it bytes and is not running: while the header lies unread, that peer's death is a reset. But it
 * means waiting for that peer, which the FIN of a close or a shutdown must not.
 */
static bool needs_header(const struct machine *machine)
{
	const struct requests *requests = machine->requests;
	bool owes_fin = (requests->closed || requests->shut_write) && !requests->hands_over;

	return can_lose_notes(machine) ||
	       (!owes_fin && machine_lane_unread(machine) &&
		!machine_heard(machine, LANE_NOTE_FOLLOW) && !is_hung_up(machine));
}

static void lead(struct machine *machine)
{
	machine->leads = true;
	resend_unasked(machine, needs_header(machine));
}

static void fail_over(struct machine *machine)
{
	/* A dead link looks like a stalled reader at first. */
	if (machine->reason == REASON_STALLED)
		machine->reason = REASON_NONE;
	give_reason(machine, REASON_LANE_FAILED);
	resend_unasked(machine, true);
}

void lose_peer(struct machine *machine)
{
	struct leg *leg = machine->leg;
	bool would_reset = keeps_bytes(machine) || can_lose_bytes(machine);

	give_reason(machine, REASON_PEER_CLOSED);
	machine->course = COURSE_PEER_GONE;
	machine->reset_is_ours = !would_reset && machine->resync.token[0] &&
				 leg->sent == machine->tx_switch_offset + sizeof(machine->resync);
	/* It was killed between its close and its FIN, when the lane had all its bytes. */
	machine->reset_is_ours |= can_lose_bytes(machine) &&
				  machine_heard(machine, LANE_NOTE_END) && machine->rx == RX_LANE &&
				  !keeps_bytes(machine);
	/* Another holder, which cannot read the lane, must not take the FIN for the stream's end.
	 */
	if (!would_reset && machine->requests->hands_over && machine->rx == RX_LANE &&
	    machine_lane_unread(machine) && !(machine->leg_events & POLLHUP)) {
		leg_reset(leg->fd);
		machine->reset_is_ours = true;
	}
	/* A new holder now needs the leg's last bytes and its FIN, without anybody reading. */
	if (machine->rx == RX_READY && machine_heard(machine, LANE_NOTE_SWITCH) &&
	    leg_unread(leg->fd) < machine_tcp_left(machine))
		leg_take_in(leg->fd, machine_tcp_left(machine));
	/* After a failure, a FIN may be only a half-close: a resend goes on until it is refused. */
	if (machine->tx < TX_RESEND)
		finish_tx(machine);
}

/* The kernel resets for a process that dies with unread bytes. */
static void mourn_peer(struct machine *machine)
{
	bool resets = keeps_bytes(machine) && !(machine->leg_events & POLLHUP);

	/* A reset of our own making would empty the leg, so it waits for those bytes to be read. */
	machine->cut = resets && leg_unread(machine->leg->fd);
	if (machine->cut) {
		machine->leg->error = ECONNRESET;
		/* For other holders: this draws a reset from the kernel, which leaves the queue. */
		leg_resend(machine->leg, "", 1);
	} else if (resets) {
		leg_reset(machine->leg->fd);
	}
	lose_peer(machine);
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

/* No FIN, and no byte of a switched direction, is sent on the leg before LEAVE. */
static bool react_to_leg(struct machine *machine)
{
	if (!is_hung_up(machine) && !(machine->rx == RX_LANE && machine->leg_events & POLLIN))
		return false;
	if (can_lose_notes(machine))
		abandon_lane(machine); /* the peer has failed over, or died */
	else if (is_hung_up(machine))
		mourn_peer(machine);
	else
		machine_reset(machine, REASON_HIDDEN_IO);
	return true;
}

/* The lane of a dying peer breaks before its FIN is sent, and our header would make that a reset.
 */
static bool step_broken(struct machine *machine)
{
	bool lacks_header = can_lose_notes(machine) && machine->rx == RX_LANE &&
			    machine->reached_is_delivered && is_at_rest(machine) &&
			    !leg_unread(machine->leg->fd);

	if (lacks_header && is_hung_up(machine))
		lose_peer(machine);
	else if (!lacks_header || machine->requests->has_waited || reason_to_leave(machine))
		fail_over(machine);
	else
		return false;
	return true;
}

static bool step_running(struct machine *machine)
{
	if (is_broken(machine))
		return step_broken(machine);
	if (react_to_leg(machine))
		return true;
	if (!reason_to_leave(machine))
		return false;
	begin_leaving(machine, reason_to_leave(machine));
	return true;
}

/* A reader that we cannot see would get our header, so a peer that runs is given time to leave. */
static bool may_lead(const struct machine *machine)
{
	return !needs_header(machine) || machine->tx == TX_TCP || machine->requests->has_waited;
}

/* Of two ends that each look after their note is delivered, at least one hears the other's. */
static bool step_leaving(struct machine *machine)
{
	if ((machine->is_delivered && may_lead(machine)) ||
	    machine_heard(machine, LANE_NOTE_FOLLOW))
		lead(machine);
	else if (is_broken(machine))
		fail_over(machine);
	else
		return false;
	return true;
}

/* A resend that met the peer's reset would use the error up, and only we could then report it. */
static bool awaits_peers_end(const struct machine *machine)
{
	return machine_heard(machine, LANE_NOTE_CLOSED) && !has_told(machine, LANE_NOTE_CLOSED) &&
	       !is_hung_up(machine) && !machine->requests->has_waited && keeps_bytes(machine);
}

/* The leader reads on, and reports it, until it hears FOLLOW. So its position is taken after. */
static bool step_following(struct machine *machine)
{
	if ((!machine->is_delivered && !is_broken(machine)) || awaits_peers_end(machine))
		return false;
	begin_resending(machine, machine_kept(machine).from, false);
	return true;
}

bool step_course(struct machine *machine)
{
	if (machine->course <= COURSE_LEAVING && machine_heard(machine, LANE_NOTE_LEAVE)) {
		begin_following(machine);
		return true;
	}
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
