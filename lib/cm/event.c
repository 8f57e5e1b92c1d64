/* Fetching events, and the work that each of them asks of the library. */
#include "base/guard.h"
#include "cm/id.h"

static const void *keep_private_data(struct cm_event *event, const uint8_t *data, uint8_t size)
{
	return size ? memcpy(event->private_data, data, size) : NULL;
}

static void copy_datagram_parameters(struct cm_event *event, const struct ucma_abi_ud_param *from)
{
	struct rdma_ud_param *to = &event->public.param.ud;

	to->private_data = keep_private_data(event, from->private_data, from->private_data_len);
	to->private_data_len = from->private_data_len;
	to->qp_num = from->qp_num;
	to->qkey = from->qkey;
	ibv_copy_ah_attr_from_kern(&to->ah_attr, &from->ah_attr);
}

static void copy_parameters(struct cm_event *event, const struct ucma_abi_conn_param *from)
{
	struct rdma_conn_param *to = &event->public.param.conn;

	to->private_data = keep_private_data(event, from->private_data, from->private_data_len);
	to->private_data_len = from->private_data_len;
	to->responder_resources = from->responder_resources;
	to->initiator_depth = from->initiator_depth;
	to->flow_control = from->flow_control;
	to->retry_count = from->retry_count;
	to->rnr_retry_count = from->rnr_retry_count;
	to->srq = from->srq;
	to->qp_num = from->qp_num;
}

static struct ibv_ece ece_of(const struct ucma_abi_event_resp *reply)
{
	return (struct ibv_ece){.vendor_id = reply->ece.vendor_id, .options = reply->ece.attr_mod};
}

static int learn_device(struct cm_id *id)
{
	int error = cm_learn_addresses(id);

	return error || id->device ? error : -ENODEV;
}

/* Makes the request's id. If that fails, the kernel rejects the request as we drop it. */
static bool adopt_request(struct rdma_event_channel *channel, struct cm_event *event,
			  const struct ucma_abi_event_resp *reply)
{
	struct cm_id *listener = event->counted;
	struct cm_id *id = heap_take(sizeof(*id));

	if (!id) {
		cm_release_handle(channel, UCMA_CMD_DESTROY_ID, reply->id);
		return false;
	}
	id->public.channel = channel;
	id->public.context = listener->public.context;
	id->public.ps = listener->public.ps;
	id->public.qp_type = listener->public.qp_type;
	id->handle = reply->id;
	id->unaccepted = true;
	id->remote_ece = ece_of(reply);
	if (!cm_is_datagram(id)) {
		id->requested_resources = reply->param.conn.responder_resources;
		id->requested_depth = reply->param.conn.initiator_depth;
	}
	if ((listener->synchronous && rdma_migrate_id(&id->public, NULL)) || learn_device(id) ||
	    cm_learn_paths(id)) {
		rdma_destroy_id(&id->public);
		return false;
	}
	event->public.listen_id = &listener->public;
	event->public.id = &id->public;
	return true;
}

static void fail_as(struct rdma_cm_event *event, enum rdma_cm_event_type type, int error)
{
	if (!error)
		return;
	event->event = type;
	event->status = error;
}

/* Without a QP, the caller gets the response and calls rdma_establish(). */
static void handle_response(struct cm_id *id, struct rdma_cm_event *event)
{
	if (!id->public.qp)
		return;
	if (id->path_changes.read_reply)
		id->path_changes.read_reply(&id->path_changes, event);
	int error = cm_finish_connect(id);

	id->failed = error != 0;
	event->event = RDMA_CM_EVENT_ESTABLISHED;
	fail_as(event, RDMA_CM_EVENT_CONNECT_ERROR, error);
}

/* The kernel carries our own types of event as INTERNAL, with the type as the argument. */
static void handle_written(struct rdma_cm_event *event, const struct ucma_abi_event_resp *reply)
{
	uint64_t arg;

	memcpy(&arg, reply->param.arg32, sizeof(arg));
	if (event->event == RDMA_CM_EVENT_USER)
		event->param.arg = arg;
	else
		event->event = (enum rdma_cm_event_type)arg;
}

/* This and the next return false if the caller is not to see the event. */
static bool handle_for_id(struct rdma_event_channel *channel, struct cm_event *event,
			  const struct ucma_abi_event_resp *reply)
{
	struct rdma_cm_event *public = &event->public;
	struct cm_id *id = event->counted;

	if (cm_is_datagram(id))
		copy_datagram_parameters(event, &reply->param.ud);
	else
		copy_parameters(event, &reply->param.conn);
	switch (public->event) {
	case RDMA_CM_EVENT_ADDR_RESOLVED:
		fail_as(public, RDMA_CM_EVENT_ADDR_ERROR, learn_device(id));
		return true;
	case RDMA_CM_EVENT_ROUTE_RESOLVED:
		fail_as(public, RDMA_CM_EVENT_ROUTE_ERROR, cm_learn_paths(id));
		return true;
	case RDMA_CM_EVENT_ADDRINFO_RESOLVED:
	case RDMA_CM_EVENT_ADDRINFO_ERROR:
		fail_as(public, RDMA_CM_EVENT_ADDRINFO_ERROR, cm_lookup_finish(id, public->status));
		return true;
	case RDMA_CM_EVENT_USER:
	case RDMA_CM_EVENT_INTERNAL:
		handle_written(public, reply);
		return true;
	case RDMA_CM_EVENT_CONNECT_REQUEST:
		return adopt_request(channel, event, reply);
	case RDMA_CM_EVENT_CONNECT_RESPONSE:
		id->remote_ece = ece_of(reply);
		handle_response(id, public);
		return true;
	case RDMA_CM_EVENT_REJECTED:
		cm_qp_stop(id, IBV_QPS_ERR);
		return !id->failed;
	case RDMA_CM_EVENT_DISCONNECTED:
		id->disconnected = true;
		return !id->failed;
	case RDMA_CM_EVENT_DEVICE_REMOVAL:
		if (id->device)
			id->device->removed = true;
		return true;
	default:
		return true;
	}
}

static bool handle(struct rdma_event_channel *channel, struct cm_event *event,
		   const struct ucma_abi_event_resp *reply)
{
	void *subject = (void *)(uintptr_t)(reply->uid & ~CM_CARRIER_TAG);

	*event = (struct cm_event){.public = {.event = reply->event, .status = (int)reply->status}};
	if (!subject)
		return false;
	if (reply->event == RDMA_CM_EVENT_MULTICAST_JOIN ||
	    reply->event == RDMA_CM_EVENT_MULTICAST_ERROR) {
		copy_datagram_parameters(event, &reply->param.ud);
		return cm_group_handle_event(subject, event);
	}
	event->counted = subject;
	event->public.id = &event->counted->public;
	if (reply->uid & CM_CARRIER_TAG)
		return cm_own_event_receive(subject, reply->id, &event->public);
	return !event->counted->abandoned && handle_for_id(channel, event, reply);
}

static void acknowledge(struct cm_event *event)
{
	if (event->group_acknowledged)
		cm_acknowledge(event->group_acknowledged);
	if (event->counted)
		cm_acknowledge(&event->counted->acknowledged);
}

/* The event is allocated before the wait, since one that the kernel has given cannot go back. */
struct fetch {
	struct undo undo;
	struct cm_event *event;
};

static void end_fetch(struct undo *undo)
{
	heap_give(container_of(undo, struct fetch, undo)->event);
}

static int next_event(struct rdma_event_channel *channel, struct rdma_cm_event **fetched)
{
	struct fetch fetch = {.event = heap_take(sizeof(struct cm_event))};
	int error = fetch.event ? 0 : -ENOMEM;

	undo_push(&fetch.undo, end_fetch);
	while (fetch.event && !error) {
		struct ucma_abi_get_event command = {0};
		struct ucma_abi_event_resp reply = {0};

		error = cm_ask(channel, UCMA_CMD_GET_EVENT, &command, &reply);
		if (error)
			break;
		if (handle(channel, fetch.event, &reply)) {
			*fetched = &fetch.event->public;
			fetch.event = NULL;
		} else {
			acknowledge(fetch.event);
		}
	}
	undo_pop();
	return error;
}

int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event)
{
	return with_errno(channel && event ? next_event(channel, event) : -EINVAL);
}

int rdma_ack_cm_event(struct rdma_cm_event *event)
{
	if (!event)
		return with_errno(-EINVAL);
	acknowledge((struct cm_event *)event);
	heap_give(event);
	return 0;
}

void cm_drop_event(struct cm_id *id)
{
	if (id->public.event)
		rdma_ack_cm_event(id->public.event);
	id->public.event = NULL;
}

static int error_of_event(const struct rdma_cm_event *event)
{
	if (event->event == RDMA_CM_EVENT_REJECTED)
		return -ECONNREFUSED;
	return event->status < 0 ? event->status : -event->status;
}

int cm_complete(struct cm_id *waiter, int error)
{
	if (error || !waiter)
		return error;
	cm_drop_event(waiter);
	error = next_event(waiter->public.channel, &waiter->public.event);
	return waiter->public.event ? error_of_event(waiter->public.event) : error;
}

const char *rdma_event_str(enum rdma_cm_event_type event)
{
#define NAME(type) [RDMA_CM_EVENT_##type] = "RDMA_CM_EVENT_" #type
	static const char *const names[] = {
		NAME(ADDR_RESOLVED),  NAME(ADDR_ERROR),	       NAME(ROUTE_RESOLVED),
		NAME(ROUTE_ERROR),    NAME(CONNECT_REQUEST),   NAME(CONNECT_RESPONSE),
		NAME(CONNECT_ERROR),  NAME(UNREACHABLE),       NAME(REJECTED),
		NAME(ESTABLISHED),    NAME(DISCONNECTED),      NAME(DEVICE_REMOVAL),
		NAME(MULTICAST_JOIN), NAME(MULTICAST_ERROR),   NAME(ADDR_CHANGE),
		NAME(TIMEWAIT_EXIT),  NAME(ADDRINFO_RESOLVED), NAME(ADDRINFO_ERROR),
		NAME(USER),	      NAME(INTERNAL),
	};
#undef NAME

	return (size_t)event < ARRAY_SIZE(names) ? names[event] : "UNKNOWN EVENT";
}
