/*
 * How two processes on one host meet: one listens on a Unix SOCK_SEQPACKET socket at a place, the
 * other calls there, and they exchange messages of fixed sizes. Anybody may listen or call, so
 * nothing that arrives is trusted, and no descriptor that comes with it can hold us up.
 *
 * Nothing here waits. Results are a descriptor of ours or 0, or a negative error number.
 */
#pragma once

#include <sys/un.h>

#include "base/address.h"
#include "base/check.h"

struct meeting_place {
	struct sockaddr_un address;
	socklen_t length;
};

/* A name in the abstract namespace, which only this network namespace can reach. */
struct meeting_place meeting_abstract(const char *format, ...)
	__attribute__((format(printf, 1, 2)));

/*
 * The file that `fd` names or, given a `name`, the one in that directory, however long its path.
 * `fd` is in the private table, and the place serves in either.
 */
struct meeting_place meeting_file(int fd, const char *name);

/* A new socket, bound at `place` unless that is NULL. */
MUST_CHECK int meeting_open(const struct meeting_place *place);

/* Binds `fd` to a new file in `directory`. */
MUST_CHECK int meeting_bind(int fd, int directory, const char *name);

/* Lets every user call that file. Returns an O_PATH descriptor of what then has the name. */
MUST_CHECK int meeting_open_to_all(int directory, const char *name);

/* Closes a harmless descriptor of the private table's, from either table. */
void meeting_close_private(int fd);

/* The same in every mount namespace. */
struct socket_file {
	uint64_t device, inode;
	uint64_t changed_at; /* nanoseconds since 1970 */
	uid_t user;
	bool has_name;
};

/* False unless `fd` names a socket's file. It never waits for a file server. */
MUST_CHECK bool meeting_describe(int fd, struct socket_file *file);

/* An O_PATH descriptor of the socket's file that has the name: -ENOTSOCK for any other kind. */
MUST_CHECK int meeting_find_file(int directory, const char *name, struct socket_file *file);

struct lane;

/* Destroys a lane that was being set up, from either table. */
void shm_lane_discard(struct lane *lane);

/* -ECONNREFUSED if nobody listens there, -EAGAIN if too many callers wait. */
MUST_CHECK int meeting_call(int fd, const struct meeting_place *place);

/* -EAGAIN until somebody calls. */
MUST_CHECK int meeting_accept(int listener);

/* Service thread only. Stops watching `*fd`, closes it and sets it to -1, unless it is negative. */
void meeting_close(int *fd);

/*
 * 1 if the user at the other end of `fd` owns the TCP socket that tcp_socket_owner() finds for the
 * addresses, 0 if not, or that function's error.
 */
MUST_CHECK int meeting_is_with_owner(int fd, const struct address *local,
				     const struct address *remote);

/* `attached` is a descriptor to send along, or -1. */
MUST_CHECK int meeting_send(int fd, const void *message, size_t size, int attached);

/*
 * -EAGAIN until there is a message, -ECONNRESET if none will come, and -EPROTO if it has another
 * size or too many descriptors. `attached` is NULL if none may come. Otherwise it gets one or -1,
 * whatever the result, and the caller closes it: with foreign_close(), unless it is harmless.
 */
MUST_CHECK int meeting_receive(int fd, void *message, size_t size, int *attached);
