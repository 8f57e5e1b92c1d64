/* The operations of a managed stream: its lease's, or the leg's once that has gone. */
#include "lease/plain.h"
#include "stream/internal.h"

static ssize_t send_unsettled(struct stream *stream, struct io *io, int flags)
{
	const struct lease_terms terms = stream_terms(stream);

	if (!stream->lease)
		return plain_send(&terms, io, flags);
	booking_update_wishes(stream);
	ssize_t size = lease_send(stream->lease, io, flags);
	if (lease_has_news(stream->lease))
		booking_advance(stream);
	return size;
}

ssize_t stream_send(struct endpoint *endpoint, struct io *io, int flags)
{
	struct stream *stream = stream_at(endpoint);

	lock_acquire(&stream->tx_lock);
	ssize_t size =
		likely(stream->lease) ? lease_send_settled(stream->lease, io) : LEASE_UNSETTLED;
	bool is_done = size != LEASE_UNSETTLED && !lease_has_news(stream->lease);
	lock_release(&stream->tx_lock);
	if (likely(is_done))
		return size;

	stream_lock(stream);
	if (size == LEASE_UNSETTLED)
		size = send_unsettled(stream, io, flags);
	else
		booking_advance(stream);
	stream_unlock(stream);
	return size;
}

static ssize_t recv_unsettled(struct stream *stream, struct io *io, int flags)
{
	const struct lease_terms terms = stream_terms(stream);

	booking_update_wishes(stream);
	return stream->lease ? lease_recv(stream->lease, io, flags) : plain_recv(&terms, io, flags);
}

ssize_t stream_recv(struct endpoint *endpoint, struct io *io, int flags)
{
	struct stream *stream = stream_at(endpoint);

	lock_acquire(&stream->rx_lock);
	ssize_t size = likely(stream->lease) ? lease_recv_settled(stream->lease, io, flags)
					     : LEASE_UNSETTLED;
	if (unlikely(size == LEASE_UNSETTLED)) {
		lock_acquire(&stream->tx_lock);
		size = recv_unsettled(stream, io, flags);
		lock_release(&stream->tx_lock);
	}
	lock_release(&stream->rx_lock);
	return size;
}

static void poll_unsettled(struct stream *stream, uint32_t wanted, bool arm,
			   struct readiness *ready)
{
	const struct lease_terms terms = stream_terms(stream);

	booking_update_wishes(stream);
	if (stream->lease)
		lease_poll(stream->lease, wanted, arm, ready);
	else
		plain_poll(&terms, wanted, ready);
}

void stream_poll(struct endpoint *endpoint, uint32_t wanted, bool arm, struct readiness *ready)
{
	struct stream *stream = stream_at(endpoint);
	/* A thread that waits only to write keeps out of the way of one that reads. */
	struct lock *lock = wanted & (POLLIN | POLLRDNORM) ? &stream->rx_lock : &stream->tx_lock;

	lock_acquire(lock);
	bool is_answered = stream->lease && lease_poll_settled(stream->lease, wanted, arm, ready);
	lock_release(lock);
	if (likely(is_answered))
		return;
	stream_lock(stream);
	poll_unsettled(stream, wanted, arm, ready);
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
	booking_update_wishes(stream);
	size_t unread = stream_machine(stream) ? lease_unread(stream->lease) : leg_unread(fd);
	stream_unlock(stream);
	return unread;
}
