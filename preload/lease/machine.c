#include "lease/machine.h"

#include <sys/epoll.h>

#include "base/clock.h"
#include "base/log.h"

#define HANGUP (POLLRDHUP | POLLHUP | POLLERR)
/* With more than this on the leg, a full lane on top might not fit there at a hand-back. */
#define BACKLOG_LIMIT ((size_t)128 * 1024)
#define PROBE_INTERVAL (100 * MILLISECOND)

static bool has_told(const struct machine *machine, enum lane_note note)
{
	return machine->told & LANE_HEARD(note);
}

static void tell(struct machine *machine, enum lane_note note, uint64_t value)
{
	machine->told |= LANE_HEARD(note);
	machine->lane->ops->tell(machine->lane, note, value);
}

static uint64_t value_of(const struct machine *machine, enum lane_note note)
{
	return machine->lane->ops->heard(machine->lane, note);
}

static bool is_delivered(const struct machine *machine)
{
	return machine->lane->ops->delivered(machine->lane);
}

static struct lane_status lane_status(const struct machine *machine)
{
	struct lane_status status;

	machine->lane->ops->status(machine->lane, 0, false, &status);
	return status;
}

size_t machine_lane_unread(const struct machine *machine)
{
	struct lane_status status = lane_status(machine);

	return status.arrived - status.consumed;
}

struct kept {
	uint64_t from, to;
};

static struct kept kept_bytes(const struct machine *machine)
{
	struct kept kept;

	machine->lane->ops->sent(machine->lane, &kept.to, &kept.from);
	return kept;
}

size_t machine_unsent(const struct machine *machine)
{
	return machine->tx == TX_RESEND ? kept_bytes(machine).to - machine->resend_from : 0;
}

uint64_t machine_tcp_left(const struct machine *machine)
{
	if (!machine_heard(machine, LANE_NOTE_SWITCH))
		return UINT64_MAX;
	uint64_t offset = value_of(machine, LANE_NOTE_SWITCH);
	return offset > machine->tcp_received ? offset - machine->tcp_received : 0;
}

/* Shared memory loses nothing when a process dies, so a hang-up on the leg is all that happened. */
static bool is_lossless(const struct machine *machine)
{
	return machine->lane->ops->transport == LANE_SHM;
}

static bool is_hung_up(const struct machine *machine)
{
	return machine->leg_events & HANGUP;
}

bool machine_awaits_return(const struct machine *machine)
{
	if (machine->course == COURSE_LEAVING)
		return machine_lane_unread(machine);
	return machine->tcp_received < machine->return_mark && !is_hung_up(machine) &&
	       machine->tcp_received + leg_unread(machine->leg) < machine->return_mark;
}

static bool is_closed_everywhere(const struct machine *machine)
{
	return machine->closed && !machine->shared;
}

static void give_reason(struct machine *machine, enum reason reason)
{
	if (machine->reason == REASON_NONE)
		machine->reason = reason;
}

static void finish_tx(struct machine *machine)
{
	bool aborts = is_closed_everywhere(machine) && machine_lane_unread(machine) &&
		      machine->course != COURSE_LEFT;

	machine->tx = TX_DONE;
	if (!aborts)
		leg_set_aborting(machine->leg, &machine->options, false);
	if (machine->shut_write)
		sys_call(SYS_shutdown, machine->leg, SHUT_WR);
}

void machine_reset(struct machine *machine, enum reason reason)
{
	log_error("resetting the connection on descriptor %d: %s", machine->leg,
		  reason_text(reason));
	leg_reset(machine->leg);
	machine->lane->ops->abandon(machine->lane);
	machine->reason = reason;
	machine->error = ECONNRESET;
	machine->course = COURSE_PEER_GONE;
	machine->tx = TX_DONE;
	machine->rx = RX_DONE;
	machine->changes++;
}

/* The course: how the lane's life goes. */

/* If we die with bytes still to resend, the peer must not take what it got for the whole. */
static void guard_kept_bytes(struct machine *machine)
{
	struct kept kept = kept_bytes(machine);

	if (kept.from != kept.to)
		leg_set_aborting(machine->leg, &machine->options, true);
}

static void begin_leaving(struct machine *machine, enum reason reason)
{
	give_reason(machine, reason);
	guard_kept_bytes(machine);
	machine->left_at = lane_status(machine).consumed;
	tell(machine, LANE_NOTE_LEAVE, machine->left_at);
	machine->course = COURSE_LEAVING;
	/* With nothing to send, we would not notice a break that swallowed the answer. */
	if (!is_lossless(machine))
		machine->lane->ops->keep_alive(machine->lane, PROBE_INTERVAL);
}

static void begin_resending(struct machine *machine, uint64_t from)
{
	if (machine->tx != TX_TCP && !is_hung_up(machine) &&
	    !leg_has_sent(machine->leg, machine->tx_switch_offset, machine->connected_here) &&
	    leg_is_established(machine->leg)) {
		machine_reset(machine, REASON_HIDDEN_IO);
		return;
	}
	machine->resend_from = from;
	machine->tx = TX_RESEND;
}

static void resend_what_was_left(struct machine *machine)
{
	uint64_t consumed = value_of(machine, LANE_NOTE_LEAVE);
	struct kept kept = kept_bytes(machine);

	if (consumed < kept.from || consumed > kept.to)
		machine_reset(machine, REASON_PEER_VERSION);
	else
		begin_resending(machine, consumed);
}

static void agree_to_leave(struct machine *machine)
{
	machine->course = COURSE_LEFT;
	machine->saw_end &= !machine_lane_unread(machine) && machine->rx == RX_LANE;
	if (machine_lane_unread(machine))
		machine->return_mark =
			size_min(value_of(machine, LANE_NOTE_SWITCH) + machine_lane_unread(machine),
				 machine->tcp_received + leg_sure_capacity(machine->leg));
	machine->rx = RX_DONE;
	resend_what_was_left(machine);
}

static void fail_over(struct machine *machine)
{
	uint64_t from = kept_bytes(machine).from;

	give_reason(machine, REASON_LANE_FAILED);
	machine->course = COURSE_FAILED;
	/* A reader that may not have heard SWITCH gets no header: there is nothing to resend. */
	if (machine->tx == TX_LANE || (machine->tx == TX_SWITCHING && is_delivered(machine))) {
		machine->resync = resync_encode(machine->tx_switch_offset, from);
		machine->resync_left = sizeof(machine->resync);
		guard_kept_bytes(machine);
	}
	begin_resending(machine, from);
}

static void lose_peer(struct machine *machine, bool cut)
{
	give_reason(machine, REASON_PEER_CLOSED);
	machine->course = COURSE_PEER_GONE;
	machine->cut = cut;
	/* A hand-back now needs the leg's last bytes and its FIN, without anybody reading. */
	if (machine->rx == RX_READY && machine_heard(machine, LANE_NOTE_SWITCH) &&
	    leg_unread(machine->leg) < machine_tcp_left(machine))
		leg_take_in(machine->leg, machine_tcp_left(machine));
	/* After a failure, a FIN may be only a half-close: a resend goes on until it is refused. */
	if (machine->tx < TX_RESEND)
		finish_tx(machine);
}

/* The kernel resets for a process that dies with unread bytes. */
static void mourn_peer(struct machine *machine)
{
	struct kept kept = kept_bytes(machine);
	bool resets = kept.from != kept.to && !machine->saw_end && !(machine->leg_events & POLLHUP);
	/* A reset of our own making would empty the leg, so it waits for those bytes to be read. */
	bool waits = resets && leg_unread(machine->leg);

	if (resets && !waits)
		leg_reset(machine->leg);
	lose_peer(machine, waits);
}

static void abandon_lane(struct machine *machine)
{
	machine->lane->ops->abandon(machine->lane);
	machine->news |= machine->lane->ops->news(machine->lane) | LANE_BROKEN;
}

/* The peer may have had our LEAVE and be plain TCP by now, so it gets no header. */
static void leave_in_doubt(struct machine *machine)
{
	machine->course = COURSE_FAILED;
	resend_what_was_left(machine);
}

/* No FIN and no byte of a switched direction is sent on the leg while the lane lives. */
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
	/* Once both ends have shut down, TCP would have no connection left to reset. */
	if (machine->closed && machine->shut_write && machine->saw_end)
		leg_prevent_reset(machine->leg);
	else if (machine->closed && machine_lane_unread(machine))
		leg_set_aborting(machine->leg, &machine->options, true);
	tell(machine, LANE_NOTE_CLOSED, 0);
}

/* Only the kernel can answer later bytes with a reset, so the lane ends here. */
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
	if (machine_heard(machine, LANE_NOTE_LEAVE)) {
		begin_leaving(machine, REASON_PEER_LEFT);
	} else if (react_to_leg(machine)) {
		return true;
	} else if (is_closed_everywhere(machine)) {
		tell_closed(machine);
	} else if (machine->wants_leave || machine->closed) {
		begin_leaving(machine, REASON_SHARED);
	} else if (machine->shut_read && machine->shut_write) {
		step_shut_both_ways(machine);
	} else if (machine->news & LANE_CRAMPED) {
		begin_leaving(machine, REASON_NO_LOCKED_MEMORY);
	} else {
		return false;
	}
	return true;
}

static bool step_running(struct machine *machine)
{
	if (has_told(machine, LANE_NOTE_CLOSED) && is_delivered(machine)) {
		finish_tx(machine);
		machine->rx = RX_DONE;
		machine->course = COURSE_LEFT;
	} else if (machine_heard(machine, LANE_NOTE_CLOSED)) {
		lose_peer(machine, false);
	} else if (machine->news & LANE_BROKEN) {
		fail_over(machine);
	} else {
		/* On the leg, the answer to CLOSED can overtake the news of its delivery. */
		return !has_told(machine, LANE_NOTE_CLOSED) && step_open(machine);
	}
	return true;
}

static bool step_leaving(struct machine *machine)
{
	bool answered = machine_heard(machine, LANE_NOTE_LEAVE);

	if (answered && is_delivered(machine))
		agree_to_leave(machine);
	else if (answered && machine->news & LANE_BROKEN)
		leave_in_doubt(machine);
	else if (machine_heard(machine, LANE_NOTE_CLOSED))
		lose_peer(machine, false);
	else if (machine->news & LANE_BROKEN)
		fail_over(machine);
	else
		return !answered && react_to_leg(machine);
	return true;
}

static bool step_course(struct machine *machine)
{
	if (machine->course == COURSE_RUNNING)
		return step_running(machine);
	return machine->course == COURSE_LEAVING && step_leaving(machine);
}

static bool is_staying(const struct machine *machine)
{
	return machine->course == COURSE_RUNNING && !machine->wants_leave && !machine->closed &&
	       !has_told(machine, LANE_NOTE_CLOSED);
}

/* Sending. */

static bool want_leave(struct machine *machine, enum reason reason)
{
	if (machine->wants_leave)
		return false;
	give_reason(machine, reason);
	machine->wants_leave = true;
	return true;
}

static bool step_tx_tcp(struct machine *machine)
{
	if (!machine_heard(machine, LANE_NOTE_READY) || !machine->may_switch_tx)
		/* The reader may be blocked on the leg, where only a FIN can reach it. */
		return machine->shut_write && want_leave(machine, REASON_SHUT_DOWN);
	if (!leg_has_sent(machine->leg, machine->tcp_sent, machine->connected_here))
		return want_leave(machine, REASON_HIDDEN_IO);
	leg_push(machine->leg);
	machine->tx_switch_offset = machine->tcp_sent;
	machine->backlogged = true;
	tell(machine, LANE_NOTE_SWITCH, machine->tx_switch_offset);
	machine->tx = TX_SWITCHING;
	return true;
}

static bool step_tx_switched(struct machine *machine)
{
	/* REACHED is for waking us: nothing else tells of a leg that has drained. */
	machine->backlogged = machine->backlogged && !machine_heard(machine, LANE_NOTE_REACHED) &&
			      leg_unacknowledged(machine->leg) > BACKLOG_LIMIT;
	if (machine->tx == TX_SWITCHING && is_delivered(machine) && !machine->backlogged)
		machine->tx = TX_LANE;
	else if (machine->shut_write && !has_told(machine, LANE_NOTE_END))
		tell(machine, LANE_NOTE_END, 0);
	else
		return false;
	return true;
}

static ssize_t resend_some(struct machine *machine)
{
	if (machine->resync_left) {
		const char *end = (const char *)(&machine->resync + 1);
		ssize_t size = sys_send(machine->leg, end - machine->resync_left,
					machine->resync_left, MSG_DONTWAIT);

		machine->resync_left -= size > 0 ? (size_t)size : 0;
		return size;
	}
	if (!machine_unsent(machine))
		return 0;
	struct iovec run = machine->lane->ops->kept(machine->lane, machine->resend_from);
	ssize_t size = sys_send(machine->leg, run.iov_base, run.iov_len, MSG_DONTWAIT);
	machine->resend_from += size > 0 ? (size_t)size : 0;
	return size;
}

static bool step_tx_resend(struct machine *machine)
{
	ssize_t size;

	while ((size = resend_some(machine)) > 0)
		;
	/* A reader that is not reading must not hold up a program that is waiting to go on. */
	if (size == -EAGAIN && (machine->wants_leave || machine->closed)) {
		leg_make_room(machine->leg, machine_unsent(machine) + machine->resync_left);
		while ((size = resend_some(machine)) > 0)
			;
	}
	if (size == -EAGAIN || size == -ENOBUFS || size == -ENOMEM)
		return false;
	/* The kernel reports an error once, and this one was the program's. */
	if (size < 0 && size != -EPIPE)
		machine->error = (int)-size;
	finish_tx(machine);
	return true;
}

/* After a failure the leg stays open for the peer's header, so its end of file cannot wait. */
static bool step_tx_done(struct machine *machine)
{
	if (machine->course != COURSE_FAILED || !is_closed_everywhere(machine) ||
	    machine->shut_write)
		return false;
	machine->shut_write = true;
	finish_tx(machine);
	return true;
}

static bool step_tx(struct machine *machine)
{
	if (machine->tx == TX_RESEND)
		return step_tx_resend(machine);
	if (machine->tx == TX_DONE)
		return step_tx_done(machine);
	if (!is_staying(machine))
		return false;
	return machine->tx == TX_TCP ? step_tx_tcp(machine) : step_tx_switched(machine);
}

/* Receiving. */

static bool step_rx_tcp(struct machine *machine)
{
	if (!is_staying(machine) || !machine->may_switch_rx)
		return false;
	if (!leg_has_received(machine->leg, machine->tcp_received))
		return want_leave(machine, REASON_HIDDEN_IO);
	tell(machine, LANE_NOTE_READY, 0);
	machine->rx = RX_READY;
	return true;
}

static void end_rx(struct machine *machine)
{
	machine->rx = RX_DONE;
	if (!machine->cut)
		return;
	leg_reset(machine->leg);
	machine->error = ECONNRESET;
}

static bool step_rx_ready(struct machine *machine)
{
	uint64_t left = machine_tcp_left(machine);

	if (machine->course == COURSE_FAILED && is_hung_up(machine) &&
	    leg_unread(machine->leg) < left) {
		lose_peer(machine, false);
		return true;
	}
	if (left && machine->course == COURSE_PEER_GONE && is_hung_up(machine)) {
		size_t unread = leg_unread(machine->leg);

		/* The leg was reset short of the switch, so the lane's bytes would follow a gap. */
		if (!unread && !machine->cut)
			machine->cut = !machine->saw_end || machine->leg_events & POLLHUP;
		if (unread && (machine->cut || unread > left || machine_lane_unread(machine)))
			return false;
		end_rx(machine);
		return true;
	}
	if (left)
		return false;
	if (machine->tcp_received == value_of(machine, LANE_NOTE_SWITCH)) {
		if (machine->course == COURSE_RUNNING && !has_told(machine, LANE_NOTE_CLOSED))
			tell(machine, LANE_NOTE_REACHED, 0);
		machine->rx = RX_LANE;
		/* The bytes that made it readable have been read since. */
		machine->leg_events &= ~(uint32_t)POLLIN;
	} else if (lane_status(machine).arrived ||
		   (is_lossless(machine) && machine->course != COURSE_FAILED)) {
		machine_reset(machine, REASON_HIDDEN_IO);
	} else {
		/* The writer gave the lane up while its SWITCH was on the way, and went on. */
		abandon_lane(machine);
		machine->rx = RX_DONE;
	}
	return true;
}

static ssize_t drop_from_leg(const struct machine *machine, size_t size)
{
	return sys_recv(machine->leg, NULL, size, MSG_DONTWAIT | MSG_TRUNC);
}

/* After `header` bytes, the leg repeats the lane from position `from`. */
static void begin_skipping(struct machine *machine, size_t header, uint64_t from)
{
	struct lane_status status = lane_status(machine);

	machine->skip = header + status.consumed - from;
	machine->saw_end &= status.consumed == status.arrived;
	machine->rx = RX_SKIP;
	if (from > status.consumed)
		machine_reset(machine, REASON_PEER_VERSION);
}

static bool step_rx_resync(struct machine *machine)
{
	struct lane_status status = lane_status(machine);
	struct resync bytes = {0};
	uint64_t from = 0;
	/* An empty leg is not read, which would use up an error that is the program's. */
	ssize_t size = leg_unread(machine->leg) ? sys_recv(machine->leg, &bytes, sizeof(bytes),
							   MSG_DONTWAIT | MSG_PEEK)
						: 0;

	switch (resync_decode(&bytes, size > 0 ? (size_t)size : 0, machine->tcp_received, &from)) {
	case RESYNC_INCOMPLETE:
		if (!is_hung_up(machine))
			return false;
		/* A peer that told LEAVE resets if it dies owing bytes, so its FIN is the end. */
		if (machine_heard(machine, LANE_NOTE_LEAVE) && has_told(machine, LANE_NOTE_LEAVE)) {
			begin_skipping(machine, 0, machine->left_at);
			break;
		}
		/* With no reader left, a reset could only harm a peer that has heard CLOSED. */
		lose_peer(machine,
			  !machine_heard(machine, LANE_NOTE_END) && !is_closed_everywhere(machine));
		break;
	case RESYNC_ABSENT:
		/* A peer that heard our LEAVE before the break resends bare. */
		if (has_told(machine, LANE_NOTE_LEAVE)) {
			begin_skipping(machine, 0, machine->left_at);
			break;
		}
		/* A peer that heard CLOSED writes on the leg, and our close will answer that. */
		if (status.arrived && !has_told(machine, LANE_NOTE_CLOSED))
			machine_reset(machine, REASON_HIDDEN_IO);
		machine->rx = RX_DONE;
		break;
	case RESYNC_FOUND:
		begin_skipping(machine, sizeof(bytes), from);
		break;
	}
	return true;
}

static bool step_rx_skip(struct machine *machine)
{
	while (machine->skip && leg_unread(machine->leg)) {
		ssize_t size = drop_from_leg(machine, machine->skip);

		if (size <= 0)
			break;
		machine->skip -= (size_t)size;
	}
	if (machine->skip && !is_hung_up(machine))
		return false;
	machine->cut = machine->skip;
	end_rx(machine);
	return true;
}

/* Only the leg can say whether the peer closed or reset, so the end waits for it. */
static bool step_rx_last(struct machine *machine)
{
	size_t extra = leg_unread(machine->leg);

	/* Over verbs these are a fail-over that proved needless. The FIN is behind them. */
	if (extra) {
		drop_from_leg(machine, extra);
		machine->cut |= is_lossless(machine);
	}
	if (machine_lane_unread(machine) || !is_hung_up(machine))
		return false;
	end_rx(machine);
	return true;
}

static bool step_rx(struct machine *machine)
{
	bool lane_is_over = machine->course == COURSE_FAILED || machine->course == COURSE_PEER_GONE;

	if (machine->rx <= RX_READY && lane_is_over &&
	    (machine->rx == RX_TCP || !machine_heard(machine, LANE_NOTE_SWITCH))) {
		machine->cut &= !leg_unread(machine->leg);
		end_rx(machine);
		return true;
	}
	switch (machine->rx) {
	case RX_TCP:
		return step_rx_tcp(machine);
	case RX_READY:
		return step_rx_ready(machine);
	case RX_LANE:
		if (machine->course == COURSE_FAILED)
			return step_rx_resync(machine);
		return lane_is_over && step_rx_last(machine);
	case RX_SKIP:
		return step_rx_skip(machine);
	default:
		return false;
	}
}

/* The leg first: whatever made the peer touch it was on the lane before. */
static void look(struct machine *machine)
{
	uint32_t events = sys_poll_now(machine->leg, POLLIN | POLLOUT | POLLRDHUP);

	machine->lane->ops->refresh(machine->lane);
	uint32_t news = machine->lane->ops->news(machine->lane);
	machine->changes += news != machine->news || (events ^ machine->leg_events) & HANGUP;
	machine->leg_events = events;
	machine->news |= news;
	if (machine->course <= COURSE_LEAVING)
		machine->saw_end |= machine_heard(machine, LANE_NOTE_END) &&
				    !machine_heard(machine, LANE_NOTE_CLOSED);
	/* The close was orderly, though a write of ours may yet draw a reset. */
	machine->saw_end |=
		machine_heard(machine, LANE_NOTE_CLOSED) && (events & HANGUP) == POLLRDHUP;
}

void machine_run(struct machine *machine)
{
	look(machine);
	while (step_course(machine) || step_rx(machine) || step_tx(machine))
		machine->changes++;
}

void machine_start(struct machine *machine, struct lane *lane)
{
	machine->lane = lane;
	machine->tx = TX_TCP;
	machine->rx = RX_TCP;
	leg_set_keepalive(machine->leg, &machine->options, !is_lossless(machine));
}

bool machine_is_stranded(const struct machine *machine)
{
	return machine->course == COURSE_PEER_GONE && is_hung_up(machine) && machine->rx != RX_DONE;
}

bool machine_is_finished(const struct machine *machine)
{
	if (machine->tx != TX_DONE)
		return false;
	/* Bytes that came after the kernel had been shut down would make it reset. */
	if (machine->rx == RX_DONE)
		return !machine->shut_read || is_closed_everywhere(machine) ||
		       !machine_awaits_return(machine);
	if (!machine->closed)
		return false;
	if (machine->course == COURSE_PEER_GONE)
		return !machine->shared || is_hung_up(machine);
	/* After a failure, the peer's header must not draw a reset, which loses bytes. */
	return !machine->shared && machine->rx == RX_READY && leg_unread(machine->leg);
}

void machine_stop(struct machine *machine)
{
	leg_set_keepalive(machine->leg, &machine->options, false);
	if (is_closed_everywhere(machine)) {
		if (machine->course == COURSE_PEER_GONE && machine_lane_unread(machine))
			leg_set_aborting(machine->leg, &machine->options, true);
		return;
	}
	/* An end of file that has been seen must stay, though the FIN is still on its way. */
	if (machine->shut_read || (machine->saw_end && machine->rx == RX_DONE))
		sys_call(SYS_shutdown, machine->leg, SHUT_RD);
	/* Bytes that crossed our CLOSED are lost, so none may follow them on the leg. */
	if (has_told(machine, LANE_NOTE_CLOSED) && machine_lane_unread(machine))
		leg_reset(machine->leg);
}

uint32_t machine_leg_interest(const struct machine *machine)
{
	return EPOLLRDHUP | (machine->rx >= RX_LANE ? EPOLLIN : 0) |
	       (machine->tx == TX_RESEND ? EPOLLOUT : 0);
}
