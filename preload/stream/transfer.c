/* Moving a managed stream's bytes, on whichever path has them now. */
#include "stream/internal.h"

/* The switch takes one round trip on the fabric, which a write sits out rather than fail. */
#define SWITCH_PATIENCE (5 * MILLISECOND)

/* Only the holder of the direction's lock writes its counter. */
static ssize_t count(_Atomic uint64_t *counter, ssize_t size)
{
	if (size > 0)
		atomic_store_explicit(
			counter, atomic_load_explicit(counter, memory_order_relaxed) + (size_t)size,
			memory_order_relaxed);
	return size;
}

static bool has_no_news(const struct stream *stream)
{
	return stream->machine.lane->ops->news(stream->machine.lane) == stream->machine.news;
}

static ssize_t report_error(struct machine *machine, int flags)
{
	int error = machine->error;

	if (!(flags & IO_KEEP_ERROR)) {
		machine->error = 0;
		sys_get_int_option(machine->leg, SOL_SOCKET, SO_ERROR);
	}
	return -error;
}

/* The kernel would use its error up on a call whose result nobody looks at. */
static bool must_keep_leg_error(const struct machine *machine, int flags)
{
	return flags & IO_KEEP_ERROR && sys_poll_now(machine->leg, 0) & POLLERR;
}

static ssize_t send_on_lane(struct stream *stream, struct io *io)
{
	struct lane *lane = stream->machine.lane;

	return io->left ? count(&stream->record->lane_sent, lane->ops->send(lane, io)) : 0;
}

static ssize_t send_on_leg(struct stream *stream, struct io *io, int flags)
{
	struct machine *machine = &stream->machine;

	if (must_keep_leg_error(machine, flags))
		return -EPIPE;
	ssize_t size = leg_send(machine->leg, io, flags);
	if (size > 0)
		stream_count_on_leg(&machine->tcp_sent, &stream->record->tcp_sent, (size_t)size);
	return size;
}

static void sit_out_switch(struct stream *stream)
{
	const struct machine *machine = &stream->machine;
	uint64_t deadline = clock_after(SWITCH_PATIENCE);

	while (machine->tx == TX_SWITCHING && machine->course == COURSE_RUNNING &&
	       !machine->backlogged && !stream->starved && clock_until(deadline)) {
		sys_call(SYS_sched_yield);
		stream_advance(stream);
	}
}

static ssize_t send_unsettled(struct stream *stream, struct io *io, int flags)
{
	struct machine *machine = &stream->machine;

	stream_advance(stream);
	sit_out_switch(stream);
	/* The process is exiting, and the peer has been told that nothing more comes. */
	if (machine->closed && stream->is_watched)
		return machine->leg < 0 ? -EBADF : -EAGAIN;
	if (machine->error)
		return report_error(machine, flags);
	if (machine->tx == TX_DONE)
		return send_on_leg(stream, io, flags);
	if (machine->shut_write)
		return -EPIPE;
	if (machine->tx == TX_TCP)
		return send_on_leg(stream, io, flags);
	if (machine->tx != TX_LANE || machine->course != COURSE_RUNNING)
		return io->left ? -EAGAIN : 0;

	ssize_t size = send_on_lane(stream, io);
	return size == -EPIPE ? -EAGAIN : size;
}

static void note_starvation(struct stream *stream)
{
	stream->starved = true;
	if (stream_is_running(stream))
		stream_tick_later(stream);
}

ssize_t stream_send(struct endpoint *endpoint, struct io *io, int flags)
{
	struct stream *stream = stream_at(endpoint);
	ssize_t size = -EPIPE;

	lock_acquire(&stream->tx_lock);
	if (likely(stream->tx_settled && has_no_news(stream)))
		size = send_on_lane(stream, io);
	if (unlikely(size == -EAGAIN))
		note_starvation(stream);
	lock_release(&stream->tx_lock);
	if (likely(size != -EPIPE))
		return size;

	stream_lock(stream);
	size = send_unsettled(stream, io, flags);
	if (size == -EAGAIN)
		note_starvation(stream);
	stream_unlock(stream);
	return size;
}

static bool is_at_end(const struct machine *machine)
{
	if (machine->shut_read)
		return !machine->lane || !machine_awaits_return(machine);
	return machine->saw_end && (machine->rx == RX_DONE ||
				    (machine->rx == RX_LANE && !machine_lane_unread(machine)));
}

static ssize_t recv_from_lane(struct stream *stream, struct io *io, int flags)
{
	struct lane *lane = stream->machine.lane;

	if (unlikely(!io->left))
		return machine_lane_unread(&stream->machine) ? 0 : -EAGAIN;
	ssize_t size = lane->ops->recv(lane, io, flags);
	return flags & MSG_PEEK ? size : count(&stream->record->lane_received, size);
}

static ssize_t recv_from_leg(struct stream *stream, struct io *io, size_t limit, int flags)
{
	struct machine *machine = &stream->machine;
	ssize_t size = leg_recv(machine->leg, io, limit, flags);

	if (size > 0 && !(flags & MSG_PEEK))
		stream_count_on_leg(&machine->tcp_received, &stream->record->tcp_received,
				    (size_t)size);
	return size;
}

static bool may_read_lane(const struct machine *machine)
{
	return machine->course != COURSE_LEAVING && !machine->closed;
}

/* `unread` was taken before the machine ran: any later byte may lie past a switch not yet heard. */
static ssize_t recv_before_switch(struct stream *stream, struct io *io, size_t unread, int flags)
{
	struct machine *machine = &stream->machine;
	uint64_t left = machine->rx == RX_READY ? machine_tcp_left(machine) : UINT64_MAX;

	if (!unread)
		return -EAGAIN;
	ssize_t size = recv_from_leg(stream, io, size_min(unread, left), flags);
	if (size <= 0 || (uint64_t)size != left)
		return size;

	ssize_t more = io->left && may_read_lane(machine) ? recv_from_lane(stream, io, flags) : 0;
	stream_advance(stream);
	return more > 0 ? size + more : size;
}

static ssize_t recv_unsettled(struct stream *stream, struct io *io, int flags)
{
	struct machine *machine = &stream->machine;
	size_t unread = leg_unread(machine->leg);
	ssize_t size = -EAGAIN;

	stream_advance(stream);
	if (machine->closed && stream->is_watched)
		return machine->leg < 0 ? -EBADF : -EAGAIN;
	if (machine->rx == RX_DONE) {
		unread = leg_unread(machine->leg);
		if (!unread && machine->error)
			return report_error(machine, flags);
		if (!unread && must_keep_leg_error(machine, flags))
			return 0;
		size = recv_from_leg(stream, io, SIZE_MAX, flags);
		return size == -EAGAIN && is_at_end(machine) ? 0 : size;
	}
	if (machine->rx <= RX_READY)
		size = recv_before_switch(stream, io, unread, flags);
	else if (machine->rx == RX_LANE && may_read_lane(machine))
		size = recv_from_lane(stream, io, flags);
	/* The last byte from a peer that has gone ends the lane. */
	if (size > 0 && machine->course == COURSE_PEER_GONE)
		stream_advance(stream);
	return size == -EAGAIN && is_at_end(machine) ? 0 : size;
}

ssize_t stream_recv(struct endpoint *endpoint, struct io *io, int flags)
{
	struct stream *stream = stream_at(endpoint);
	ssize_t size;

	lock_acquire(&stream->rx_lock);
	if (likely(stream->rx_settled)) {
		size = recv_from_lane(stream, io, flags);
		if (likely(size >= 0) || (has_no_news(stream) && !is_at_end(&stream->machine))) {
			lock_release(&stream->rx_lock);
			return size;
		}
	}
	lock_acquire(&stream->tx_lock);
	size = recv_unsettled(stream, io, flags);
	stream_unlock(stream);
	return size;
}
