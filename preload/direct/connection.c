/* Direct connections: connecting, falling back to TCP, and counting bytes for the status table. */

#include "base/log.h"
#include "core/process.h"
#include "direct/direct.h"
#include "direct/internal.h"
#include "rsocket/calls/calls.h"
#include "rsocket/datagram/datagram.h"
#include "stream/lookup.h"

struct connect_call {
	const struct sockaddr *to;
	socklen_t length;
	bool nonblocking, began, is_for_kernel;
};

/*
 * Counts a call's bytes. After a fall-back to TCP, -ERESTART has the call look its descriptor up
 * again, but only once a stream is there to count what it will move.
 */
static ssize_t count(struct endpoint *endpoint, ssize_t result, bool sent)
{
	struct direct *direct = direct_of(endpoint);

	if (result <= 0)
		return likely(!direct->fell_back) ? result
		       : direct->is_replaced	  ? -ERESTART
						  : -EAGAIN;
	atomic_fetch_add_explicit(sent ? &direct->record->lane_sent
				       : &direct->record->lane_received,
				  result, memory_order_relaxed);
	return result;
}

/* Only a connected rsocket can be captured. */
static bool is_connected(struct endpoint *endpoint)
{
	return rsocket_of(endpoint)->state == RSOCKET_CONNECTED;
}

static ssize_t send_counted(struct endpoint *endpoint, struct io *io, int flags)
{
	if (capture_wants_call() && is_connected(endpoint))
		return capture_call(&direct_of(endpoint)->tap, CAPTURE_SENT, endpoint, io, flags);
	direct_begin_handshake(endpoint);
	return count(endpoint, rsocket_send(endpoint, io, flags), true);
}

static ssize_t recv_counted(struct endpoint *endpoint, struct io *io, int flags)
{
	if (capture_wants_call() && is_connected(endpoint))
		return capture_call(&direct_of(endpoint)->tap, CAPTURE_RECEIVED, endpoint, io,
				    flags);
	direct_begin_handshake(endpoint);

	ssize_t result = rsocket_recv(endpoint, io, flags);

	return result > 0 && flags & MSG_PEEK ? result : count(endpoint, result, false);
}

static void poll_connection(struct endpoint *endpoint, uint32_t wanted, bool arm,
			    struct readiness *ready)
{
	struct direct *direct = direct_of(endpoint);

	rsocket_poll(endpoint, wanted, arm, ready);
	if (unlikely(direct->fell_back)) {
		ready->events = sys_poll_now(direct->tcp_fd, wanted);
		ready->kernel_events = wanted;
	}
}

static void close_connection(struct endpoint *endpoint)
{
	if (capture_is_on() && is_connected(endpoint))
		capture_close(&direct_of(endpoint)->tap, true);
	rsocket_close(endpoint);
}

const struct endpoint_ops direct_connection_ops = {
	.kind = ENDPOINT_RSOCKET,
	.poll = poll_connection,
	.send = send_counted,
	.recv = recv_counted,
	.use = direct_begin_handshake,
	.forget_fd = rsocket_forget_fd,
	.close = close_connection,
	.free = direct_free,
};

/* Starts the kernel's connect without waiting for it. Hold the locks, which keep `fd` open. */
static int connect_by_tcp(const struct rsocket *rsocket, int fd)
{
	union socket_name to = name_to_socket(&rsocket->peer, rsocket->family);
	int flags = sys_fcntl(fd, F_GETFL, 0);

	if (flags < 0)
		return flags;
	if (!(flags & O_NONBLOCK))
		sys_fcntl(fd, F_SETFL, flags | O_NONBLOCK);
	long error = sys_call(SYS_connect, fd, &to, sizeof(to));
	if (!(flags & O_NONBLOCK))
		sys_fcntl(fd, F_SETFL, flags);
	return error == -EINPROGRESS ? 0 : (int)error;
}

void direct_fall_back(struct rsocket *rsocket, int fd, int error)
{
	struct direct *direct = rsocket->context;
	const struct address *peer = &rsocket->peer.ip;
	struct endpoint *stream = stream_prepare(fd);
	char text[ADDRESS_TEXT_BYTES];

	log_info("direct to %s falls back to tcp: %s", address_format(peer, text),
		 strerrordesc_np(-error));
	direct->tcp_fd = fd;
	direct->fell_back = true;
	endpoint_set_managed(&rsocket->endpoint, false);
	if (stream) {
		stream_set_route(stream_of(stream), direct->route, !direct->was_accepted, NULL,
				 peer);
		descriptor_replace(&rsocket->endpoint, stream);
		endpoint_put(stream);
	}
	direct->is_replaced = true;
}

static int end_setup(struct rsocket *rsocket, const struct lane *lane, int error)
{
	if (lane) {
		direct_open_record(rsocket, lane);
		return 0;
	}
	rsocket_lock(rsocket);
	int fd = rsocket->fd;
	int tcp_error = connect_by_tcp(rsocket, fd);
	rsocket_unlock(rsocket);
	if (!tcp_error)
		direct_fall_back(rsocket, fd, error);
	return tcp_error;
}

/* False if the socket is left to TCP. */
static bool begin(struct endpoint *endpoint, int fd, struct connect_call *call)
{
	const struct rules *rules = process_rules();
	struct name peer;

	if (!rules || !rules_use(rules, RULE_DIRECT) || !process_allows_direct() ||
	    name_take(&peer, sys_get_int_option(fd, SOL_SOCKET, SO_DOMAIN), call->to, call->length))
		return false;

	const struct route *route = rules_match(rules, ROLE_CONNECT, &peer.ip, &peer.ip);
	if (!route || route->action != RULE_DIRECT || route->handshake == HANDSHAKE_FORK ||
	    !stream_is_new(stream_of(endpoint)) || fork_memory_is_borrowed())
		return false;

	struct rsocket *rsocket = direct_create(fd, route, &direct_connection_ops);
	if (!rsocket)
		return false;
	rsocket->setup.ended = end_setup;
	rsocket->peer = peer;
	call->nonblocking = rsocket->endpoint.nonblocking;
	descriptor_replace(endpoint, &rsocket->endpoint);

	int error = direct_bind_alike(rsocket, fd);
	if (!error)
		error = rsocket_begin_connect(rsocket, peer);
	if (error)
		direct_fall_back(rsocket, fd, error);
	else
		direct_watch_notices();
	endpoint_put(&rsocket->endpoint);
	return !error;
}

static ssize_t run_connect(struct endpoint *endpoint, int fd, void *argument)
{
	struct connect_call *call = argument;
	struct rsocket *rsocket = rsocket_of(endpoint);

	if (is_datagram(endpoint))
		return datagram_connect(endpoint, fd, call->to, call->length);
	if (stream_of(endpoint) && begin(endpoint, fd, call)) {
		call->began = true;
		return call->nonblocking ? -EINPROGRESS : -ERESTART;
	}
	if (endpoint->ops != &direct_connection_ops || !endpoint->managed ||
	    direct_is_in_handshake(endpoint)) {
		call->is_for_kernel = true;
		return 0;
	}

	int result = call->began ? rsocket_await_connect(rsocket, fd, true)
				 : rsocket_connect(rsocket, fd, call->to, call->length);
	/* After a fall-back, the kernel's connect() waits for the TCP attempt that we began. */
	call->is_for_kernel = direct_of(endpoint)->fell_back && result != -EINPROGRESS &&
			      result != -EINTR && result != -ERESTART;
	return result;
}

bool direct_connect(int fd, const struct sockaddr *to, socklen_t length, int *result)
{
	struct connect_call call = {.to = to, .length = length};
	ssize_t outcome = blocking_call(fd, run_connect, &call);

	if (call.is_for_kernel || !descriptor_peek(fd))
		return false;
	*result = (int)with_errno(outcome);
	return true;
}
