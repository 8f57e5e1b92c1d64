/* Our lane against a scripted peer, which spells out the wire by itself and may misbehave. */
#include <byteswap.h>
#include <endian.h>

#include "rig.h"

#define MESSAGE(type, value) ((uint32_t)(type) << 29 | (value))
#define CREDITS 32
#define RECEIVES 128
#define BUFFER_BYTES 1000

static struct end ours;
static struct rig_listener listener;

static struct {
	struct rdma_cm_id *id;
	struct ibv_mr *registration;
	bool swaps, iwarp;
	uint8_t hello[56];
	struct {
		struct wire_buffer slots[2];
		struct wire_mapping mappings[4];
		uint32_t messages[RECEIVES];
		uint8_t buffers[2][BUFFER_BYTES], outgoing[64 * KIB];
	} memory;
	unsigned messages_taken;
	/* From our lane's hello. */
	struct wire_buffer slots, first;
} peer;

static void put_buffer(uint8_t *to, const void *address, uint32_t length)
{
	memcpy(to, &(uint64_t){htobe64((uintptr_t)address)}, 8);
	memcpy(to + 8, &(uint32_t){htobe32(peer.registration->rkey)}, 4);
	memcpy(to + 12, &(uint32_t){htobe32(length)}, 4);
}

static struct wire_buffer get_buffer(const uint8_t *from)
{
	struct wire_buffer buffer;

	memcpy(&buffer, from, sizeof(buffer));
	return (struct wire_buffer){be64toh(buffer.address), be32toh(buffer.key),
				    be32toh(buffer.length)};
}

static void post_receives(void)
{
	for (size_t i = 0; i < RECEIVES; i++) {
		struct ibv_sge part = {(uintptr_t)&peer.memory.messages[i], 4,
				       peer.registration->lkey};
		struct ibv_recv_wr request = {.sg_list = &part, .num_sge = 1}, *refused;

		ck_assert_int_eq(ibv_post_recv(peer.id->qp, &request, &refused), 0);
	}
}

/* Leaves a good hello, for a test to spoil. */
static void prepare_peer(const struct verbs_settings *settings)
{
	struct ibv_qp_init_attr attributes = {.cap = {16, RECEIVES, 1, 1, 0},
					      .qp_type = IBV_QPT_RC};
	union socket_address name;

	rig_listen(&listener, rig_address("TEST_RDMA_ADDRESS"), settings, &ours, 1);
	address_to_socket(&listener.address, &name);
	ck_assert_int_eq(rdma_create_id(NULL, &peer.id, NULL, RDMA_PS_TCP), 0);
	ck_assert_int_eq(rdma_resolve_addr(peer.id, NULL, &name.any, 5000), 0);
	ck_assert_int_eq(rdma_resolve_route(peer.id, 5000), 0);
	ck_assert_int_eq(rdma_create_qp(peer.id, NULL, &attributes), 0);
	peer.iwarp |= verbs_is_iwarp(peer.id);
	peer.registration = ibv_reg_mr(peer.id->pd, &peer.memory, sizeof(peer.memory),
				       IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
	ck_assert_ptr_nonnull(peer.registration);
	post_receives();

	peer.hello[0] = 1;
	peer.hello[1] = 2 | (WIRE_HOST_IS_BIG_ENDIAN != peer.swaps);
	peer.hello[3] = CREDITS;
	peer.hello[4] = settings->recoverable ? 3 : 0;
	peer.hello[7] = ARRAY_SIZE(peer.memory.mappings);
	put_buffer(peer.hello + 8, peer.memory.slots, ARRAY_SIZE(peer.memory.slots));
	put_buffer(peer.hello + 24, peer.memory.buffers[0], BUFFER_BYTES);
}

/* Soft-RoCE carries iWARP's form too, if the lane takes it for such a device. */
static verbs_event_fn *usual_answer;

static void answer_as_iwarp(struct verbs_id *id, const struct rdma_cm_event *event)
{
	event->id->verbs->device->transport_type = IBV_TRANSPORT_IWARP;
	usual_answer(id, event);
}

static int try_to_connect(uint8_t size)
{
	struct rdma_conn_param parameters = {.private_data = peer.hello,
					     .private_data_len = size,
					     .retry_count = 7,
					     .rnr_retry_count = 7};

	if (rdma_connect(peer.id, &parameters))
		return -errno;
	const uint8_t *reply = peer.id->event->param.conn.private_data;
	ck_assert_uint_eq(reply[0], 1);
	peer.slots = get_buffer(reply + 8);
	peer.first = get_buffer(reply + 24);
	return 0;
}

static void connect_peer(const struct verbs_settings *settings)
{
	prepare_peer(settings);
	ck_assert_int_eq(try_to_connect(40), 0);
	await(ours.done);
}

static enum ibv_wc_status post(enum ibv_wr_opcode opcode, uint64_t address, uint32_t key,
			       const void *bytes, uint32_t size, uint32_t immediate)
{
	struct ibv_sge part = {(uintptr_t)peer.memory.outgoing, size, peer.registration->lkey};
	struct ibv_send_wr *refused, request = {.sg_list = &part,
						.num_sge = size != 0,
						.opcode = opcode,
						.send_flags = IBV_SEND_SIGNALED,
						.imm_data = htobe32(immediate),
						.wr.rdma = {address, key}};
	struct ibv_wc completion;

	if (bytes)
		memcpy(peer.memory.outgoing, bytes, size);
	ck_assert_int_eq(ibv_post_send(peer.id->qp, &request, &refused), 0);
	await(ibv_poll_cq(peer.id->send_cq, 1, &completion) == 1);
	return completion.status;
}

static void write_and_say(uint64_t address, const void *bytes, uint32_t size, uint32_t message)
{
	if (!peer.iwarp) {
		post(IBV_WR_RDMA_WRITE_WITH_IMM, address, peer.slots.key, bytes, size, message);
		return;
	}
	if (size)
		post(IBV_WR_RDMA_WRITE, address, peer.slots.key, bytes, size, 0);
	post(IBV_WR_SEND, 0, 0, &(uint32_t){peer.swaps ? bswap_32(message) : message}, 4, 0);
}

static void say(uint32_t message)
{
	write_and_say(0, NULL, 0, message);
}

static void send_data(uint64_t address, uint64_t position, uint32_t size)
{
	pattern_fill(peer.memory.outgoing, size, position);
	write_and_say(address, NULL, size, MESSAGE(0, size));
}

/* Whatever the peer's byte order, a slot is in that of its owner, which is this host's. */
static void grant(unsigned index, const void *buffer, uint32_t length, uint32_t message)
{
	struct wire_buffer slot = {(uintptr_t)buffer, peer.registration->rkey, length};

	write_and_say(peer.slots.address + index % peer.slots.length * sizeof(slot), &slot,
		      sizeof(slot), message);
}

static uint32_t next_message(void)
{
	struct ibv_wc completion;

	await(ibv_poll_cq(peer.id->recv_cq, 1, &completion) == 1);
	ck_assert_int_eq(completion.status, IBV_WC_SUCCESS);
	ck_assert_int_eq(completion.opcode, peer.iwarp ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM);
	return peer.iwarp ? peer.memory.messages[peer.messages_taken++]
			  : be32toh(completion.imm_data);
}

static struct wire_buffer in_host_order(struct wire_buffer buffer)
{
	return peer.swaps ? (struct wire_buffer){bswap_64(buffer.address), bswap_32(buffer.key),
						 bswap_32(buffer.length)}
			  : buffer;
}

static void check_our_sending(void)
{
	ck_assert_int_eq(end_send(&ours, 5000), BUFFER_BYTES);
	ck_assert_uint_eq(next_message(), MESSAGE(0, BUFFER_BYTES));
	pattern_check(peer.memory.buffers[0], BUFFER_BYTES, 0);
	for (unsigned i = 1; i < 20; i++) {
		uint64_t position = ours.sent;

		/* Upstream may set bit 16 of a limit. */
		grant(i, peer.memory.buffers[i % 2], 10 * i, MESSAGE(4, 0x10000 + CREDITS + i));
		end_send_all(&ours, (size_t)10 * i);
		ck_assert_uint_eq(next_message(), MESSAGE(0, 10 * i));
		pattern_check(peer.memory.buffers[i % 2], (size_t)10 * i, position);
	}
}

static void check_our_receiving(void)
{
	send_data(peer.first.address, 0, peer.first.length);
	end_recv_all(&ours, peer.first.length);
	for (unsigned i = 1; i < 6; i++) {
		ck_assert_uint_eq(next_message() >> 29, 4);
		struct wire_buffer slot = in_host_order(peer.memory.slots[i % 2]);
		ck_assert_uint_eq(slot.key, peer.slots.key);
		send_data(slot.address, ours.received, slot.length);
		end_recv_all(&ours, slot.length);
	}
	ck_assert_uint_eq(next_message() >> 29, 4);
}

static void check_our_mapping(void)
{
	static char target[10];

	ck_assert_int_eq(verbs_lane_map(ours.lane, target, sizeof(target), true, 5), 5);
	ck_assert_uint_eq(next_message(), MESSAGE(6, 0));
	struct wire_mapping entry = peer.memory.mappings[0];
	struct wire_buffer buffer = in_host_order(entry.buffer);
	ck_assert_uint_eq(peer.swaps ? bswap_64(entry.offset) : entry.offset, 5);
	ck_assert_uint_eq(buffer.length, sizeof(target));
	ck_assert_int_eq(post(IBV_WR_RDMA_WRITE, buffer.address, buffer.key, "abc", 4, 0), 0);
	ck_assert_str_eq(target, "abc");
}

START_TEST(each_form_of_the_wire_is_spoken)
{
	peer.swaps = _i & 1;
	peer.iwarp = _i & 2;
	prepare_peer(&(struct verbs_settings){.recv_buffer = 4096, .inline_bytes = _i == 3});
	if (peer.iwarp) {
		usual_answer = listener.id.handle;
		listener.id.handle = answer_as_iwarp;
	}
	ck_assert_int_eq(try_to_connect(40), 0);
	await(ours.done);
	check_our_sending();
	check_our_receiving();
	check_our_mapping();

	ours.lane->ops->tell(ours.lane, LANE_NOTE_END, 0);
	ck_assert_uint_eq(next_message(), MESSAGE(7, 2));
	ours.lane->ops->tell(ours.lane, LANE_NOTE_CLOSED, 0);
	ck_assert_uint_eq(next_message(), MESSAGE(7, 0));
	say(MESSAGE(7, 0));
	await(end_news(&ours) == LANE_HEARD(LANE_NOTE_CLOSED));
}

START_TEST(the_last_credit_is_used_and_no_more)
{
	struct ibv_wc completion;
	uint32_t bytes = 0;

	connect_peer(&plain);
	/* On iWARP some stay unused, since the peer keeps no receive spare. */
	uint32_t usable = peer.iwarp ? CREDITS - CREDITS / 4 : CREDITS;
	for (uint32_t i = 0; i < usable; i++) {
		end_send_all(&ours, 1);
		bytes += next_message();
	}
	ck_assert_uint_eq(bytes, usable);
	ck_assert_int_eq(end_send(&ours, 1), -EAGAIN);
	ck_assert_int_eq(ibv_poll_cq(peer.id->recv_cq, 1, &completion), 0);
	say(MESSAGE(4, CREDITS + 1));
	end_send_all(&ours, 1);
	ck_assert_uint_eq(next_message(), 1);
}

START_TEST(a_note_needs_no_further_credit)
{
	uint32_t bytes = 0, message;

	connect_peer(&plain);
	for (int i = 0; i < 300; i++)
		end_send(&ours, 1);
	ours.lane->ops->tell(ours.lane, LANE_NOTE_CLOSED, 0);
	while ((message = next_message()) != MESSAGE(7, 0))
		bytes += message;
	ck_assert_uint_eq(bytes, ours.sent);
	pattern_check(peer.memory.buffers[0], bytes, 0);
}

START_TEST(what_upstream_does_is_tolerated)
{
	connect_peer(&plain);
	say(MESSAGE(2, 12345));
	say(MESSAGE(7, 1));
	say(MESSAGE(7, 2));
	send_data(peer.first.address, 0, 10);
	end_recv_all(&ours, 10);
	ck_assert_uint_eq(end_news(&ours), LANE_HEARD(LANE_NOTE_END));
}

static const struct {
	bool recoverable;
	uint32_t first, second;
} offences[] = {
	{false, MESSAGE(0, 0), 0},
	{false, MESSAGE(0, 128 * KIB), 0},
	{false, MESSAGE(1, 1), 0},
	{false, MESSAGE(3, 1), 0},
	{false, MESSAGE(5, 1), 0},
	{true, MESSAGE(1, 8 * KIB), 0},
	{true, MESSAGE(2, LANE_NOTE_COUNT), 0},
	{true, MESSAGE(2, LANE_NOTE_LEAVE), MESSAGE(2, LANE_NOTE_LEAVE)},
	{true, MESSAGE(2, 0x100 + 63), 0},
	{true, MESSAGE(2, 0x100 + 28), MESSAGE(2, 0x100 + 28)},
	{true, MESSAGE(3, 0), 0},
	{true, MESSAGE(5, 1), 0},
	{true, MESSAGE(7, 2), MESSAGE(0, 1)},
};

START_TEST(a_bad_message_breaks_its_own_lane)
{
	struct end a, b;

	rig_pair(&a, &b, &recoverable);
	connect_peer(offences[_i].recoverable ? &recoverable : &plain);
	send_data(peer.first.address, 0, 10);
	say(offences[_i].first);
	if (offences[_i].second)
		say(offences[_i].second);
	await(end_news(&ours) & LANE_BROKEN);
	ck_assert_int_eq(end_recv(&ours, 256 * KIB, 0), 10);
	rig_exchange(&a, &b, KIB);
}

START_TEST(too_many_slots_break_the_lane)
{
	connect_peer(&plain);
	for (unsigned i = 1; i <= peer.slots.length; i++)
		grant(i, peer.memory.buffers[1], 1, MESSAGE(4, CREDITS));
	await(end_news(&ours) == LANE_BROKEN);
}

START_TEST(a_slot_that_points_nowhere_breaks_the_lane)
{
	connect_peer(&plain);
	grant(1, NULL, UINT32_MAX, MESSAGE(4, CREDITS));
	end_send_all(&ours, BUFFER_BYTES + 1);
	await(end_news(&ours) == LANE_BROKEN);
}

START_TEST(no_other_memory_can_be_reached)
{
	struct end a, b;
	struct wire_hello other;

	rig_pair(&a, &b, &recoverable);
	connect_peer(&recoverable);
	end_send_all(&a, 10);
	await(end_status(&b, 0, false).arrived == 10);
	ck_assert_int_eq(wire_decode_hello(&other, b.setup.ends.passive.hello, WIRE_HELLO_BYTES),
			 0);
	uint32_t key = _i ? peer.first.key : other.first.key;
	enum ibv_wc_status status =
		post(IBV_WR_RDMA_WRITE, other.first.address, key, "scribble", 8, 0);
	/* On iWARP a write completes before it arrives. */
	ck_assert(status || peer.iwarp);
	await(end_news(&ours) == LANE_BROKEN);
	end_recv_all(&b, 10);
	rig_exchange(&a, &b, KIB);
}

static const struct {
	size_t offset, size;
	int error;
} zeroings[] = {
	{0, 1, -ENOTSUP}, /* the version */
	{2, 2, -EPROTO},  /* the credits */
	{20, 4, -EPROTO}, /* the slot count */
	{36, 4, -EPROTO}, /* the first buffer's length */
};

START_TEST(a_bad_hello_is_rejected)
{
	prepare_peer(&plain);
	memset(peer.hello + zeroings[_i].offset, 0, zeroings[_i].size);
	ck_assert_int_eq(try_to_connect(40), -ECONNREFUSED);
	ck_assert_int_eq(listener.refusal, zeroings[_i].error);
}

START_TEST(what_version_1_ignores_is_ignored)
{
	prepare_peer(&plain);
	peer.hello[1] |= 0xfc;
	peer.hello[5] = peer.hello[6] = 0xff;
	memset(peer.hello + 40, 0xff, 16);
	ck_assert_int_eq(try_to_connect(56), 0);
	send_data(peer.first.address, 0, 10);
	await(ours.done);
	end_recv_all(&ours, 10);
}

Suite *test_suite(void)
{
	Suite *suite = suite_create("verbs lanes and a foreign peer");
	TCase *honest = rig_add_case(suite, "honest");
	TCase *hostile = rig_add_case(suite, "hostile");

	tcase_add_loop_test(honest, each_form_of_the_wire_is_spoken, 0, 4);
	tcase_add_test(honest, the_last_credit_is_used_and_no_more);
	tcase_add_test(honest, a_note_needs_no_further_credit);
	tcase_add_test(honest, what_upstream_does_is_tolerated);
	tcase_add_test(honest, what_version_1_ignores_is_ignored);
	tcase_add_loop_test(hostile, a_bad_message_breaks_its_own_lane, 0, ARRAY_SIZE(offences));
	tcase_add_test(hostile, too_many_slots_break_the_lane);
	tcase_add_test(hostile, a_slot_that_points_nowhere_breaks_the_lane);
	tcase_add_loop_test(hostile, no_other_memory_can_be_reached, 0, 2);
	tcase_add_loop_test(hostile, a_bad_hello_is_rejected, 0, ARRAY_SIZE(zeroings));
	return suite;
}
