/* What an rsocket adds to its flow: TCP's half-closes and resets, and the states without a lane. */
#include <limits.h>

#include "rsocket/internal.h"

#define HEARD_CLOSED LANE_HEARD(LANE_NOTE_CLOSED)

/* Whether TCP would have had a reset by now. */
static bool is_reset(const struct rsocket *rsocket, uint32_t news)
{
	return news & HEARD_CLOSED ? rsocket->ending.wrote_to_nobody : news & LANE_BROKEN;
}

static int take_reset(struct rsocket *rsocket, uint32_t news, int flags)
{
	if (!is_reset(rsocket, news) || rsocket->ending.reset_is_reported)
		return 0;
	if (!(flags & IO_KEEP_ERROR) && atomic_exchange(&rsocket->ending.reset_is_reported, true))
		return 0;
	return news & LANE_ENDED ? EPIPE : ECONNRESET;
}

int rsocket_take_error(struct rsocket *rsocket)
{
	if (rsocket->state == RSOCKET_CONNECTED)
		return take_reset(rsocket, flow_news(&rsocket->flow), 0);
	return rsocket->state == RSOCKET_INHERITED ? EBADF
						   : atomic_exchange(&rsocket->setup.error, 0);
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

static ALWAYS_INLINE bool may_send(const struct rsocket *rsocket)
{
	return rsocket->state == RSOCKET_CONNECTED && !rsocket->ending.writes_ended &&
	       !rsocket->ending.exiting &&
	       !(flow_news(&rsocket->flow) & (HEARD_CLOSED | LANE_BROKEN));
}

int rsocket_check_send(struct rsocket *rsocket, int flags)
{
	if (may_send(rsocket))
		return 0;
	if (rsocket->state != RSOCKET_CONNECTED)
		return refusal_without_lane(rsocket, -EPIPE);
	/* Not EPIPE: a thread that outlasts exit() must not end the process by a signal. */
	if (rsocket->ending.exiting)
		return -ECONNRESET;

	uint32_t news = flow_news(&rsocket->flow);
	int error = take_reset(rsocket, news, flags);
	if (error)
		return -error;
	return rsocket->ending.writes_ended || is_reset(rsocket, news) ? -EPIPE : 1;
}

/* TCP takes one write after the peer's close, and fails only once a reset answers it. */
static __attribute__((noinline)) ssize_t refuse_send(struct rsocket *rsocket, struct io *io,
						     int flags)
{
	int result = rsocket_check_send(rsocket, flags);
	size_t dropped = size_min(io->left, BUFFER_SIZE_MIN);

	if (result <= 0)
		return result ? result : -EPIPE;
	io_skip(io, dropped);
	rsocket->ending.wrote_to_nobody = dropped;
	endpoint_notify(&rsocket->endpoint);
	return (ssize_t)dropped;
}

/* Inline, for rsend() in a build that is optimised as one. */
inline ssize_t rsocket_send(struct endpoint *endpoint, struct io *io, int flags)
{
	struct rsocket *rsocket = rsocket_of(endpoint);

	if (unlikely(flags & MSG_OOB))
		return -EOPNOTSUPP;
	lock_acquire(&rsocket->send_lock);
	ssize_t result = likely(may_send(rsocket)) ? flow_send(&rsocket->flow, io) : -EPIPE;
	if (unlikely(result == -EPIPE))
		result = refuse_send(rsocket, io, flags);
	lock_release(&rsocket->send_lock);
	return result;
}

static ssize_t recv_locked(struct rsocket *rsocket, struct io *io, int flags)
{
	if (unlikely(rsocket->state != RSOCKET_CONNECTED))
		return refusal_without_lane(rsocket, -ENOTCONN);

	ssize_t size = flow_recv(&rsocket->flow, io, flags);
	if (size != -EAGAIN)
		return size;

	uint32_t news = flow_news(&rsocket->flow);
	if (likely(!(news & (LANE_ENDED | LANE_BROKEN))))
		return rsocket->ending.reads_ended ? 0 : -EAGAIN;
	/* The last bytes may have come between the first look and the news. */
	size = flow_recv(&rsocket->flow, io, flags);
	if (size != -EAGAIN)
		return size;
	return news & LANE_ENDED ? 0 : -take_reset(rsocket, news, flags);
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

/* A riowrite() that is still under way counts as a lack of room. */
static void hold_back_room(struct rsocket *rsocket, struct readiness *ready)
{
	if (rsocket_is_on_verbs(rsocket))
		rsocket->iomap.write_is_pending = verbs_lane_writing(rsocket->flow.lane);
	if (!rsocket->iomap.write_is_pending)
		return;
	ready->events &= ~FLOW_WRITABLE;
	flow_note_room(&rsocket->flow, false);
}

static void poll_connected(struct rsocket *rsocket, uint32_t wanted, bool arm,
			   struct readiness *ready)
{
	uint32_t news = flow_poll(&rsocket->flow, &rsocket->endpoint, wanted, arm, ready).news;
	bool reset = is_reset(rsocket, news);
	bool input_ended = reset || rsocket->ending.reads_ended || news & LANE_ENDED;
	bool output_ended = reset || rsocket->ending.writes_ended;

	if (unlikely(rsocket->iomap.write_is_pending) && wanted & FLOW_WRITABLE)
		hold_back_room(rsocket, ready);
	if (input_ended)
		ready->events |= FLOW_READABLE | POLLRDHUP;
	if (output_ended || news & HEARD_CLOSED)
		ready->events |= FLOW_WRITABLE;
	if (input_ended && output_ended)
		ready->events |= POLLHUP;
	if (reset && !rsocket->ending.reset_is_reported)
		ready->events |= POLLERR;

	uint64_t endings = reset + !!(news & LANE_ENDED) + !!(news & HEARD_CLOSED);
	ready->input_edge += endings;
	ready->output_edge += endings;
}

void rsocket_poll(struct endpoint *endpoint, uint32_t wanted, bool arm, struct readiness *ready)
{
	struct rsocket *rsocket = rsocket_of(endpoint);
	bool for_output = wanted & FLOW_WRITABLE && rsocket->state != RSOCKET_LISTENING;
	struct lock *lock = for_output ? &rsocket->send_lock : &rsocket->recv_lock;

	lock_acquire(lock);
	ready->input_edge = ready->output_edge = rsocket->changes;
	switch (atomic_load(&rsocket->state)) {
	case RSOCKET_CONNECTED:
		poll_connected(rsocket, wanted, arm, ready);
		break;
	case RSOCKET_LISTENING:
		if (!for_output && rsocket->listener.accepted.count)
			ready->events = FLOW_READABLE;
		break;
	case RSOCKET_CONNECTING:
		break;
	default:
		ready->events = FLOW_WRITABLE | POLLHUP;
		if (rsocket->setup.error || rsocket->state == RSOCKET_INHERITED)
			ready->events |= FLOW_READABLE | POLLRDHUP | POLLERR;
	}
	lock_release(lock);
}

int rsocket_unread(struct rsocket *rsocket)
{
	lock_acquire(&rsocket->recv_lock);
	size_t unread = rsocket->flow.lane ? flow_unread(&rsocket->flow) : 0;
	lock_release(&rsocket->recv_lock);
	return (int)size_min(unread, INT_MAX);
}

/*
 * TCP resets when unread bytes are thrown away. On verbs a reset would also lose our own bytes that
 * are still on their way, so there only SO_LINGER asks for one.
 */
void rsocket_tell_closed(struct rsocket *rsocket)
{
	struct lane *lane = rsocket->flow.lane;

	if (rsocket->options.resets_on_close ||
	    (!rsocket_is_on_verbs(rsocket) && flow_unread(&rsocket->flow)))
		lane->ops->abandon(lane);
	else if (!rsocket->ending.reads_ended || !rsocket->ending.writes_ended)
		lane->ops->tell(lane, LANE_NOTE_CLOSED, 0);
}

static int shut_down(struct rsocket *rsocket, bool reads, bool writes)
{
	struct lane *lane = rsocket->flow.lane;

	if (rsocket->state != RSOCKET_CONNECTED)
		return rsocket_refusal(rsocket, -ENOTCONN);
	if (is_reset(rsocket, flow_news(&rsocket->flow)))
		return -ENOTCONN;
	reads |= rsocket->ending.reads_ended;
	writes |= rsocket->ending.writes_ended;
	if (writes && (reads != rsocket->ending.reads_ended || !rsocket->ending.writes_ended))
		lane->ops->tell(lane, reads ? LANE_NOTE_CLOSED : LANE_NOTE_END, 0);
	rsocket->ending.reads_ended = reads;
	rsocket->ending.writes_ended = writes;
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
		rsocket->setup.error = ECONNRESET;
	rsocket_publish(rsocket);
	if (!stops)
		return -ENOTCONN;
	rsocket_dismiss_clients(rsocket);
	rsocket_release_transports(rsocket);
	rsocket_release_service(rsocket);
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
	bool has_peer = rsocket->flow.lane && !is_reset(rsocket, flow_news(&rsocket->flow));
	struct name name = of_peer ? rsocket->peer : rsocket->local;
	lock_release(&rsocket->recv_lock);
	return of_peer && !has_peer ? -ENOTCONN : name_give(&name, rsocket->family, to, length);
}
