/*
 * Keeping spare lanes. A lane that is kept for the first time spends one epoch on introductions,
 * which our thread sees to:
 *
 *	both	tell HELLO
 *	worker	sends its token
 *	client	sends its own with number 0, which makes it their control lane; or else a sign that
 *		it goes with that lane, and a number for it
 *	both	tell RENEW, unless the lane is now the control lane
 */
#include "peer/partner.h"

#include <endian.h>

#include "base/clock.h"
#include "base/fork.h"
#include "base/heap.h"
#include "base/own_fd.h"
#include "transport/shm/socket_owner.h"

#define SWEEP_INTERVAL (250 * MILLISECOND)
/* A spare that is not taken for this long goes, and so does a partner from which none is. */
#define IDLE_LIMIT (2 * SECOND)
#define PARTNER_LIMIT 64
#define SPARE_LIMIT 512
/* What a worker that accepts nothing may have on its control lane. */
#define CONTROL_BYTES ((size_t)32 * 1024)
#define MESSAGES_AT_ONCE 64
#define CONTROL_NUMBER 0

/* Little-endian. */
struct introduction {
	uint64_t token, number;
};

struct partners partners;

/* Service thread only. */
static struct keeping {
	struct list new_lanes;
	struct list
		to_destroy; /* spares to destroy once the lock is let go, since that can be slow */
	uint64_t token, last_id;
	uint32_t last_number;
	bool is_sweeping;
} keeping;

static void introduce_new_lanes(struct job *job);
static void sweep(struct job *job);

static struct job new_lanes_job = {.run = introduce_new_lanes}, sweep_job = {.run = sweep};

static void ignore(void *owner, enum lane_event event)
{
	(void)owner;
	(void)event;
}

static void wake_for_new_lanes(void *owner, enum lane_event event)
{
	(void)owner;
	if (event != LANE_EVENT_TRIM)
		service_post(&new_lanes_job);
}

static bool is_spoilt(struct lane *lane)
{
	return lane->ops->news(lane) & (LANE_BROKEN | LANE_CRAMPED);
}

static size_t unread(struct lane *lane, bool arm)
{
	struct lane_status status;

	lane->ops->refresh(lane);
	lane->ops->status(lane, POLLIN, arm, &status);
	return status.arrived - status.consumed;
}

static bool send_whole(struct lane *lane, const void *bytes, size_t size)
{
	struct iovec part = {(void *)bytes, size};
	ssize_t sent = lane->ops->send(lane, &(struct io){.part = &part, .parts = 1, .left = size});

	if (sent > 0 && (size_t)sent != size)
		lane->ops->abandon(lane);
	return sent > 0 && (size_t)sent == size;
}

static bool receive_whole(struct lane *lane, void *bytes, size_t size)
{
	struct iovec part = {bytes, size};

	return lane->ops->recv(lane, &(struct io){.part = &part, .parts = 1, .left = size}, 0) ==
	       (ssize_t)size;
}

bool partner_send(struct partner *partner, struct message message)
{
	message = (struct message){htole32(message.ticket), htole32(message.value),
				   htole64(message.tag)};
	return send_whole(partner->control->lane, &message, sizeof(message));
}

int partners_find_owner(const struct ends *ends, struct socket_owner *owner)
{
	if (!partners.has_owner_socket) {
		partners.owner_socket = own_fd_if_spare(socket_owner_open());
		partners.has_owner_socket = partners.owner_socket >= 0;
	}
	return partners.has_owner_socket
		       ? socket_owner_ask(partners.owner_socket, &ends->peer, &ends->local, owner)
		       : tcp_socket_owner(&ends->peer, &ends->local, owner);
}

void spare_spoil(struct spare *spare)
{
	spare->kept_at = 0;
	spare->ticket = UINT32_MAX;
	service_post(&sweep_job);
}

/* The worker has begun a lease on it, which only breaking the lane will end. */
static void take_claim(struct partner *partner, struct message message)
{
	list_each(spare, &partner->spares, struct spare, link) {
		if (spare->number != message.value)
			continue;
		spare->ticket = message.ticket;
		spare->tag = message.tag;
		if (!spare_is_awaited(message.ticket))
			spare_spoil(spare);
		return;
	}
}

void partner_receive(struct partner *partner)
{
	struct message messages[MESSAGES_AT_ONCE];
	size_t left =
		size_min(unread(partner->control->lane, false), CONTROL_BYTES) / sizeof(*messages);

	for (size_t count; left; left -= count) {
		count = size_min(left, MESSAGES_AT_ONCE);
		if (!receive_whole(partner->control->lane, messages, count * sizeof(*messages)))
			return;
		for (size_t i = 0; i < count; i++) {
			struct message message = {le32toh(messages[i].ticket),
						  le32toh(messages[i].value),
						  le64toh(messages[i].tag)};

			if (partner->key.is_client)
				take_claim(partner, message);
			else
				partner->proposals[message.value % PROPOSAL_COUNT] = message;
		}
	}
}

bool spare_renew(struct spare *spare)
{
	struct lane *lane = spare->lane;

	if (is_spoilt(lane) || !(lane->ops->news(lane) & LANE_HEARD(LANE_NOTE_RENEW)))
		return false;
	lane->ops->renew(lane);
	return true;
}

void spare_give_up(struct spare *spare)
{
	lock_acquire(&partners.lock);
	list_append(&partners.given_up, &spare->link);
	spare_spoil(spare);
	lock_release(&partners.lock);
}

void spare_discard(struct spare *spare)
{
	heap_give(spare);
}

static void destroy_spare(struct spare *spare)
{
	list_remove(&spare->link);
	list_append(&keeping.to_destroy, &spare->link);
}

static void unlock_and_tidy(void)
{
	bool has_any = partners.all.first || keeping.new_lanes.first || partners.given_up.first;

	if (!partners.all.first && partners.has_owner_socket) {
		own_fd_close(partners.owner_socket);
		partners.has_owner_socket = false;
	}
	lock_release(&partners.lock);
	if (has_any && !keeping.is_sweeping)
		service_post_at(&sweep_job, clock_after(SWEEP_INTERVAL));
	keeping.is_sweeping = has_any;
	list_each(spare, &keeping.to_destroy, struct spare, link) {
		list_remove(&spare->link);
		spare->lane->ops->destroy(spare->lane);
		heap_give(spare);
	}
	/* With no lane, nothing holds the thread for these. */
	if (!has_any) {
		service_cancel(&new_lanes_job);
		service_cancel(&sweep_job);
	}
}

static void count_partners(void)
{
	atomic_store_explicit(&partners.count, partners.all.count, memory_order_relaxed);
}

static void destroy_partner(struct partner *partner)
{
	list_each(spare, &partner->spares, struct spare, link)
		destroy_spare(spare);
	list_remove(&partner->link);
	count_partners();
	destroy_spare(partner->control);
	heap_give(partner);
}

static bool same_address(const struct address *a, const struct address *b)
{
	return address_same_host(a, b) && a->port == b->port && a->scope == b->scope;
}

static bool same_key(const struct spare_key *a, const struct spare_key *b)
{
	return a->is_client == b->is_client && a->route == b->route && a->way == b->way &&
	       a->user == b->user && a->traffic_class == b->traffic_class &&
	       same_address(&a->server, &b->server) && same_address(&a->client, &b->client);
}

/* Between containers the client's token would not do, since another partner may have learnt it. */
static uint64_t membership(const struct partner *partner, const struct spare *spare)
{
	const struct {
		struct local_key key;
		uint64_t token;
	} text = {spare->proof_key, htole64(spare->key.is_client ? keeping.token : partner->token)};

	return local_key_sign(&partner->control->proof_key, &text, sizeof(text));
}

static struct partner *find_partner(const struct spare *spare, uint64_t token)
{
	list_each(partner, &partners.all, struct partner, link)
		if (same_key(&partner->key, &spare->key) &&
		    token == (spare->number ? membership(partner, spare) : partner->token))
			return partner;
	return NULL;
}

static void make_control_lane(struct spare *spare, uint64_t token, struct partner *old)
{
	struct lane *lane = spare->lane;

	if (old)
		destroy_partner(old);
	struct partner *partner =
		partners.all.count < PARTNER_LIMIT ? heap_take(sizeof(*partner)) : NULL;
	if (!partner) {
		destroy_spare(spare);
		return;
	}
	partner->id = ++keeping.last_id;
	partner->token = token;
	partner->key = spare->key;
	partner->control = spare;
	partner->useful_at = clock_now();
	lane->ops->hand_over(lane, ignore, NULL);
	lane->ops->limit(lane, CONTROL_BYTES);
	list_append(&partners.all, &partner->link);
	count_partners();
	list_remove(&spare->link);
}

static void keep(struct spare *spare, struct partner *partner)
{
	list_remove(&spare->link);
	if (!partner || partner->spares.count >= SPARE_LIMIT) {
		destroy_spare(spare);
		return;
	}
	spare->partner_id = partner->id;
	spare->ticket = 0;
	spare->kept_at = partner->useful_at = clock_now();
	spare->lane->ops->hand_over(spare->lane, ignore, NULL);
	spare->lane->ops->tell(spare->lane, LANE_NOTE_RENEW, 0);
	list_append(&partner->spares, &spare->link);
}

static bool speak(struct spare *spare, const struct partner *partner)
{
	struct introduction ours = {htole64(partner ? membership(partner, spare) : keeping.token),
				    htole64(spare->number)};

	spare->introduction = NEW_HAS_SPOKEN;
	return send_whole(spare->lane, &ours, sizeof(ours));
}

static void hear(struct spare *spare, struct introduction theirs)
{
	uint64_t token = le64toh(theirs.token);

	if (!spare->key.is_client)
		spare->number = (uint32_t)le64toh(theirs.number);
	struct partner *partner = find_partner(spare, token);
	if (spare->key.is_client && partner)
		spare->number = ++keeping.last_number | 1U << 31;
	if (spare->key.is_client && !speak(spare, partner))
		destroy_spare(spare);
	else if (spare->number == CONTROL_NUMBER)
		make_control_lane(spare, token, partner);
	else
		keep(spare, partner);
}

static void introduce(struct spare *spare)
{
	struct lane *lane = spare->lane;
	struct introduction theirs;

	/* Armed first, so that nothing which comes after the looks below is missed. */
	unread(lane, true);
	if (spare->introduction == NEW_SILENT) {
		if (!spare_renew(spare))
			return;
		lane->ops->tell(lane, LANE_NOTE_HELLO, 0);
		spare->introduction = NEW_GREETING;
	}
	/* Bytes that came before the peer's renewal would be dropped with the last connection's. */
	if (!(lane->ops->news(lane) & LANE_HEARD(LANE_NOTE_HELLO)))
		return;
	if (!spare->key.is_client && spare->introduction == NEW_GREETING && !speak(spare, NULL))
		destroy_spare(spare);
	else if (unread(lane, true) >= sizeof(theirs) &&
		 receive_whole(lane, &theirs, sizeof(theirs)))
		hear(spare, theirs);
}

static void introduce_new_lanes(struct job *job)
{
	(void)job;
	lock_acquire(&partners.lock);
	list_each(spare, &keeping.new_lanes, struct spare, link)
		introduce(spare);
	unlock_and_tidy();
}

static void destroy_old_spares(struct list *spares, uint64_t oldest)
{
	list_each(spare, spares, struct spare, link)
		if (spare->kept_at <= oldest || is_spoilt(spare->lane))
			destroy_spare(spare);
}

static void destroy_older_than(uint64_t oldest)
{
	lock_acquire(&partners.lock);
	destroy_old_spares(&partners.given_up, oldest);
	destroy_old_spares(&keeping.new_lanes, oldest);
	list_each(partner, &partners.all, struct partner, link) {
		partner_receive(partner);
		if (partner->useful_at <= oldest || is_spoilt(partner->control->lane))
			destroy_partner(partner);
		else
			destroy_old_spares(&partner->spares, oldest);
	}
	keeping.is_sweeping = false;
	unlock_and_tidy();
}

static void sweep(struct job *job)
{
	uint64_t now = clock_now();

	(void)job;
	destroy_older_than(now - size_min(now, IDLE_LIMIT));
}

static int drop_all(void *unused)
{
	(void)unused;
	destroy_older_than(FOREVER);
	return 0;
}

void spares_drop(void)
{
	/* Only a running thread can have any. */
	if (service_writable_fd() >= 0)
		IGNORE_RESULT(service_call(drop_all, NULL));
}

bool spares_exist(void)
{
	return atomic_load_explicit(&partners.count, memory_order_relaxed);
}

bool spare_can_come_of(const struct pairing *pairing)
{
	return pairing->way != WAY_NAMESPACE || pairing->knows_user;
}

static struct spare *make_spare(struct lane *lane, const struct pairing *pairing)
{
	struct spare *spare = heap_take(sizeof(*spare));

	if (!spare || (!keeping.token &&
		       sys_call(SYS_getrandom, &keeping.token, sizeof(keeping.token), 0) < 0)) {
		heap_give(spare);
		return NULL;
	}
	spare->lane = lane;
	spare->proof_key = pairing->key;
	spare->kept_at = clock_now();
	spare->key = (struct spare_key){
		.is_client = pairing->offers,
		.server = pairing->offers ? pairing->peer : pairing->local,
		.client = pairing->offers ? pairing->local : pairing->peer,
		.route = pairing->route,
		.way = pairing->way,
		.user = pairing->user,
		.traffic_class = pairing->socket_class,
	};
	spare->key.client.port = 0;
	return spare;
}

static struct partner *partner_with_id(uint64_t id)
{
	list_each(partner, &partners.all, struct partner, link)
		if (partner->id == id)
			return partner;
	return NULL;
}

void spare_keep(struct spare *spare, struct lane *lane, const struct pairing *pairing)
{
	if (!spare && !(spare = make_spare(lane, pairing))) {
		lane->ops->destroy(lane);
		return;
	}
	lock_acquire(&partners.lock);
	if (spare->partner_id) {
		keep(spare, partner_with_id(spare->partner_id));
	} else {
		lane->ops->hand_over(lane, wake_for_new_lanes, NULL);
		lane->ops->tell(lane, LANE_NOTE_RENEW, 0);
		list_append(&keeping.new_lanes, &spare->link);
		introduce(spare);
	}
	unlock_and_tidy();
}

/* The lanes stay with the parent. */
static void forget_in_child(void)
{
	partners = (struct partners){0};
	keeping = (struct keeping){0};
}

__attribute__((constructor)) static void register_fork_hooks(void)
{
	fork_register(FORK_PARTNERS, (struct fork_hooks){.child = forget_in_child});
}
