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

/* Binds the datagram socket `fd` to a file in `directory` for a moment. Gives the handle. */
MUST_CHECK int bell_line_make_handle(int fd, int directory, int *handle);

/* A new line to the socket behind a peer's handle. -EMFILE if lines have used up their share. */
MUST_CHECK int bell_line_open(int handle, struct bell_line **line);

/* Once the doorbell's name is known: returns `line`, or in its place one that leads there too. */
MUST_CHECK struct bell_line *bell_line_share(struct bell_line *line, uint64_t name);

/* `line` may be NULL. */
void bell_line_put(struct bell_line *line);

void bell_lines_forget_in_child(void);
