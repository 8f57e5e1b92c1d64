/* The switch machine's sending half: from the leg to the lane, and resending on the way back. */
#include "lease/steps.h"

/* With more than this on the leg, a full lane on top might not fit there at a resend. */
#define BACKLOG_LIMIT ((size_t)128 * 1024)

/* A full leg drains before the lane is used, which only a reader that is reading lets it do. */
static bool leg_will_drain(struct machine *machine)
{
	size_t backlog = leg_unacknowledged(machine->leg->fd);
	uint64_t acknowledged = machine->leg->sent - backlog + 1;

	if (backlog <= BACKLOG_LIMIT)
		return true;
	if (!machine->backlog_mark)
		machine->backlog_mark = acknowledged;
	return acknowledged > machine->backlog_mark + BACKLOG_LIMIT;
}

static bool step_tx_tcp(struct machine *machine)
{
	if (!machine_heard(machine, LANE_NOTE_READY) || !machine->requests->may_switch_tx ||
	    !leg_will_drain(machine))
		return false;
	if (!leg_has_sent(machine->leg)) {
		begin_leaving(machine, REASON_HIDDEN_IO);
		return true;
	}
	leg_push(machine->leg->fd);
	machine->tx_switch_offset = machine->leg->sent;
	tell(machine, LANE_NOTE_SWITCH, machine->tx_switch_offset);
	machine->tx = TX_SWITCHING;
	return true;
}

/* REACHED also wakes us: nothing else tells of a leg that has drained. */
static bool step_tx_switching(struct machine *machine)
{
	if (!machine_heard(machine, LANE_NOTE_REACHED) &&
	    leg_unacknowledged(machine->leg->fd) > BACKLOG_LIMIT)
		return false;
	machine->tx = TX_LANE;
	return true;
}

/* SO_LINGER 0: a death that loses bytes must not look like the end of the stream. */
static bool step_tx_lane(struct machine *machine)
{
	bool aborts = can_lose_bytes(machine) && !is_at_rest(machine);

	if (aborts == machine->leg->options.aborts)
		return false;
	leg_set_aborting(machine->leg, aborts);
	return true;
}

/* Until the peer's resend has come, the kernel would not know that our death leaves bytes unread.
 */
static bool would_reset(const struct machine *machine)
{
	return must_abort(machine) ||
	       (can_lose_notes(machine) && machine->course == COURSE_LEFT && !machine->leads &&
		machine->rx != RX_DONE && !machine->requests->hands_over &&
		!has_left_lane(machine) && machine_lane_unread(machine));
}

void finish_tx(struct machine *machine)
{
	machine->tx = TX_DONE;
	leg_set_aborting(machine->leg, would_reset(machine));
}

static ssize_t resend_some(struct machine *machine)
{
	/* A send would use up the kernel's error, which is all that tells a holder of a reset. */
	if (leg_poll(machine->leg, 0) & POLLERR)
		return -EPIPE;
	if (machine->resync_left) {
		const char *end = (const char *)(&machine->resync + 1);
		ssize_t size =
			leg_resend(machine->leg, end - machine->resync_left, machine->resync_left);

		machine->resync_left -= size > 0 ? (size_t)size : 0;
		return size;
	}

	struct iovec run = machine->lane->ops->kept(machine->lane, machine->resend_from);
	ssize_t size = leg_resend(machine->leg, run.iov_base, run.iov_len);

	machine->resend_from += size > 0 ? (size_t)size : 0;
	return size;
}

/* 0, or the negative error number that stopped it. */
static int resend_all(struct machine *machine)
{
	ssize_t size = 0;

	while (size >= 0 && (machine->resync_left || machine_unsent(machine)))
		size = resend_some(machine);
	return size < 0 ? (int)size : 0;
}

static int resend(struct machine *machine)
{
	int fd = machine->leg->fd, error = resend_all(machine);

	/* The program was told that these bytes were sent, so the kernel must hold them now. */
	if (error == -EAGAIN) {
		struct leg_room before =
			leg_make_room(fd, machine_unsent(machine) + machine->resync_left);

		error = resend_all(machine);
		leg_restore_room(fd, &before);
	}
	/* The lane had sent these at once, whatever TCP_CORK or Nagle's algorithm say. */
	leg_push(fd);
	/* The peer may have died before they came. */
	look_at_leg(machine);
	return error;
}

bool step_tx_resend(struct machine *machine)
{
	if (machine->tx != TX_RESEND)
		return false;

	int error = machine->resync_left || machine_unsent(machine) ? resend(machine) : 0;

	if (error == -EAGAIN || error == -ENOBUFS || error == -ENOMEM)
		return false;
	/* The kernel reports an error once, and this one was the program's. */
	if (error && error != -EPIPE)
		machine->leg->error = -error;
	if (!error && !can_lose_bytes(machine))
		tell(machine, LANE_NOTE_RESENT, 0);
	finish_tx(machine);
	return true;
}

void shut_leg_for_reading(struct machine *machine)
{
	if (!machine->requests->shut_read || machine->has_shut_read ||
	    is_closed_everywhere(machine) || machine_awaits_return(machine))
		return;
	machine->has_shut_read = true;
	sys_call(SYS_shutdown, machine->leg->fd, SHUT_RD);
}

/* An abortive close has none: its reset must be the first that the peer hears of the end. */
static bool owes_fin_of_close(const struct machine *machine)
{
	return lingers(machine) && !machine->requests->is_exiting && !leg_would_abort(machine->leg);
}

static bool step_tx_done(struct machine *machine)
{
	const struct requests *requests = machine->requests;

	if (machine->leg->options.aborts && !requests->closed && !would_reset(machine)) {
		leg_set_aborting(machine->leg, false);
		return true;
	}
	/* Before the FIN, so that bytes which the peer sends on seeing it draw their reset. */
	if (machine->rx == RX_DONE)
		shut_leg_for_reading(machine);
	if (machine->sent_fin || !(requests->shut_write || owes_fin_of_close(machine)))
		return false;
	machine->sent_fin = true;
	sys_call(SYS_shutdown, machine->leg->fd, SHUT_WR);
	return true;
}

/*
 * A peer that sends a FIN and lives on has told RESENT. Where notes can be lost, it has sent a
 * header, unless an end was leaving. If it never switched, a reset for our resend shows its death.
 */
static bool is_peer_dead(const struct machine *machine)
{
	bool was_reset = machine->leg_events & POLLERR && !machine_heard(machine, LANE_NOTE_CLOSED);

	if (!can_lose_notes(machine))
		return was_reset || !machine_heard(machine, LANE_NOTE_RESENT);
	return !has_peer_left(machine) && !has_told(machine, LANE_NOTE_LEAVE) &&
	       (machine->course == COURSE_PEER_GONE ||
		(was_reset && !machine_heard(machine, LANE_NOTE_SWITCH)));
}

/* Its kernel had nothing unread, and so has sent a FIN where TCP would have reset. */
static bool has_died_before_resend(const struct machine *machine)
{
	return machine->course >= COURSE_LEFT && is_hung_up(machine) && keeps_bytes(machine) &&
	       is_peer_dead(machine) && leg_was_ended_early(machine->leg);
}

bool step_tx(struct machine *machine)
{
	if (!machine->resend_came_late && has_died_before_resend(machine)) {
		machine->resend_came_late = true;
		machine->leg->error = ECONNRESET;
		return true;
	}
	switch (machine->tx) {
	case TX_TCP:
		return machine_is_running(machine) && step_tx_tcp(machine);
	case TX_SWITCHING:
		return machine_is_running(machine) && step_tx_switching(machine);
	case TX_LANE:
		return machine_is_running(machine) && step_tx_lane(machine);
	case TX_DONE:
		return step_tx_done(machine);
	default:
		return false;
	}
}
