/* A UD queue pair at one local address. Its owner's lock serialises every call. */
#pragma once

#include "rsocket/datagram/header.h"
#include "transport/verbs/verbs_lane.h"
#include "wait/endpoint.h"

struct queue {
	struct link link;
	struct endpoint *owner;
	struct address address;
	struct verbs_id id; /* has the queue pair, and the completion queue for receives */
	struct job job;

	struct ibv_cq *sends;
	struct ibv_mr *memory;
	uint8_t *slots; /* the receive slots, then the send slots */
	uint32_t recv_slots, send_slots, inline_bytes, mtu;
	uint64_t posted, completed; /* sends */
};

/* Service thread only. NULL if no device serves the address, or something is lacking. */
struct queue *queue_open(struct endpoint *owner, const struct address *address,
			 const struct verbs_settings *sizes, verbs_event_fn *handle);
void queue_close(struct queue *queue);

/* For the route that `id` has resolved, or NULL. */
struct ibv_ah *queue_create_handle(struct queue *queue, const struct rdma_cm_id *id);

/* For any thread. */

/* The next datagram will notify the owner. */
void queue_arm(struct queue *queue);

/* Sends all of `io`. False if it faults or exceeds the port's MTU, or no slot is free. */
bool queue_send(struct queue *queue, struct ibv_ah *handle, uint32_t queue_pair, struct io io);

/* Copies the next payload, of at most PACKET_BYTES: its size, or -EAGAIN. */
ssize_t queue_recv(struct queue *queue, uint8_t *payload, struct address *source);
