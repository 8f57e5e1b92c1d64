/*
 * How rsockets on one host find each other. A bound rsocket holds a Unix socket in the abstract
 * namespace, named after its address and port; a listener listens on it, and a client connects from
 * it. Anyone can take such a name, so the client checks whom it has reached.
 *
 * Nothing here waits. Results are a descriptor of ours or 0, or a negative error number.
 */
#pragma once

#include "rsocket/common/name.h"

struct local_port {
	struct address address;
	bool dual_stack; /* the IPv6 wildcard, taking IPv4 too */
};

/*
 * Takes the port's name, if the kernel would let the caller bind it, and it overlaps none that is
 * taken. Port 0 becomes a free one.
 */
int local_bind(struct local_port *port);

/*
 * Connects `*fd` to the listener for `destination`, and introduces it as `from`. With `*fd` at -1,
 * it binds `from` first; the caller closes `*fd` whatever the result. -ECONNREFUSED if there is no
 * listener to be trusted, -EAGAIN if its backlog is full.
 */
int local_connect(int *fd, struct local_port *from, const struct address *destination);

/* The client's source address, where it has bound none. */
struct address local_source(const struct address *bound, const struct address *destination);

/* Reads and checks an accepted client's introduction: -EAGAIN until it is there. */
int local_meet(int fd, const struct local_port *listener, struct address *local,
	       struct address *peer);
