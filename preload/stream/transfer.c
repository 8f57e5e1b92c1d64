/* The operations of a managed stream: its lease's, or the leg's once that has gone. */
#include "lease/plain.h"
#include "stream/internal.h"

/* With the direction's lock. A steady stream is looked after by the timer alone. */
static inline void note_transfer(struct stream *stream, enum direction direction, ssize_t size)
{
	if (likely(atomic_load_explicit(&stream->freshness.is_steady, memory_order_relaxed)))
		return;
	if (size > 0)
		stream->freshness.moved_at[direction] = clock_now();
	freshness_review(stream);
}

struct tap *stream_tap(struct stream *stream)
{
	struct tap *tap = &stream->tap;

	stream_lock(stream);
	if (!tap->peer.port) {
		tap->record = stream->record;
		tap->plain_calls[CAPTURE_SENT] = &stream->plain_sends;
		tap->plain_calls[CAPTURE_RECEIVED] = &stream->endpoint.plain_input_waits;
		tap->connected_here = stream->leg.connected_here;
		tap->id = stream_inode(stream);
		if (stream->stage != STAGE_NEW && address_of_local_end(&tap->local, stream->leg.fd))
			address_of_peer(&tap->peer, stream->leg.fd);
	}
	stream_unlock(stream);
	return tap;
}

__attribute__((noinline, cold)) static ssize_t
move_captured(struct endpoint *endpoint, struct io *io, int flags, enum capture_direction direction)
{
	return capture_call(stream_tap(stream_at(endpoint)), direction, endpoint, io, flags);
}

__attribute__((noinline)) static ssize_t send_unsettled(struct stream *stream, struct io *io,
							int flags)
{
	const struct lease_terms terms = stream_terms(stream);

	if (!stream->lease)
		return plain_send(&terms, io, flags);
	lane_job_update_requests(stream);

	ssize_t size = lease_send(stream->lease, io, flags);

	if (lease_has_news(stream->lease))
		lane_job_advance(stream);
	return size;
}

ssize_t stream_send(struct endpoint *endpoint, struct io *io, int flags)
{
	struct stream *stream = stream_at(endpoint);

	if (capture_wants_call())
		return move_captured(endpoint, io, flags, CAPTURE_SENT);
	lock_acquire(&stream->tx_lock);

	ssize_t size = likely(stream->lease) ? lease_send_settled(stream->lease, io, flags)
					     : LEASE_UNSETTLED;
	bool is_done = size != LEASE_UNSETTLED && !lease_has_news(stream->lease);

	if (likely(is_done))
		note_transfer(stream, SENDING, size);
	lock_release(&stream->tx_lock);
	if (likely(is_done))
		return size;
	stream_lock(stream);
	if (size == LEASE_UNSETTLED)
		size = send_unsettled(stream, io, flags);
	else
		lane_job_advance(stream);
	if (size == -EAGAIN && stream->lease && lease_holds_sends_back(stream->lease)) {
		stream_await_sends(stream);
		size = send_unsettled(stream, io, flags);
	}
	note_transfer(stream, SENDING, size);
	stream_unlock(stream);
	return size;
}

__attribute__((noinline)) static ssize_t recv_unsettled(struct stream *stream, struct io *io,
							int flags)
{
	const struct lease_terms terms = stream_terms(stream);

	if (!stream->lease)
		return plain_recv(&terms, io, flags);
	stream->evidence.waits_here |= !(flags & MSG_DONTWAIT) && !stream->endpoint.nonblocking;
	lane_job_update_requests(stream);

	ssize_t size = lease_recv(stream->lease, io, flags);

	stream->evidence.empty_reads = size == -EAGAIN ? stream->evidence.empty_reads + 1 : 0;
	stream->evidence.waits_here |= stream->evidence.empty_reads >= POLLING_READS;
	return size;
}

ssize_t stream_recv(struct endpoint *endpoint, struct io *io, int flags)
{
	struct stream *stream = stream_at(endpoint);

	if (capture_wants_call())
		return move_captured(endpoint, io, flags, CAPTURE_RECEIVED);
	lock_acquire(&stream->rx_lock);

	ssize_t size = likely(stream->lease) ? lease_recv_settled(stream->lease, io, flags)
					     : LEASE_UNSETTLED;

	if (unlikely(size == LEASE_UNSETTLED)) {
		lock_acquire(&stream->tx_lock);
		size = recv_unsettled(stream, io, flags);
		lock_release(&stream->tx_lock);
	}
	if (size > 0)
		note_transfer(stream, RECEIVING, size);
	lock_release(&stream->rx_lock);
	return size;
}

__attribute__((noinline)) static void poll_unsettled(struct stream *stream, uint32_t wanted,
						     bool arm, struct readiness *ready)
{
	const struct lease_terms terms = stream_terms(stream);

	stream->evidence.waits_here |= wanted & POLLIN;
	lane_job_update_requests(stream);
	if (stream->lease)
		lease_poll(stream->lease, wanted, arm, ready);
	else
		plain_poll(&terms, wanted, ready);
}

/* The program may leave the bytes that it is told of, and a sleeper has no need of the timer. */
static inline void note_poll(struct stream *stream, uint32_t wanted, bool arm, uint32_t events)
{
	if (arm || events & POLLIN || wanted & ~events & POLLOUT)
		note_transfer(stream, RECEIVING, 0);
}

void stream_poll(struct endpoint *endpoint, uint32_t wanted, bool arm, struct readiness *ready)
{
	struct stream *stream = stream_at(endpoint);
	/* A thread that waits only to write keeps out of the way of one that reads. */
	struct lock *lock = wanted & (POLLIN | POLLRDNORM) ? &stream->rx_lock : &stream->tx_lock;

	lock_acquire(lock);

	bool is_answered = stream->lease && lease_poll_settled(stream->lease, wanted, arm, ready);

	if (likely(is_answered))
		note_poll(stream, wanted, arm, ready->events);
	lock_release(lock);
	if (likely(is_answered))
		return;
	stream_lock(stream);
	poll_unsettled(stream, wanted, arm, ready);
	note_poll(stream, wanted, arm, ready->events);
	stream_unlock(stream);
}

size_t stream_unread(struct stream *stream, int fd)
{
	lock_acquire(&stream->rx_lock);

	ssize_t settled = stream->lease ? lease_unread_settled(stream->lease) : LEASE_UNSETTLED;

	lock_release(&stream->rx_lock);
	if (likely(settled != LEASE_UNSETTLED))
		return (size_t)settled;
	stream_lock(stream);
	lane_job_update_requests(stream);

	size_t unread = stream_machine(stream) ? lease_unread(stream->lease) : leg_unread(fd);

	stream_unlock(stream);
	return unread;
}
