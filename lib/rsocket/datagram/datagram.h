/*
 * Datagram rsockets. The program's descriptor is a kernel UDP socket, which does the binding, the
 * names and most options. Datagrams go over it, behind a header that names the sender's queue pair,
 * until both ends know a UD route to each other. Call these as socket.h says.
 */
#pragma once

#include "rsocket/common/settings.h"
#include "wait/endpoint.h"

/* Makes the UDP socket `fd` a datagram rsocket. */
int datagram_install(int fd, int family, const struct rsocket_settings *settings);

int datagram_connect(struct endpoint *endpoint, int fd, const struct sockaddr *address,
		     socklen_t length);
int datagram_shutdown(struct endpoint *endpoint, int fd, int how);

/* As sendmsg() and recvmsg(), waiting included; they may give -ERESTART. */
ssize_t datagram_send(struct endpoint *endpoint, int fd, const struct msghdr *message, int flags);
ssize_t datagram_recv(struct endpoint *endpoint, int fd, struct msghdr *message, int flags);

/* The size of the next datagram, for FIONREAD. */
int datagram_next_size(struct endpoint *endpoint);

int datagram_set_option(struct endpoint *endpoint, int fd, int level, int name, const void *value,
			socklen_t length);
int datagram_get_option(struct endpoint *endpoint, int fd, int level, int name, void *value,
			socklen_t *length);
