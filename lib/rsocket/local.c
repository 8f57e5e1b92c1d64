#include "rsocket/local.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/own_fd.h"
#include "base/sys.h"
#include "base/text.h"
#include "transport/shm/meeting.h"
#include "transport/shm/socket_owner.h"

#define NAME_PREFIX "rsocket/%u/"
#define DUAL_STACK_HOST "*"
#define FIRST_EPHEMERAL_PORT 32768
#define EPHEMERAL_PORTS 28232
#define HELLO_MAGIC 0x31736f72 /* "ros1" */

struct hello {
	uint32_t magic;
	uint16_t source_port, destination_port;
	uint32_t scope;
	struct in6_addr source, destination;
};

static struct meeting_place place_of(const struct local_port *port)
{
	char host[INET6_ADDRSTRLEN] = DUAL_STACK_HOST;

	if (!port->dual_stack)
		inet_ntop(AF_INET6, &port->address.host, host, sizeof(host));
	return meeting_abstract(NAME_PREFIX "%s", port->address.port, host);
}

static bool port_covers(const struct local_port *port, const struct address *address)
{
	if (port->address.port != address->port)
		return false;
	if (port->dual_stack || address_same_host(&port->address, address))
		return true;
	return address_is_wildcard(&port->address) &&
	       address_is_v4(&port->address) == address_is_v4(address);
}

static bool is_privileged(uint16_t port)
{
	return port && port < text_file_number("/proc/sys/net/ipv4/ip_unprivileged_port_start",
					       IPPORT_RESERVED);
}

/* The kernel checks the address and the privilege before it looks for a conflict. */
static int check_bind(const struct address *address)
{
	struct address trial = *address;
	union socket_address name;

	if (!is_privileged(trial.port))
		trial.port = 0;

	socklen_t length = address_to_socket(&trial, &name);
	int fd = sys_socket(name.any.sa_family, SOCK_STREAM, 0);
	if (fd < 0)
		return fd;
	sys_set_int_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
	long error = sys_call(SYS_bind, fd, &name, length);
	sys_close(fd);
	return error == -EADDRINUSE ? 0 : (int)error;
}

struct search {
	const struct local_port *port;
	char prefix[32];
	bool found;
};

/* `line` is from /proc/net/unix. Connected sockets are in nobody's way, as with SO_REUSEADDR. */
static void check_line(const char *line, void *context)
{
	struct search *search = context;
	const struct local_port *port = search->port;
	struct local_port other = {.address.port = port->address.port};
	const char *host = strstr(line, search->prefix);

	if (!host || !strstr(line, " 0005 01 "))
		return;
	host += strlen(search->prefix);
	other.dual_stack = strcmp(host, DUAL_STACK_HOST) == 0;
	if (!other.dual_stack && inet_pton(AF_INET6, host, &other.address.host) != 1)
		return;
	if (other.dual_stack == port->dual_stack &&
	    address_same_host(&other.address, &port->address))
		return;
	search->found |= port_covers(port, &other.address) || port_covers(&other, &port->address);
}

/* Our own name is taken first, so of two that race, at least one sees the other. */
static bool overlaps_another(const struct local_port *port)
{
	struct search search = {.port = port};

	(void)snprintf(search.prefix, sizeof(search.prefix), " @" NAME_PREFIX, port->address.port);
	text_file_lines("/proc/net/unix", check_line, &search);
	return search.found;
}

static int take_name(const struct local_port *port, bool exclusive)
{
	struct meeting_place place = place_of(port);
	int fd = meeting_open(&place);

	if (fd < 0 || !exclusive || !overlaps_another(port))
		return fd;
	own_fd_close(fd);
	return -EADDRINUSE;
}

static int take_port(struct local_port *port, bool exclusive)
{
	if (port->address.port)
		return take_name(port, exclusive);

	uint64_t start = clock_now();
	int fd = -EADDRINUSE;
	for (unsigned i = 0; i < EPHEMERAL_PORTS && fd == -EADDRINUSE; i++) {
		port->address.port = FIRST_EPHEMERAL_PORT + (start + i) % EPHEMERAL_PORTS;
		fd = take_name(port, exclusive);
	}
	if (fd < 0)
		port->address.port = 0;
	return fd;
}

int local_bind(struct local_port *port)
{
	int error = check_bind(&port->address);

	return error ? error : take_port(port, true);
}

static bool may_use_port(int fd, uint16_t port)
{
	uid_t user;

	return !is_privileged(port) || (unix_peer_user(fd, &user) == 0 && user == 0);
}

static bool is_trusted(int fd, const struct address *destination)
{
	uid_t user;

	if (!may_use_port(fd, destination->port))
		return false;

	int is_owner = meeting_is_with_owner(fd, destination, NULL);
	if (is_owner >= 0 || is_owner == -ENOENT)
		return is_owner != 0;
	/* Where a sandbox hides the TCP listener, only root and we ourselves are safe. */
	return unix_peer_user(fd, &user) == 0 && (user == 0 || user == geteuid());
}

struct address local_source(const struct address *bound, const struct address *destination)
{
	struct address source = *destination;

	if (!address_is_wildcard(bound))
		return *bound;
	if (address_is_v4(&source) && address_is_loopback(&source))
		source.host.s6_addr32[3] = htonl(INADDR_LOOPBACK);
	source.port = bound->port;
	return source;
}

static int say_hello(int fd, const struct address *bound, const struct address *destination)
{
	struct address source = local_source(bound, destination);
	struct hello hello = {HELLO_MAGIC,	  source.port, destination->port,
			      destination->scope, source.host, destination->host};

	return meeting_send(fd, &hello, sizeof(hello), -1) ? -ECONNREFUSED : 0;
}

int local_connect(int *fd, struct local_port *from, const struct address *destination)
{
	struct local_port listeners[] = {
		{.address = *destination},
		{.address = address_from_host(&in6addr_any, address_is_v4(destination))},
		{.dual_stack = true},
	};

	listeners[1].address.port = listeners[2].address.port = destination->port;
	for (size_t i = 0; i < ARRAY_SIZE(listeners); i++) {
		struct meeting_place place = place_of(&listeners[i]);
		int bound = *fd >= 0 ? *fd : take_port(from, false);

		if (bound < 0)
			return bound == -EADDRINUSE ? -EADDRNOTAVAIL : bound;
		*fd = bound;
		int error = meeting_call(*fd, &place);
		if (error == -ECONNREFUSED)
			continue;
		if (error)
			return error;
		if (is_trusted(*fd, destination))
			return say_hello(*fd, &from->address, destination);
		meeting_close(fd);
	}
	return -ECONNREFUSED;
}

/* A client may claim only what it could have bound, since programs grant access by address. */
int local_meet(int fd, const struct local_port *listener, struct address *local,
	       struct address *peer)
{
	struct hello hello = {0};
	int error = meeting_receive(fd, &hello, sizeof(hello), NULL);

	if (error)
		return error;
	if (hello.magic != HELLO_MAGIC)
		return -EPROTO;
	*local = (struct address){hello.destination, hello.scope, hello.destination_port};
	*peer = (struct address){hello.source, hello.scope, hello.source_port};
	bool possible = port_covers(listener, local) && address_is_local(local) &&
			address_is_v4(local) == address_is_v4(peer) && address_is_local(peer);
	return possible && may_use_port(fd, peer->port) ? 0 : -EACCES;
}
