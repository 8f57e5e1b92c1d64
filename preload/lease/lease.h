/*
 * A lease is one period of a connection on a lane. It puts the switch machine between the leg and
 * what any rsocket does over a lane (rsocket/flow.h). It is made and destroyed whole.
 *
 * The connection has a lock for each direction. Every call here needs both, unless it says
 * otherwise. A lease that has stopped still answers, from the leg, until it is destroyed.
 */
#pragma once

#include "base/check.h"
#include "core/status/table.h"
#include "lease/machine.h"
#include "wait/endpoint.h"
#include "wait/service.h"

/* Calls that have moved bytes on a lane. Each is counted under its direction's lock. */
struct lane_calls {
	uint64_t sends, receives;
};

/* What a lease borrows from its connection, which outlives it. */
struct lease_terms {
	struct endpoint *endpoint;
	struct leg *leg;
	const struct requests *requests;
	struct record *record;
	struct lane_calls *calls;

	/* Posted or timed for when the lease has to be advanced, and at each step of its end. */
	struct job *job;
	uint64_t stalled_at;   /* when an earlier lease ended for stale bytes, or 0 */
	bool has_fixed_buffer; /* the rule sizes the lane, and SO_SNDBUF does not */
	bool is_brief;	       /* likely to be over before our thread need watch its leg */
};

struct lease;

/* NULL without memory. Nothing is told to the peer before the first lease_advance(). */
MUST_CHECK struct lease *lease_create(const struct lease_terms *terms, struct lane *lane);

/* Once it has stopped, or in a forked child. The lane stays, and so does the job's time. */
void lease_destroy(struct lease *lease);

/* Acts on the requests, the lane and the leg, and on the timers that have run out. */
void lease_advance(struct lease *lease);

/* The requests have changed: no call is to pass the machine by until it has run. */
void lease_unsettle(struct lease *lease);

/* For questions alone. */
const struct machine *lease_machine(const struct lease *lease);
bool lease_has_stopped(const struct lease *lease);

void lease_reset(struct lease *lease, enum reason reason);

/* These need only their direction's lock, and give LEASE_UNSETTLED if the call needs both. */
#define LEASE_UNSETTLED (-EINPROGRESS)
ssize_t lease_send_settled(struct lease *lease, struct io *io, int flags);
ssize_t lease_recv_settled(struct lease *lease, struct io *io, int flags);
ssize_t lease_unread_settled(struct lease *lease);

/* The receive lock if input is wanted, and else either. False if the call needs both. */
bool lease_poll_settled(struct lease *lease, uint32_t wanted, bool arm, struct readiness *ready);

/*
 * With the send lock, after a send. A reader that handed over just before the bytes came does not
 * know of them, so if this is true the lease must advance before the send returns.
 */
bool lease_has_news(const struct lease *lease);

/* As the endpoint's operations. */
ssize_t lease_send(struct lease *lease, struct io *io, int flags);
ssize_t lease_recv(struct lease *lease, struct io *io, int flags);
void lease_poll(struct lease *lease, uint32_t wanted, bool arm, struct readiness *ready);

/* Whether sends are refused only until the lease has left, where TCP would have room. */
bool lease_holds_sends_back(const struct lease *lease);

/* What FIONREAD gives. */
size_t lease_unread(struct lease *lease);

/* With either lock: whether this end has to see to it that bytes on the lane do not grow stale. */
bool lease_has_waiting_bytes(struct lease *lease);

/* Call it each FRESH_PERIOD while that is so. If bytes are stale, the lease leaves. */
void lease_check_age(struct lease *lease, bool reads_others);

/* Things that the program can see, and that edge-triggered waiters must be told of. */
void lease_note_lack_of_room(struct lease *lease);
void lease_note_shutdown(struct lease *lease);

/* After a change of SO_SNDBUF, which sizes the lane too. */
void lease_resize(struct lease *lease);

/* These bracket a change of the leg's descriptor. */
void lease_unwatch_leg(struct lease *lease);
void lease_watch_leg(struct lease *lease);

/* For an orphaned machine: the bytes that nobody can resend, and whether a reset follows them. */
struct last_bytes {
	char *bytes;
	size_t size;
	bool was_reset;
	int error; /* that the program has yet to get, or 0 */
};

/* The second takes them out of the lease, which then ends. */
size_t lease_last_bytes_size(const struct lease *lease);
void lease_take_last_bytes(struct lease *lease, struct last_bytes *into);
