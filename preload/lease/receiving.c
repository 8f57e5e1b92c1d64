/* The switch machine's receiving half: from the leg to the lane, and finding its place back. */
#include "lease/steps.h"

static void end_rx(struct machine *machine)
{
	machine->rx = RX_DONE;
	if (machine->reset_is_ours)
		sys_get_int_option(machine->leg->fd, SOL_SOCKET, SO_ERROR);
	if (!machine->cut)
		return;
	leg_reset(machine->leg->fd);
	machine->leg->error = ECONNRESET;
}

/* The leg has, or will have, all that is unread on the lane. */
static void return_to_leg(struct machine *machine)
{
	struct leg *leg = machine->leg;
	size_t unread = machine_lane_unread(machine);
	uint64_t before = machine->rx == RX_READY ? machine_tcp_left(machine) : 0;

	machine->resume_offset = leg->received + before;
	if (unread && machine_heard(machine, LANE_NOTE_SWITCH))
		machine->return_mark =
			leg->received + size_min(before + unread, leg_sure_capacity(leg->fd));
	machine->rx = RX_DONE;
}

bool is_owed_the_rest(const struct machine *machine)
{
	bool is_followed = machine->leads || (has_told(machine, LANE_NOTE_LEAVE) &&
					      machine_heard(machine, LANE_NOTE_FOLLOW));
	enum lane_note sign_of_life = can_lose_notes(machine) ? LANE_NOTE_FOLLOW : LANE_NOTE_RESENT;
	bool has_died = is_hung_up(machine) && !machine_heard(machine, sign_of_life);

	return machine->course == COURSE_LEFT && machine->tx == TX_DONE && is_followed &&
	       !has_died && machine->surely_reported == lane_status(machine).consumed;
}

/* A peer that is not running may take long to resend, so the unread bytes stay within reach. */
static bool may_let_lane_go(const struct machine *machine)
{
	if (!is_owed_the_rest(machine))
		return false;
	return has_left_lane(machine) || !machine_lane_unread(machine) ||
	       (machine->requests->hands_over && machine_heard(machine, LANE_NOTE_FOLLOW) &&
		!holds_only_copy(machine)) ||
	       leg_was_read_unseen(machine);
}

static bool step_rx_tcp(struct machine *machine)
{
	if (machine->course >= COURSE_LEFT) {
		machine->cut &= !leg_unread(machine->leg->fd);
		end_rx(machine);
		return true;
	}
	if (!machine_is_running(machine) || !machine->requests->may_switch_rx)
		return false;
	if (leg_was_read_unseen(machine)) {
		begin_leaving(machine, REASON_HIDDEN_IO);
		return true;
	}
	tell(machine, LANE_NOTE_READY, 0);
	machine->rx = RX_READY;
	return true;
}

/* The peer has gone, and the leg may have been reset short of the switch. */
static bool step_rx_short(struct machine *machine, uint64_t left)
{
	size_t unread = leg_unread(machine->leg->fd);

	if (!machine_heard(machine, LANE_NOTE_SWITCH)) {
		machine->cut &= !unread;
		end_rx(machine);
		return true;
	}
	/* The lane's bytes would follow a gap. */
	machine->cut |= !unread;
	if (unread && (machine->cut || machine_lane_unread(machine) || unread > left))
		return false;
	end_rx(machine);
	return true;
}

/* After `header` bytes, the leg repeats the lane from position `from`. */
static void begin_skipping(struct machine *machine, size_t header, uint64_t from)
{
	if (from < machine->rx_start || from > lane_status(machine).consumed) {
		machine_reset(machine, REASON_BAD_PEER);
		return;
	}
	/* This may wrap below zero, which the differences do not mind. */
	machine->next_on_leg = from - header;
	machine->rx = RX_SKIP;
}

/* Having heard no REACHED, a peer that leaves resends all that it wrote on the lane, and bare. */
static bool step_rx_ready_left(struct machine *machine)
{
	bool peer_resends = has_peer_left(machine) || is_broken(machine);

	if (peer_resends ? !holds_only_copy(machine) : may_let_lane_go(machine))
		return_to_leg(machine);
	else if (is_hung_up(machine) && can_lose_notes(machine))
		abandon_lane(machine);
	else if (is_hung_up(machine))
		lose_peer(machine);
	else if (peer_resends && !machine_tcp_left(machine))
		machine->rx = RX_LANE; /* with no REACHED; RESEND will say where the leg resumes */
	else
		return false;
	return true;
}

static bool step_rx_ready(struct machine *machine)
{
	uint64_t left = machine_tcp_left(machine);
	bool is_alone = machine->course == COURSE_PEER_GONE;

	if (is_alone && left)
		return step_rx_short(machine, left);
	if (machine->course == COURSE_LEFT && step_rx_ready_left(machine))
		return true;
	if (left || (!is_alone && (has_peer_left(machine) || is_broken(machine))))
		return false;
	if (machine->leg->received == value_of(machine, LANE_NOTE_SWITCH)) {
		if (!is_alone)
			tell(machine, LANE_NOTE_REACHED, 0);
		machine->rx = RX_LANE;
		/* The bytes that made it readable have been read since. */
		machine->leg_events &= ~(uint32_t)POLLIN;
	} else if (can_lose_notes(machine) && !is_alone) {
		/* The writer lost the lane while its SWITCH was on the way, and went on. */
		abandon_lane(machine);
	} else {
		machine_reset(machine, REASON_HIDDEN_IO);
	}
	return true;
}

/*
 * A follower resends from the last position that it knew we had reached, by a report or by the
 * lane's own credit. A leader that had heard no REACHED resends from the start.
 */
static bool knows_where_peer_resends(const struct machine *machine)
{
	bool was_followed =
		machine->leads || machine_heard(machine, LANE_NOTE_FOLLOW) ||
		(machine->reached_is_delivered && !machine_heard(machine, LANE_NOTE_LEAVE));

	return machine->surely_reported == machine->consumed_at_break &&
	       (was_followed || machine->surely_reported == machine->rx_start);
}

/* The lane broke before RESEND came. */
static void skip_bare_bytes(struct machine *machine)
{
	bool had_left = has_told(machine, LANE_NOTE_LEAVE);

	if (!had_left && machine->reached_is_delivered && !machine_heard(machine, LANE_NOTE_LEAVE))
		machine_reset(machine, REASON_HIDDEN_IO);
	else if (!had_left)
		begin_skipping(machine, 0, machine->rx_start);
	else if (knows_where_peer_resends(machine))
		begin_skipping(machine, 0, machine->surely_reported);
	else
		machine_reset(machine, REASON_LANE_FAILED);
}

static bool step_rx_resync(struct machine *machine)
{
	struct leg *leg = machine->leg;
	struct resync bytes = {0};
	uint64_t from = 0;
	/* An empty leg is not read, which would use up an error that is the program's. */
	ssize_t size = leg_unread(leg->fd)
			       ? sys_recv(leg->fd, &bytes, sizeof(bytes), MSG_DONTWAIT | MSG_PEEK)
			       : 0;
	enum resync_verdict verdict =
		resync_decode(&bytes, size > 0 ? (size_t)size : 0, leg->received, &from);
	/* The leg can overtake the lane. If the peer has died instead, a probe will show it. */
	bool notes_may_come = can_lose_notes(machine) && !is_broken(machine);

	if (verdict == RESYNC_FOUND)
		begin_skipping(machine, sizeof(bytes), from);
	else if ((notes_may_come && has_peer_left(machine)) ||
		 (!is_hung_up(machine) && (verdict == RESYNC_INCOMPLETE || !is_broken(machine))))
		return false;
	else if (notes_may_come)
		abandon_lane(machine);
	else if (verdict == RESYNC_ABSENT && is_broken(machine))
		skip_bare_bytes(machine);
	else
		lose_peer(machine);
	return true;
}

static bool step_rx_left(struct machine *machine)
{
	bool is_followed = machine->leads || machine_heard(machine, LANE_NOTE_FOLLOW);

	if (machine_heard(machine, LANE_NOTE_RESEND))
		begin_skipping(machine, 0, value_of(machine, LANE_NOTE_RESEND));
	else if (may_let_lane_go(machine))
		return_to_leg(machine);
	else if (is_followed && is_broken(machine))
		skip_bare_bytes(machine);
	else
		return step_rx_resync(machine);
	return true;
}

/* A follower resends from the last position that reached it before its FOLLOW reached us. */
static bool step_rx_report(struct machine *machine)
{
	if (!has_told(machine, LANE_NOTE_LEAVE) || machine_heard(machine, LANE_NOTE_FOLLOW) ||
	    (is_broken(machine) && can_lose_notes(machine)))
		return false;
	if (machine->reported != lane_status(machine).consumed)
		report_consumed(machine);
	else if (machine->is_delivered && machine->surely_reported != machine->reported)
		machine->surely_reported = machine->reported;
	else
		return false;
	return true;
}

/* Bytes that had arrived stay readable on the lane until the leg has them too. */
static bool is_ahead_of_leg(const struct machine *machine, bool has_caught_up)
{
	int fd = machine->leg->fd;
	size_t unread = machine_lane_unread(machine);

	/* Nobody will read them, and the leg will get no more. */
	if (is_closed_everywhere(machine) && is_hung_up(machine))
		return false;
	return unread && machine_receives(machine) == OVER_LANE &&
	       (!has_caught_up || leg_unread(fd) < size_min(unread, leg_sure_capacity(fd)));
}

static bool step_rx_skip(struct machine *machine)
{
	uint64_t consumed = lane_status(machine).consumed;
	size_t size = 1;

	while (size && machine->next_on_leg != consumed) {
		size = leg_skip(machine->leg, consumed - machine->next_on_leg);
		machine->next_on_leg += size;
	}

	bool has_caught_up = machine->next_on_leg == consumed;
	bool died_resending = is_hung_up(machine) && !can_lose_bytes(machine) &&
			      !machine_heard(machine, LANE_NOTE_RESENT);

	/* Emptied first, so that no other holder can read it after we have looked. */
	while (died_resending && leg_skip(machine->leg, INT32_MAX))
		;
	if (died_resending && !leg_was_read_unseen(machine)) {
		machine->rx = RX_LANE;
		lose_peer(machine);
		return true;
	}
	if ((holds_only_copy(machine) || is_ahead_of_leg(machine, has_caught_up)) &&
	    !leg_was_read_unseen(machine))
		return false;
	if (!has_caught_up && !is_hung_up(machine))
		return false;
	machine->cut = (died_resending || (!has_caught_up && can_lose_bytes(machine))) &&
		       !is_closed_everywhere(machine);
	return_to_leg(machine);
	end_rx(machine);
	return true;
}

static bool step_rx_last(struct machine *machine)
{
	/* These are a part of a resend, or else hidden I/O. The FIN is behind them. */
	while (leg_skip(machine->leg, INT32_MAX))
		machine->cut |= !has_peer_left(machine) && !is_broken(machine);
	if (machine_lane_unread(machine))
		return false;
	end_rx(machine);
	return true;
}

bool step_rx(struct machine *machine)
{
	switch (machine->rx) {
	case RX_TCP:
		return step_rx_tcp(machine);
	case RX_READY:
		return step_rx_ready(machine);
	case RX_LANE:
		if (machine->course == COURSE_PEER_GONE)
			return step_rx_last(machine);
		return step_rx_report(machine) ||
		       (machine->course == COURSE_LEFT && step_rx_left(machine));
	case RX_SKIP:
		return step_rx_skip(machine);
	default:
		return false;
	}
}
