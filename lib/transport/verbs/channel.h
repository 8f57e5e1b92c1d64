/*
 * Connection manager ids on the process's shared channel. Everything here is for the service
 * thread, and returns 0 or a negative error number. An open id keeps a hold on that thread. A
 * forked child must forget its ids without closing them.
 */
#pragma once

#include <rdma/rdma_cma.h>
#include <stdbool.h>

#include "base/list.h"
#include "cm/verb.h"

struct verbs_id;

/*
 * The event is a copy that has been acknowledged, so the handler may close the id. It must do so at
 * once on RDMA_CM_EVENT_DEVICE_REMOVAL. A connection request goes to the listener's handler, which
 * may take event->id with verbs_id_adopt(); one that it leaves is rejected.
 */
typedef void verbs_event_fn(struct verbs_id *id, const struct rdma_cm_event *event);

/* Zeroed, it is closed. Any rdma_* call that does not wait may be made on `cm`. */
struct verbs_id {
	struct rdma_cm_id *cm;
	verbs_event_fn *handle;
	struct link link; /* among its channel's ids */
};

/* -ENODEV on a machine without RDMA. */
int verbs_id_open(struct verbs_id *id, enum rdma_port_space space, verbs_event_fn *handle);
void verbs_id_adopt(struct verbs_id *id, const struct rdma_cm_event *request,
		    verbs_event_fn *handle);

/* Leaves `from` closed. */
void verbs_id_move(struct verbs_id *to, struct verbs_id *from, verbs_event_fn *handle);

/* Does nothing to a closed id. Destroy its queue pair first. */
void verbs_id_close(struct verbs_id *id);

/*
 * Short of descriptors, libibverbs finds no device. If that happens as it first loads its
 * providers, it complains on standard error and never tries again.
 */
bool descriptors_are_scarce(void);

/* For an id that is on a device. */
static inline bool verbs_is_iwarp(const struct rdma_cm_id *cm)
{
	return cm->verbs->device->transport_type == IBV_TRANSPORT_IWARP;
}

/* For a forked child. */
void verbs_channels_forget(void);
void verbs_asides_forget(void);
