/*
 * A SYN secret is the numbers by which the two ends of one TCP connection know each other when a
 * NAT gives them different addresses. All are in the client's SYN, which NAT does not alter, and
 * none costs a byte on the connection. docs/protocols/local-pairing.md says why they suffice.
 *
 *   saved SYN	The server's kernel keeps the SYN for us, if the listener asks.
 *   stamp	The client cannot see its SYN. It asks for a transmit timestamp on one of the
 *		program's sends, gets that packet back on the error queue, and counts back.
 *		So a client that has never sent has no proof.
 *
 * The program must not see a stamp, which can come late, and more than once.
 */
#pragma once

#include <stdatomic.h>

#include "base/address.h"
#include "base/lock.h"
#include "core/rules/rules.h"
#include "peer/local_proof.h"
#include "peer/packet.h"

#define SYN_SECRET_GUESSES 12

/* Zero it with the connection. Every function is safe on any thread, inside a guard. */
struct syn_secret {
	/* Each of these stands alone, and only spares the lock. */
	_Atomic uint32_t stamp_tries; /* sends that may still try for a stamp */
	_Atomic bool owns_error_queue;
	_Atomic uint64_t connected_at; /* 0 for a server */
	_Atomic unsigned guesses;      /* proofs that have not succeeded */

	struct lock lock; /* guards the rest; a leaf, which is never held across a wait */
	bool is_stopped, awaits_stamp, has_syn;
	uint32_t bytes_before, segments_before; /* what went before the stamped packet */
	struct packet syn; /* a client's has the stamped packet's destination and timestamp */
	bool has_clock;
	uint32_t clock; /* read once, since each reading may round another way */
};

/* For a socket that listens, or is about to. */
void syn_secret_listen(int listener);

/* The program saves SYNs itself. The kernel gives each only once, so we take no more. */
void syn_secret_leave_syns(void);

/* Just before the program's connect(). */
void syn_secret_connect(struct syn_secret *syn_secret, int fd);

static inline bool syn_secret_wants_send(const struct syn_secret *syn_secret)
{
	return atomic_load_explicit(&syn_secret->stamp_tries, memory_order_relaxed);
}

struct io;

/*
 * Sends the start of `io` with a stamp, if this is a good moment. It does not wait. Returns the
 * bytes sent, which may be none, or an error that the kernel reports only once.
 */
MUST_CHECK ssize_t syn_secret_send(struct syn_secret *syn_secret, int fd, struct io *io, int flags);

/* Empties the error queue of stamps. False if all that is there is the program's. */
bool syn_secret_clear_errors(struct syn_secret *syn_secret, int fd);

/* Does that for a socket that polls as POLLERR. False if it still does. */
bool syn_secret_had_only_stamps(struct syn_secret *syn_secret, int fd);

/* The program is about to use the error queue itself. */
void syn_secret_stop(struct syn_secret *syn_secret, int fd);

/*
 * What this end knows, with the key that the rule names; or why that will not do for a proof. Until
 * the client has sent, the reason is REASON_PEER_SILENT.
 */
MUST_CHECK enum reason syn_secret_tell(struct syn_secret *syn_secret, int fd, bool is_client,
				       const struct route *route, struct local_secret *secret);

/* After so many guesses, a connection takes no more. */
static inline bool syn_secret_is_spent(const struct syn_secret *syn_secret)
{
	return syn_secret->guesses >= SYN_SECRET_GUESSES;
}

/* Where packets for `peer` really go, if a stamp has shown that. `syn_secret` may be NULL. */
struct address syn_secret_destination(struct syn_secret *syn_secret, const struct address *peer);

/* Asks for a stamp on one of the next sends, unless it has one and no `doubt` of it. */
void syn_secret_ask(struct syn_secret *syn_secret, bool doubt);
