/* Binding, and resolving addresses and routes. */
#include <infiniband/ib.h>

#include "base/address.h"
#include "base/own_fd.h"
#include "cm/acm.h"
#include "cm/id.h"

/* Primary and alternate paths, each for management, outbound and inbound traffic. */
#define MAX_PATHS 6

socklen_t cm_address_size(const struct sockaddr *address)
{
	switch (address ? address->sa_family : AF_UNSPEC) {
	case AF_INET:
		return sizeof(struct sockaddr_in);
	case AF_INET6:
		return sizeof(struct sockaddr_in6);
	case AF_IB:
		return sizeof(struct sockaddr_ib);
	default:
		return 0;
	}
}

static __be16 port_of(const struct sockaddr_storage *address)
{
	struct address ip = {0};

	if (address->ss_family == AF_IB)
		return htobe16((uint16_t)be64toh(((const struct sockaddr_ib *)address)->sib_sid));
	address_from_socket(&ip, (const struct sockaddr *)address, sizeof(*address));
	return htobe16(ip.port);
}

__be16 rdma_get_src_port(struct rdma_cm_id *id)
{
	return id ? port_of(&id->route.addr.src_storage) : 0;
}

__be16 rdma_get_dst_port(struct rdma_cm_id *id)
{
	return id ? port_of(&id->route.addr.dst_storage) : 0;
}

bool cm_is_on_infiniband(const struct cm_id *id)
{
	struct ibv_port_attr port;

	return id->device && cm_device_has_paths(id->device) &&
	       !ibv_query_port(id->public.verbs, id->public.port_num, &port) &&
	       port.link_layer != IBV_LINK_LAYER_ETHERNET;
}

/* Port 0 means that the id is on no device yet. A virtual function's GUID may be zero. */
static int tie_to_device(struct cm_id *id, __be64 guid, uint32_t index, uint8_t port)
{
	if (id->device || !port)
		return 0;
	/* The channels that lanes and rsockets use have descriptors of our own. */
	int error = cm_device_hold(guid, index, !own_fd_is(id->public.channel->fd), &id->device);
	if (error)
		return error;
	id->public.verbs = id->device->verbs;
	id->public.port_num = port;
	if (!id->public.pd)
		id->public.pd = id->device->pd;
	return 0;
}

/* In the subnet administrator's form, a two-bit selector sits above each six-bit value. */
static struct ibv_sa_path_rec path_from_wire(const struct ibv_path_data *data)
{
	const struct ibv_path_record *path = &data->path;
	uint32_t label_and_hops = be32toh(path->flowlabel_hoplimit);

	return (struct ibv_sa_path_rec){
		.dgid = path->dgid,
		.sgid = path->sgid,
		.dlid = path->dlid,
		.slid = path->slid,
		.raw_traffic = (int)(label_and_hops >> 31),
		.flow_label = htobe32(label_and_hops >> 8 & 0xFFFFF),
		.hop_limit = (uint8_t)label_and_hops,
		.traffic_class = path->tclass,
		.reversible = path->reversible_numpath >> 7,
		.numb_path = 1,
		.pkey = path->pkey,
		.sl = be16toh(path->qosclass_sl) & 0xF,
		.mtu_selector = path->mtu >> 6,
		.mtu = path->mtu & 0x3F,
		.rate_selector = path->rate >> 6,
		.rate = path->rate & 0x3F,
		.packet_life_time_selector = path->packetlifetime >> 6,
		.packet_life_time = path->packetlifetime & 0x3F,
		.preference = (uint8_t)data->flags,
	};
}

int cm_learn_addresses(struct cm_id *id)
{
	struct ucma_abi_query command = {.id = id->handle, .option = UCMA_QUERY_ADDR};
	/* An older kernel leaves the index as it is. */
	struct ucma_abi_query_addr_resp reply = {.ibdev_index = CM_NO_INDEX};
	struct rdma_addr *addresses = &id->public.route.addr;
	const size_t gid_at = offsetof(struct sockaddr_ib, sib_addr);

	int error = cm_ask(id->public.channel, UCMA_CMD_QUERY, &command, &reply);
	if (error)
		return error;
	addresses->src_storage = reply.src_addr;
	addresses->dst_storage = reply.dst_addr;
	addresses->addr.ibaddr.pkey = reply.pkey;
	error = tie_to_device(id, reply.node_guid, reply.ibdev_index, reply.port_num);
	if (error || !id->device)
		return error;
	command.option = UCMA_QUERY_GID;
	error = cm_ask(id->public.channel, UCMA_CMD_QUERY, &command, &reply);
	if (error)
		return error;
	memcpy(&addresses->addr.ibaddr.sgid, (char *)&reply.src_addr + gid_at,
	       sizeof(union ibv_gid));
	memcpy(&addresses->addr.ibaddr.dgid, (char *)&reply.dst_addr + gid_at,
	       sizeof(union ibv_gid));
	return 0;
}

int cm_learn_paths(struct cm_id *id)
{
	struct ucma_abi_query command = {.id = id->handle, .option = UCMA_QUERY_PATH};
	struct {
		struct ucma_abi_query_path_resp head;
		struct ibv_path_data paths[MAX_PATHS];
	} reply = {0};
	struct rdma_route *route = &id->public.route;

	if (!id->device || !cm_device_has_paths(id->device))
		return 0;
	int error = cm_ask(id->public.channel, UCMA_CMD_QUERY, &command, &reply);
	if (error)
		return error;
	size_t count = reply.head.num_paths < MAX_PATHS ? reply.head.num_paths : MAX_PATHS;
	heap_give(route->path_rec);
	route->path_rec = count ? heap_take(count * sizeof(*route->path_rec)) : NULL;
	route->num_paths = route->path_rec ? (int)count : 0;
	for (int at = 0; at < route->num_paths; at++)
		route->path_rec[at] = path_from_wire(&reply.paths[at]);
	return count && !route->path_rec ? -ENOMEM : 0;
}

int rdma_bind_addr(struct rdma_cm_id *id, struct sockaddr *addr)
{
	if (!id || !cm_address_size(addr))
		return with_errno(-EINVAL);
	struct ucma_abi_bind command = {.id = cm_id_of(id)->handle,
					.addr_size = cm_address_size(addr)};

	memcpy(&command.addr, addr, command.addr_size);
	int error = cm_tell(id->channel, UCMA_CMD_BIND, &command);
	return with_errno(error ? error : cm_learn_addresses(cm_id_of(id)));
}

int rdma_resolve_addr(struct rdma_cm_id *id, struct sockaddr *src_addr, struct sockaddr *dst_addr,
		      int timeout_ms)
{
	struct cm_id *self = cm_id_of(id);
	struct ucma_abi_resolve_addr command = {
		.timeout_ms = (uint32_t)timeout_ms,
		.src_size = cm_address_size(src_addr),
		.dst_size = cm_address_size(dst_addr),
	};

	if (!id || !command.dst_size ||
	    (src_addr && src_addr->sa_family != AF_UNSPEC && !command.src_size))
		return with_errno(-EINVAL);
	command.id = self->handle;
	if (src_addr)
		memcpy(&command.src_addr, src_addr, command.src_size);
	memcpy(&command.dst_addr, dst_addr, command.dst_size);

	/* Set first: afterwards the id belongs to the thread that fetches the event. */
	struct sockaddr_storage previous = id->route.addr.dst_storage;
	struct cm_id *waiter = cm_waiter(self);
	id->route.addr.dst_storage = command.dst_addr;
	int error = cm_tell(id->channel, UCMA_CMD_RESOLVE_ADDR, &command);
	if (error)
		id->route.addr.dst_storage = previous;
	return with_errno(cm_complete(waiter, error));
}

static int set_paths_from_acm(struct cm_id *id, int timeout_ms)
{
	struct acm_question question = {
		.source = rdma_get_local_addr(&id->public),
		.destination = rdma_get_peer_addr(&id->public),
	};
	struct acm_answer answer;

	if (!cm_is_on_infiniband(id) || !acm_resolve(&question, timeout_ms, &answer))
		return -ENOENT;
	return rdma_set_option(&id->public, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, answer.paths,
			       answer.path_count * sizeof(answer.paths[0]));
}

int cm_resolve_route_in_kernel(struct rdma_cm_id *id, int timeout_ms)
{
	struct ucma_abi_resolve_route command = {.id = cm_id_of(id)->handle,
						 .timeout_ms = (uint32_t)timeout_ms};

	return cm_tell(id->channel, UCMA_CMD_RESOLVE_ROUTE, &command);
}

int rdma_resolve_route(struct rdma_cm_id *id, int timeout_ms)
{
	struct cm_id *self = cm_id_of(id);

	if (!id)
		return with_errno(-EINVAL);
	struct cm_id *waiter = cm_waiter(self);
	int error = set_paths_from_acm(self, timeout_ms);

	if (error)
		error = cm_resolve_route_in_kernel(id, timeout_ms);
	return with_errno(cm_complete(waiter, error));
}
