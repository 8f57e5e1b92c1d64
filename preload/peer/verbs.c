/*
 * Pairing between hosts. The offer listens on the RDMA port that has its TCP port's number, and the
 * claim connects to it, so workers that share a TCP listener need nothing in common.
 */
#include "peer/verbs.h"

#include "base/clock.h"
#include "base/heap.h"
#include "peer/verbs_paths.h"
#include "rsocket/common/name.h"

#define LEAST_PATIENCE (2 * SECOND)

static enum reason bind_to_device(const struct pairing *pairing, struct rdma_cm_id *cm,
				  const struct address *address)
{
	union socket_address name;

	address_to_socket(address, &name);
	if (rdma_bind_addr(cm, &name.any))
		return verbs_pairing_reason(cm_last_error(), VERBS_SHORT_OF_NOTHING);
	if (!cm->verbs && !address_is_wildcard(address))
		return REASON_NO_DEVICE;
	if (pairing->route->action == RULE_DIRECT && cm->verbs && !verbs_is_iwarp(cm))
		return REASON_DIRECT_REFUSED;
	/* A lane for later connections alone is checked as each of them takes it. */
	int leg = pairing->leg;
	enum reason reason = leg < 0 ? REASON_NONE : verbs_check_encryption(leg, pairing->route);

	return reason ? reason : verbs_check_subnet(pairing);
}

enum reason verbs_pairing_bind(struct pairing *pairing, struct verbs_id *id,
			       const struct address *address, verbs_event_fn *handle)
{
	static bool providers_are_loaded;
	uint64_t start = clock_now();

	if (!providers_are_loaded && descriptors_are_scarce())
		return REASON_NO_DESCRIPTORS;
	int error = verbs_id_open(id, RDMA_PS_TCP, handle);
	enum reason reason = error ? verbs_pairing_reason(error, VERBS_SHORT_OF_NOTHING)
				   : bind_to_device(pairing, id->cm, address);

	if (reason == REASON_NO_DEVICE && descriptors_are_scarce())
		reason = REASON_NO_DESCRIPTORS;
	if (reason) {
		verbs_id_close(id);
		return reason;
	}
	/* Loading them can take long, and that is not the peer's silence. */
	if (!providers_are_loaded)
		pairing->deadline = clock_add(pairing->deadline, clock_now() - start);
	providers_are_loaded = true;
	return REASON_NONE;
}

enum reason verbs_pairing_begin(const struct pairing *pairing, struct transcript *transcript)
{
	*transcript = (struct transcript){
		.key = pairing->route->key,
		.offer = pairing->offers ? pairing->local : pairing->peer,
		.claim = pairing->offers ? pairing->peer : pairing->local,
	};
	/* A request this small is never cut short. */
	long result = sys_call(SYS_getrandom,
			       pairing->offers ? transcript->offer_nonce : transcript->claim_nonce,
			       pairing->offers ? OFFER_NONCE_BYTES : CLAIM_NONCE_BYTES, 0);
	return result < 0 ? pairing_reason_for((int)result) : REASON_NONE;
}

static void wake(void *owner, enum lane_event event)
{
	struct pairing *pairing = owner;

	(void)event;
	service_post(&pairing->job);
}

struct verbs_setup verbs_pairing_setup(struct pairing *pairing)
{
	uint64_t asked = pairing->route->buffer;
	uint64_t timeout = pairing->route->timeout;
	uint32_t buffer = asked == RULE_UNSET ? 0 : (uint32_t)size_min(asked, UINT32_MAX);

	return (struct verbs_setup){
		.settings = {.send_buffer = buffer, .recv_buffer = buffer, .recoverable = true},
		.timeout = FOREVER,
		.notify = wake,
		.owner = pairing,
		.patience = timeout == RULE_UNSET || timeout < LEAST_PATIENCE ? LEAST_PATIENCE
									      : timeout,
	};
}

struct class_preference verbs_pairing_class(const struct pairing *pairing)
{
	if (pairing->route->names_class)
		return (struct class_preference){CLASS_OF_RULE, pairing->route->traffic_class};
	uint8_t value = socket_traffic_class(pairing->leg);
	return (struct class_preference){value ? CLASS_OF_SOCKET : CLASS_OF_NOBODY, value};
}

void verbs_try_end(struct verbs_try *try)
{
	verbs_cancel(&try->setup);
	if (try->lane)
		try->lane->ops->destroy(try->lane);
	try->lane = NULL;
}

void verbs_try_succeed(struct verbs_try *try)
{
	struct pairing *pairing = try->setup.owner;
	struct lane *lane = try->lane;

	try->lane = NULL;
	lane->ops->hand_over(lane, pairing->notify, pairing->owner);
	pairing_succeed(pairing, lane);
}

enum reason verbs_pairing_reason(int error, enum verbs_shortage shortage)
{
	enum reason usual = pairing_reason_for(error);

	if (error == -ENODEV || error == -EADDRNOTAVAIL || error == -ENOENT)
		return REASON_NO_DEVICE;
	if (shortage == VERBS_SHORT_OF_LOCKED_MEMORY)
		return REASON_NO_LOCKED_MEMORY;
	if (shortage && usual != REASON_NO_DESCRIPTORS && error != -EACCES && error != -EPERM)
		return REASON_NO_QUEUE_PAIR;
	if (error == -EADDRINUSE)
		return REASON_PORT_TAKEN;
	if (error == -EPROTO)
		return REASON_BAD_PEER;
	return error == -ENOTSUP ? REASON_PEER_VERSION : usual;
}

static void step(struct pairing *pairing)
{
	(pairing->offers ? verbs_offer : verbs_claim).step(pairing);
}

static void release(struct pairing *pairing, enum reason outcome)
{
	if (!pairing->state)
		return;
	(pairing->offers ? verbs_offer : verbs_claim).release(pairing, outcome);
	/* A lane may have posted it up to the moment that it was destroyed. */
	service_cancel(&pairing->job);
	heap_give(pairing->state);
	pairing->state = NULL;
}

const struct pairing_method verbs_pairing = {.step = step, .release = release};
