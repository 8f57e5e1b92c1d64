/* Socket addresses as rsockets take and give them. */
#pragma once

#include <infiniband/ib.h>

#include "base/address.h"

/* An IP address or, for AF_IB alone, a native one. The other member is zero. */
struct name {
	struct address ip;
	struct sockaddr_ib ib;
};

/* cm_address_size() gives its length. */
union socket_name {
	struct sockaddr_ib ib;
	union socket_address ip;
	struct sockaddr any;
};

/* `from` is a whole address of its family. */
struct name name_from_socket(const void *from);

/* An IPv4 address takes its mapped form only if `family` is AF_INET6. */
union socket_name name_to_socket(const struct name *name, int family);

/* Copies the program's address, which must be of `family`: 0, or the kernel's error. */
int name_take(struct name *name, int family, const struct sockaddr *from, socklen_t length);

/* As getsockname() does it: cuts the name to `*length`, and leaves its full length there. */
int name_give(const struct name *name, int family, struct sockaddr *to, socklen_t *length);

/* A connection to the wildcard goes to this host. */
struct address address_as_destination(struct address address);

/* Whether one of this network namespace's interfaces has the address. */
bool address_is_local(const struct address *address);

/* The address from which the kernel would send to `destination`: 0 or a negative error number. */
int address_of_source(const struct address *destination, struct address *source);

/* All that routing rules can tell packets apart by. */
struct packet_kind {
	struct address from, to;
	uint8_t protocol, tos;
	uint32_t interface, mark, user; /* of the socket; an `interface` of 0 is any */
};

struct next_hop {
	uint32_t interface, mtu; /* an `mtu` of 0 is the interface's */
	bool is_local;
};

/* What the routing table says, before IPsec has its turn: 0 or a negative error number. */
int next_hop_of(const struct packet_kind *kind, struct next_hop *hop);

/* The index of the interface through which the kernel would send between the two, or 0. */
uint32_t address_interface(const struct address *source, const struct address *destination);
