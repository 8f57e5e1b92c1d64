/* What the two ends of pairing over verbs share. All of it runs on the service thread. */
#pragma once

#include "peer/pairing.h"
#include "peer/verbs_proof.h"

extern const struct pairing_method verbs_offer, verbs_claim;

/*
 * Opens an id on the connection's local address and `port`, if that address and the peer's may be
 * paired. Otherwise the id stays closed.
 */
enum reason verbs_pairing_bind(struct pairing *pairing, struct verbs_id *id, uint16_t port,
			       verbs_event_fn *handle);

/* Starts a transcript with a fresh nonce of this end's. */
enum reason verbs_pairing_begin(const struct pairing *pairing, struct transcript *transcript);

/* A set-up for the connection's lane, without its callbacks. */
struct verbs_setup verbs_pairing_setup(const struct pairing *pairing);

enum reason verbs_pairing_reason(int error, enum verbs_shortage shortage);
