/*
 * A peer is what this process has learnt of another end from earlier pairings: of a server, known
 * by its address and port, or of the clients at one address. Behind a NAT that may be many
 * processes, so what is learnt only steers pairing, and never stands in for a connection's proof.
 *
 * Service thread only. A forked child keeps what its parent knew.
 */
#pragma once

#include "base/address.h"
#include "core/status/reason.h"

/* Where two ends meet. */
enum peer_way {
	WAY_NAMESPACE, /* at an abstract socket of their network namespace */
	WAY_DIRECTORY, /* in the directory that they share */
	WAY_FABRIC,    /* at an RDMA port */
	WAY_COUNT,
};

struct peer;

/* Valid until the next call. A peer that is not asked about for 30 s, or crowded out, is new. */
struct peer *peer_at(const struct address *address, bool is_server);

/* How an attempt ended: REASON_NONE once the peer has proved who it is. */
void peer_learn(struct peer *peer, enum peer_way way, enum reason outcome);

/* Whether it has proved itself that way within the last `duration`, and is not silent. */
bool peer_has_paired(const struct peer *peer, enum peer_way way, uint64_t duration);

/* Whether it has lately been silent that way, often enough to rule out a lost packet. */
bool peer_is_silent(const struct peer *peer, enum peer_way way);

/* The user who last proved to have its end of a connection, on this host. */
void peer_learn_user(struct peer *peer, uid_t user);
bool peer_had_user(const struct peer *peer, uid_t user);

/* Whether its last answer was in another version of the protocol. */
bool peer_has_other_version(const struct peer *peer);

/* What kind of interface leads to a peer. */
enum peer_link {
	LINK_UNKNOWN, /* or loopback */
	LINK_VIRTUAL, /* one that joins containers, though other hosts may lie beyond it */
	LINK_TO_OTHER_HOSTS,
};

/* `destination` is where its packets go, after any NAT in this network namespace. */
enum peer_link peer_link(struct peer *peer, struct address destination);
