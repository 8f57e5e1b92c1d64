/*
 * The messages of pairing over verbs, and the proofs in them (docs/protocols.md). Pure functions,
 * which take any input.
 *
 *	claim: nonce, ticket	->
 *				<-	reply: nonce, its other addresses, the offer's proof
 *				<-	or a refusal, which may ask for a traffic class
 *	the claim's proof	->
 */
#pragma once

#include "core/rules/rules.h"
#include "core/status/reason.h"
#include "transport/verbs/verbs_lane.h"

#define CLAIM_NONCE_BYTES 9
#define OFFER_NONCE_BYTES 16
#define PROOF_BYTES WIRE_GREETING_BYTES
#define REFUSAL_BYTES 2
#define PREFERENCE_BYTES 12
#define ADDRESS_COUNT 4

/* Those that are not in use are zero. */
struct addresses {
	struct in6_addr hosts[ADDRESS_COUNT];
};

/* Where the two ends' preferences differ, the one from the later source holds; or else the claim's.
 */
struct class_preference {
	enum class_source {
		CLASS_OF_NOBODY,
		CLASS_OF_SOCKET,
		CLASS_OF_RULE,
	} source;
	uint8_t value;
};

/* All that a proof depends on. The claim is the active end. */
struct transcript {
	const uint8_t *key; /* KEY_BYTES */
	struct address offer, claim;
	struct verbs_ends ends;
	uint8_t claim_nonce[CLAIM_NONCE_BYTES], offer_nonce[OFFER_NONCE_BYTES];
	struct addresses others; /* where else the offer has devices */
};

/* The checks fill in what their message brings, and return REASON_NONE if it is good. */

void proof_write_claim(const struct transcript *transcript,
		       uint8_t claim[VERBS_REQUEST_EXTRA_BYTES]);
enum reason proof_check_claim(struct transcript *transcript,
			      const uint8_t claim[VERBS_REQUEST_EXTRA_BYTES]);

void proof_write_reply(const struct transcript *transcript, uint8_t reply[VERBS_REPLY_EXTRA_BYTES]);
enum reason proof_check_reply(struct transcript *transcript,
			      const uint8_t reply[VERBS_REPLY_EXTRA_BYTES]);

void proof_write_greeting(const struct transcript *transcript, uint8_t greeting[PROOF_BYTES]);
enum reason proof_check_greeting(const struct transcript *transcript,
				 const uint8_t greeting[PROOF_BYTES]);

/* A refusal proves nothing: it only names the reason to give if no later claim succeeds. */
void proof_write_refusal(enum reason reason, uint8_t refusal[REFUSAL_BYTES]);
/* REASON_NONE if it is not one of ours. */
enum reason proof_read_refusal(const uint8_t refusal[REFUSAL_BYTES]);

/* A refusal of a good claim, which asks for another with this traffic class. */
void proof_write_preference(const struct transcript *transcript, struct class_preference preference,
			    uint8_t refusal[PREFERENCE_BYTES]);
/* False if the refusal is no preference, or is not proved. */
bool proof_check_preference(const struct transcript *transcript,
			    const uint8_t refusal[PREFERENCE_BYTES],
			    struct class_preference *preference);
