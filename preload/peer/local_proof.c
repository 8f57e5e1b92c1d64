#include "peer/local_proof.h"

#include <sodium/crypto_auth_hmacsha256.h>
#include <sodium/crypto_core_ristretto255.h>
#include <sodium/crypto_hash_sha512.h>
#include <sodium/crypto_scalarmult_ristretto255.h>
#include <sodium/crypto_verify_32.h>
#include <stdio.h>
#include <string.h>

#define MAGIC "rsdp"
#define VERSION 1
#define PORT_NAME_MASK 0xfff

enum label {
	LABEL_CLAIM = 1,
	LABEL_OFFER = 2,
};

_Static_assert(LOCAL_PROOF_SEED_BYTES == crypto_core_ristretto255_NONREDUCEDSCALARBYTES, "");
_Static_assert(LOCAL_PROOF_WORD_BYTES == crypto_core_ristretto255_BYTES, "");
_Static_assert(LOCAL_PROOF_WORD_BYTES == crypto_auth_hmacsha256_BYTES, "");
_Static_assert(LOCAL_PROOF_WORD_BYTES == crypto_auth_hmacsha256_KEYBYTES, "");

/*
 * The sequence number's low bits are the finest clock, and the hardest to guess: they stay hidden.
 */
void local_proof_name(const struct local_secret *secret, char name[LOCAL_NAME_BYTES])
{
	bool by_sequence = secret->kind == SECRET_SEQUENCE;
	uint32_t bits = by_sequence ? secret->sequence >> 16 : secret->client.port & PORT_NAME_MASK;

	(void)snprintf(name, LOCAL_NAME_BYTES, "offer-%c%04x", by_sequence ? 's' : 'p', bits);
}

/* Both ends run on one kernel, so numbers are in its byte order. */
static void derive_generator(const struct local_proof *proof,
			     uint8_t generator[LOCAL_PROOF_WORD_BYTES])
{
	static const uint8_t context[] = "rspreload local pairing";
	const struct local_secret *secret = &proof->secret;
	uint8_t kind = proof->hello.kind, digest[crypto_hash_sha512_BYTES];
	const uint64_t numbers[] = {
		kind,
		proof->device,
		proof->inode,
		secret->clock -
			((secret->clock - proof->hello.clock_bits) & local_clock_tolerance(kind)),
		kind == SECRET_SEQUENCE ? secret->sequence : secret->client.port,
		kind == SECRET_SEQUENCE ? secret->label : 0,
	};
	crypto_hash_sha512_state state;

	crypto_hash_sha512_init(&state);
	crypto_hash_sha512_update(&state, context, sizeof(context));
	crypto_hash_sha512_update(&state, (const uint8_t *)numbers, sizeof(numbers));
	if (kind == SECRET_ADDRESS)
		crypto_hash_sha512_update(&state, secret->client.host.s6_addr,
					  sizeof(secret->client.host));
	crypto_hash_sha512_final(&state, digest);
	crypto_core_ristretto255_from_hash(generator, digest);
}

/* False for a point that is not valid, or is the identity. */
static bool multiply(const struct local_proof *proof, const uint8_t point[LOCAL_PROOF_WORD_BYTES],
		     uint8_t product[LOCAL_PROOF_WORD_BYTES])
{
	uint8_t scalar[crypto_core_ristretto255_SCALARBYTES];

	crypto_core_ristretto255_scalar_reduce(scalar, proof->seed);
	return crypto_scalarmult_ristretto255(product, scalar, point) == 0;
}

/* It could fail only for a seed of zero, and the other end then refuses the point. */
static void make_point(const struct local_proof *proof, uint8_t point[LOCAL_PROOF_WORD_BYTES])
{
	uint8_t generator[LOCAL_PROOF_WORD_BYTES];

	derive_generator(proof, generator);
	multiply(proof, generator, point);
}

static void sign(const struct local_proof *proof, const uint8_t key[LOCAL_PROOF_WORD_BYTES],
		 const struct local_reply *reply, uint8_t label,
		 uint8_t tag[LOCAL_PROOF_WORD_BYTES])
{
	crypto_auth_hmacsha256_state state;

	crypto_auth_hmacsha256_init(&state, key, LOCAL_PROOF_WORD_BYTES);
	crypto_auth_hmacsha256_update(&state, &label, sizeof(label));
	crypto_auth_hmacsha256_update(&state, (const uint8_t *)&proof->hello, sizeof(proof->hello));
	crypto_auth_hmacsha256_update(&state, reply->point, sizeof(reply->point));
	crypto_auth_hmacsha256_final(&state, tag);
}

void local_proof_begin(struct local_proof *proof)
{
	proof->hello = (struct local_hello){
		.version = VERSION,
		.kind = (uint8_t)proof->secret.kind,
		.clock_bits = proof->secret.clock & local_clock_tolerance(proof->secret.kind)};
	memcpy(proof->hello.magic, MAGIC, sizeof(proof->hello.magic));
	make_point(proof, proof->hello.point);
}

/* Once the client has sent, the lesser secrets no longer count. */
static bool takes_kind(const struct local_secret *secret, uint8_t kind)
{
	return kind == secret->kind || (secret->kind == SECRET_PORT && kind == SECRET_ADDRESS);
}

enum reason local_proof_answer(struct local_proof *proof, const struct local_hello *hello,
			       struct local_reply *reply)
{
	uint8_t key[LOCAL_PROOF_WORD_BYTES];

	if (memcmp(hello->magic, MAGIC, sizeof(hello->magic)) != 0)
		return REASON_WRONG_PROOF;
	if (hello->version != VERSION)
		return REASON_PEER_VERSION;
	if (!takes_kind(&proof->secret, hello->kind) || !multiply(proof, hello->point, key))
		return REASON_WRONG_PROOF;
	proof->hello = *hello;
	make_point(proof, reply->point);
	sign(proof, key, reply, LABEL_CLAIM, reply->tag);
	sign(proof, key, reply, LABEL_OFFER, proof->close.tag);
	return REASON_NONE;
}

enum reason local_proof_finish(struct local_proof *proof, const struct local_reply *reply)
{
	uint8_t key[LOCAL_PROOF_WORD_BYTES], expected[LOCAL_PROOF_WORD_BYTES];

	if (!multiply(proof, reply->point, key))
		return REASON_WRONG_PROOF;
	sign(proof, key, reply, LABEL_CLAIM, expected);
	if (crypto_verify_32(expected, reply->tag))
		return REASON_WRONG_PROOF;
	sign(proof, key, reply, LABEL_OFFER, proof->close.tag);
	return REASON_NONE;
}

enum reason local_proof_check(const struct local_proof *proof, const struct local_close *close)
{
	return crypto_verify_32(proof->close.tag, close->tag) ? REASON_WRONG_PROOF : REASON_NONE;
}
