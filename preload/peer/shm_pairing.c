/*
 * Pairing on one host. The offer is a Unix socket named after the connection. Anybody can guess the
 * name, so each end goes on only with a peer whose user owns the other TCP socket.
 */
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/un.h>

#include "base/fork.h"
#include "base/own_fd.h"
#include "peer/pairing.h"
#include "transport/shm/foreign.h"
#include "transport/shm/shm_lane.h"
#include "transport/shm/socket_owner.h"

#define BACKLOG 8
/* Claims that are connected, and so hold a descriptor, at one time. */
#define CONNECTED_CLAIM_LIMIT 16

struct attempt {
	int listener, socket;
	struct lane *lane; /* offered, and not yet confirmed */
};

static unsigned connected_claims;
static pid_t counted_in; /* a forked child has none of its parent's claims */

static socklen_t name_offer(const struct pairing *pairing, struct sockaddr_un *name)
{
	const struct address *client = pairing->offers ? &pairing->local : &pairing->peer;
	const struct address *server = pairing->offers ? &pairing->peer : &pairing->local;
	char from[ADDRESS_TEXT_BYTES], to[ADDRESS_TEXT_BYTES];

	*name = (struct sockaddr_un){.sun_family = AF_UNIX};
	(void)snprintf(name->sun_path + 1, sizeof(name->sun_path) - 1, "rspreload/%.47s-%.47s",
		       address_format(client, from), address_format(server, to));
	return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + strlen(name->sun_path + 1));
}

static void close_socket(int *fd)
{
	if (*fd < 0)
		return;
	service_unwatch(*fd);
	foreign_close_socket(*fd);
	*fd = -1;
}

static void hang_up(struct pairing *pairing)
{
	struct attempt *attempt = pairing->state;

	if (attempt->lane)
		attempt->lane->ops->destroy(attempt->lane);
	attempt->lane = NULL;
	connected_claims -= !pairing->offers && attempt->socket >= 0;
	close_socket(&attempt->socket);
}

static enum reason check_peer(const struct pairing *pairing, int socket)
{
	uid_t user, owner;
	int error = tcp_socket_owner(&pairing->peer, &pairing->local, &owner);

	if (error)
		return error == -ENOENT ? REASON_NOT_LOCAL : pairing_reason_for(error);
	return unix_peer_user(socket, &user) == 0 && user == owner ? REASON_NONE : REASON_PEER_USER;
}

static int open_socket(void)
{
	return own_fd(sys_socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0));
}

static int open_offer(struct pairing *pairing)
{
	struct attempt *attempt = pairing->state;
	struct sockaddr_un name;
	socklen_t length = name_offer(pairing, &name);
	int fd = attempt->listener = open_socket();
	int error = fd < 0 ? fd : (int)sys_call(SYS_bind, fd, &name, length);

	if (!error)
		error = (int)sys_call(SYS_listen, fd, BACKLOG);
	return error ? error : service_watch(fd, EPOLLIN, &pairing->job);
}

/* A stranger is turned away, and the offer stays open for the real peer. */
static int answer_claim(struct pairing *pairing)
{
	struct attempt *attempt = pairing->state;
	uint64_t buffer = pairing->route->buffer;
	int fd = own_fd((int)sys_call(SYS_accept4, attempt->listener, NULL, NULL,
				      SOCK_CLOEXEC | SOCK_NONBLOCK));

	if (fd < 0)
		return fd == -ECONNABORTED ? -EAGAIN : fd;
	enum reason objection = check_peer(pairing, fd);
	if (objection != REASON_NONE) {
		pairing->setback = objection;
		foreign_close_socket(fd);
		return -EAGAIN;
	}
	close_socket(&attempt->listener);
	attempt->socket = fd;
	int error = shm_lane_offer(fd, buffer == RULE_UNSET ? 0 : buffer, pairing->notify,
				   pairing->owner, &attempt->lane);
	if (!error)
		error = service_watch(fd, EPOLLIN, &pairing->job);
	return error ? error : -EAGAIN;
}

static int step_offer(struct pairing *pairing)
{
	struct attempt *attempt = pairing->state;

	if (attempt->socket >= 0)
		return shm_lane_confirm(attempt->socket, attempt->lane);
	int error = attempt->listener < 0 ? open_offer(pairing) : 0;
	return error ? error : answer_claim(pairing);
}

static int connect_to_offer(struct pairing *pairing)
{
	struct attempt *attempt = pairing->state;
	struct sockaddr_un name;
	socklen_t length = name_offer(pairing, &name);
	int fd = open_socket();

	if (fd < 0)
		return fd;
	attempt->socket = fd;
	connected_claims++;
	if (sys_call(SYS_connect, fd, &name, length) != 0)
		return -ECONNREFUSED;
	enum reason objection = check_peer(pairing, fd);
	if (objection == REASON_NONE)
		return service_watch(fd, EPOLLIN, &pairing->job);
	pairing->setback = objection;
	return -ECONNREFUSED;
}

static int step_claim(struct pairing *pairing)
{
	struct attempt *attempt = pairing->state;
	int error = 0;

	if (counted_in != fork_memory_owner())
		connected_claims = 0;
	counted_in = fork_memory_owner();
	if (attempt->socket < 0)
		error = connected_claims < CONNECTED_CLAIM_LIMIT ? connect_to_offer(pairing)
								 : -ECONNREFUSED;
	if (!error)
		error = shm_lane_accept(attempt->socket, pairing->notify, pairing->owner,
					&attempt->lane);
	if (error != -ECONNREFUSED && error != -ECONNRESET)
		return error;
	hang_up(pairing);
	pairing_retry(pairing);
	return -EAGAIN;
}

static void step(struct pairing *pairing)
{
	struct attempt *attempt = pairing->state;

	if (!attempt) {
		attempt = pairing->state = malloc(sizeof(*attempt));
		if (!attempt) {
			pairing_fail(pairing, REASON_NO_MEMORY);
			return;
		}
		*attempt = (struct attempt){.listener = -1, .socket = -1};
	}
	if (foreign_is_clogged()) {
		pairing_fail(pairing, REASON_NO_THREAD);
		return;
	}
	int error = pairing->offers ? step_offer(pairing) : step_claim(pairing);
	if (error == -EAGAIN)
		return;
	if (error) {
		/* Somebody else has the name. */
		pairing_fail(pairing,
			     error == -EADDRINUSE ? REASON_PEER_USER : pairing_reason_for(error));
		return;
	}
	struct lane *lane = attempt->lane;
	attempt->lane = NULL;
	pairing_succeed(pairing, lane);
}

static void release(struct pairing *pairing, enum reason outcome)
{
	struct attempt *attempt = pairing->state;

	(void)outcome;
	if (!attempt)
		return;
	hang_up(pairing);
	close_socket(&attempt->listener);
	free(attempt);
	pairing->state = NULL;
}

const struct pairing_method shm_pairing = {.step = step, .release = release};
