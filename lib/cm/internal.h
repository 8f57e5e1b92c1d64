/* What the layers above need from the connection manager beyond its public calls. */
#pragma once

#include <rdma/rdma_cma.h>
#include <stdbool.h>

#include "base/check.h"

/*
 * Closes every device that no id and no rdma_get_devices() list uses. The next use opens it again,
 * with the credentials of that time. Call it only when nothing made on such a device is left.
 * A program that knows of RDMA may keep a context beyond its ids, so unless own_fd_claims_devices
 * is set this closes only devices that have been removed.
 */
void cm_close_idle_devices(void);

/* 0 for NULL or a family that the kernel does not take. */
socklen_t cm_address_size(const struct sockaddr *address);

/* Whether this process, or its parent, has come across an iWARP device. It looks for none. */
bool cm_saw_iwarp(void);

/*
 * As rdma_resolve_route() on an asynchronous id, but never waits for ibacm. The kernel asks that
 * daemon too, in the background. 0 or a negative error number.
 */
MUST_CHECK int cm_resolve_route_in_kernel(struct rdma_cm_id *id, int timeout_ms);

/* Changes to the path that an id's QP is given. Zeroed, it changes nothing. */
struct cm_path_changes {
	enum ibv_mtu mtu;      /* both ends must choose the same */
	uint8_t traffic_class; /* of the packets that this end sends */
	/*
	 * A connecting id: may fill in the rest from the peer's reply, before the QP is connected.
	 */
	void (*read_reply)(struct cm_path_changes *changes, const struct rdma_cm_event *reply);
};

struct cm_path_changes *cm_path_changes(struct rdma_cm_id *id);

/*
 * For a channel whose queues have been destroyed. On a device that has gone that fails with EIO,
 * and libibverbs then keeps the channel's descriptor open. This does not.
 */
void cm_destroy_comp_channel(struct ibv_comp_channel *channel);
