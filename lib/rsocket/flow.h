/*
 * What a socket does over a lane while its connection lasts: bytes, readiness, edges and the count
 * of unread bytes, by the rules of the kernel's TCP. An rsocket adds the endings to this, and a
 * lease the switch to and from TCP.
 *
 * Nothing here waits. The owner holds the locks that lane.h asks for.
 */
#pragma once

#include <poll.h>

#include "transport/lane.h"
#include "wait/endpoint.h"

#define FLOW_READABLE (POLLIN | POLLRDNORM)
#define FLOW_WRITABLE (POLLOUT | POLLWRNORM)

struct flow {
	struct lane *lane;
	/*
	 * As the kernel's SOCK_NOSPACE: a send or a poll has found no room, so room will be an
	 * edge. Relaxed suffices, since a sender that is refused wakes the waiters afterwards.
	 */
	_Atomic bool lacks_room;
	_Atomic uint64_t room_returns;
};

static inline uint32_t flow_news(const struct flow *flow)
{
	return flow->lane->ops->news(flow->lane);
}

/* For room that the lane does not know of. flow_send() and flow_poll() note the lane's own. */
static inline void flow_note_room(struct flow *flow, bool has_room)
{
	if (!has_room)
		atomic_store_explicit(&flow->lacks_room, true, memory_order_relaxed);
	else if (atomic_load_explicit(&flow->lacks_room, memory_order_relaxed) &&
		 atomic_exchange_explicit(&flow->lacks_room, false, memory_order_relaxed))
		atomic_fetch_add_explicit(&flow->room_returns, 1, memory_order_relaxed);
}

/* What FIONREAD gives. */
static inline size_t flow_unread(const struct flow *flow)
{
	struct lane_status status = {0};

	flow->lane->ops->refresh(flow->lane);
	flow->lane->ops->status(flow->lane, 0, false, &status);
	return status.arrived - status.consumed;
}

/*
 * A count, -EAGAIN, -EFAULT, or -EPIPE if the lane is broken. What it takes has a place in the
 * peer's buffer, so SIOCOUTQ counts none of it, as with bytes that TCP's peer has acknowledged.
 */
static inline ssize_t flow_send(struct flow *flow, struct io *io)
{
	if (unlikely(!io->left))
		return 0;

	ssize_t size = flow->lane->ops->send(flow->lane, io);
	if (unlikely(io->left))
		flow_note_room(flow, false);
	return size;
}

/* A count, -EAGAIN or -EFAULT, whatever the news. With no room in `io`, 0 says that bytes wait. */
static inline ssize_t flow_recv(struct flow *flow, struct io *io, int flags)
{
	if (unlikely(!io->left))
		return flow_unread(flow) ? 0 : -EAGAIN;
	return flow->lane->ops->recv(flow->lane, io, flags);
}

/*
 * Adds the lane's part to the events and the edges in `ready`, and arms it as an endpoint's poll
 * does. The result has the news, which the caller must look at.
 */
static ALWAYS_INLINE struct lane_status flow_poll(struct flow *flow,
						  const struct endpoint *endpoint, uint32_t wanted,
						  bool arm, struct readiness *ready)
{
	uint32_t asked =
		(wanted & FLOW_READABLE ? POLLIN : 0) | (wanted & FLOW_WRITABLE ? POLLOUT : 0);
	struct lane_status status = {0};

	flow->lane->ops->status(flow->lane, asked, arm, &status);
	if (endpoint_has_enough(endpoint, status.arrived - status.consumed))
		ready->events |= FLOW_READABLE;
	if (asked & POLLOUT) {
		flow_note_room(flow, status.writable);
		ready->events |= status.writable ? FLOW_WRITABLE : 0;
	}
	ready->unread_since = status.unread_since;
	ready->input_edge += status.arrived;
	ready->output_edge += atomic_load_explicit(&flow->room_returns, memory_order_relaxed);
	return status;
}
