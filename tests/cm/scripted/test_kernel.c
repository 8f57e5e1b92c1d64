/* What Soft-RoCE cannot reach: InfiniBand, iWARP, XRC, ECE, and newer and older kernels. */
#include "cm/scripted/kernel.h"
#include "cm/scripted/verbs.h"

#define VENDOR 0x15B3
#define PEER ip("192.0.2.9", htons(80))

static struct rdma_cm_id *new_connecting_id(void)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);

	resolve(id, PEER);
	add_qp(id);
	expect_ok(rdma_connect(id, NULL));
	return id;
}

static void post_type(struct rdma_cm_id *id, enum rdma_cm_event_type type)
{
	kernel_post(id, (struct rdma_ucm_event_resp){.event = type});
}

static void expect_no_event(struct rdma_cm_id *id)
{
	expect_errno(rdma_get_cm_event(id->channel, &(struct rdma_cm_event *){NULL}), EAGAIN);
}

static void finish(struct rdma_cm_id *id)
{
	destroy_with_channel(id);
	ck_assert_int_eq(kernel.live_ids, 0);
	ck_assert_int_eq(verbs.objects, 0);
}

START_TEST(infiniband_paths_are_unpacked)
{
	struct sockaddr_ib there = {.sib_family = AF_IB, .sib_sid = htobe64(RDMA_IB_PS_IB | 99)};
	struct rdma_cm_id *id = new_id(RDMA_PS_IB);

	kernel.path_count = 2;
	kernel.paths[0].path.sgid.raw[15] = 1;
	kernel.paths[0].path.dgid.raw[15] = 2;
	kernel.paths[1].path = (struct ibv_path_record){
		.dlid = htobe16(7),
		.flowlabel_hoplimit = htobe32(0xABCDE << 8 | 64),
		.reversible_numpath = 0x81,
		.qosclass_sl = htobe16(0x125),
		.mtu = 0x80 | IBV_MTU_4096,
		.rate = 0x80 | IBV_RATE_100_GBPS,
		.packetlifetime = 0x80 | 18,
	};
	resolve(id, (struct sockaddr *)&there);
	ck_assert_uint_eq(LAST(RESOLVE_ADDR).resolve.dst_size, sizeof(there));
	ck_assert_uint_eq(LAST(RESOLVE_ROUTE).route.timeout_ms, EVENT_TIMEOUT_MS);
	ck_assert_uint_eq(ntohs(rdma_get_dst_port(id)), 99);
	struct rdma_ib_addr *gids = &id->route.addr.addr.ibaddr;
	ck_assert(gids->sgid.raw[15] == 1 && gids->dgid.raw[15] == 2);
	ck_assert(be16toh(gids->pkey) == 0x8001 && id->port_num == 2 && id->route.num_paths == 2);
	struct ibv_sa_path_rec *path = &id->route.path_rec[1];
	ck_assert(be16toh(path->dlid) == 7 && be32toh(path->flow_label) == 0xABCDE);
	ck_assert(path->hop_limit == 64 && path->reversible && path->sl == 5);
	ck_assert(path->mtu == IBV_MTU_4096 && path->rate == IBV_RATE_100_GBPS);
	ck_assert(path->mtu_selector == 2 && path->packet_life_time == 18);
	finish(id);
}
END_TEST

START_TEST(a_request_holds_nothing_but_what_was_given)
{
	struct rdma_cm_id *id = new_connecting_id();
	struct rdma_ucm_connect expected = {
		.conn_param = {.qp_num = 77, .retry_count = 7, .rnr_retry_count = 7, .valid = 1}};
	struct rdma_ucm_reject refusal = {
		.private_data_len = 2, .reason = 28, .private_data = "no"};

	expected.conn_param.responder_resources = DEVICE_DEPTH;
	expected.conn_param.initiator_depth = DEVICE_DEPTH / 2;
	ck_assert_mem_eq(&LAST(CONNECT).connect, &expected, sizeof(expected));
	expect_ok(rdma_reject(id, "not this", 2));
	ck_assert_mem_eq(&LAST(REJECT).reject, &refusal, sizeof(refusal));

	struct rdma_conn_param param = {.responder_resources = DEVICE_DEPTH};
	expect_ok(rdma_connect(id, &param));
	param.responder_resources++;
	expect_errno(rdma_connect(id, &param), EINVAL);
	finish(id);
}
END_TEST

START_TEST(iwarp_has_no_paths_and_drains_at_the_end)
{
	verbs.transport = IBV_TRANSPORT_IWARP;
	struct rdma_cm_id *id = new_connecting_id();

	ck_assert_int_eq(id->route.num_paths, 0);
	post_type(id, RDMA_CM_EVENT_ESTABLISHED);
	expect_event(id, RDMA_CM_EVENT_ESTABLISHED);
	expect_ok(rdma_disconnect(id));
	ck_assert_int_eq(id->qp->state, IBV_QPS_SQD);
	ck_assert_int_eq(COUNT(DISCONNECT), 1);
	finish(id);
}
END_TEST

static int respond_with_ece(struct rdma_cm_id *id, uint32_t vendor, enum rdma_cm_event_type outcome)
{
	kernel_post(id, (struct rdma_ucm_event_resp){.event = RDMA_CM_EVENT_CONNECT_RESPONSE,
						     .ece = {vendor, 0x3}});
	return expect_event(id, outcome);
}

START_TEST(the_connecting_end_applies_ece_before_it_receives)
{
	const uint32_t vendors[] = {VENDOR, 0}, agreed[] = {0x2, 0};

	for (int at = 0; at < 2; at++) {
		verbs.ece = (struct ibv_ece){VENDOR, 0x6, 0};
		memset(verbs.steps, 0, sizeof(verbs.steps));
		struct rdma_cm_id *id = new_connecting_id();
		ck_assert_uint_eq(LAST(CONNECT).connect.ece.vendor_id, VENDOR);
		ck_assert_uint_eq(LAST(CONNECT).connect.ece.attr_mod, 0x6);
		respond_with_ece(id, vendors[at], RDMA_CM_EVENT_ESTABLISHED);
		ck_assert_str_eq(verbs.steps, "1E123");
		ck_assert_uint_eq(verbs.ece.options, agreed[at]);
		ck_assert_uint_eq(verbs.attrs[IBV_QPS_RTS].max_rd_atomic, 9);
		ck_assert(COUNT(ACCEPT) == at + 1 && !LAST(ACCEPT).accept.conn_param.valid);
		finish(id);
	}
	struct rdma_cm_id *id = new_connecting_id();
	ck_assert_int_eq(respond_with_ece(id, VENDOR + 1, RDMA_CM_EVENT_CONNECT_ERROR), -EINVAL);
	ck_assert_uint_eq(LAST(REJECT).reject.reason, 35);
	finish(id);
}
END_TEST

static struct rdma_cm_id *take_request(struct rdma_cm_id *listener, uint32_t vendor)
{
	kernel_post(listener, (struct rdma_ucm_event_resp){.event = RDMA_CM_EVENT_CONNECT_REQUEST,
							   .param.conn = {.responder_resources = 99,
									  .initiator_depth = 3},
							   .ece = {vendor, 0x3}});
	struct rdma_cm_event *event = take_event(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
	struct rdma_cm_id *id = event->id;

	rdma_ack_cm_event(event);
	add_qp(id);
	return id;
}

START_TEST(the_accepting_end_agrees_on_ece_and_depths)
{
	struct rdma_cm_id *listener = new_id(RDMA_PS_TCP);
	struct rdma_ucm_accept *sent = &LAST(ACCEPT).accept;

	for (uint32_t vendor = VENDOR; vendor <= VENDOR + 1; vendor++) {
		verbs.ece = (struct ibv_ece){VENDOR, 0x6, 0};
		struct rdma_cm_id *id = take_request(listener, vendor);
		expect_ok(rdma_accept(id, NULL));
		ck_assert_uint_eq(sent->ece.vendor_id, vendor);
		ck_assert_uint_eq(sent->ece.attr_mod, vendor == VENDOR ? 0x2 : 0);
		ck_assert_uint_eq(sent->conn_param.responder_resources, DEVICE_DEPTH);
		ck_assert_uint_eq(sent->conn_param.initiator_depth, 3);
		ck_assert_uint_eq(verbs.attrs[IBV_QPS_RTR].max_dest_rd_atomic, DEVICE_DEPTH);
		ck_assert_uint_eq(verbs.attrs[IBV_QPS_RTS].max_rd_atomic, 3);
		rdma_destroy_ep(id);
	}
	struct rdma_cm_id *id = take_request(listener, 0);
	kernel.errors[RDMA_USER_CM_CMD_ACCEPT] = ECONNRESET;
	expect_errno(rdma_accept(id, NULL), ECONNRESET);
	ck_assert_int_eq(id->qp->state, IBV_QPS_ERR);
	rdma_destroy_ep(id);
	finish(listener);
}
END_TEST

START_TEST(a_failure_in_the_library_becomes_an_error_event)
{
	struct rdma_cm_id *id = new_connecting_id();

	verbs.refused_state = IBV_QPS_RTR;
	ck_assert_int_eq(respond_with_ece(id, 0, RDMA_CM_EVENT_CONNECT_ERROR), -EINVAL);
	post_type(id, RDMA_CM_EVENT_REJECTED);
	post_type(id, RDMA_CM_EVENT_DISCONNECTED);
	expect_no_event(id);

	kernel.errors[RDMA_USER_CM_CMD_QUERY] = ENOMEM;
	post_type(id, RDMA_CM_EVENT_ROUTE_RESOLVED);
	ck_assert_int_eq(expect_event(id, RDMA_CM_EVENT_ROUTE_ERROR), -ENOMEM);
	post_type(id, RDMA_CM_EVENT_CONNECT_REQUEST);
	expect_no_event(id);
	finish(id);

	kernel.errors[RDMA_USER_CM_CMD_QUERY] = 0;
	kernel.guid++;
	expect_ok(rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
	expect_errno(rdma_resolve_addr(id, NULL, PEER, 1), ENODEV);
	ck_assert_int_eq(id->event->event, RDMA_CM_EVENT_ADDR_ERROR);
	expect_ok(rdma_destroy_id(id));
}
END_TEST

START_TEST(a_device_may_have_no_guid)
{
	verbs.has_no_guid = true;
	kernel.guid = 0;
	struct rdma_cm_id *id = new_connecting_id();

	ck_assert_ptr_nonnull(id->verbs);
	finish(id);
}
END_TEST

START_TEST(xrc_gets_a_default_domain_and_only_the_queues_it_has)
{
	struct rdma_addrinfo info = {.ai_port_space = RDMA_PS_IB, .ai_dst_addr = PEER};
	struct ibv_qp_init_attr attr = small_qp(0);
	struct rdma_cm_id *sender = NULL, *receiver = NULL;

	info.ai_qp_type = IBV_QPT_XRC_SEND;
	expect_ok(rdma_create_ep(&sender, &info, NULL, &attr));
	ck_assert_uint_eq(LAST(CREATE_ID).create.qp_type, IBV_QPT_XRC_SEND);
	ck_assert(sender->send_cq && !sender->recv_cq);
	info.ai_qp_type = IBV_QPT_XRC_RECV;
	attr = small_qp(0);
	expect_ok(rdma_create_ep(&receiver, &info, NULL, &attr));
	ck_assert(receiver->qp && !receiver->send_cq && !receiver->recv_cq);
	expect_ok(rdma_create_srq(receiver, NULL, &(struct ibv_srq_init_attr){.attr = {5, 1, 0}}));
	ck_assert_int_eq(receiver->recv_cq->cqe, 5);
	rdma_destroy_ep(sender);
	rdma_destroy_ep(receiver);
	ck_assert_int_eq(verbs.objects, 0);
}
END_TEST

START_TEST(a_recent_kernel_queues_our_events)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	static const struct write_event expected = {
		.event = 18, .status = -5U, .arg = UINT64_MAX - 1};

	expect_ok(rdma_write_cm_event(id, RDMA_CM_EVENT_USER, -5, expected.arg));
	ck_assert_mem_eq(&kernel.last[CMD_WRITE_EVENT].write, &expected, sizeof(expected));
	struct rdma_cm_event *event = take_event(id->channel, RDMA_CM_EVENT_USER);
	ck_assert(event->id == id && event->status == -5 && event->param.arg == expected.arg);
	rdma_ack_cm_event(event);

	expect_ok(rdma_resolve_addrinfo(id, "192.0.2.9", "80", NULL));
	static const struct write_event internal = {.event = 19, .arg = 16};
	ck_assert_mem_eq(&kernel.last[CMD_WRITE_EVENT].write, &internal, sizeof(internal));
	expect_event(id, RDMA_CM_EVENT_ADDRINFO_RESOLVED);
	ck_assert_int_eq(COUNT(CREATE_ID), 1);
	finish(id);
}
END_TEST

START_TEST(the_subnet_administrator_names_services)
{
	struct rdma_addrinfo hints = {.ai_flags = RAI_SA}, *list = NULL;
	static const struct resolve_service expected = {.service_id = 0x1234, .flags = 1};
	struct resolve_service *sent = &kernel.last[CMD_RESOLVE_SERVICE].service;
	struct rdma_cm_id *id = new_id(RDMA_PS_IB);
	char long_name[65] = "";

	expect_errno(rdma_resolve_addrinfo(id, NULL, "unbound", &hints), EINVAL);
	expect_ok(
		rdma_bind_addr(id, (struct sockaddr *)&(struct sockaddr_ib){.sib_family = AF_IB}));
	expect_errno(rdma_resolve_addrinfo(id, "node", "name", &hints), ENOTSUP);
	expect_errno(rdma_resolve_addrinfo(id, NULL, memset(long_name, 'x', 64), &hints), EINVAL);
	expect_ok(rdma_resolve_addrinfo(id, NULL, "0x1234", &hints));
	ck_assert_mem_eq(sent, &expected, sizeof(expected));
	expect_errno(rdma_resolve_addrinfo(id, NULL, "1", &hints), EBUSY);
	ck_assert_int_eq(expect_event(id, RDMA_CM_EVENT_ADDRINFO_ERROR), -ETIMEDOUT);
	expect_errno(rdma_getaddrinfo(NULL, "name", &hints, &list), ENOENT);

	kernel.service_count = 2;
	kernel.services[1] = (struct service_record){htobe64(5), {[15] = 6}, htobe16(7), {0}};
	expect_ok(rdma_getaddrinfo(NULL, "9 lives", &hints, &list));
	ck_assert(sent->flags == 2 && !strcmp(sent->name, "9 lives"));
	struct rdma_addrinfo *second = list->ai_next;
	struct sockaddr_ib *found = (struct sockaddr_ib *)second->ai_dst_addr;
	ck_assert(second->ai_family == AF_IB && second->ai_port_space == RDMA_PS_IB);
	ck_assert(be64toh(found->sib_sid) == 5 && found->sib_addr.sib_raw[15] == 6);
	ck_assert(be16toh(found->sib_pkey) == 7 && found->sib_sid_mask == UINT64_MAX);
	ck_assert_uint_eq(((struct sockaddr_ib *)second->ai_src_addr)->sib_addr.sib_raw[15], 2);
	ck_assert_ptr_null(second->ai_next);
	rdma_freeaddrinfo(list);

	kernel.known_commands = CMD_RESOLVE_SERVICE;
	expect_errno(rdma_resolve_addrinfo(id, NULL, "name", &hints), ENOTSUP);
	expect_no_event(id);
	finish(id);
}
END_TEST

START_TEST(devices_come_and_go)
{
	struct rdma_cm_id *old = NULL;

	verbs.absent = true;
	expect_errno(rdma_create_id(NULL, &old, NULL, RDMA_PS_TCP), ENODEV);
	verbs.absent = false;
	old = new_connecting_id();

	/* The same adapter, plugged in again. */
	kernel.index = verbs.index = 1;
	struct rdma_cm_id *id = new_connecting_id();
	ck_assert_ptr_ne(id->verbs, old->verbs);
	destroy_with_channel(old);
	ck_assert_int_eq(verbs.contexts, 2);
	rdma_free_devices(rdma_get_devices(NULL));
	ck_assert_int_eq(verbs.contexts, 1);
	finish(id);
}
END_TEST

START_TEST(bad_arguments_are_refused)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP), *none = NULL;
	struct sockaddr local = {.sa_family = AF_UNIX};
	struct rdma_addrinfo *info, cut = {.ai_dst_len = 4, .ai_dst_addr = PEER};
	struct rdma_cm_join_mc_attr_ex join = {.addr = PEER};
	struct ibv_qp_init_attr attr = small_qp(IBV_QPT_RC);
	struct ibv_ece ece = {0};
	int value = 0;

	/* Once with no id, and once with an id and something else amiss. */
	for (struct rdma_cm_id *subject = NULL;; subject = id) {
		expect_errno(rdma_bind_addr(subject, NULL), EINVAL);
		expect_errno(rdma_bind_addr(subject, &local), EINVAL);
		expect_errno(rdma_resolve_addr(subject, NULL, NULL, 1), EINVAL);
		expect_errno(rdma_resolve_addr(subject, &local, PEER, 1), EINVAL);
		expect_errno(rdma_create_qp(subject, NULL, &attr), EINVAL);
		expect_errno(rdma_create_qp(subject, NULL, NULL), EINVAL);
		expect_errno(rdma_create_qp_ex(subject, NULL), EINVAL);
		expect_errno(rdma_create_srq(subject, NULL, NULL), EINVAL);
		expect_errno(rdma_create_srq_ex(subject, NULL), EINVAL);
		expect_errno(rdma_init_qp_attr(subject, NULL, &value), EINVAL);
		expect_errno(rdma_connect(subject, NULL), EINVAL);
		expect_errno(rdma_accept(subject, NULL), EINVAL);
		expect_errno(rdma_disconnect(subject), EINVAL);
		expect_errno(rdma_get_request(subject, NULL), EINVAL);
		expect_errno(rdma_set_option(subject, 0, 0, NULL, 1), EINVAL);
		expect_errno(rdma_set_local_ece(subject, &ece), EINVAL);
		expect_errno(rdma_get_remote_ece(subject, NULL), EINVAL);
		expect_errno(rdma_join_multicast(subject, NULL, NULL), EINVAL);
		expect_errno(rdma_join_multicast_ex(subject, NULL, NULL), EINVAL);
		expect_errno(rdma_join_multicast_ex(subject, &join, NULL), EINVAL);
		expect_errno(rdma_leave_multicast(subject, NULL), EINVAL);
		expect_errno(rdma_write_cm_event(subject, RDMA_CM_EVENT_INTERNAL, 0, 0), EINVAL);
		expect_errno(rdma_resolve_addrinfo(subject, NULL, NULL, NULL), EINVAL);
		expect_errno(rdma_query_addrinfo(subject, NULL), EINVAL);
		ck_assert(!rdma_get_src_port(subject) && !rdma_get_dst_port(subject));
		rdma_destroy_qp(subject);
		rdma_destroy_srq(subject);
		if (subject)
			break;
	}
	expect_errno(rdma_create_id(NULL, NULL, NULL, RDMA_PS_TCP), EINVAL);
	expect_errno(rdma_create_ep(&none, NULL, NULL, NULL), EINVAL);
	expect_errno(rdma_create_ep(&none, &(struct rdma_addrinfo){0}, NULL, NULL), EINVAL);
	expect_errno(rdma_destroy_id(NULL), EINVAL);
	expect_errno(rdma_migrate_id(NULL, NULL), EINVAL);
	expect_errno(rdma_resolve_route(NULL, 1), EINVAL);
	expect_errno(rdma_listen(NULL, 1), EINVAL);
	expect_errno(rdma_reject(NULL, NULL, 0), EINVAL);
	expect_errno(rdma_reject_ece(NULL, NULL, 0), EINVAL);
	expect_errno(rdma_notify(NULL, IBV_EVENT_COMM_EST), EINVAL);
	expect_errno(rdma_establish(NULL), EINVAL);
	expect_errno(rdma_get_cm_event(id->channel, NULL), EINVAL);
	expect_errno(rdma_get_cm_event(NULL, &(struct rdma_cm_event *){NULL}), EINVAL);
	expect_errno(rdma_getaddrinfo("192.0.2.9", NULL, NULL, NULL), EINVAL);
	expect_errno(rdma_getaddrinfo(NULL, NULL, &cut, &info), EINVAL);
	rdma_destroy_event_channel(NULL);
	rdma_destroy_ep(NULL);
	rdma_free_devices(NULL);
	rdma_freeaddrinfo(NULL);
	finish(id);
}
END_TEST

SUITE_OF("scripted-kernel", infiniband_paths_are_unpacked,
	 a_request_holds_nothing_but_what_was_given, iwarp_has_no_paths_and_drains_at_the_end,
	 the_connecting_end_applies_ece_before_it_receives,
	 the_accepting_end_agrees_on_ece_and_depths,
	 a_failure_in_the_library_becomes_an_error_event, a_device_may_have_no_guid,
	 xrc_gets_a_default_domain_and_only_the_queues_it_has, a_recent_kernel_queues_our_events,
	 the_subnet_administrator_names_services, devices_come_and_go, bad_arguments_are_refused)
