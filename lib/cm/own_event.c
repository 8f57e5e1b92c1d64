/*
 * Events of our own making. They must make the channel's descriptor readable, and that descriptor
 * is the kernel's. A recent kernel queues them on request. For any other we make a carrier: a
 * kernel id on the same channel that resolves a local address, which sends nothing and soon gives
 * an event. Whoever fetches that event gets ours instead, and destroys the carrier.
 */
#include <ifaddrs.h>
#include <net/if.h>

#include "base/clock.h"
#include "cm/id.h"

/* A kernel thread queues the carrier's event. This bounds the wait for it. */
#define ARRIVAL_LIMIT (100 * MILLISECOND)

/* On its owner's list, under cm_ids_lock. Its events name the owner, and count as the owner's. */
struct carrier {
	struct link link;
	struct rdma_event_channel *channel;
	uint32_t handle;
	struct rdma_cm_event event;
};

static int write_to_kernel(struct cm_id *id, enum rdma_cm_event_type type, int status, uint64_t arg)
{
	struct ucma_abi_write_cm_event command;
	bool from_user = type == RDMA_CM_EVENT_USER;

	memset(&command, 0, sizeof(command));
	command.id = id->handle;
	command.event = from_user ? RDMA_CM_EVENT_USER : RDMA_CM_EVENT_INTERNAL;
	command.status = (uint32_t)status;
	command.param.arg = from_user ? arg : type;
	/* The kernel's form ends before our padding. */
	return cm_submit(id->public.channel, UCMA_CMD_WRITE_CM_EVENT, &command,
			 offsetof(struct ucma_abi_write_cm_event, param.ud.reserved2), 0);
}

static int resolve(struct carrier *carrier, const struct sockaddr *destination)
{
	struct ucma_abi_resolve_ip command = {.id = carrier->handle, .timeout_ms = 1};

	memcpy(&command.dst_addr, destination, cm_address_size(destination));
	return cm_tell(carrier->channel, UCMA_CMD_RESOLVE_IP, &command);
}

/* An address of this host needs no route and no neighbour, so resolving it sends nothing. */
static int resolve_own_address(struct carrier *carrier)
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
static int provoke_event(struct carrier *carrier)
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

/* Hold cm_ids_lock. */
static void drop_carrier(struct cm_id *id, struct carrier *carrier)
{
	long events = cm_release_handle(carrier->channel, UCMA_CMD_DESTROY_ID, carrier->handle);

	/* The kernel does not count these for the owner, but their acknowledgements will. */
	if (events > 0)
		id->acknowledged -= (uint32_t)events;
	list_remove(&carrier->link);
	heap_give(carrier);
}

static int send_carrier(struct cm_id *id, struct rdma_cm_event event)
{
	struct carrier *carrier = heap_take(sizeof(*carrier));
	int fd = id->public.channel->fd;
	unsigned received_before = received;

	if (!carrier)
		return -ENOMEM;
	*carrier = (struct carrier){.channel = id->public.channel, CM_NO_HANDLE, event};
	lock_acquire(&cm_ids_lock);
	list_append(&id->carriers, &carrier->link);
	/* It takes a port, so it stays out of the spaces that programs use most. */
	int error = cm_create_handle(carrier->channel, (uintptr_t)id | CM_CARRIER_TAG,
				     RDMA_PS_IPOIB, IBV_QPT_UD, &carrier->handle);
	lock_release(&cm_ids_lock);
	if (!error && !(error = provoke_event(carrier))) {
		await_arrival(fd, received_before);
		return 0;
	}
	lock_acquire(&cm_ids_lock);
	drop_carrier(id, carrier);
	lock_release(&cm_ids_lock);
	return error;
}

int cm_own_event_post(struct cm_id *id, enum rdma_cm_event_type type, int status, uint64_t arg)
{
	struct rdma_cm_event event = {&id->public, NULL, type, status, .param.arg = arg};
	int error = id->unaccepted ? -EINVAL : write_to_kernel(id, type, status, arg);

	return error == -EINVAL ? send_carrier(id, event) : error;
}

bool cm_own_event_receive(struct cm_id *id, uint32_t carrier_handle, struct rdma_cm_event *event)
{
	bool found = false;

	lock_acquire(&cm_ids_lock);
	list_each(carrier, &id->carriers, struct carrier, link) {
		if (carrier->handle == carrier_handle) {
			*event = carrier->event;
			drop_carrier(id, carrier);
			received++;
			found = true;
		}
	}
	lock_release(&cm_ids_lock);
	return found;
}

void cm_own_events_move(struct cm_id *id)
{
	lock_acquire(&cm_ids_lock);
	list_each(carrier, &id->carriers, struct carrier, link)
		if (cm_move_handle(carrier->channel, id->public.channel, carrier->handle) >= 0)
			carrier->channel = id->public.channel;
	lock_release(&cm_ids_lock);
}

void cm_own_events_cancel(struct cm_id *id)
{
	lock_acquire(&cm_ids_lock);
	list_each(carrier, &id->carriers, struct carrier, link)
		drop_carrier(id, carrier);
	lock_release(&cm_ids_lock);
}

int rdma_write_cm_event(struct rdma_cm_id *id, enum rdma_cm_event_type event, int status,
			uint64_t arg)
{
	if (!id || event != RDMA_CM_EVENT_USER)
		return with_errno(-EINVAL);
	return with_errno(cm_own_event_post(cm_id_of(id), event, status, arg));
}
