/* Moving the program's bytes, on whichever path has them now. */
#include "lease/internal.h"
#include "lease/plain.h"

/* Only the holder of the direction's lock writes its counters. */
static ssize_t count(struct lease *lease, _Atomic uint64_t *counter, uint64_t *calls, ssize_t size)
{
	if (size <= 0)
		return size;
	atomic_store_explicit(counter,
			      atomic_load_explicit(counter, memory_order_relaxed) + (size_t)size,
			      memory_order_relaxed);
	++*calls;
	lease_note_traffic(lease);
	return size;
}

bool lease_has_news(const struct lease *lease)
{
	return lease->machine.lane->ops->news(lease->machine.lane) != lease->machine.news;
}

static ssize_t send_on_lane(struct lease *lease, struct io *io)
{
	struct lane *lane = lease->machine.lane;

	return io->left ? count(lease, &lease->terms.record->lane_sent, &lease->terms.calls->sends,
				lane->ops->send(lane, io))
			: 0;
}

ssize_t lease_send_settled(struct lease *lease, struct io *io)
{
	if (unlikely(!lease->tx_settled || lease_has_news(lease)))
		return LEASE_UNSETTLED;
	ssize_t size = send_on_lane(lease, io);
	lease->was_refused = false;
	return likely(size >= 0) ? size : LEASE_UNSETTLED;
}

static ssize_t send_now(struct lease *lease, struct io *io, int flags)
{
	const struct machine *machine = &lease->machine;
	struct leg *leg = machine->leg;

	if (lease->wishes.closed || leg->error || machine->tx == TX_DONE)
		return plain_send(&lease->terms, io, flags);
	if (lease->wishes.shut_write)
		return -EPIPE;
	if (machine->tx == TX_TCP)
		return plain_send(&lease->terms, io, flags);
	if (machine->tx != TX_LANE || machine->course != COURSE_RUNNING)
		return io->left ? -EAGAIN : 0;

	ssize_t size = send_on_lane(lease, io);
	return size == -EPIPE ? -EAGAIN : size;
}

ssize_t lease_send(struct lease *lease, struct io *io, int flags)
{
	bool cannot_wait = flags & MSG_DONTWAIT || lease->terms.endpoint->nonblocking;

	if (!lease->tx_settled || lease_has_news(lease))
		lease_advance(lease);
	ssize_t size = send_now(lease, io, flags);
	if (size == -EAGAIN && cannot_wait && lease_overflows_at_once(lease)) {
		lease_advance(lease);
		size = send_now(lease, io, flags);
	}
	if (size == -EAGAIN) {
		lease->starved = true;
		lease_mind_stall(lease);
	}
	lease->was_refused = size == -EAGAIN;
	return size;
}

static bool is_at_end(const struct lease *lease)
{
	const struct machine *machine = &lease->machine;

	if (lease->wishes.shut_read)
		return !machine_awaits_return(machine);
	return machine->saw_end && (machine->rx == RX_DONE ||
				    (machine->rx >= RX_LANE && !machine_lane_unread(machine)));
}

static ssize_t recv_from_lane(struct lease *lease, struct io *io, int flags)
{
	struct lane *lane = lease->machine.lane;

	if (unlikely(!io->left))
		return machine_lane_unread(&lease->machine) ? 0 : -EAGAIN;
	ssize_t size = lane->ops->recv(lane, io, flags);
	if (flags & MSG_PEEK || size <= 0)
		return size;
	_Atomic uint64_t *received = &lease->terms.record->lane_received;
	count(lease, received, &lease->terms.calls->receives, size);
	if (unlikely(atomic_load_explicit(received, memory_order_relaxed) >= lease->next_tuning))
		lease_tune_receive_buffer(lease);
	return size;
}

ssize_t lease_recv_settled(struct lease *lease, struct io *io, int flags)
{
	/* The read that empties the lane is the machine's business. */
	if (unlikely(!lease->rx_settled) &&
	    !(lease->rx_is_last && machine_lane_unread(&lease->machine) > io->left))
		return LEASE_UNSETTLED;
	ssize_t size = recv_from_lane(lease, io, flags);
	return likely(size >= 0) || (!lease_has_news(lease) && !is_at_end(lease)) ? size
										  : LEASE_UNSETTLED;
}

static ssize_t recv_before_switch(struct lease *lease, struct io *io, size_t unread, int flags)
{
	const struct machine *machine = &lease->machine;
	uint64_t left = machine->rx == RX_READY ? machine_tcp_left(machine) : UINT64_MAX;

	if (!unread || !left)
		return -EAGAIN;
	ssize_t size = plain_recv_some(&lease->terms, io, size_min(unread, left), flags);
	if (size <= 0 || (uint64_t)size != left)
		return size;

	/* REACHED goes before the first byte is consumed. */
	lease_advance(lease);
	bool goes_on = flags & MSG_PEEK ? machine->rx == RX_READY : machine_reads_lane(machine);
	ssize_t more = io->left && goes_on ? recv_from_lane(lease, io, flags) : 0;
	return more > 0 ? size + more : size;
}

/* With no news on a lane that loses none, the bytes on the leg are the program's. */
static bool awaits_switch_quietly(const struct lease *lease)
{
	const struct machine *machine = &lease->machine;

	return machine->rx == RX_READY && machine->course == COURSE_RUNNING &&
	       machine->lane->ops->is_lossless && !lease->terms.wishes->leave &&
	       !lease_has_news(lease);
}

ssize_t lease_recv(struct lease *lease, struct io *io, int flags)
{
	const struct machine *machine = &lease->machine;
	size_t unread = machine_count_leg(machine);
	ssize_t size = -EAGAIN;

	if (!unread || !awaits_switch_quietly(lease))
		lease_advance(lease);
	if (lease->wishes.closed)
		return plain_recv(&lease->terms, io, flags);
	if (machine->rx == RX_DONE)
		size = plain_recv(&lease->terms, io, flags);
	else if (machine->rx <= RX_READY)
		size = recv_before_switch(lease, io, unread, flags);
	else if (machine_reads_lane(machine))
		size = recv_from_lane(lease, io, flags);
	/* Once the lease is ending, what has been consumed decides its next step. */
	if (size > 0 && machine->course != COURSE_RUNNING && machine->rx != RX_DONE)
		lease_advance(lease);
	return size == -EAGAIN && is_at_end(lease) ? 0 : size;
}
