/* The switch machine's sending half: from the leg to the lane, and resending on the way back. */
#include "lease/steps.h"

/* With more than this on the leg, a full lane on top might not fit there at a resend. */
#define BACKLOG_LIMIT ((size_t)128 * 1024)

static void send_fin(struct machine *machine)
{
	machine->sent_fin = true;
	sys_call(SYS_shutdown, machine->leg->fd, SHUT_WR);
}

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
	if (!machine_heard(machine, LANE_NOTE_READY) || !machine->wishes->may_switch_tx ||
	    !leg_will_drain(machine)) {
		/* The reader may be blocked on the leg, where only a FIN can reach it. */
		if (machine->wishes->shut_write)
			begin_leaving(machine, REASON_SHUT_DOWN);
		return machine->wishes->shut_write;
	}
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

/*
 * A reader must be able to tell our death from the end of the stream. On a lossy lane it cannot. On
 * a lossless one it can until it hands over, and then it guards us, if it can send us a header.
 */
static bool needs_guard(const struct machine *machine)
{
	return machine->tx == TX_LANE && (!is_lossless(machine) || machine->rx != RX_LANE);
}

static bool step_tx_switched(struct machine *machine)
{
	/* REACHED also wakes us: nothing else tells of a leg that has drained. */
	if (machine->tx == TX_SWITCHING && (machine_heard(machine, LANE_NOTE_REACHED) ||
					    leg_unacknowledged(machine->leg->fd) <= BACKLOG_LIMIT))
		machine->tx = TX_LANE;
	else if (needs_guard(machine) != machine->leg->options.aborts)
		leg_set_aborting(machine->leg, needs_guard(machine));
	else if (machine->wishes->shut_write && !has_told(machine, LANE_NOTE_END))
		tell(machine, LANE_NOTE_END, 0);
	else
		return false;
	return true;
}

static ssize_t resend_some(struct machine *machine)
{
	if (!machine->resync_left && !machine_unsent(machine))
		return 0;
	/* A send would use up the kernel's error, which is all that tells an heir of a reset. */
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

static bool step_tx_resend(struct machine *machine)
{
	bool has_bytes = machine->resync_left || machine_unsent(machine);
	ssize_t size;

	while ((size = resend_some(machine)) > 0)
		;
	/* A reader that is not reading must not hold up a program that is waiting to go on. */
	if (size == -EAGAIN && hands_over(machine)) {
		leg_make_room(machine->leg->fd, machine_unsent(machine) + machine->resync_left);
		while ((size = resend_some(machine)) > 0)
			;
	}
	if (has_bytes) {
		/* The lane had sent these at once, whatever TCP_CORK or Nagle's algorithm say. */
		leg_push(machine->leg->fd);
		/* The peer may have died before a header could guard it. */
		look_at_leg(machine);
	}
	if (size == -EAGAIN || size == -ENOBUFS || size == -ENOMEM)
		return false;
	/* The kernel reports an error once, and this one was the program's. */
	if (size < 0 && size != -EPIPE)
		machine->leg->error = (int)-size;
	finish_tx(machine);
	return true;
}

static bool step_tx_done(struct machine *machine)
{
	if (machine->sent_fin || !(machine->wishes->shut_write || lingers(machine)))
		return false;
	send_fin(machine);
	return true;
}

/*
 * A peer that dies just before our resend has nothing unread in its kernel, which sends a FIN where
 * TCP would have reset. Only one that has left the lane can send a FIN and live on.
 */
static bool has_died_before_resend(const struct machine *machine)
{
	if (!machine->leads || !is_hung_up(machine) || !is_lossless(machine) ||
	    machine_heard(machine, LANE_NOTE_END) || machine_heard(machine, LANE_NOTE_CLOSED))
		return false;
	return keeps_bytes(machine) &&
	       (!machine_heard(machine, LANE_NOTE_FOLLOW) || machine->leg_events & POLLERR) &&
	       leg_was_ended_before(machine->leg, machine->tx_switch_offset);
}

bool step_tx(struct machine *machine)
{
	if (!machine->resend_came_late && has_died_before_resend(machine)) {
		machine->resend_came_late = true;
		machine->leg->error = ECONNRESET;
		return true;
	}
	if (machine->tx == TX_RESEND)
		return step_tx_resend(machine);
	if (machine->tx == TX_DONE)
		return step_tx_done(machine);
	if (!is_staying(machine))
		return false;
	return machine->tx == TX_TCP ? step_tx_tcp(machine) : step_tx_switched(machine);
}
