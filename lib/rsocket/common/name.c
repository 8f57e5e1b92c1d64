#include "rsocket/common/name.h"

#include <linux/rtnetlink.h>
#include <string.h>

#include "base/io.h"

#define V4_WORD 3

socklen_t name_length(int family)
{
	if (family == AF_IB)
		return sizeof(struct sockaddr_ib);
	return family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
}

int name_take(union name *name, int family, const struct sockaddr *from, socklen_t length)
{
	size_t shortest = family == AF_INET6 ? offsetof(struct sockaddr_in6, sin6_scope_id)
					     : name_length(family);

	if (length > sizeof(struct sockaddr_storage))
		return -EINVAL;
	if (!from && length)
		return -EFAULT;
	if (length < shortest)
		return -EINVAL;
	memset(name, 0, sizeof(*name));
	memcpy(name, from, size_min(length, name_length(family)));
	return name->any.sa_family == family ? 0 : -EAFNOSUPPORT;
}

int name_give(const union name *name, struct sockaddr *to, socklen_t *length)
{
	socklen_t full = name_length(name->any.sa_family);

	if (!length || (!to && *length))
		return -EFAULT;
	if ((int)*length < 0)
		return -EINVAL;
	if (to)
		memcpy(to, name, size_min(*length, full));
	*length = full;
	return 0;
}

union name name_of_address(const struct address *address, int family)
{
	union name name;

	memset(&name, 0, sizeof(name));
	if (family == AF_INET6 && address_is_v4(address))
		name.ip.v6 = (struct sockaddr_in6){.sin6_family = AF_INET6,
						   .sin6_port = htons(address->port),
						   .sin6_addr = address->host};
	else
		address_to_socket(address, &name.ip);
	return name;
}

struct address name_to_address(const union name *name)
{
	struct address address = {0};

	address_from_socket(&address, &name->any, sizeof(name->ip));
	return address;
}

union name name_for_cm(const union name *name)
{
	if (name->any.sa_family == AF_IB)
		return *name;

	struct address address = name_to_address(name);
	return name_of_address(&address, AF_UNSPEC);
}

union name name_from_cm(const void *from, int family)
{
	union name name = {.ib = {0}};

	memcpy(&name, from, name_length(((const struct sockaddr *)from)->sa_family));
	if (name.any.sa_family == AF_IB)
		return name;

	struct address address = name_to_address(&name);
	return name_of_address(&address, family);
}

bool address_is_wildcard(const struct address *address)
{
	return address_is_v4(address) ? !address->host.s6_addr32[V4_WORD]
				      : IN6_IS_ADDR_UNSPECIFIED(&address->host);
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

struct route_end {
	struct rtattr header;
	struct in6_addr host;
};

/* The kernel takes an IPv4 address from the start of an attribute that is longer. */
static struct route_end route_end(unsigned short type, const struct address *address)
{
	struct route_end end = {{sizeof(end), type}, address->host};

	if (address_is_v4(address))
		end.host.s6_addr32[0] = address->host.s6_addr32[3];
	return end;
}

uint32_t address_interface(const struct address *source, const struct address *destination)
{
	if (destination->scope || source->scope)
		return destination->scope ? destination->scope : source->scope;

	struct {
		struct nlmsghdr header;
		struct rtmsg route;
		struct route_end ends[2];
		char more[1024];
	} message = {
		{.nlmsg_len = NLMSG_LENGTH(sizeof(message.route)) + sizeof(message.ends),
		 .nlmsg_type = RTM_GETROUTE,
		 .nlmsg_flags = NLM_F_REQUEST},
		{.rtm_family = address_is_v4(destination) ? AF_INET : AF_INET6},
		.ends = {route_end(RTA_SRC, source), route_end(RTA_DST, destination)},
	};
	int fd = sys_socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK, NETLINK_ROUTE);

	if (fd < 0)
		return 0;
	sys_send(fd, &message, message.header.nlmsg_len, 0);
	long left = sys_recv(fd, &message, sizeof(message), 0) -
		    (long)NLMSG_LENGTH(sizeof(message.route));
	sys_close(fd);
	if (message.header.nlmsg_type != RTM_NEWROUTE)
		return 0;
	for (struct rtattr *at = (void *)message.ends; RTA_OK(at, left); at = RTA_NEXT(at, left))
		if (at->rta_type == RTA_OIF)
			return *(uint32_t *)RTA_DATA(at);
	return 0;
}
