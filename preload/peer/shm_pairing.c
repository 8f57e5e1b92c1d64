#include "peer/shm_pairing.h"

#include <sys/epoll.h>

#include "base/fork.h"
#include "base/heap.h"
#include "base/private_table.h"
#include "transport/shm/foreign.h"
#include "transport/shm/meeting.h"
#include "transport/shm/shm_lane.h"

#define BACKLOG 8
/* Claims that are connected, and so hold a descriptor, at one time. */
#define CONNECTED_CLAIM_LIMIT 16

static unsigned connected_claims;
static pid_t counted_in; /* a forked child has none of its parent's claims */

static void hang_up(struct pairing *pairing, const struct shm_way *way)
{
	struct shm_attempt *attempt = pairing->state;

	if (attempt->lane)
		shm_lane_discard(attempt->lane);
	attempt->lane = NULL;
	attempt->is_checked = false;
	if (attempt->socket < 0)
		return;
	connected_claims -= !pairing->offers;
	meeting_close(&attempt->socket);
	if (way->hung_up)
		way->hung_up(pairing);
}

int shm_pairing_listen(struct pairing *pairing)
{
	struct shm_attempt *attempt = pairing->state;
	int error = (int)sys_call(SYS_listen, attempt->listener, BACKLOG);

	return error ? error : service_watch_new(attempt->listener, EPOLLIN, &pairing->job);
}

/* One caller is heard at a time, and the rest wait in the backlog. */
static int take_call(struct pairing *pairing, const struct shm_way *way)
{
	struct shm_attempt *attempt = pairing->state;
	int error = way->listen(pairing);
	int fd = error ? error : meeting_accept(attempt->listener);

	if (fd < 0)
		return fd;
	attempt->socket = fd;
	service_unwatch(attempt->listener);
	return service_watch_new(fd, EPOLLIN, &pairing->job);
}

static int step_offer(struct pairing *pairing, const struct shm_way *way)
{
	struct shm_attempt *attempt = pairing->state;
	uint64_t buffer = pairing->route->buffer;

	if (attempt->lane)
		return shm_lane_confirm(attempt->socket, SHM_RECOVERABLE, attempt->lane);
	int error = attempt->socket < 0 ? take_call(pairing, way) : 0;
	if (!error)
		error = way->check(pairing);
	if (error == -ECONNREFUSED) {
		hang_up(pairing, way);
		error = service_watch_new(attempt->listener, EPOLLIN, &pairing->job);
		return error ? error : -EAGAIN;
	}
	if (error)
		return error;
	way->withdraw(pairing);
	error = shm_lane_offer(attempt->socket, SHM_RECOVERABLE, buffer == RULE_UNSET ? 0 : buffer,
			       pairing->notify, pairing->owner, &attempt->lane);
	return error ? error : -EAGAIN;
}

static int make_call(struct pairing *pairing, const struct shm_way *way)
{
	struct shm_attempt *attempt = pairing->state;

	if (connected_claims >= CONNECTED_CLAIM_LIMIT)
		return -ECONNREFUSED;
	int error = way->call(pairing);
	connected_claims += attempt->socket >= 0;
	return error ? error : service_watch_new(attempt->socket, EPOLLIN, &pairing->job);
}

static int step_claim(struct pairing *pairing, const struct shm_way *way)
{
	struct shm_attempt *attempt = pairing->state;

	if (counted_in != fork_memory_owner())
		connected_claims = 0;
	counted_in = fork_memory_owner();
	int error = attempt->socket < 0 ? make_call(pairing, way) : 0;
	if (!error && !attempt->is_checked)
		error = way->check(pairing);
	if (!error) {
		attempt->is_checked = true;
		error = shm_lane_accept(attempt->socket, SHM_RECOVERABLE, pairing->notify,
					pairing->owner, &attempt->lane);
	}
	if (error != -ECONNREFUSED && error != -ECONNRESET)
		return error;
	hang_up(pairing, way);
	pairing_retry(pairing);
	return -EAGAIN;
}

static int close_all(void *argument)
{
	struct pairing *pairing = argument;
	struct shm_attempt *attempt = pairing->state;

	hang_up(pairing, attempt->way);
	attempt->way->withdraw(pairing);
	heap_give(attempt);
	pairing->state = NULL;
	return 0;
}

void shm_pairing_step(struct pairing *pairing, const struct shm_way *way)
{
	struct shm_attempt *attempt = pairing->state;

	if (!attempt) {
		attempt = pairing->state = heap_take(way->attempt_bytes);
		if (!attempt) {
			pairing_fail(pairing, REASON_NO_MEMORY);
			return;
		}
		attempt->way = way;
		attempt->listener = attempt->socket = -1;
	}
	if (foreign_is_clogged()) {
		pairing_fail(pairing, REASON_NO_THREAD);
		return;
	}
	int error = (pairing->offers ? step_offer : step_claim)(pairing, way);
	struct lane *lane = attempt->lane;

	if (!error) {
		attempt->lane = NULL;
		if (way->equip)
			way->equip(pairing, lane);
		pairing_succeed(pairing, lane);
	} else if (error != -EAGAIN) {
		pairing_fail(pairing,
			     error == -ECANCELED ? pairing->setback : pairing_reason_for(error));
	}
}

void shm_pairing_release(struct pairing *pairing, enum reason outcome)
{
	(void)outcome;
	if (pairing->state)
		in_private_table(close_all, pairing);
}
