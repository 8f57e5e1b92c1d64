/* The input changes good pairing messages. Each is accepted only if what it proves is kept. */
#undef NDEBUG
#include <assert.h>

#include "peer/verbs_proof.h"

/* The bytes after a reply's version, which a later version may use. */
#define RESERVED_BYTES 15

struct messages {
	uint8_t claim[VERBS_REQUEST_EXTRA_BYTES], reply[VERBS_REPLY_EXTRA_BYTES];
	uint8_t greeting[PROOF_BYTES];
};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static const uint8_t key[KEY_BYTES] = {1};
	const struct transcript good = {.key = key, .claim_nonce = {2}, .offer_nonce = {3}};
	struct transcript seen = good;
	struct messages sent, got;

	proof_write_claim(&good, sent.claim);
	proof_write_reply(&good, sent.reply);
	proof_write_greeting(&good, sent.greeting);
	got = sent;
	for (size_t i = 0; i < size_min(size, sizeof(got)); i++)
		((uint8_t *)&got)[i] ^= data[i];

	assert(!proof_check_claim(&seen, got.claim) ==
	       !memcmp(got.claim, sent.claim, sizeof(got.claim)));
	seen = good;
	enum reason verdict = proof_check_reply(&seen, got.reply);
	memset(got.reply + 1, 0, RESERVED_BYTES);
	assert(!verdict == !memcmp(got.reply, sent.reply, sizeof(got.reply)));
	assert(!proof_check_greeting(&good, got.greeting) ==
	       !memcmp(got.greeting, sent.greeting, sizeof(got.greeting)));
	if (size >= REFUSAL_BYTES)
		assert(proof_read_refusal(data) < REASON_COUNT);
	return 0;
}
