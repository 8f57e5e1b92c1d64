/* Reliable connections on a real device. */
#include <infiniband/ib.h>
#include <pthread.h>

#include "cm/pair.h"

#define REJECTED_BY_CONSUMER 28
#define REJECTED_VENDOR_OPTION 35
#define REJECTED_NO_LISTENER 8

static void expect_path(struct rdma_cm_id *id)
{
	const struct rdma_route *route = &id->route;

	ck_assert_int_eq(route->num_paths, !is_iwarp(id));
	if (!route->num_paths)
		return;
	ck_assert_uint_ne(route->addr.addr.ibaddr.dgid.global.interface_id, 0);
	ck_assert_mem_eq(&route->path_rec->dgid, &route->addr.addr.ibaddr.dgid, 16);
	ck_assert_int_eq(route->path_rec->mtu, qp_attributes(id->qp).path_mtu);
}

START_TEST(a_connection_lives_and_ends)
{
	const char *addresses[] = {HERE, HERE6};

	for (int at = 0; at < 2; at++) {
		struct pair pair = connect_pair(addresses[at]);
		__be16 port = rdma_get_src_port(pair.listener);

		ck_assert_uint_ne(port, 0);
		ck_assert_uint_eq(rdma_get_dst_port(pair.client), port);
		expect_address(rdma_get_local_addr(pair.server), ip(addresses[at], port));
		expect_address(rdma_get_peer_addr(pair.server),
			       ip(addresses[at], rdma_get_src_port(pair.client)));
		ck_assert_ptr_eq(pair.client->verbs, pair.server->verbs);
		ck_assert_ptr_eq(pair.client->pd, pair.server->pd);
		expect_path(pair.client);
		expect_message_passes(pair.client, pair.server);
		expect_message_passes(pair.server, pair.client);

		expect_ok(rdma_disconnect(pair.client));
		if (!is_iwarp(pair.client))
			ck_assert_int_eq(qp_attributes(pair.client->qp).qp_state, IBV_QPS_ERR);
		expect_event(pair.server, RDMA_CM_EVENT_DISCONNECTED);
		if (!is_iwarp(pair.server))
			ck_assert_int_eq(qp_attributes(pair.server->qp).qp_state, IBV_QPS_RTS);
		expect_ok(rdma_disconnect(pair.server));
		expect_event(pair.client, RDMA_CM_EVENT_DISCONNECTED);
		destroy_pair(&pair);
	}
}
END_TEST

START_TEST(parameters_reach_the_peer)
{
	static const char request[56] = "request", reply[196] = "reply";
	struct pair pair = approach(RDMA_PS_TCP, HERE);
	struct rdma_conn_param param = {"request", 8, 3, 2, 1, 5, 6, 0, 0};

	pair.listener->context = &pair;
	add_qp(pair.client);
	expect_ok(rdma_connect(pair.client, &param));
	struct rdma_cm_event *event = take_request(&pair);
	struct rdma_conn_param *seen = &event->param.conn;
	ck_assert_ptr_eq(pair.server->context, &pair);
	bool iwarp = is_iwarp(pair.server);
	/* InfiniBand's messages are padded. */
	ck_assert_uint_eq(seen->private_data_len, iwarp ? param.private_data_len : sizeof(request));
	ck_assert_mem_eq(seen->private_data, request, seen->private_data_len);
	ck_assert_uint_eq(seen->initiator_depth, 3);
	ck_assert_uint_eq(seen->responder_resources, 2);
	ck_assert_uint_eq(seen->retry_count, iwarp ? 0 : 5);
	ck_assert_uint_eq(seen->rnr_retry_count, iwarp ? 0 : 6);
	ck_assert_uint_eq(seen->qp_num, iwarp ? 0 : pair.client->qp->qp_num);
	rdma_ack_cm_event(event);

	add_qp(pair.server);
	param = (struct rdma_conn_param){.private_data = "reply", .private_data_len = 6};
	param.responder_resources = param.initiator_depth = RDMA_MAX_RESP_RES;
	expect_ok(rdma_accept(pair.server, &param));
	event = take_event(pair.client->channel, RDMA_CM_EVENT_ESTABLISHED);
	ck_assert_mem_eq(event->param.conn.private_data, reply,
			 iwarp ? param.private_data_len : sizeof(reply));
	ck_assert_uint_eq(event->param.conn.responder_resources, iwarp ? 2 : 3);
	ck_assert_uint_eq(event->param.conn.initiator_depth, iwarp ? 3 : 2);
	rdma_ack_cm_event(event);

	/* Accepting twice is refused, and does the connection no harm. */
	expect_errno(rdma_accept(pair.server, NULL), EINVAL);
	expect_message_passes(pair.client, pair.server);
	destroy_pair(&pair);
}
END_TEST

START_TEST(a_rejection_carries_its_reason)
{
	for (int for_ece = 0; for_ece < 2; for_ece++) {
		struct pair pair = approach(RDMA_PS_TCP, HERE);

		add_qp(pair.client);
		expect_ok(rdma_connect(pair.client, NULL));
		rdma_ack_cm_event(take_request(&pair));
		expect_ok((for_ece ? rdma_reject_ece : rdma_reject)(pair.server, "no", 3));
		struct rdma_cm_event *event =
			take_event(pair.client->channel, RDMA_CM_EVENT_REJECTED);
		int status = for_ece ? REJECTED_VENDOR_OPTION : REJECTED_BY_CONSUMER;
		ck_assert_int_eq(event->status, is_iwarp(pair.client) ? -ECONNRESET : status);
		ck_assert_str_eq(event->param.conn.private_data, "no");
		if (!is_iwarp(pair.client))
			ck_assert_int_eq(qp_attributes(pair.client->qp).qp_state, IBV_QPS_ERR);
		rdma_ack_cm_event(event);
		destroy_pair(&pair);
	}
}
END_TEST

START_TEST(options_take_effect)
{
	struct rdma_cm_id *ids[] = {new_id(RDMA_PS_TCP), new_id(RDMA_PS_TCP), new_id(RDMA_PS_TCP)};
	int on = 1;
	/* Not the default, and above the least timeout of the strict adapter. */
	uint8_t tos = 0x28, timeout = 18;

	for (int at = 0; at < 2; at++) {
		expect_ok(rdma_set_option(ids[at], RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &on,
					  sizeof(on)));
		expect_ok(rdma_bind_addr(ids[at], ip(HERE, rdma_get_src_port(ids[0]))));
	}
	expect_errno(rdma_bind_addr(ids[2], ip(HERE, rdma_get_src_port(ids[0]))), EADDRINUSE);
	expect_errno(rdma_set_option(ids[2], RDMA_OPTION_ID, 99, &on, sizeof(on)), ENOSYS);
	expect_errno(rdma_set_option(ids[2], RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &on, 4), EINVAL);

	/* Listening binds the wildcard, which is on no device. */
	struct pair pair = {new_id(RDMA_PS_TCP), ids[2], NULL};
	expect_ok(rdma_listen(pair.listener, 1));
	ck_assert_ptr_null(pair.listener->verbs);
	expect_ok(rdma_set_option(pair.client, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, 1));
	expect_ok(rdma_set_option(pair.client, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout,
				  1));
	resolve(pair.client, ip(HERE, rdma_get_src_port(pair.listener)));
	add_qp(pair.client);
	expect_ok(rdma_connect(pair.client, NULL));
	rdma_ack_cm_event(take_request(&pair));
	add_qp(pair.server);
	accept_pair(&pair);
	if (!is_iwarp(pair.client)) {
		ck_assert_uint_eq(qp_attributes(pair.client->qp).timeout, timeout);
		ck_assert_uint_eq(pair.client->route.path_rec->traffic_class, tos);
	}
	destroy_pair(&pair);
	destroy_with_channel(ids[0]);
	destroy_with_channel(ids[1]);
}
END_TEST

START_TEST(queues_can_be_shared_or_the_callers)
{
	struct pair pair = approach(RDMA_PS_TCP, HERE);
	struct ibv_pd *pd = ibv_alloc_pd(pair.client->verbs);
	struct ibv_qp_init_attr_ex attr = {.cap = {3, 0, 1, 0, 0}, .qp_type = IBV_QPT_RC};
	struct ibv_srq_init_attr_ex extended = {
		.attr = {16, 1, 0}, .comp_mask = IBV_SRQ_INIT_ATTR_PD, .pd = pd};
	struct ibv_srq_init_attr plain = {.srq_context = &pair, .attr = {16, 1, 0}};

	attr.sq_sig_all = 1;
	expect_ok(rdma_create_srq_ex(pair.client, &extended));
	expect_ok(rdma_create_qp_ex(pair.client, &attr));
	ck_assert(pair.client->pd == pd && pair.client->qp->pd == pd);
	ck_assert_ptr_eq(pair.client->qp->srq, pair.client->srq);
	ck_assert_int_ge(pair.client->recv_cq->cqe, 16);
	expect_errno(rdma_create_qp_ex(pair.client, &attr), EINVAL);
	expect_errno(rdma_create_srq(pair.client, NULL, &plain), EINVAL);
	expect_ok(rdma_connect(pair.client, NULL));

	struct rdma_cm_event *event = take_request(&pair);
	ck_assert(event->param.conn.srq || is_iwarp(pair.server));
	rdma_ack_cm_event(event);
	expect_ok(rdma_create_srq(pair.server, NULL, &plain));
	ck_assert_ptr_eq(pair.server->srq->srq_context, &pair);
	add_qp(pair.server);
	accept_pair(&pair);
	expect_message_passes(pair.client, pair.server);
	expect_message_passes(pair.server, pair.client);

	rdma_destroy_qp(pair.client);
	ck_assert(!pair.client->qp && !pair.client->send_cq && !pair.client->send_cq_channel);
	rdma_destroy_srq(pair.client);
	ck_assert(!pair.client->srq && !pair.client->recv_cq && !pair.client->recv_cq_channel);
	expect_ok(ibv_dealloc_pd(pd));
	destroy_pair(&pair);
}
END_TEST

START_TEST(a_refused_qp_leaves_nothing)
{
	struct pair pair = approach(RDMA_PS_TCP, HERE);
	struct ibv_qp_init_attr attr = small_qp(IBV_QPT_RC);

	attr.cap.max_send_sge = 100000;
	expect_errno(rdma_create_qp(pair.client, NULL, &attr), EINVAL);
	ck_assert(!pair.client->qp && !pair.client->send_cq && !pair.client->recv_cq);
	attr.cap.max_send_sge = 1;
	expect_ok(rdma_create_qp(pair.client, NULL, &attr));
	ck_assert_int_eq(qp_attributes(pair.client->qp).qp_state, IBV_QPS_INIT);
	expect_errno(rdma_connect(pair.client, &(struct rdma_conn_param){.initiator_depth = 254}),
		     EINVAL);
	destroy_pair(&pair);
}
END_TEST

START_TEST(the_helpers_read_and_write)
{
	struct pair pair = connect_pair(HERE);
	char local[8] = "written", target[8] = "", source[8] = "read it";
	struct ibv_mr *mine = rdma_reg_msgs(pair.client, local, sizeof(local));
	struct ibv_mr *writable = rdma_reg_write(pair.server, target, sizeof(target));
	struct ibv_mr *readable = rdma_reg_read(pair.server, source, sizeof(source));

	expect_ok(rdma_post_write(pair.client, target, local, sizeof(local), mine, 0,
				  (uintptr_t)target, writable->rkey));
	expect_completion(rdma_get_send_comp, pair.client, target);
	ck_assert_str_eq(target, "written");
	expect_ok(rdma_post_read(pair.client, source, local, sizeof(local), mine, 0,
				 (uintptr_t)source, readable->rkey));
	expect_completion(rdma_get_send_comp, pair.client, source);
	ck_assert_str_eq(local, "read it");

	expect_errno(rdma_post_recv(pair.client, NULL, local + 1, sizeof(local), mine), EINVAL);
	expect_errno(rdma_post_read(pair.client, NULL, local, 1, NULL, 0, 0, 0), EINVAL);
	expect_errno(rdma_post_send(pair.client, NULL, local, 1ULL << 32, mine, 0), EINVAL);
	expect_errno(rdma_post_send(pair.listener, NULL, local, 1, mine, 0), EINVAL);
	expect_errno(rdma_get_recv_comp(pair.listener, &(struct ibv_wc){0}), EINVAL);
	expect_ok(rdma_dereg_mr(mine) | rdma_dereg_mr(writable) | rdma_dereg_mr(readable));
	destroy_pair(&pair);
}
END_TEST

static int create_endpoint(struct rdma_cm_id **id, int flags, __be16 port)
{
	struct ibv_qp_init_attr attr = small_qp(0);
	struct rdma_addrinfo *info = NULL;
	char service[8];

	snprintf(service, sizeof(service), "%u", ntohs(port));
	expect_ok(
		rdma_getaddrinfo(HERE, service, &(struct rdma_addrinfo){.ai_flags = flags}, &info));
	int result = rdma_create_ep(id, info, NULL, &attr);
	rdma_freeaddrinfo(info);
	return result;
}

static void *serve_one(void *listener)
{
	struct rdma_cm_id *server = NULL;

	expect_ok(rdma_get_request(listener, &server));
	ck_assert_int_eq(server->event->event, RDMA_CM_EVENT_CONNECT_REQUEST);
	ck_assert_ptr_ne(server->channel, ((struct rdma_cm_id *)listener)->channel);
	expect_ok(rdma_accept(server, NULL));
	ck_assert_int_eq(server->event->event, RDMA_CM_EVENT_ESTABLISHED);
	return server;
}

START_TEST(endpoints_wait_for_their_events)
{
	struct rdma_cm_id *listener = NULL, *client = NULL, *twin = NULL;
	pthread_t thread;
	void *server;

	expect_ok(create_endpoint(&listener, RAI_PASSIVE, 0));
	expect_ok(rdma_listen(listener, 1));
	__be16 port = rdma_get_src_port(listener);
	expect_errno(create_endpoint(&twin, RAI_PASSIVE, port), EADDRINUSE);
	ck_assert_ptr_null(twin);
	pthread_create(&thread, NULL, serve_one, listener);
	expect_ok(create_endpoint(&client, 0, port));
	expect_ok(rdma_connect(client, NULL));
	pthread_join(thread, &server);
	expect_message_passes(client, server);
	rdma_destroy_ep(listener);
	rdma_destroy_ep(server);
	expect_ok(rdma_disconnect(client));
	ck_assert_int_eq(client->event->event, RDMA_CM_EVENT_DISCONNECTED);
	expect_ok(rdma_disconnect(client));
	rdma_destroy_ep(client);

	expect_ok(create_endpoint(&client, 0, port));
	expect_errno(rdma_connect(client, NULL), ECONNREFUSED);
	if (!is_iwarp(client))
		ck_assert_int_eq(client->event->status, REJECTED_NO_LISTENER);
	rdma_destroy_ep(client);
}
END_TEST

START_TEST(a_native_address_binds)
{
	struct rdma_addrinfo hints = {.ai_flags = RAI_PASSIVE | RAI_FAMILY,
				      .ai_family = AF_IB,
				      .ai_port_space = RDMA_PS_IB};
	struct rdma_addrinfo *info = NULL;
	struct rdma_cm_id *id = NULL, *twin = NULL;

	expect_ok(rdma_getaddrinfo(NULL, "7471", &hints, &info));
	expect_ok(rdma_create_ep(&id, info, NULL, NULL));
	ck_assert_int_eq(rdma_get_local_addr(id)->sa_family, AF_IB);
	ck_assert_uint_eq(ntohs(rdma_get_src_port(id)), 7471);
	expect_errno(rdma_create_ep(&twin, info, NULL, NULL), EADDRNOTAVAIL);
	rdma_freeaddrinfo(info);
	rdma_destroy_ep(id);
}
END_TEST

SUITE_OF("connections", a_connection_lives_and_ends, parameters_reach_the_peer,
	 a_rejection_carries_its_reason, options_take_effect, queues_can_be_shared_or_the_callers,
	 a_refused_qp_leaves_nothing, the_helpers_read_and_write, endpoints_wait_for_their_events,
	 a_native_address_binds)
