/*
 * Pairing finds the other end of a TCP connection and gives both ends a recoverable lane. The end
 * that connected offers, and the end that accepted claims. It runs on the service thread. An end
 * may hold a lane that its peer has given up: that lane then breaks, before any byte is on it.
 */
#pragma once

#include "base/check.h"
#include "core/rules/rules.h"
#include "core/status/reason.h"
#include "peer/local_proof.h"
#include "peer/peer.h"
#include "transport/lane.h"
#include "wait/service.h"

struct pairing_method;
struct socket_owner;
struct syn_secret;

/* One attempt. The owner zeroes it, fills in the first group, and keeps it until `done`. */
struct pairing {
	bool offers;
	bool had_lane; /* the connection has lost one, so its peer will be trying too */
	struct address local, peer; /* of the TCP connection */
	_Atomic int leg;	    /* the TCP socket; -1 from just before the program closes it */
	struct syn_secret
		*syn_secret; /* the connection's; without one, the directory is not tried */
	const struct route *route;
	lane_notify_fn *notify;
	void *owner;
	/* Gets a lane, or NULL and the reason. */
	void (*done)(struct pairing *pairing, struct lane *lane, enum reason reason);

	enum peer_way way;
	int sign; /* in the private table: tells the peer to come to the directory; or -1 */
	bool is_for_spare;	    /* on one host: the connection has closed meanwhile */
	bool fabric_is_next;	    /* the directory gets a short turn first */
	enum reason from_directory; /* how that turn ended */
	uid_t leg_user;
	ino_t leg_inode;
	int device;	     /* to which the leg is bound, or 0 */
	void *state;	     /* the method's own */
	enum reason setback; /* the reason to give at the deadline; a method may refine it */
	struct job job;	     /* runs the method's step: post it, or have it watch a descriptor */
	struct link link;
	uint64_t deadline, backoff;
	struct lane *lane; /* these two are the result, until `done` has it */
	enum reason outcome;

	/* What a success has settled, and another connection must share to take the lane. */
	bool knows_user;
	uid_t user;
	int socket_class;
	struct local_key key; /* zeros but in the directory */
};

/*
 * On a thread of the program's, under any lock of a stream: takes a hold on our thread, and makes
 * the descriptors that must be in the program's table. Or gives the reason why not.
 */
MUST_CHECK enum reason pairing_hold(const struct pairing *pairing);

/* Service thread only, under such a hold that lasts until `done`, which may run before these
 * return. */
void pairing_start(struct pairing *pairing);
void pairing_cancel(struct pairing *pairing, enum reason reason);

/* Whether others are waiting for their turn already. Any thread may ask. */
bool pairing_would_wait(const struct pairing *pairing);

/*
 * The connection has closed. Pairing can take longer than one that pays, so its lane may still be
 * made, for later connections alone. False if that cannot be, and the attempt is to be cancelled.
 */
MUST_CHECK bool pairing_go_on_for_spare(struct pairing *pairing);

/* The rest is for the methods. */

struct pairing_method {
	/* Runs when the attempt is admitted, and then whenever its job does. */
	void (*step)(struct pairing *pairing);
	/* Releases what `state` still holds. Runs once, on success too; `state` may be NULL. */
	void (*release)(struct pairing *pairing, enum reason outcome);
	bool is_private; /* its steps run in the private table (private_table.h) */
};

extern const struct pairing_method namespace_pairing, directory_pairing, verbs_pairing;

struct peer *pairing_peer(const struct pairing *pairing);

/* Who owns the other TCP socket: see tcp_socket_owner(). */
MUST_CHECK int pairing_find_owner(const struct pairing *pairing, struct socket_owner *owner);

void pairing_succeed(struct pairing *pairing, struct lane *lane);
void pairing_fail(struct pairing *pairing, enum reason reason);

/* Whether the directory could serve, if the peer has it too. */
bool pairing_has_directory(const struct pairing *pairing);

/* Releases the method, and starts afresh the other way. */
void pairing_turn(struct pairing *pairing, enum peer_way way);

/* Runs the step again after a back-off, unless the deadline comes first. */
void pairing_retry(struct pairing *pairing);

/* The reason that fits a negative error number from a system call. */
enum reason pairing_reason_for(int error);
