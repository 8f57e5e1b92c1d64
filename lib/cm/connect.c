/* Making and ending connections. */
#include "cm/id.h"

#define RETRY_FOREVER 7

/* InfiniBand's reasons for a rejection. */
#define REJECT_BY_CONSUMER 28
#define REJECT_VENDOR_OPTION 35

int rdma_listen(struct rdma_cm_id *id, int backlog)
{
	struct cm_id *self = cm_id_of(id);

	if (!id)
		return with_errno(-EINVAL);
	struct ucma_abi_listen command = {.id = self->handle, .backlog = (uint32_t)backlog};
	int error = cm_tell(id->channel, UCMA_CMD_LISTEN, &command);

	/* Listening binds an id that was not bound. */
	return with_errno(error ? error : cm_learn_addresses(self));
}

static uint8_t choose_depth(uint8_t wanted, uint8_t device_limit, uint8_t peer_limit)
{
	if (wanted != RDMA_MAX_RESP_RES)
		return wanted;
	return device_limit < peer_limit ? device_limit : peer_limit;
}

/* `to` starts zeroed. The depths of a request limit those of its acceptance. */
static int encode_parameters(const struct cm_id *id, const struct rdma_conn_param *param,
			     bool accepting, struct ucma_abi_conn_param *to)
{
	static const struct rdma_conn_param defaults = {
		.responder_resources = RDMA_MAX_RESP_RES,
		.initiator_depth = RDMA_MAX_INIT_DEPTH,
		.retry_count = RETRY_FOREVER,
		.rnr_retry_count = RETRY_FOREVER,
	};

	if (!id || !id->device)
		return -EINVAL;
	const struct ibv_qp *qp = id->public.qp;
	bool is_checked = id->public.ps == RDMA_PS_TCP;
	if (!param && !qp && is_checked)
		return -EINVAL;
	if (!param)
		param = &defaults;
	size_t prefix = accepting ? 0 : id->connect_prefix_size;
	size_t size = param->private_data ? param->private_data_len : 0;
	if (prefix + size > UINT8_MAX)
		return -EINVAL;
	if (prefix)
		memcpy(to->private_data, id->connect_prefix, prefix);
	if (size)
		memcpy(to->private_data + prefix, param->private_data, size);
	to->private_data_len = (uint8_t)(prefix + size);
	to->qp_num = qp ? qp->qp_num : param->qp_num;
	to->srq = qp ? qp->srq != NULL : param->srq;
	to->responder_resources =
		choose_depth(param->responder_resources, id->device->responder_resources,
			     accepting ? id->requested_resources : UINT8_MAX);
	to->initiator_depth = choose_depth(param->initiator_depth, id->device->initiator_depth,
					   accepting ? id->requested_depth : UINT8_MAX);
	to->flow_control = param->flow_control;
	to->retry_count = param->retry_count;
	to->rnr_retry_count = param->rnr_retry_count;
	to->valid = 1;
	bool is_too_deep = to->responder_resources > id->device->responder_resources ||
			   to->initiator_depth > id->device->initiator_depth;
	return is_checked && is_too_deep ? -EINVAL : 0;
}

int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *conn_param)
{
	struct cm_id *self = cm_id_of(id);
	struct ucma_abi_connect command = {0};
	int error = encode_parameters(self, conn_param, false, &command.conn_param);

	if (error)
		return with_errno(error);
	command.id = self->handle;
	command.ece = (struct ucma_abi_ece){self->local_ece.vendor_id, self->local_ece.options};
	struct cm_id *waiter = cm_waiter(self);
	return with_errno(cm_complete(waiter, cm_tell(id->channel, UCMA_CMD_CONNECT, &command)));
}

static int accept_request(struct cm_id *id, const struct rdma_conn_param *param)
{
	struct ucma_abi_accept command = {
		.uid = (uintptr_t)id,
		.id = id->handle,
		.ece = {id->remote_ece.vendor_id, id->local_ece.options},
	};
	struct ucma_abi_conn_param *agreed = &command.conn_param;
	struct cm_id *waiter = cm_waiter(id);
	bool datagram = cm_is_datagram(id);
	int error = id->unaccepted ? encode_parameters(id, param, true, agreed) : -EINVAL;

	if (!error && !datagram)
		error = cm_qp_connect(id, agreed->responder_resources, agreed->initiator_depth);
	if (error)
		return error;
	id->unaccepted = false;
	error = cm_tell(id->public.channel, UCMA_CMD_ACCEPT, &command);
	if (error) {
		id->unaccepted = true;
		cm_qp_stop(id, IBV_QPS_ERR);
		return error;
	}
	if (!datagram)
		return cm_complete(waiter, 0);
	if (waiter)
		cm_drop_event(waiter);
	return 0;
}

int rdma_accept(struct rdma_cm_id *id, struct rdma_conn_param *conn_param)
{
	return with_errno(id ? accept_request(cm_id_of(id), conn_param) : -EINVAL);
}

static int reject(struct cm_id *id, const void *private_data, uint8_t size, uint8_t reason)
{
	if (!id)
		return -EINVAL;
	struct ucma_abi_reject command = {.id = id->handle, .reason = reason};

	if (private_data) {
		memcpy(command.private_data, private_data, size);
		command.private_data_len = size;
	}
	return cm_tell(id->public.channel, UCMA_CMD_REJECT, &command);
}

int rdma_reject(struct rdma_cm_id *id, const void *private_data, uint8_t private_data_len)
{
	return with_errno(reject(cm_id_of(id), private_data, private_data_len, REJECT_BY_CONSUMER));
}

int rdma_reject_ece(struct rdma_cm_id *id, const void *private_data, uint8_t private_data_len)
{
	return with_errno(
		reject(cm_id_of(id), private_data, private_data_len, REJECT_VENDOR_OPTION));
}

/* An acceptance without parameters tells the peer that we are ready. */
static int confirm(struct cm_id *id)
{
	struct ucma_abi_accept command = {.id = id->handle};

	return cm_tell(id->public.channel, UCMA_CMD_ACCEPT, &command);
}

int cm_finish_connect(struct cm_id *id)
{
	uint32_t vendor = id->remote_ece.vendor_id;
	int error = -EINVAL;

	if (vendor && vendor != id->local_ece.vendor_id)
		reject(id, NULL, 0, REJECT_VENDOR_OPTION);
	else
		error = cm_qp_connect(id, RDMA_MAX_RESP_RES, RDMA_MAX_INIT_DEPTH);
	if (!error)
		error = confirm(id);
	if (error)
		cm_qp_stop(id, IBV_QPS_ERR);
	return error;
}

int rdma_establish(struct rdma_cm_id *id)
{
	return with_errno(id && !id->qp ? confirm(cm_id_of(id)) : -EINVAL);
}

int rdma_set_local_ece(struct rdma_cm_id *id, struct ibv_ece *ece)
{
	if (!id || id->qp || !ece || !ece->vendor_id || ece->comp_mask)
		return with_errno(-EINVAL);
	cm_id_of(id)->local_ece = *ece;
	return 0;
}

int rdma_get_remote_ece(struct rdma_cm_id *id, struct ibv_ece *ece)
{
	if (!id || id->qp || !ece)
		return with_errno(-EINVAL);
	*ece = cm_id_of(id)->remote_ece;
	return 0;
}

int rdma_notify(struct rdma_cm_id *id, enum ibv_event_type event)
{
	if (!id)
		return with_errno(-EINVAL);
	struct ucma_abi_notify command = {.id = cm_id_of(id)->handle, .event = event};
	return with_errno(cm_tell(id->channel, UCMA_CMD_NOTIFY, &command));
}

int rdma_disconnect(struct rdma_cm_id *id)
{
	struct cm_id *self = cm_id_of(id);

	if (!id || !self->device)
		return with_errno(-EINVAL);
	struct ucma_abi_disconnect command = {.id = self->handle};
	/* DISCONNECTED comes only once. */
	struct cm_id *waiter = self->disconnected ? NULL : cm_waiter(self);
	int error = cm_qp_stop(self, cm_device_has_paths(self->device) ? IBV_QPS_ERR : IBV_QPS_SQD);

	if (!error)
		error = cm_tell(id->channel, UCMA_CMD_DISCONNECT, &command);
	return with_errno(cm_complete(waiter, error));
}
