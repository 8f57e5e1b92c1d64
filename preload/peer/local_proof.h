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

#include "base/address.h"
#include "base/check.h"
#include "core/status/reason.h"

#define LOCAL_PROOF_SEED_BYTES 64
#define LOCAL_PROOF_WORD_BYTES 32
#define LOCAL_NAME_BYTES sizeof("offer-s0000")

/* Which members count, besides the clock. */
enum secret_kind {
	SECRET_SEQUENCE = 1, /* the sequence number and the label: the client has sent */
	SECRET_PORT,	     /* the client's port */
	SECRET_ADDRESS,	     /* its address and port; a claim for SECRET_PORT takes this too */
};

/*
 * By how many ticks, since a thread can be held up on its way into connect(). It is also the mask
 * of the bits that the hello shows, to which the claim rounds its own. A lesser secret spares
 * fewer.
 */
static inline uint32_t local_clock_tolerance(enum secret_kind kind)
{
	return kind == SECRET_SEQUENCE ? 255 : 31;
}

/* What the client's SYN held. */
struct local_secret {
	enum secret_kind kind;
	uint32_t sequence, label;
	uint32_t clock; /* its timestamp; the offer's may be too low */
	struct address client;
};

struct local_hello {
	uint8_t magic[4], version, kind, clock_bits, reserved;
	uint8_t point[LOCAL_PROOF_WORD_BYTES];
};

struct local_reply {
	uint8_t point[LOCAL_PROOF_WORD_BYTES], tag[LOCAL_PROOF_WORD_BYTES];
};

struct local_close {
	uint8_t tag[LOCAL_PROOF_WORD_BYTES];
};

/* One exchange. The caller fills in the first group. */
struct local_proof {
	struct local_secret secret;
	uint64_t device, inode;		      /* of the offer's file, which a relay cannot share */
	uint8_t seed[LOCAL_PROOF_SEED_BYTES]; /* random, and used once */

	struct local_hello hello;
	struct local_close close;
};

/* The offer's name in the directory. It gives away part of the secret, and the rest suffices. */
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
