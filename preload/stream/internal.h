/*
 * The inside of a stream, for the files of this folder. Three objects, with three lifetimes:
 *
 *	stream	  the connection: as long as the TCP socket
 *	lane job  what our thread does for it: from the start of a pairing until that lane goes
 *	lease	  one period on that lane (lease/lease.h)
 */
#pragma once

#include "core/policy.h"
#include "lease/lease.h"
#include "peer/history.h"
#include "peer/spare.h"
#include "peer/syn_secret.h"
#include "stream/search.h"
#include "stream/stream.h"

enum stage {
	STAGE_NEW, /* not connected */
	STAGE_TCP, /* on TCP, with no lane job */
	STAGE_PAIRING,
	STAGE_IDLE,   /* on TCP, with a lane to return to */
	STAGE_LANE,   /* it has a lease */
	STAGE_PINNED, /* on TCP for good, with no lane job */
};

/* Why it may not have a lease. */
struct fallback {
	enum reason for_good;
	bool outlasts_connection; /* that reason is the socket's, and holds if it connects again */
	uint64_t suspensions;	  /* a bit for each reason that fallback_resume() is to lift */
	_Atomic uint64_t leaving_since; /* the lease; 0 while it runs. It stands alone */
	enum reason setback; /* what ended the last pairing or lease; it forbids nothing */
};

/*
 * A lane is sought at the end of a call on TCP, once both `not_before`s have passed and one `at`
 * is reached. Such calls take no lock, and a stale value only moves the moment by one call.
 */
struct schedule {
	_Atomic uint64_t at_bytes, at_time, not_before;
	_Atomic uint32_t at_calls, not_before_calls;
	_Atomic uint32_t calls, receives; /* on TCP, that have moved bytes */
	uint64_t failing_since;		  /* 0 unless the last lane job ended in a failure */
	bool had_lane;
	uint64_t young_until;	/* 0 if the rule says when to pair */
	uint64_t counted_since; /* when the count towards the first attempt began */

	/* About its leases. */
	uint64_t leased_at, stalled_at;
	struct usage usage_before; /* of lanes, when the last began */
	unsigned unpaid;	   /* in a row, that ended before they had paid */
};

/* The search for a spare lane. */
struct reuse {
	_Atomic bool is_searching; /* relaxed would do: it only spares the locks */
	bool pays;
	bool has_history;
	uint32_t ticket; /* of a client's open proposal, SPARE_LATER, or 0 */
	struct address local, peer;
};

/* Whether the socket has TCP_INQ. */
enum hint_state {
	HINT_UNKNOWN,
	HINT_UNWANTED,
	HINT_WANTED,
};

/* Other processes that may hold the socket. */
struct holders {
	bool were_sought;   /* and found, since the connection became busy */
	enum reason reason; /* REASON_NONE while there are none */
	struct suspects suspects;
	struct shared_counts *counts; /* or NULL */
	unsigned known_edits;	      /* of those counted there */
	struct count_block *block;
	bool has_uncounted;
};

/* What shows that a reader would find bytes on the lane. The last two are about one lease. */
struct evidence {
	_Atomic bool has_read; /* through us, since the last lease; it stands alone */
	bool waits_here;
	unsigned empty_reads;
};

/* Its place with the timer for stale bytes, whose lock guards changes of the first three. */
struct freshness {
	struct link link;
	_Atomic bool is_listed, is_steady;
	uint64_t checked_at;	 /* service thread only */
	struct lane_calls calls; /* at that time */
	uint64_t moved_at[2];	 /* by direction, under its lock: about when bytes last moved */
};

/*
 * Changing a field takes both locks, rx_lock first, and reading one takes either, unless it is
 * atomic. A send or a recv on a settled lease takes only its own.
 */
struct stream {
	struct endpoint endpoint;
	struct lock rx_lock, tx_lock;
	struct lease *lease;
	struct lane_job *lane_job;
	_Atomic enum stage stage;
	_Atomic bool is_in_spawn_action;
	_Atomic enum tcp_only_option tcp_only_option;
	_Atomic uint32_t plain_sends;
	_Atomic enum hint_state hint_state;

	struct leg leg;
	struct syn_secret syn_secret; /* has its own lock */
	bool leg_is_ours; /* the leg is a descriptor of ours: the program has closed its own */
	bool is_draining; /* closed, with a lease that exit has to wait for */
	uint64_t inode;	  /* of the socket; 0 until something needs it */
	struct requests requests;
	struct record *record;
	const struct route *route;

	struct fallback fallback;
	struct schedule schedule;
	struct reuse reuse;
	struct lane_calls lane_calls;
	struct evidence evidence;
	struct freshness freshness;
	struct holders holders;
	struct tap tap;	      /* filled in at the first call that is captured */
	int syn_count;	      /* the program's TCP_SYNCNT, during a lease */
	unsigned fork_number; /* of the last fork that counted it */

	/* A futex, on which callers wait for a lease or a lane job to end. */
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

static inline bool stream_is_orphaned(const struct stream *stream)
{
	return stream_machine(stream) && machine_is_orphaned(stream_machine(stream));
}

/* Everything below needs both locks, unless it says otherwise. */

/* stream.c */

struct lease_terms stream_terms(struct stream *stream);
uint64_t stream_inode(struct stream *stream);
struct usage stream_lane_usage(const struct stream *stream);

/* 0 if `fd` is not open. Needs no lock. */
uint64_t inode_of(int fd);

/* For a forked child, which has neither the lane nor the other threads. Needs no lock. */
void stream_restart_in_child(struct stream *stream, int fd);

/* transfer.c. The endpoint's operations take the locks themselves. */

ssize_t stream_send(struct endpoint *endpoint, struct io *io, int flags);
ssize_t stream_recv(struct endpoint *endpoint, struct io *io, int flags);
void stream_poll(struct endpoint *endpoint, uint32_t wanted, bool arm, struct readiness *ready);

/* route.c */

void route_take_first(struct stream *stream, const struct route *route);
/* Whether a pairing that failed for this reason would fare better only under another rule. */
bool route_is_to_blame(enum reason reason);
enum reason route_reason_to_show(const struct stream *stream, enum reason otherwise);

/* fallback.c */

/* REASON_NONE if nothing keeps it on TCP. */
enum reason fallback_reason(const struct stream *stream);
void fallback_for_good(struct stream *stream, enum reason reason);
void fallback_suspend(struct stream *stream, enum reason reason);
void fallback_resume(struct stream *stream, enum reason reason);
void fallback_drop_lane(struct stream *stream, enum reason reason);

/* Only asks a lease, if there is one, to leave. */
void fallback_leave(struct stream *stream, enum reason reason, bool hands_over);
/* Puts in the status table why it is on TCP, unless it has a lease. */
void fallback_show(struct stream *stream);
/* For these, the program goes on reading through us, and so can read what the lane still has. */
bool fallback_still_reads_through_us(enum reason reason);

/* hand_over.c */

void stream_announce_progress(struct stream *stream);
/* Lets go of the locks to wait out a round trip of leaving, during which nothing can be sent. */
void stream_await_sends(struct stream *stream);

/* These need no lock, and wait: until the lease has stopped; or gone, with its unread bytes. */
void stream_await_stop(struct stream *stream);
void stream_forsake(struct stream *stream);

/* holders.c */
void holders_add(struct stream *stream, struct suspects suspects, enum reason reason);
bool fork_is_under_way(void);

/* Service thread only. Forgets the others if they have gone, letting go of the locks to look. */
void holders_look(struct stream *stream);

/* This process has closed the socket; and its stream is being freed. */
void holders_let_go(struct stream *stream);
void holders_forget(struct stream *stream);

/* passing.c. Before another process uses `fd`, whatever it is. Needs no lock, and may wait. */
void passing_announce(int fd);

/* Goes back to TCP for good if some process has announced that. Returns TCP_SYNCNT. */
int passing_check(struct stream *stream);
void passing_begin_lease(struct stream *stream);
void passing_end_lease(struct stream *stream);

/* stand_in.c. Replaces the leg of an orphaned lease, which then ends. Takes the locks. */
void stand_in_install(struct stream *stream);

/* freshness.c */

/* With either lock: watches the stream or not, as its lane's bytes need. */
void freshness_review(struct stream *stream);

/* These need no lock. A stream is watched only while it has a lane job. */
void freshness_watch(struct stream *stream);
void freshness_unwatch(struct stream *stream);
void freshness_forget_in_child(void);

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
void schedule_note_lease(struct stream *stream);
void schedule_note_lease_end(struct stream *stream, enum reason reason);
/* These need no lock, and seek a lane if it is time. */
void schedule_count_call(struct stream *stream, enum direction direction);
void schedule_consider(struct stream *stream);

/* reuse.c */

void reuse_begin(struct stream *stream, const struct address *local, const struct address *peer);
/* Takes the locks. */
void reuse_search(struct stream *stream);
/* 0 if it has none. */
history_key reuse_history(const struct stream *stream);
void reuse_end_search(struct stream *stream);
void reuse_note_close(struct stream *stream);
/* A lane job that began with a pairing has ended. */
void reuse_note_pairing(struct stream *stream, bool became_spare);

/* lane_job.c */

/* Begins a job and its lease at once. Lets go of the locks for a while. */
void lane_job_take_spare(struct stream *stream, struct spare *spare);

/* Begins a job, or has an idle one look whether it can take a lease. */
void lane_job_seek(struct stream *stream);
/* These do nothing without a job. */
void lane_job_wake(struct stream *stream);
void lane_job_end_soon(struct stream *stream, enum reason reason);
void lane_job_note_leg(struct stream *stream);
bool lane_job_is_ending(const struct stream *stream);
const struct lane *lane_job_lane(const struct stream *stream);
/* Whether its lane was marked for a traffic class that the socket no longer has. */
bool lane_job_has_stale_class(const struct stream *stream);
/* Brings the requests up to date, before a call on the lease that advances it. */
void lane_job_update_requests(struct stream *stream);
/* Advances the lease, if there is one, and acts on what that has brought about. */
void lane_job_advance(struct stream *stream);
/* For a forked child, which has neither the lane nor our thread. */
void lane_job_forget(struct stream *stream);

/* closing.c. The first two are the endpoint's operations, and take the locks themselves. */

void stream_close(struct endpoint *endpoint);
void stream_forget_fd(struct endpoint *endpoint, int fd);
/* After a close that we did not see, the leg's number may be another file's: lets go of it. */
void closing_check_leg(struct stream *stream);
/* Once the lease has stopped. */
void closing_finish(struct stream *stream);
/* On a thread of the program's, with a hold on ours. */
void closing_prepare(void);
void closing_forget_in_child(void);
