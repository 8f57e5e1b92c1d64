/*
 * Ringing across network namespaces, which the doorbell's abstract name does not cross. A process
 * has a second doorbell socket, whose file is unlinked as soon as it is made. It gives its peers a
 * "handle", an O_PATH descriptor of that file, through which they connect a "line". So nothing is
 * left behind by a killed process, and no peer holds a socket of another's namespace.
 *
 * Service thread only. Results are 0 or a negative error number.
 */
#pragma once

#include <stdint.h>

#include "base/check.h"
#include "base/list.h"

/* One for each peer process, shared by the lanes to it. */
struct bell_line {
	int fd;
	unsigned users;
	uint64_t device, inode;
	uint64_t name; /* of the peer's doorbell, since a dead one's inode may be used again */
	struct link link;
};

/* Any thread, under a hold on ours: sees that `count` datagram sockets are ready to be taken. */
void bell_sockets_make(size_t count);

/* One of these, or else a new one. */
MUST_CHECK int bell_socket_take(void);

/*
 * Binds the datagram socket `fd` to a file in `directory` for a moment, and returns the handle.
 * Handles and `directory` are in the private table, and the sockets in the program's.
 */
MUST_CHECK int bell_line_make_handle(int fd, int directory);

/* A new line to the socket behind a peer's handle. -EMFILE if lines have used up their share. */
MUST_CHECK int bell_line_open(int handle, struct bell_line **line);

/* Once the doorbell's name is known: returns `line`, or in its place one that leads there too. */
MUST_CHECK struct bell_line *bell_line_share(struct bell_line *line, uint64_t name);

/* `line` may be NULL. */
void bell_line_put(struct bell_line *line);

void bell_lines_forget_in_child(void);
