/*
 * The input changes what the claim knows, and then the messages. The claim accepts only if it is
 * the same connection, met at the same file, and no message was changed.
 */
#include <string.h>

#include "peer/local_proof.h"
#include "script.h"

/* Returns whether it changed anything. */
static bool spoil(struct script *script, void *message, size_t size)
{
	size_t at = script_number(script, 1) % size;
	uint8_t bits = (uint8_t)script_number(script, 1);

	((uint8_t *)message)[at] ^= bits;
	return bits;
}

static bool is_same_connection(const struct local_secret *offer, const struct local_secret *claim)
{
	return claim->clock - offer->clock <= LOCAL_CLOCK_TOLERANCE &&
	       offer->sequence == claim->sequence && offer->label == claim->label &&
	       memcmp(offer->key, claim->key, sizeof(offer->key)) == 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct script script = {data, size};
	struct local_proof offer = {.seed = {1}}, claim = {.seed = {2}};
	struct local_reply reply;

	offer.secret.clock = (uint32_t)script_number_near(&script, 0);
	claim.secret.clock = (uint32_t)script_number_near(&script, offer.secret.clock);
	claim.secret.sequence = (uint32_t)script_number_near(&script, 0);
	claim.secret.label = (uint32_t)script_number_near(&script, 0);
	spoil(&script, claim.secret.key, sizeof(claim.secret.key));
	claim.device = script_number_near(&script, 0);
	claim.inode = script_number_near(&script, 0);
	bool is_good =
		is_same_connection(&offer.secret, &claim.secret) && !claim.device && !claim.inode;

	local_proof_begin(&offer);
	struct local_hello hello = offer.hello;
	is_good &= !spoil(&script, &hello, sizeof(hello));
	if (local_proof_answer(&claim, &hello, &reply)) {
		REQUIRE(!is_good);
		return 0;
	}
	is_good &= !spoil(&script, &reply, sizeof(reply));
	REQUIRE(!local_proof_finish(&offer, &reply) == is_good);
	if (is_good) {
		is_good = !spoil(&script, &offer.close, sizeof(offer.close));
		REQUIRE(!local_proof_check(&claim, &offer.close) == is_good);
	}
	return 0;
}
