/*
 * What the lanes on one device share: a completion channel, which is a source, and completion
 * queues. Each lane reserves an entry for every request that it can have outstanding, so no queue
 * can overrun. All of it is released with the last reservation.
 */
#pragma once

#include <pthread.h>
#include <rdma/rdma_cma.h>

#include "base/list.h"

struct device_queue;

/* A lane's part in a queue. A request's wr_id is this address, plus DEVICE_SEND_TAG for a send. */
struct device_share {
	/* Gets a run of the share's completions, on any thread, under the queue's lock. */
	void (*complete)(struct device_share *share, const struct ibv_wc *completions, int count);
	/* The device has failed: call device_unreserve() soon, but not from here. */
	void (*lose)(struct device_share *share);

	struct device_queue *queue;
	struct ibv_cq *cq;
	uint32_t entries;
	struct link link;
};

#define DEVICE_SEND_TAG 1

/* These four are for the service thread. -ENOBUFS means that the device refused a queue. */
int device_reserve(struct device_share *share, struct ibv_context *context, uint32_t entries);
/* Destroy the queue pair first. No callback runs after it. Does nothing without a reservation. */
void device_unreserve(struct device_share *share);
/* Ends the right to call device_poll(), which outlasts the reservation. */
void device_leave(struct device_share *share);
/* The reservations on all devices. */
extern size_t device_share_count;

/* These two are for any thread that holds no lock that `complete` takes. */
void device_destroy_queue_pair(const struct device_share *share, struct rdma_cm_id *cm);
/* Takes in all that the share's queue holds. */
void device_poll(const struct device_share *share);

/*
 * libibverbs and the software providers call read() and write(), where a thread of the program
 * could be cancelled with our locks held. These bracket such calls.
 */
static inline int device_call_begin(void)
{
	int state;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
	return state;
}

static inline void device_call_end(int state)
{
	pthread_setcancelstate(state, NULL);
}
