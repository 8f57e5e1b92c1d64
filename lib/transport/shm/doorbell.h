/*
 * How a process wakes a sleeping peer: a datagram to the peer's one Unix socket, naming the lane.
 * So neither side holds a descriptor for each lane, and no peer can take away a wake-up that was
 * meant for another's lane. Only a peer in another network namespace costs one: see bell_line.h.
 */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#include "base/list.h"

/* What a peer needs in order to ring one bell. Part of the set-up protocol. */
struct bell_address {
	uint64_t name;	 /* of the process's socket */
	uint32_t secret; /* datagrams without it are dropped as they are sent */
	uint32_t number;
};

struct bell {
	/* Runs on any thread, under the doorbell's lock. */
	void (*rung)(struct bell *bell);
	/* Words in shared memory, set for a ring that did not fit into the socket's queue. */
	_Atomic uint32_t *own_missed, *peer_missed;
	struct bell_address own, peer;
	struct bell_line *line; /* to a peer in another network namespace; closed with the bell */
	struct link retry, recency;
};

/*
 * On a thread of the program's, with a hold on ours: makes the sockets that a new bell may need, so
 * that our thread need not take a number in the program's table.
 */
void doorbell_prepare(bool for_other_namespace);

/* Service thread only. bell_open() needs the first three members, and fills in `own`. */
int bell_open(struct bell *bell);
void bell_close(struct bell *bell);

/* In the private table. The handle that such peers need, which stays ours; or a negative error. */
int doorbell_handle(int directory);

/* Never fails: a ring that cannot be sent now is sent again until it arrives. */
void bell_ring_peer(struct bell *bell);
