/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * Shorthand for verbs on an id's own QP, domain and completion queues; see rdma_post_send(3).
 * Names that start with rdma_inline_ are not part of the interface.
 */
#ifndef RDMA_VERBS_H
#define RDMA_VERBS_H

#include <assert.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Turns a verb's result into 0, or -1 with errno set. */
static inline int rdma_seterrno(int error)
{
	if (error == 0)
		return 0;
	errno = error;
	return -1;
}

/* Shared receive queues */

int rdma_create_srq(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_srq_init_attr *attr);
int rdma_create_srq_ex(struct rdma_cm_id *id, struct ibv_srq_init_attr_ex *attr);
void rdma_destroy_srq(struct rdma_cm_id *id);

/* Memory */

static inline struct ibv_mr *rdma_inline_register(struct rdma_cm_id *id, void *addr, size_t length,
						  unsigned int remote_access)
{
	if (id && id->pd)
		return (ibv_reg_mr)(id->pd, addr, length,
				    (int)(remote_access | IBV_ACCESS_LOCAL_WRITE));
	errno = EINVAL;
	return NULL;
}

static inline struct ibv_mr *rdma_reg_msgs(struct rdma_cm_id *id, void *addr, size_t length)
{
	return rdma_inline_register(id, addr, length, 0);
}

static inline struct ibv_mr *rdma_reg_read(struct rdma_cm_id *id, void *addr, size_t length)
{
	return rdma_inline_register(id, addr, length, IBV_ACCESS_REMOTE_READ);
}

static inline struct ibv_mr *rdma_reg_write(struct rdma_cm_id *id, void *addr, size_t length)
{
	return rdma_inline_register(id, addr, length, IBV_ACCESS_REMOTE_WRITE);
}

static inline int rdma_dereg_mr(struct ibv_mr *mr)
{
	return rdma_seterrno(mr ? ibv_dereg_mr(mr) : EINVAL);
}

/* Posting lists of buffers. `context` comes back as the completion's wr_id. */

static inline int rdma_inline_post(struct rdma_cm_id *id, struct ibv_send_wr *request,
				   void *context, struct ibv_sge *sgl, int nsge, int flags)
{
	struct ibv_send_wr *refused;

	request->wr_id = (uintptr_t)context;
	request->sg_list = sgl;
	request->num_sge = nsge;
	request->send_flags = (unsigned int)flags;
	return rdma_seterrno(id && id->qp ? ibv_post_send(id->qp, request, &refused) : EINVAL);
}

static inline struct ibv_send_wr rdma_inline_request(enum ibv_wr_opcode opcode,
						     uint64_t remote_addr, uint32_t rkey)
{
	struct ibv_send_wr request;

	memset(&request, 0, sizeof(request));
	request.opcode = opcode;
	request.wr.rdma.remote_addr = remote_addr;
	request.wr.rdma.rkey = rkey;
	return request;
}

static inline int rdma_post_sendv(struct rdma_cm_id *id, void *context, struct ibv_sge *sgl,
				  int nsge, int flags)
{
	struct ibv_send_wr request = rdma_inline_request(IBV_WR_SEND, 0, 0);

	return rdma_inline_post(id, &request, context, sgl, nsge, flags);
}

static inline int rdma_post_readv(struct rdma_cm_id *id, void *context, struct ibv_sge *sgl,
				  int nsge, int flags, uint64_t remote_addr, uint32_t rkey)
{
	struct ibv_send_wr request = rdma_inline_request(IBV_WR_RDMA_READ, remote_addr, rkey);

	return rdma_inline_post(id, &request, context, sgl, nsge, flags);
}

static inline int rdma_post_writev(struct rdma_cm_id *id, void *context, struct ibv_sge *sgl,
				   int nsge, int flags, uint64_t remote_addr, uint32_t rkey)
{
	struct ibv_send_wr request = rdma_inline_request(IBV_WR_RDMA_WRITE, remote_addr, rkey);

	return rdma_inline_post(id, &request, context, sgl, nsge, flags);
}

static inline int rdma_post_recvv(struct rdma_cm_id *id, void *context, struct ibv_sge *sgl,
				  int nsge)
{
	struct ibv_recv_wr request = {(uintptr_t)context, NULL, sgl, nsge};
	struct ibv_recv_wr *refused;

	if (id && id->srq)
		return rdma_seterrno(ibv_post_srq_recv(id->srq, &request, &refused));
	return rdma_seterrno(id && id->qp ? ibv_post_recv(id->qp, &request, &refused) : EINVAL);
}

/* Posting one buffer. An inline send or write needs no region. */

static inline int rdma_inline_describe(struct ibv_sge *buffer, void *addr, size_t length,
				       const struct ibv_mr *mr)
{
	buffer->addr = (uintptr_t)addr;
	buffer->length = (uint32_t)length;
	buffer->lkey = mr ? mr->lkey : 0;
	return rdma_seterrno(buffer->length == length ? 0 : EINVAL);
}

static inline int rdma_post_send(struct rdma_cm_id *id, void *context, void *addr, size_t length,
				 struct ibv_mr *mr, int flags)
{
	struct ibv_sge buffer;

	if (rdma_inline_describe(&buffer, addr, length, mr))
		return -1;
	return rdma_post_sendv(id, context, &buffer, 1, flags);
}

static inline int rdma_post_write(struct rdma_cm_id *id, void *context, void *addr, size_t length,
				  struct ibv_mr *mr, int flags, uint64_t remote_addr, uint32_t rkey)
{
	struct ibv_sge buffer;

	if (rdma_inline_describe(&buffer, addr, length, mr))
		return -1;
	return rdma_post_writev(id, context, &buffer, 1, flags, remote_addr, rkey);
}

static inline int rdma_post_read(struct rdma_cm_id *id, void *context, void *addr, size_t length,
				 struct ibv_mr *mr, int flags, uint64_t remote_addr, uint32_t rkey)
{
	struct ibv_sge buffer;

	if (!mr || rdma_inline_describe(&buffer, addr, length, mr))
		return rdma_seterrno(EINVAL);
	return rdma_post_readv(id, context, &buffer, 1, flags, remote_addr, rkey);
}

static inline int rdma_post_recv(struct rdma_cm_id *id, void *context, void *addr, size_t length,
				 struct ibv_mr *mr)
{
	struct ibv_sge buffer;

	/* A buffer that starts below the region wraps round to a huge offset. */
	if (!mr || length > mr->length ||
	    (uintptr_t)addr - (uintptr_t)mr->addr > mr->length - length ||
	    rdma_inline_describe(&buffer, addr, length, mr))
		return rdma_seterrno(EINVAL);
	return rdma_post_recvv(id, context, &buffer, 1);
}

static inline int rdma_post_ud_send(struct rdma_cm_id *id, void *context, void *addr, size_t length,
				    struct ibv_mr *mr, int flags, struct ibv_ah *ah,
				    uint32_t remote_qpn)
{
	struct ibv_send_wr request = rdma_inline_request(IBV_WR_SEND, 0, 0);
	struct ibv_sge buffer;

	if (!ah || rdma_inline_describe(&buffer, addr, length, mr))
		return rdma_seterrno(EINVAL);
	request.wr.ud.ah = ah;
	request.wr.ud.remote_qpn = remote_qpn;
	request.wr.ud.remote_qkey = RDMA_UDP_QKEY;
	return rdma_inline_post(id, &request, context, &buffer, 1, flags);
}

/* Waiting for one completion. These return 1, or -1 with errno set. */

static inline int rdma_inline_await(struct ibv_cq *cq, struct ibv_comp_channel *channel,
				    struct ibv_wc *wc)
{
	int armed = 0;

	if (!cq || !channel || !wc)
		return rdma_seterrno(EINVAL);
	/* Poll again after arming: a completion that came just before raises no event. */
	for (;; armed = !armed) {
		int found = ibv_poll_cq(cq, 1, wc);
		struct ibv_cq *woken;
		void *context;

		if (found)
			return found > 0 ? found : rdma_seterrno(EIO);
		if (!armed) {
			if (rdma_seterrno(ibv_req_notify_cq(cq, 0)))
				return -1;
		} else {
			if (ibv_get_cq_event(channel, &woken, &context))
				return -1;
			ibv_ack_cq_events(woken, 1);
		}
	}
}

static inline int rdma_get_send_comp(struct rdma_cm_id *id, struct ibv_wc *wc)
{
	return id ? rdma_inline_await(id->send_cq, id->send_cq_channel, wc) : rdma_seterrno(EINVAL);
}

static inline int rdma_get_recv_comp(struct rdma_cm_id *id, struct ibv_wc *wc)
{
	return id ? rdma_inline_await(id->recv_cq, id->recv_cq_channel, wc) : rdma_seterrno(EINVAL);
}

#ifdef __cplusplus
}
#endif

#endif
