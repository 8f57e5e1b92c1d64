/* The life of channels and ids. */
#include "cm/id.h"

#include "base/clock.h"
#include "base/own_fd.h"

struct lock cm_ids_lock;

/* Both under cm_ids_lock. The futex is not in the id, which its waiter frees on waking. */
static unsigned waiters;
static _Atomic uint32_t acknowledgements;

void cm_acknowledge(uint32_t *counter)
{
	lock_acquire(&cm_ids_lock);
	++*counter;
	acknowledgements++;
	bool awaited = waiters > 0;
	lock_release(&cm_ids_lock);
	if (awaited)
		futex_wake_all(&acknowledgements);
}

void cm_await_acknowledgements(const uint32_t *counter, uint32_t events)
{
	lock_acquire(&cm_ids_lock);
	waiters++;
	while ((int32_t)(*counter - events) < 0) {
		uint32_t seen = acknowledgements;

		lock_release(&cm_ids_lock);
		futex_wait_until(&acknowledgements, seen, FOREVER);
		lock_acquire(&cm_ids_lock);
	}
	waiters--;
	lock_release(&cm_ids_lock);
}

struct rdma_event_channel *rdma_create_event_channel(void)
{
	int fd = own_fd_claims_devices ? own_fd(cm_node_open()) : cm_node_open();
	int error = fd < 0 ? fd : cm_check_devices();
	struct rdma_event_channel *channel = error ? NULL : heap_take(sizeof(*channel));

	if (!channel) {
		own_fd_close(fd);
		errno = error ? -error : ENOMEM;
		return NULL;
	}
	channel->fd = fd;
	return channel;
}

void rdma_destroy_event_channel(struct rdma_event_channel *channel)
{
	if (channel)
		own_fd_close(channel->fd);
	heap_give(channel);
}

static void free_id(struct cm_id *id)
{
	cm_groups_free(id);
	if (id->device)
		cm_device_release(id->device);
	if (id->synchronous)
		rdma_destroy_event_channel(id->public.channel);
	rdma_freeaddrinfo(id->resolved);
	heap_give(id->public.route.path_rec);
	heap_give(id->request_qp);
	heap_give(id->connect_prefix);
	if (!id->abandoned)
		heap_give(id);
}

int cm_create_handle(const struct rdma_event_channel *channel, uint64_t subject,
		     enum rdma_port_space space, enum ibv_qp_type qp_type, uint32_t *handle)
{
	struct ucma_abi_create_id command = {.uid = subject, .ps = space, .qp_type = qp_type};

	return cm_ask(channel, UCMA_CMD_CREATE_ID, &command, handle);
}

int cm_id_create(struct rdma_event_channel *channel, struct rdma_cm_id **created, void *context,
		 enum rdma_port_space space, enum ibv_qp_type qp_type)
{
	struct cm_id *id = created ? heap_take(sizeof(*id)) : NULL;

	if (!id)
		return with_errno(created ? -ENOMEM : -EINVAL);
	id->synchronous = !channel;
	if (!channel)
		channel = rdma_create_event_channel();
	id->public = (struct rdma_cm_id){
		.channel = channel, .context = context, .ps = space, .qp_type = qp_type};
	int error = channel ? cm_create_handle(channel, (uintptr_t)id, space, qp_type, &id->handle)
			    : -errno;
	if (error)
		free_id(id);
	else
		*created = &id->public;
	return with_errno(error);
}

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id, void *context,
		   enum rdma_port_space ps)
{
	bool datagram = ps == RDMA_PS_UDP || ps == RDMA_PS_IPOIB;

	return cm_id_create(channel, id, context, ps, datagram ? IBV_QPT_UD : IBV_QPT_RC);
}

long cm_release_handle(const struct rdma_event_channel *channel, uint32_t number, uint32_t handle)
{
	struct ucma_abi_destroy_id command = {.id = handle};
	struct ucma_abi_destroy_id_resp reply = {0};
	long error = cm_ask(channel, number, &command, &reply);

	return error ? error : reply.events_reported;
}

/*
 * The kernel refuses after fork() or a change of credentials. Nobody retries a destruction, so the
 * id's resources go anyway, and only its shell stays for events that may still name it.
 */
int rdma_destroy_id(struct rdma_cm_id *id)
{
	struct cm_id *self = cm_id_of(id);

	if (!id)
		return with_errno(-EINVAL);
	cm_own_events_cancel(self);
	long events = cm_release_handle(id->channel, UCMA_CMD_DESTROY_ID, self->handle);
	self->abandoned = events < 0 && !self->synchronous;
	cm_drop_event(self);
	if (events >= 0)
		cm_await_acknowledgements(&self->acknowledged, (uint32_t)events);
	free_id(self);
	return events < 0 ? with_errno(events) : 0;
}

long cm_move_handle(const struct rdma_event_channel *from, const struct rdma_event_channel *to,
		    uint32_t handle)
{
	struct ucma_abi_migrate_id command = {.id = handle, .fd = (uint32_t)from->fd};
	struct ucma_abi_migrate_resp reply = {0};
	long error = cm_ask(to, UCMA_CMD_MIGRATE_ID, &command, &reply);

	return error ? error : reply.events_reported;
}

int rdma_migrate_id(struct rdma_cm_id *id, struct rdma_event_channel *channel)
{
	struct cm_id *self = cm_id_of(id);
	struct rdma_event_channel *owned = id && self->synchronous ? id->channel : NULL;
	bool synchronous = !channel;

	if (!id || (self->synchronous && (synchronous || channel == owned)))
		return with_errno(-EINVAL);
	if (synchronous && !(channel = rdma_create_event_channel()))
		return -1;
	long events = cm_move_handle(id->channel, channel, self->handle);
	if (events < 0) {
		rdma_destroy_event_channel(synchronous ? channel : NULL);
		return with_errno(events);
	}
	id->channel = channel;
	self->synchronous = synchronous;
	cm_own_events_move(self);
	cm_drop_event(self);
	cm_await_acknowledgements(&self->acknowledged, (uint32_t)events);
	rdma_destroy_event_channel(owned);
	return 0;
}

int rdma_set_option(struct rdma_cm_id *id, int level, int optname, void *optval, size_t optlen)
{
	if (!id || !optval || optlen > UINT32_MAX)
		return with_errno(-EINVAL);
	struct ucma_abi_set_option command = {
		.optval = (uintptr_t)optval,
		.id = cm_id_of(id)->handle,
		.level = (uint32_t)level,
		.optname = (uint32_t)optname,
		.optlen = (uint32_t)optlen,
	};
	return with_errno(cm_tell(id->channel, UCMA_CMD_SET_OPTION, &command));
}
