#include "base/address.h"
#include "base/clock.h"
#include "cm/internal.h"
#include "transport/verbs/state.h"

#define RESOLVE_MILLISECONDS 2000
/* One short of the most, which Soft-RoCE takes as for ever. */
#define RETRIES 6
#define RNR_RETRY_FOR_EVER 7
/* 4.096 microseconds times 2 to this power, tried seven times: 2 s, if the device allows it. */
#define RECOVERABLE_ACK_TIMEOUT 16
/* 1.28 ms. The connection manager's choice stalls a peer for 655 ms when it finds no receive. */
#define RNR_TIMER 14

static size_t request_offset(struct rdma_cm_id *cm)
{
	return rdma_get_local_addr(cm)->sa_family == AF_IB ? WIRE_IP_HEADER_BYTES : 0;
}

/* Copies from private data, with zeros for what lies past its end. */
static void read_private_data(const struct rdma_cm_event *event, size_t offset, void *to,
			      size_t size)
{
	const struct rdma_conn_param *parameters = &event->param.conn;

	memset(to, 0, size);
	if (parameters->private_data_len > offset)
		memcpy(to, (const char *)parameters->private_data + offset,
		       size_min(size, parameters->private_data_len - offset));
}

static void name_by_address(struct verbs_end *end, const struct sockaddr_storage *name)
{
	struct address address = {0};

	address_from_socket(&address, (const struct sockaddr *)name, sizeof(*name));
	memcpy(&end->gid, &address.host, sizeof(end->gid));
	end->queue_pair = address.port;
}

/* iWARP tells neither end the other's GID or queue pair. */
static void name_ends(const struct rdma_cm_id *cm, struct verbs_end *ours, struct verbs_end *theirs)
{
	if (verbs_is_iwarp(cm)) {
		name_by_address(ours, &cm->route.addr.src_storage);
		name_by_address(theirs, &cm->route.addr.dst_storage);
	} else {
		ours->gid = cm->route.addr.addr.ibaddr.sgid;
		theirs->gid = cm->route.addr.addr.ibaddr.dgid;
	}
}

/* A `limit` of 0 is none. */
static enum ibv_mtu limit_mtu(enum ibv_mtu mtu, unsigned limit)
{
	return limit && limit < mtu ? limit : mtu;
}

/* On RoCE a path has the connecting host's MTU, whatever the other's. */
static enum ibv_mtu path_mtu(const struct rdma_cm_id *cm)
{
	return limit_mtu(IBV_MTU_4096, cm->route.num_paths ? cm->route.path_rec->mtu : 0);
}

static enum ibv_mtu largest_mtu(const struct verbs_setup *setup)
{
	struct rdma_cm_id *cm = setup->id.cm;
	struct ibv_port_attr port = {0};

	ibv_query_port(cm->verbs, cm->port_num, &port);
	return limit_mtu(limit_mtu(path_mtu(cm), port.active_mtu), setup->settings.mtu);
}

static void take_replys_mtu(struct cm_path_changes *changes, const struct rdma_cm_event *reply)
{
	struct wire_hello hello;

	if (!wire_decode_hello(&hello, reply->param.conn.private_data,
			       reply->param.conn.private_data_len))
		changes->mtu = hello.mtu;
}

/* A request names the largest MTU that its end can use, and the reply chooses. */
static void shape_path(struct verbs_setup *setup, const struct wire_hello *request)
{
	struct cm_path_changes *changes = cm_path_changes(setup->id.cm);

	setup->settings.mtu = largest_mtu(setup);
	if (!request) {
		changes->read_reply = take_replys_mtu;
		return;
	}
	/* A peer that names none uses the path's. */
	setup->settings.mtu = request->mtu ? limit_mtu(setup->settings.mtu, request->mtu) : 0;
	changes->mtu = setup->settings.mtu;
	changes->traffic_class = setup->settings.traffic_class;
}

static struct fabric describe_fabric(const struct verbs_setup *setup)
{
	struct rdma_cm_id *cm = setup->id.cm;
	uint8_t traffic_class = setup->settings.traffic_class;

	return (struct fabric){
		.device = (uint16_t)ibv_get_device_index(cm->verbs->device),
		.traffic_class = traffic_class || !cm->route.num_paths
					 ? traffic_class
					 : cm->route.path_rec->traffic_class,
		.port = cm->port_num,
		.mtu = verbs_is_iwarp(cm) ? largest_mtu(setup)
					  : limit_mtu(path_mtu(cm), cm_path_changes(cm)->mtu),
	};
}

static void read_names(struct verbs_setup *setup)
{
	setup->local = setup->id.cm->route.addr.src_storage;
	setup->peer = setup->id.cm->route.addr.dst_storage;
}

static int check_hello(const struct verbs_setup *setup, const struct verbs_end *peer,
		       struct wire_hello *hello)
{
	int error = wire_decode_hello(hello, peer->hello, sizeof(peer->hello));

	if (error)
		return error;
	return hello->recoverable == setup->settings.recoverable ? 0 : -EPROTO;
}

void verbs_cancel(struct verbs_setup *setup)
{
	if (!setup->id.cm)
		return;
	service_cancel(&setup->timer);
	if (setup->lane) {
		verbs_id_move(&setup->lane->id, &setup->id, verbs_lane_event);
		verbs_lane_destroy(&setup->lane->base);
	}
	setup->lane = NULL;
	verbs_id_close(&setup->id);
}

void verbs_give_up(struct verbs_setup *setup, int error)
{
	/* The id may be what the thread is held by. */
	service_hold();
	verbs_cancel(setup);
	setup->done(setup, NULL, error);
	service_release();
}

static void time_out(struct job *job)
{
	verbs_give_up(container_of(job, struct verbs_setup, timer), -ETIMEDOUT);
}

/* Ends the first step of a set-up. */
static int go_on(struct verbs_setup *setup, int error)
{
	if (error) {
		verbs_cancel(setup);
		return error;
	}
	read_names(setup);
	setup->timer.run = time_out;
	service_post_at(&setup->timer, clock_after(setup->timeout));
	return 0;
}

/* A peer that has come and gone leaves a lane too, which holds what it sent. */
static int finish(struct verbs_setup *setup, const struct rdma_cm_event *event)
{
	struct verbs_lane *lane = setup->lane;
	struct verbs_end *peer = lane->passive ? &setup->ends.active : &setup->ends.passive;
	struct wire_hello hello;

	if (!lane->passive) {
		if (!lane->iwarp)
			peer->queue_pair = event->param.conn.qp_num;
		read_private_data(event, 0, peer->hello, sizeof(peer->hello));
		read_private_data(event, WIRE_HELLO_BYTES, setup->extra, sizeof(setup->extra));
	}
	int error = check_hello(setup, peer, &hello);
	if (error)
		return error;
	/* Only speed depends on this, so a device may refuse it. */
	if (!lane->iwarp)
		ibv_modify_qp(lane->qp, &(struct ibv_qp_attr){.min_rnr_timer = RNR_TIMER},
			      IBV_QP_MIN_RNR_TIMER);

	read_names(setup);
	lane->fabric = describe_fabric(setup);
	service_cancel(&setup->timer);
	setup->lane = NULL;
	verbs_id_move(&lane->id, &setup->id, verbs_lane_event);
	verbs_start(lane, &hello);
	verbs_lane_event(&lane->id, event);
	lane->base.ops->hand_over(&lane->base, setup->notify, setup->owner);
	setup->done(setup, &lane->base, 0);
	return 0;
}

static int send_request(struct verbs_lane *lane)
{
	return rdma_connect(lane->cm, &lane->hello) ? cm_last_error() : 0;
}

/* Makes the lane, and sends the request or the reply. */
static int send_hello(struct verbs_setup *setup, const struct wire_hello *request)
{
	struct rdma_cm_id *cm = setup->id.cm;
	struct verbs_end *ours = request ? &setup->ends.passive : &setup->ends.active;
	size_t size = request ? 0 : request_offset(cm);
	struct wire_hello hello;

	shape_path(setup, request);
	if (setup->settings.recoverable)
		rdma_set_option(cm, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT,
				&(uint8_t){RECOVERABLE_ACK_TIMEOUT}, sizeof(uint8_t));
	int error = verbs_lane_create(setup, request);
	if (error)
		return error;
	uint8_t *data = setup->lane->private_data;

	verbs_describe(setup->lane, &hello);
	wire_encode_hello(ours->hello, &hello);
	if (!setup->lane->iwarp)
		ours->queue_pair = setup->lane->qp->qp_num;
	memcpy(data + size, ours->hello, WIRE_HELLO_BYTES);
	size += WIRE_HELLO_BYTES;
	if (setup->compose) {
		size_t extra = request ? VERBS_REPLY_EXTRA_BYTES : VERBS_REQUEST_EXTRA_BYTES;

		setup->compose(setup);
		memcpy(data + size, setup->extra, extra);
		size += extra;
	}

	/* iWARP's own set-up ends with an RDMA read by the active end, and path.c reads too. */
	bool iwarp = setup->lane->iwarp, recoverable = setup->settings.recoverable;
	setup->lane->hello = (struct rdma_conn_param){
		.private_data = data,
		.private_data_len = (uint8_t)size,
		.responder_resources = recoverable || iwarp,
		.initiator_depth = recoverable || (iwarp && (!request || request->readable)),
		.flow_control = 1,
		.retry_count = RETRIES,
		.rnr_retry_count = RNR_RETRY_FOR_EVER,
	};
	if (request)
		return rdma_accept(cm, &setup->lane->hello) ? cm_last_error() : 0;
	if (!iwarp)
		return send_request(setup->lane);
	verbs_call_aside(setup->lane, send_request);
	return 0;
}

static int resolve_milliseconds(const struct verbs_setup *setup)
{
	return (int)size_min(setup->timeout / MILLISECOND + 1, RESOLVE_MILLISECONDS);
}

static int resolve_route(struct verbs_setup *setup)
{
	struct rdma_cm_id *cm = setup->id.cm;

	/* The class goes into the route, and with it the priority that switches see. */
	if (setup->settings.traffic_class)
		rdma_set_option(cm, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS,
				&setup->settings.traffic_class, sizeof(uint8_t));
	if (!setup->route)
		return cm_resolve_route_in_kernel(cm, resolve_milliseconds(setup));
	return rdma_set_option(cm, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, (void *)setup->route,
			       setup->route_bytes)
		       ? cm_last_error()
		       : 0;
}

static bool is_our_own_lack(int error)
{
	return error == -ENODEV || error == -ENOMEM || error == -EMFILE || error == -ENFILE ||
	       error == -EACCES || error == -EPERM;
}

/* 0, or the error that ends the set-up. */
static int advance(struct verbs_setup *setup, const struct rdma_cm_event *event)
{
	switch (event->event) {
	case RDMA_CM_EVENT_ADDR_RESOLVED:
		return resolve_route(setup);
	case RDMA_CM_EVENT_ROUTE_RESOLVED:
		name_ends(setup->id.cm, &setup->ends.active, &setup->ends.passive);
		return send_hello(setup, NULL);
	case RDMA_CM_EVENT_ESTABLISHED:
		return finish(setup, event);
	case RDMA_CM_EVENT_DISCONNECTED:
		return setup->lane && setup->lane->passive ? finish(setup, event) : -ECONNRESET;
	case RDMA_CM_EVENT_REJECTED:
		read_private_data(event, 0, setup->extra, sizeof(setup->extra));
		return -ECONNREFUSED;
	case RDMA_CM_EVENT_ADDR_ERROR:
	case RDMA_CM_EVENT_ROUTE_ERROR:
		return is_our_own_lack(event->status) ? event->status : -EHOSTUNREACH;
	case RDMA_CM_EVENT_UNREACHABLE:
	case RDMA_CM_EVENT_CONNECT_ERROR:
		return event->status < 0 ? event->status : -ECONNABORTED;
	case RDMA_CM_EVENT_DEVICE_REMOVAL:
		return -ENODEV;
	default:
		return 0;
	}
}

static void handle_event(struct verbs_id *id, const struct rdma_cm_event *event)
{
	struct verbs_setup *setup = container_of(id, struct verbs_setup, id);
	int error = advance(setup, event);

	if (error)
		verbs_give_up(setup, error);
}

int verbs_connect(struct verbs_setup *setup, struct verbs_id *bound,
		  const struct sockaddr *destination)
{
	int error = 0;

	if (bound && bound->cm)
		verbs_id_move(&setup->id, bound, handle_event);
	else
		error = verbs_id_open(&setup->id, RDMA_PS_TCP, handle_event);
	if (!error && rdma_resolve_addr(setup->id.cm, NULL, (struct sockaddr *)destination,
					resolve_milliseconds(setup)))
		error = cm_last_error();
	return go_on(setup, error);
}

int verbs_read_request(const struct rdma_cm_event *request, struct verbs_ends *ends,
		       uint8_t extra[VERBS_REQUEST_EXTRA_BYTES])
{
	size_t offset = request_offset(request->id);
	struct wire_hello hello;

	*ends = (struct verbs_ends){.active.queue_pair = request->param.conn.qp_num};
	name_ends(request->id, &ends->passive, &ends->active);
	read_private_data(request, offset, ends->active.hello, WIRE_HELLO_BYTES);
	read_private_data(request, offset + WIRE_HELLO_BYTES, extra, VERBS_REQUEST_EXTRA_BYTES);
	return wire_decode_hello(&hello, ends->active.hello, WIRE_HELLO_BYTES);
}

int verbs_accept(struct verbs_setup *setup, const struct rdma_cm_event *request)
{
	struct wire_hello hello;

	verbs_read_request(request, &setup->ends, setup->extra);
	int error = check_hello(setup, &setup->ends.active, &hello);
	if (error)
		return error;
	verbs_id_adopt(&setup->id, request, handle_event);
	return go_on(setup, send_hello(setup, &hello));
}
