/*
 * The inside of a stream, for the files of this folder. Three objects, with three lifetimes:
 *
 *	stream	the connection: as long as the TCP socket
 *	booking	its claim on one lane: from the start of a pairing until that lane goes
 *	lease	one period on that lane (lease/lease.h)
 *
 *	stream.c    making and freeing a stream, and the calls that change it
 *	transfer.c  moving bytes, and readiness
 *	route.c     its rule, and `rspreload off`
 *	stay.c      why it is on TCP, and asking a lease to leave
 *	schedule.c  when to seek a lane
 *	reuse.c     taking a lane that an earlier connection has left
 *	booking.c   pairing, and one lease after another
 *	closing.c   the last descriptor, and exit
 *	share.c     fork;  heirs.c  other processes that may hold the socket
 */
#pragma once

#include "base/clock.h"
#include "lease/lease.h"
#include "peer/habit.h"
#include "peer/spare.h"
#include "peer/witness.h"
#include "stream/heirs.h"
#include "stream/stream.h"
#include "transport/shm/doorbell.h"

enum stage {
	STAGE_NEW, /* not connected */
	STAGE_TCP, /* on TCP, with no booking */
	STAGE_PAIRING,
	STAGE_IDLE,   /* on TCP, with a lane to return to */
	STAGE_LANE,   /* it has a lease */
	STAGE_PINNED, /* on TCP for good, with no booking */
};

/* Why it may not have a lease. */
struct stay {
	enum reason for_good;
	bool outlasts_connection; /* that reason is the socket's, and holds if it connects again */
	uint64_t suspensions;	  /* a bit for each reason that stream_resume() is to lift */
	struct heirs heirs;
	enum reason heirs_reason; /* REASON_NONE while there are none */
	enum reason setback;	  /* what ended the last pairing or lease; it forbids nothing */
};

/*
 * A lane is sought at the end of a call on TCP, once `not_before` has passed and one of the other
 * three is reached. Such calls take no lock, and a stale value only moves the moment by one call.
 */
struct schedule {
	_Atomic uint64_t at_bytes, at_time, not_before;
	_Atomic uint32_t at_calls, calls;
	uint64_t failing_since; /* 0 unless the last booking ended in a failure */
	bool had_lane;
	uint64_t young_until;	/* 0 if the rule says when to pair */
	uint64_t counted_since; /* when the count towards the first attempt began */
};

/* The search for a spare lane. */
struct reuse {
	_Atomic bool is_searching; /* relaxed would do: it only spares the locks */
	bool pays;
	unsigned receives;
	uint32_t ticket; /* of a client's open proposal, or 0 */
	habit_key habit; /* 0 if it has none */
	struct address local, peer;
};

/* Whether the socket has TCP_INQ. */
enum hint_wish {
	HINT_UNKNOWN,
	HINT_UNWANTED,
	HINT_WANTED,
};

struct booking;
struct share;
struct share_block;

/* What fork() has made of it. */
struct sharing {
	struct share *share;
	struct share_block *block;
	bool is_held; /* this process counts among the share's holders */
	unsigned fork_count;
};

/*
 * Changing a field takes both locks, rx_lock first, and reading one takes either, unless it is
 * atomic. A send or a recv on a settled lease takes only its own.
 */
struct stream {
	struct endpoint endpoint;
	struct lock rx_lock, tx_lock;
	struct lease *lease;
	struct booking *booking;
	_Atomic enum stage stage;
	_Atomic bool claimed; /* false from a fork until this process next uses it */
	_Atomic bool is_in_spawn_action;
	_Atomic enum tcp_only_option tcp_only_option;
	_Atomic uint32_t blind_sends;
	_Atomic enum hint_wish hint_wish;

	struct leg leg;
	struct witness witness; /* has its own lock */
	bool leg_is_parked; /* the leg is a descriptor of ours: the program has closed its own */
	bool is_draining;   /* closed, with a lease that exit has to wait for */
	uint64_t inode;	    /* of the socket; 0 until something needs it */
	struct wishes wishes;
	struct record *record;
	const struct route *route;

	struct stay stay;
	struct schedule schedule;
	struct reuse reuse;
	struct stall_history stalls;
	struct lane_calls lane_calls;
	struct sharing sharing;

	/* A futex, on which callers wait for a lease or a booking to end. */
	_Atomic uint32_t progress, progress_waiters;
};

static inline struct stream *stream_at(struct endpoint *endpoint)
{
	return container_of(endpoint, struct stream, endpoint);
}

static inline void stream_lock(struct stream *stream)
{
	lock_acquire(&stream->rx_lock);
	lock_acquire(&stream->tx_lock);
}

static inline void stream_unlock(struct stream *stream)
{
	lock_release(&stream->tx_lock);
	lock_release(&stream->rx_lock);
}

/* The machine of a lease that has not stopped, or NULL. */
static inline const struct machine *stream_machine(const struct stream *stream)
{
	return stream->lease && !lease_has_stopped(stream->lease) ? lease_machine(stream->lease)
								  : NULL;
}

/* Everything below needs both locks, unless it says otherwise. */

/* stream.c */

struct lease_terms stream_terms(struct stream *stream);
uint64_t stream_inode(struct stream *stream);
/* Whether `fd` names its socket. Needs no lock, and the inode to be known. */
bool stream_is_at(const struct stream *stream, int fd);

/* transfer.c. The endpoint's operations take the locks themselves. */

ssize_t stream_send(struct endpoint *endpoint, struct io *io, int flags);
ssize_t stream_recv(struct endpoint *endpoint, struct io *io, int flags);
void stream_poll(struct endpoint *endpoint, uint32_t wanted, bool arm, struct readiness *ready);

/* route.c */

void route_take_first(struct stream *stream, const struct route *route);
/* Whether a pairing that failed for this reason would fare better only under another rule. */
bool route_is_to_blame(enum reason reason);
enum reason route_reason_to_show(const struct stream *stream, enum reason otherwise);

/* stay.c */

/* REASON_NONE if nothing keeps it on TCP. */
enum reason stay_reason(const struct stream *stream);
void stay_for_good(struct stream *stream, enum reason reason);
void stay_suspend(struct stream *stream, enum reason reason);
void stay_resume(struct stream *stream, enum reason reason);
void stay_drop_lane(struct stream *stream, enum reason reason);
void stay_for_heirs(struct stream *stream, const struct heirs *heirs, enum reason reason);
/* Puts in the ledger why it is on TCP, unless it has a lease. */
void stay_show(struct stream *stream);
/* Service thread only. Lets go of the locks while it looks whether the heirs have gone. */
void stay_look_for_heirs(struct stream *stream);
void stay_announce_progress(struct stream *stream);
/* Needs no lock. Until the lease has stopped or is stranded, or the deadline. */
void stay_await_stop(struct stream *stream, uint64_t deadline);

/* schedule.c */

void schedule_first_attempt(struct stream *stream);
/* After a failure, at a moment that the peer will choose too. */
void schedule_another_attempt(struct stream *stream);
void schedule_at_next_call(struct stream *stream);
/* Its first attempt need not wait for it to be busy. */
void schedule_hurry(struct stream *stream);
bool schedule_is_young(const struct stream *stream);
void schedule_nothing(struct stream *stream);
/* FOREVER lasts until the next pause. */
void schedule_pause(struct stream *stream, uint64_t duration);
bool schedule_is_paused(const struct stream *stream);
void schedule_note_lane(struct stream *stream);
/* These need no lock, and seek a lane if it is time. */
void schedule_count_call(struct stream *stream, enum direction direction);
void schedule_consider(struct stream *stream);

/* reuse.c */

void reuse_begin(struct stream *stream, const struct address *local, const struct address *peer);
/* Takes the locks. */
void reuse_search(struct stream *stream, enum direction direction);
void reuse_end_search(struct stream *stream);
void reuse_note_close(struct stream *stream);
/* A booking that began with a pairing has ended. */
void reuse_note_pairing(struct stream *stream, bool is_parked);

/* booking.c */

/* Begins a booking and its lease at once. Lets go of the locks for a while. */
void booking_take_spare(struct stream *stream, struct spare *spare);

/* Begins a booking, or has an idle one look whether it can take a lease. */
void booking_seek(struct stream *stream);
/* These do nothing without a booking. */
void booking_wake(struct stream *stream);
void booking_end_soon(struct stream *stream, enum reason reason);
void booking_note_leg(struct stream *stream);
bool booking_is_ending(const struct stream *stream);
const struct lane *booking_lane(const struct stream *stream);
/* Whether its lane was marked for a traffic class that the socket no longer has. */
bool booking_has_stale_class(const struct stream *stream);
/* Brings the wishes up to date, before a call on the lease that advances it. */
void booking_update_wishes(struct stream *stream);
/* Advances the lease, if there is one, and acts on what that has brought about. */
void booking_advance(struct stream *stream);
/* For a forked child, which has neither the lane nor our thread. */
void booking_forget(struct stream *stream);

/* closing.c. The first two are the endpoint's operations, and take the locks themselves. */

void stream_close(struct endpoint *endpoint);
void stream_forget_fd(struct endpoint *endpoint, int fd);
/* After a close that we did not see, the leg's number may be another file's: lets go of it. */
void closing_check_leg(struct stream *stream);
/* Once the lease has stopped. */
void closing_finish(struct stream *stream);
/* Service thread only: sets a descriptor aside for a leg that must be parked. */
void closing_keep_spare(void);
void closing_forget_in_child(void);
