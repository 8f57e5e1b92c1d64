/* rdma_getaddrinfo(): the system's resolver gives the addresses, and ibacm may add a route. */
#include <infiniband/ib.h>
#include <netdb.h>
#include <stdlib.h>

#include "base/address.h"
#include "cm/acm.h"
#include "cm/id.h"

#define ACM_TIMEOUT_MS 5000
#define DEFAULT_PKEY 0xFFFF

/* What a request over native addresses starts with, so that a listener on IP can take it. */
struct ip_cm_header {
	uint8_t version;
	uint8_t ip_version; /* in the high four bits */
	__be16 source_port;
	struct in6_addr source, destination; /* IPv4 is in the last four bytes, after zeros */
};

static void *duplicate(const void *bytes, size_t size, bool *failed)
{
	void *copy = size ? malloc(size) : NULL;

	*failed |= size && !copy;
	return copy ? memcpy(copy, bytes, size) : NULL;
}

struct rdma_addrinfo *cm_addrinfo_copy(const struct rdma_addrinfo *draft)
{
	bool failed = false;
	struct rdma_addrinfo *info = duplicate(draft, sizeof(*draft), &failed);

	if (!info)
		return NULL;
	info->ai_src_addr = duplicate(draft->ai_src_addr, draft->ai_src_len, &failed);
	info->ai_dst_addr = duplicate(draft->ai_dst_addr, draft->ai_dst_len, &failed);
	info->ai_route = duplicate(draft->ai_route, draft->ai_route_len, &failed);
	info->ai_connect = duplicate(draft->ai_connect, draft->ai_connect_len, &failed);
	if (!failed)
		return info;
	rdma_freeaddrinfo(info);
	return NULL;
}

void rdma_freeaddrinfo(struct rdma_addrinfo *res)
{
	while (res) {
		struct rdma_addrinfo *next = res->ai_next;

		free(res->ai_src_addr);
		free(res->ai_dst_addr);
		free(res->ai_src_canonname);
		free(res->ai_dst_canonname);
		free(res->ai_route);
		free(res->ai_connect);
		free(res);
		res = next;
	}
}

/* Port 0 leaves the port's bits open, for the kernel to choose. */
static struct sockaddr_ib native_address(const void *gid, int port_space, uint16_t port)
{
	struct sockaddr_ib address = {
		.sib_family = AF_IB,
		.sib_pkey = DEFAULT_PKEY,
		.sib_sid = htobe64((uint64_t)port_space << 16 | port),
		.sib_sid_mask = htobe64(port ? UINT64_MAX : RDMA_IB_IP_PS_MASK),
	};

	memcpy(&address.sib_addr, gid, sizeof(address.sib_addr));
	return address;
}

/* Either of the QP type and the port space implies the other. */
static int choose_service_type(struct rdma_addrinfo *info)
{
	bool datagram_space =
		info->ai_port_space == RDMA_PS_UDP || info->ai_port_space == RDMA_PS_IPOIB;

	if (!info->ai_qp_type)
		info->ai_qp_type = datagram_space ? IBV_QPT_UD : IBV_QPT_RC;
	if (!info->ai_port_space)
		info->ai_port_space = info->ai_qp_type == IBV_QPT_UD ? RDMA_PS_UDP : RDMA_PS_TCP;
	else if (info->ai_port_space != RDMA_PS_IB &&
		 datagram_space != (info->ai_qp_type == IBV_QPT_UD))
		return EAI_SOCKTYPE;
	return 0;
}

/* Leaves the address in `room`. A GID is written like an IPv6 address. 0 or an EAI_* code. */
static int resolve_name(const char *node, const char *service, struct rdma_addrinfo *info,
			struct sockaddr_storage *room)
{
	bool passive = info->ai_flags & RAI_PASSIVE;
	bool native = info->ai_family == AF_IB && info->ai_flags & RAI_FAMILY;
	int ip_family = info->ai_family == AF_IB ? AF_UNSPEC : info->ai_family;
	const struct addrinfo hints = {
		.ai_flags = (passive ? AI_PASSIVE : 0) |
			    (info->ai_flags & RAI_NUMERICHOST ? AI_NUMERICHOST : 0),
		.ai_family = native ? AF_INET6 : ip_family,
		.ai_socktype = info->ai_qp_type == IBV_QPT_UD ? SOCK_DGRAM : SOCK_STREAM,
	};
	struct addrinfo *found;
	int code = getaddrinfo(node, service, &hints, &found);

	if (code)
		return code;
	struct sockaddr *address = memcpy(room, found->ai_addr, found->ai_addrlen);
	if (native) {
		const struct sockaddr_in6 *v6 = (const struct sockaddr_in6 *)found->ai_addr;
		struct sockaddr_ib converted =
			native_address(&v6->sin6_addr, info->ai_port_space, be16toh(v6->sin6_port));

		converted.sib_flowinfo = v6->sin6_flowinfo;
		converted.sib_scope_id = v6->sin6_scope_id;
		memcpy(room, &converted, sizeof(converted));
	}
	freeaddrinfo(found);
	info->ai_family = room->ss_family;
	info->ai_flags &= RAI_PASSIVE;
	*(passive ? &info->ai_src_addr : &info->ai_dst_addr) = address;
	*(passive ? &info->ai_src_len : &info->ai_dst_len) = cm_address_size(address);
	return 0;
}

static struct in6_addr header_form(const struct address *address)
{
	struct in6_addr host = address->host;

	if (address_is_v4(address))
		host.s6_addr32[2] = 0;
	return host;
}

/* The same ends and route as `ip`, in native addresses. NULL if it cannot be made. */
static struct rdma_addrinfo *native_twin(const struct rdma_addrinfo *ip)
{
	const struct ibv_path_data *route = ip->ai_route;
	struct address from, to;

	if (!route || !address_from_socket(&from, ip->ai_src_addr, ip->ai_src_len) ||
	    !address_from_socket(&to, ip->ai_dst_addr, ip->ai_dst_len))
		return NULL;
	const struct ibv_path_record *path = &route->path;
	struct ip_cm_header header = {
		.ip_version = address_is_v4(&to) ? 0x40 : 0x60,
		.source_port = htobe16(from.port),
		.source = header_form(&from),
		.destination = header_form(&to),
	};
	struct sockaddr_ib source = native_address(&path->sgid, ip->ai_port_space, from.port);
	struct sockaddr_ib destination = native_address(&path->dgid, ip->ai_port_space, to.port);
	struct rdma_addrinfo twin = *ip;

	source.sib_pkey = destination.sib_pkey = path->pkey;
	source.sib_flowinfo = destination.sib_flowinfo =
		htobe32(be32toh(path->flowlabel_hoplimit) >> 8);
	twin.ai_family = AF_IB;
	twin.ai_src_addr = (struct sockaddr *)&source;
	twin.ai_dst_addr = (struct sockaddr *)&destination;
	twin.ai_src_len = twin.ai_dst_len = sizeof(source);
	twin.ai_connect = &header;
	twin.ai_connect_len = sizeof(header);
	return cm_addrinfo_copy(&twin);
}

/* A hint's route is one bare record, or an array with flags. */
static const struct ibv_path_record *hinted_path(const struct rdma_addrinfo *hints)
{
	if (!hints->ai_route)
		return NULL;
	if (hints->ai_route_len == sizeof(struct ibv_path_record))
		return hints->ai_route;
	if (hints->ai_route_len >= sizeof(struct ibv_path_data))
		return &((const struct ibv_path_data *)hints->ai_route)->path;
	return NULL;
}

/* The entry then points into `answer`. */
static void add_route(struct rdma_addrinfo *info, const struct rdma_addrinfo *hints,
		      struct acm_answer *answer)
{
	struct acm_question question = {
		.source = info->ai_src_addr,
		.destination = info->ai_dst_addr,
		.path = hinted_path(hints),
		.from_cache_only = hints->ai_flags & (RAI_NUMERICHOST | RAI_NOROUTE),
	};

	if (!acm_resolve(&question, ACM_TIMEOUT_MS, answer))
		return;
	info->ai_route = answer->paths;
	info->ai_route_len = answer->path_count * sizeof(answer->paths[0]);
	if (!info->ai_src_addr) {
		info->ai_src_addr = (struct sockaddr *)&answer->source;
		info->ai_src_len = cm_address_size(info->ai_src_addr);
	}
}

static bool is_whole_or_absent(const struct sockaddr *address, socklen_t size)
{
	return !size ||
	       (address && size >= sizeof(sa_family_t) && size >= cm_address_size(address) &&
		size <= sizeof(struct sockaddr_storage));
}

int rdma_getaddrinfo(const char *node, const char *service, const struct rdma_addrinfo *hints,
		     struct rdma_addrinfo **res)
{
	static const struct rdma_addrinfo no_hints;

	if (!res || (!node && !service && !hints))
		return with_errno(-EINVAL);
	if (!hints)
		hints = &no_hints;
	if (!is_whole_or_absent(hints->ai_src_addr, hints->ai_src_len) ||
	    !is_whole_or_absent(hints->ai_dst_addr, hints->ai_dst_len))
		return with_errno(-EINVAL);
	int error = cm_check_devices();
	if (error)
		return with_errno(error);
	if (hints->ai_flags & RAI_SA)
		return with_errno(cm_lookup_service(node, service, hints, res));

	struct sockaddr_storage named;
	struct acm_answer answer;
	struct rdma_addrinfo draft = {
		.ai_flags = hints->ai_flags,
		.ai_family = hints->ai_family,
		.ai_qp_type = hints->ai_qp_type,
		.ai_port_space = hints->ai_port_space,
		.ai_src_len = hints->ai_src_len,
		.ai_dst_len = hints->ai_dst_len,
		.ai_src_addr = hints->ai_src_len ? hints->ai_src_addr : NULL,
		.ai_dst_addr = hints->ai_dst_len ? hints->ai_dst_addr : NULL,
	};
	int code = choose_service_type(&draft);
	if (!code && (node || service))
		code = resolve_name(node, service, &draft, &named);
	if (code)
		return code;
	const struct sockaddr *either = draft.ai_dst_addr ? draft.ai_dst_addr : draft.ai_src_addr;
	if (!draft.ai_family && either)
		draft.ai_family = either->sa_family;
	if (!(draft.ai_flags & RAI_PASSIVE))
		add_route(&draft, hints, &answer);

	struct rdma_addrinfo *info = cm_addrinfo_copy(&draft);
	if (!info)
		return with_errno(-ENOMEM);
	struct rdma_addrinfo *twin = native_twin(info);
	if (twin)
		twin->ai_next = info;
	*res = twin ? twin : info;
	return 0;
}
