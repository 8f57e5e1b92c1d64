/*
 * Meeting within one network namespace, at an abstract socket named after the connection. Anybody
 * can guess the name, so each end goes on only with a peer whose user owns the other TCP socket.
 *
 * An end in a user namespace may be unable to name that user. If there is a shared directory, it
 * goes there instead, and puts up a "sign" for its peer to follow: a second abstract socket.
 */
#include "base/own_fd.h"
#include "peer/shm_pairing.h"
#include "transport/shm/meeting.h"
#include "transport/shm/socket_owner.h"

#define SIGN "+"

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

	attempt->socket = meeting_open(NULL);
	if (attempt->socket < 0)
		return attempt->socket;
	return meeting_call(attempt->socket, &place) ? -ECONNREFUSED : 0;
}

/* A closed connection has no owner. Each later one that takes the lane is checked against this. */
static int check_familiar_user(struct pairing *pairing, const struct peer *peer)
{
	struct shm_attempt *attempt = pairing->state;

	pairing->knows_user = unix_peer_user(attempt->socket, &pairing->user) == 0 &&
			      (pairing->user == (uid_t)sys_call(SYS_geteuid) ||
			       peer_had_user(peer, pairing->user));
	return pairing->knows_user ? 0 : -ECONNREFUSED;
}

static int check_owner(struct pairing *pairing)
{
	struct shm_attempt *attempt = pairing->state;
	struct peer *peer = pairing_peer(pairing);

	if (pairing->is_for_spare)
		return check_familiar_user(pairing, peer);
	int is_owner = meeting_is_with_owner(attempt->socket, &pairing->peer, &pairing->local);
	if (is_owner > 0) {
		pairing->knows_user = unix_peer_user(attempt->socket, &pairing->user) == 0;
		if (pairing->knows_user)
			peer_learn_user(peer, pairing->user);
		return 0;
	}
	pairing->setback = !is_owner		 ? REASON_PEER_USER
			   : is_owner == -ENOENT ? REASON_NOT_LOCAL
						 : pairing_reason_for(is_owner);
	return -ECONNREFUSED;
}

static void withdraw(struct pairing *pairing)
{
	struct shm_attempt *attempt = pairing->state;

	meeting_close(&attempt->listener);
}

static const struct venue venue = {
	.attempt_bytes = sizeof(struct shm_attempt),
	.listen = open_offer,
	.call = call_offer,
	.check = check_owner,
	.withdraw = withdraw,
};

static bool puts_up_sign(struct pairing *pairing)
{
	struct meeting_place place = place_of(pairing, SIGN);
	uid_t owner;

	if (tcp_socket_owner(&pairing->peer, &pairing->local, &owner) || !user_is_ambiguous(owner))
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

static void step(struct pairing *pairing)
{
	const struct shm_attempt *attempt = pairing->state;

	if (pairing_has_directory(pairing) && !pairing->is_for_spare &&
	    (!attempt || attempt->socket < 0)) {
		bool doubts_owner = !attempt || pairing->setback == REASON_PEER_USER;

		if ((doubts_owner && puts_up_sign(pairing)) || sees_sign(pairing)) {
			pairing_turn(pairing, WAY_DIRECTORY);
			return;
		}
		if (pairing->offers)
			pairing_retry(pairing);
	}
	shm_pairing_step(pairing, &venue);
}

static void release(struct pairing *pairing, enum reason outcome)
{
	(void)outcome;
	shm_pairing_release(pairing, &venue);
}

const struct pairing_method namespace_pairing = {.step = step, .release = release};
