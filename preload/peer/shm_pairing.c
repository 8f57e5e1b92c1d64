#include "peer/shm_pairing.h"

#include <stdlib.h>
#include <sys/epoll.h>

#include "base/fork.h"
#include "transport/shm/foreign.h"
#include "transport/shm/meeting.h"
#include "transport/shm/shm_lane.h"

#define BACKLOG 8
/* Claims that are connected, and so hold a descriptor, at one time. */
#define CONNECTED_CLAIM_LIMIT 16

static unsigned connected_claims;
static pid_t counted_in; /* a forked child has none of its parent's claims */

static void hang_up(struct pairing *pairing, const struct venue *venue)
{
	struct shm_attempt *attempt = pairing->state;

	if (attempt->lane)
		attempt->lane->ops->destroy(attempt->lane);
	attempt->lane = NULL;
	attempt->is_checked = false;
	if (attempt->socket < 0)
		return;
	connected_claims -= !pairing->offers;
	meeting_close(&attempt->socket);
	if (venue->hung_up)
		venue->hung_up(pairing);
}

int shm_pairing_listen(struct pairing *pairing)
{
	struct shm_attempt *attempt = pairing->state;
	int error = (int)sys_call(SYS_listen, attempt->listener, BACKLOG);

	return error ? error : service_watch(attempt->listener, EPOLLIN, &pairing->job);
}

/* One caller is heard at a time, and the rest wait in the backlog. */
static int take_call(struct pairing *pairing, const struct venue *venue)
{
	struct shm_attempt *attempt = pairing->state;
	int error = venue->listen(pairing);
	int fd = error ? error : meeting_accept(attempt->listener);

	if (fd < 0)
		return fd;
	attempt->socket = fd;
	service_unwatch(attempt->listener);
	return service_watch(fd, EPOLLIN, &pairing->job);
}

/*
 * A claim of version 1 hangs up on any other without a word, as does one that has given up. Later
 * claims name their sockets, which tells the two apart.
 */
static void name_claim(int fd)
{
	const sa_family_t any_name = AF_UNIX;

	sys_call(SYS_bind, fd, &any_name, sizeof(any_name));
}

static bool claim_has_name(int fd)
{
	struct sockaddr_un name;
	socklen_t length = sizeof(name);

	return sys_call(SYS_getpeername, fd, &name, &length) || length > sizeof(sa_family_t);
}

static int step_offer(struct pairing *pairing, const struct venue *venue)
{
	struct shm_attempt *attempt = pairing->state;
	uint64_t buffer = pairing->route->buffer;

	if (attempt->lane) {
		int error = shm_lane_confirm(attempt->socket, SHM_RECOVERABLE, attempt->lane);

		return error == -ECONNRESET && !claim_has_name(attempt->socket) ? -EPROTO : error;
	}
	int error = attempt->socket < 0 ? take_call(pairing, venue) : 0;
	if (!error)
		error = venue->check(pairing);
	if (error == -ECONNREFUSED) {
		hang_up(pairing, venue);
		error = service_watch(attempt->listener, EPOLLIN, &pairing->job);
		return error ? error : -EAGAIN;
	}
	if (error)
		return error;
	venue->withdraw(pairing);
	error = shm_lane_offer(attempt->socket, SHM_RECOVERABLE, buffer == RULE_UNSET ? 0 : buffer,
			       pairing->notify, pairing->owner, &attempt->lane);
	return error ? error : -EAGAIN;
}

static int make_call(struct pairing *pairing, const struct venue *venue)
{
	struct shm_attempt *attempt = pairing->state;

	if (connected_claims >= CONNECTED_CLAIM_LIMIT)
		return -ECONNREFUSED;
	int error = venue->call(pairing);
	connected_claims += attempt->socket >= 0;
	if (error)
		return error;
	name_claim(attempt->socket);
	return service_watch(attempt->socket, EPOLLIN, &pairing->job);
}

static int step_claim(struct pairing *pairing, const struct venue *venue)
{
	struct shm_attempt *attempt = pairing->state;

	if (counted_in != fork_memory_owner())
		connected_claims = 0;
	counted_in = fork_memory_owner();
	int error = attempt->socket < 0 ? make_call(pairing, venue) : 0;
	if (!error && !attempt->is_checked)
		error = venue->check(pairing);
	if (!error) {
		attempt->is_checked = true;
		error = shm_lane_accept(attempt->socket, SHM_RECOVERABLE, pairing->notify,
					pairing->owner, &attempt->lane);
	}
	if (error != -ECONNREFUSED && error != -ECONNRESET)
		return error;
	hang_up(pairing, venue);
	pairing_retry(pairing);
	return -EAGAIN;
}

void shm_pairing_step(struct pairing *pairing, const struct venue *venue)
{
	struct shm_attempt *attempt = pairing->state;

	if (!attempt) {
		attempt = pairing->state = calloc(1, venue->attempt_bytes);
		if (!attempt) {
			pairing_fail(pairing, REASON_NO_MEMORY);
			return;
		}
		attempt->listener = attempt->socket = -1;
	}
	if (foreign_is_clogged()) {
		pairing_fail(pairing, REASON_NO_THREAD);
		return;
	}
	int error = pairing->offers ? step_offer(pairing, venue) : step_claim(pairing, venue);
	if (error == -EAGAIN)
		return;
	if (error) {
		pairing_fail(pairing,
			     error == -ECANCELED ? pairing->setback : pairing_reason_for(error));
		return;
	}
	struct lane *lane = attempt->lane;
	attempt->lane = NULL;
	if (venue->equip)
		venue->equip(pairing, lane);
	pairing_succeed(pairing, lane);
}

void shm_pairing_release(struct pairing *pairing, const struct venue *venue)
{
	if (!pairing->state)
		return;
	hang_up(pairing, venue);
	venue->withdraw(pairing);
	free(pairing->state);
	pairing->state = NULL;
}
