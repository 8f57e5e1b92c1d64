/*
 * What a datagram rsocket knows of its peers, and its queue pairs. The service thread opens queues
 * and resolves routes in the background; until it has, and wherever it cannot, UDP serves.
 */
#pragma once

#include "rsocket/common/settings.h"
#include "rsocket/datagram/queue.h"

#define PEER_BUCKETS 64

struct peer {
	struct link link;
	struct datagram *datagram;
	struct address address;
	uint32_t queue_pair;
	uint64_t heard_at; /* when it last named its queue pair */
	bool is_owed_reply;
	bool has_sought_queue, has_sought_route;
	struct queue *queue; /* ours, at the address from which we reach it */
	struct verbs_id resolver;
	struct ibv_ah *handle;
};

struct datagram {
	struct endpoint endpoint;
	struct lock lock; /* guards everything below, and the peers and queues */
	int fd;		  /* the UDP socket */
	bool owns_fd;
	int family;
	struct verbs_settings sizes;
	bool udp_only, closed;
	uint64_t refusals; /* sends that found the UDP socket full */
	bool connected, reads_ended, writes_ended;
	struct address remote; /* if connected */
	int error;	       /* from the UDP socket, until it is reported */

	/* The next datagram to be read. */
	bool staged;
	uint64_t arrivals;
	struct address sender;
	size_t start, size;
	uint8_t packet[PACKET_BYTES];

	bool holds_service; /* it keeps that thread running, which has a reference to it */
	struct job job;
	struct list queues;
	struct list peers[PEER_BUCKETS];
	size_t peer_count;
};

static inline struct datagram *datagram_of(struct endpoint *endpoint)
{
	return container_of(endpoint, struct datagram, endpoint);
}

/* Hold the lock for these. */

/* The peer, entered if it is new. NULL if only UDP can reach it. */
struct peer *peers_find(struct datagram *datagram, const struct address *address);

/* A header has come from `address`. */
void peers_hear(struct datagram *datagram, const struct address *address, struct udp_header header);

/* False if it must go by UDP. */
bool peer_send(struct peer *peer, const struct io *io);

/* `peer` may be NULL. A count of payload bytes, or the kernel's error. */
ssize_t peer_send_by_udp(struct datagram *datagram, const struct peer *peer,
			 const struct address *to, enum udp_operation operation, struct io io);

/* The datagram's job. After the socket has closed, it frees everything. */
void peers_run(struct job *job);
