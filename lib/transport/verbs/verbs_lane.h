/*
 * Lanes over verbs, and how they are set up. Nothing here waits. Calls return 0 or a negative error
 * number unless they say otherwise. A forked child must forget all of these objects, lanes
 * included, without a call on them.
 *
 * To bind, open an id in RDMA_PS_TCP (channel.h), then use rdma_set_option(), rdma_bind_addr() and
 * rdma_get_local_addr() on it. To listen, call rdma_listen(); the id's handler answers each
 * RDMA_CM_EVENT_CONNECT_REQUEST with verbs_accept(), or leaves it to be rejected.
 */
#pragma once

#include <sys/socket.h>

#include "transport/lane.h"
#include "transport/verbs/channel.h"
#include "transport/verbs/wire.h"
#include "wait/service.h"

/* Sizes are brought into the range that the device and the wire allow. 0 means the default. */
struct verbs_settings {
	uint32_t send_queue, recv_queue; /* entries */
	uint32_t inline_bytes;
	uint32_t send_buffer, recv_buffer; /* bytes; for a recoverable lane, what it may grow to */
	uint32_t iomap_entries;		   /* mappings that the peer may publish; none by default */
	bool recoverable;		   /* both ends must agree */
	/* The connecting end's marks both directions. 0 leaves it to the peer and the device. */
	uint8_t traffic_class;
	enum ibv_mtu mtu; /* at most this */
};

/* The private data that follows the wire's own: this much fits a request over IP. */
#define VERBS_REQUEST_EXTRA_BYTES 16
#define VERBS_REPLY_EXTRA_BYTES 128

/* Who is at each end of a lane, as the devices see it. On iWARP, by address and port. */
struct verbs_ends {
	struct verbs_end {
		union ibv_gid gid;
		uint32_t queue_pair;
		uint8_t hello[WIRE_HELLO_BYTES];
	} active, passive;
};

/* Sets up one lane. The owner zeroes it, fills in the first group, and keeps it until `done`. */
struct verbs_setup {
	struct verbs_settings settings; /* replaced by the sizes in force */
	uint64_t timeout;		/* nanoseconds, or FOREVER; -ETIMEDOUT follows */
	uint64_t patience; /* a path that answers nothing for this long breaks the lane; or 0 */
	const void *route; /* RDMA_ROUTE's records, or NULL; kept until `done` */
	size_t route_bytes;
	lane_notify_fn *notify; /* may be NULL; may run just before `done` */
	void *owner;
	/* Gets a lane, or NULL and an error: -ECONNREFUSED, -EHOSTUNREACH, -ENODEV and so on. */
	void (*done)(struct verbs_setup *setup, struct lane *lane, int error);
	/* Optional: fills in `extra` just before it is sent. `ends` lacks only a reply's part. */
	void (*compose)(struct verbs_setup *setup);
	uint8_t extra[VERBS_REPLY_EXTRA_BYTES]; /* after a connect, the reply's or rejection's */

	/* Valid in `done`. `local` is also valid once verbs_connect() has returned 0. */
	struct sockaddr_storage local, peer;
	struct verbs_ends ends;
	enum verbs_shortage {
		VERBS_SHORT_OF_NOTHING,
		VERBS_SHORT_OF_QUEUES,
		VERBS_SHORT_OF_LOCKED_MEMORY,
	} shortage; /* what an error was about, where its number does not tell */

	struct verbs_id id;
	struct verbs_lane *lane;
	struct job timer;
};

/*
 * These three are for the service thread. `done` runs later, on that thread, and only after a
 * result of 0. `bound` is an id to connect from, or NULL; it is left closed, whatever the result.
 * Addresses are AF_INET, AF_INET6 or AF_IB.
 */
int verbs_connect(struct verbs_setup *setup, struct verbs_id *bound,
		  const struct sockaddr *destination);
int verbs_accept(struct verbs_setup *setup, const struct rdma_cm_event *request);
/* `done` does not run. Does nothing to a set-up that is over, or never began. */
void verbs_cancel(struct verbs_setup *setup);

/* Reads a request without answering it: all that it tells of `ends`, and its `extra`. */
int verbs_read_request(const struct rdma_cm_event *request, struct verbs_ends *ends,
		       uint8_t extra[VERBS_REQUEST_EXTRA_BYTES]);

/* The rest is for any thread, with one of the owner's locks held (lane.h). */

/* Recoverable lanes: one message each way, beside the stream. Its arrival is LANE_EVENT_NEWS. */
void verbs_lane_greet(struct lane *lane, const uint8_t greeting[WIRE_GREETING_BYTES]);
bool verbs_lane_greeting(struct lane *lane, uint8_t greeting[WIRE_GREETING_BYTES]);

/*
 * Recoverable lanes, before any byte or greeting: tries a small packet, and then one of the full
 * size each way. The peer's process has no part in it. Each step forward is LANE_EVENT_NEWS.
 */
enum verbs_trial {
	VERBS_TRIAL_UNANSWERED,
	VERBS_TRIAL_SMALL_PASSED,
	VERBS_TRIAL_PASSED,
};

void verbs_lane_begin_trial(struct lane *lane);
enum verbs_trial verbs_lane_trial(struct lane *lane);

/* Service thread only. Breaks it and frees its queues at once. Its bytes stay readable. */
void verbs_lane_leave_device(struct lane *lane);

/* The iomap calls need the owner's send lock. */

/*
 * Registers the program's buffer. With `remote`, the peer may write it at `offset`, and learns so
 * before any later byte of the stream; otherwise it is a source from which verbs_lane_write() need
 * not copy. An offset of -1 means the buffer's address. Returns the offset; -ENOMEM if the peer's
 * table is full.
 */
int64_t verbs_lane_map(struct lane *lane, void *buffer, size_t size, bool remote, int64_t offset);

/* -EINVAL unless the same buffer and size are mapped. */
int verbs_lane_unmap(struct lane *lane, void *buffer, size_t size);

/*
 * Writes into the peer's mapping at `offset`: a count, -EAGAIN (wait for POLLOUT), -EPIPE, or
 * -EINVAL if no mapping covers the offset. If the buffer is `lent` and mapped, the device reads a
 * large write in place, until verbs_lane_writing() is false; its turning false raises
 * LANE_EVENT_IO.
 */
ssize_t verbs_lane_write(struct lane *lane, const void *buffer, size_t size, uint64_t offset,
			 bool lent);
bool verbs_lane_writing(struct lane *lane);
