/* Endpoints: synchronous ids that are set up from a struct rdma_addrinfo. */
#include <rdma/rdma_verbs.h>

#include "cm/id.h"

#define RESOLVE_TIMEOUT_MS 2000

static int error_of(int result)
{
	return result ? cm_last_error() : 0;
}

static int prepare_listener(struct cm_id *id, const struct rdma_addrinfo *info, struct ibv_pd *pd,
			    const struct ibv_qp_init_attr *attr)
{
	if (rdma_bind_addr(&id->public, info->ai_src_addr))
		return cm_last_error();
	if (pd)
		id->public.pd = pd;
	if (!attr)
		return 0;
	id->request_qp = heap_take(sizeof(*attr));
	if (!id->request_qp)
		return -ENOMEM;
	*id->request_qp = *attr;
	id->request_qp->qp_type = info->ai_qp_type;
	return 0;
}

static int resolve(struct cm_id *id, const struct rdma_addrinfo *info)
{
	if (rdma_resolve_addr(&id->public, info->ai_src_len ? info->ai_src_addr : NULL,
			      info->ai_dst_addr, RESOLVE_TIMEOUT_MS))
		return cm_last_error();
	if (!info->ai_route_len)
		return error_of(rdma_resolve_route(&id->public, RESOLVE_TIMEOUT_MS));
	return cm_complete(
		id, error_of(rdma_set_option(&id->public, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH,
					     info->ai_route, info->ai_route_len)));
}

static int prepare_connector(struct cm_id *id, const struct rdma_addrinfo *info, struct ibv_pd *pd,
			     struct ibv_qp_init_attr *attr)
{
	if (info->ai_connect_len) {
		if (!info->ai_connect || info->ai_connect_len > UINT8_MAX)
			return -EINVAL;
		id->connect_prefix = heap_take(info->ai_connect_len);
		if (!id->connect_prefix)
			return -ENOMEM;
		memcpy(id->connect_prefix, info->ai_connect, info->ai_connect_len);
		id->connect_prefix_size = (uint8_t)info->ai_connect_len;
	}
	int error = resolve(id, info);
	if (error || !attr)
		return error;
	attr->qp_type = info->ai_qp_type;
	return error_of(rdma_create_qp(&id->public, pd, attr));
}

/* Gives the caller the id, or destroys it after an error. */
static int finish(struct rdma_cm_id *id, int error, struct rdma_cm_id **result)
{
	if (error)
		rdma_destroy_ep(id);
	else
		*result = id;
	return with_errno(error);
}

int rdma_create_ep(struct rdma_cm_id **id, struct rdma_addrinfo *res, struct ibv_pd *pd,
		   struct ibv_qp_init_attr *qp_init_attr)
{
	struct rdma_cm_id *created;

	if (!id || !res)
		return with_errno(-EINVAL);
	if (cm_id_create(NULL, &created, NULL, res->ai_port_space, res->ai_qp_type))
		return -1;
	int error = res->ai_flags & RAI_PASSIVE
			    ? prepare_listener(cm_id_of(created), res, pd, qp_init_attr)
			    : prepare_connector(cm_id_of(created), res, pd, qp_init_attr);
	return finish(created, error, id);
}

void rdma_destroy_ep(struct rdma_cm_id *id)
{
	if (!id)
		return;
	rdma_destroy_qp(id);
	rdma_destroy_srq(id);
	rdma_destroy_id(id);
}

/* An event that is no request stays in listen->event. */
int rdma_get_request(struct rdma_cm_id *listen, struct rdma_cm_id **id)
{
	struct cm_id *listener = cm_id_of(listen);

	if (!listen || !id || !listener->synchronous)
		return with_errno(-EINVAL);
	int error = cm_complete(listener, 0);
	if (error)
		return with_errno(error);
	if (listen->event->event != RDMA_CM_EVENT_CONNECT_REQUEST)
		return with_errno(-EINVAL);

	struct rdma_cm_id *request = listen->event->id;
	request->event = listen->event;
	listen->event = NULL;
	if (listener->request_qp) {
		struct ibv_qp_init_attr attr = *listener->request_qp;

		error = error_of(rdma_create_qp(request, listen->pd, &attr));
	}
	return finish(request, error, id);
}
