/*
 * A lane holds only fresh bytes. If they lie unread, the lease leaves and they go onto TCP. So a
 * reader that we cannot see is delayed and never stuck, and a slow one is the kernel's business.
 */
#include "lease/internal.h"

/* Where a writer learns only late what has been read, it acts only when the lane is full. */
static bool sees_reader(const struct lease *lease)
{
	return lease->flow.lane->ops->is_unattended;
}

bool lease_has_room(struct lease *lease)
{
	struct lane_status status;

	lease->flow.lane->ops->status(lease->flow.lane, POLLOUT, false, &status);
	return status.writable;
}

static bool has_waiting_output(struct lease *lease)
{
	struct kept kept = machine_kept(&lease->machine);

	if (machine_sends(&lease->machine) == NOWHERE_YET)
		return lease->flow.lacks_room;
	if (lease->flow.lacks_room && machine_sends(&lease->machine) == OVER_LANE &&
	    !lease_has_room(lease))
		return true;
	/* A reader that was waiting sees to it from there. */
	return sees_reader(lease) && kept.from != kept.to && !lease->flow.lane->woke_reader;
}

bool lease_has_waiting_bytes(struct lease *lease)
{
	struct lane_status status;

	if (!machine_is_running(&lease->machine))
		return false;
	/* Such a writer does not act for us, so we have to hear of the next arrival. */
	lease->flow.lane->ops->status(lease->flow.lane, POLLIN, !sees_reader(lease), &status);
	return status.arrived != status.consumed || has_waiting_output(lease);
}

/*
 * The queue has been read to `from`, and ends at `to`. It is stale after `patience` checks with no
 * read, or once a byte has waited for `limit`.
 */
static bool is_stale(struct age *age, uint64_t from, uint64_t to, unsigned patience, unsigned limit)
{
	if (from >= age->mark || from == to) {
		*age = (struct age){.read_to = from, .mark = to};
		return false;
	}
	age->idle_checks = from == age->read_to ? age->idle_checks + 1 : 0;
	age->read_to = from;
	return age->idle_checks >= patience || ++age->checks >= limit;
}

/* Bytes on the leg may be slow for the network's sake, so there any progress will do. */
static bool is_stuck(struct age *age, uint64_t from, uint64_t to, unsigned patience)
{
	age->checks = 0;
	return is_stale(age, from, to, patience, FRESH_CHECKS);
}

static bool has_stale_input(struct lease *lease, bool reads_others)
{
	struct lane_status status;
	uint64_t on_leg = lease->terms.leg->received;

	lease->flow.lane->ops->status(lease->flow.lane, 0, false, &status);

	uint64_t from = on_leg + status.consumed, to = on_leg + status.arrived;

	/* A program that works through many connections may not have come to this one yet. */
	unsigned patience = reads_others ? FRESH_CHECKS : 1;

	if (machine_receives(&lease->machine) == OVER_LANE)
		return is_stale(&lease->unread_age, from, to, patience, FRESH_CHECKS);
	return is_stuck(&lease->unread_age, from, leg_unread(lease->terms.leg->fd) ? to : from,
			patience);
}

static bool has_stale_output(struct lease *lease)
{
	const struct leg *leg = lease->terms.leg;
	struct kept kept = machine_kept(&lease->machine);
	unsigned patience = sees_reader(lease) ? 1 : FRESH_CHECKS;

	if (!has_waiting_output(lease))
		return is_stuck(&lease->kept_age, kept.to, kept.to, patience);

	size_t backlog =
		machine_heard(&lease->machine, LANE_NOTE_REACHED) ? 0 : leg_unacknowledged(leg->fd);

	/* The writer may be waiting for its leg to drain, of which it is not always told. */
	if (machine_sends(&lease->machine) == NOWHERE_YET)
		service_post(lease->terms.job);
	/* What waits in the network's queues is no fault of the reader's. */
	if (backlog)
		return is_stuck(&lease->backlog_age, leg->sent - backlog, leg->sent, patience) &&
		       !leg_is_in_transit(leg->fd);
	return is_stale(&lease->kept_age, kept.from, kept.to, patience, patience * FRESH_CHECKS);
}

void lease_check_age(struct lease *lease, bool reads_others)
{
	if (machine_is_running(&lease->machine) && !lease->own_reason &&
	    (has_stale_input(lease, reads_others) || has_stale_output(lease)))
		lease_give_up(lease, REASON_STALLED);
}

/* The call has filled the lane by itself, and the kernel would have taken more. */
static bool is_large_call(const struct lease *lease, int flags)
{
	struct kept kept = machine_kept(&lease->machine);

	return flags & IO_KEEP_ERROR && 2 * lease->call_bytes >= kept.to - kept.from &&
	       lease->call_bytes < leg_send_buffer(lease->terms.leg->fd);
}

/*
 * On one host, programs count on TCP taking megabytes in one go. Between hosts it takes them only
 * over several round trips, and so may we. A connection that keeps stalling is refused as well.
 */
bool lease_finds_room(struct lease *lease, int flags)
{
	struct lane *lane = lease->flow.lane;

	if (!sees_reader(lease) || machine_sends(&lease->machine) != OVER_LANE)
		return false;

	uint64_t stalled_at = lease->terms.stalled_at;
	bool may_leave = !stalled_at || !clock_until(stalled_at + STALL_MEMORY);

	if (!is_large_call(lease, flags) && !(may_leave && lane->ops->is_unattended(lane)))
		return false;
	for (uint64_t deadline = clock_after(ROOM_WAIT); clock_until(deadline);) {
		sys_call(SYS_sched_yield);
		if (lease_has_room(lease))
			return true;
	}
	if (may_leave) {
		lease->own_reason = REASON_STALLED;
		lease_advance(lease);
	}
	return may_leave;
}
