/* What the two ends of pairing over verbs share. All of it runs on the service thread. */
#pragma once

#include "peer/pairing.h"
#include "peer/verbs_proof.h"

extern const struct pairing_method verbs_offer, verbs_claim;

/* One claim and its answer, at either end. The set-up's owner is the pairing. */
struct verbs_try {
	struct verbs_setup setup;
	struct transcript transcript;
	struct lane *lane; /* connected, and not yet proved */
};

void verbs_try_end(struct verbs_try *try);
void verbs_try_succeed(struct verbs_try *try);

/*
 * Opens an id on one of this host's addresses, or the wildcard, if the connection's two ends may
 * be paired. Otherwise the id stays closed.
 */
enum reason verbs_pairing_bind(struct pairing *pairing, struct verbs_id *id,
			       const struct address *address, verbs_event_fn *handle);

/*
 * REASON_ENCRYPTED if IPsec or a tunnel carries the connection, and its rule forbids cleartext.
 * Another reason if that cannot be told now. A new policy shows once the leg has sent a packet.
 * This one is for any thread, outside signal handlers, and costs about 15 system calls.
 */
enum reason verbs_check_encryption(int leg, const struct route *route);

/* Starts a transcript with a fresh nonce of this end's. */
enum reason verbs_pairing_begin(const struct pairing *pairing, struct transcript *transcript);

/* A set-up for the connection's lane, whose news runs the pairing's step. */
struct verbs_setup verbs_pairing_setup(struct pairing *pairing);

/* The traffic class that this end would like. */
struct class_preference verbs_pairing_class(const struct pairing *pairing);

enum reason verbs_pairing_reason(int error, enum verbs_shortage shortage);
