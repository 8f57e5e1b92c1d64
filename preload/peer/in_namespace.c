/*
 * Meeting within one network namespace, at an abstract socket named after the connection. Anybody
 * can guess the name, so each end goes on only with a peer whose user owns the other TCP socket.
 *
 * An end that has changed its user since it got its socket shows that it holds it, with an O_PATH
 * descriptor. That names the socket, and can neither use it nor keep it open.
 *
 * An end in a user namespace may be unable to name that user. If there is a shared directory, it
 * goes there instead, and puts up a "sign" for its peer to follow: a second abstract socket.
 */
#include <stdio.h>

#include "base/clock.h"
#include "base/own_fd.h"
#include "core/sandbox/sandbox.h"
#include "peer/shm_pairing.h"
#include "transport/shm/foreign.h"
#include "transport/shm/meeting.h"
#include "transport/shm/socket_owner.h"

#define SIGN "+"
/* How long another user has to show the socket, while the next caller waits. */
#define SHOWING_LIMIT (50 * MILLISECOND)

struct attempt {
	struct shm_attempt shm;
	uint64_t met_at; /* 0 until this socket's first check */
};

static struct meeting_place place_of(const struct pairing *pairing, const char *suffix)
{
	const struct address *client = pairing->offers ? &pairing->local : &pairing->peer;
	const struct address *server = pairing->offers ? &pairing->peer : &pairing->local;
	char from[ADDRESS_TEXT_BYTES], to[ADDRESS_TEXT_BYTES];

	return meeting_abstract("rspreload/%.47s-%.47s%s", address_format(client, from),
				address_format(server, to), suffix);
}

static int open_offer(struct pairing *pairing)
{
	struct shm_attempt *attempt = pairing->state;

	if (attempt->listener >= 0)
		return 0;
	struct meeting_place place = place_of(pairing, "");
	attempt->listener = meeting_open(&place);
	if (attempt->listener != -EADDRINUSE)
		return attempt->listener < 0 ? attempt->listener : shm_pairing_listen(pairing);
	pairing->setback = REASON_PEER_USER;
	return -ECANCELED;
}

static int call_offer(struct pairing *pairing)
{
	struct shm_attempt *attempt = pairing->state;
	struct meeting_place place = place_of(pairing, "");

	int fd = meeting_open(NULL);

	if (fd < 0)
		return fd;
	if (meeting_call(fd, &place)) {
		own_fd_close(fd);
		return -ECONNREFUSED;
	}
	attempt->socket = fd;
	return 0;
}

static uid_t own_user(void)
{
	return (uid_t)sys_call(SYS_geteuid);
}

/* A closed connection has no owner. Each later one that takes the lane is checked against this. */
static int check_familiar_user(struct pairing *pairing, const struct peer *peer)
{
	struct shm_attempt *attempt = pairing->state;

	pairing->knows_user = unix_peer_user(attempt->socket, &pairing->user) == 0 &&
			      (pairing->user == own_user() || peer_had_user(peer, pairing->user));
	return pairing->knows_user ? 0 : -ECONNREFUSED;
}

/* The program may have closed the leg, and its number may name anything by now. */
static void show_own_socket(const struct pairing *pairing, int to)
{
	struct socket_file file;
	char path[sizeof("/proc/self/fd/-2147483648")];

	/* The shared directory has the same need of statx(). */
	if (pairing->leg_user == own_user() || !sandbox_allows(NEED_DIRECTORY))
		return;
	(void)snprintf(path, sizeof(path), "/proc/self/fd/%d", pairing->leg);
	int handle = sys_open(path, O_PATH, 0);
	if (meeting_describe(handle, &file) && file.inode == pairing->leg_inode &&
	    file.user == pairing->leg_user)
		IGNORE_RESULT(meeting_send(to, "", 1, handle));
	own_fd_close(handle);
}

static int check_shown_socket(struct pairing *pairing, const struct socket_owner *owner)
{
	struct attempt *attempt = pairing->state;
	struct socket_file shown, any_socket;
	int handle;
	char byte;
	int error = meeting_receive(attempt->shm.socket, &byte, 1, &handle);

	if (error == -EAGAIN && clock_until(attempt->met_at + SHOWING_LIMIT)) {
		service_post_at(&pairing->job, attempt->met_at + SHOWING_LIMIT);
		return -EAGAIN;
	}
	bool is_it = !error && meeting_describe(handle, &shown) &&
		     meeting_describe(attempt->shm.socket, &any_socket) &&
		     shown.device == any_socket.device && shown.inode == owner->inode &&
		     shown.user == owner->user;
	foreign_close_handle(handle);
	return is_it ? 0 : -ECONNREFUSED;
}

static int check_owner(struct pairing *pairing)
{
	struct attempt *attempt = pairing->state;
	struct peer *peer = pairing_peer(pairing);
	struct socket_owner owner;

	if (pairing->is_for_spare)
		return check_familiar_user(pairing, peer);
	int error = pairing_find_owner(pairing, &owner);
	if (error) {
		pairing->setback = error == -ENOENT ? REASON_NOT_LOCAL : pairing_reason_for(error);
		return -ECONNREFUSED;
	}
	bool is_named = unix_peer_user(attempt->shm.socket, &pairing->user) == 0;
	bool is_owner = is_named && pairing->user == owner.user;

	/* A stranger who was shown our socket could pose as us. */
	if (!attempt->met_at && (is_owner || (is_named && pairing->user == own_user())))
		show_own_socket(pairing, attempt->shm.socket);
	if (!attempt->met_at)
		attempt->met_at = clock_now();
	/* A spare lane is given out after one quick look at the next connection's owner. */
	pairing->knows_user = is_owner && !owner.took_search && !pairing->device;
	if (pairing->knows_user)
		peer_learn_user(peer, pairing->user);
	if (is_owner)
		return 0;
	pairing->setback = REASON_PEER_USER;
	return is_named && sandbox_allows(NEED_DIRECTORY) ? check_shown_socket(pairing, &owner)
							  : -ECONNREFUSED;
}

static void hung_up(struct pairing *pairing)
{
	((struct attempt *)pairing->state)->met_at = 0;
}

static void withdraw(struct pairing *pairing)
{
	struct shm_attempt *attempt = pairing->state;

	meeting_close(&attempt->listener);
}

static const struct shm_way way = {
	.attempt_bytes = sizeof(struct attempt),
	.listen = open_offer,
	.call = call_offer,
	.check = check_owner,
	.hung_up = hung_up,
	.withdraw = withdraw,
};

static bool puts_up_sign(struct pairing *pairing)
{
	struct meeting_place place = place_of(pairing, SIGN);
	struct socket_owner owner;

	if (pairing_find_owner(pairing, &owner) || !user_is_ambiguous(owner.user))
		return false;
	pairing->sign = own_fd(sys_socket(AF_UNIX, SOCK_DGRAM, 0));
	/* Nobody can then queue anything on it. */
	sys_call(SYS_shutdown, pairing->sign, SHUT_RD);
	sys_call(SYS_bind, pairing->sign, &place.address, place.length);
	return true;
}

static bool sees_sign(const struct pairing *pairing)
{
	struct meeting_place place = place_of(pairing, SIGN);
	int fd = own_fd(sys_socket(AF_UNIX, SOCK_DGRAM, 0));
	bool is_there = fd >= 0 && meeting_call(fd, &place) == 0;

	own_fd_close(fd);
	return is_there;
}

static bool must_go_to_directory(struct pairing *pairing)
{
	bool doubts_owner = !pairing->state || pairing->setback == REASON_PEER_USER;

	return (doubts_owner && puts_up_sign(pairing)) || sees_sign(pairing);
}

static void step(struct pairing *pairing)
{
	const struct shm_attempt *attempt = pairing->state;

	if (pairing_has_directory(pairing) && !pairing->is_for_spare &&
	    (!attempt || attempt->socket < 0)) {
		if (must_go_to_directory(pairing)) {
			pairing_turn(pairing, WAY_DIRECTORY);
			return;
		}
		if (pairing->offers)
			pairing_retry(pairing);
	}
	shm_pairing_step(pairing, &way);
}

const struct pairing_method namespace_pairing = {
	.is_private = true, .step = step, .release = shm_pairing_release};
