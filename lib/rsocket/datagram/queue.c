#include "rsocket/datagram/queue.h"

#include <rdma/rdma_verbs.h>
#include <sys/epoll.h>
#include <sys/mman.h>

#include "base/own_fd.h"
#include "base/pool.h"
#include "cm/internal.h"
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

static int post_receive(struct queue *queue, uint8_t *into)
{
	return rdma_post_recv(queue->id.cm, into, into, SLOT_BYTES, queue->memory) ? -errno : 0;
}

static int measure(struct queue *queue, const struct verbs_settings *sizes)
{
	struct rdma_cm_id *id = queue->id.cm;
	struct ibv_device_attr device;
	struct ibv_port_attr port;

	if (!id->verbs || ibv_query_device(id->verbs, &device) ||
	    ibv_query_port(id->verbs, id->port_num, &port))
		return -ENODEV;
	queue->mtu = 128U << port.active_mtu;
	queue->recv_slots = count_slots(sizes->recv_queue, sizes->recv_buffer, device.max_qp_wr);
	queue->send_slots = count_slots(sizes->send_queue, sizes->send_buffer, device.max_qp_wr);
	queue->inline_bytes = sizes->inline_bytes;
	return 0;
}

static int create_queues(struct queue *queue)
{
	struct rdma_cm_id *id = queue->id.cm;

	queue->channel = fresh_errno(ibv_create_comp_channel(id->verbs));
	if (!queue->channel)
		return cm_last_error();
	queue->channel->fd = own_fd(queue->channel->fd);
	sys_fcntl(queue->channel->fd, F_SETFL, O_NONBLOCK);
	queue->sends = ibv_create_cq(id->verbs, (int)queue->send_slots, NULL, NULL, 0);
	queue->receives = ibv_create_cq(id->verbs, (int)queue->recv_slots, NULL, queue->channel, 0);
	if (!queue->sends || !queue->receives)
		return -ENOMEM;

	struct ibv_qp_init_attr wanted = {
		.send_cq = queue->sends,
		.recv_cq = queue->receives,
		.cap = {queue->send_slots, queue->recv_slots, 1, 1, queue->inline_bytes},
		.qp_type = IBV_QPT_UD,
		.sq_sig_all = true,
	};
	/* Some drivers refuse too much inline data, and others grant less in silence. */
	if (rdma_create_qp(id, NULL, &wanted)) {
		wanted.cap.max_inline_data = 0;
		if (rdma_create_qp(id, NULL, &wanted))
			return -errno;
	}
	queue->inline_bytes = wanted.cap.max_inline_data;
	return 0;
}

static int create_slots(struct queue *queue)
{
	int error = 0;

	queue->slots = pages_take(memory_bytes(queue));
	if (!queue->slots)
		return -ENOMEM;
	madvise(queue->slots, memory_bytes(queue), MADV_DONTFORK);
	queue->memory = rdma_reg_msgs(queue->id.cm, queue->slots, memory_bytes(queue));
	if (!queue->memory)
		return -ENOMEM;
	for (size_t i = 0; i < queue->recv_slots && !error; i++)
		error = post_receive(queue, slot(queue, i));
	return error;
}

int queue_open(struct queue *queue, const struct verbs_settings *sizes, verbs_event_fn *handle)
{
	union socket_address name;
	int error = verbs_id_open(&queue->id, RDMA_PS_UDP, handle);

	address_to_socket(&queue->address, &name);
	if (!error && rdma_bind_addr(queue->id.cm, &name.any))
		error = -errno;
	if (!error)
		error = measure(queue, sizes);
	if (!error)
		error = create_queues(queue);
	if (!error)
		error = create_slots(queue);
	if (!error)
		error = service_watch(queue->channel->fd, EPOLLIN, &queue->job);
	if (error)
		queue_close(queue);
	return error;
}

void queue_close(struct queue *queue)
{
	rdma_destroy_qp(queue->id.cm);
	if (queue->memory)
		ibv_dereg_mr(queue->memory);
	pages_give(queue->slots, memory_bytes(queue));
	if (queue->sends)
		ibv_destroy_cq(queue->sends);
	if (queue->receives)
		ibv_destroy_cq(queue->receives);
	if (queue->channel) {
		service_unwatch(queue->channel->fd);
		cm_destroy_comp_channel(queue->channel);
	}
	service_cancel(&queue->job);
	verbs_id_close(&queue->id);
}

/*
 * RoCE lists an address once for each interface that has it, VLANs included, and for each of its
 * versions. The route's interface counts most, and then version 2, which alone is routed.
 */
static int find_gid(const struct queue *queue, const struct rdma_cm_id *id,
		    const union ibv_gid *gid)
{
	struct ibv_port_attr port;
	struct address peer = {0};
	int found = -1, best = -1;

	address_from_socket(&peer, &id->route.addr.dst_addr, sizeof(id->route.addr.dst_storage));
	uint32_t interface = address_interface(&queue->address, &peer);

	if (ibv_query_port(id->verbs, id->port_num, &port))
		return -1;
	for (int i = 0; i < port.gid_tbl_len; i++) {
		/* Before rdma-core 32 only the GID is told. Version 2's entry follows version 1's.
		 */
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

void queue_acknowledge_events(struct queue *queue)
{
	struct ibv_cq *cq;
	void *context;

	while (ibv_get_cq_event(queue->channel, &cq, &context) == 0)
		ibv_ack_cq_events(cq, 1);
}

void queue_arm(struct queue *queue)
{
	ibv_req_notify_cq(queue->receives, false);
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

	while (ibv_poll_cq(queue->receives, 1, &completion) > 0) {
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
