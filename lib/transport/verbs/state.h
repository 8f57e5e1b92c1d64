/*
 * The inside of a verbs lane.
 *
 *	setup.c    the exchange with the connection manager
 *	life.c     resources: making them, growing, breaking, releasing
 *	post.c     work requests, and room in the send queue
 *	send.c     our bytes and notes, and what the peer says about them
 *	receive.c  the peer's bytes and notes, and the credits and buffers that we grant
 *	path.c     whether the path between the devices works
 *	aside.c    calls that may wait long
 *	iomap.c    writes into the program's own memory
 *	lane.c     completions, and the operations that join the two directions
 *
 * Whoever changes the state calls verbs_settle(), which posts what has become possible and wakes
 * the owner. Whatever allocates is left to the service thread, so that a signal handler can send
 * and receive. Lock order: `resources_lock`, the completion queue's, `lock`, `doorbell_lock`.
 */
#pragma once

#include "base/lock.h"
#include "transport/verbs/device.h"
#include "transport/verbs/ring.h"
#include "transport/verbs/verbs_lane.h"

#define SLOT_COUNT 8
#define MARK_COUNT 16
#define CHAIN_LENGTH 4
/* A large send's short piece, the ends of two rings and their growth split it into this many. */
#define MOST_PIECES 4
/* A power of two, with room for the notes of two epochs and for each other signal. */
#define SIGNAL_QUEUE_LENGTH 32
#define PAYLOAD_BYTES WIRE_GREETING_BYTES
/* A recoverable lane's rings start at this size where locked memory is short. */
#define LEAST_RING_BYTES (8 * 1024U)

/* How far things had got at some request. Its completion frees everything up to there. */
struct mark {
	uint64_t requests, stream, bounce;
};

struct request {
	struct ibv_send_wr public;
	struct ibv_sge part;
	uint32_t message; /* on iWARP */
};

/*
 * What small sends may use with no further check, and their requests, filled in but for the size.
 * Whatever else takes from the send queue sets `sends` to 0.
 */
struct allowance {
	uint32_t sends, bytes;
	struct request requests[2]; /* the write, and on iWARP its message */
};

/* A message that waits for the send queue, and the part of the mailbox that goes with it. */
struct signal {
	uint32_t message;
	uint8_t offset, size;
};

struct send_queue {
	struct request chain[CHAIN_LENGTH]; /* for the next doorbell */
	uint32_t chained;
	uint64_t requests;
	uint32_t reserved;	       /* works: one while a send copies without the lock */
	struct mark marks[MARK_COUNT]; /* of the signalled requests that are outstanding */
	uint32_t marks_made, marks_done;
	struct mark signalled, done;
	struct area staging; /* for small payloads, if the device cannot take them inline */
};

/* One of the peer's buffers, for the stream up to `end`. */
struct target {
	uint64_t origin; /* the address that position 0 would have */
	uint64_t end;
	uint32_t key;
};

/* Stream positions: released <= sent <= granted. */
struct outbound {
	struct ring ring;
	uint64_t released; /* consumed by the peer; on a plain lane, just sent */
	uint64_t sent, granted;
	size_t window;		  /* the most room that there has been */
	size_t refused;		  /* what the last send left over */
	uint16_t messages, limit; /* the peer's credit */
	uint16_t withheld;	  /* credits that are never used */
	bool lacked;		  /* the owner waits for room */

	struct target targets[SLOT_COUNT];
	uint32_t targets_taken, targets_filled, next_slot;

	uint32_t told;		     /* LANE_HEARD() bits */
	struct wire_mailbox mailbox; /* what is written to the peer's */
	struct signal signals[SIGNAL_QUEUE_LENGTH];
	uint8_t signals_queued, signals_posted;
	uint64_t last_note_request;
	uint64_t confirming_request; /* on iWARP, the latest read that was to show delivery */
	bool awaits_delivery;
};

/* Stream positions: reported <= consumed <= arrived <= granted. */
struct inbound {
	struct ring ring;
	/* Release and acquire, for recv and status, which take no lock. */
	_Atomic uint64_t arrived;
	_Atomic uint64_t filled_at; /* relaxed: `arrived` or the news publishes it */
	/*
	 * recv stores `consumed` and loads `attend_at`; a holder of the lock does the reverse. Both
	 * are sequentially consistent, so one of the two sees that something is due to the peer.
	 */
	_Atomic uint64_t consumed, attend_at;
	/* Only ever exchanged, which orders an arming with the arrivals before and after it. */
	_Atomic bool armed;
	uint64_t reported, granted;

	uint64_t grants, grant_ends[SLOT_COUNT];
	uint16_t credits;		     /* the first limit */
	uint16_t messages, limit, announced; /* the limit rises as receives are posted again */
	uint32_t unposted, repost_batch;
	uint32_t next_completed, next_posted; /* indices into `messages` of the lane */

	uint64_t note_values[LANE_NOTE_COUNT];
	uint32_t next_epochs_news; /* notes that came after RENEW */
	bool greeted;
	uint8_t greeting[WIRE_GREETING_BYTES];
};

struct iomap {
	struct list mappings; /* changed under both of the lane's locks */
	uint32_t unpublished;
	struct region bounce; /* a ring, for writes that are copied */
	uint64_t bounced;
	uint64_t in_place_request; /* the device reads the program's memory until this completes */
	bool blocked;		   /* a write waits for a completion */
};

/* Numbers here count the requests of the send queue. */
struct trial {
	uint64_t small, last;
};

struct watch {
	struct job job;
	uint64_t interval;
	bool rests;	 /* until the next request */
	uint64_t probed; /* up to the last probe */
	uint64_t done;	 /* at the last look */
	unsigned misses; /* looks in a row that saw no progress */
};

/* Requests to post as soon as the send queue has room. */
enum pending {
	PENDING_PROBE = 1,
	PENDING_REPORT = 2,
	PENDING_CONFIRM = 4, /* a probe whose answer shows that the notes have arrived */
};

/* While `call` is set, the lane keeps its id and queue pair. */
struct aside {
	int (*call)(struct verbs_lane *lane);
	int result;
	struct job job;
	struct link link;
};

struct verbs_lane {
	struct lane base;
	/* Guards all that is not atomic, constant or marked otherwise. */
	struct lock lock;
	bool started; /* the peer's hello is known */
	bool failing; /* nothing more is posted */
	bool ended;   /* nothing more can arrive */
	/* Written under the lock with release, after what it vouches for; read with acquire. */
	_Atomic uint32_t news;
	uint32_t events; /* bits of enum lane_event that verbs_settle() is to raise */
	uint32_t pending;
	const char *failure; /* why it is failing, for the log */

	struct verbs_settings settings;
	uint32_t first_ring; /* bytes each way, on a recoverable lane */
	bool passive, iwarp;
	struct wire_hello peer;
	/*
	 * Keeps posts in order, and `qp` alive. A small send rings with this alone, since a
	 * software device's doorbell is a system call, and whoever takes completions needs `lock`.
	 */
	struct lock doorbell_lock;
	struct ibv_qp *qp;
	struct allowance allowance;
	struct send_queue queue;
	struct outbound out;
	struct inbound in;
	struct iomap iomap;
	struct trial trial;
	struct watch watch;
	struct fabric fabric;

	/* The peer can write all of `memory`, so nothing is read from it twice. */
	struct region memory;
	volatile struct wire_buffer *slots;
	volatile void *table; /* mappings or a mailbox */
	/* One for each receive. Those that come before the start wait here. */
	volatile uint32_t *messages;
	char *probed_byte; /* where a probe reads to */

	_Atomic uint64_t probe_interval; /* a stale one mistimes a single probe */

	/* Keeps `qp`, `domain` and registrations alive while another thread uses them. */
	struct lock resources_lock;
	struct ibv_pd *domain;

	/* For the service thread. */
	struct device_share share;
	struct rdma_cm_id *cm;
	struct verbs_setup *setup; /* until the start */
	struct rdma_conn_param hello;
	uint8_t private_data[WIRE_IP_HEADER_BYTES + WIRE_HELLO_BYTES + VERBS_REPLY_EXTRA_BYTES];
	struct aside aside;
	bool is_destroyed;  /* and waits for a call aside */
	struct verbs_id id; /* holds `cm` once the set-up is over */
	struct job chores, probe, late_confirmation;
};

static inline size_t size_max(size_t a, size_t b)
{
	return a > b ? a : b;
}

static inline struct verbs_lane *verbs_lane_of(struct lane *lane)
{
	return container_of(lane, struct verbs_lane, base);
}

static inline uint32_t verbs_news(struct verbs_lane *lane)
{
	return atomic_load_explicit(&lane->news, memory_order_acquire);
}

static inline void verbs_raise(struct verbs_lane *lane, enum lane_event event)
{
	lane->events |= 1U << event;
}

static inline void verbs_add_news(struct verbs_lane *lane, uint32_t news)
{
	atomic_fetch_or_explicit(&lane->news, news, memory_order_release);
	verbs_raise(lane, LANE_EVENT_NEWS);
}

/* life.c. These run on the service thread, unless they say otherwise. */

/* Gives the set-up a lane with its queue pair, memory and receives. */
int verbs_lane_create(struct verbs_setup *setup, bool passive);
void verbs_lane_destroy(struct lane *base);
/* The `chores` job: growing, and releasing a lane that is failing. */
void verbs_do_chores(struct job *job);
/* Handles the connection manager's events after the set-up. */
void verbs_lane_event(struct verbs_id *id, const struct rdma_cm_event *event);
/* Any thread, without the lock. Stops the queue pair and takes in the rest: LANE_BROKEN. */
void verbs_lane_abandon(struct lane *base);
/* Any thread, with the lock. Posts no more, and has the service thread break and release it. */
void verbs_fail(struct verbs_lane *lane, const char *why);
void verbs_fail_unlocked(struct verbs_lane *lane, const char *why);
/* With `resources_lock`, or on the service thread. */
int verbs_region_open(struct verbs_lane *lane, struct region *region, size_t size, int access);
int verbs_region_register(struct verbs_lane *lane, struct region *region, int access);
void verbs_region_deregister(struct region *region);
void verbs_region_unmap(struct region *region);

/* setup.c and aside.c, for the service thread too. */

void verbs_give_up(struct verbs_setup *setup, int error);
/* The call's error ends a set-up. After the start, the lane's chores follow it. */
void verbs_call_aside(struct verbs_lane *lane, int (*call)(struct verbs_lane *lane));

/* lane.c */

/* The memory that a lane with these settings needs, and how it is divided. */
size_t verbs_memory_size(const struct verbs_lane *lane);
void verbs_lay_out(struct verbs_lane *lane);
void verbs_describe(const struct verbs_lane *lane, struct wire_hello *hello);
void verbs_start(struct verbs_lane *lane, const struct wire_hello *peer);
void verbs_complete(struct device_share *share, const struct ibv_wc *completions, int count);
void verbs_post_soon(struct verbs_lane *lane, enum pending what);

/* Everything from here on needs the lock, but for the lane's operations. */

void verbs_settle(struct verbs_lane *lane);

/* post.c */

/* A write to the peer's memory, which may be empty, and then a message unless that is 0. */
struct work {
	const void *bytes;
	uint32_t size;
	uint32_t local_key;
	uint64_t address;
	uint32_t remote_key;
	uint32_t message;
	bool signalled;
	bool reads;	  /* from the peer instead, with no message */
	bool awaits_next; /* shares its doorbell, or waits for verbs_flush() */
};

/* On iWARP a work is two requests. */
static inline bool verbs_can_post_many(const struct verbs_lane *lane, uint32_t works)
{
	const struct send_queue *queue = &lane->queue;

	works += queue->reserved;
	return queue->requests - queue->done.requests + 2ULL * works <= lane->settings.send_queue &&
	       queue->marks_made - queue->marks_done + works <= MARK_COUNT && !lane->failing;
}

static inline bool verbs_can_post(const struct verbs_lane *lane)
{
	return verbs_can_post_many(lane, 1);
}

void verbs_post(struct verbs_lane *lane, const struct work *work);
void verbs_flush(struct verbs_lane *lane);
/* Fills in the allowance's requests from `work`, and returns how many such need no completion. */
uint32_t verbs_prepare_small(struct verbs_lane *lane, const struct work *work);
/* Posts them, for the next `size` bytes of the ring. It releases the lock. */
void verbs_post_small(struct verbs_lane *lane, uint32_t size, uint32_t message);
/* Writes up to PAYLOAD_BYTES from anywhere, at an offset from the peer's first slot. */
void verbs_post_control(struct verbs_lane *lane, uint32_t message, const void *payload,
			uint32_t size, uint64_t offset, bool signalled);

static inline uint64_t verbs_peer_table_offset(const struct verbs_lane *lane)
{
	return (uint64_t)lane->peer.slots.length * sizeof(struct wire_buffer);
}

static inline bool verbs_peer_swaps(const struct verbs_lane *lane)
{
	return lane->peer.big_endian != WIRE_HOST_IS_BIG_ENDIAN;
}

/* send.c. The calls that take the peer's word return false if it breaks the protocol. */

ssize_t verbs_send(struct lane *base, struct io *io);
void verbs_tell(struct lane *base, enum lane_note note, uint64_t value);
struct iovec verbs_kept(struct lane *base, uint64_t from);
bool verbs_is_writable(const struct verbs_lane *lane);
/* Has the owner woken when there is room, and the rings grown if they are too small. */
void verbs_await_room(struct verbs_lane *lane);
void verbs_queue_signal(struct verbs_lane *lane, struct signal signal);
void verbs_post_signals(struct verbs_lane *lane);
void verbs_take_send_completion(struct verbs_lane *lane);
bool verbs_take_target(struct verbs_lane *lane, struct wire_buffer buffer);
bool verbs_take_slot(struct verbs_lane *lane);
bool verbs_take_consumed(struct verbs_lane *lane, uint32_t low_bits);

/* receive.c */

ssize_t verbs_recv(struct lane *base, struct io *io, int flags);
void verbs_take_receive_completion(struct verbs_lane *lane, const struct ibv_wc *completion);
void verbs_take_early_messages(struct verbs_lane *lane);
/* Posts the `unposted` receives: 0 or a negative error number. */
int verbs_post_receives(struct verbs_lane *lane);
void verbs_post_grants(struct verbs_lane *lane);
/* Writes `consumed` to the peer's mailbox, with no message. */
void verbs_post_consumed(struct verbs_lane *lane, bool signalled);

/* path.c */

static inline bool verbs_probes_by_reading(const struct verbs_lane *lane)
{
	return lane->iwarp && (lane->settings.recoverable || lane->peer.readable);
}

void verbs_post_probe(struct verbs_lane *lane);
void verbs_watch_begin(struct verbs_lane *lane);
/* Without the lock. A `patience` of 0 leaves the path unwatched. */
void verbs_watch_init(struct verbs_lane *lane, uint64_t patience);

/* iomap.c */

void verbs_post_mappings(struct verbs_lane *lane);
/* With `resources_lock` alone. */
void verbs_iomap_deregister(struct verbs_lane *lane);
void verbs_iomap_free(struct verbs_lane *lane);
