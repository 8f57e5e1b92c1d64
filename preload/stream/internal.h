/* The inside of a stream, for the files of this folder. */
#pragma once

#include "base/clock.h"
#include "core/status/ledger.h"
#include "lease/machine.h"
#include "peer/pairing.h"
#include "stream/stream.h"
#include "transport/shm/doorbell.h"

/* How long a call waits for a hand-back before it resets the connection. */
#define HAND_BACK_LIMIT (4 * SECOND)

enum stage {
	STAGE_NEW,	/* not connected */
	STAGE_COUNTING, /* on TCP, and not yet worth a lane */
	STAGE_PAIRING,
	STAGE_LANE,
	STAGE_PINNED, /* on TCP for good */
};

struct share;
struct share_block;

/*
 * Changing a field takes both locks, rx_lock first, and reading one takes either, unless it is
 * atomic. A send or a recv on a settled lane takes only its own.
 */
struct stream {
	struct endpoint endpoint;
	struct lock rx_lock, tx_lock;
	/* The lane carries the direction, and the machine has nothing to do until there is news. */
	bool rx_settled, tx_settled;
	struct machine machine;
	struct record *record;

	_Atomic enum stage stage;
	_Atomic bool claimed; /* false from a fork until this process next uses it */
	_Atomic bool has_tcp_only_option;
	_Atomic uint32_t blind_sends;
	_Atomic uint32_t progress; /* a futex, for those who wait for a hand-back */
	_Atomic uint32_t pin_waiters;
	_Atomic bool starved; /* a sender has found no room, and has not been told of any since */
	_Atomic uint64_t output_edges;
	_Atomic uint32_t low_water_edges;

	/* Whether it is worth a lane. */
	const struct route *route;
	_Atomic uint32_t calls;
	_Atomic uint64_t pair_at_bytes;
	_Atomic uint32_t pair_at_calls;
	_Atomic uint64_t pair_after;
	struct pairing pairing;

	/* From STAGE_PAIRING through STAGE_LANE the job has a reference and a service hold. */
	struct job job;
	bool is_pairing;  /* service thread only */
	struct bell bell; /* for relatives who want it back */
	bool is_watched;  /* every wait that begins now looks at the lane */
	uint32_t watched_events;
	bool leg_is_parked; /* the leg is a descriptor of ours: the program has closed its own */
	bool stopped;	    /* the machine has finished, and the job has yet to destroy the lane */
	bool draining;
	uint64_t give_up_at;
	uint64_t inode;

	/* Once a second while needed: trimming, and finding a stalled writer. */
	_Atomic uint64_t tick_at;
	_Atomic bool wants_trim;
	uint64_t stall_mark;

	struct share *share; /* with the processes that fork() has made */
	struct share_block *share_block;
	bool holds_share;
	unsigned fork_count;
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

static inline bool stream_is_running(const struct stream *stream)
{
	return stream->machine.lane && !stream->stopped;
}

static inline void stream_count_on_leg(_Atomic uint64_t *total, _Atomic uint64_t *shown,
				       size_t bytes)
{
	if (bytes)
		atomic_store_explicit(shown, atomic_fetch_add(total, bytes) + bytes,
				      memory_order_relaxed);
}

/* stream.c. With both locks. */
void stream_stay_on_tcp(struct stream *stream, enum reason reason);
/* After a close that we did not see, the leg's number may be another file's: lets go of it. */
void stream_check_leg(struct stream *stream);

/* start.c */
void stream_plan_pairing(struct stream *stream);
void stream_consider_pairing(struct stream *stream);
void stream_run_pairing_job(struct stream *stream);
/* With both locks, once its lane is destroyed. True if it may pair again. */
bool stream_start_afresh(struct stream *stream);

/* drive.c */
void stream_run_job(struct job *job);
void stream_notify(void *owner, enum lane_event event);
void stream_tick_later(struct stream *stream);
void streams_forget_draining(void);
/* These need both locks. */
void stream_advance(struct stream *stream);
void stream_move_leg(struct stream *stream, int fd);
void stream_close_lane(struct stream *stream, bool exiting);
/* This needs neither. False at the deadline. */
bool stream_await_hand_back(struct stream *stream, uint64_t deadline);

/* transfer.c */
ssize_t stream_send(struct endpoint *endpoint, struct io *io, int flags);
ssize_t stream_recv(struct endpoint *endpoint, struct io *io, int flags);

/* readiness.c */
void stream_poll(struct endpoint *endpoint, uint32_t wanted, bool arm, struct readiness *ready);
