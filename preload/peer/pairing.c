/* Choosing the method, and bounding the attempts in time and number. */
#include "peer/pairing.h"

#include "base/clock.h"
#include "base/fork.h"
#include "core/sandbox/sandbox.h"
#include "transport/shm/socket_owner.h"

#define DEFAULT_ATTEMPT_LIMIT SECOND
#define FIRST_BACKOFF MILLISECOND
#define LONGEST_BACKOFF (128 * MILLISECOND)

/* Attempts past the limit wait their turn. Both ends keep the order in which they became busy. */
struct gate {
	size_t limit;
	struct list admitted, waiting;
	uint64_t last_success;
};

/* An offer holds a descriptor or an RDMA port throughout; a claim, only while it is answered. */
static struct gate offers = {.limit = 16}, claims = {.limit = 256};

static struct gate *gate_of(const struct pairing *pairing)
{
	return pairing->offers ? &offers : &claims;
}

static uint64_t attempt_limit(const struct pairing *pairing)
{
	uint64_t asked = pairing->route->timeout;

	return asked == RULE_UNSET ? DEFAULT_ATTEMPT_LIMIT : asked;
}

enum reason pairing_reason_for(int error)
{
	switch (-error) {
	case EMFILE:
	case ENFILE:
	case ETOOMANYREFS:
		return REASON_NO_DESCRIPTORS;
	case ENOMEM:
	case ENOBUFS:
	case ENOSPC:
	case EFBIG:
		return REASON_NO_MEMORY;
	case EPERM:
	case EACCES:
	case ENOSYS:
	case EAFNOSUPPORT:
	case EPROTONOSUPPORT:
		return REASON_SANDBOX;
	case EPROTO:
		return REASON_PEER_VERSION;
	default:
		return REASON_PEER_SILENT;
	}
}

static void step(struct job *job)
{
	struct pairing *pairing = container_of(job, struct pairing, job);

	if (!clock_until(pairing->deadline)) {
		pairing_fail(pairing, pairing->setback);
		return;
	}
	service_post_at(job, pairing->deadline);
	pairing->method->step(pairing);
}

static void admit_waiting(struct gate *gate)
{
	while (gate->waiting.first && gate->admitted.count < gate->limit) {
		struct pairing *pairing = list_first(&gate->waiting, struct pairing, link);

		list_remove(&pairing->link);
		list_append(&gate->admitted, &pairing->link);
		pairing->deadline = clock_after(attempt_limit(pairing));
		service_post(&pairing->job);
	}
}

/*
 * In a burst, the peer works through the same connections in the same order. While it does, those
 * behind keep their time, and the next is tried at once instead of after its back-off.
 */
static void encourage_those_behind(const struct pairing *pairing)
{
	uint64_t now = clock_now();

	gate_of(pairing)->last_success = now;
	for (struct link *link = pairing->link.next; link; link = link->next) {
		struct pairing *behind = container_of(link, struct pairing, link);

		behind->deadline = now + attempt_limit(behind);
		if (link == pairing->link.next)
			service_post(&behind->job);
	}
}

/* Offers to a silent server would keep those to other servers waiting. */
static void dismiss_offers_to(struct address server)
{
	list_each(pairing, &offers.waiting, struct pairing, link)
		if (pairing->peer.port == server.port &&
		    address_same_host(&pairing->peer, &server)) {
			list_remove(&pairing->link);
			pairing->done(pairing, NULL, REASON_PEER_SILENT);
		}
}

static void finish(struct pairing *pairing, struct lane *lane, enum reason reason)
{
	bool was_admitted = pairing->link.list == &gate_of(pairing)->admitted;

	if (was_admitted)
		pairing->method->release(pairing, reason);
	if (lane)
		encourage_those_behind(pairing);
	else if (was_admitted && pairing->offers && reason == REASON_PEER_SILENT &&
		 !clock_until(offers.last_success + attempt_limit(pairing)))
		dismiss_offers_to(pairing->peer);
	service_cancel(&pairing->job);
	list_remove(&pairing->link);
	if (was_admitted)
		admit_waiting(gate_of(pairing));
	pairing->done(pairing, lane, reason);
}

void pairing_succeed(struct pairing *pairing, struct lane *lane)
{
	finish(pairing, lane, REASON_NONE);
}

void pairing_fail(struct pairing *pairing, enum reason reason)
{
	finish(pairing, NULL, reason);
}

void pairing_cancel(struct pairing *pairing, enum reason reason)
{
	finish(pairing, NULL, reason);
}

void pairing_retry(struct pairing *pairing)
{
	uint64_t due = clock_after(pairing->backoff);

	if (pairing->backoff < LONGEST_BACKOFF)
		pairing->backoff *= 2;
	service_post_at(&pairing->job, due < pairing->deadline ? due : pairing->deadline);
}

static bool peer_is_on_this_host(const struct pairing *pairing)
{
	uid_t owner;

	return address_is_loopback(&pairing->peer) ||
	       address_same_host(&pairing->local, &pairing->peer) ||
	       tcp_socket_owner(&pairing->peer, &pairing->local, &owner) == 0;
}

static enum reason choose_method(struct pairing *pairing)
{
	const struct route *route = pairing->route;

	if (!sandbox_allows(NEED_SHM) && !sandbox_allows(NEED_VERBS))
		return REASON_SANDBOX;
	if (route->via != VIA_VERBS && peer_is_on_this_host(pairing)) {
		pairing->method = &shm_pairing;
		return sandbox_allows(NEED_SHM) ? REASON_NONE : REASON_SANDBOX;
	}
	if (route->via == VIA_SHM)
		return REASON_NOT_LOCAL;
	pairing->method = &verbs_pairing;
	if (!sandbox_allows(NEED_VERBS))
		return REASON_SANDBOX;
	return route->key_kind == KEY_MISSING ? REASON_NO_KEY : REASON_NONE;
}

void pairing_start(struct pairing *pairing)
{
	enum reason obstacle = choose_method(pairing);

	pairing->job.run = step;
	pairing->setback = REASON_PEER_SILENT;
	pairing->backoff = FIRST_BACKOFF;
	if (obstacle != REASON_NONE) {
		pairing_fail(pairing, obstacle);
		return;
	}
	list_append(&gate_of(pairing)->waiting, &pairing->link);
	admit_waiting(gate_of(pairing));
}

static void forget_in_child(void)
{
	offers = (struct gate){.limit = offers.limit};
	claims = (struct gate){.limit = claims.limit};
}

__attribute__((constructor)) static void register_fork_hooks(void)
{
	static const struct fork_hooks hooks = {.child = forget_in_child};

	fork_register(FORK_PAIRING, &hooks);
}
