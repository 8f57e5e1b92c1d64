/* Both ends of a connection in one process, on the device that the tests are given. */
#pragma once

#include <stdlib.h>

#include "cm/expect.h"

#define HERE getenv("TEST_RDMA_ADDRESS")
#define HERE6 getenv("TEST_RDMA_ADDRESS6")

/* The accepted id shares the listener's channel. */
struct pair {
	struct rdma_cm_id *listener, *client, *server;
};

/* iWARP has no paths, no ECE, and other reasons for a rejection. */
static inline bool is_iwarp(const struct rdma_cm_id *id)
{
	return id->verbs->device->transport_type == IBV_TRANSPORT_IWARP;
}

/* A listener, and a client that has its route to it. */
static inline struct pair approach(enum rdma_port_space space, const char *address)
{
	struct pair pair = {new_id(space), new_id(space), NULL};

	expect_ok(rdma_bind_addr(pair.listener, ip(address, 0)));
	expect_ok(rdma_listen(pair.listener, 8));
	resolve(pair.client, ip(address, rdma_get_src_port(pair.listener)));
	return pair;
}

static inline struct rdma_cm_event *take_request(struct pair *pair)
{
	struct rdma_cm_event *event =
		take_event(pair->listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);

	ck_assert_ptr_eq(event->listen_id, pair->listener);
	pair->server = event->id;
	return event;
}

static inline void accept_pair(struct pair *pair)
{
	expect_ok(rdma_accept(pair->server, NULL));
	expect_event(pair->client, RDMA_CM_EVENT_ESTABLISHED);
	expect_event(pair->server, RDMA_CM_EVENT_ESTABLISHED);
}

static inline struct pair connect_pair(const char *address)
{
	struct pair pair = approach(RDMA_PS_TCP, address);

	add_qp(pair.client);
	expect_ok(rdma_connect(pair.client, NULL));
	rdma_ack_cm_event(take_request(&pair));
	add_qp(pair.server);
	accept_pair(&pair);
	return pair;
}

static inline void destroy_pair(struct pair *pair)
{
	rdma_destroy_ep(pair->server);
	destroy_with_channel(pair->client);
	destroy_with_channel(pair->listener);
}

static inline struct ibv_wc expect_completion(int (*get)(struct rdma_cm_id *, struct ibv_wc *),
					      struct rdma_cm_id *id, const void *context)
{
	struct ibv_wc done = {0};

	ck_assert_int_eq(get(id, &done), 1);
	ck_assert_msg(done.status == IBV_WC_SUCCESS, "%s", ibv_wc_status_str(done.status));
	ck_assert_uint_eq(done.wr_id, (uintptr_t)context);
	return done;
}

static inline void expect_message_passes(struct rdma_cm_id *from, struct rdma_cm_id *to)
{
	char sent[] = "a message", received[sizeof(sent)] = "";
	struct ibv_mr *out = rdma_reg_msgs(from, sent, sizeof(sent));
	struct ibv_mr *in = rdma_reg_msgs(to, received, sizeof(received));

	expect_ok(rdma_post_recv(to, received, received, sizeof(received), in));
	expect_ok(rdma_post_send(from, sent, sent, sizeof(sent), out, 0));
	expect_completion(rdma_get_send_comp, from, sent);
	expect_completion(rdma_get_recv_comp, to, received);
	ck_assert_str_eq(received, sent);
	expect_ok(rdma_dereg_mr(in));
	expect_ok(rdma_dereg_mr(out));
}

static inline struct ibv_qp_attr qp_attributes(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr = {0};
	struct ibv_qp_init_attr unused;

	expect_ok(ibv_query_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_TIMEOUT, &unused));
	return attr;
}
