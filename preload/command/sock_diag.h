/* The kernel's counts for the TCP sockets of a network namespace, which need no rights. */
#pragma once

#include "command/command.h"

struct tcp_socket {
	uint64_t cookie;
	struct address local, peer;
	uint32_t inode, user; /* the inode is 0 before accept() and after close() */
	uint64_t bytes;	      /* both ways */
	uint32_t segments_in, segments_out, segment_bytes;
	uint64_t pause; /* since its last data */
};

typedef ARRAY_OF(struct tcp_socket) tcp_sockets;

/* Sets of TCP's states, as the kernel numbers them; libc's header clashes with linux/tcp.h. */
#define STATES_LISTENING (1 << 10)
/* ESTABLISHED, FIN_WAIT1, FIN_WAIT2, CLOSE_WAIT, LAST_ACK and CLOSING. */
#define STATES_CONNECTED (1 << 1 | 1 << 4 | 1 << 5 | 1 << 8 | 1 << 9 | 1 << 11)

int diag_open(void);

/* Adds the sockets that are in these states. 0 or a negative error number. */
int diag_dump(int fd, uint32_t states, bool with_counts, tcp_sockets *found);

/* Asks for a notice of each socket that is destroyed, which is extra work for the kernel. */
bool diag_subscribe(int fd);

/* Some of those that have come, without waiting. */
tcp_sockets diag_notices(int fd);

/* No more will come. Returns how many found no room. */
uint32_t diag_unsubscribe(int fd);
