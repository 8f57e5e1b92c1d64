/* Moving the program's bytes, on whichever path has them now. */
#include "lease/internal.h"
#include "lease/plain.h"

/* Only the holder of the direction's lock writes its counters. */
static void count(struct lease *lease, _Atomic uint64_t *counter, uint64_t *calls, ssize_t size)
{
	atomic_store_explicit(counter,
			      atomic_load_explicit(counter, memory_order_relaxed) + (size_t)size,
			      memory_order_relaxed);
	++*calls;
	lease_note_traffic(lease);
}

bool lease_has_news(const struct lease *lease)
{
	return flow_news(&lease->flow) != lease->machine.news;
}

static ALWAYS_INLINE ssize_t send_on_lane(struct lease *lease, struct io *io, int flags)
{
	ssize_t size = flow_send(&lease->flow, io);

	if (unlikely(size <= 0))
		return size == -EPIPE ? -EAGAIN : size;
	count(lease, &lease->terms.record->lane_sent, &lease->terms.calls->sends, size);
	if (unlikely(io->left))
		lease->call_bytes = (flags & IO_KEEP_ERROR ? lease->call_bytes : 0) + (size_t)size;
	return size;
}

ssize_t lease_send_settled(struct lease *lease, struct io *io, int flags)
{
	if (unlikely(!lease->sends_at_once))
		return LEASE_UNSETTLED;

	ssize_t size = send_on_lane(lease, io, flags);

	return likely(size != -EAGAIN) ? size : LEASE_UNSETTLED;
}

static ssize_t send_now(struct lease *lease, struct io *io, int flags)
{
	enum route_now route = machine_sends(&lease->machine);

	if (lease->requests.shut_write && !lease->machine.sent_fin && !lease->requests.closed)
		return -EPIPE;
	if (route == OVER_LEG || lease->requests.closed || lease->terms.leg->error)
		return plain_send(&lease->terms, io, flags);
	if (route == NOWHERE_YET)
		return io->left ? -EAGAIN : 0;
	return send_on_lane(lease, io, flags);
}

bool lease_holds_sends_back(const struct lease *lease)
{
	const struct machine *machine = &lease->machine;

	return machine_is_leaving(machine) && machine_sends(machine) == NOWHERE_YET &&
	       !lease->flow.lacks_room;
}

ssize_t lease_send(struct lease *lease, struct io *io, int flags)
{
	bool cannot_wait = flags & MSG_DONTWAIT || lease->terms.endpoint->nonblocking;

	/* Our death must be a reset before a byte is sent, even if a tick is due just now. */
	lease->is_quiet = false;
	lease->sent_at_tick = UINT64_MAX;
	if (!lease->sends_at_once || lease_has_news(lease))
		lease_advance(lease);

	ssize_t size = send_now(lease, io, flags);

	if (size == -EAGAIN && cannot_wait && lease_finds_room(lease, flags))
		size = send_now(lease, io, flags);
	if (size == -EAGAIN && !lease_holds_sends_back(lease))
		lease_note_lack_of_room(lease);
	return size;
}

static ALWAYS_INLINE ssize_t recv_from_lane(struct lease *lease, struct io *io, int flags)
{
	_Atomic uint64_t *received = &lease->terms.record->lane_received;
	ssize_t size = flow_recv(&lease->flow, io, flags);

	if (flags & MSG_PEEK || size <= 0)
		return size;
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

	/* If the writer has left, a read that we did not see may have had these bytes already. */
	if (unlikely(lease_has_news(lease)))
		return LEASE_UNSETTLED;

	ssize_t size = recv_from_lane(lease, io, flags);

	if (size == -EAGAIN && (lease_has_news(lease) || lease_is_due_to_look(lease)))
		return LEASE_UNSETTLED;
	return size;
}

static ssize_t recv_before_switch(struct lease *lease, struct io *io, size_t unread, int flags)
{
	const struct machine *machine = &lease->machine;
	uint64_t left = machine_tcp_left(machine);

	if (!unread || !left)
		return -EAGAIN;

	ssize_t size = plain_recv_some(&lease->terms, io, size_min(unread, left), flags);

	if (size <= 0 || (uint64_t)size != left)
		return size;
	/* REACHED goes before the first byte is consumed. */
	lease_advance(lease);

	enum route_now next = flags & MSG_PEEK ? OVER_LEG_THEN_LANE : OVER_LANE;
	ssize_t more = 0;

	if (io->left && machine_receives(machine) == next)
		more = recv_from_lane(lease, io, flags);
	else if (io->left && !(flags & MSG_PEEK) && machine_receives(machine) == OVER_LEG)
		more = plain_recv(&lease->terms, io, flags | IO_KEEP_ERROR);
	return more > 0 ? size + more : size;
}

ssize_t lease_recv(struct lease *lease, struct io *io, int flags)
{
	const struct machine *machine = &lease->machine;
	size_t on_leg = lease_count_leg(lease);
	ssize_t size = -EAGAIN;

	lease_advance(lease);

	enum route_now route = machine_receives(machine);

	if (route == OVER_LEG || lease->requests.closed)
		size = plain_recv(&lease->terms, io, flags);
	else if (route == OVER_LEG_THEN_LANE)
		size = recv_before_switch(lease, io, on_leg, flags);
	else if (route == OVER_LANE)
		size = recv_from_lane(lease, io, flags);
	/* Once the lease is ending, what has been consumed decides its next step. */
	if (size > 0 && route != OVER_LEG && !machine_is_running(machine))
		lease_advance(lease);
	if (size == -EAGAIN && lease->requests.shut_read && !lease->requests.closed &&
	    !machine_awaits_return(machine))
		return 0;
	return size;
}
