#include "peer/local_proof.h"

#include <endian.h>
#include <sodium/crypto_auth_hmacsha256.h>
#include <sodium/crypto_core_ristretto255.h>
#include <sodium/crypto_hash_sha512.h>
#include <sodium/crypto_scalarmult_ristretto255.h>
#include <sodium/crypto_shorthash_siphash24.h>
#include <sodium/crypto_verify_32.h>
#include <stdio.h>
#include <string.h>

#define MAGIC "rsdp"
#define VERSION 2

/* The name shows half of the sequence number, and the hello the timestamp's low bits. */
#define SEQUENCE_BITS 16
#define CLOCK_BITS 24
#define IDENTIFICATION_BITS 16
#define FLOW_LABEL_BITS 20
/* Milliseconds. A timestamp so near the uptime has no random offset: tcp_timestamps is 2. */
#define NEAR_UPTIME (1U << 24)

enum label {
	LABEL_CLAIM = 1,
	LABEL_OFFER = 2,
	LABEL_KEY = 3,
};

_Static_assert(LOCAL_PROOF_SEED_BYTES == crypto_core_ristretto255_NONREDUCEDSCALARBYTES, "");
_Static_assert(LOCAL_PROOF_WORD_BYTES == crypto_core_ristretto255_BYTES, "");
_Static_assert(LOCAL_PROOF_WORD_BYTES == crypto_auth_hmacsha256_BYTES, "");
_Static_assert(LOCAL_PROOF_WORD_BYTES == crypto_auth_hmacsha256_KEYBYTES, "");
_Static_assert(sizeof(struct local_key) == crypto_shorthash_siphash24_KEYBYTES, "");

unsigned local_secret_bits(const struct local_secret *secret, uint32_t uptime)
{
	bool hides_clock = secret->clock && uptime - secret->clock >= NEAR_UPTIME;
	unsigned label = secret->is_v4 ? IDENTIFICATION_BITS : secret->label ? FLOW_LABEL_BITS : 0;

	return SEQUENCE_BITS + (hides_clock ? CLOCK_BITS : 0) + label;
}

/* The sequence number's low bits are the hardest to guess, so they stay hidden. */
uint16_t local_secret_number(const struct local_secret *secret)
{
	return (uint16_t)(secret->sequence >> SEQUENCE_BITS);
}

void local_proof_name(const struct local_secret *secret, char name[LOCAL_NAME_BYTES])
{
	(void)snprintf(name, LOCAL_NAME_BYTES, "offer-s%04x", local_secret_number(secret));
}

/* The client's clock, at either end. */
static uint32_t round_clock(const struct local_secret *secret, uint8_t clock_bits)
{
	return secret->clock - ((secret->clock - clock_bits) & LOCAL_CLOCK_TOLERANCE);
}

/* Both ends run on one kernel, so numbers are in its byte order. */
static void derive_generator(const struct local_proof *proof,
			     uint8_t generator[LOCAL_PROOF_WORD_BYTES])
{
	static const uint8_t context[] = "rspreload local pairing";
	const struct local_secret *secret = &proof->secret;
	uint8_t digest[crypto_hash_sha512_BYTES];
	const uint64_t numbers[] = {
		proof->device,	  proof->inode,	 round_clock(secret, proof->hello.clock_bits),
		secret->sequence, secret->label,
	};
	crypto_hash_sha512_state state;

	crypto_hash_sha512_init(&state);
	crypto_hash_sha512_update(&state, context, sizeof(context));
	crypto_hash_sha512_update(&state, (const uint8_t *)numbers, sizeof(numbers));
	crypto_hash_sha512_update(&state, secret->key, sizeof(secret->key));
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

static void conclude(struct local_proof *proof, const uint8_t key[LOCAL_PROOF_WORD_BYTES],
		     const struct local_reply *reply)
{
	uint8_t tag[LOCAL_PROOF_WORD_BYTES];

	sign(proof, key, reply, LABEL_OFFER, proof->close.tag);
	sign(proof, key, reply, LABEL_KEY, tag);
	memcpy(&proof->key, tag, sizeof(proof->key));
}

void local_proof_begin(struct local_proof *proof)
{
	proof->hello = (struct local_hello){
		.version = VERSION, .clock_bits = proof->secret.clock & LOCAL_CLOCK_TOLERANCE};
	memcpy(proof->hello.magic, MAGIC, sizeof(proof->hello.magic));
	make_point(proof, proof->hello.point);
}

enum reason local_proof_answer(struct local_proof *proof, const struct local_hello *hello,
			       struct local_reply *reply)
{
	uint8_t key[LOCAL_PROOF_WORD_BYTES];

	if (memcmp(hello->magic, MAGIC, sizeof(hello->magic)) != 0)
		return REASON_WRONG_PROOF;
	if (hello->version != VERSION)
		return REASON_PEER_VERSION;
	if (!multiply(proof, hello->point, key))
		return REASON_WRONG_PROOF;
	proof->hello = *hello;
	make_point(proof, reply->point);
	sign(proof, key, reply, LABEL_CLAIM, reply->tag);
	conclude(proof, key, reply);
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
	conclude(proof, key, reply);
	return REASON_NONE;
}

enum reason local_proof_check(const struct local_proof *proof, const struct local_close *close)
{
	return crypto_verify_32(proof->close.tag, close->tag) ? REASON_WRONG_PROOF : REASON_NONE;
}

uint64_t local_key_sign(const struct local_key *key, const void *bytes, size_t size)
{
	uint64_t tag;

	crypto_shorthash_siphash24((uint8_t *)&tag, bytes, size, key->bytes);
	return le64toh(tag);
}

uint64_t local_key_tag(const struct local_key *key, const struct local_secret *secret,
		       uint8_t clock_bits, bool is_clients)
{
	const uint32_t numbers[] = {is_clients, round_clock(secret, clock_bits), secret->sequence,
				    secret->label};

	return local_key_sign(key, numbers, sizeof(numbers));
}
