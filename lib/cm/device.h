/* The verbs devices: one shared context each, opened at first use. Safe from any thread. */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>

#include "base/list.h"
#include "cm/verb.h"

#define CM_NO_INDEX UINT32_MAX

struct cm_device {
	struct ibv_context *verbs;
	__be64 guid;
	uint32_t index;		     /* the kernel's, or CM_NO_INDEX */
	uint8_t responder_resources; /* the most that a QP may have */
	uint8_t initiator_depth;
	_Atomic bool removed; /* a device of the same name that appears later is another */

	/* Guarded by the lock in device.c; `pd` does not change while the device is held. */
	struct link link;
	struct ibv_pd *pd;
	struct ibv_xrcd *xrcd;
	unsigned holds;
	bool is_known_to_program; /* through an id or a list, now or earlier */
	bool inherited;		  /* through fork(): its domains are the parent's */
};

/* 0 if there is a device. Else -ENODEV, or -ENOMEM if too little memory may be locked. */
int cm_check_devices(void);

/* Finds and holds the device that the kernel names. It then has its default domain. */
int cm_device_hold(__be64 guid, uint32_t index, bool for_program, struct cm_device **held);
void cm_device_release(struct cm_device *device);

/* The default XRC domain, or NULL with errno set. */
struct ibv_xrcd *cm_device_xrcd(struct cm_device *device);

/* True for InfiniBand and RoCE, false for iWARP. */
static inline bool cm_device_has_paths(const struct cm_device *device)
{
	return device->verbs->device->transport_type == IBV_TRANSPORT_IB;
}
