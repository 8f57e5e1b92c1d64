/* Who is behind a socket on this host. The lookups give 0 or a negative error number. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "base/address.h"

struct socket_owner {
	uid_t user;
	uint32_t inode;
	bool took_search; /* it is bound to another device than was asked for */
};

/*
 * The owner of the TCP socket at `local` that is connected to `remote`, or with a NULL `remote` of
 * the one that listens there. -ENOENT if this network namespace has none. The scope of `local`
 * names the device to try first.
 */
int tcp_socket_owner(const struct address *local, const struct address *remote,
		     struct socket_owner *owner);

/* The same in two steps and with no search, for many lookups. The socket serves one at a time. */
int socket_owner_open(void);
int socket_owner_ask(int fd, const struct address *local, const struct address *remote,
		     struct socket_owner *owner);

/* Whether this is what every user looks like whom our user namespace cannot name. */
bool user_is_ambiguous(uid_t user);

/* The user at the other end of a Unix socket. -EPERM if our user namespace cannot name them. */
int unix_peer_user(int fd, uid_t *user);
