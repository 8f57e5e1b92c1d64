/*
 * A lane is a reliable byte stream each way, over verbs or shared memory, with a few notes beside
 * it. Nothing here waits, and nothing trusts the peer: one that breaks the protocol breaks its
 * lane.
 *
 * A recoverable lane keeps each byte until the peer has consumed it, and lives through epochs. Each
 * note is told at most once in an epoch. Byte positions run on from one epoch to the next.
 *
 * Threads: the owner serialises send, kept, trim and end-of-stream notes with one lock, and recv
 * with another. It holds at least one of the two for every other call but destroy, so those can run
 * beside a send or a recv, and beside each other.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>

#include "base/io.h"
#include "transport/fabric.h"

/* A note is heard after every byte and note that went before it. */
enum lane_note {
	LANE_NOTE_END,	  /* nothing more will be sent */
	LANE_NOTE_CLOSED, /* nor read. On a recoverable lane: its connection has no more use for it
			   */
	/* The rest need a recoverable lane. */
	LANE_NOTE_READY,   /* the reader watches the lane */
	LANE_NOTE_SWITCH,  /* the offset on the TCP leg at which the writer stopped */
	LANE_NOTE_REACHED, /* the reader has read up to that offset */
	LANE_NOTE_LEAVE,   /* this end goes back to the leg */
	LANE_NOTE_FOLLOW,  /* so does this one, having heard LEAVE */
	LANE_NOTE_RESEND,  /* the position on the lane from which the leg repeats it */
	LANE_NOTE_RENEW,   /* the last note of an epoch: this end is ready for the next */
	LANE_NOTE_HELLO,   /* this epoch serves no connection, and its bytes are our own */
	LANE_NOTE_RESENT,  /* lossless lanes: the kernel has taken all the kept bytes */
	LANE_NOTE_COUNT,
};

static inline bool lane_note_has_value(enum lane_note note)
{
	return note == LANE_NOTE_SWITCH || note == LANE_NOTE_RESEND;
}

/* News is a set of bits, which within an epoch only gains members. */
#define LANE_HEARD(note) (1U << (note))
#define LANE_ENDED (LANE_HEARD(LANE_NOTE_END) | LANE_HEARD(LANE_NOTE_CLOSED))
/* Nothing more can arrive or be sent. What had arrived, notes too, stays readable. */
#define LANE_BROKEN (1U << 16)
/* It works, but could not get the memory to buffer as much as TCP would. */
#define LANE_CRAMPED (1U << 17)

enum lane_transport {
	LANE_SHM,
	LANE_VERBS,
};

struct lane_status {
	uint32_t news;	       /* read first, so the counts cover all that went before a note */
	bool writable;	       /* a send would take a useful amount; filled only for POLLOUT */
	uint64_t arrived;      /* bytes received since the start */
	uint64_t consumed;     /* of those, bytes that recv has taken */
	uint64_t unread_since; /* clock_now() when the oldest unread byte came; 0 if not known */
};

enum lane_event {
	LANE_EVENT_IO,	 /* bytes or room */
	LANE_EVENT_NEWS, /* news or delivery, and perhaps bytes or room too */
	LANE_EVENT_TRIM, /* it holds memory that trim could return once it is idle */
};

/* Runs on any thread, under the transport's locks and perhaps the owner's: it may only wake. */
typedef void lane_notify_fn(void *owner, enum lane_event event);

struct lane;

struct lane_ops {
	enum lane_transport transport;
	const char *name;
	/* What is sent or told has reached the peer at once, and outlives the sender's process. */
	bool is_lossless;
	/* Takes what it can deliver unaided: a count, -EAGAIN, or -EPIPE if broken. */
	ssize_t (*send)(struct lane *lane, struct io *io);
	/* A count or -EAGAIN, whatever the news. Honours MSG_PEEK and MSG_TRUNC. */
	ssize_t (*recv)(struct lane *lane, struct io *io, int flags);
	/* These two report what is known, with no system call and no look at the device. */
	uint32_t (*news)(struct lane *lane);
	/* With `arm`, the next note, and the next change to `wanted` (POLLIN, POLLOUT), notify. */
	void (*status)(struct lane *lane, uint32_t wanted, bool arm, struct lane_status *status);
	/* Takes in everything that has reached this host. send and recv do so before -EAGAIN. */
	void (*refresh)(struct lane *lane);
	/* Never fails: a note that cannot go yet is queued. */
	void (*tell)(struct lane *lane, enum lane_note note, uint64_t value);
	/* The value of a note that has been heard. */
	uint64_t (*heard)(struct lane *lane, enum lane_note note);
	/* Whether all notes told, and the bytes before them, reached the peer. Turning true is
	 * news. */
	bool (*delivered)(struct lane *lane);
	/* Bytes sent since the start, and how many of them the peer is known to have consumed. */
	void (*sent)(struct lane *lane, uint64_t *sent, uint64_t *released);
	/*
	 * Recoverable lanes, broken or not: the next run of sent bytes from `from`. Before the
	 * released position it may hold later bytes of this lane instead, but never other memory.
	 */
	struct iovec (*kept)(struct lane *lane, uint64_t from);
	/* Makes all that recv has consumed count as released at the peer, once it is delivered. */
	void (*report)(struct lane *lane);
	/* With both locks, once RENEW is told and heard: forgets the notes and the unread bytes. */
	void (*renew)(struct lane *lane);
	/* Limits what it keeps unconsumed to `bytes`, as far as the transport can. */
	void (*limit)(struct lane *lane, size_t bytes);
	/*
	 * Whether the peer has consumed nothing while most of the limit was sent. NULL for a lane
	 * whose writer learns only late what has been consumed.
	 */
	bool (*is_unattended)(struct lane *lane);
	/* Returns idle memory to the system. False if it should be asked again later. */
	bool (*trim)(struct lane *lane);
	/* Probes the peer this often, in nanoseconds, if the lane can break in silence. */
	void (*keep_alive)(struct lane *lane, uint64_t interval);
	/* Lanes that use a device: where their packets go. */
	struct fabric (*fabric)(const struct lane *lane);
	/* Sends later notifications to another owner. None reaches the old one after it returns. */
	void (*hand_over)(struct lane *lane, lane_notify_fn *notify, void *owner);
	/* Breaks the lane on purpose, and lets the peer know if that is possible. */
	void (*abandon)(struct lane *lane);
	/* Service thread only. No notification runs after it. */
	void (*destroy)(struct lane *lane);
};

/* A lane keeps a hold on the service thread from its creation until destroy. */
struct lane {
	const struct lane_ops *ops;
	/* Given at creation. */
	lane_notify_fn *notify;
	void *owner;

	/* The last send woke a reader that was waiting for it. Relaxed: it only spares a timer. */
	_Atomic bool woke_reader;
};

static inline void lane_drop_unread(struct lane *lane)
{
	struct iovec nowhere = {.iov_len = UINT32_MAX};
	struct io io = {.part = &nowhere, .parts = 1, .left = nowhere.iov_len};

	lane->ops->recv(lane, &io, MSG_TRUNC);
}
