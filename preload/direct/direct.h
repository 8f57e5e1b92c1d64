/*
 * `direct`: the program's TCP socket stands for an rsocket from the first byte, for peers that
 * speak rsockets themselves. A listener takes TCP clients too, and a connect falls back to TCP.
 *
 * The wrappers offer their calls here first, outside any guard. True means that the call was ours,
 * and `*result` and errno are its outcome; false leaves it to the kernel.
 */
#pragma once

#include <stdbool.h>
#include <sys/socket.h>

#include "core/rules/rules.h"
#include "wait/endpoint.h"

/* Makes a new UDP socket a datagram rsocket, if preload_config asks for that. */
void direct_note_socket(int fd, int domain, int type, int protocol);

/* The kernel's listen() has succeeded. True if the socket takes rsocket clients too. */
bool direct_listen(int fd, int backlog);

/*
 * The TCP socket of a new stream has been accepted, or has begun to connect. True if its route has
 * made it ours instead. Call this one inside a guard.
 */
bool direct_take_over(struct endpoint *stream, int fd, const struct route *route, bool accepted,
		      const struct address *peer);

/*
 * Closes the listeners' rsockets until they are next used, so that our thread can end. The second
 * closes only those on verbs, since a device serves only the credentials that opened it.
 */
void direct_pause_listeners(void);
void direct_pause_verbs_listeners(void);

/* Whether the r* calls answer for the socket's names and options. */
bool direct_is_rsocket(int fd);

/* The result may be a plain TCP connection. */
bool direct_accept(int fd, struct sockaddr *from, socklen_t *length, int flags, int *result);
bool direct_connect(int fd, const struct sockaddr *to, socklen_t length, int *result);
bool direct_shutdown(int fd, int how, int *result);

/* The kernel has answered an ioctl() on the socket; corrects the count of unread bytes. */
void direct_correct_count(struct endpoint *endpoint, unsigned request, unaligned_int *count);
