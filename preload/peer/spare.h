/*
 * Lanes outlive connections. A lane whose connection has closed is kept for a while as a spare. A
 * later connection between the same two processes takes it, with no pairing and no thread switch.
 *
 * A client cannot know which of a server's workers will accept, nor a worker which process has
 * connected. So two such processes, partners, keep one control lane for short messages:
 *
 *	client	proposes its new connection to each worker that it knows
 *	worker	finds the proposal for what it has accepted, and claims a spare
 *	client	collects the claim at one of its next calls
 *
 * Nobody is woken for a message. In one network namespace, each end then checks that its partner's
 * user owns the other TCP socket, as pairing does. Between containers, each message shows that its
 * sender knows the SYN secret. Between hosts, the lane has proved the key and both hosts.
 *
 * Call these inside a guard, and outside signal handlers.
 */
#pragma once

#include "base/check.h"
#include "peer/pairing.h"

struct spare;

/* A connection, as its own end sees it. */
struct ends {
	bool is_client;
	struct address local, peer;
	const struct route *route;
	int leg;
	struct syn_secret *syn_secret;
};

/*
 * Service thread only. Takes a lane on which CLOSED was told or heard, and no lease is left.
 * `spare` is what the lane was taken as, or NULL if `pairing` made it.
 */
void spare_keep(struct spare *spare, struct lane *lane, const struct pairing *pairing);

/* Service thread only: the lane that was taken as `spare` has been destroyed. NULL does nothing. */
void spare_discard(struct spare *spare);

/* Whether a lane that came of this pairing may serve other connections. */
bool spare_can_come_of(const struct pairing *pairing);

/* Whether this process has a partner at all. Takes no lock. */
bool spares_exist(void);

/*
 * For a client. Returns a ticket for the next two, or 0 if there is nobody to propose to. Between
 * containers it has to send first, and gets SPARE_LATER until then.
 */
#define SPARE_LATER UINT32_MAX
MUST_CHECK uint32_t spare_propose(const struct ends *ends);
MUST_CHECK struct spare *spare_collect(const struct ends *ends, uint32_t ticket);
void spare_withdraw(const struct ends *ends, uint32_t ticket);

/* For a server. */
MUST_CHECK struct spare *spare_claim(const struct ends *ends);

/* A spare that has been taken has this lane, at the start of an epoch. */
struct lane *spare_lane(const struct spare *spare);
/* The traffic class of the socket for which a verbs lane was made. */
int spare_class(const struct spare *spare);

/* Has one that was taken, and cannot be used after all, destroyed. */
void spare_give_up(struct spare *spare);

/* Destroys them all, so that none holds our thread or a device. Call it with no lock held. */
void spares_drop(void);
