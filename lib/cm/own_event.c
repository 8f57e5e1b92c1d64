/*
 * Events of our own making. They must make the channel's descriptor readable, and that descriptor
 * is the kernel's. A recent kernel queues them on request. For any other we make a carrier: a
 * hidden id on the same channel that resolves a local address, which sends nothing and soon gives
 * an event. Whoever fetches that event gets ours instead, and destroys the carrier.
 */
#include <ifaddrs.h>
#include <net/if.h>

#include "base/clock.h"
#include "cm/id.h"
#include "cm/verb.h"

/* A kernel thread queues the carrier's event. This bounds the wait for it. */
#define ARRIVAL_LIMIT (100 * MILLISECOND)

static int write_to_kernel(struct cm_id *id, struct cm_own_event own)
{
	struct ucma_abi_write_cm_event command;
	bool from_user = own.type == RDMA_CM_EVENT_USER;

	memset(&command, 0, sizeof(command));
	command.id = id->handle;
	command.event = from_user ? RDMA_CM_EVENT_USER : RDMA_CM_EVENT_INTERNAL;
	command.status = (uint32_t)own.status;
	command.param.arg = from_user ? own.arg : own.type;
	/* The kernel's form ends before our padding. */
	return cm_submit(id->public.channel, UCMA_CMD_WRITE_CM_EVENT, &command,
			 offsetof(struct ucma_abi_write_cm_event, param.ud.reserved2), 0);
}

static int resolve(struct cm_id *carrier, const struct sockaddr *destination)
{
	struct ucma_abi_resolve_ip command = {.id = carrier->handle, .timeout_ms = 1};

	memcpy(&command.dst_addr, destination,
	       destination->sa_family == AF_INET ? sizeof(struct sockaddr_in)
						 : sizeof(struct sockaddr_in6));
	return cm_tell(carrier->public.channel, UCMA_CMD_RESOLVE_IP, &command);
}

/* An address of this host needs no route and no neighbour, so resolving it sends nothing. */
static int resolve_own_address(struct cm_id *carrier)
{
	struct ifaddrs *all;
	int error = -ENODEV;

	if (getifaddrs(&all))
		return cm_last_error();
	for (const struct ifaddrs *entry = all; entry && error; entry = entry->ifa_next)
		if (entry->ifa_addr && !(entry->ifa_flags & IFF_LOOPBACK) &&
		    (entry->ifa_addr->sa_family == AF_INET ||
		     entry->ifa_addr->sa_family == AF_INET6))
			error = resolve(carrier, entry->ifa_addr);
	freeifaddrs(all);
	return error;
}

/*
 * The wildcard resolves to any device, but the kernel refuses that for iWARP. With no device left,
 * loopback gives an error event.
 */
static int provoke_event(struct cm_id *carrier)
{
	struct sockaddr_in destination = {.sin_family = AF_INET};
	int error = resolve(carrier, (struct sockaddr *)&destination);

	if (error == -EINVAL)
		return resolve_own_address(carrier);
	destination.sin_addr.s_addr = htobe32(INADDR_LOOPBACK);
	return error == -ENODEV ? resolve(carrier, (struct sockaddr *)&destination) : error;
}

/* Counts the events that were fetched, to tell a writer that its own may have been. */
static _Atomic unsigned received;

/* So that a caller who polls right after writing finds the event, as with a recent kernel. */
static void await_arrival(int fd, unsigned received_before)
{
	uint64_t deadline = clock_after(ARRIVAL_LIMIT);
	struct pollfd entry = {.fd = fd, .events = POLLIN};

	while (received == received_before && clock_now() < deadline) {
		struct timespec slice = clock_to_timespec(MILLISECOND);

		if (sys_call(SYS_ppoll, &entry, 1, &slice) > 0)
			return;
	}
}

static int send_carrier(struct cm_id *id, struct cm_own_event own)
{
	struct rdma_event_channel *channel = id->public.channel;
	struct cm_id *carrier = NULL;
	int fd = channel->fd;
	unsigned received_before = received;
	/* It takes a port, so it stays out of the spaces that programs use most. */
	int error = cm_id_create(channel, RDMA_PS_IPOIB, IBV_QPT_UD, &carrier);

	if (!carrier)
		return error;
	lock_acquire(&cm_ids_lock);
	carrier->is_carrier = true;
	carrier->own = own;
	carrier->owner = id;
	list_append(&id->carriers, &carrier->link);
	lock_release(&cm_ids_lock);

	error = provoke_event(carrier);
	if (!error) {
		await_arrival(fd, received_before);
		return 0;
	}
	lock_acquire(&cm_ids_lock);
	list_remove(&carrier->link);
	lock_release(&cm_ids_lock);
	cm_id_destroy(carrier);
	return error;
}

int cm_own_event_post(struct cm_id *id, struct cm_own_event own)
{
	int error = id->unaccepted ? -EINVAL : write_to_kernel(id, own);

	return error == -EINVAL ? send_carrier(id, own) : error;
}

/* Whoever takes a carrier off its owner's list destroys it. */
struct cm_id *cm_own_event_receive(struct cm_id *carrier, struct cm_own_event *own)
{
	lock_acquire(&cm_ids_lock);
	struct cm_id *owner = carrier->link.list ? carrier->owner : NULL;
	if (owner) {
		list_remove(&carrier->link);
		*own = carrier->own;
		/* The kernel does not count this event for the owner, but its ack will. */
		owner->acknowledged--;
		received++;
	}
	lock_release(&cm_ids_lock);

	cm_acknowledge(&carrier->acknowledged);
	if (owner)
		cm_id_destroy(carrier);
	return owner;
}

void cm_own_events_move(struct cm_id *id)
{
	lock_acquire(&cm_ids_lock);
	list_each(carrier, &id->carriers, struct cm_id, link)
		cm_id_move(carrier, id->public.channel, &(uint32_t){0});
	lock_release(&cm_ids_lock);
}

void cm_own_events_cancel(struct cm_id *id)
{
	for (;;) {
		lock_acquire(&cm_ids_lock);
		struct cm_id *carrier = list_first(&id->carriers, struct cm_id, link);
		if (carrier)
			list_remove(&carrier->link);
		lock_release(&cm_ids_lock);
		if (!carrier)
			return;
		cm_id_destroy(carrier);
	}
}

int rdma_write_cm_event(struct rdma_cm_id *id, enum rdma_cm_event_type event, int status,
			uint64_t arg)
{
	if (!id || event != RDMA_CM_EVENT_USER)
		return with_errno(-EINVAL);
	return with_errno(
		cm_own_event_post(cm_id_of(id), (struct cm_own_event){event, status, arg}));
}
