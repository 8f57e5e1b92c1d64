/*
 * Direct connections that begin on TCP. Nothing happens until the program first uses one, so that
 * it may fork first. Then it reads as connecting, while our thread runs one of three handshakes:
 *
 *	invite     handshake=fork, accepted: listens by rsocket on the same port, sends four zero
 *	           bytes, and takes the client's request
 *	follow     handshake=fork, connected: waits for those bytes, and connects again by rsocket
 *	screen     accepted on an iWARP host: an rsocket client arrives at the TCP listener there,
 *	           and is reset before the program can read its request
 *
 * A handshake that meets anything else leaves the connection on TCP, with every byte.
 */
#include <sys/epoll.h>
#include <sys/ioctl.h>

#include "base/own_fd.h"
#include "cm/internal.h"
#include "direct/direct.h"
#include "direct/internal.h"
#include "rsocket/internal.h"
#include "stream/lookup.h"
#include "wait/blocking.h"

#define INVITATION_BYTES 4
/* One handshake at a time has the port, in all processes together. */
#define PORT_PAUSE (5 * MILLISECOND)
/* An iWARP client sends its request as soon as it has connected. */
#define SCREEN_TIME (200 * MILLISECOND)

static const char invitation[INVITATION_BYTES];
static const char mpa_request[] = "MPA ID Req Frame";

static int end_setup(struct rsocket *rsocket, const struct lane *lane, int error)
{
	rsocket_close_unix(rsocket);
	verbs_id_close(&rsocket->id);
	/* The locks keep the descriptor open. */
	rsocket_lock(rsocket);
	int fd = rsocket->fd;
	if (lane)
		sys_call(SYS_shutdown, fd, SHUT_RDWR);
	rsocket_unlock(rsocket);
	if (lane)
		direct_open_record(rsocket, lane);
	else if (fd >= 0)
		direct_fall_back(rsocket, fd, error);
	return 0;
}

/* `unix_fd` is our copy of the TCP socket. */
static bool peer_has_spoken(const struct rsocket *rsocket)
{
	return sys_poll_now(rsocket->unix_fd, POLLIN);
}

/* Reading with nothing there would take the socket's error from the program. */
static bool peer_began_with(const struct rsocket *rsocket, const char *bytes, size_t size)
{
	char first[sizeof(mpa_request)];
	int unread = 0;

	sys_call(SYS_ioctl, rsocket->unix_fd, FIONREAD, &unread);
	return unread &&
	       sys_recv(rsocket->unix_fd, first, size, MSG_PEEK | MSG_DONTWAIT) == (ssize_t)size &&
	       memcmp(first, bytes, size) == 0;
}

static void screen(struct rsocket *rsocket)
{
	if (!peer_has_spoken(rsocket) && clock_until(rsocket->setup.deadline)) {
		service_post_at(&rsocket->job, rsocket->setup.deadline);
		return;
	}
	const struct sockaddr nobody = {.sa_family = AF_UNSPEC};
	if (peer_began_with(rsocket, mpa_request, strlen(mpa_request)))
		sys_call(SYS_connect, rsocket->unix_fd, &nobody, sizeof(nobody));
	rsocket_fail(rsocket, -EPROTOTYPE);
}

static void follow(struct rsocket *rsocket)
{
	char taken[INVITATION_BYTES];

	if (!peer_has_spoken(rsocket))
		return;
	if (!peer_began_with(rsocket, invitation, sizeof(invitation))) {
		rsocket_fail(rsocket, -ECONNREFUSED);
		return;
	}
	sys_recv(rsocket->unix_fd, taken, sizeof(taken), MSG_DONTWAIT);
	rsocket_dial(rsocket);
}

static void take_request(struct verbs_id *id, const struct rdma_cm_event *event)
{
	struct rsocket *rsocket = container_of(id, struct rsocket, id);

	if (rsocket->state != RSOCKET_CONNECTING)
		return;
	if (event->event == RDMA_CM_EVENT_DEVICE_REMOVAL)
		rsocket_fail(rsocket, -ENODEV);
	if (event->event != RDMA_CM_EVENT_CONNECT_REQUEST || rsocket->setup.verbs.id.cm)
		return;

	struct name from = name_from_socket(rdma_get_peer_addr(event->id));
	if (!address_same_host(&from.ip, &rsocket->peer.ip))
		return;
	rsocket->setup.deadline = clock_after(rsocket->settings.timeout);
	rsocket_prepare_setup(rsocket, rsocket_connected_by_verbs);
	/* A client that is refused goes on over TCP, and one that is not closes it. */
	if (!verbs_accept(&rsocket->setup.verbs, event))
		rsocket_close_unix(rsocket);
}

static int listen_for_client(struct rsocket *rsocket)
{
	int error = rsocket_bind_id(rsocket, &rsocket->local, true);

	if (error)
		return error;
	rsocket->id.handle = take_request;
	if (!rsocket->id.cm || !rsocket->id.cm->verbs || verbs_is_iwarp(rsocket->id.cm))
		return -ENODEV;
	return rdma_listen(rsocket->id.cm, 1) ? cm_last_error() : 0;
}

static void invite(struct rsocket *rsocket)
{
	int error = 0;

	if (rsocket->setup.verbs.id.cm)
		return;
	if (peer_has_spoken(rsocket)) {
		error = -ECONNREFUSED;
	} else if (!rsocket->id.cm) {
		error = listen_for_client(rsocket);
		if (!error)
			sys_send(rsocket->unix_fd, invitation, sizeof(invitation),
				 MSG_DONTWAIT | MSG_NOSIGNAL);
	}
	if (error == -EADDRINUSE) {
		verbs_id_close(&rsocket->id);
		service_post_at(&rsocket->job, clock_after(PORT_PAUSE));
	} else if (error) {
		rsocket_fail(rsocket, error);
	}
}

static int run_handshake(void *argument)
{
	struct rsocket *rsocket = argument;
	struct direct *direct = rsocket->context;

	if (!direct->handshake || rsocket_hold_service(rsocket))
		return 0;
	rsocket_lock(rsocket);
	int fd = own_fd_duplicate(rsocket->fd);
	if (rsocket->state == RSOCKET_IDLE)
		rsocket->state = RSOCKET_CONNECTING;
	rsocket_unlock(rsocket);
	/* The program has set its options on the kernel's socket so far. */
	if (fd >= 0)
		rsocket_load_options(rsocket, fd);
	rsocket->unix_fd = fd < 0 ? -1 : fd;
	rsocket->setup.deadline = clock_after(SCREEN_TIME);
	rsocket->setup.handshake = atomic_exchange(&direct->handshake, NULL);

	int error = fd < 0 ? fd : service_watch(fd, EPOLLIN, &rsocket->job);
	if (error)
		rsocket_fail(rsocket, error);
	else
		service_post(&rsocket->job);
	return 0;
}

void direct_begin_handshake(struct endpoint *endpoint)
{
	struct direct *direct = direct_of(endpoint);

	if (likely(!direct->handshake))
		return;
	int error = service_call(run_handshake, rsocket_of(endpoint));
	if (!error)
		direct_watch_notices();
	else if (atomic_exchange(&direct->handshake, NULL))
		direct_fall_back(rsocket_of(endpoint), rsocket_of(endpoint)->fd, error);
}

void direct_finish_handshake(struct endpoint *endpoint)
{
	direct_begin_handshake(endpoint);
	while (direct_is_in_handshake(endpoint) && endpoint->managed &&
	       !blocking_wait(endpoint, rsocket_of(endpoint)->fd, POLLOUT, FOREVER))
		;
}

bool direct_take_over(struct endpoint *stream, int fd, const struct route *route, bool accepted,
		      const struct address *peer)
{
	bool forks = route && route->handshake == HANDSHAKE_FORK;

	if (!route || route->action != RULE_DIRECT || !(forks || (accepted && cm_saw_iwarp())) ||
	    address_is_loopback(peer) || !stream_is_new(stream_of(stream)))
		return false;

	struct rsocket *rsocket = direct_create(fd, route, &direct_connection_ops);
	if (!rsocket)
		return false;
	struct direct *direct = rsocket->context;
	address_of_local_end(&rsocket->local.ip, fd);
	rsocket->setup.source = rsocket->local;
	rsocket->setup.source.ip.port = 0;
	rsocket->peer.ip = *peer;
	rsocket->settings.via = RSOCKET_VIA_VERBS;
	rsocket->setup.ended = end_setup;
	direct->began_on_tcp = true;
	direct->was_accepted = accepted;
	direct->handshake = !forks ? screen : accepted ? invite : follow;
	descriptor_replace(stream, &rsocket->endpoint);
	endpoint_put(&rsocket->endpoint);
	return true;
}
