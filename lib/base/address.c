#include "base/address.h"

#include <arpa/inet.h>
#include <netinet/ip.h>
#include <stdio.h>
#include <string.h>

#include "base/sys.h"

#define V4_WORD 3

struct address address_from_host(const void *host, bool v4)
{
	struct address address = {.host.s6_addr32[V4_WORD - 1] = htonl(0xffff)};
	size_t first = v4 ? V4_WORD * sizeof(uint32_t) : 0;

	memcpy(address.host.s6_addr + first, host, sizeof(address.host) - first);
	return address;
}

size_t address_to_host(const struct address *address, void *host)
{
	size_t first = address_is_v4(address) ? V4_WORD * sizeof(uint32_t) : 0;

	memcpy(host, address->host.s6_addr + first, sizeof(address->host) - first);
	return sizeof(address->host) - first;
}

bool address_from_socket(struct address *address, const struct sockaddr *from, socklen_t length)
{
	union socket_address copy;

	if (!from || length < sizeof(copy.v4))
		return false;
	memcpy(&copy, from, sizeof(copy.v4));
	memset(address, 0, sizeof(*address));
	address->port = ntohs(copy.v4.sin_port);
	if (copy.any.sa_family == AF_INET) {
		address->host.s6_addr32[V4_WORD - 1] = htonl(0xffff);
		address->host.s6_addr32[V4_WORD] = copy.v4.sin_addr.s_addr;
		return true;
	}
	if (copy.any.sa_family != AF_INET6 || length < offsetof(struct sockaddr_in6, sin6_scope_id))
		return false;
	copy.v6.sin6_scope_id = 0;
	memcpy(&copy, from, length < sizeof(copy) ? length : sizeof(copy));
	address->host = copy.v6.sin6_addr;
	address->scope = copy.v6.sin6_scope_id;
	return true;
}

socklen_t address_to_socket(const struct address *address, union socket_address *to)
{
	memset(to, 0, sizeof(*to));
	if (address_is_v4(address)) {
		to->v4.sin_family = AF_INET;
		to->v4.sin_port = htons(address->port);
		to->v4.sin_addr.s_addr = address->host.s6_addr32[V4_WORD];
		return sizeof(to->v4);
	}
	to->v6.sin6_family = AF_INET6;
	to->v6.sin6_port = htons(address->port);
	to->v6.sin6_addr = address->host;
	to->v6.sin6_scope_id = address->scope;
	return sizeof(to->v6);
}

static bool address_of(struct address *address, long call, int fd)
{
	union socket_address name = {0};
	socklen_t length = sizeof(name);

	return sys_call(call, fd, &name, &length) == 0 &&
	       address_from_socket(address, &name.any, length);
}

bool address_of_local_end(struct address *address, int fd)
{
	return address_of(address, SYS_getsockname, fd);
}

bool address_of_peer(struct address *address, int fd)
{
	return address_of(address, SYS_getpeername, fd);
}

uint8_t socket_traffic_class(int fd)
{
	struct address peer;
	int v4 = sys_get_int_option(fd, IPPROTO_IP, IP_TOS);
	int v6 = sys_get_int_option(fd, IPPROTO_IPV6, IPV6_TCLASS);
	bool is_v6 = address_of_peer(&peer, fd) ? !address_is_v4(&peer) : v6 > 0;
	int value = is_v6 ? v6 : v4;

	return value > 0 ? (uint8_t)(value & ~IPTOS_ECN_MASK) : 0;
}

bool address_is_v4(const struct address *address)
{
	return IN6_IS_ADDR_V4MAPPED(&address->host);
}

bool address_is_wildcard(const struct address *address)
{
	return address_is_v4(address) ? !address->host.s6_addr32[V4_WORD]
				      : IN6_IS_ADDR_UNSPECIFIED(&address->host);
}

bool address_is_loopback(const struct address *address)
{
	if (address_is_v4(address))
		return ntohl(address->host.s6_addr32[V4_WORD]) >> IN_CLASSA_NSHIFT ==
		       IN_LOOPBACKNET;
	return IN6_IS_ADDR_LOOPBACK(&address->host);
}

bool address_same_host(const struct address *a, const struct address *b)
{
	return IN6_ARE_ADDR_EQUAL(&a->host, &b->host);
}

const char *address_format(const struct address *address, char text[ADDRESS_TEXT_BYTES])
{
	char host[INET6_ADDRSTRLEN];
	bool v4 = address_is_v4(address);

	if (v4)
		inet_ntop(AF_INET, &address->host.s6_addr32[V4_WORD], host, sizeof(host));
	else
		inet_ntop(AF_INET6, &address->host, host, sizeof(host));
	(void)snprintf(text, ADDRESS_TEXT_BYTES, v4 ? "%s:%u" : "[%s]:%u", host, address->port);
	return text;
}
