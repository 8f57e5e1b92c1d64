/* An id's QP, shared receive queue and completion queues. */
#include <limits.h>
#include <rdma/rdma_verbs.h>

#include "base/own_fd.h"
#include "cm/id.h"

/* Some kernels pass on bits 21 to 24 of their own, which ibv_modify_qp() refuses. */
#define KERNEL_ONLY_ATTRIBUTES (0xF << 21)

static int attributes_for(struct cm_id *id, enum ibv_qp_state state, struct ibv_qp_attr *attr,
			  int *mask)
{
	struct ucma_abi_init_qp_attr command = {.id = id->handle, .qp_state = state};
	struct ib_uverbs_qp_attr reply = {0};
	int error = cm_ask(id->public.channel, UCMA_CMD_INIT_QP_ATTR, &command, &reply);

	if (error)
		return error;
	*mask = (int)reply.qp_attr_mask & ~KERNEL_ONLY_ATTRIBUTES;
	*attr = (struct ibv_qp_attr){0};
	ibv_copy_qp_attr_from_kern(attr, &reply);
	attr->qp_state = state;
	return 0;
}

int rdma_init_qp_attr(struct rdma_cm_id *id, struct ibv_qp_attr *qp_attr, int *qp_attr_mask)
{
	if (!id || !qp_attr || !qp_attr_mask)
		return with_errno(-EINVAL);
	return with_errno(attributes_for(cm_id_of(id), qp_attr->qp_state, qp_attr, qp_attr_mask));
}

struct cm_path_changes *cm_path_changes(struct rdma_cm_id *id)
{
	return &cm_id_of(id)->path_changes;
}

/* `depth` replaces the kernel's count of reads and atomics, unless it is RDMA_MAX_RESP_RES. */
static int advance(struct cm_id *id, struct ibv_qp *qp, enum ibv_qp_state state, uint8_t depth)
{
	struct ibv_qp_attr attr;
	int mask;
	int error = attributes_for(id, state, &attr, &mask);

	if (error)
		return error;
	if (depth != RDMA_MAX_RESP_RES)
		*(state == IBV_QPS_RTR ? &attr.max_dest_rd_atomic : &attr.max_rd_atomic) = depth;
	if (id->path_changes.mtu && id->path_changes.mtu < attr.path_mtu)
		attr.path_mtu = id->path_changes.mtu;
	if (id->path_changes.traffic_class)
		attr.ah_attr.grh.traffic_class = id->path_changes.traffic_class;
	return verb_error(ibv_modify_qp(qp, &attr, mask));
}

static int set_state(struct ibv_qp *qp, enum ibv_qp_state state, int zeroed_attributes)
{
	struct ibv_qp_attr attr = {.qp_state = state};

	return verb_error(ibv_modify_qp(qp, &attr, IBV_QP_STATE | zeroed_attributes));
}

static int unless_unsupported(int error)
{
	return error == -EOPNOTSUPP ? 0 : error;
}

static int query_ece(struct cm_id *id, struct ibv_qp *qp)
{
	id->local_ece = (struct ibv_ece){0};
	return unless_unsupported(verb_error(ibv_query_ece(qp, &id->local_ece)));
}

/* The device takes the options at the QP's next transition, and only then can say which it took. */
static int adopt_ece(struct cm_id *id, struct ibv_qp *qp)
{
	struct ibv_ece ece = {.vendor_id = id->local_ece.vendor_id};

	if (!ece.vendor_id)
		return 0;
	if (id->remote_ece.vendor_id == ece.vendor_id)
		ece.options = id->remote_ece.options;
	return unless_unsupported(verb_error(ibv_set_ece(qp, &ece)));
}

int cm_qp_connect(struct cm_id *id, uint8_t responder_resources, uint8_t initiator_depth)
{
	/* INIT once more, since the access rights are known only now. */
	const uint8_t depths[] = {[IBV_QPS_INIT] = RDMA_MAX_RESP_RES,
				  [IBV_QPS_RTR] = responder_resources,
				  [IBV_QPS_RTS] = initiator_depth};

	lock_acquire(&id->qp_lock);
	struct ibv_qp *qp = id->public.qp;
	/* The accepting end has had the peer's options since it made the QP. */
	int error = qp && !id->unaccepted ? adopt_ece(id, qp) : 0;
	for (int state = IBV_QPS_INIT; qp && !error && state <= IBV_QPS_RTS; state++)
		error = advance(id, qp, state, depths[state]);
	lock_release(&id->qp_lock);
	return error;
}

int cm_qp_stop(struct cm_id *id, enum ibv_qp_state state)
{
	lock_acquire(&id->qp_lock);
	int error = id->public.qp ? set_state(id->public.qp, state, 0) : 0;
	lock_release(&id->qp_lock);
	return error;
}

static int prepare_qp(struct cm_id *id, struct ibv_qp *qp)
{
	bool datagram = qp->qp_type == IBV_QPT_UD;
	int error = 0;

	if (id->unaccepted && !datagram) {
		error = query_ece(id, qp);
		if (!error)
			error = adopt_ece(id, qp);
	}
	if (!error)
		error = advance(id, qp, IBV_QPS_INIT, RDMA_MAX_RESP_RES);
	if (error)
		return error;
	if (!datagram)
		return query_ece(id, qp);
	error = set_state(qp, IBV_QPS_RTR, 0);
	return error ? error : set_state(qp, IBV_QPS_RTS, IBV_QP_SQ_PSN);
}

void cm_destroy_comp_channel(struct ibv_comp_channel *channel)
{
	int fd = channel->fd;

	own_fd_disown(fd);
	if (ibv_destroy_comp_channel(channel))
		sys_close(fd);
}

/* If the program still uses the queue, neither can be destroyed, and both become its own. */
static void destroy_cq(struct ibv_cq **cq, struct ibv_comp_channel **channel)
{
	int error = *cq ? verb_error(ibv_destroy_cq(*cq)) : 0;

	if (*channel && error == -EIO)
		cm_destroy_comp_channel(*channel);
	else if (*channel)
		ibv_destroy_comp_channel(*channel);
	*cq = NULL;
	*channel = NULL;
}

/* A program may put one queue of its own in both members. */
static void destroy_unused_cqs(struct rdma_cm_id *id)
{
	if (id->qp)
		return;
	if (id->send_cq == id->recv_cq)
		id->send_cq = NULL;
	if (id->send_cq_channel == id->recv_cq_channel)
		id->send_cq_channel = NULL;
	destroy_cq(&id->send_cq, &id->send_cq_channel);
	if (!id->srq)
		destroy_cq(&id->recv_cq, &id->recv_cq_channel);
}

/* Leaves a queue in `*wanted`: the caller's, the id's, or a new one for the id. */
static int provide_cq(struct rdma_cm_id *id, struct ibv_cq **wanted, struct ibv_cq **own,
		      struct ibv_comp_channel **channel, uint32_t entries)
{
	if (*wanted)
		return *own && *own != *wanted ? -EINVAL : 0;
	if (!*own) {
		if (entries > INT_MAX)
			return -EINVAL;
		*channel = fresh_errno(ibv_create_comp_channel(id->verbs));
		if (*channel)
			*own = fresh_errno(ibv_create_cq(id->verbs, entries ? (int)entries : 1, id,
							 *channel, 0));
		if (!*own) {
			int error = cm_last_error();

			destroy_cq(own, channel);
			return error;
		}
	}
	*wanted = *own;
	return 0;
}

/* siw cannot be asked for a shared queue's size, so that of the id's own is remembered. */
static uint32_t receives_of(const struct cm_id *id, const struct ibv_qp_init_attr_ex *attr)
{
	struct ibv_srq_attr shared = {0};

	if (attr->srq && attr->srq == id->public.srq)
		shared.max_wr = id->shared_receives;
	else if (attr->srq)
		ibv_query_srq(attr->srq, &shared);
	return shared.max_wr > attr->cap.max_recv_wr ? shared.max_wr : attr->cap.max_recv_wr;
}

/* An XRC receiver has no queues at all, and an XRC sender no receive queue. */
static int complete_qp_attr(struct cm_id *self, struct ibv_qp_init_attr_ex *attr)
{
	struct rdma_cm_id *id = &self->public;

	if (!(attr->comp_mask & IBV_QP_INIT_ATTR_PD) || !attr->pd)
		attr->pd = id->pd;
	attr->comp_mask |= IBV_QP_INIT_ATTR_PD;
	if (attr->pd->context != id->verbs)
		return -EINVAL;
	if (attr->qp_type == IBV_QPT_XRC_RECV) {
		if (!(attr->comp_mask & IBV_QP_INIT_ATTR_XRCD) || !attr->xrcd)
			attr->xrcd = cm_device_xrcd(self->device);
		attr->comp_mask |= IBV_QP_INIT_ATTR_XRCD;
		return attr->xrcd ? 0 : cm_last_error();
	}
	int error = provide_cq(id, &attr->send_cq, &id->send_cq, &id->send_cq_channel,
			       attr->cap.max_send_wr);
	if (error || attr->qp_type == IBV_QPT_XRC_SEND)
		return error;
	if (!attr->srq)
		attr->srq = id->srq;
	return provide_cq(id, &attr->recv_cq, &id->recv_cq, &id->recv_cq_channel,
			  attr->recv_cq ? 0 : receives_of(self, attr));
}

/* `attr` changes only on success, so that the caller can try again with it. */
static int create_qp(struct cm_id *id, struct ibv_qp_init_attr_ex *attr)
{
	if (!id->device || id->public.qp)
		return -EINVAL;
	/* A program built against older headers has a shorter structure. */
	bool short_form = attr->comp_mask < IBV_QP_INIT_ATTR_CREATE_FLAGS;
	size_t size =
		short_form ? offsetof(struct ibv_qp_init_attr_ex, create_flags) : sizeof(*attr);
	struct ibv_qp_init_attr_ex full = {0};
	struct ibv_qp *qp = NULL;
	bool had_send_cq = id->public.send_cq, had_recv_cq = id->public.recv_cq;

	memcpy(&full, attr, size);
	int error = complete_qp_attr(id, &full);
	if (!error) {
		qp = fresh_errno(ibv_create_qp_ex(id->public.verbs, &full));
		error = qp ? prepare_qp(id, qp) : cm_last_error();
	}
	if (error) {
		if (qp)
			ibv_destroy_qp(qp);
		if (!had_send_cq)
			destroy_cq(&id->public.send_cq, &id->public.send_cq_channel);
		if (!had_recv_cq)
			destroy_cq(&id->public.recv_cq, &id->public.recv_cq_channel);
		return error;
	}
	memcpy(attr, &full, size);
	lock_acquire(&id->qp_lock);
	id->public.pd = full.pd;
	id->public.qp = qp;
	lock_release(&id->qp_lock);
	return 0;
}

int rdma_create_qp_ex(struct rdma_cm_id *id, struct ibv_qp_init_attr_ex *qp_init_attr)
{
	return with_errno(id && qp_init_attr ? create_qp(cm_id_of(id), qp_init_attr) : -EINVAL);
}

/* The extended attributes start with the plain ones. */
int rdma_create_qp(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
	const size_t shared = offsetof(struct ibv_qp_init_attr_ex, comp_mask);
	struct ibv_qp_init_attr_ex attr = {.comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd};

	if (!qp_init_attr)
		return with_errno(-EINVAL);
	memcpy(&attr, qp_init_attr, shared);
	int result = rdma_create_qp_ex(id, &attr);
	memcpy(qp_init_attr, &attr, shared);
	return result;
}

void rdma_destroy_qp(struct rdma_cm_id *id)
{
	struct cm_id *self = cm_id_of(id);

	if (!id || !id->qp)
		return;
	lock_acquire(&self->qp_lock);
	struct ibv_qp *qp = id->qp;
	cm_groups_detach(self);
	id->qp = NULL;
	lock_release(&self->qp_lock);
	ibv_destroy_qp(qp);
	destroy_unused_cqs(id);
}

static int complete_srq_attr(struct cm_id *self, struct ibv_srq_init_attr_ex *attr)
{
	struct rdma_cm_id *id = &self->public;

	if (!(attr->comp_mask & IBV_SRQ_INIT_ATTR_PD) || !attr->pd)
		attr->pd = id->pd;
	if (!(attr->comp_mask & IBV_SRQ_INIT_ATTR_TYPE))
		attr->srq_type = id->qp_type == IBV_QPT_XRC_RECV ? IBV_SRQT_XRC : IBV_SRQT_BASIC;
	attr->comp_mask |= IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_TYPE;
	if (attr->pd->context != id->verbs)
		return -EINVAL;
	if (attr->srq_type != IBV_SRQT_XRC)
		return 0;
	if (!(attr->comp_mask & IBV_SRQ_INIT_ATTR_XRCD) || !attr->xrcd)
		attr->xrcd = cm_device_xrcd(self->device);
	if (!attr->xrcd)
		return cm_last_error();
	if (!(attr->comp_mask & IBV_SRQ_INIT_ATTR_CQ))
		attr->cq = NULL;
	attr->comp_mask |= IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
	return provide_cq(id, &attr->cq, &id->recv_cq, &id->recv_cq_channel, attr->attr.max_wr);
}

int rdma_create_srq_ex(struct rdma_cm_id *id, struct ibv_srq_init_attr_ex *attr)
{
	if (!id || !attr || !id->verbs || id->srq)
		return with_errno(-EINVAL);
	bool had_cq = id->recv_cq;
	int error = complete_srq_attr(cm_id_of(id), attr);

	if (!error) {
		id->srq = fresh_errno(ibv_create_srq_ex(id->verbs, attr));
		error = id->srq ? 0 : cm_last_error();
	}
	if (!error) {
		id->pd = attr->pd;
		cm_id_of(id)->shared_receives = attr->attr.max_wr;
	} else if (!had_cq && id->recv_cq) {
		destroy_cq(&id->recv_cq, &id->recv_cq_channel);
		attr->cq = NULL;
	}
	return with_errno(error);
}

int rdma_create_srq(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_srq_init_attr *attr)
{
	if (!attr)
		return with_errno(-EINVAL);
	struct ibv_srq_init_attr_ex full = {
		.srq_context = attr->srq_context,
		.attr = attr->attr,
		.comp_mask = IBV_SRQ_INIT_ATTR_PD,
		.pd = pd,
	};
	int result = rdma_create_srq_ex(id, &full);

	attr->attr = full.attr;
	return result;
}

/* A queue that a QP still uses cannot be destroyed, and stays with the id. */
void rdma_destroy_srq(struct rdma_cm_id *id)
{
	if (!id || !id->srq)
		return;
	int error = verb_error(ibv_destroy_srq(id->srq));
	if (error && error != -EIO)
		return;
	id->srq = NULL;
	destroy_unused_cqs(id);
}
