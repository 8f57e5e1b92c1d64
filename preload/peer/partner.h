/* The inside of spare lanes: partner.c keeps them, and spare.c hands them out. */
#pragma once

#include "base/lock.h"
#include "peer/spare.h"
#include "transport/shm/socket_owner.h"

#define PROPOSAL_COUNT 256

/* What must be the same for a lane to serve another connection. */
struct spare_key {
	bool is_client;
	struct address server, client; /* the client's port is 0 */
	const struct route *route;
	enum peer_way way;
	uid_t user;	   /* the partner's, on one host */
	int traffic_class; /* between hosts */
};

/* Little-endian. A proposal of ticket 0 is a withdrawal. */
struct message {
	uint32_t ticket;
	uint32_t value; /* a proposal's: the connection's number, and clock bits; a claim's: a
			   spare's */
	uint64_t tag;	/* between containers: local_key_tag() */
};

/* Another process. */
struct partner {
	struct link link;
	uint64_t id;	/* ours for it, never used again */
	uint64_t token; /* its own for itself; only tells apart the processes of one key */
	struct spare_key key;
	struct spare *control;
	struct list spares; /* the last was kept last */
	uint64_t useful_at;
	struct message proposals[PROPOSAL_COUNT]; /* at a server, in host order, by number */
};

struct spare {
	struct link link;
	struct lane *lane;
	struct spare_key key;
	uint64_t partner_id; /* 0 until the two ends have introduced themselves on it */
	uint32_t number;     /* the client's name for it */
	uint32_t ticket;     /* at a client: it has been claimed for this proposal */
	uint64_t tag;	     /* and with this */
	struct local_key proof_key;
	uint64_t kept_at;
	enum {
		NEW_SILENT,
		NEW_GREETING,
		NEW_HAS_SPOKEN
	} introduction;
};

extern struct partners {
	/* Guards every partner and kept spare, and serves as the owner's lock of their lanes. */
	struct lock lock;
	struct list all, given_up;
	bool has_owner_socket;
	int owner_socket;     /* for sock_diag, since making one costs more than the question */
	_Atomic size_t count; /* of `all`; relaxed, since it only spares the lock */
} partners;

/* The rest need the lock. */

/* A control lane that does not take a whole message is given up. */
bool partner_send(struct partner *partner, struct message message);

/* The user who has the connection's other socket. 0 or a negative error number. */
int partners_find_owner(const struct ends *ends, struct socket_owner *owner);

/* Takes in the messages on its control lane. */
void partner_receive(struct partner *partner);

/* Starts the lane's next epoch, if the partner has let go of the last. */
MUST_CHECK bool spare_renew(struct spare *spare);

/* Has a kept spare destroyed. */
void spare_spoil(struct spare *spare);

/* In spare.c: whether a client still waits for a claim with this ticket. */
bool spare_is_awaited(uint32_t ticket);
