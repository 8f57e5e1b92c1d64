/* Multicast groups. Their events name the group, and count for both it and its id. */
#include "cm/id.h"

struct cm_group {
	struct cm_id *id;
	uint32_t handle;
	void *context;
	bool send_only;
	struct sockaddr_storage address;
	uint32_t acknowledged; /* cm_ids_lock */

	/* id->qp_lock */
	struct link link;
	bool attached;
	union ibv_gid gid;
	uint16_t lid;
};

static int attach(struct cm_group *group, const struct ibv_ah_attr *where)
{
	struct cm_id *id = group->id;
	int error = 0;

	lock_acquire(&id->qp_lock);
	if (id->public.qp && !group->send_only) {
		group->gid = where->grh.dgid;
		group->lid = where->dlid;
		error = verb_error(ibv_attach_mcast(id->public.qp, &group->gid, group->lid));
		group->attached = !error;
	}
	lock_release(&id->qp_lock);
	return error;
}

static void detach(struct cm_group *group)
{
	if (group->attached && group->id->public.qp)
		ibv_detach_mcast(group->id->public.qp, &group->gid, group->lid);
	group->attached = false;
}

bool cm_group_handle_event(struct cm_group *group, struct cm_event *event)
{
	struct rdma_cm_event *public = &event->public;

	event->group_acknowledged = &group->acknowledged;
	event->counted = group->id;
	public->id = &group->id->public;
	public->param.ud.private_data = group->context;
	if (group->id->abandoned)
		return false;
	if (public->event == RDMA_CM_EVENT_MULTICAST_JOIN && !public->status) {
		public->status = attach(group, &public->param.ud.ah_attr);
		if (public->status)
		public->event = RDMA_CM_EVENT_MULTICAST_ERROR;
	}
	return true;
}

void cm_groups_detach(struct cm_id *id)
{
	list_each(group, &id->groups, struct cm_group, link)
		detach(group);
}

/* Programs destroy id->qp themselves and leave the pointer, so the QP is not touched here. */
void cm_groups_free(struct cm_id *id)
{
	if (id->abandoned)
		return;
	list_each(group, &id->groups, struct cm_group, link)
		heap_give(group);
}

static void set_listed(struct cm_group *group, bool listed)
{
	lock_acquire(&group->id->qp_lock);
	if (listed)
		list_append(&group->id->groups, &group->link);
	else
		list_remove(&group->link);
	lock_release(&group->id->qp_lock);
}

/* The kernel stores the handle before it makes the event, after which the group may be gone. */
static int ask_to_join(struct cm_group *group)
{
	struct cm_id *id = group->id;
	struct ucma_abi_join_mcast command = {
		.uid = (uintptr_t)group,
		.id = id->handle,
		.addr_size = cm_address_size((struct sockaddr *)&group->address),
		.join_flags = group->send_only ? RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER
					       : RDMA_MC_JOIN_FLAG_FULLMEMBER,
		.addr = group->address,
	};

	return cm_ask(id->public.channel, UCMA_CMD_JOIN_MCAST, &command, &group->handle);
}

static int join(struct cm_id *id, const struct sockaddr *address, bool send_only, void *context)
{
	if (!id || !cm_address_size(address))
		return -EINVAL;
	struct cm_id *waiter = cm_waiter(id);
	struct cm_group *group = heap_take(sizeof(*group));
	if (!group)
		return -ENOMEM;
	*group = (struct cm_group){.id = id, .context = context, .send_only = send_only};
	memcpy(&group->address, address, cm_address_size(address));
	set_listed(group, true);
	int error = ask_to_join(group);
	if (error) {
		set_listed(group, false);
		heap_give(group);
	}
	return cm_complete(waiter, error);
}

int rdma_join_multicast(struct rdma_cm_id *id, struct sockaddr *addr, void *context)
{
	return with_errno(join(cm_id_of(id), addr, false, context));
}

int rdma_join_multicast_ex(struct rdma_cm_id *id, struct rdma_cm_join_mc_attr_ex *mc_join_attr,
			   void *context)
{
	if (!mc_join_attr)
		return with_errno(-EINVAL);
	uint32_t given = mc_join_attr->comp_mask;
	uint32_t flags = given & RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS ? mc_join_attr->join_flags
								 : RDMA_MC_JOIN_FLAG_FULLMEMBER;

	if (given >= RDMA_CM_JOIN_MC_ATTR_RESERVED)
		return with_errno(-EOPNOTSUPP);
	if (!(given & RDMA_CM_JOIN_MC_ATTR_ADDRESS) || flags >= RDMA_MC_JOIN_FLAG_RESERVED)
		return with_errno(-EINVAL);
	return with_errno(join(cm_id_of(id), mc_join_attr->addr,
			       flags == RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER, context));
}

/* The padding of an IPv4 address is not part of it. */
static struct cm_group *take_group(struct cm_id *id, const struct sockaddr *address)
{
	size_t size = address->sa_family == AF_INET ? offsetof(struct sockaddr_in, sin_zero)
						    : cm_address_size(address);
	struct cm_group *found = NULL;

	lock_acquire(&id->qp_lock);
	list_each(group, &id->groups, struct cm_group, link) {
		if (!memcmp(&group->address, address, size)) {
			detach(group);
			list_remove(&group->link);
			group->send_only = true; /* an event on its way must not attach it again */
			found = group;
			break;
		}
	}
	lock_release(&id->qp_lock);
	return found;
}

int rdma_leave_multicast(struct rdma_cm_id *id, struct sockaddr *addr)
{
	if (!id || !cm_address_size(addr))
		return with_errno(-EINVAL);
	struct cm_group *group = take_group(cm_id_of(id), addr);
	if (!group)
		return with_errno(-EADDRNOTAVAIL);
	long events = cm_release_handle(id->channel, UCMA_CMD_LEAVE_MCAST, group->handle);
	if (events < 0) {
		set_listed(group, true);
		return with_errno(events);
	}
	if (id->event && ((struct cm_event *)id->event)->group_acknowledged == &group->acknowledged)
		cm_drop_event(cm_id_of(id));
	cm_await_acknowledgements(&group->acknowledged, (uint32_t)events);
	heap_give(group);
	return 0;
}
