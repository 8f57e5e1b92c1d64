#include "peer/verbs_proof.h"

#include <endian.h>
#include <sodium/crypto_auth_hmacsha256.h>
#include <sodium/utils.h>

#define VERSION 4
#define TICKET_BYTES 6
#define REFUSAL_MARK 0x52

enum refusal {
	REFUSED_VERSION = 1,
	REFUSED_TICKET = 2,
	REFUSED_CLASS = 3,
};

/* Each kind of MAC has a label of its own, so that none can stand for another. */
enum label {
	LABEL_TICKET = 1,
	LABEL_OFFER = 2,
	LABEL_CLAIM = 3,
	LABEL_PREFERENCE = 4,
};

struct claim_layout {
	uint8_t version, nonce[CLAIM_NONCE_BYTES], ticket[TICKET_BYTES];
};

struct reply_layout {
	uint8_t version, reserved[15], nonce[OFFER_NONCE_BYTES];
	struct addresses others;
	uint8_t proof[PROOF_BYTES];
};

struct preference_layout {
	uint8_t mark, refusal, source, value, mac[8];
};

_Static_assert(sizeof(struct preference_layout) == PREFERENCE_BYTES, "a preference fills its room");
_Static_assert(sizeof(struct claim_layout) == VERBS_REQUEST_EXTRA_BYTES, "a claim fills its room");
_Static_assert(sizeof(struct reply_layout) == VERBS_REPLY_EXTRA_BYTES, "a reply fills its room");
_Static_assert(PROOF_BYTES == crypto_auth_hmacsha256_BYTES, "a proof is a whole MAC");

static void add(crypto_auth_hmacsha256_state *state, const void *bytes, size_t size)
{
	crypto_auth_hmacsha256_update(state, bytes, size);
}

/* A scope has meaning on one host only. */
static void add_address(crypto_auth_hmacsha256_state *state, const struct address *address)
{
	add(state, &address->host, sizeof(address->host));
	add(state, &(uint16_t){htobe16(address->port)}, sizeof(uint16_t));
}

static void add_queue_pair(crypto_auth_hmacsha256_state *state, const struct verbs_end *end)
{
	add(state, &(uint32_t){htobe32(end->queue_pair)}, sizeof(uint32_t));
	add(state, end->hello, sizeof(end->hello));
}

static void sign(const struct transcript *transcript, enum label label, const void *more,
		 size_t size, uint8_t mac[PROOF_BYTES])
{
	static const char context[] = "rspreload verbs pairing";
	const struct verbs_ends *ends = &transcript->ends;
	crypto_auth_hmacsha256_state state;

	crypto_auth_hmacsha256_init(&state, transcript->key, KEY_BYTES);
	add(&state, context, sizeof(context));
	add(&state, (const uint8_t[]){VERSION, label}, 2);
	add_address(&state, &transcript->offer);
	add_address(&state, &transcript->claim);
	add(&state, &ends->active.gid, sizeof(ends->active.gid));
	add(&state, &ends->passive.gid, sizeof(ends->passive.gid));
	add_queue_pair(&state, &ends->active);
	add(&state, transcript->claim_nonce, CLAIM_NONCE_BYTES);
	if (label == LABEL_OFFER || label == LABEL_CLAIM) {
		add_queue_pair(&state, &ends->passive);
		add(&state, transcript->offer_nonce, OFFER_NONCE_BYTES);
		add(&state, &transcript->others, sizeof(transcript->others));
	}
	add(&state, more, size);
	crypto_auth_hmacsha256_final(&state, mac);
}

static enum reason check(const struct transcript *transcript, enum label label, const uint8_t *mac,
			 size_t size)
{
	uint8_t expected[PROOF_BYTES];

	sign(transcript, label, "", 0, expected);
	return sodium_memcmp(expected, mac, size) ? REASON_WRONG_KEY : REASON_NONE;
}

void proof_write_claim(const struct transcript *transcript,
		       uint8_t claim[VERBS_REQUEST_EXTRA_BYTES])
{
	struct claim_layout layout = {.version = VERSION};
	uint8_t mac[PROOF_BYTES];

	sign(transcript, LABEL_TICKET, "", 0, mac);
	memcpy(layout.nonce, transcript->claim_nonce, sizeof(layout.nonce));
	memcpy(layout.ticket, mac, sizeof(layout.ticket));
	memcpy(claim, &layout, sizeof(layout));
}

enum reason proof_check_claim(struct transcript *transcript,
			      const uint8_t claim[VERBS_REQUEST_EXTRA_BYTES])
{
	struct claim_layout layout;

	memcpy(&layout, claim, sizeof(layout));
	if (layout.version != VERSION)
		return REASON_PEER_VERSION;
	memcpy(transcript->claim_nonce, layout.nonce, sizeof(layout.nonce));
	return check(transcript, LABEL_TICKET, layout.ticket, sizeof(layout.ticket));
}

void proof_write_reply(const struct transcript *transcript, uint8_t reply[VERBS_REPLY_EXTRA_BYTES])
{
	struct reply_layout layout = {.version = VERSION, .others = transcript->others};

	memcpy(layout.nonce, transcript->offer_nonce, sizeof(layout.nonce));
	sign(transcript, LABEL_OFFER, "", 0, layout.proof);
	memcpy(reply, &layout, sizeof(layout));
}

enum reason proof_check_reply(struct transcript *transcript,
			      const uint8_t reply[VERBS_REPLY_EXTRA_BYTES])
{
	struct reply_layout layout;

	memcpy(&layout, reply, sizeof(layout));
	if (layout.version != VERSION)
		return REASON_PEER_VERSION;
	memcpy(transcript->offer_nonce, layout.nonce, sizeof(layout.nonce));
	transcript->others = layout.others;
	return check(transcript, LABEL_OFFER, layout.proof, sizeof(layout.proof));
}

void proof_write_greeting(const struct transcript *transcript, uint8_t greeting[PROOF_BYTES])
{
	sign(transcript, LABEL_CLAIM, "", 0, greeting);
}

enum reason proof_check_greeting(const struct transcript *transcript,
				 const uint8_t greeting[PROOF_BYTES])
{
	return check(transcript, LABEL_CLAIM, greeting, PROOF_BYTES);
}

void proof_write_refusal(enum reason reason, uint8_t refusal[REFUSAL_BYTES])
{
	refusal[0] = REFUSAL_MARK;
	refusal[1] = reason == REASON_WRONG_KEY ? REFUSED_TICKET : REFUSED_VERSION;
}

enum reason proof_read_refusal(const uint8_t refusal[REFUSAL_BYTES])
{
	if (refusal[0] != REFUSAL_MARK || refusal[1] == REFUSED_CLASS)
		return REASON_NONE;
	return refusal[1] == REFUSED_TICKET ? REASON_WRONG_KEY : REASON_PEER_VERSION;
}

void proof_write_preference(const struct transcript *transcript, struct class_preference preference,
			    uint8_t refusal[PREFERENCE_BYTES])
{
	struct preference_layout layout = {
		REFUSAL_MARK, REFUSED_CLASS, preference.source, preference.value, {0}};
	uint8_t mac[PROOF_BYTES];

	sign(transcript, LABEL_PREFERENCE, &layout, offsetof(struct preference_layout, mac), mac);
	memcpy(layout.mac, mac, sizeof(layout.mac));
	memcpy(refusal, &layout, sizeof(layout));
}

bool proof_check_preference(const struct transcript *transcript,
			    const uint8_t refusal[PREFERENCE_BYTES],
			    struct class_preference *preference)
{
	struct preference_layout layout;
	uint8_t expected[PREFERENCE_BYTES];

	memcpy(&layout, refusal, sizeof(layout));
	*preference = (struct class_preference){layout.source, layout.value};
	proof_write_preference(transcript, *preference, expected);
	return !sodium_memcmp(expected, refusal, PREFERENCE_BYTES);
}
