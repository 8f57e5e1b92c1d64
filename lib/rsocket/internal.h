/* What the files of a stream rsocket share. */
#pragma once

#include "rsocket/socket.h"

static inline bool rsocket_is_on_verbs(const struct rsocket *rsocket)
{
	return rsocket->flow.lane->ops->transport == LANE_VERBS;
}

/* The error of a call that does not suit the rsocket's state. */
static inline int rsocket_refusal(const struct rsocket *rsocket, int usual)
{
	return rsocket->state == RSOCKET_INHERITED ? -EBADF : usual;
}

/* Ends a change under both locks: counts it, unlocks, and wakes the waiters. */
void rsocket_publish(struct rsocket *rsocket);

/* The error that is waiting to be reported, as a positive number. Hold a lock. */
int rsocket_take_error(struct rsocket *rsocket);

/* 0 if bytes may be sent now, 1 if they are to be dropped, or an error. Hold `send_lock`. */
int rsocket_check_send(struct rsocket *rsocket, int flags);

/* Tells the peer that we have closed. Hold both locks. */
void rsocket_tell_closed(struct rsocket *rsocket);

/* Takes in the peer's mappings and writes. False once the peer has gone, or talks nonsense. */
bool local_iomap_receive(struct rsocket *rsocket);
int64_t local_iomap_map(struct rsocket *rsocket, void *buffer, size_t size, bool remote,
			int64_t offset);
int local_iomap_unmap(struct rsocket *rsocket, void *buffer, size_t size);
ssize_t local_iomap_write(struct rsocket *rsocket, const void *buffer, size_t size,
			  uint64_t offset);
void local_iomap_clear(struct rsocket_iomap *iomap);

/* The rest is for the service thread. */

/* For an rsocket that is not connected. */
static inline bool rsocket_is_bound(const struct rsocket *rsocket)
{
	return rsocket->unix_fd >= 0 || rsocket->id.cm;
}

/* Call it before giving an rsocket a job, a descriptor or an id. -EBADF if it has been closed. */
int rsocket_hold_service(struct rsocket *rsocket);

/* Lets the thread go, for an rsocket that has released everything and is idle. */
void rsocket_release_service(struct rsocket *rsocket);

/* Closes whatever it has open but its lane, and cancels a set-up. */
void rsocket_release_transports(struct rsocket *rsocket);
void rsocket_close_unix(struct rsocket *rsocket);

/* Fills in `setup` for a lane that this rsocket will own. */
void rsocket_prepare_setup(struct rsocket *rsocket,
			   void (*done)(struct verbs_setup *setup, struct lane *lane, int error));
void rsocket_notify(void *owner, enum lane_event event);

/* Gives it its lane. Waiters learn of it at the caller's endpoint_notify(). */
void rsocket_establish(struct rsocket *rsocket, struct lane *lane);

/* Ways for a handshake to end: by connecting, as the `done` of a set-up, or by failing. */
void rsocket_dial(struct rsocket *rsocket);
void rsocket_connected_by_verbs(struct verbs_setup *setup, struct lane *lane, int error);
void rsocket_fail(struct rsocket *rsocket, int error);

/* What an rsocket's job does in each state. */
void rsocket_continue_connect(struct rsocket *rsocket);
void rsocket_continue_arrival(struct rsocket *rsocket);
void rsocket_admit_clients(struct rsocket *listener);

void rsocket_dismiss_clients(struct rsocket *listener);
void rsocket_on_listener_event(struct verbs_id *id, const struct rdma_cm_event *event);

void rsocket_set_local_name(struct rsocket *rsocket, struct name name);
int rsocket_bind_id(struct rsocket *rsocket, const struct name *name, bool reuses_address);
int rsocket_claim_port(struct rsocket *rsocket, struct name name);

/* What bind() and connect() pass to the service thread. */
struct name_call {
	struct rsocket *rsocket;
	struct name name;
};
