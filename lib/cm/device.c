#include "cm/device.h"

#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/fork.h"
#include "base/lock.h"
#include "base/own_fd.h"
#include "base/private_table.h"
#include "cm/id.h"
#include "cm/internal.h"
#include "cm/node.h"

/* libibverbs prints a warning when an ordinary user may lock no more than this. */
#define MEMLOCK_WARNED_OF 32768

/* Guards the next two, and the devices' marked members. */
static struct lock devices_lock;
static struct list devices;
static struct ibv_device **present; /* at the last scan, or NULL */
static _Atomic bool saw_iwarp;	    /* publishes nothing but itself */

/* libibverbs has cancellation points, which would leave the lock held. */
static int lock_devices(void)
{
	int cancel_state;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	lock_acquire(&devices_lock);
	return cancel_state;
}

static void unlock_devices(int cancel_state)
{
	lock_release(&devices_lock);
	pthread_setcancelstate(cancel_state, NULL);
}

/* Freeing a domain fails while the program has objects in it. It is then kept for later ids. */
static void drop_domains(struct cm_device *device)
{
	if (device->inherited)
		return;
	if (device->xrcd && !ibv_close_xrcd(device->xrcd))
		device->xrcd = NULL;
	if (device->pd && !ibv_dealloc_pd(device->pd))
		device->pd = NULL;
}

static void close_device(struct cm_device *device)
{
	drop_domains(device);
	own_fd_disown(device->verbs->cmd_fd);
	own_fd_disown(device->verbs->async_fd);
	ibv_close_device(device->verbs);
	list_remove(&device->link);
	heap_give(device);
}

/* After a refused open, libibverbs waits for seconds for another node to appear. */
static int check_access(const struct ibv_device *source)
{
	char path[sizeof("/dev/infiniband/") + sizeof(source->dev_name)];

	snprintf(path, sizeof(path), "/dev/infiniband/%s", source->dev_name);
	int fd = sys_open(path, O_RDWR, 0);
	return fd < 0 ? fd : sys_close(fd);
}

static uint8_t depth_limit(int limit)
{
	return limit < UINT8_MAX ? (uint8_t)limit : UINT8_MAX;
}

static int open_device(struct ibv_device *source, struct cm_device **opened)
{
	struct ibv_device_attr limits;
	int error = own_fd_claims_devices ? check_access(source) : 0;

	if (error)
		return error;
	struct cm_device *device = heap_take(sizeof(*device));
	if (!device)
		return -ENOMEM;
	device->verbs = fresh_errno(ibv_open_device(source));
	if (!device->verbs) {
		error = cm_last_error();
		heap_give(device);
		return error;
	}
	if (own_fd_claims_devices) {
		device->verbs->cmd_fd = own_fd(device->verbs->cmd_fd);
		device->verbs->async_fd = own_fd(device->verbs->async_fd);
	}
	if (ibv_query_device(device->verbs, &limits)) {
		close_device(device);
		return -ENODEV;
	}
	device->guid = ibv_get_device_guid(source);
	device->index = (uint32_t)ibv_get_device_index(source);
	device->responder_resources = depth_limit(limits.max_qp_rd_atom);
	device->initiator_depth = depth_limit(limits.max_qp_init_rd_atom);
	list_append(&devices, &device->link);
	*opened = device;
	return 0;
}

/* The kernel refuses some commands on an inherited context, so rsockets open one of their own. */
static bool may_serve(const struct cm_device *device, bool for_program)
{
	return !device->removed && (for_program || !device->inherited);
}

static int find_or_open(struct ibv_device *source, bool for_program, struct cm_device **found)
{
	list_each(device, &devices, struct cm_device, link) {
		if (device->verbs->device == source && may_serve(device, for_program)) {
			*found = device;
			return 0;
		}
	}
	return open_device(source, found);
}

static bool lacks_lockable_memory(void)
{
	struct rlimit limit = {0};

	getrlimit(RLIMIT_MEMLOCK, &limit);
	return own_fd_claims_devices && limit.rlim_cur <= MEMLOCK_WARNED_OF && geteuid() != 0;
}

/* In a program that knows nothing of RDMA, libibverbs starts only where it will be silent. */
static bool may_start_verbs(void)
{
	if (!own_fd_claims_devices)
		return true;
	if (lacks_lockable_memory())
		return false;
	int fd = cm_node_open();
	return fd >= 0 && !sys_close(fd);
}

static int list_devices(void *count)
{
	if (present)
		ibv_free_device_list(present);
	present = may_start_verbs() ? ibv_get_device_list(count) : NULL;
	return present != NULL;
}

/* Renews `present`, and gives its length. Devices of ours that have gone are noted or closed. */
static int scan(void)
{
	int count = 0;

	if (!in_private_table(list_devices, &count))
		return 0;
	for (int at = 0; at < count; at++)
		if (present[at]->transport_type == IBV_TRANSPORT_IWARP)
			saw_iwarp = true;
	list_each(device, &devices, struct cm_device, link) {
		int at = 0;

		while (at < count && present[at] != device->verbs->device)
			at++;
		device->removed |= at == count;
		if (device->removed && !device->holds)
			close_device(device);
	}
	return count;
}

bool cm_saw_iwarp(void)
{
	return saw_iwarp;
}

int cm_check_devices(void)
{
	int cancel_state = lock_devices();
	int count = 0;

	list_each(device, &devices, struct cm_device, link)
		count += !device->removed;
	if (!count)
		count = scan();
	unlock_devices(cancel_state);
	if (count)
		return 0;
	return lacks_lockable_memory() ? -ENOMEM : -ENODEV;
}

static bool may_be_same_index(uint32_t a, uint32_t b)
{
	return a == b || a == CM_NO_INDEX || b == CM_NO_INDEX;
}

/* A device that is plugged in again keeps its GUID. Without indices, only a query tells which. */
static bool is_named(const struct cm_device *device, __be64 guid, uint32_t index)
{
	struct ibv_device_attr unused;

	if (device->guid != guid || !may_be_same_index(device->index, index))
		return false;
	return (device->index == index && index != CM_NO_INDEX) ||
	       !ibv_query_device(device->verbs, &unused);
}

static int find_named(__be64 guid, uint32_t index, bool for_program, struct cm_device **found)
{
	int error = -ENODEV;

	list_each(device, &devices, struct cm_device, link) {
		if (may_serve(device, for_program) && is_named(device, guid, index)) {
			*found = device;
			return 0;
		}
	}
	for (int at = 0, count = scan(); at < count && error; at++)
		if (ibv_get_device_guid(present[at]) == guid &&
		    may_be_same_index((uint32_t)ibv_get_device_index(present[at]), index))
			error = find_or_open(present[at], for_program, found);
	return error;
}

int cm_device_hold(__be64 guid, uint32_t index, bool for_program, struct cm_device **held)
{
	struct cm_device *device = NULL;
	int cancel_state = lock_devices();
	int error = find_named(guid, index, for_program, &device);

	if (device && !device->pd)
		device->pd = fresh_errno(ibv_alloc_pd(device->verbs));
	if (device && device->pd) {
		device->holds++;
		device->is_known_to_program |= for_program;
		*held = device;
	} else if (device) {
		error = cm_last_error();
	}
	unlock_devices(cancel_state);
	return error;
}

/* The context stays even if the device has gone: programs destroy their own objects after ids. */
static void release_locked(struct cm_device *device)
{
	if (--device->holds == 0)
		drop_domains(device);
}

void cm_device_release(struct cm_device *device)
{
	int cancel_state = lock_devices();

	release_locked(device);
	unlock_devices(cancel_state);
}

struct ibv_xrcd *cm_device_xrcd(struct cm_device *device)
{
	struct ibv_xrcd_init_attr private_domain = {
		.comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
		.fd = -1,
		.oflags = O_CREAT,
	};
	int cancel_state = lock_devices();

	if (!device->xrcd)
		device->xrcd = fresh_errno(ibv_open_xrcd(device->verbs, &private_domain));
	struct ibv_xrcd *xrcd = device->xrcd;
	unlock_devices(cancel_state);
	return xrcd;
}

void cm_close_idle_devices(void)
{
	int cancel_state = lock_devices();

	list_each(device, &devices, struct cm_device, link)
		if (!device->holds && (device->removed || own_fd_claims_devices))
			close_device(device);
	unlock_devices(cancel_state);
}

struct ibv_context **rdma_get_devices(int *num_devices)
{
	int cancel_state = lock_devices();
	int count = scan(), usable = 0;
	struct ibv_context **list = calloc((size_t)count + 1, sizeof(*list));
	int error = list ? -ENODEV : -ENOMEM;

	for (int at = 0; list && at < count; at++) {
		struct cm_device *device = NULL;

		error = find_or_open(present[at], true, &device);
		if (device) {
			device->holds++;
			device->is_known_to_program = true;
			list[usable++] = device->verbs;
		}
	}
	unlock_devices(cancel_state);
	if (num_devices)
		*num_devices = usable;
	if (usable)
		return list;
	free(list);
	errno = -error;
	return NULL;
}

void rdma_free_devices(struct ibv_context **list)
{
	int cancel_state = lock_devices();

	for (struct ibv_context **verbs = list; verbs && *verbs; verbs++)
		list_each(device, &devices, struct cm_device, link)
			if (device->verbs == *verbs)
				release_locked(device);
	unlock_devices(cancel_state);
	free(list);
}

static void before_fork(void)
{
	lock_acquire(&devices_lock);
	lock_acquire(&cm_ids_lock);
}

static void after_fork(void)
{
	lock_release(&cm_ids_lock);
	lock_release(&devices_lock);
}

/*
 * The program may have made a domain or a queue on a context that it has seen, so the child's ids
 * must get the same one. The others are forgotten: closing them would unmap and close by numbers
 * that are no longer theirs.
 */
static void after_fork_in_child(void)
{
	list_each(device, &devices, struct cm_device, link) {
		device->inherited = true;
		if (!device->is_known_to_program)
			list_remove(&device->link);
	}
	after_fork();
}

__attribute__((constructor)) static void register_fork_hooks(void)
{
	fork_register(FORK_CM, (struct fork_hooks){.prepare = before_fork,
						   .parent = after_fork,
						   .child = after_fork_in_child});
}
