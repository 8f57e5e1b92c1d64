#include "rsocket/common/name.h"

#include <linux/rtnetlink.h>
#include <string.h>
#include <unistd.h>

#include "base/io.h"
#include "base/private_table.h"
#include "cm/internal.h"
#include "rsocket/common/settings.h"

#define V4_WORD 3

struct name name_from_socket(const void *from)
{
	struct name name = {0};

	if (((const struct sockaddr *)from)->sa_family == AF_IB)
		memcpy(&name.ib, from, sizeof(name.ib));
	else
		address_from_socket(&name.ip, from, cm_address_size(from));
	return name;
}

union socket_name name_to_socket(const struct name *name, int family)
{
	union socket_name to = {name->ib};

	if (family == AF_INET6 && address_is_v4(&name->ip))
		to.ip.v6 = (struct sockaddr_in6){AF_INET6, htons(name->ip.port),
						 .sin6_addr = name->ip.host};
	else if (!name->ib.sib_family)
		address_to_socket(&name->ip, &to.ip);
	return to;
}

int name_take(struct name *name, int family, const struct sockaddr *from, socklen_t length)
{
	union socket_name copy = {{.sib_family = family}};
	size_t full = cm_address_size(&copy.any);

	if (length > sizeof(struct sockaddr_storage))
		return -EINVAL;
	if (!io_can_access(from, size_min(length, full), false))
		return -EFAULT;
	if (length < (family == AF_INET6 ? offsetof(struct sockaddr_in6, sin6_scope_id) : full))
		return -EINVAL;
	memcpy(&copy, from, size_min(length, full));
	*name = name_from_socket(&copy);
	return copy.any.sa_family == family ? 0 : -EAFNOSUPPORT;
}

int name_give(const struct name *name, int family, struct sockaddr *to, socklen_t *length)
{
	union socket_name whole = name_to_socket(name, family);
	int error = option_give_bytes(&whole, cm_address_size(&whole.any), to, length);

	if (!error)
		*length = cm_address_size(&whole.any);
	return error;
}

struct address address_as_destination(struct address address)
{
	if (!address_is_wildcard(&address))
		return address;
	if (address_is_v4(&address))
		address.host.s6_addr32[V4_WORD] = htonl(INADDR_LOOPBACK);
	else
		address.host = in6addr_loopback;
	return address;
}

/* Connecting a UDP socket sends nothing, and makes the kernel choose a route. */
static int ask_for_route(const struct address *destination, bool from_itself,
			 struct address *source)
{
	struct address host = {.host = destination->host, .scope = destination->scope};
	union socket_address name;
	socklen_t length = address_to_socket(&host, &name);
	int fd = sys_socket(name.any.sa_family, SOCK_DGRAM, 0);

	if (fd < 0)
		return fd;
	long error = from_itself ? sys_call(SYS_bind, fd, &name, length) : 0;
	address_to_socket(destination, &name);
	if (!error)
		error = sys_call(SYS_connect, fd, &name, length);
	if (!error && !address_of_local_end(source, fd))
		error = -EADDRNOTAVAIL;
	sys_close(fd);
	return (int)error;
}

int address_of_source(const struct address *destination, struct address *source)
{
	return ask_for_route(destination, false, source);
}

/* A bind alone proves nothing where ip_nonlocal_bind is set. */
bool address_is_local(const struct address *address)
{
	bool v4 = address_is_v4(address);
	struct address source;

	if (address_is_loopback(address))
		return true;
	if (v4 && IN_MULTICAST(ntohl(address->host.s6_addr32[V4_WORD])))
		return false;
	return ask_for_route(address, v4, &source) == 0 && address_same_host(&source, address);
}

struct route_message {
	struct nlmsghdr header;
	struct rtmsg route;
	char attributes[1024];
};

static void add_attribute(struct route_message *message, int type, const void *value, size_t size)
{
	struct rtattr *added = (void *)((char *)message + message->header.nlmsg_len);

	*added = (struct rtattr){(unsigned short)RTA_LENGTH(size), (unsigned short)type};
	memcpy(RTA_DATA(added), value, size);
	message->header.nlmsg_len += RTA_SPACE(size);
}

static void add_end(struct route_message *message, int type, int port_type,
		    const struct address *end)
{
	struct in6_addr host;

	add_attribute(message, type, &host, address_to_host(end, &host));
	add_attribute(message, port_type, &(uint16_t){htons(end->port)}, sizeof(uint16_t));
}

static int exchange(void *argument)
{
	struct route_message *message = argument;
	int fd = sys_socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK, NETLINK_ROUTE);

	if (fd < 0)
		return fd;
	sys_send(fd, message, message->header.nlmsg_len, 0);
	int size = (int)sys_recv(fd, message, sizeof(*message), 0);
	sys_close(fd);
	return size < 0 || message->header.nlmsg_type == RTM_NEWROUTE ? size : -ENETUNREACH;
}

static struct rtattr *find_attribute(struct rtattr *at, long left, int type)
{
	while (RTA_OK(at, left) && at->rta_type != type)
		at = RTA_NEXT(at, left);
	return RTA_OK(at, left) ? at : NULL;
}

static uint32_t number_in(const struct rtattr *attribute)
{
	return attribute ? *(const uint32_t *)RTA_DATA(attribute) : 0;
}

int next_hop_of(const struct packet_kind *kind, struct next_hop *hop)
{
	struct route_message message = {
		{.nlmsg_len = NLMSG_LENGTH(sizeof(message.route)),
		 .nlmsg_type = RTM_GETROUTE,
		 .nlmsg_flags = NLM_F_REQUEST},
		{.rtm_family = address_is_v4(&kind->to) ? AF_INET : AF_INET6, .rtm_tos = kind->tos},
		{0},
	};

	add_end(&message, RTA_SRC, RTA_SPORT, &kind->from);
	add_end(&message, RTA_DST, RTA_DPORT, &kind->to);
	add_attribute(&message, RTA_IP_PROTO, &kind->protocol, sizeof(kind->protocol));
	add_attribute(&message, RTA_OIF, &kind->interface, sizeof(kind->interface));
	add_attribute(&message, RTA_MARK, &kind->mark, sizeof(kind->mark));
	add_attribute(&message, RTA_UID, &kind->user, sizeof(kind->user));
	int size = in_private_table(exchange, &message);
	if (size < 0)
		return size;

	struct rtattr *all = (void *)message.attributes;
	long left = size - (long)offsetof(struct route_message, attributes);
	struct rtattr *metrics = find_attribute(all, left, RTA_METRICS);
	*hop = (struct next_hop){.interface = number_in(find_attribute(all, left, RTA_OIF)),
				 .is_local = message.route.rtm_type == RTN_LOCAL};
	if (metrics)
		hop->mtu = number_in(
			find_attribute(RTA_DATA(metrics), (long)RTA_PAYLOAD(metrics), RTAX_MTU));
	return 0;
}

uint32_t address_interface(const struct address *source, const struct address *destination)
{
	struct packet_kind kind = {*source, *destination, IPPROTO_UDP, .user = geteuid()};
	struct next_hop hop;

	if (destination->scope || source->scope)
		return destination->scope ? destination->scope : source->scope;
	return next_hop_of(&kind, &hop) ? 0 : hop.interface;
}
