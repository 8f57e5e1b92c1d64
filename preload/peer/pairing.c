/* Choosing where to meet the peer, and bounding the attempts in time and number. */
#include "peer/pairing.h"

#include <malloc.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/utsname.h>

#include "base/clock.h"
#include "base/fork.h"
#include "base/heap.h"
#include "base/private_table.h"
#include "base/thread.h"
#include "core/directory.h"
#include "core/sandbox/sandbox.h"
#include "peer/syn_secret.h"
#include "transport/budget.h"
#include "transport/shm/doorbell.h"
#include "transport/shm/meeting.h"
#include "transport/shm/socket_owner.h"
#include "wait/waiter.h"

/* That of RHEL 8. A switch relies on TCP's byte counts, which older ones lack or may keep
 * otherwise. */
#define OLDEST_KERNEL "4.18"
#define DEFAULT_ATTEMPT_LIMIT SECOND
/* Each end tries again every 2 s by its own clock. This spans a try, however the clocks differ. */
#define RETURNING_OFFER_LIMIT (3 * SECOND)
/* On one host, a peer that is pairing too has answered by then. */
#define SPARE_ATTEMPT_LIMIT (20 * MILLISECOND)
/* The directory's turn, when the peer may as well be on another host. */
#define DIRECTORY_TURN (250 * MILLISECOND)
#define FIRST_BACKOFF MILLISECOND
#define LONGEST_BACKOFF (128 * MILLISECOND)
/* An offer holds a descriptor or an RDMA port throughout; a claim, only while it is answered. */
#define OFFER_LIMIT 16
#define CLAIM_LIMIT 256
/* Past so many in a second, offers begin in rounds, which leaves the cores to the program between.
 */
#define OFFER_BURST 256
#define OFFER_ROUND (7 * MILLISECOND)
#define ARENA_BYTES (64UL * 1024 * 1024)

#ifndef SO_BINDTOIFINDEX
#define SO_BINDTOIFINDEX 62
#endif

/* Attempts past the limit wait their turn. Both ends keep the order in which they became busy. */
struct gate {
	size_t limit;
	struct list admitted, waiting;
	_Atomic bool has_queue; /* for other threads; relaxed, since it is only a hint */
};

static struct gate offers = {.limit = OFFER_LIMIT}, claims = {.limit = CLAIM_LIMIT};

static const struct pairing_method *const methods[WAY_COUNT] = {
	[WAY_NAMESPACE] = &namespace_pairing,
	[WAY_DIRECTORY] = &directory_pairing,
	[WAY_FABRIC] = &verbs_pairing,
};

struct peer *pairing_peer(const struct pairing *pairing)
{
	return peer_at(&pairing->peer, pairing->offers);
}

static struct gate *gate_of(const struct pairing *pairing)
{
	return pairing->offers ? &offers : &claims;
}

static uint64_t attempt_limit(const struct pairing *pairing)
{
	uint64_t asked = pairing->route->timeout;
	bool is_returning = pairing->offers && pairing->had_lane && pairing->way == WAY_FABRIC;
	uint64_t usual = is_returning ? RETURNING_OFFER_LIMIT : DEFAULT_ATTEMPT_LIMIT;
	uint64_t limit = asked == RULE_UNSET ? usual : asked;

	if (pairing->is_for_spare)
		return SPARE_ATTEMPT_LIMIT;
	return pairing->fabric_is_next ? size_min(limit, DIRECTORY_TURN) : limit;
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
	case EBADMSG:
		return REASON_BAD_PEER;
	case EPROTO:
		return REASON_PEER_VERSION;
	default:
		return REASON_PEER_SILENT;
	}
}

static void step(struct job *job)
{
	struct pairing *pairing = container_of(job, struct pairing, job);

	if (clock_until(pairing->deadline)) {
		service_post_at(job, pairing->deadline);
		methods[pairing->way]->step(pairing);
	} else if (pairing->is_for_spare) {
		pairing_cancel(pairing, REASON_NOT_BUSY);
	} else {
		pairing_fail(pairing, pairing->setback);
	}
}

/* Counts one more. */
static bool has_offered_many(void)
{
	static uint64_t counted_since;
	static unsigned count;

	if (!clock_until(counted_since + SECOND)) {
		counted_since = clock_now();
		count = 0;
	}
	return ++count > OFFER_BURST;
}

static void admit_waiting(struct gate *gate)
{
	while (gate->waiting.first && gate->admitted.count < gate->limit) {
		struct pairing *pairing = list_first(&gate->waiting, struct pairing, link);

		list_remove(&pairing->link);
		list_append(&gate->admitted, &pairing->link);
		pairing->deadline = clock_after(attempt_limit(pairing));
		if (gate == &offers && has_offered_many())
			service_post_at(&pairing->job,
					(clock_now() / OFFER_ROUND + 1) * OFFER_ROUND);
		else
			service_post(&pairing->job);
	}
	atomic_store_explicit(&gate->has_queue, gate->waiting.first, memory_order_relaxed);
}

/*
 * In a burst, the peer works through the same connections in the same order. While it does, those
 * behind keep their time, and those that it may have come to are tried without a long back-off.
 */
static void encourage_those_behind(const struct pairing *pairing)
{
	uint64_t now = clock_now();
	size_t place = 0;

	for (struct link *link = pairing->link.next; link; link = link->next, place++) {
		struct pairing *behind = container_of(link, struct pairing, link);

		behind->deadline = now + attempt_limit(behind);
		if (place < OFFER_LIMIT && behind->backoff > 2 * FIRST_BACKOFF) {
			behind->backoff = FIRST_BACKOFF;
			service_post(&behind->job);
		}
	}
}

static void report(struct job *job)
{
	struct pairing *pairing = container_of(job, struct pairing, job);

	service_cancel(job);
	pairing->done(pairing, pairing->lane, pairing->outcome);
}

/* The owner needs the program's descriptors, so a private step leaves the result to a job. */
static void conclude(struct pairing *pairing, struct lane *lane, enum reason reason)
{
	pairing->lane = lane;
	pairing->outcome = reason;
	service_cancel(&pairing->job);
	pairing->job = (struct job){.run = report};
	if (thread_role == THREAD_PRIVATE)
		service_post(&pairing->job);
	else
		report(&pairing->job);
}

/* Offers to a silent server would keep those to other servers waiting. */
static void dismiss_offers_to(struct address server)
{
	list_each(pairing, &offers.waiting, struct pairing, link)
		if (pairing->peer.port == server.port &&
		    address_same_host(&pairing->peer, &server)) {
			list_remove(&pairing->link);
			conclude(pairing, NULL, REASON_PEER_SILENT);
		}
}

static void finish(struct pairing *pairing, struct lane *lane, enum reason reason)
{
	bool was_admitted = pairing->link.list == &gate_of(pairing)->admitted;

	if (was_admitted)
		methods[pairing->way]->release(pairing, reason);
	if (lane)
		encourage_those_behind(pairing);
	else if (was_admitted && pairing->offers && reason == REASON_PEER_SILENT &&
		 !peer_has_paired(pairing_peer(pairing), pairing->way, attempt_limit(pairing)))
		dismiss_offers_to(pairing->peer);
	if (pairing->sign >= 0)
		meeting_close_private(pairing->sign);
	list_remove(&pairing->link);
	admit_waiting(gate_of(pairing));
	conclude(pairing, lane, reason);
}

static void take_way(struct pairing *pairing, enum peer_way way)
{
	service_cancel(&pairing->job);
	pairing->job.is_private = methods[way]->is_private;
	pairing->way = way;
	pairing->setback = REASON_PEER_SILENT;
	pairing->backoff = FIRST_BACKOFF;
}

bool pairing_has_directory(const struct pairing *pairing)
{
	return pairing->syn_secret && directory_is_in_use() &&
	       sandbox_allows(NEED_SHM | NEED_DIRECTORY);
}

void pairing_turn(struct pairing *pairing, enum peer_way way)
{
	methods[pairing->way]->release(pairing, pairing->setback);
	pairing->fabric_is_next = false;
	take_way(pairing, way);
	pairing->deadline = clock_after(attempt_limit(pairing));
	service_post(&pairing->job);
}

static enum peer_link link_of(const struct pairing *pairing)
{
	if (!sandbox_allows(NEED_DIRECTORY) || pairing->device)
		return LINK_UNKNOWN;
	return peer_link(pairing_peer(pairing),
			 syn_secret_destination(pairing->syn_secret, &pairing->peer));
}

static bool may_be_in_container(const struct pairing *pairing)
{
	return link_of(pairing) == LINK_VIRTUAL;
}

/* Neither the directory nor the fabric can tell by itself where a silent peer is. */
static enum reason explain(const struct pairing *pairing, enum reason reason)
{
	const struct peer *peer = pairing_peer(pairing);

	if (reason == REASON_PEER_SILENT && pairing->offers && peer_has_other_version(peer))
		return REASON_PEER_VERSION;
	if (reason == REASON_NO_DEVICE && pairing->from_directory && may_be_in_container(pairing))
		return pairing->from_directory;
	if (reason == REASON_PEER_SILENT && pairing->way == WAY_DIRECTORY &&
	    pairing->route->via == VIA_ANY && pairing->route->key_kind == KEY_MISSING &&
	    peer_is_silent(peer, WAY_DIRECTORY) && !peer_has_paired(peer, WAY_DIRECTORY, FOREVER) &&
	    !address_is_loopback(&pairing->peer) && !may_be_in_container(pairing))
		return REASON_NO_KEY;
	return reason;
}

void pairing_succeed(struct pairing *pairing, struct lane *lane)
{
	peer_learn(pairing_peer(pairing), pairing->way, REASON_NONE);
	finish(pairing, lane, REASON_NONE);
}

void pairing_fail(struct pairing *pairing, enum reason reason)
{
	peer_learn(pairing_peer(pairing), pairing->way, reason);
	if (pairing->fabric_is_next) {
		pairing->from_directory = pairing->setback = reason;
		pairing_turn(pairing, WAY_FABRIC);
	} else {
		finish(pairing, NULL, explain(pairing, reason));
	}
}

void pairing_cancel(struct pairing *pairing, enum reason reason)
{
	if (pairing->job.run == report)
		report(&pairing->job);
	else
		finish(pairing, NULL, reason);
}

bool pairing_go_on_for_spare(struct pairing *pairing)
{
	if (pairing->way == WAY_FABRIC || pairing->is_for_spare)
		return true;
	if (pairing->link.list != &gate_of(pairing)->admitted)
		return false;
	pairing->is_for_spare = true;
	pairing->deadline = clock_after(attempt_limit(pairing));
	service_post(&pairing->job);
	return true;
}

void pairing_retry(struct pairing *pairing)
{
	uint64_t due = clock_after(pairing->backoff);

	if (pairing->backoff < LONGEST_BACKOFF)
		pairing->backoff *= 2;
	service_post_at(&pairing->job, due < pairing->deadline ? due : pairing->deadline);
}

/* In a VRF, both ends are bound to the same device. */
int pairing_find_owner(const struct pairing *pairing, struct socket_owner *owner)
{
	struct address peer = pairing->peer;

	if (pairing->device)
		peer.scope = (uint32_t)pairing->device;
	return tcp_socket_owner(&peer, &pairing->local, owner);
}

/* With a directory to turn to, addresses alone do not count: a redirect gives each end its own. */
static bool peer_is_in_namespace(const struct pairing *pairing, bool has_directory)
{
	bool seems_so = address_is_loopback(&pairing->peer) ||
			address_same_host(&pairing->local, &pairing->peer);
	struct socket_owner owner;

	if (seems_so && !has_directory)
		return true;
	int error = pairing_find_owner(pairing, &owner);
	return !error || (seems_so && error != -ENOENT);
}

static enum reason obstacle_to_fabric(const struct pairing *pairing)
{
	if (pairing->route->via == VIA_SHM)
		return REASON_NOT_LOCAL;
	if (!sandbox_allows(NEED_VERBS))
		return REASON_SANDBOX;
	if (pairing->route->key_kind == KEY_MISSING)
		return REASON_NO_KEY;
	/* libibverbs calls malloc() on our threads. */
	return malloc_is_thread_safe() ? REASON_NONE : REASON_NO_THREAD;
}

/* glibc would reserve an arena for each of our threads, which a small RLIMIT_AS cannot spare. */
static void prepare_for_libibverbs(void)
{
	static bool is_done;

	if (!is_done && !budget_allows_mapping(2 * ARENA_BYTES))
		mallopt(M_ARENA_MAX, 1);
	is_done = true;
}

/* Two ends that know different things still meet: the fabric's turn outlasts the directory's. */
static void choose_among_both(struct pairing *pairing)
{
	const struct peer *peer = pairing_peer(pairing);

	if (peer_has_paired(peer, WAY_DIRECTORY, FOREVER))
		return;
	if (peer_has_paired(peer, WAY_FABRIC, FOREVER) ||
	    (peer_is_silent(peer, WAY_DIRECTORY) && !may_be_in_container(pairing)))
		take_way(pairing, WAY_FABRIC);
	else
		pairing->fabric_is_next = true;
}

static bool kernel_is_too_old(void)
{
	static int order; /* of its release against the oldest; 0 until it is known */
	struct utsname kernel;

	if (!order)
		order = !uname(&kernel) && strverscmp(kernel.release, OLDEST_KERNEL) < 0 ? -1 : 1;
	return order < 0;
}

static enum reason choose_way(struct pairing *pairing)
{
	bool may_share = pairing->route->via != VIA_VERBS;
	bool has_directory = pairing->syn_secret && directory_is_in_use();
	enum reason obstacle = obstacle_to_fabric(pairing);

	take_way(pairing, WAY_FABRIC);
	if (!sandbox_allows(NEED_SHM) && !sandbox_allows(NEED_VERBS))
		return REASON_SANDBOX;
	if (kernel_is_too_old())
		return REASON_OLD_KERNEL;
	/* On iWARP this is how a direct connection gets its lane. It has no key. */
	if (pairing->route->action == RULE_DIRECT)
		return pairing->route->via == VIA_SHM ? REASON_DIRECT_REFUSED : REASON_NONE;
	if (!may_share)
		return obstacle;
	if (peer_is_in_namespace(pairing, has_directory)) {
		take_way(pairing, WAY_NAMESPACE);
		return sandbox_allows(NEED_SHM) ? REASON_NONE : REASON_SANDBOX;
	}
	if (has_directory && link_of(pairing) == LINK_TO_OTHER_HOSTS)
		return obstacle;
	if (pairing_has_directory(pairing)) {
		take_way(pairing, WAY_DIRECTORY);
		if (!obstacle)
			choose_among_both(pairing);
		return REASON_NONE;
	}
	if (obstacle && has_directory)
		return REASON_SANDBOX;
	if (obstacle == REASON_NO_KEY || obstacle == REASON_NOT_LOCAL)
		return may_be_in_container(pairing) ? REASON_NO_DIRECTORY : obstacle;
	return obstacle;
}

bool pairing_would_wait(const struct pairing *pairing)
{
	return atomic_load_explicit(&gate_of(pairing)->has_queue, memory_order_relaxed);
}

enum reason pairing_hold(const struct pairing *pairing)
{
	bool is_running = service_writable_fd() >= 0;

	if (!is_running && !budget_allows_mapping(2 * THREAD_STACK_BYTES))
		return REASON_NO_MEMORY;
	int error = is_running || budget_allows_threads() ? service_hold_with_table() : -EAGAIN;
	if (error)
		return error == -EAGAIN ? REASON_NO_THREAD : pairing_reason_for(error);
	waiters_prepare();
	if (pairing->route->via != VIA_VERBS)
		doorbell_prepare(pairing_has_directory(pairing));
	return REASON_NONE;
}

void pairing_start(struct pairing *pairing)
{
	int device = sys_get_int_option(pairing->leg, SOL_SOCKET, SO_BINDTOIFINDEX);
	struct stat leg = {0};

	sys_call(SYS_fstat, pairing->leg, &leg);
	pairing->leg_user = leg.st_uid;
	pairing->leg_inode = leg.st_ino;
	pairing->device = device > 0 ? device : 0;
	pairing->job.run = step;
	pairing->sign = -1;
	pairing->fabric_is_next = false;
	pairing->from_directory = REASON_NONE;

	enum reason obstacle = choose_way(pairing);
	if (obstacle != REASON_NONE) {
		finish(pairing, NULL, obstacle);
		return;
	}
	if (pairing->way == WAY_FABRIC || pairing->fabric_is_next) {
		pairing->socket_class = socket_traffic_class(pairing->leg);
		prepare_for_libibverbs();
	}
	list_append(&gate_of(pairing)->waiting, &pairing->link);
	admit_waiting(gate_of(pairing));
	/* With so many ahead of it, the peer will not offer this one soon. */
	if (pairing->link.list == &claims.waiting)
		pairing->backoff = LONGEST_BACKOFF;
}

static void forget_in_child(void)
{
	offers = (struct gate){.limit = offers.limit};
	claims = (struct gate){.limit = claims.limit};
}

__attribute__((constructor)) static void register_fork_hooks(void)
{
	fork_register(FORK_PAIRING, (struct fork_hooks){.child = forget_in_child});
}
