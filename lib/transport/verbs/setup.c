#include "base/clock.h"
#include "transport/verbs/state.h"

#define RESOLVE_MILLISECONDS 2000
/* One short of the most, which Soft-RoCE takes as for ever. */
#define RETRIES 6
#define RNR_RETRY_FOR_EVER 7
/* 4.096 microseconds times 2 to this power, tried seven times: a dead link shows in about 2 s. */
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

static void read_gids(const struct rdma_cm_id *cm, struct verbs_end *ours, struct verbs_end *theirs)
{
	ours->gid = cm->route.addr.addr.ibaddr.sgid;
	theirs->gid = cm->route.addr.addr.ibaddr.dgid;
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
	if (setup->lane)
		verbs_lane_destroy(&setup->lane->base);
	setup->lane = NULL;
	verbs_id_close(&setup->id);
}

static void give_up(struct verbs_setup *setup, int error)
{
	/* The id may be what the thread is held by. */
	service_hold();
	verbs_cancel(setup);
	setup->done(setup, NULL, error);
	service_release();
}

static void time_out(struct job *job)
{
	give_up(container_of(job, struct verbs_setup, timer), -ETIMEDOUT);
}

static void start_timer(struct verbs_setup *setup)
{
	setup->timer.run = time_out;
	service_post_at(&setup->timer, clock_after(setup->timeout));
}

/* A peer that has come and gone leaves a lane too, which holds what it sent. */
static int finish(struct verbs_setup *setup, const struct rdma_cm_event *event)
{
	struct verbs_lane *lane = setup->lane;
	struct verbs_end *peer = lane->passive ? &setup->ends.active : &setup->ends.passive;
	struct wire_hello hello;

	if (!lane->passive) {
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
	service_cancel(&setup->timer);
	setup->lane = NULL;
	verbs_id_move(&lane->id, &setup->id, verbs_lane_event);
	verbs_start(lane, &hello);
	verbs_lane_event(&lane->id, event);
	verbs_lane_hand_over(&lane->base, setup->notify, setup->owner);
	setup->done(setup, &lane->base, 0);
	return 0;
}

/* Makes the lane, and sends the request or the reply. */
static int send_hello(struct verbs_setup *setup, const struct rdma_cm_event *request)
{
	struct rdma_cm_id *cm = setup->id.cm;
	struct verbs_end *ours = request ? &setup->ends.passive : &setup->ends.active;
	uint8_t data[WIRE_IP_HEADER_BYTES + WIRE_HELLO_BYTES + VERBS_REPLY_EXTRA_BYTES] = {0};
	size_t size = request ? 0 : request_offset(cm);
	struct wire_hello hello;

	if (setup->settings.recoverable)
		rdma_set_option(cm, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT,
				&(uint8_t){RECOVERABLE_ACK_TIMEOUT}, sizeof(uint8_t));
	int error = verbs_lane_create(setup, request);
	if (error)
		return error;
	verbs_describe(setup->lane, &hello);
	wire_encode_hello(ours->hello, &hello);
	ours->queue_pair = setup->lane->qp->qp_num;
	memcpy(data + size, ours->hello, WIRE_HELLO_BYTES);
	size += WIRE_HELLO_BYTES;
	if (setup->compose) {
		size_t extra = request ? VERBS_REPLY_EXTRA_BYTES : VERBS_REQUEST_EXTRA_BYTES;

		setup->compose(setup);
		memcpy(data + size, setup->extra, extra);
		size += extra;
	}

	/* iWARP's own set-up ends with an RDMA read by the active end. */
	bool iwarp = setup->lane->iwarp;
	struct rdma_conn_param parameters = {
		.private_data = data,
		.private_data_len = (uint8_t)size,
		.responder_resources = iwarp && request,
		.initiator_depth = iwarp && !request,
		.flow_control = 1,
		.retry_count = RETRIES,
		.rnr_retry_count = RNR_RETRY_FOR_EVER,
	};
	error = request ? rdma_accept(cm, &parameters) : rdma_connect(cm, &parameters);
	return error ? verbs_last_error() : 0;
}

static int resolve_milliseconds(const struct verbs_setup *setup)
{
	return (int)size_min(setup->timeout / MILLISECOND + 1, RESOLVE_MILLISECONDS);
}

static int resolve_route(struct verbs_setup *setup)
{
	struct rdma_cm_id *cm = setup->id.cm;
	int error;

	if (setup->route)
		error = rdma_set_option(cm, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH,
					(void *)setup->route, setup->route_bytes);
	else
		error = rdma_resolve_route(cm, resolve_milliseconds(setup));
	return error ? verbs_last_error() : 0;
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
		read_gids(setup->id.cm, &setup->ends.active, &setup->ends.passive);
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
		give_up(setup, error);
}

int verbs_connect(struct verbs_setup *setup, struct verbs_id *bound, const struct sockaddr *source,
		  const struct sockaddr *destination)
{
	int error = 0;

	if (bound && bound->cm) {
		verbs_id_move(&setup->id, bound, handle_event);
		source = NULL;
	} else {
		error = verbs_id_open(&setup->id, RDMA_PS_TCP, handle_event);
	}
	if (!error &&
	    rdma_resolve_addr(setup->id.cm, (struct sockaddr *)source,
			      (struct sockaddr *)destination, resolve_milliseconds(setup)))
		error = verbs_last_error();
	if (error) {
		verbs_cancel(setup);
		return error;
	}
	read_names(setup);
	start_timer(setup);
	return 0;
}

int verbs_read_request(const struct rdma_cm_event *request, struct verbs_ends *ends,
		       uint8_t extra[VERBS_REQUEST_EXTRA_BYTES])
{
	size_t offset = request_offset(request->id);
	struct wire_hello hello;

	*ends = (struct verbs_ends){.active.queue_pair = request->param.conn.qp_num};
	read_gids(request->id, &ends->passive, &ends->active);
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
	read_names(setup);
	error = send_hello(setup, request);
	if (error)
		verbs_cancel(setup);
	else
		start_timer(setup);
	return error;
}
