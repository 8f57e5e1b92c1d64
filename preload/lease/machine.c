#include "lease/machine.h"

#include <sys/epoll.h>

#include "base/check.h"
#include "base/log.h"

#define HANGUP (POLLRDHUP | POLLHUP | POLLERR)
/* With more than this on the leg, a full lane on top might not fit there at a resend. */
#define BACKLOG_LIMIT ((size_t)128 * 1024)

static bool has_told(const struct machine *machine, enum lane_note note)
{
	return machine->told & LANE_HEARD(note);
}

static void tell(struct machine *machine, enum lane_note note, uint64_t value)
{
	INVARIANT(!has_told(machine, note));
	machine->told |= LANE_HEARD(note);
	machine->is_delivered = false;
	machine->lane->ops->tell(machine->lane, note, value);
}

static uint64_t value_of(const struct machine *machine, enum lane_note note)
{
	return machine->lane->ops->heard(machine->lane, note);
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

struct kept machine_kept(const struct machine *machine)
{
	struct kept kept;

	machine->lane->ops->sent(machine->lane, &kept.to, &kept.from);
	/* What an earlier lease left unread may not count as consumed yet. */
	if (kept.from < machine->tx_start)
		kept.from = machine->tx_start;
	return kept;
}

static bool keeps_bytes(const struct machine *machine)
{
	struct kept kept = machine_kept(machine);

	return kept.from != kept.to;
}

size_t machine_unsent(const struct machine *machine)
{
	return machine->tx == TX_RESEND ? machine_kept(machine).to - machine->resend_from : 0;
}

uint64_t machine_tcp_left(const struct machine *machine)
{
	if (!machine_heard(machine, LANE_NOTE_SWITCH))
		return UINT64_MAX;
	uint64_t offset = value_of(machine, LANE_NOTE_SWITCH), received = machine->leg->received;
	return offset > received ? offset - received : 0;
}

size_t machine_count_leg(const struct machine *machine)
{
	return machine->rx <= RX_READY ? leg_unread(machine->leg->fd) : 0;
}

static bool is_lossless(const struct machine *machine)
{
	return machine->lane->ops->is_lossless;
}

static bool is_broken(const struct machine *machine)
{
	return machine->news & LANE_BROKEN;
}

static bool is_hung_up(const struct machine *machine)
{
	return machine->leg_events & HANGUP;
}

static bool is_closed_everywhere(const struct machine *machine)
{
	return machine->wishes->closed && !machine->wishes->shared;
}

/* After a shutdown both ways, only the kernel can answer later bytes with a reset. */
static bool hands_over(const struct machine *machine)
{
	const struct wishes *wishes = machine->wishes;

	return wishes->hands_over || wishes->closed || (wishes->shut_read && wishes->shut_write);
}

static bool has_left_lane(const struct machine *machine)
{
	return machine->wishes->forsakes || machine->wishes->closed;
}

bool machine_reads_lane(const struct machine *machine)
{
	return machine->rx == RX_LANE || (machine->rx == RX_SKIP && !hands_over(machine));
}

bool machine_awaits_return(const struct machine *machine)
{
	const struct leg *leg = machine->leg;

	if (machine->rx == RX_SKIP)
		return machine_lane_unread(machine);
	return leg->received < machine->return_mark && !is_hung_up(machine) &&
	       leg->received + leg_unread(leg->fd) < machine->return_mark;
}

/* Before the lane: whatever made the peer touch the leg was told on the lane first. */
static void look_at_leg(struct machine *machine)
{
	uint32_t events = leg_poll(machine->leg, POLLIN | POLLOUT | POLLWRNORM | POLLRDHUP);

	machine->changes += ((events ^ machine->leg_events) & HANGUP) != 0;
	machine->leg_events = events;
}

static void give_reason(struct machine *machine, enum reason reason)
{
	if (machine->reason == REASON_NONE)
		machine->reason = reason;
}

/* As TCP does when its last holder closes it with unread bytes, unless both ends had shut down. */
static bool must_abort(const struct machine *machine)
{
	return is_closed_everywhere(machine) && machine_lane_unread(machine) &&
	       !(machine->wishes->shut_write && machine->saw_end) &&
	       (machine->rx != RX_DONE || has_told(machine, LANE_NOTE_CLOSED) ||
		machine->leg->received < machine->return_mark);
}

static void send_fin(struct machine *machine)
{
	machine->sent_fin = true;
	sys_call(SYS_shutdown, machine->leg->fd, SHUT_WR);
}

static void finish_tx(struct machine *machine)
{
	machine->tx = TX_DONE;
	leg_set_aborting(machine->leg, must_abort(machine));
}

void machine_reset(struct machine *machine, enum reason reason)
{
	log_error("resetting the connection on descriptor %d: %s", machine->leg->fd,
		  reason_text(reason));
	leg_reset(machine->leg->fd);
	machine->lane->ops->abandon(machine->lane);
	machine->reason = reason;
	machine->leg->error = ECONNRESET;
	machine->course = COURSE_PEER_GONE;
	machine->tx = TX_DONE;
	machine->rx = RX_DONE;
	machine->changes++;
}

/* The course: how the lease goes, and how it ends. */

static void report_consumed(struct machine *machine)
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

static void begin_leaving(struct machine *machine, enum reason reason)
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

static void lose_peer(struct machine *machine, bool cut)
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

static void take_news(struct machine *machine, uint32_t news)
{
	if (news & ~machine->news & LANE_BROKEN)
		machine->consumed_at_break = lane_status(machine).consumed;
	machine->changes += (news & ~machine->news) != 0;
	machine->news |= news;
}

static void abandon_lane(struct machine *machine)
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

static bool step_course(struct machine *machine)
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

static bool is_staying(const struct machine *machine)
{
	return machine->course == COURSE_RUNNING && !has_told(machine, LANE_NOTE_CLOSED);
}

/* Sending. */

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

/* A closed leg stays open for what the peer resends, which would otherwise draw a reset. */
static bool lingers(const struct machine *machine)
{
	return is_closed_everywhere(machine) && machine->course == COURSE_LEFT &&
	       machine->rx != RX_DONE && !must_abort(machine);
}

static bool step_tx_done(struct machine *machine)
{
	if (machine->sent_fin || !(machine->wishes->shut_write || lingers(machine)))
		return false;
	send_fin(machine);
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
static bool is_owed_the_rest(const struct machine *machine)
{
	bool is_followed = machine->leads || (has_told(machine, LANE_NOTE_LEAVE) &&
					      machine_heard(machine, LANE_NOTE_FOLLOW));
	bool has_died = is_hung_up(machine) && !machine_heard(machine, LANE_NOTE_FOLLOW);

	return machine->course == COURSE_LEFT && machine->tx == TX_DONE && is_followed &&
	       !has_died && machine->surely_reported == lane_status(machine).consumed;
}

/* An heir may read the same bytes from the leg, or has done so while a break kept FOLLOW from us.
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

static bool step_rx(struct machine *machine)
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

/* Delivery before news: a note that the peer told before it could hear ours is then among them. */
static void look_at_lane(struct machine *machine)
{
	struct lane *lane = machine->lane;

	lane->ops->refresh(lane);
	if (!machine->is_delivered && lane->ops->delivered(lane)) {
		machine->is_delivered = true;
		machine->reached_is_delivered |= has_told(machine, LANE_NOTE_REACHED);
		lane->ops->refresh(lane);
	}
	take_news(machine, lane->ops->news(lane));
	if (machine->course == COURSE_RUNNING)
		machine->saw_end |= machine_heard(machine, LANE_NOTE_END) &&
				    !machine_heard(machine, LANE_NOTE_CLOSED);
	/* The close was orderly, though a write of ours may yet draw a reset. */
	machine->saw_end |= machine_heard(machine, LANE_NOTE_CLOSED) &&
			    machine->course != COURSE_LEFT &&
			    (machine->leg_events & HANGUP) == POLLRDHUP;
}

static void check_invariants(const struct machine *machine)
{
	INVARIANT((machine->tx >= TX_RESEND) == (machine->course >= COURSE_LEFT));
	INVARIANT(machine->rx < RX_SKIP || machine->course >= COURSE_LEFT);
	INVARIANT(machine->tx != TX_LANE || machine_heard(machine, LANE_NOTE_READY));
	INVARIANT(machine->rx != RX_LANE || machine_heard(machine, LANE_NOTE_SWITCH));
	INVARIANT(!machine->leads || has_told(machine, LANE_NOTE_LEAVE));
	INVARIANT(!machine->sent_fin || machine->tx == TX_DONE);
	INVARIANT(machine->surely_reported <= machine->reported);
}

void machine_run(struct machine *machine)
{
	look_at_leg(machine);
	for (;; machine->changes++) {
		look_at_lane(machine);
		if (!step_course(machine) && !step_rx(machine) && !step_tx(machine))
			break;
	}
	check_invariants(machine);
}

void machine_start(struct machine *machine, struct lane *lane, struct leg *leg,
		   const struct wishes *wishes)
{
	*machine = (struct machine){.lane = lane, .leg = leg, .wishes = wishes};
	machine->tx_start = machine_kept(machine).to;
	machine->rx_start = lane_status(machine).consumed;
}

void machine_note_change(struct machine *machine)
{
	machine->changes++;
}

void machine_drop_remainder(struct machine *machine)
{
	INVARIANT(machine_is_stranded(machine));
	machine->rx = RX_DONE;
	machine->saw_end = false;
}

void machine_stop_lingering(struct machine *machine)
{
	if (lingers(machine) && machine->sent_fin && !leg_unacknowledged(machine->leg->fd))
		machine->rx = RX_DONE;
}

bool machine_is_released(const struct machine *machine)
{
	return machine->tx == TX_DONE &&
	       (machine->rx == RX_DONE || (machine->rx != RX_SKIP && is_owed_the_rest(machine)));
}

bool machine_is_stranded(const struct machine *machine)
{
	return machine->course == COURSE_PEER_GONE && is_hung_up(machine) && machine->rx != RX_DONE;
}

bool machine_may_wait_in_vain(const struct machine *machine)
{
	return hands_over(machine) && !is_closed_everywhere(machine) && is_broken(machine) &&
	       machine->course == COURSE_LEFT && machine->rx == RX_LANE &&
	       (has_told(machine, LANE_NOTE_LEAVE) || machine_heard(machine, LANE_NOTE_LEAVE) ||
		!machine->reached_is_delivered);
}

bool machine_is_finished(const struct machine *machine)
{
	const struct wishes *wishes = machine->wishes;

	if (machine->tx != TX_DONE)
		return false;
	/* A lane that goes takes its undelivered notes with it. */
	if (has_told(machine, LANE_NOTE_RESEND) && !machine->is_delivered && !is_broken(machine))
		return false;
	/* Bytes that came after the kernel had been shut down would make it reset. */
	if (machine->rx == RX_DONE)
		return !wishes->shut_read || has_left_lane(machine) ||
		       !machine_awaits_return(machine);
	if (machine->course == COURSE_PEER_GONE)
		return wishes->closed && (!wishes->shared || is_hung_up(machine));
	return must_abort(machine);
}

void machine_stop(struct machine *machine)
{
	struct leg *leg = machine->leg;

	leg_set_aborting(leg, must_abort(machine));
	if (is_closed_everywhere(machine))
		return;
	/* An end of file that has been seen must stay, though the FIN is still on its way. */
	if ((machine->wishes->shut_read && !machine_awaits_return(machine)) ||
	    (machine->saw_end && machine->rx == RX_DONE))
		sys_call(SYS_shutdown, leg->fd, SHUT_RD);
	/* Bytes that crossed our CLOSED are lost, so none may follow them on the leg. */
	if (has_told(machine, LANE_NOTE_CLOSED) && machine_lane_unread(machine))
		leg_reset(leg->fd);
}

bool machine_needs_probes(const struct machine *machine)
{
	if (machine->course != COURSE_RUNNING)
		return machine->course != COURSE_PEER_GONE && machine->rx != RX_DONE;
	return machine->tx != TX_TCP &&
	       (machine->rx != RX_LANE || !machine_heard(machine, LANE_NOTE_REACHED));
}

uint32_t machine_leg_interest(const struct machine *machine)
{
	return EPOLLRDHUP | (machine->rx >= RX_LANE ? EPOLLIN : 0) |
	       (machine->tx == TX_RESEND ? EPOLLOUT : 0);
}
