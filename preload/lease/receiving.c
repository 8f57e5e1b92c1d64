/* The switch machine's receiving half: from the leg to the lane, and finding its place back. */
#include "lease/steps.h"

static void end_rx(struct machine *machine)
{
	machine->rx = RX_DONE;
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

	if (unread && machine_heard(machine, LANE_NOTE_SWITCH))
		machine->return_mark =
			leg->received + size_min(before + unread, leg_sure_capacity(leg->fd));
	machine->saw_end &= !unread && machine->rx >= RX_LANE;
	machine->rx = RX_DONE;
}

/* Whether the peer, whenever it next runs, will resend bare from just where we have read to. */
bool is_owed_the_rest(const struct machine *machine)
{
	bool is_followed = machine->leads || (has_told(machine, LANE_NOTE_LEAVE) &&
					      machine_heard(machine, LANE_NOTE_FOLLOW));
	bool has_died = is_hung_up(machine) && !machine_heard(machine, LANE_NOTE_FOLLOW);

	return machine->course == COURSE_LEFT && machine->tx == TX_DONE && is_followed &&
	       !has_died && machine->surely_reported == lane_status(machine).consumed;
}

/*
 * An heir may read the same bytes from the leg, or has done so while a break kept FOLLOW from us.
 */
static bool copy_is_unsafe(const struct machine *machine)
{
	return hands_over(machine) &&
	       (machine_heard(machine, LANE_NOTE_FOLLOW) || !leg_has_received(machine->leg));
}

/* A peer that is not running may take long to resend, so the unread bytes stay within reach. */
static bool may_let_lane_go(const struct machine *machine)
{
	return is_owed_the_rest(machine) &&
	       (has_left_lane(machine) || !machine_lane_unread(machine) || copy_is_unsafe(machine));
}

static bool step_rx_tcp(struct machine *machine)
{
	if (machine->course >= COURSE_LEFT) {
		machine->cut &= !leg_unread(machine->leg->fd);
		machine->saw_end = false;
		end_rx(machine);
		return true;
	}
	if (!is_staying(machine) || !machine->wishes->may_switch_rx)
		return false;
	if (!leg_has_received(machine->leg)) {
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
	if (!is_hung_up(machine))
		return false;
	/* The lane's bytes would follow a gap. */
	if (!unread && !machine->cut)
		machine->cut = !machine->saw_end || machine->leg_events & POLLHUP;
	if (unread && (machine->cut || unread > left || machine_lane_unread(machine)))
		return false;
	end_rx(machine);
	return true;
}

static bool step_rx_ready(struct machine *machine)
{
	uint64_t left = machine_tcp_left(machine);
	bool peer_resends = machine_heard(machine, LANE_NOTE_LEAVE) ||
			    machine_heard(machine, LANE_NOTE_FOLLOW) || is_broken(machine);

	if (machine->course == COURSE_PEER_GONE && left)
		return step_rx_short(machine, left);
	/* Having heard no REACHED, the peer resends all that it wrote on the lane, and bare. */
	if (machine->course == COURSE_LEFT && (peer_resends || may_let_lane_go(machine))) {
		return_to_leg(machine);
		return true;
	}
	if (machine->course == COURSE_LEFT && is_hung_up(machine)) {
		if (is_lossless(machine))
			lose_peer(machine, false);
		else
			abandon_lane(machine);
		return true;
	}
	if (left || (peer_resends && machine->course != COURSE_PEER_GONE))
		return false;
	if (machine->leg->received == value_of(machine, LANE_NOTE_SWITCH)) {
		if (machine->course != COURSE_PEER_GONE)
			tell(machine, LANE_NOTE_REACHED, 0);
		machine->rx = RX_LANE;
		/* The bytes that made it readable have been read since. */
		machine->leg_events &= ~(uint32_t)POLLIN;
	} else if (is_lossless(machine) || machine->course == COURSE_PEER_GONE) {
		machine_reset(machine, REASON_HIDDEN_IO);
	} else {
		/* The writer lost the lane while its SWITCH was on the way, and went on. */
		abandon_lane(machine);
	}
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

	if (has_told(machine, LANE_NOTE_CLOSED))
		machine->rx = RX_DONE; /* nobody reads them */
	else if (!had_left && machine->reached_is_delivered &&
		 !machine_heard(machine, LANE_NOTE_LEAVE))
		machine_reset(machine, REASON_HIDDEN_IO);
	else if (!had_left)
		begin_skipping(machine, 0, machine->rx_start);
	else if (knows_where_peer_resends(machine))
		begin_skipping(machine, 0, machine->surely_reported);
	else
		machine_reset(machine, REASON_LANE_FAILED);
}

/* The leg can overtake a lossy lane. If the peer has died instead, a probe will show it. */
static bool resend_note_may_come(const struct machine *machine)
{
	return !is_lossless(machine) && !is_broken(machine) &&
	       (machine_heard(machine, LANE_NOTE_LEAVE) ||
		machine_heard(machine, LANE_NOTE_FOLLOW));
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

	if (verdict == RESYNC_FOUND)
		begin_skipping(machine, sizeof(bytes), from);
	else if (resend_note_may_come(machine) ||
		 (!is_hung_up(machine) && (verdict == RESYNC_INCOMPLETE || !is_broken(machine))))
		return false;
	else if (!is_broken(machine) && !is_lossless(machine))
		abandon_lane(machine);
	else if (verdict == RESYNC_ABSENT && is_broken(machine))
		skip_bare_bytes(machine);
	else
		lose_peer(machine, false); /* had it owed bytes, its guard would have reset */
	return true;
}

static bool step_rx_left(struct machine *machine)
{
	bool is_followed = machine->leads || machine_heard(machine, LANE_NOTE_FOLLOW);

	if (machine_heard(machine, LANE_NOTE_RESEND) && has_told(machine, LANE_NOTE_CLOSED) &&
	    value_of(machine, LANE_NOTE_RESEND) > lane_status(machine).consumed)
		machine->rx = RX_DONE;
	else if (machine_heard(machine, LANE_NOTE_RESEND))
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
	    (is_broken(machine) && !is_lossless(machine)))
		return false;
	if (machine->reported != lane_status(machine).consumed)
		report_consumed(machine);
	else if (machine->is_delivered && machine->surely_reported != machine->reported)
		machine->surely_reported = machine->reported;
	else
		return false;
	return true;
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
	size_t unread = machine_lane_unread(machine);
	/* Bytes that had arrived stay readable on the lane until the leg has them too. */
	if (machine_reads_lane(machine) && unread &&
	    (!has_caught_up || leg_unread(machine->leg->fd) < unread))
		return false;
	if (!has_caught_up && !is_hung_up(machine))
		return false;
	machine->cut = !has_caught_up && !is_closed_everywhere(machine);
	return_to_leg(machine);
	end_rx(machine);
	return true;
}

/* Only the leg can say whether the peer closed or reset, so the end waits for it. */
static bool step_rx_last(struct machine *machine)
{
	/* These are a resend that proved needless, or else hidden I/O. The FIN is behind them. */
	while (leg_skip(machine->leg, INT32_MAX))
		machine->cut |= is_lossless(machine) && !has_told(machine, LANE_NOTE_LEAVE) &&
				!machine_heard(machine, LANE_NOTE_LEAVE);
	if (machine_lane_unread(machine) || !is_hung_up(machine))
		return false;
	/* The reset is the guard of a peer that died after the whole of its stream had come. */
	if (machine->saw_end && is_broken(machine) && !machine_heard(machine, LANE_NOTE_CLOSED))
		sys_get_int_option(machine->leg->fd, SOL_SOCKET, SO_ERROR);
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
