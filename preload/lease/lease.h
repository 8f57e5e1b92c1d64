/*
 * A lease is one period of a connection on a lane: the switch machine, its timers, and the calls
 * that move bytes and report readiness meanwhile. It is made and destroyed whole.
 *
 * The connection has a lock for each direction. Every call here needs both, unless it says
 * otherwise. A lease that has stopped still answers, from the leg, until it is destroyed.
 */
#pragma once

#include "base/check.h"
#include "core/status/ledger.h"
#include "lease/machine.h"
#include "wait/endpoint.h"
#include "wait/service.h"

/* What earlier leases of a connection have taught about a reader that does not read. */
struct stall_history {
	unsigned count;	 /* leases that ended for that, close together */
	uint64_t latest; /* when the last did */
	uint64_t pause;	 /* how long the connection had better stay on TCP after it */
};

/* Calls that have moved bytes on a lane. Each is counted under its direction's lock. */
struct lane_calls {
	uint64_t sends, receives;
};

/* What a lease borrows from its connection, which outlives it. */
struct lease_terms {
	struct endpoint *endpoint;
	struct leg *leg;
	const struct wishes *wishes;
	struct record *record;
	struct stall_history *stalls;
	struct lane_calls *calls;
	/*
	 * Posted when the lease has to be advanced, and when it is released, stranded or stopped.
	 */
	struct job *job;
	bool has_fixed_buffer; /* the rule sizes the lane, and SO_SNDBUF does not */
	bool is_brief;	       /* likely to be over before our thread need watch its leg */
};

struct lease;

/* NULL without memory. Nothing is told to the peer before the first lease_advance(). */
MUST_CHECK struct lease *lease_create(const struct lease_terms *terms, struct lane *lane);

/* Service thread only, once it has stopped. The lane stays. */
void lease_destroy(struct lease *lease);

/* For a forked child, which has neither the lane nor the timers. */
void lease_forget(struct lease *lease);

/* Acts on the wishes, the lane and the leg, and on the timers that have run out. */
void lease_advance(struct lease *lease);

/* The wishes have changed: no call is to pass the machine by until it has run. */
void lease_unsettle(struct lease *lease);

/* For questions alone. */
const struct machine *lease_machine(const struct lease *lease);
bool lease_has_stopped(const struct lease *lease);

void lease_reset(struct lease *lease, enum reason reason);

/* These need only their direction's lock, and give LEASE_UNSETTLED if the call needs both. */
#define LEASE_UNSETTLED (-EINPROGRESS)
ssize_t lease_send_settled(struct lease *lease, struct io *io);
ssize_t lease_recv_settled(struct lease *lease, struct io *io, int flags);
ssize_t lease_unread_settled(struct lease *lease);
/* The receive lock if input is wanted, and else either. False if the call needs both. */
bool lease_poll_settled(struct lease *lease, uint32_t wanted, bool arm, struct readiness *ready);

/*
 * With the send lock, after a send. A reader that handed over just before the bytes came knows of
 * no debt, so if this is true the lease must advance before the program is told that they were
 * sent.
 */
bool lease_has_news(const struct lease *lease);

/* As the endpoint's operations. */
ssize_t lease_send(struct lease *lease, struct io *io, int flags);
ssize_t lease_recv(struct lease *lease, struct io *io, int flags);
void lease_poll(struct lease *lease, uint32_t wanted, bool arm, struct readiness *ready);

/* What FIONREAD gives. */
size_t lease_unread(struct lease *lease);

/* Things that the program can see, and that edge-triggered waiters must be told of. */
void lease_note_input_edge(struct lease *lease);
void lease_note_output_edge(struct lease *lease);
void lease_note_shutdown(struct lease *lease);

/* These bracket a change of SO_SNDBUF, which sizes the lane too. */
void lease_prepare_resize(struct lease *lease);
void lease_finish_resize(struct lease *lease);

/* These bracket a change of the leg's descriptor. */
void lease_unwatch_leg(struct lease *lease);
void lease_watch_leg(struct lease *lease);

/* For a stranded machine: the bytes that nobody can resend, and whether a reset follows them. */
struct remainder {
	char *bytes;
	size_t size;
	bool is_cut;
};

/* `fd` names the leg. The bytes stay unread until the last of these. */
size_t lease_remainder_size(const struct lease *lease, int fd);
void lease_copy_remainder(const struct lease *lease, int fd, struct remainder *into);
void lease_drop_remainder(struct lease *lease);
