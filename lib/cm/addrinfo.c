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

static void *duplicate(const void *bytes, size_t size)
{
	void *copy = malloc(size);

	return copy ? memcpy(copy, bytes, size) : NULL;
}

static bool set_address(struct sockaddr **to, socklen_t *to_size, const void *from, socklen_t size)
{
	struct sockaddr *copy = size ? duplicate(from, size) : NULL;

	if (size && !copy)
		return false;
	free(*to);
	*to = copy;
	*to_size = size;
	return true;
}

bool cm_addrinfo_set_source(struct rdma_addrinfo *info, const void *address, socklen_t size)
{
	return set_address(&info->ai_src_addr, &info->ai_src_len, address, size);
}

bool cm_addrinfo_set_destination(struct rdma_addrinfo *info, const void *address, socklen_t size)
{
	return set_address(&info->ai_dst_addr, &info->ai_dst_len, address, size);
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

/* A GID is written like an IPv6 address. Returns 0 or an EAI_* code. */
static int resolve_name(const char *node, const char *service, struct rdma_addrinfo *info)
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
	struct sockaddr_ib converted;
	int code = getaddrinfo(node, service, &hints, &found);

	if (code)
		return code;
	const struct sockaddr *address = found->ai_addr;
	if (native) {
		const struct sockaddr_in6 *v6 = (const struct sockaddr_in6 *)address;

		converted =
			native_address(&v6->sin6_addr, info->ai_port_space, be16toh(v6->sin6_port));
		converted.sib_flowinfo = v6->sin6_flowinfo;
		converted.sib_scope_id = v6->sin6_scope_id;
		address = (const struct sockaddr *)&converted;
	}
	info->ai_family = address->sa_family;
	info->ai_flags &= RAI_PASSIVE;
	bool copied = (passive ? cm_addrinfo_set_source : cm_addrinfo_set_destination)(
		info, address, cm_address_size(address));
	freeaddrinfo(found);
	return copied ? 0 : EAI_MEMORY;
}

static struct in6_addr header_form(const struct address *address)
{
	struct in6_addr host = address->host;

	if (address_is_v4(address))
		host.s6_addr32[2] = 0;
	return host;
}

/* The same ends and route as `ip`, in native addresses. NULL if it cannot be made. */
static struct rdma_addrinfo *native_twin(const struct rdma_addrinfo *ip,
					 const struct ibv_path_record *path)
{
	struct address from, to;

	if (!ip->ai_src_addr || !ip->ai_dst_addr ||
	    !address_from_socket(&from, ip->ai_src_addr, ip->ai_src_len) ||
	    !address_from_socket(&to, ip->ai_dst_addr, ip->ai_dst_len))
		return NULL;
	struct ip_cm_header header = {
		.ip_version = address_is_v4(&to) ? 0x40 : 0x60,
		.source_port = htobe16(from.port),
		.source = header_form(&from),
		.destination = header_form(&to),
	};
	struct sockaddr_ib source = native_address(&path->sgid, ip->ai_port_space, from.port);
	struct sockaddr_ib destination = native_address(&path->dgid, ip->ai_port_space, to.port);
	struct rdma_addrinfo *twin = malloc(sizeof(*twin));

	if (!twin)
		return NULL;
	source.sib_pkey = destination.sib_pkey = path->pkey;
	source.sib_flowinfo = destination.sib_flowinfo =
		htobe32(be32toh(path->flowlabel_hoplimit) >> 8);
	*twin = (struct rdma_addrinfo){
		.ai_flags = ip->ai_flags,
		.ai_family = AF_IB,
		.ai_qp_type = ip->ai_qp_type,
		.ai_port_space = ip->ai_port_space,
		.ai_route_len = ip->ai_route_len,
		.ai_route = duplicate(ip->ai_route, ip->ai_route_len),
		.ai_connect_len = sizeof(header),
		.ai_connect = duplicate(&header, sizeof(header)),
	};
	if (twin->ai_route && twin->ai_connect &&
	    cm_addrinfo_set_source(twin, &source, sizeof(source)) &&
	    cm_addrinfo_set_destination(twin, &destination, sizeof(destination)))
		return twin;
	rdma_freeaddrinfo(twin);
	return NULL;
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

/* Returns the new head of the list. */
static struct rdma_addrinfo *add_route(struct rdma_addrinfo *info,
				       const struct rdma_addrinfo *hints)
{
	struct acm_question question = {
		.source = info->ai_src_addr,
		.destination = info->ai_dst_addr,
		.path = hinted_path(hints),
		.from_cache_only = hints->ai_flags & (RAI_NUMERICHOST | RAI_NOROUTE),
	};
	struct acm_answer answer;
	const struct sockaddr *source = (const struct sockaddr *)&answer.source;

	if (!acm_resolve(&question, ACM_TIMEOUT_MS, &answer))
		return info;
	size_t size = answer.path_count * sizeof(answer.paths[0]);
	info->ai_route = duplicate(answer.paths, size);
	if (!info->ai_route)
		return info;
	info->ai_route_len = size;
	if (!info->ai_src_addr)
		cm_addrinfo_set_source(info, source, cm_address_size(source));

	struct rdma_addrinfo *twin = native_twin(info, &answer.paths[0].path);
	if (!twin)
		return info;
	twin->ai_next = info;
	return twin;
}

static bool is_whole_or_absent(const struct sockaddr *address, socklen_t size)
{
	return !size ||
	       (address && size >= sizeof(sa_family_t) && size >= cm_address_size(address) &&
		size <= sizeof(struct sockaddr_storage));
}

/* Returns 0 or an EAI_* code. */
static int fill_in(const char *node, const char *service, const struct rdma_addrinfo *hints,
		   struct rdma_addrinfo *info)
{
	int code = choose_service_type(info);

	if (code)
		return code;
	if (!cm_addrinfo_set_source(info, hints->ai_src_addr, hints->ai_src_len) ||
	    !cm_addrinfo_set_destination(info, hints->ai_dst_addr, hints->ai_dst_len))
		return EAI_MEMORY;
	if (node || service)
		return resolve_name(node, service, info);
	const struct sockaddr *either = info->ai_dst_addr ? info->ai_dst_addr : info->ai_src_addr;
	if (!info->ai_family && either)
		info->ai_family = either->sa_family;
	return 0;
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

	struct rdma_addrinfo *info = malloc(sizeof(*info));
	if (!info)
		return with_errno(-ENOMEM);
	*info = (struct rdma_addrinfo){
		.ai_flags = hints->ai_flags,
		.ai_family = hints->ai_family,
		.ai_qp_type = hints->ai_qp_type,
		.ai_port_space = hints->ai_port_space,
	};
	int code = fill_in(node, service, hints, info);
	if (code) {
		rdma_freeaddrinfo(info);
		return code;
	}
	*res = info->ai_flags & RAI_PASSIVE ? info : add_route(info, hints);
	return 0;
}
