#include "rsocket/datagram/queue.h"

#include <rdma/rdma_verbs.h>
#include <sys/epoll.h>
#include <sys/mman.h>

#include "base/heap.h"
#include "base/own_fd.h"
#include "base/pool.h"
#include "rsocket/common/name.h"

#define SLOT_BYTES (sizeof(struct ibv_grh) + PACKET_BYTES)
#define USUAL_SLOTS 128
#define COMPLETIONS_AT_ONCE 16

static uint8_t *slot(const struct queue *queue, size_t index)
{
	return queue->slots + index * SLOT_BYTES;
}

static size_t memory_bytes(const struct queue *queue)
{
	return (queue->recv_slots + queue->send_slots) * SLOT_BYTES;
}

static uint32_t count_slots(uint32_t entries, uint32_t bytes, int device_limit)
{
	size_t count = bytes ? bytes / PACKET_BYTES : USUAL_SLOTS;

	return size_min(entries ? size_min(entries, count) : count, device_limit);
}

static bool post_receive(struct queue *queue, uint8_t *into)
{
	return !rdma_post_recv(queue->id.cm, into, into, SLOT_BYTES, queue->memory);
}

static bool create_queues(struct queue *queue, const struct verbs_settings *sizes)
{
	struct rdma_cm_id *id = queue->id.cm;
	struct ibv_device_attr device;
	struct ibv_port_attr port;

	if (!id->verbs || ibv_query_device(id->verbs, &device) ||
	    ibv_query_port(id->verbs, id->port_num, &port))
		return false;
	queue->mtu = 128U << port.active_mtu;
	queue->recv_slots = count_slots(sizes->recv_queue, sizes->recv_buffer, device.max_qp_wr);
	queue->send_slots = count_slots(sizes->send_queue, sizes->send_buffer, device.max_qp_wr);
	queue->sends = ibv_create_cq(id->verbs, (int)queue->send_slots, NULL, NULL, 0);
	if (!queue->sends)
		return false;

	struct ibv_qp_init_attr wanted = {
		.send_cq = queue->sends,
		.cap = {queue->send_slots, queue->recv_slots, 1, 1, sizes->inline_bytes},
		.qp_type = IBV_QPT_UD,
		.sq_sig_all = true,
	};
	/* Some drivers refuse too much inline data, and others grant less in silence. */
	if (rdma_create_qp(id, NULL, &wanted)) {
		wanted.cap.max_inline_data = 0;
		if (rdma_create_qp(id, NULL, &wanted))
			return false;
	}
	queue->inline_bytes = wanted.cap.max_inline_data;
	int fd = id->recv_cq_channel->fd = own_fd(id->recv_cq_channel->fd);
	return !sys_fcntl(fd, F_SETFL, O_NONBLOCK) && !service_watch(fd, EPOLLIN, &queue->job);
}

static bool create_slots(struct queue *queue)
{
	queue->slots = pages_take(memory_bytes(queue));
	if (!queue->slots)
		return false;
	madvise(queue->slots, memory_bytes(queue), MADV_DONTFORK);
	queue->memory = rdma_reg_msgs(queue->id.cm, queue->slots, memory_bytes(queue));
	bool is_ready = queue->memory;
	for (size_t i = 0; i < queue->recv_slots && is_ready; i++)
		is_ready = post_receive(queue, slot(queue, i));
	return is_ready;
}

static void take_events(struct job *job)
{
	struct queue *queue = container_of(job, struct queue, job);
	struct ibv_cq *cq;
	void *context;

	while (ibv_get_cq_event(queue->id.cm->recv_cq_channel, &cq, &context) == 0)
		ibv_ack_cq_events(cq, 1);
	endpoint_notify(queue->owner);
}

struct queue *queue_open(struct endpoint *owner, const struct address *address,
			 const struct verbs_settings *sizes, verbs_event_fn *handle)
{
	struct queue *queue = heap_take(sizeof(*queue));
	union socket_address name;

	if (!queue)
		return NULL;
	*queue = (struct queue){.owner = owner, .address = *address, .job.run = take_events};
	address_to_socket(address, &name);
	if (verbs_id_open(&queue->id, RDMA_PS_UDP, handle) ||
	    rdma_bind_addr(queue->id.cm, &name.any) || !create_queues(queue, sizes) ||
	    !create_slots(queue)) {
		queue_close(queue);
		return NULL;
	}
	/* A thread that is asleep has armed only the queues that it saw. */
	queue_arm(queue);
	return queue;
}

void queue_close(struct queue *queue)
{
	struct rdma_cm_id *id = queue->id.cm;

	if (id && id->qp) {
		service_unwatch(id->recv_cq_channel->fd);
		own_fd_disown(id->recv_cq_channel->fd);
		rdma_destroy_qp(id);
	}
	if (queue->memory)
		ibv_dereg_mr(queue->memory);
	pages_give(queue->slots, memory_bytes(queue));
	if (queue->sends)
		ibv_destroy_cq(queue->sends);
	service_cancel(&queue->job);
	verbs_id_close(&queue->id);
	heap_give(queue);
}

/*
 * RoCE lists an address once for each interface that has it, VLANs included, and for each of its
 * versions. The route's interface counts most, and then version 2, which alone is routed.
 */
static int find_gid(const struct queue *queue, const struct rdma_cm_id *id,
		    const union ibv_gid *gid)
{
	struct ibv_port_attr port;
	struct name peer = name_from_socket(&id->route.addr.dst_storage);
	uint32_t interface = address_interface(&queue->address, &peer.ip);
	int found = -1, best = -1;

	if (ibv_query_port(id->verbs, id->port_num, &port))
		return -1;
	for (int i = 0; i < port.gid_tbl_len; i++) {
		/* rdma-core before 32 tells no type, but version 2's entry follows 1's. */
		struct ibv_gid_entry entry = {.gid_type = i % 2 ? IBV_GID_TYPE_ROCE_V2
								: IBV_GID_TYPE_ROCE_V1};

		if ((ibv_query_gid_ex(id->verbs, id->port_num, i, &entry, 0) &&
		     ibv_query_gid(id->verbs, id->port_num, i, &entry.gid)) ||
		    memcmp(&entry.gid, gid, sizeof(*gid)) != 0)
			continue;
		int merit = 2 * (entry.ndev_ifindex == interface) +
			    (entry.gid_type != IBV_GID_TYPE_ROCE_V1);
		if (merit > best) {
			best = merit;
			found = i;
		}
	}
	return found;
}

struct ibv_ah *queue_create_handle(struct queue *queue, const struct rdma_cm_id *id)
{
	const struct ibv_sa_path_rec *path = id->route.path_rec;

	if (id->route.num_paths < 1 || id->verbs != queue->id.cm->verbs)
		return NULL;

	struct ibv_ah_attr route = {.dlid = ntohs(path->dlid),
				    .sl = path->sl,
				    .static_rate = path->rate,
				    .port_num = id->port_num};
	/* Ethernet has no LIDs, so there every route is global. */
	if (path->hop_limit > 1 || !path->dlid) {
		int index = find_gid(queue, id, &path->sgid);

		if (index < 0)
			return NULL;
		route.is_global = true;
		route.grh = (struct ibv_global_route){path->dgid, ntohl(path->flow_label), index,
						      path->hop_limit, path->traffic_class};
	}
	return ibv_create_ah(queue->id.cm->qp->pd, &route);
}

void queue_arm(struct queue *queue)
{
	ibv_req_notify_cq(queue->id.cm->recv_cq, false);
}

static bool has_free_slot(struct queue *queue)
{
	struct ibv_wc completions[COMPLETIONS_AT_ONCE];

	if (queue->posted - queue->completed < queue->send_slots)
		return true;

	int count = ibv_poll_cq(queue->sends, COMPLETIONS_AT_ONCE, completions);
	if (count > 0)
		queue->completed += count;
	return count > 0;
}

bool queue_send(struct queue *queue, struct ibv_ah *handle, uint32_t queue_pair, struct io io)
{
	if (!has_free_slot(queue))
		return false;

	uint8_t *packet = slot(queue, queue->recv_slots + queue->posted % queue->send_slots);
	size_t header = ud_header_encode(packet, &queue->address);
	size_t size = header + io.left;
	int flags = size <= queue->inline_bytes ? IBV_SEND_INLINE : 0;

	if (size > size_min(queue->mtu, PACKET_BYTES) ||
	    !io_take_scattered(&io, packet + header, io.left) ||
	    rdma_post_ud_send(queue->id.cm, NULL, packet, size, queue->memory, flags, handle,
			      queue_pair))
		return false;
	queue->posted++;
	return true;
}

ssize_t queue_recv(struct queue *queue, uint8_t *payload, struct address *source)
{
	struct ibv_wc completion;

	while (ibv_poll_cq(queue->id.cm->recv_cq, 1, &completion) > 0) {
		uint8_t *filled = (uint8_t *)(uintptr_t)completion.wr_id;
		const uint8_t *packet = filled + sizeof(struct ibv_grh);
		size_t size = completion.byte_len - sizeof(struct ibv_grh);
		bool whole = completion.status == IBV_WC_SUCCESS && size <= PACKET_BYTES;
		size_t header = whole ? ud_header_decode(packet, size, source) : 0;

		if (header)
			memcpy(payload, packet + header, size - header);
		if (completion.status != IBV_WC_WR_FLUSH_ERR)
			post_receive(queue, filled);
		if (header) {
			source->scope = queue->address.scope;
			return (ssize_t)(size - header);
		}
	}
	return -EAGAIN;
}
