/*
 * An id, and what the connection manager's files offer each other. They give 0 or a negative error
 * number.
 *
 * Ids, channels, events and devices also serve our own thread, so they come from base/heap.h.
 *
 * An event names its id by address, so the id must outlive it. The kernel says how many events it
 * has handed out when it lets go of an id, and we then wait until as many are acknowledged.
 */
#pragma once

#include <rdma/rdma_cma.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "base/heap.h"
#include "base/list.h"
#include "base/lock.h"
#include "cm/command.h"
#include "cm/device.h"
#include "cm/internal.h"

/* Guards the members marked with it. Nothing waits for an event under it. */
extern struct lock cm_ids_lock;

/* Added to the id's address in the events of its carriers; see own_event.c. */
#define CM_CARRIER_TAG UINT64_C(1)

struct cm_id {
	struct rdma_cm_id public;
	uint32_t handle;
	struct cm_device *device;
	bool synchronous; /* it owns its channel */

	/* Set by whichever thread learns it; each publishes nothing but itself. */
	atomic_bool unaccepted;	  /* a request: the kernel learns of this structure at accept */
	atomic_bool failed;	  /* CONNECT_ERROR was reported, so later endings are hidden */
	atomic_bool disconnected; /* DISCONNECTED was reported */
	atomic_bool abandoned;	  /* destroyed, though the kernel would not let go */

	/* Guards `groups`, and keeps public.qp from being destroyed while an event is handled. */
	struct lock qp_lock;
	struct list groups;

	struct cm_path_changes path_changes;
	struct ibv_ece local_ece, remote_ece;
	uint8_t requested_resources, requested_depth; /* as the request's event gave them */
	uint32_t shared_receives;		      /* the size of public.srq */

	/* From rdma_create_ep(). */
	struct ibv_qp_init_attr *request_qp; /* what to make for each request */
	void *connect_prefix;
	uint8_t connect_prefix_size;

	/* cm_ids_lock */
	uint32_t acknowledged;
	struct list carriers; /* see own_event.c */

	/* Set from rdma_resolve_addrinfo() until it fails, or somebody has taken the result. */
	atomic_bool resolving;
	struct rdma_addrinfo *_Atomic resolved;
};

struct cm_group;

struct cm_event {
	struct rdma_cm_event public;
	struct cm_id *counted; /* whose acknowledgement this is: for a request, the listener's */
	uint32_t *group_acknowledged; /* a multicast group's event counts there too */
	uint8_t private_data[RDMA_MAX_PRIVATE_DATA];
};

/* NULL stays NULL. */
static inline struct cm_id *cm_id_of(struct rdma_cm_id *id)
{
	return (struct cm_id *)id;
}

static inline bool cm_is_datagram(const struct cm_id *id)
{
	return id->public.qp_type == IBV_QPT_UD;
}

/* id.c */

/* As rdma_create_id(), with a type of QP. */
int cm_id_create(struct rdma_event_channel *channel, struct rdma_cm_id **created, void *context,
		 enum rdma_port_space space, enum ibv_qp_type qp_type);

/* The kernel's part in making an id. Its events will name `subject`. */
int cm_create_handle(const struct rdma_event_channel *channel, uint64_t subject,
		     enum rdma_port_space space, enum ibv_qp_type qp_type, uint32_t *handle);

/*
 * The first has the kernel drop an id or leave a group. Both give the number of events that the
 * kernel has handed out for it, or an error.
 */
long cm_release_handle(const struct rdma_event_channel *channel, uint32_t number, uint32_t handle);
long cm_move_handle(const struct rdma_event_channel *from, const struct rdma_event_channel *to,
		    uint32_t handle);

/* Adds one to a counter under cm_ids_lock, and waits for it to reach `events`. */
void cm_acknowledge(uint32_t *counter);
void cm_await_acknowledgements(const uint32_t *counter, uint32_t events);

/* event.c */

/* Acknowledges id->event, if there is one. */
void cm_drop_event(struct cm_id *id);

/*
 * Who waits for a command's event: a synchronous id, or nobody. Ask before the command, since the
 * thread that fetches the event of an asynchronous id may destroy it at once.
 */
static inline struct cm_id *cm_waiter(struct cm_id *id)
{
	return id->synchronous ? id : NULL;
}

/* Passes on the command's `error`, or waits for the event and gives its error. */
int cm_complete(struct cm_id *waiter, int error);

/* route.c */

/* These copy the kernel's view into the id. The first also ties it to its device. */
int cm_learn_addresses(struct cm_id *id);
int cm_learn_paths(struct cm_id *id);

bool cm_is_on_infiniband(const struct cm_id *id);

/* qp.c. Without a QP, the transitions do nothing. */

int cm_qp_connect(struct cm_id *id, uint8_t responder_resources, uint8_t initiator_depth);
int cm_qp_stop(struct cm_id *id, enum ibv_qp_state state);

/* connect.c */

/* The connecting end's last step, for an id with a QP. */
int cm_finish_connect(struct cm_id *id);

/* multicast.c */

/* Fills in a group's event and attaches the QP. False if the caller is not to see it. */
bool cm_group_handle_event(struct cm_group *group, struct cm_event *event);
void cm_groups_detach(struct cm_id *id); /* under id->qp_lock */
void cm_groups_free(struct cm_id *id);

/* own_event.c */

int cm_own_event_post(struct cm_id *id, enum rdma_cm_event_type type, int status, uint64_t arg);

/* Replaces a carrier's event with the one that it carries. False if there is nothing to report. */
bool cm_own_event_receive(struct cm_id *id, uint32_t carrier_handle, struct rdma_cm_event *event);
void cm_own_events_move(struct cm_id *id);
void cm_own_events_cancel(struct cm_id *id);

/* addrinfo.c */

/* One entry with all that it points to, for rdma_freeaddrinfo(). NULL without memory. */
struct rdma_addrinfo *cm_addrinfo_copy(const struct rdma_addrinfo *draft);

/* lookup.c */

/* Asks the subnet administrator through each active port in turn. */
int cm_lookup_service(const char *node, const char *service, const struct rdma_addrinfo *hints,
		      struct rdma_addrinfo **found);

/* Handles the kernel's answer to a service lookup. Returns the event's status. */
int cm_lookup_finish(struct cm_id *id, int status);
