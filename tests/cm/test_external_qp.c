/* Queue pairs that the program moves through their states itself, as iWARP's never are. */
#include "cm/pair.h"

static void move_qp(struct rdma_cm_id *id, struct ibv_qp *qp, enum ibv_qp_state last)
{
	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= last; state++) {
		struct ibv_qp_attr attr = {.qp_state = state};
		int mask = 0;

		expect_ok(rdma_init_qp_attr(id, &attr, &mask));
		expect_ok(ibv_modify_qp(qp, &attr, mask));
	}
}

/* The client's QP is the program's own. */
static struct ibv_qp *connect_external(struct pair *pair)
{
	struct ibv_qp_init_attr attr = small_qp(IBV_QPT_RC);

	attr.send_cq = attr.recv_cq = ibv_create_cq(pair->client->verbs, 16, NULL, NULL, 0);
	struct ibv_qp *qp = ibv_create_qp(pair->client->pd, &attr);
	ck_assert_ptr_nonnull(qp);
	expect_errno(rdma_connect(pair->client, NULL), EINVAL);
	expect_ok(rdma_connect(pair->client, &(struct rdma_conn_param){.qp_num = qp->qp_num}));
	rdma_ack_cm_event(take_request(pair));
	return qp;
}

static void destroy_external(struct ibv_qp *qp)
{
	struct ibv_cq *cq = qp->send_cq;

	expect_ok(ibv_destroy_qp(qp));
	expect_ok(ibv_destroy_cq(cq));
}

START_TEST(an_external_qp_is_established_by_the_caller)
{
	struct pair pair = approach(RDMA_PS_TCP, HERE);
	struct ibv_ece ece = {.vendor_id = 0x123456, .options = 0xABCD}, seen = {0};

	expect_ok(rdma_set_local_ece(pair.client, &ece));
	struct ibv_qp *qp = connect_external(&pair);
	expect_ok(rdma_get_remote_ece(pair.server, &seen));
	ck_assert_mem_eq(&seen, &ece, sizeof(ece));
	add_qp(pair.server);
	expect_errno(rdma_get_remote_ece(pair.server, &seen), EINVAL);
	expect_errno(rdma_set_local_ece(pair.server, &ece), EINVAL);
	expect_errno(rdma_establish(pair.server), EINVAL);
	expect_ok(rdma_accept(pair.server, NULL));

	expect_event(pair.client, RDMA_CM_EVENT_CONNECT_RESPONSE);
	expect_ok(rdma_get_remote_ece(pair.client, &seen));
	ck_assert_uint_eq(seen.vendor_id, ece.vendor_id);
	ck_assert_uint_eq(seen.options, 0);
	move_qp(pair.client, qp, IBV_QPS_RTS);
	ck_assert_uint_eq(qp_attributes(qp).dest_qp_num, pair.server->qp->qp_num);
	ck_assert(!has_event(pair.server->channel, 0));
	expect_ok(rdma_establish(pair.client));
	expect_event(pair.server, RDMA_CM_EVENT_ESTABLISHED);
	destroy_external(qp);
	destroy_pair(&pair);
}
END_TEST

START_TEST(notifying_establishes_without_the_last_message)
{
	struct pair pair = approach(RDMA_PS_TCP, HERE);
	struct ibv_qp *qp = connect_external(&pair);

	add_qp(pair.server);
	expect_ok(rdma_accept(pair.server, NULL));
	expect_event(pair.client, RDMA_CM_EVENT_CONNECT_RESPONSE);
	expect_ok(rdma_notify(pair.server, IBV_EVENT_COMM_EST));
	expect_event(pair.server, RDMA_CM_EVENT_ESTABLISHED);
	expect_errno(rdma_notify(pair.server, IBV_EVENT_COMM_EST), EISCONN);
	destroy_external(qp);
	destroy_pair(&pair);
}
END_TEST

SUITE_OF("external queue pairs", an_external_qp_is_established_by_the_caller,
	 notifying_establishes_without_the_last_message)
