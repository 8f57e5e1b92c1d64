/*
 * Lanes over shared memory: two rings in a sealed memfd. They are always recoverable. A lane cannot
 * tell that its peer has died; the owner learns that from the socket that it keeps to the peer.
 *
 * The two ends set a lane up over a connected Unix SOCK_SEQPACKET socket, whose peer the caller has
 * checked. All three calls are for the service thread, never wait, and return 0 or a negative error
 * number: -EAGAIN until the peer's message is there, -EPROTO for a bad one or another version.
 *
 *	shm_lane_offer()  ->  shm_lane_accept()
 *	shm_lane_confirm()  <-
 */
#pragma once

#include "transport/lane.h"

#define SHM_RING_MIN ((size_t)16 * 1024)
#define SHM_RING_DEFAULT ((size_t)1024 * 1024)
#define SHM_RING_MAX ((size_t)64 * 1024 * 1024)

/* `ring_bytes` is for each direction; 0 means the default, and others are brought into range. */
int shm_lane_offer(int socket, size_t ring_bytes, lane_notify_fn *notify, void *owner,
		   struct lane **lane);
int shm_lane_accept(int socket, lane_notify_fn *notify, void *owner, struct lane **lane);

/* Until this succeeds the offered lane may only be destroyed. */
int shm_lane_confirm(int socket, struct lane *lane);
