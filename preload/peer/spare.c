/* Handing spare lanes out: proposing, claiming and collecting. */
#include "base/clock.h"
#include "peer/partner.h"
#include "peer/syn_secret.h"
#include "peer/verbs.h"

#define AWAITED_COUNT 1024
/* Tickets stay below the mark of a spoilt spare. */
#define TICKET_LIMIT (1U << 31)
#define CLOCK_SHIFT 16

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

/* A connection, as the messages to and from one partner know it. */
struct identity {
	uint16_t number;
	uint8_t clock_bits;
	struct local_secret secret; /* between containers, where a NAT may change the port */
};

static enum reason identify(const struct partner *partner, const struct ends *ends,
			    struct identity *identity)
{
	*identity =
		(struct identity){.number = (ends->is_client ? &ends->local : &ends->peer)->port};
	if (partner->key.way != WAY_DIRECTORY)
		return REASON_NONE;

	enum reason reason = syn_secret_tell(ends->syn_secret, ends->leg, ends->is_client,
					     ends->route, &identity->secret);

	identity->number = local_secret_number(&identity->secret);
	identity->clock_bits = (uint8_t)identity->secret.clock;
	return syn_secret_is_spent(ends->syn_secret) ? REASON_WRONG_PROOF : reason;
}

static uint64_t tag_of(const struct partner *partner, const struct identity *identity,
		       bool is_clients)
{
	return partner->key.way == WAY_DIRECTORY
		       ? local_key_tag(&partner->control->proof_key, &identity->secret,
				       identity->clock_bits, is_clients)
		       : 0;
}

/* `tag` is the partner's. A lane's traffic class is fixed when it is made. */
static bool is_proved(const struct partner *partner, const struct ends *ends,
		      const struct identity *identity, uint64_t tag)
{
	const struct spare_key *key = &partner->key;
	struct socket_owner owner;

	if (key->way == WAY_FABRIC)
		return socket_traffic_class(ends->leg) == key->traffic_class &&
		       !verbs_check_encryption(ends->leg, ends->route);
	if (key->way == WAY_NAMESPACE)
		return partners_find_owner(ends, &owner) == 0 && owner.user == key->user;

	bool is_right = tag == tag_of(partner, identity, !ends->is_client);

	ends->syn_secret->guesses += !is_right;
	return is_right;
}

static struct spare *take(struct partner *partner, struct spare *spare)
{
	list_remove(&spare->link);
	partner->useful_at = clock_now();
	return spare;
}

static bool propose(struct partner *partner, const struct identity *identity, uint32_t ticket)
{
	uint32_t value = identity->number | (uint32_t)identity->clock_bits << CLOCK_SHIFT;

	return partner_send(
		partner,
		(struct message){ticket, value, ticket ? tag_of(partner, identity, true) : 0});
}

uint32_t spare_propose(const struct ends *ends)
{
	bool is_out = false, is_early = false;
	struct identity identity;

	lock_acquire(&partners.lock);
	uint32_t ticket = last_ticket = last_ticket % (TICKET_LIMIT - 1) + 1;
	list_each(partner, &partners.all, struct partner, link) {
		if (!could_be_at(partner, ends) || !partner->spares.first)
			continue;
		enum reason reason = identify(partner, ends, &identity);
		is_early |= reason == REASON_PEER_SILENT;
		is_out |= !reason && propose(partner, &identity, ticket);
	}
	if (is_out)
		awaited[ticket % AWAITED_COUNT] = ticket;
	lock_release(&partners.lock);
	return is_out ? ticket : is_early ? SPARE_LATER : 0;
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
	struct identity identity;

	lock_acquire(&partners.lock);
	list_each(partner, &partners.all, struct partner, link) {
		struct spare *spare =
			could_be_at(partner, ends) ? find_claimed(partner, ticket) : NULL;

		if (!spare)
			continue;
		if (identify(partner, ends, &identity) ||
		    !is_proved(partner, ends, &identity, spare->tag)) {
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
	struct identity identity;

	lock_acquire(&partners.lock);
	list_each(partner, &partners.all, struct partner, link) {
		if (!could_be_at(partner, ends))
			continue;
		struct spare *spare = find_claimed(partner, ticket);
		if (spare)
			spare_spoil(spare);
		else if (!identify(partner, ends, &identity))
			propose(partner, &identity, 0);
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
	struct identity identity;

	if (identify(partner, ends, &identity))
		return NULL;
	struct message *proposal = &partner->proposals[identity.number % PROPOSAL_COUNT];
	partner_receive(partner);
	uint32_t ticket = (uint16_t)proposal->value == identity.number ? proposal->ticket : 0;
	struct spare *spare = ticket ? find_ready(partner) : NULL;
	if (!spare)
		return NULL;
	proposal->ticket = 0;
	identity.clock_bits = (uint8_t)(proposal->value >> CLOCK_SHIFT);
	if (!is_proved(partner, ends, &identity, proposal->tag) ||
	    !partner_send(partner, (struct message){ticket, spare->number,
						    tag_of(partner, &identity, false)}))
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
