/* Handing spare lanes out: proposing, claiming and collecting. */
#include "base/clock.h"
#include "peer/partner.h"
#include "peer/verbs.h"

#define AWAITED_COUNT 1024
/* Tickets stay below the mark of a spoilt spare. */
#define TICKET_LIMIT (1U << 31)

/* Under the partners' lock: the tickets of open proposals. One that is crowded out gets no lane. */
static uint32_t awaited[AWAITED_COUNT], last_ticket;

bool spare_is_awaited(uint32_t ticket)
{
	return ticket && awaited[ticket % AWAITED_COUNT] == ticket;
}

int spare_class(const struct spare *spare)
{
	return spare->key.traffic_class;
}

struct lane *spare_lane(const struct spare *spare)
{
	return spare->lane;
}

static bool could_be_at(const struct partner *partner, const struct ends *ends)
{
	const struct address *server = ends->is_client ? &ends->peer : &ends->local;
	const struct address *client = ends->is_client ? &ends->local : &ends->peer;
	const struct spare_key *key = &partner->key;

	return key->is_client == ends->is_client && key->route == ends->route &&
	       key->server.port == server->port && key->server.scope == server->scope &&
	       address_same_host(&key->server, server) && address_same_host(&key->client, client);
}

/* A lane's traffic class is fixed when it is made. */
static bool is_proved(const struct spare_key *key, const struct ends *ends)
{
	struct socket_owner owner;

	if (key->way == WAY_FABRIC)
		return socket_traffic_class(ends->leg) == key->traffic_class &&
		       !verbs_check_encryption(ends->leg, ends->route);
	return partners_find_owner(ends, &owner) == 0 && owner.user == key->user;
}

static struct spare *take(struct partner *partner, struct spare *spare)
{
	list_remove(&spare->link);
	partner->useful_at = clock_now();
	return spare;
}

uint32_t spare_propose(const struct ends *ends)
{
	bool is_out = false;

	lock_acquire(&partners.lock);
	uint32_t ticket = last_ticket = last_ticket % (TICKET_LIMIT - 1) + 1;
	list_each(partner, &partners.all, struct partner, link)
		if (could_be_at(partner, ends) && partner->spares.first)
			is_out |= partner_send(partner, (struct message){ticket, ends->local.port});
	if (is_out)
		awaited[ticket % AWAITED_COUNT] = ticket;
	lock_release(&partners.lock);
	return is_out ? ticket : 0;
}

static struct spare *find_claimed(struct partner *partner, uint32_t ticket)
{
	partner_receive(partner);
	/* The worker takes the newest. */
	for (struct link *link = partner->spares.last; link; link = link->previous)
		if (container_of(link, struct spare, link)->ticket == ticket)
			return container_of(link, struct spare, link);
	return NULL;
}

struct spare *spare_collect(const struct ends *ends, uint32_t ticket)
{
	struct spare *collected = NULL;

	lock_acquire(&partners.lock);
	list_each(partner, &partners.all, struct partner, link) {
		struct spare *spare =
			could_be_at(partner, ends) ? find_claimed(partner, ticket) : NULL;

		if (!spare)
			continue;
		if (!is_proved(&partner->key, ends)) {
			spare_spoil(spare);
		} else if (spare_renew(spare)) {
			collected = take(partner, spare);
			awaited[ticket % AWAITED_COUNT] = 0;
			break;
		}
	}
	lock_release(&partners.lock);
	return collected;
}

void spare_withdraw(const struct ends *ends, uint32_t ticket)
{
	lock_acquire(&partners.lock);
	list_each(partner, &partners.all, struct partner, link) {
		if (!could_be_at(partner, ends))
			continue;
		struct spare *spare = find_claimed(partner, ticket);
		if (spare)
			spare_spoil(spare);
		else
			partner_send(partner, (struct message){.value = ends->local.port});
	}
	if (spare_is_awaited(ticket))
		awaited[ticket % AWAITED_COUNT] = 0;
	lock_release(&partners.lock);
}

/* The newest that the client has let go of too, since its memory is the warmest. */
static struct spare *find_ready(struct partner *partner)
{
	for (struct link *link = partner->spares.last; link; link = link->previous) {
		struct spare *spare = container_of(link, struct spare, link);
		uint32_t news = spare->lane->ops->news(spare->lane);

		if (!spare->ticket && news & LANE_HEARD(LANE_NOTE_RENEW) &&
		    !(news & (LANE_BROKEN | LANE_CRAMPED)))
			return spare;
	}
	return NULL;
}

static struct spare *claim_from(struct partner *partner, const struct ends *ends)
{
	struct message *proposal = &partner->proposals[ends->peer.port % PROPOSAL_COUNT];

	partner_receive(partner);
	uint32_t ticket = proposal->value == ends->peer.port ? proposal->ticket : 0;
	struct spare *spare = ticket ? find_ready(partner) : NULL;
	if (!spare)
		return NULL;
	proposal->ticket = 0;
	if (!is_proved(&partner->key, ends) ||
	    !partner_send(partner, (struct message){ticket, spare->number}))
		return NULL;
	if (spare_renew(spare))
		return take(partner, spare);
	spare_spoil(spare);
	return NULL;
}

struct spare *spare_claim(const struct ends *ends)
{
	struct spare *spare = NULL;

	lock_acquire(&partners.lock);
	list_each(partner, &partners.all, struct partner, link)
		if (could_be_at(partner, ends) && (spare = claim_from(partner, ends)))
			break;
	lock_release(&partners.lock);
	return spare;
}
