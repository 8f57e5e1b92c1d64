/* Connecting: by shared memory if the listener is on this host, and by verbs otherwise. */
#include <sys/epoll.h>

#include "rsocket/common/waiting.h"
#include "rsocket/internal.h"
#include "transport/shm/shm_lane.h"

#define FULL_BACKLOG_RETRY (20 * MILLISECOND)

void rsocket_set_local_name(struct rsocket *rsocket, struct name name)
{
	rsocket_lock(rsocket);
	rsocket->local = name;
	rsocket_unlock(rsocket);
}

static void succeed(struct rsocket *rsocket, struct lane *lane)
{
	if (rsocket->setup.ended)
		rsocket->setup.ended(rsocket, lane, 0);
	rsocket_establish(rsocket, lane);
	single_fd_begin(rsocket);
	endpoint_notify(&rsocket->endpoint);
}

/* A port that the program bound is taken again when it is next needed. */
static void give_up(struct rsocket *rsocket, int error)
{
	rsocket_release_transports(rsocket);
	service_post_at(&rsocket->job, FOREVER);
	rsocket_lock(rsocket);
	if (rsocket->state == RSOCKET_CONNECTING)
		rsocket->state = RSOCKET_IDLE;
	rsocket->setup.error = -error;
	rsocket->local = rsocket->setup.source;
	rsocket_publish(rsocket);
}

void rsocket_fail(struct rsocket *rsocket, int error)
{
	give_up(rsocket, rsocket->setup.ended ? rsocket->setup.ended(rsocket, NULL, error) : error);
}

static bool is_shortage(int error)
{
	return error == -EMFILE || error == -ENFILE || error == -ENOMEM || error == -ENOBUFS;
}

/* A listener that hangs up may be this process's own, and as short of descriptors as we are. */
static int error_of_hang_up(int error)
{
	if (is_shortage(error))
		return error;
	return descriptors_are_scarce() ? -EMFILE : -ECONNREFUSED;
}

static size_t ring_bytes(struct rsocket *rsocket)
{
	lock_acquire(&rsocket->send_lock);
	struct verbs_settings sizes = rsocket->settings.sizes;
	lock_release(&rsocket->send_lock);
	return sizes.send_buffer > sizes.recv_buffer ? sizes.send_buffer : sizes.recv_buffer;
}

static int dial_locally(struct rsocket *rsocket)
{
	int error = local_connect(&rsocket->unix_fd, &rsocket->port, &rsocket->peer.ip);
	struct name source = {.ip = local_source(&rsocket->port.address, &rsocket->peer.ip)};

	rsocket_set_local_name(rsocket, source);
	if (error == -EAGAIN) {
		service_post_at(&rsocket->job, clock_after(FULL_BACKLOG_RETRY));
		return 0;
	}
	if (!error)
		error = shm_lane_offer(rsocket->unix_fd, SHM_PLAIN, ring_bytes(rsocket),
				       rsocket_notify, rsocket, &rsocket->setup.offered_lane);
	if (!error)
		error = service_watch(rsocket->unix_fd, EPOLLIN, &rsocket->job);
	if (!error)
		service_post_at(&rsocket->job, rsocket->setup.deadline);
	return error == -EPIPE || error == -ECONNRESET ? error_of_hang_up(error) : error;
}

void rsocket_continue_connect(struct rsocket *rsocket)
{
	struct lane *lane = rsocket->setup.offered_lane;
	bool late = !clock_until(rsocket->setup.deadline);
	int error;

	if (rsocket->unix_fd < 0)
		return;
	if (!lane) {
		error = late ? -ETIMEDOUT : dial_locally(rsocket);
		if (error)
			rsocket_fail(rsocket, error);
		return;
	}
	error = shm_lane_confirm(rsocket->unix_fd, SHM_PLAIN, lane);
	if (!error) {
		rsocket->setup.offered_lane = NULL;
		succeed(rsocket, lane);
	} else if (error != -EAGAIN) {
		rsocket_fail(rsocket, error_of_hang_up(error));
	} else if (late) {
		rsocket_fail(rsocket, -ETIMEDOUT);
	}
}

void rsocket_connected_by_verbs(struct verbs_setup *setup, struct lane *lane, int error)
{
	struct rsocket *rsocket = setup->owner;

	if (error) {
		rsocket_fail(rsocket, error == -ENODEV && rsocket->setup.peer_is_local
					      ? -ECONNREFUSED
					      : error);
		return;
	}
	rsocket_set_local_name(rsocket, name_from_socket(&setup->local));
	succeed(rsocket, lane);
}

/* Binding first names our end at once, as TCP does, and fails fast where no device serves it. */
static int bind_source(struct rsocket *rsocket)
{
	struct name source = rsocket->setup.source;
	int error = address_is_wildcard(&source.ip)
			    ? address_of_source(&rsocket->peer.ip, &source.ip)
			    : 0;

	source.ip.port = rsocket->setup.source.ip.port;
	return error ? error : rsocket_bind_id(rsocket, &source, false);
}

static int dial_by_verbs(struct rsocket *rsocket)
{
	union socket_name destination = name_to_socket(&rsocket->peer, AF_UNSPEC);
	int error = 0;

	if (rsocket->family != AF_IB) {
		rsocket_release_transports(rsocket);
		error = bind_source(rsocket);
	}
	if (!error && rsocket->settings.avoids_tcp_ports && rsocket->id.cm->verbs &&
	    verbs_is_iwarp(rsocket->id.cm))
		error = -EPROTOTYPE;
	rsocket_prepare_setup(rsocket, rsocket_connected_by_verbs);
	if (!error)
		error = verbs_connect(&rsocket->setup.verbs, &rsocket->id, &destination.any);
	if (!error)
		rsocket_set_local_name(rsocket, name_from_socket(&rsocket->setup.verbs.local));
	return error;
}

static int dial(struct rsocket *rsocket)
{
	enum rsocket_via via = rsocket->settings.via;
	const struct address *destination = &rsocket->peer.ip;

	rsocket->setup.deadline = clock_after(rsocket->settings.timeout);
	if (rsocket->family == AF_IB || via == RSOCKET_VIA_VERBS)
		return dial_by_verbs(rsocket);
	rsocket->setup.peer_is_local = address_is_local(destination);
	if (!rsocket->setup.peer_is_local)
		return via == RSOCKET_VIA_SHM ? -ENETUNREACH : dial_by_verbs(rsocket);
	if (!rsocket_is_bound(rsocket))
		rsocket->port = (struct local_port){
			.address = local_source(&rsocket->setup.source.ip, destination)};
	int error = dial_locally(rsocket);
	/* Devices do not carry loopback addresses, and some take a minute to say so. */
	if (error != -ECONNREFUSED || via == RSOCKET_VIA_SHM || address_is_loopback(destination))
		return error;
	int verbs_error = dial_by_verbs(rsocket);
	return !verbs_error || is_shortage(verbs_error) ? verbs_error : error;
}

void rsocket_dial(struct rsocket *rsocket)
{
	rsocket_close_unix(rsocket);
	rsocket->setup.handshake = NULL;

	int error = dial(rsocket);
	if (error)
		rsocket_fail(rsocket, error);
}

/* Hold both locks. */
static int set_destination(struct rsocket *rsocket, struct name name)
{
	const struct address *from = &rsocket->local.ip;
	bool v4 = address_is_v4(&name.ip);

	if ((v4 && rsocket->options.v6_only) ||
	    (!address_is_wildcard(from) && address_is_v4(from) != v4))
		return -ENETUNREACH;
	if (rsocket->family != AF_IB)
		name.ip = address_as_destination(name.ip);
	rsocket->state = RSOCKET_CONNECTING;
	rsocket->peer = name;
	rsocket->setup.source = rsocket->local;
	rsocket->setup.owes_success = true;
	return 0;
}

static int run_connect(void *argument)
{
	struct name_call *call = argument;
	struct rsocket *rsocket = call->rsocket;
	int error = rsocket_hold_service(rsocket);

	if (error)
		return error;
	rsocket_lock(rsocket);
	error = rsocket->state == RSOCKET_IDLE ? set_destination(rsocket, call->name) : -EALREADY;
	rsocket_unlock(rsocket);
	if (!error && (error = dial(rsocket)))
		give_up(rsocket, 0);
	return error;
}

int rsocket_begin_connect(struct rsocket *rsocket, struct name peer)
{
	return service_call(run_connect, &(struct name_call){rsocket, peer});
}

int rsocket_await_connect(struct rsocket *rsocket, int fd, bool first)
{
	struct endpoint *endpoint = &rsocket->endpoint;
	uint64_t deadline = FOREVER;
	int unfinished = first ? -EINPROGRESS : -EALREADY;

	if (endpoint->nonblocking && (first || rsocket->state == RSOCKET_CONNECTING))
		return unfinished;
	while (rsocket->state == RSOCKET_CONNECTING && endpoint->managed) {
		int error = wait_to_retry(endpoint, fd, POLLOUT, 0, &deadline);

		if (error)
			return error == -EAGAIN ? unfinished : error;
	}
	if (rsocket->state == RSOCKET_CONNECTED)
		return atomic_exchange(&rsocket->setup.owes_success, false) ? 0 : -EISCONN;

	int error = atomic_exchange(&rsocket->setup.error, 0);
	return error ? -error : -ECONNABORTED;
}

int rsocket_connect(struct rsocket *rsocket, int fd, const struct sockaddr *address,
		    socklen_t length)
{
	switch (atomic_load(&rsocket->state)) {
	case RSOCKET_IDLE:
		if (!rsocket->setup.error)
			break;
		/* fall through */
	case RSOCKET_CONNECTING:
	case RSOCKET_CONNECTED:
		return rsocket_await_connect(rsocket, fd, false);
	case RSOCKET_LISTENING:
		return -EISCONN;
	default:
		return -EBADF;
	}

	struct name peer;
	int error = name_take(&peer, rsocket->family, address, length);
	if (!error)
		error = rsocket_begin_connect(rsocket, peer);
	if (error != -ECONNREFUSED || !rsocket->endpoint.nonblocking)
		return error ? error : rsocket_await_connect(rsocket, fd, true);
	/* As in TCP, a refusal is the peer's answer, and comes after the call. */
	rsocket_lock(rsocket);
	rsocket->setup.error = ECONNREFUSED;
	rsocket_publish(rsocket);
	return -EINPROGRESS;
}
