/* TCP's behaviour on top of a lane: bytes, readiness, half-closes and resets. */
#include <limits.h>

#include "rsocket/internal.h"

#define HEARD_END (LANE_HEARD(LANE_NOTE_END) | LANE_HEARD(LANE_NOTE_CLOSED))
#define HEARD_CLOSED LANE_HEARD(LANE_NOTE_CLOSED)
#define READABLE (POLLIN | POLLRDNORM)
#define WRITABLE (POLLOUT | POLLWRNORM)

/* Whether TCP would have had a reset by now. */
static bool is_reset(const struct rsocket *rsocket, uint32_t news)
{
	return news & HEARD_CLOSED ? rsocket->wrote_to_nobody : news & LANE_BROKEN;
}

static int take_reset(struct rsocket *rsocket, uint32_t news, int flags)
{
	if (!is_reset(rsocket, news) || rsocket->reset_is_reported)
		return 0;
	if (!(flags & IO_KEEP_ERROR) && atomic_exchange(&rsocket->reset_is_reported, true))
		return 0;
	return news & HEARD_END ? EPIPE : ECONNRESET;
}

int rsocket_take_error(struct rsocket *rsocket)
{
	struct lane *lane = rsocket->lane;

	if (rsocket->state == RSOCKET_CONNECTED)
		return take_reset(rsocket, lane->ops->news(lane), 0);
	return rsocket->state == RSOCKET_INHERITED ? EBADF : atomic_exchange(&rsocket->error, 0);
}

static int refusal_without_lane(struct rsocket *rsocket, int otherwise)
{
	if (rsocket->state == RSOCKET_CONNECTING)
		return -EAGAIN;
	if (rsocket->state == RSOCKET_CLOSED)
		return -EBADF;

	int error = rsocket_take_error(rsocket);
	return error ? -error : otherwise;
}

int rsocket_check_send(struct rsocket *rsocket, int flags)
{
	if (unlikely(rsocket->state != RSOCKET_CONNECTED))
		return refusal_without_lane(rsocket, -EPIPE);
	/* Not EPIPE: a thread that outlasts exit() must not end the process by a signal. */
	if (unlikely(rsocket->exiting))
		return -ECONNRESET;

	uint32_t news = rsocket->lane->ops->news(rsocket->lane);
	if (likely(!(news & (HEARD_CLOSED | LANE_BROKEN)) && !rsocket->writes_ended))
		return 0;

	int error = take_reset(rsocket, news, flags);
	if (error || rsocket->writes_ended || is_reset(rsocket, news))
		return error ? -error : -EPIPE;
	/* TCP takes one write after the peer's close, and fails only once a reset answers it. */
	rsocket->wrote_to_nobody = true;
	endpoint_notify(&rsocket->endpoint);
	return 1;
}

static ssize_t send_locked(struct rsocket *rsocket, struct io *io, int flags)
{
	ssize_t result = rsocket_check_send(rsocket, flags);

	if (likely(!result && io->left)) {
		result = rsocket->lane->ops->send(rsocket->lane, io);
		if (io->left)
			atomic_store_explicit(&rsocket->lacked_room, true, memory_order_relaxed);
		if (likely(result != -EPIPE))
			return result;
		result = rsocket_check_send(rsocket, flags);
		if (!result)
			return -EPIPE;
	}
	if (result <= 0)
		return result;

	size_t dropped = size_min(io->left, BUFFER_SIZE_MIN);
	io_skip(io, dropped);
	return (ssize_t)dropped;
}

ssize_t rsocket_send(struct endpoint *endpoint, struct io *io, int flags)
{
	struct rsocket *rsocket = rsocket_of(endpoint);

	if (unlikely(flags & MSG_OOB))
		return -EOPNOTSUPP;
	lock_acquire(&rsocket->send_lock);
	ssize_t result = send_locked(rsocket, io, flags);
	lock_release(&rsocket->send_lock);
	return result;
}

static ssize_t recv_locked(struct rsocket *rsocket, struct io *io, int flags)
{
	struct lane *lane = rsocket->lane;

	if (unlikely(rsocket->state != RSOCKET_CONNECTED))
		return refusal_without_lane(rsocket, -ENOTCONN);
	if (unlikely(!io->left))
		return 0;

	ssize_t size = lane->ops->recv(lane, io, flags);
	if (size > 0)
		return size;

	uint32_t news = lane->ops->news(lane);
	if (likely(!(news & (HEARD_END | LANE_BROKEN))))
		return rsocket->reads_ended ? 0 : -EAGAIN;
	/* The last bytes may have come between the first look and the news. */
	size = lane->ops->recv(lane, io, flags);
	if (size > 0)
		return size;
	return news & HEARD_END ? 0 : -take_reset(rsocket, news, flags);
}

ssize_t rsocket_recv(struct endpoint *endpoint, struct io *io, int flags)
{
	struct rsocket *rsocket = rsocket_of(endpoint);

	if (unlikely(flags & (MSG_OOB | MSG_ERRQUEUE)))
		return -EINVAL;
	lock_acquire(&rsocket->recv_lock);
	ssize_t result = recv_locked(rsocket, io, flags);
	/* What the peer wrote into our mappings before these bytes must be there after them. */
	if (unlikely(rsocket->iomap.expects_writes) && result >= 0)
		local_iomap_receive(rsocket);
	lock_release(&rsocket->recv_lock);
	return result;
}

static bool has_room(struct rsocket *rsocket, const struct lane_status *status)
{
	struct lane *lane = rsocket->lane;

	if (unlikely(rsocket->iowrite_pending) && lane->ops->transport == LANE_VERBS)
		rsocket->iowrite_pending = verbs_lane_writing(lane);

	bool room = status->writable && !rsocket->iowrite_pending;
	if (room && rsocket->lacked_room)
		rsocket->room_returns++;
	atomic_store_explicit(&rsocket->lacked_room, !room, memory_order_relaxed);
	return room;
}

static void poll_connected(struct rsocket *rsocket, uint32_t wanted, bool arm,
			   struct readiness *ready)
{
	uint32_t asked = (wanted & READABLE ? POLLIN : 0) | (wanted & WRITABLE ? POLLOUT : 0);
	struct lane_status status = {0};

	rsocket->lane->ops->status(rsocket->lane, asked, arm, &status);

	uint64_t queued = status.arrived - status.consumed;
	bool reset = is_reset(rsocket, status.news);
	bool input_ended = reset || rsocket->reads_ended || status.news & HEARD_END;
	bool output_ended = reset || rsocket->writes_ended;
	if (endpoint_has_enough(&rsocket->endpoint, queued))
		ready->events |= READABLE;
	if (input_ended)
		ready->events |= READABLE | POLLRDHUP;
	if (output_ended || status.news & HEARD_CLOSED ||
	    (asked & POLLOUT && has_room(rsocket, &status)))
		ready->events |= WRITABLE;
	if (input_ended && output_ended)
		ready->events |= POLLHUP;
	if (reset && !rsocket->reset_is_reported)
		ready->events |= POLLERR;

	uint64_t endings = reset + !!(status.news & HEARD_END) + !!(status.news & HEARD_CLOSED);
	ready->unread_since = status.unread_since;
	ready->input_edge += endings + status.arrived;
	ready->output_edge += endings + rsocket->room_returns;
}

void rsocket_poll(struct endpoint *endpoint, uint32_t wanted, bool arm, struct readiness *ready)
{
	struct rsocket *rsocket = rsocket_of(endpoint);
	bool for_output = wanted & WRITABLE && rsocket->state != RSOCKET_LISTENING;
	struct lock *lock = for_output ? &rsocket->send_lock : &rsocket->recv_lock;

	lock_acquire(lock);
	ready->input_edge = ready->output_edge = rsocket->changes;
	switch (atomic_load(&rsocket->state)) {
	case RSOCKET_CONNECTED:
		poll_connected(rsocket, wanted, arm, ready);
		break;
	case RSOCKET_LISTENING:
		if (!for_output) {
			ready->events = rsocket->accepted.count ? READABLE : 0;
			ready->input_edge += rsocket->arrivals;
		}
		break;
	case RSOCKET_CONNECTING:
		break;
	default:
		ready->events = WRITABLE | POLLHUP;
		if (rsocket->error || rsocket->state == RSOCKET_INHERITED)
			ready->events |= READABLE | POLLRDHUP | POLLERR;
	}
	lock_release(lock);
}

void rsocket_queued(struct rsocket *rsocket, int *input, int *output)
{
	struct lane_status status = {0};
	uint64_t sent = 0, released = 0;

	rsocket_lock(rsocket);
	struct lane *lane = rsocket->lane;
	if (lane) {
		lane->ops->refresh(lane);
		lane->ops->status(lane, 0, false, &status);
		lane->ops->sent(lane, &sent, &released);
	}
	rsocket_unlock(rsocket);
	*input = (int)size_min(status.arrived - status.consumed, INT_MAX);
	*output = (int)size_min(sent - released, INT_MAX);
}

/*
 * TCP resets when unread bytes are thrown away. On verbs a reset would also lose our own bytes that
 * are still on their way, so there only SO_LINGER asks for one.
 */
void rsocket_say_farewell(struct rsocket *rsocket)
{
	struct lane *lane = rsocket->lane;
	struct lane_status status = {0};

	lane->ops->status(lane, 0, false, &status);
	if (rsocket->resets_on_close ||
	    (lane->ops->is_lossless && status.arrived != status.consumed))
		lane->ops->abandon(lane);
	else if (!rsocket->reads_ended || !rsocket->writes_ended)
		lane->ops->tell(lane, LANE_NOTE_CLOSED, 0);
}

static int shut_down(struct rsocket *rsocket, bool reads, bool writes)
{
	struct lane *lane = rsocket->lane;

	if (rsocket->state != RSOCKET_CONNECTED)
		return rsocket->state == RSOCKET_INHERITED ? -EBADF : -ENOTCONN;
	if (is_reset(rsocket, lane->ops->news(lane)))
		return -ENOTCONN;
	reads |= rsocket->reads_ended;
	writes |= rsocket->writes_ended;
	if (writes && (reads != rsocket->reads_ended || !rsocket->writes_ended))
		lane->ops->tell(lane, reads ? LANE_NOTE_CLOSED : LANE_NOTE_END, 0);
	rsocket->reads_ended = reads;
	rsocket->writes_ended = writes;
	return 0;
}

static int stop_waiting_for_peers(void *argument)
{
	struct rsocket *rsocket = argument;

	rsocket_lock(rsocket);
	enum rsocket_state state = rsocket->state;
	bool stops = state == RSOCKET_LISTENING || state == RSOCKET_CONNECTING;
	if (stops)
		rsocket->state = RSOCKET_IDLE;
	if (state == RSOCKET_CONNECTING)
		rsocket->error = ECONNRESET;
	rsocket_publish(rsocket);
	if (!stops)
		return -ENOTCONN;
	rsocket_dismiss_clients(rsocket);
	rsocket_release_transports(rsocket);
	rsocket->bound = false;
	rsocket_stop_tending(rsocket);
	return 0;
}

int rsocket_shutdown(struct rsocket *rsocket, int how)
{
	enum rsocket_state state = rsocket->state;

	if (how != SHUT_RD && how != SHUT_WR && how != SHUT_RDWR)
		return -EINVAL;
	if (state == RSOCKET_LISTENING && how == SHUT_WR)
		return 0;
	if ((state == RSOCKET_LISTENING || state == RSOCKET_CONNECTING) &&
	    service_call(stop_waiting_for_peers, rsocket) == 0)
		return 0;
	rsocket_lock(rsocket);
	int error = shut_down(rsocket, how != SHUT_WR, how != SHUT_RD);
	rsocket_publish(rsocket);
	return error;
}

int rsocket_name(struct rsocket *rsocket, bool of_peer, struct sockaddr *to, socklen_t *length)
{
	lock_acquire(&rsocket->recv_lock);
	struct lane *lane = rsocket->lane;
	bool has_peer = lane && !is_reset(rsocket, lane->ops->news(lane));
	union name name = of_peer ? rsocket->peer : rsocket->local;
	lock_release(&rsocket->recv_lock);
	return of_peer && !has_peer ? -ENOTCONN : name_give(&name, to, length);
}
