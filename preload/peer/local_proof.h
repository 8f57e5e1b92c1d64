/*
 * The messages by which two ends that meet in the directory prove that they hold one connection.
 * Pure functions, which take any input.
 *
 *	offer: hello	->
 *			<-	claim: reply
 *	offer: close	->
 *
 * The secret is too short for a MAC, which a stranger could take home and try every value on. So it
 * chooses the generator of a Diffie-Hellman exchange, and each exchange tests just one guess.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/check.h"
#include "core/status/reason.h"

#define LOCAL_PROOF_SEED_BYTES 64
#define LOCAL_PROOF_WORD_BYTES 32
#define LOCAL_NAME_BYTES sizeof("offer-s0000")

/* The floor: with fewer bits hidden from a stranger, and no key, a connection stays on TCP. */
#define LOCAL_FEWEST_BITS 32

/*
 * By how many ticks the offer's clock may be too low, since a thread can be held up on its way into
 * connect(). It is also the mask of the bits that the hello shows, to which the claim rounds.
 */
#define LOCAL_CLOCK_TOLERANCE 255

/* What the client's SYN held, and the key that the rule names, or zeros. */
struct local_secret {
	bool is_v4;
	uint32_t sequence, label;
	uint32_t clock; /* its timestamp, or 0 */
	uint8_t key[LOCAL_PROOF_WORD_BYTES];
};

/* How many bits of the SYN stay hidden. `uptime` is the monotonic clock, in milliseconds. */
unsigned local_secret_bits(const struct local_secret *secret, uint32_t uptime);

struct local_hello {
	uint8_t magic[4], version, clock_bits, reserved[2];
	uint8_t point[LOCAL_PROOF_WORD_BYTES];
};

struct local_reply {
	uint8_t point[LOCAL_PROOF_WORD_BYTES], tag[LOCAL_PROOF_WORD_BYTES];
};

struct local_close {
	uint8_t tag[LOCAL_PROOF_WORD_BYTES];
};

/* What an exchange leaves its two ends with, for spare lanes. No relay can share it. */
struct local_key {
	uint8_t bytes[16];
};

/* One exchange. The caller fills in the first group. */
struct local_proof {
	struct local_secret secret;
	uint64_t device, inode;		      /* of the offer's file, which a relay cannot share */
	uint8_t seed[LOCAL_PROOF_SEED_BYTES]; /* random, and used once */

	struct local_hello hello;
	struct local_close close;
	struct local_key key;
};

/* The part of the secret that names the connection. It is given away, and the rest suffices. */
uint16_t local_secret_number(const struct local_secret *secret);

/* The offer's name in the directory, which shows that number. */
void local_proof_name(const struct local_secret *secret, char name[LOCAL_NAME_BYTES]);

/* These three are the steps in turn. The last two give REASON_NONE if their message is good. */
void local_proof_begin(struct local_proof *proof);
MUST_CHECK enum reason local_proof_answer(struct local_proof *proof,
					  const struct local_hello *hello,
					  struct local_reply *reply);
MUST_CHECK enum reason local_proof_finish(struct local_proof *proof,
					  const struct local_reply *reply);

/* For the claim, after its answer. */
MUST_CHECK enum reason local_proof_check(const struct local_proof *proof,
					 const struct local_close *close);

uint64_t local_key_sign(const struct local_key *key, const void *bytes, size_t size);

/*
 * Shows a peer that has passed an exchange that this end holds another connection too. It is cheap,
 * but that peer can try guesses on it, so a server shows its own only in answer to a right one.
 */
uint64_t local_key_tag(const struct local_key *key, const struct local_secret *secret,
		       uint8_t clock_bits, bool is_clients);
