/*
 * Lanes over shared memory: two rings in a sealed memfd. A lane cannot
 * tell that its peer has died; the owner learns that from the socket that it keeps to the peer.
 *
 * The two ends set a lane up over a connected Unix SOCK_SEQPACKET socket, whose peer the caller has
 * checked. All three calls are for the service thread, never wait, and return 0 or a negative error
 * number: -EAGAIN until the peer's message is there, -EPROTO for another version's, and -EBADMSG
 * for a bad one.
 *
 *	shm_lane_offer()  ->  shm_lane_accept()
 *	shm_lane_confirm()  <-
 */
#pragma once

#include "transport/lane.h"

#define SHM_RING_MIN ((size_t)16 * 1024)
#define SHM_RING_DEFAULT ((size_t)1024 * 1024)
/* A recoverable lane holds only what its reader is about to read. */
#define SHM_RING_RECOVERABLE ((size_t)512 * 1024)

/* The default for a recoverable lane under a limit on address space. */
#define SHM_RING_TIGHT ((size_t)256 * 1024)

#define SHM_RING_MAX ((size_t)64 * 1024 * 1024)

/* The version in the greeting, on which both ends must agree. */
enum shm_kind {
	SHM_PLAIN = 1,	     /* for rsockets, which have no other path */
	SHM_RECOVERABLE = 4, /* beside a TCP socket, and only within the budget */
};

/* `ring_bytes` is for each direction; 0 means the default, and others are brought into range. */
int shm_lane_offer(int socket, enum shm_kind kind, size_t ring_bytes, lane_notify_fn *notify,
		   void *owner, struct lane **lane);
int shm_lane_accept(int socket, enum shm_kind kind, lane_notify_fn *notify, void *owner,
		    struct lane **lane);

/* Until this succeeds the offered lane may only be destroyed. */
int shm_lane_confirm(int socket, enum shm_kind kind, struct lane *lane);
