/* What a connection is ready for during a lease: the lane's part (rsocket/flow.h) and the leg's. */
#include "lease/internal.h"
#include "lease/plain.h"

#define HANG_UP (POLLRDHUP | POLLHUP | POLLERR)

/* With the default receive buffer. */
#define ANY_LEG_HOLDS ((size_t)32 * 1024)

/* Keeps the machine's steps, and the leg's end, apart from byte counts in an edge. */
#define STEP_SHIFT 44
#define END_SHIFT 50

bool lease_poll_settled(struct lease *lease, uint32_t wanted, bool arm, struct readiness *ready)
{
	if (unlikely(!lease->rx_settled && (wanted & FLOW_READABLE || !lease->tx_settled)) ||
	    unlikely(!lease->tx_settled && wanted & FLOW_WRITABLE))
		return false;
	ready->input_edge = lease->terms.leg->received;

	uint32_t news = flow_poll(&lease->flow, lease->terms.endpoint, wanted, arm, ready).news;

	if (likely(news == lease->machine.news &&
		   (ready->events & POLLIN || !(wanted & FLOW_READABLE) ||
		    !lease_is_due_to_look(lease))))
		return true;
	*ready = (struct readiness){0};
	return false;
}

/* The bytes that reads would return now. `on_leg` was taken before the machine ran. */
static size_t readable_bytes(const struct machine *machine, size_t on_leg)
{
	uint64_t left = machine_tcp_left(machine);

	switch (machine_receives(machine)) {
	case OVER_LEG:
		return leg_unread(machine->leg->fd);
	case OVER_LEG_THEN_LANE:
		return on_leg < left ? on_leg : left + machine_lane_unread(machine);
	case OVER_LANE:
		return machine_lane_unread(machine);
	default:
		return 0;
	}
}

/* Bytes that the program has been shown must all be able to arrive again, on the leg. */
static size_t show(struct lease *lease, size_t unread)
{
	if (unlikely(unread > ANY_LEG_HOLDS && unread > lease->most_shown)) {
		lease->most_shown = 2 * unread;
		leg_tune_receive_buffer(lease->terms.leg->fd, lease->most_shown);
	}
	return unread;
}

ssize_t lease_unread_settled(struct lease *lease)
{
	if (!lease->rx_settled && !lease->rx_is_last)
		return LEASE_UNSETTLED;

	size_t unread = flow_unread(&lease->flow);

	return lease_has_news(lease) ? LEASE_UNSETTLED : (ssize_t)show(lease, unread);
}

size_t lease_unread(struct lease *lease)
{
	size_t on_leg = lease_count_leg(lease);

	lease_advance(lease);
	return show(lease, readable_bytes(&lease->machine, on_leg));
}

static void poll_input(const struct lease *lease, uint32_t leg_events, size_t readable,
		       struct readiness *ready)
{
	const struct machine *machine = &lease->machine;
	enum route_now route = machine_receives(machine);

	if (route == OVER_LEG && !machine_is_running(machine))
		ready->events |= leg_events & (FLOW_READABLE | POLLPRI);
	else if (endpoint_has_enough(lease->terms.endpoint, readable))
		ready->events |= FLOW_READABLE;
	if (machine_shows_hang_up(machine)) {
		ready->events |=
			leg_events & (machine->reset_is_ours ? POLLRDHUP : HANG_UP | POLLPRI);
		ready->events |= leg_events & POLLRDHUP ? FLOW_READABLE : 0;
		ready->kernel_events |= POLLPRI | (route == OVER_LEG ? POLLRDHUP : 0);
	}
	if (route == OVER_LEG || (route == OVER_LEG_THEN_LANE && !(leg_events & HANG_UP)))
		ready->kernel_events |= FLOW_READABLE;
}

/* The kernel does not know of these yet. */
static void add_shutdowns(const struct lease *lease, struct readiness *ready)
{
	const struct machine *machine = &lease->machine;

	if ((lease->requests.shut_read &&
	     (ready->events & FLOW_READABLE || !machine_awaits_return(machine))) ||
	    (machine_has_outwaited_fin(machine) && machine_receives(machine) == OVER_LANE))
		ready->events |= FLOW_READABLE | POLLRDHUP;
	if (lease->requests.shut_write)
		ready->events |= FLOW_WRITABLE | (ready->events & POLLRDHUP ? POLLHUP : 0);
}

void lease_poll(struct lease *lease, uint32_t wanted, bool arm, struct readiness *ready)
{
	const struct machine *machine = &lease->machine;
	const struct leg *leg = lease->terms.leg;
	size_t on_leg = lease_count_leg(lease);
	struct readiness on_lane;
	struct lane_status status;

	/* Only what comes after the lane is armed is sure to notify. */
	do {
		lease_advance(lease);
		on_lane = (struct readiness){0};
		status = flow_poll(&lease->flow, lease->terms.endpoint,
				   lease->tx_settled ? wanted : wanted & ~(uint32_t)FLOW_WRITABLE,
				   arm, &on_lane);
	} while (status.news & ~machine->news && !lease->stopped);
	if (lease->requests.closed || leg->fd < 0) {
		plain_poll(&lease->terms, wanted, ready);
		return;
	}

	/* Only the steps that end a lease change the leg, after the machine's own look at it. */
	uint32_t leg_events =
		machine_is_running(machine)
			? machine->leg_events
			: leg_poll(leg, FLOW_READABLE | FLOW_WRITABLE | POLLRDHUP | POLLPRI);
	size_t readable = readable_bytes(machine, on_leg);
	bool is_back = !machine_is_running(machine) && machine_receives(machine) == OVER_LEG;

	poll_input(lease, leg_events, readable, ready);
	if (machine_sends(machine) == OVER_LEG) {
		ready->events |= leg_events & FLOW_WRITABLE;
		ready->kernel_events |= leg_events & FLOW_WRITABLE ? 0 : FLOW_WRITABLE;
	}
	ready->events |= (on_lane.events & FLOW_WRITABLE) | (is_back && leg->error ? POLLERR : 0);
	ready->events |= lease_holds_sends_back(lease) ? FLOW_WRITABLE : 0;
	add_shutdowns(lease, ready);
	if (wanted & FLOW_WRITABLE)
		flow_note_room(&lease->flow, ready->events & POLLOUT);

	/* The kernel always reports a hang-up, but it has to be asked for something. */
	ready->kernel_events = (ready->kernel_events & wanted) | (is_back ? POLLHUP : 0);
	ready->has_kernel_fd = true;
	ready->kernel_fd = leg->fd;
	if (machine_receives(machine) == OVER_LANE)
		ready->unread_since = status.unread_since;

	/* Switching changes nothing that a program can see, so its steps are not edges. */
	uint64_t steps = machine_is_running(machine) ? 0 : machine->changes << STEP_SHIFT;

	ready->output_edge = steps + lease->flow.room_returns;
	ready->input_edge = steps + leg->received + status.consumed + readable +
			    (is_back ? (uint64_t)(leg_events & HANG_UP) << END_SHIFT : 0);
}
