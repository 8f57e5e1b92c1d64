/* Unreliable datagrams and multicast on a real device. */
#include "cm/pair.h"

#define GROUP "239.1.2.200"

struct packet {
	struct ibv_grh route;
	char text[8];
};

static void expect_datagram_passes(struct rdma_cm_id *from, struct rdma_ud_param *where,
				   struct rdma_cm_id *to)
{
	struct packet packet = {0};
	char text[8] = "payload";
	struct ibv_mr *in = rdma_reg_msgs(to, &packet, sizeof(packet));
	struct ibv_mr *out = rdma_reg_msgs(from, text, sizeof(text));
	struct ibv_ah *ah = ibv_create_ah(from->pd, &where->ah_attr);

	ck_assert_uint_eq(where->qkey, RDMA_UDP_QKEY);
	expect_ok(rdma_post_recv(to, &packet, &packet, sizeof(packet), in));
	expect_ok(rdma_post_ud_send(from, text, text, sizeof(text), out, 0, ah, where->qp_num));
	expect_completion(rdma_get_send_comp, from, text);
	ck_assert_uint_eq(expect_completion(rdma_get_recv_comp, to, &packet).src_qp,
			  from->qp->qp_num);
	ck_assert_str_eq(packet.text, text);
	expect_ok(ibv_destroy_ah(ah) | rdma_dereg_mr(in) | rdma_dereg_mr(out));
}

START_TEST(connecting_finds_the_peers_qp)
{
	struct pair pair = approach(RDMA_PS_UDP, HERE);
	struct rdma_conn_param param = {.private_data = "who", .private_data_len = 4};

	add_qp(pair.client);
	ck_assert_int_eq(qp_attributes(pair.client->qp).qp_state, IBV_QPS_RTS);
	expect_ok(rdma_connect(pair.client, &param));
	struct rdma_cm_event *event = take_request(&pair);
	ck_assert_str_eq(event->param.ud.private_data, "who");
	rdma_ack_cm_event(event);
	add_qp(pair.server);
	param.private_data = "its";
	expect_ok(rdma_accept(pair.server, &param));

	event = take_event(pair.client->channel, RDMA_CM_EVENT_ESTABLISHED);
	ck_assert_str_eq(event->param.ud.private_data, "its");
	expect_datagram_passes(pair.client, &event->param.ud, pair.server);
	rdma_ack_cm_event(event);
	destroy_pair(&pair);
}
END_TEST

static struct rdma_cm_id *new_member(void)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_UDP);

	expect_ok(rdma_bind_addr(id, ip(HERE, 0)));
	add_qp(id);
	return id;
}

static struct rdma_ud_param expect_joined(struct rdma_cm_id *id, void *context)
{
	struct rdma_cm_event *event = take_event(id->channel, RDMA_CM_EVENT_MULTICAST_JOIN);
	struct rdma_ud_param group = event->param.ud;

	ck_assert_ptr_eq(event->id, id);
	ck_assert_ptr_eq(group.private_data, context);
	rdma_ack_cm_event(event);
	return group;
}

/* Leaves it as it was. */
static bool is_attached(struct rdma_cm_id *id, const struct rdma_ud_param *group)
{
	const struct ibv_ah_attr *where = &group->ah_attr;

	return !ibv_detach_mcast(id->qp, &where->grh.dgid, where->dlid) &&
	       !ibv_attach_mcast(id->qp, &where->grh.dgid, where->dlid);
}

START_TEST(only_full_members_are_attached)
{
	struct rdma_cm_id *member = new_member(), *sender = new_member();
	struct rdma_cm_join_mc_attr_ex send_only = {
		RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS,
		RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER, ip(GROUP, 0)};

	expect_ok(rdma_join_multicast_ex(sender, &send_only, &send_only));
	struct rdma_ud_param group = expect_joined(sender, &send_only);
	ck_assert_uint_eq(group.qp_num, 0xFFFFFF);
	ck_assert(!is_attached(sender, &group));

	expect_ok(rdma_join_multicast(member, ip(GROUP, 0), &group));
	expect_joined(member, &group);
	ck_assert(is_attached(member, &group));
	expect_errno(rdma_leave_multicast(member, ip("239.1.2.201", 0)), EADDRNOTAVAIL);
	expect_ok(rdma_leave_multicast(member, ip(GROUP, 0)));
	ck_assert(!is_attached(member, &group));
	expect_errno(rdma_leave_multicast(member, ip(GROUP, 0)), EADDRNOTAVAIL);
	destroy_with_channel(member);
	destroy_with_channel(sender);
}
END_TEST

START_TEST(a_synchronous_id_joins_and_leaves)
{
	struct rdma_cm_id *id = NULL;
	struct ibv_pd *pd;

	expect_ok(rdma_create_id(NULL, &id, NULL, RDMA_PS_UDP));
	expect_errno(rdma_join_multicast(id, ip(GROUP, 0), NULL), EINVAL);
	expect_ok(rdma_bind_addr(id, ip(HERE, 0)));
	id->pd = pd = ibv_alloc_pd(id->verbs);
	add_qp(id);
	expect_ok(rdma_join_multicast(id, ip(GROUP, 0), NULL));
	ck_assert_int_eq(id->event->event, RDMA_CM_EVENT_MULTICAST_JOIN);
	expect_ok(rdma_leave_multicast(id, ip(GROUP, 0)));

	/* The domain can go only if the QP went, attached though it was. */
	expect_ok(rdma_join_multicast(id, ip(GROUP, 0), NULL));
	rdma_destroy_ep(id);
	expect_ok(ibv_dealloc_pd(pd));
}
END_TEST

SUITE_OF("datagrams", connecting_finds_the_peers_qp, only_full_members_are_attached,
	 a_synchronous_id_joins_and_leaves)
