/*
 * The offering end. A claim gets a queue pair only for a ticket that is right and new, so a flood
 * from strangers costs a MAC each and no memory. It gets the stream only for its proof.
 */
#include "base/heap.h"
#include "peer/verbs.h"
#include "peer/verbs_paths.h"

#define CANDIDATE_COUNT 4
/* More than the claims that the true peer makes in one attempt. */
#define REMEMBERED_NONCES 32
#define BACKLOG 64

struct offer {
	struct pairing *pairing;
	struct verbs_id listener;
	struct verbs_try candidates[CANDIDATE_COUNT];
	uint8_t nonces[REMEMBERED_NONCES][CLAIM_NONCE_BYTES];
	size_t admitted;
	struct addresses others;
	bool has_asked_for_class;
};

static void compose_reply(struct verbs_setup *setup)
{
	struct verbs_try *candidate = container_of(setup, struct verbs_try, setup);

	candidate->transcript.ends = setup->ends;
	proof_write_reply(&candidate->transcript, setup->extra);
}

static void connected(struct verbs_setup *setup, struct lane *lane, int error)
{
	struct pairing *pairing = setup->owner;

	(void)error;
	container_of(setup, struct verbs_try, setup)->lane = lane;
	service_post(&pairing->job);
}

static bool is_replayed(const struct offer *offer, const struct transcript *transcript)
{
	for (size_t i = 0; i < size_min(offer->admitted, REMEMBERED_NONCES); i++)
		if (!memcmp(offer->nonces[i], transcript->claim_nonce, CLAIM_NONCE_BYTES))
			return true;
	return false;
}

/* The oldest candidate makes way. Returns a reason only if the whole offer must end. */
static enum reason admit(struct offer *offer, const struct rdma_cm_event *request,
			 const struct transcript *transcript)
{
	struct verbs_try *candidate = &offer->candidates[offer->admitted % CANDIDATE_COUNT];

	memcpy(offer->nonces[offer->admitted++ % REMEMBERED_NONCES], transcript->claim_nonce,
	       CLAIM_NONCE_BYTES);
	verbs_try_end(candidate);
	candidate->transcript = *transcript;
	candidate->transcript.others = offer->others;
	candidate->setup = verbs_pairing_setup(offer->pairing);
	candidate->setup.compose = compose_reply;
	candidate->setup.done = connected;

	int error = verbs_accept(&candidate->setup, request);
	enum reason reason = verbs_pairing_reason(error, candidate->setup.shortage);

	/* Other errors may be of the claim's making, and must not cost the true peer its turn. */
	if (candidate->setup.shortage || error == -ENOMEM)
		return reason;
	if (error)
		offer->pairing->setback = reason;
	return REASON_NONE;
}

static void refuse(struct offer *offer, const struct rdma_cm_event *request, enum reason reason)
{
	uint8_t refusal[REFUSAL_BYTES];

	offer->pairing->setback = reason;
	proof_write_refusal(reason, refusal);
	rdma_reject(request->id, refusal, sizeof(refusal));
}

/* The claim's route decides the class of both directions, so it has to be asked. Once will do. */
static bool asks_for_class(struct offer *offer, const struct rdma_cm_event *request,
			   const struct transcript *transcript)
{
	const struct rdma_route *route = &request->id->route;
	struct class_preference preference = verbs_pairing_class(offer->pairing);
	uint8_t refusal[PREFERENCE_BYTES];

	if (offer->has_asked_for_class || !preference.source ||
	    (route->num_paths && route->path_rec->traffic_class == preference.value))
		return false;
	offer->has_asked_for_class = true;
	proof_write_preference(transcript, preference, refusal);
	rdma_reject(request->id, refusal, sizeof(refusal));
	return true;
}

/* Returns a reason only if the whole offer must end. */
static enum reason consider(struct offer *offer, const struct rdma_cm_event *request)
{
	uint8_t claim[VERBS_REQUEST_EXTRA_BYTES];
	struct transcript transcript;
	enum reason reason = verbs_pairing_begin(offer->pairing, &transcript);

	if (reason)
		return reason;
	int error = verbs_read_request(request, &transcript.ends, claim);
	reason = error ? verbs_pairing_reason(error, VERBS_SHORT_OF_NOTHING)
		       : proof_check_claim(&transcript, claim);
	if (!reason && is_replayed(offer, &transcript))
		reason = REASON_WRONG_KEY;
	if (reason) {
		refuse(offer, request, reason);
		return REASON_NONE;
	}
	return asks_for_class(offer, request, &transcript) ? REASON_NONE
							   : admit(offer, request, &transcript);
}

static void handle_event(struct verbs_id *id, const struct rdma_cm_event *event)
{
	struct offer *offer = container_of(id, struct offer, listener);
	enum reason reason = REASON_NONE;

	if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST)
		reason = consider(offer, event);
	else if (event->event == RDMA_CM_EVENT_DEVICE_REMOVAL)
		reason = event->status == -EACCES ? REASON_CREDENTIALS : REASON_NO_DEVICE;
	else if (event->status == -ENOMEM)
		reason = REASON_NO_MEMORY;
	if (reason)
		pairing_fail(offer->pairing, reason);
}

/*
 * A host with several ports listens on them all, since it cannot know which still reach the peer.
 * Only a peer that has paired before knows of the others.
 */
static enum reason bind_listener(struct pairing *pairing, struct offer *offer)
{
	struct address address = pairing->local;
	enum reason reason = verbs_pairing_bind(pairing, &offer->listener, &address, handle_event);

	if (reason && (reason != REASON_NO_DEVICE || !verbs_host(&pairing->peer)->has_paired))
		return reason;
	verbs_other_addresses(pairing, &offer->others);
	if (IN6_IS_ADDR_UNSPECIFIED(offer->others.hosts))
		return reason;
	verbs_id_close(&offer->listener);
	if (address_is_v4(&address))
		address.host.s6_addr32[3] = INADDR_ANY;
	else
		address = (struct address){.port = address.port};
	return verbs_pairing_bind(pairing, &offer->listener, &address, handle_event);
}

/*
 * iWARP's ports are TCP's own. The connection has this one, and lends it for a moment. That is also
 * why a claim is safe: no program can be listening where it goes.
 */
static int start_listening(const struct pairing *pairing, struct rdma_cm_id *cm)
{
	bool lends = (!cm->verbs || verbs_is_iwarp(cm)) &&
		     !sys_get_int_option(pairing->leg, SOL_SOCKET, SO_REUSEADDR);
	uint8_t traffic_class = verbs_pairing_class(pairing).value;

	/* iWARP's connections take the listener's. */
	if (traffic_class)
		rdma_set_option(cm, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &traffic_class,
				sizeof(traffic_class));
	if (lends)
		sys_set_int_option(pairing->leg, SOL_SOCKET, SO_REUSEADDR, 1);
	int error = rdma_listen(cm, BACKLOG) ? cm_last_error() : 0;
	if (lends)
		sys_set_int_option(pairing->leg, SOL_SOCKET, SO_REUSEADDR, 0);
	return error;
}

static void listen_for_claims(struct pairing *pairing, struct offer *offer)
{
	enum reason reason = bind_listener(pairing, offer);
	int error = reason ? 0 : start_listening(pairing, offer->listener.cm);

	if (error) {
		reason = verbs_pairing_reason(error, VERBS_SHORT_OF_NOTHING);
		verbs_id_close(&offer->listener);
	}
	if (reason && reason != REASON_PORT_TAKEN) {
		pairing_fail(pairing, reason);
		return;
	}
	pairing->setback = reason ? reason : REASON_PEER_SILENT;
	if (reason)
		pairing_retry(pairing);
}

/* Ends a candidate that can no longer prove itself. */
static bool is_proved(struct pairing *pairing, struct verbs_try *candidate)
{
	struct lane *lane = candidate->lane;
	uint8_t greeting[PROOF_BYTES];

	lane->ops->refresh(lane);
	bool broken = lane->ops->news(lane) & LANE_BROKEN;
	bool greeted = verbs_lane_greeting(lane, greeting);

	if (greeted && !proof_check_greeting(&candidate->transcript, greeting))
		return true;
	if (greeted)
		pairing->setback = REASON_WRONG_KEY;
	if (greeted || broken)
		verbs_try_end(candidate);
	return false;
}

static void step(struct pairing *pairing)
{
	if (!pairing->state)
		pairing->state = heap_take(sizeof(struct offer));
	struct offer *offer = pairing->state;
	if (!offer) {
		pairing_fail(pairing, REASON_NO_MEMORY);
		return;
	}
	offer->pairing = pairing;
	if (!offer->listener.cm) {
		listen_for_claims(pairing, offer);
		return;
	}
	for (size_t i = 0; i < CANDIDATE_COUNT; i++) {
		if (offer->candidates[i].lane && is_proved(pairing, &offer->candidates[i])) {
			verbs_host_paired(verbs_host(&pairing->peer), NULL);
			verbs_try_succeed(&offer->candidates[i]);
			return;
		}
	}
}

static void release(struct pairing *pairing, enum reason outcome)
{
	struct offer *offer = pairing->state;

	(void)outcome;
	for (size_t i = 0; i < CANDIDATE_COUNT; i++)
		verbs_try_end(&offer->candidates[i]);
	verbs_id_close(&offer->listener);
}

const struct pairing_method verbs_offer = {.step = step, .release = release};
