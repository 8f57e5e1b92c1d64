/* The claiming end. It is rejected until the offer listens, and tries again each time. */
#include <stdlib.h>

#include "base/clock.h"
#include "peer/verbs.h"

/* A host with RDMA rejects a request at once. One that lets it wait this long has none. */
#define SILENCE (500 * MILLISECOND)
/* One silence may be a lost packet. */
#define SILENCES_TO_SHUN 2
#define SHUN_TIME (30 * SECOND)
#define SILENT_HOST_COUNT 64
#define LONG_PAUSE (256 * MILLISECOND)

struct claim {
	struct pairing *pairing;
	struct verbs_setup setup;
	struct transcript transcript;
	uint64_t unanswered_since; /* 0 if no request is out */
};

/* Only the service thread touches these, and they hold in a forked child too. */
static struct silent_host {
	struct address address;
	unsigned silences;
	uint64_t until;
} silent_hosts[SILENT_HOST_COUNT];

static struct silent_host *find_silent_host(const struct address *address)
{
	uint64_t now = clock_now();

	for (size_t i = 0; i < SILENT_HOST_COUNT; i++)
		if (silent_hosts[i].until > now &&
		    address_same_host(&silent_hosts[i].address, address))
			return &silent_hosts[i];
	return NULL;
}

static void remember_silence(const struct address *address)
{
	struct silent_host *host = find_silent_host(address);

	if (!host) {
		host = silent_hosts;
		for (size_t i = 1; i < SILENT_HOST_COUNT; i++)
			if (silent_hosts[i].until < host->until)
				host = &silent_hosts[i];
		*host = (struct silent_host){.address = *address};
	}
	host->silences++;
	host->until = clock_after(SHUN_TIME);
}

static void note_answer(struct claim *claim)
{
	struct silent_host *host = find_silent_host(&claim->pairing->peer);

	claim->unanswered_since = 0;
	if (host)
		host->until = 0;
}

static void compose_claim(struct verbs_setup *setup)
{
	struct claim *claim = container_of(setup, struct claim, setup);

	claim->transcript.ends = setup->ends;
	proof_write_claim(&claim->transcript, setup->extra);
	claim->unanswered_since = clock_now();
}

static void take_reply(struct claim *claim, struct lane *lane)
{
	uint8_t greeting[PROOF_BYTES];

	claim->transcript.ends = claim->setup.ends;
	enum reason reason = proof_check_reply(&claim->transcript, claim->setup.extra);
	if (reason) {
		lane->ops->destroy(lane);
		pairing_fail(claim->pairing, reason);
		return;
	}
	proof_write_greeting(&claim->transcript, greeting);
	verbs_lane_greet(lane, greeting);
	verbs_lane_hand_over(lane, claim->pairing->notify, claim->pairing->owner);
	pairing_succeed(claim->pairing, lane);
}

/* A refusal is not final: the port may still belong to the offer of another connection. */
static void take_rejection(struct claim *claim)
{
	enum reason reason = proof_read_refusal(claim->setup.extra);

	if (reason)
		claim->pairing->setback = reason;
	/* Each claim costs a queue pair, so the pauses grow twice as fast as is usual. */
	if (claim->pairing->backoff < LONG_PAUSE)
		claim->pairing->backoff *= 2;
	pairing_retry(claim->pairing);
}

static void connected(struct verbs_setup *setup, struct lane *lane, int error)
{
	struct claim *claim = container_of(setup, struct claim, setup);

	if (lane || error == -ECONNREFUSED)
		note_answer(claim);
	if (lane)
		take_reply(claim, lane);
	else if (error == -ECONNREFUSED)
		take_rejection(claim);
	else
		pairing_fail(claim->pairing, verbs_pairing_reason(error, setup->shortage));
}

static enum reason send_claim(struct pairing *pairing, struct claim *claim)
{
	const struct silent_host *host = find_silent_host(&pairing->peer);
	union socket_address offer;
	struct verbs_id id = {0};

	if (host && host->silences >= SILENCES_TO_SHUN)
		return REASON_PEER_SILENT;
	enum reason reason = verbs_pairing_begin(pairing, &claim->transcript);
	if (!reason)
		reason = verbs_pairing_bind(pairing, &id, 0, NULL);
	if (reason)
		return reason;

	claim->pairing = pairing;
	claim->setup = verbs_pairing_setup(pairing);
	claim->setup.compose = compose_claim;
	claim->setup.done = connected;
	address_to_socket(&pairing->peer, &offer);
	int error = verbs_connect(&claim->setup, &id, NULL, &offer.any);
	return error ? verbs_pairing_reason(error, VERBS_SHORT_OF_NOTHING) : REASON_NONE;
}

static void step(struct pairing *pairing)
{
	if (!pairing->state)
		pairing->state = calloc(1, sizeof(struct claim));
	struct claim *claim = pairing->state;
	if (claim && claim->setup.id.cm)
		return;

	enum reason reason = claim ? send_claim(pairing, claim) : REASON_NO_MEMORY;
	if (reason)
		pairing_fail(pairing, reason);
}

static void release(struct pairing *pairing, enum reason outcome)
{
	struct claim *claim = pairing->state;

	if (outcome == REASON_PEER_SILENT && claim->unanswered_since &&
	    clock_now() - claim->unanswered_since >= SILENCE)
		remember_silence(&pairing->peer);
	verbs_cancel(&claim->setup);
	free(claim);
}

const struct pairing_method verbs_claim = {step, release};
