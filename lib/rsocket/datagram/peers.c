#include "rsocket/datagram/peers.h"

#include "base/heap.h"
#include "cm/internal.h"
#include "rsocket/common/name.h"

#define PEER_LIMIT 1024
#define RESOLVE_MILLISECONDS 2000
/*
 * UD tells nobody that a queue pair has gone. So a peer that has not named its own for this long is
 * sent to by UDP, which it answers by naming it.
 */
#define FRESH_FOR SECOND
#define FORGOTTEN_AFTER (30 * SECOND)

static void wake_service(struct datagram *datagram)
{
	if (!datagram->holds_service) {
		if (service_hold())
			return;
		datagram->holds_service = true;
		endpoint_get(&datagram->endpoint);
	}
	service_post(&datagram->job);
}

struct peer *peers_find(struct datagram *datagram, const struct address *address)
{
	uint32_t hash = ntohl(address->host.s6_addr32[3]) + address->port;
	struct list *bucket = &datagram->peers[hash % PEER_BUCKETS];

	if (datagram->udp_only || address_is_loopback(address))
		return NULL;
	list_each(peer, bucket, struct peer, link)
		if (peer->address.port == address->port &&
		    address_same_host(&peer->address, address))
			return peer;

	struct peer *peer = datagram->peer_count < PEER_LIMIT ? heap_take(sizeof(*peer)) : NULL;
	if (!peer)
		return NULL;
	*peer = (struct peer){.datagram = datagram, .address = *address, .heard_at = clock_now()};
	list_append(bucket, &peer->link);
	datagram->peer_count++;
	wake_service(datagram);
	return peer;
}

ssize_t peer_send_by_udp(struct datagram *datagram, const struct peer *peer,
			 const struct address *to, enum udp_operation operation, struct io io)
{
	const struct queue *queue = peer ? peer->queue : NULL;
	struct udp_header header = {operation, queue ? queue->id.cm->qp->qp_num : 0};
	union socket_name name = name_to_socket(&(struct name){.ip = *to}, datagram->family);
	uint8_t packet[PACKET_BYTES];
	size_t size = io.left;
	size_t start = udp_header_encode(packet, address_is_v4(to), header,
					 queue ? &queue->address : &(struct address){0});

	if (!io_take_scattered(&io, packet + start, size))
		return -EFAULT;
	long result = sys_call(SYS_sendto, datagram->fd, packet, start + size,
			       MSG_DONTWAIT | MSG_NOSIGNAL, &name, cm_address_size(&name.any));
	return result < 0 ? result : (ssize_t)size;
}

bool peer_send(struct peer *peer, const struct io *io)
{
	return peer->handle && peer->queue_pair && clock_now() - peer->heard_at < FRESH_FOR &&
	       queue_send(peer->queue, peer->handle, peer->queue_pair, *io);
}

static void reply(struct peer *peer)
{
	if (!peer->is_owed_reply || !peer->queue)
		return;
	peer->is_owed_reply = false;
	peer_send_by_udp(peer->datagram, peer, &peer->address, UDP_REPLY, (struct io){0});
}

void peers_hear(struct datagram *datagram, const struct address *address, struct udp_header header)
{
	struct peer *peer = header.queue_pair ? peers_find(datagram, address) : NULL;

	if (!peer)
		return;
	peer->queue_pair = header.queue_pair;
	peer->heard_at = clock_now();
	peer->is_owed_reply |= header.operation == UDP_DATA;
	reply(peer);
	if (peer->queue && !peer->has_sought_route)
		wake_service(datagram);
}

static void forget(struct peer *peer)
{
	if (peer->handle)
		ibv_destroy_ah(peer->handle);
	verbs_id_close(&peer->resolver);
	list_remove(&peer->link);
	peer->datagram->peer_count--;
	heap_give(peer);
}

static void close_queue(struct datagram *datagram, struct queue *queue)
{
	for (size_t i = 0; i < PEER_BUCKETS; i++)
		list_each(peer, &datagram->peers[i], struct peer, link)
			if (peer->queue == queue)
				forget(peer);
	list_remove(&queue->link);
	queue_close(queue);
}

static void on_queue_event(struct verbs_id *id, const struct rdma_cm_event *event)
{
	struct queue *queue = container_of(id, struct queue, id);
	struct datagram *datagram = datagram_of(queue->owner);

	if (event->event != RDMA_CM_EVENT_DEVICE_REMOVAL)
		return;
	lock_acquire(&datagram->lock);
	close_queue(datagram, queue);
	lock_release(&datagram->lock);
}

static struct queue *queue_towards(struct datagram *datagram, const struct address *destination)
{
	struct address bound, source;

	if (!address_of_local_end(&bound, datagram->fd) || !bound.port)
		return NULL;
	source = bound;
	if (address_is_wildcard(&bound) && address_of_source(destination, &source))
		return NULL;
	source.port = bound.port;
	list_each(queue, &datagram->queues, struct queue, link)
		if (address_same_host(&queue->address, &source))
			return queue;

	struct queue *queue =
		queue_open(&datagram->endpoint, &source, &datagram->sizes, on_queue_event);
	if (queue)
		list_append(&datagram->queues, &queue->link);
	return queue;
}

static void on_route_event(struct verbs_id *id, const struct rdma_cm_event *event)
{
	struct peer *peer = container_of(id, struct peer, resolver);

	if (event->event == RDMA_CM_EVENT_ADDR_RESOLVED &&
	    cm_resolve_route_in_kernel(id->cm, RESOLVE_MILLISECONDS) == 0)
		return;
	lock_acquire(&peer->datagram->lock);
	if (event->event == RDMA_CM_EVENT_ROUTE_RESOLVED)
		peer->handle = queue_create_handle(peer->queue, id->cm);
	lock_release(&peer->datagram->lock);
	verbs_id_close(id);
}

static void resolve(struct peer *peer)
{
	struct address source = peer->queue->address;
	union socket_address from, to;

	source.port = 0;
	address_to_socket(&source, &from);
	address_to_socket(&peer->address, &to);
	if (verbs_id_open(&peer->resolver, RDMA_PS_UDP, on_route_event) == 0 &&
	    rdma_resolve_addr(peer->resolver.cm, &from.any, &to.any, RESOLVE_MILLISECONDS))
		verbs_id_close(&peer->resolver);
}

/* Forgetting a silent peer also gives what failed for it another try. */
static void advance_peer(struct peer *peer)
{
	if (peer->datagram->closed || clock_now() - peer->heard_at > FORGOTTEN_AFTER) {
		forget(peer);
		return;
	}
	if (!peer->has_sought_queue)
		peer->queue = queue_towards(peer->datagram, &peer->address);
	peer->has_sought_queue = true;
	reply(peer);
	if (peer->queue && peer->queue_pair && !peer->has_sought_route) {
		peer->has_sought_route = true;
		resolve(peer);
	}
}

void peers_run(struct job *job)
{
	struct datagram *datagram = container_of(job, struct datagram, job);

	lock_acquire(&datagram->lock);
	for (size_t i = 0; i < PEER_BUCKETS; i++)
		list_each(peer, &datagram->peers[i], struct peer, link)
			advance_peer(peer);
	if (!datagram->closed) {
		service_post_at(job, datagram->peer_count ? clock_after(FORGOTTEN_AFTER) : FOREVER);
		lock_release(&datagram->lock);
		return;
	}
	list_each(queue, &datagram->queues, struct queue, link)
		close_queue(datagram, queue);
	service_cancel(job);
	lock_release(&datagram->lock);
	service_release();
	endpoint_put(&datagram->endpoint);
}
