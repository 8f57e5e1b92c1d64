/* What a connection is ready for during a lease, by the rules of the kernel's tcp_poll(). */
#include "lease/internal.h"
#include "lease/plain.h"

#define READABLE (POLLIN | POLLRDNORM)
#define WRITABLE (POLLOUT | POLLWRNORM)
/* Keeps the machine's steps apart from byte counts in an edge. */
#define STEP_SHIFT 44

static uint32_t lane_wants(uint32_t wanted)
{
	return (wanted & READABLE ? POLLIN : 0) | (wanted & WRITABLE ? POLLOUT : 0);
}

/* Switching changes nothing that a program can see, so its steps are not edges. */
static uint64_t visible_steps(const struct lease *lease)
{
	const struct machine *machine = &lease->machine;
	bool is_whole = machine->course == COURSE_RUNNING && !lease->wishes.shut_read &&
			!lease->wishes.shut_write && !machine->saw_end;

	return is_whole ? 0 : machine->changes;
}

/* The peer's END can overtake its bytes. Until they are here a read would only give EAGAIN. */
static bool end_is_within_reach(const struct machine *machine, bool has_bytes)
{
	if (!machine->saw_end)
		return false;
	return has_bytes || machine->rx == RX_DONE || machine_reads_lane(machine) ||
	       (machine->rx == RX_SKIP && !machine_lane_unread(machine));
}

static bool reads_end(const struct lease *lease, uint32_t events)
{
	return lease->wishes.shut_read &&
	       (events & READABLE || !machine_awaits_return(&lease->machine));
}

/* Adds what shutdowns imply, and the edges. Bytes have `arrived` once a read could reach them. */
static void conclude(struct lease *lease, uint32_t wanted, uint64_t arrived, size_t readable,
		     struct readiness *ready)
{
	const struct machine *machine = &lease->machine;
	bool has_bytes = readable || ready->events & READABLE;

	if (reads_end(lease, ready->events) || end_is_within_reach(machine, has_bytes))
		ready->events |= READABLE | POLLRDHUP;
	if (lease->wishes.shut_write)
		ready->events |= WRITABLE | (ready->events & POLLRDHUP ? POLLHUP : 0);

	if (wanted & WRITABLE) {
		bool starved = !(ready->events & POLLOUT);

		if (starved != lease->starved && atomic_exchange(&lease->starved, starved))
			lease->output_edges += !starved;
		if (starved)
			lease_mind_stall(lease);
	}
	uint64_t steps = visible_steps(lease) << STEP_SHIFT;
	ready->input_edge = steps + machine->leg->received + arrived + lease->input_edges;
	ready->output_edge = steps + lease->output_edges;
}

bool lease_poll_settled(struct lease *lease, uint32_t wanted, bool arm, struct readiness *ready)
{
	const struct machine *machine = &lease->machine;
	struct lane_status status = {0};

	if (!lease->rx_settled ||
	    (wanted & WRITABLE && !lease->tx_settled && !lease->wishes.shut_write))
		return false;
	machine->lane->ops->status(machine->lane, lane_wants(wanted), arm, &status);
	if (unlikely(status.news != machine->news))
		return false;
	size_t readable = status.arrived - status.consumed;
	bool is_readable = endpoint_has_enough(lease->terms.endpoint, readable);
	ready->events = (is_readable ? READABLE : 0) | (status.writable ? WRITABLE : 0);
	ready->unread_since = status.unread_since;
	conclude(lease, wanted, status.arrived, readable, ready);
	return true;
}

/* The bytes that reads would return now. `on_leg` was taken before the machine ran. */
static size_t readable_bytes(const struct machine *machine, size_t on_leg)
{
	if (machine->rx == RX_DONE)
		return leg_unread(machine->leg->fd);
	if (machine->rx == RX_TCP)
		return on_leg;
	if (machine->rx != RX_READY)
		return machine_reads_lane(machine) ? machine_lane_unread(machine) : 0;
	uint64_t left = machine_tcp_left(machine);
	return on_leg < left ? on_leg : left + machine_lane_unread(machine);
}

ssize_t lease_unread_settled(struct lease *lease)
{
	const struct machine *machine = &lease->machine;

	if (!lease->rx_settled && !lease->rx_is_last)
		return LEASE_UNSETTLED;
	machine->lane->ops->refresh(machine->lane);
	size_t unread = machine_lane_unread(machine);
	return lease_has_news(lease) ? LEASE_UNSETTLED : (ssize_t)unread;
}

size_t lease_unread(struct lease *lease)
{
	const struct machine *machine = &lease->machine;
	size_t on_leg = machine_count_leg(machine);

	lease_advance(lease);
	return readable_bytes(machine, on_leg);
}

static void poll_input(const struct lease *lease, uint32_t leg_events, size_t readable,
		       struct readiness *ready)
{
	const struct machine *machine = &lease->machine;

	if (machine->rx == RX_DONE) {
		ready->events |= leg_events & (READABLE | POLLRDHUP | POLLPRI | POLLHUP | POLLERR);
		ready->kernel_events |= READABLE | POLLRDHUP | POLLPRI;
		return;
	}
	if (endpoint_has_enough(lease->terms.endpoint, readable))
		ready->events |= READABLE;
	/* While the lane is still being read, the leg has more, and perhaps its end, behind it. */
	if (machine->rx == RX_SKIP && readable) {
		ready->events |=
			READABLE | (leg_events & (POLLRDHUP | POLLPRI | POLLHUP | POLLERR));
		ready->kernel_events |= POLLPRI;
	} else if (machine->course == COURSE_PEER_GONE && leg_events & POLLRDHUP) {
		ready->events |= READABLE | (leg_events & (POLLRDHUP | POLLHUP | POLLERR));
	} else if (machine->rx <= RX_READY && !(leg_events & (POLLRDHUP | POLLHUP))) {
		ready->kernel_events |= READABLE;
	}
}

static void poll_output(const struct machine *machine, uint32_t leg_events, bool lane_has_room,
			struct readiness *ready)
{
	if (machine->tx == TX_TCP || machine->tx == TX_DONE) {
		ready->events |= leg_events & WRITABLE;
		ready->kernel_events |= leg_events & WRITABLE ? 0 : WRITABLE;
	} else if (machine->tx == TX_LANE && machine->course == COURSE_RUNNING && lane_has_room) {
		ready->events |= WRITABLE;
	}
}

void lease_poll(struct lease *lease, uint32_t wanted, bool arm, struct readiness *ready)
{
	const struct machine *machine = &lease->machine;
	const struct leg *leg = machine->leg;
	struct lane_status status = {0};
	size_t on_leg = machine_count_leg(machine);

	/* Only what comes after the lane is armed is sure to notify. */
	do {
		lease_advance(lease);
		machine->lane->ops->status(machine->lane, lane_wants(wanted), arm, &status);
	} while (status.news & ~machine->news && !lease->stopped);
	if (lease->wishes.closed) {
		plain_poll(&lease->terms, wanted, ready);
		return;
	}

	/* Only the steps that end a lease change the leg, after the machine's own look at it. */
	uint32_t leg_events = machine->course == COURSE_RUNNING
				      ? machine->leg_events
				      : leg_poll(leg, READABLE | WRITABLE | POLLRDHUP | POLLPRI);
	size_t readable = readable_bytes(machine, on_leg);
	poll_input(lease, leg_events, readable, ready);
	poll_output(machine, leg_events, status.writable, ready);
	/* The leg may have room that the kernel does not report. */
	if (lease->owes_tries && lease->was_refused && leg_has_room(leg->fd))
		ready->events |= WRITABLE;
	if (arm && wanted & (READABLE | POLLRDHUP) && !(ready->events & READABLE))
		lease_mind_last_bytes(lease, on_leg);
	/* Only our thread can wake this waiter for the FIN. */
	if (arm && lease->rx_is_last && !(leg_events & POLLRDHUP)) {
		lease->puts_off_watch = false;
		lease_watch_leg(lease);
	}
	if (leg->error && machine->rx == RX_DONE)
		ready->events |= POLLERR;
	/* A hang-up is always reported by the kernel, but it has to be asked for something. */
	ready->kernel_events &= wanted | (machine->saw_end && wanted & POLLRDHUP ? READABLE : 0);
	if (machine->rx == RX_DONE)
		ready->kernel_events |= POLLHUP;
	ready->has_kernel_fd = true;
	ready->kernel_fd = leg->fd;
	if (machine->rx == RX_LANE)
		ready->unread_since = status.unread_since;
	conclude(lease, wanted, status.consumed + readable, readable, ready);
	if (machine->rx == RX_DONE)
		ready->input_edge += (uint64_t)(leg_events & (POLLRDHUP | POLLHUP))
				     << (STEP_SHIFT + 6);
}
