#include "lease/machine.h"

#include <sys/epoll.h>

#include "base/log.h"
#include "lease/steps.h"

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

enum route_now machine_sends(const struct machine *machine)
{
	if (machine->tx == TX_DONE || machine->tx == TX_TCP)
		return OVER_LEG;
	return machine->tx == TX_LANE && machine_is_running(machine) ? OVER_LANE : NOWHERE_YET;
}

enum route_now machine_receives(const struct machine *machine)
{
	if (machine->rx == RX_TCP || machine->rx == RX_DONE)
		return OVER_LEG;
	if (machine->rx == RX_READY)
		return OVER_LEG_THEN_LANE;
	/* Once the peer resends, another holder may be reading the same bytes from the leg. */
	if (machine->requests->hands_over && machine->course == COURSE_LEFT &&
	    !holds_only_copy(machine) &&
	    (machine->rx == RX_SKIP || machine_heard(machine, LANE_NOTE_FOLLOW)))
		return NOWHERE_YET;
	/* So may a read that we did not see, while our own FOLLOW is still on its way. */
	if (machine_is_leaving(machine) && machine_heard(machine, LANE_NOTE_FOLLOW) &&
	    leg_was_read_unseen(machine))
		return NOWHERE_YET;
	return OVER_LANE;
}

bool machine_shows_hang_up(const struct machine *machine)
{
	return machine->rx == RX_DONE || machine->course == COURSE_PEER_GONE ||
	       (machine->rx == RX_SKIP && machine_receives(machine) == OVER_LANE &&
		machine_lane_unread(machine));
}

bool machine_awaits_return(const struct machine *machine)
{
	const struct leg *leg = machine->leg;

	if (machine->rx != RX_DONE)
		return machine->course != COURSE_PEER_GONE && machine_lane_unread(machine);
	return leg->received < machine->return_mark && !is_hung_up(machine) &&
	       leg->received + leg_unread(leg->fd) < machine->return_mark &&
	       !leg_was_read_unseen(machine);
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
	if (machine->has_met_close != machine->requests->closed) {
		machine->has_met_close = machine->requests->closed;
		machine->closed_with_unread =
			machine_lane_unread(machine) ||
			(machine->rx != RX_LANE && leg_unread(machine->leg->fd));
	}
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
		/* We resend before we skip: an unread header makes our death a reset. */
		if (!step_course(machine) && !step_tx_resend(machine) && !step_rx(machine) &&
		    !step_tx(machine))
			break;
	}
	check_invariants(machine);
}

void machine_start(struct machine *machine, struct lane *lane, struct leg *leg,
		   const struct requests *requests)
{
	*machine = (struct machine){.lane = lane, .leg = leg, .requests = requests};
	machine->tx_start = machine_kept(machine).to;
	machine->rx_start = lane_status(machine).consumed;
}

void machine_note_change(struct machine *machine)
{
	machine->changes++;
}

void machine_drop_unread(struct machine *machine)
{
	INVARIANT(machine_is_orphaned(machine));
	machine->rx = RX_DONE;
}

void machine_stop_lingering(struct machine *machine)
{
	if (lingers(machine) && machine->tx == TX_DONE && !leg_unacknowledged(machine->leg->fd))
		machine->rx = RX_DONE;
}

/* A lane that goes takes its undelivered notes with it. */
static bool has_finished_sending(const struct machine *machine)
{
	return machine->tx == TX_DONE && (!has_told(machine, LANE_NOTE_RESEND) ||
					  machine->is_delivered || is_broken(machine));
}

bool machine_is_released(const struct machine *machine)
{
	if (!has_finished_sending(machine) || (holds_only_copy(machine) && has_peer_left(machine)))
		return false;
	if (machine->rx == RX_SKIP)
		return machine->next_on_leg == lane_status(machine).consumed;
	return machine->rx == RX_DONE || is_owed_the_rest(machine) ||
	       (machine->rx == RX_READY && machine->course == COURSE_LEFT &&
		has_peer_left(machine));
}

bool machine_is_orphaned(const struct machine *machine)
{
	return machine->course == COURSE_PEER_GONE && machine->rx != RX_DONE;
}

bool machine_awaits_peer(const struct machine *machine)
{
	return machine_is_running(machine) ? is_broken(machine) : machine_is_leaving(machine);
}

bool machine_may_wait_in_vain(const struct machine *machine)
{
	return machine->requests->hands_over && is_broken(machine) &&
	       machine->course == COURSE_LEFT && machine->rx == RX_LANE &&
	       (has_told(machine, LANE_NOTE_LEAVE) || machine_heard(machine, LANE_NOTE_LEAVE) ||
		!machine->reached_is_delivered);
}

static bool has_heard_of_fin(const struct machine *machine)
{
	return can_lose_notes(machine) && machine_heard(machine, LANE_NOTE_END) &&
	       has_told(machine, LANE_NOTE_REACHED) && machine->course != COURSE_PEER_GONE &&
	       !has_left_lane(machine);
}

bool machine_awaits_fin(const struct machine *machine)
{
	return has_heard_of_fin(machine) && !machine->requests->shut_read &&
	       !machine->requests->hands_over && !is_hung_up(machine);
}

bool machine_has_outwaited_fin(const struct machine *machine)
{
	return has_heard_of_fin(machine) && machine->requests->fin_is_late;
}

bool machine_lacks_only_fin(const struct machine *machine)
{
	const struct leg *leg = machine->leg;

	if (!machine_has_outwaited_fin(machine))
		return false;

	uint64_t back = machine->rx == RX_DONE
				? leg->received + leg_unread(leg->fd) - machine->resume_offset
				: 0;

	return back >= machine_lane_unread(machine);
}

bool machine_is_finished(const struct machine *machine)
{
	if (!has_finished_sending(machine) || machine_awaits_fin(machine))
		return false;
	/* Bytes that came after the kernel had been shut down would make it reset. */
	if (machine->rx == RX_DONE)
		return !machine->requests->shut_read || has_left_lane(machine) ||
		       !machine_awaits_return(machine);
	return machine->course == COURSE_PEER_GONE ? machine->requests->closed
						   : must_abort(machine);
}

void machine_stop(struct machine *machine)
{
	leg_set_aborting(machine->leg, must_abort(machine));
	shut_leg_for_reading(machine);
}

void machine_prepare_late_close(const struct machine *machine)
{
	int fd = machine->leg->fd;

	if (is_closed_everywhere(machine) && !machine->closed_with_unread && leg_unread(fd) &&
	    !leg_would_abort(machine->leg))
		sys_call(SYS_shutdown, fd, SHUT_WR);
}

bool machine_needs_probes(const struct machine *machine)
{
	if (!machine_is_running(machine))
		return machine->course != COURSE_PEER_GONE && machine->rx != RX_DONE;
	return machine->tx != TX_TCP &&
	       (machine->rx != RX_LANE || !machine_heard(machine, LANE_NOTE_REACHED));
}

uint32_t machine_leg_interest(const struct machine *machine)
{
	return EPOLLRDHUP | EPOLLOUT | (machine->rx >= RX_LANE ? EPOLLIN : 0);
}
