/*
 * Two verbs lanes on a pretended device, run by a script. While the script is honest, both streams
 * must arrive intact and never stall, in any order of events. Once it forges a hello or a message,
 * or scribbles, each lane must still keep within its own memory and queues.
 */
#undef NDEBUG
#include <assert.h>
#include <endian.h>
#include <stdlib.h>

#include "transport/verbs/state.h"

#define QUEUE_ENTRIES 16
#define INLINE_BYTES 32
#define GROWN_BYTES (256 * 1024)
#define LARGEST_CALL 65536
#define PATTERN_PERIOD 251

struct packet {
	struct ibv_send_wr request;
	const void *bytes;
	uint32_t size;
	uint8_t inlined[INLINE_BYTES];
};

static struct side {
	struct verbs_lane lane;
	struct ibv_qp qp;
	struct packet packets[QUEUE_ENTRIES];
	size_t packets_posted, packets_carried;
	uint32_t receives;
	uint64_t sent, received;
	bool ended;
} sides[2];

static struct script {
	const uint8_t *next;
	size_t left;
	bool honest;
} script;

static uint8_t pattern[PATTERN_PERIOD + LARGEST_CALL];

static uint32_t take(size_t bytes)
{
	uint32_t value = 0;

	for (; bytes && script.left; bytes--, script.left--)
		value = value << 8 | *script.next++;
	return value;
}

static struct side *other(const struct side *side)
{
	return &sides[side == sides];
}

/* These stand in for device.c and libibverbs. */

int device_reserve(struct device_share *share, struct ibv_context *context, uint32_t entries)
{
	(void)share, (void)context, (void)entries;
	return -ENODEV;
}

void device_unreserve(struct device_share *share)
{
	(void)share;
}

void device_leave(struct device_share *share)
{
	(void)share;
}

size_t device_share_count;

void device_destroy_queue_pair(const struct device_share *share, struct rdma_cm_id *cm)
{
	(void)share, (void)cm;
}

void device_poll(const struct device_share *share)
{
	(void)share;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
				unsigned access)
{
	static struct ibv_mr registration;

	(void)pd, (void)addr, (void)length, (void)iova, (void)access;
	return &registration;
}

struct ibv_mr *(ibv_reg_mr)(struct ibv_pd *pd, void *addr, size_t length, int access)
{
	return ibv_reg_mr_iova2(pd, addr, length, 0, access);
}

static bool covers(const struct region *region, uint64_t address, uint32_t size)
{
	uint64_t offset = address - (uintptr_t)region->area.bytes;

	return offset < region->area.size && size <= region->area.size - offset;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused)
{
	struct side *side = container_of(qp, struct side, qp);

	(void)refused;
	for (; request; request = request->next) {
		assert(side->packets_posted - side->packets_carried < QUEUE_ENTRIES);
		struct packet *packet = &side->packets[side->packets_posted++ % QUEUE_ENTRIES];
		const struct ibv_sge *part = request->sg_list;

		packet->request = *request;
		packet->size = request->num_sge ? part->length : 0;
		packet->bytes = (const void *)(uintptr_t)part->addr;
		if (request->send_flags & IBV_SEND_INLINE)
			packet->bytes = memcpy(packet->inlined, packet->bytes, packet->size);
		else
			assert(!packet->size ||
			       covers(&side->lane.memory, part->addr, packet->size) ||
			       covers(&side->lane.out.ring.grown, part->addr, packet->size));
	}
	return 0;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **refused)
{
	struct side *side = container_of(qp, struct side, qp);

	(void)refused;
	for (; request; request = request->next)
		side->receives++;
	assert(side->receives <= QUEUE_ENTRIES);
	return 0;
}

static void complete(struct side *side, struct ibv_wc completion, uint64_t tag)
{
	completion.wr_id = (uintptr_t)&side->lane.share | tag;
	verbs_complete(&side->lane.share, &completion, 1);
}

static void arrive(struct side *side, uint32_t immediate, uint32_t size)
{
	side->receives--;
	complete(side,
		 (struct ibv_wc){.opcode = IBV_WC_RECV_RDMA_WITH_IMM,
				 .imm_data = immediate,
				 .byte_len = size},
		 0);
}

static bool carry_packet(struct side *from)
{
	struct side *to = other(from);

	if (from->packets_carried == from->packets_posted || !to->receives)
		return false;
	const struct packet *packet = &from->packets[from->packets_carried++ % QUEUE_ENTRIES];
	struct ibv_send_wr request = packet->request;
	uint64_t address = request.wr.rdma.remote_addr;

	if (covers(&to->lane.memory, address, packet->size) ||
	    covers(&to->lane.in.ring.grown, address, packet->size))
		memmove((void *)(uintptr_t)address, packet->size ? packet->bytes : "",
			packet->size);
	else
		assert(!script.honest);
	if (request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
		arrive(to, request.imm_data, packet->size);
	if (request.send_flags & IBV_SEND_SIGNALED)
		complete(from, (struct ibv_wc){0}, DEVICE_SEND_TAG);
	return true;
}

static bool run_job(struct side *side, struct job *job)
{
	bool due =
		(job->queued.list || job->timed.list) && side->lane.started && !side->lane.failing;

	if (due) {
		service_cancel(job);
		job->run(job);
	}
	return due;
}

static void send_some(struct side *side, size_t size)
{
	struct iovec part = {pattern + side->sent % PATTERN_PERIOD, size};
	struct io io;

	io_init(&io, &part, 1);
	ssize_t result = side->ended ? 0 : verbs_send(&side->lane.base, &io);
	side->sent += result > 0 ? result : 0;
	assert(side->lane.out.sent == side->sent);
	assert(result <= 0 || (size_t)result == size || size > LEAST_RING_BYTES / 2 ||
	       !side->lane.settings.recoverable || !script.honest);
}

static bool receive_some(struct side *side, size_t size)
{
	static uint8_t bytes[LARGEST_CALL];
	struct iovec part = {bytes, size};
	struct io io;

	io_init(&io, &part, 1);
	ssize_t result = verbs_recv(&side->lane.base, &io, 0);
	if (result <= 0)
		return false;
	assert(!script.honest || !memcmp(bytes, pattern + side->received % PATTERN_PERIOD, result));
	side->received += result;
	return true;
}

static void check_kept(struct side *side)
{
	uint64_t position = side->lane.out.released;

	assert(position <= side->sent && side->sent - position <= GROWN_BYTES);
	while (side->lane.settings.recoverable && position < side->sent) {
		struct iovec run = verbs_kept(&side->lane.base, position);
		size_t size = size_min(run.iov_len, LARGEST_CALL);

		assert(size);
		assert(!memcmp(run.iov_base, pattern + position % PATTERN_PERIOD, size) ||
		       !script.honest);
		position += size;
	}
}

static void tell(struct side *side, enum lane_note note)
{
	if (note > LANE_NOTE_CLOSED && !side->lane.settings.recoverable)
		return;
	if (side->lane.out.told & LANE_HEARD(LANE_NOTE_RENEW))
		return;
	side->ended |= note <= LANE_NOTE_CLOSED;
	other(side)->ended |= note == LANE_NOTE_CLOSED;
	verbs_tell(&side->lane.base, note, note);
}

static void misbehave_towards(struct side *side, bool scribbles)
{
	script.honest = false;
	if (scribbles) {
		uint32_t offset = take(1);

		side->lane.memory.area.bytes[offset] = (char)take(1);
	} else if (side->receives) {
		uint32_t immediate = htobe32(take(4));

		arrive(side, immediate, take(1));
	}
}

static void step(struct side *side, unsigned action, unsigned count)
{
	switch (action) {
	case 0:
		while (count--)
			send_some(side, count + 1);
		break;
	case 1:
		send_some(side, take(2) + 1);
		break;
	case 2:
		receive_some(side, take(2) + 1);
		break;
	case 3:
	case 4:
		while (count--)
			carry_packet(side);
		break;
	case 5:
		run_job(side, &side->lane.chores);
		break;
	case 6:
		tell(side, count % LANE_NOTE_COUNT);
		break;
	default:
		misbehave_towards(side, count % 2);
	}
}

static bool make_progress(struct side *side)
{
	return carry_packet(side) || receive_some(side, LARGEST_CALL) ||
	       run_job(side, &side->lane.chores);
}

static void check_liveness(struct side *side)
{
	uint32_t told = side->lane.out.told;

	assert(!side->lane.failing);
	assert(other(side)->received == side->sent);
	assert((verbs_news(&other(side)->lane) & told) == told);
	assert(side->lane.base.ops->delivered(&side->lane.base));
	assert(side->ended || verbs_is_writable(&side->lane));
}

static void open_side(struct side *side, bool recoverable, uint32_t choices)
{
	static struct ibv_context context = {
		.ops = {.post_send = post_send, .post_recv = post_recv}};
	static struct ibv_pd domain;
	struct verbs_lane *lane = &side->lane;
	uint32_t ring = choices & 1 ? GROWN_BYTES : 2 * LEAST_RING_BYTES;

	*side = (struct side){.qp.context = &context};
	lane->qp = &side->qp;
	lane->domain = &domain;
	lane->first_ring = choices & 1 ? 8 * LEAST_RING_BYTES : LEAST_RING_BYTES;
	lane->chores.run = verbs_do_chores;
	lane->settings = (struct verbs_settings){.send_queue = QUEUE_ENTRIES,
						 .recv_queue = QUEUE_ENTRIES,
						 .inline_bytes = choices & 2 ? INLINE_BYTES : 0,
						 .send_buffer = ring,
						 .recv_buffer = ring,
						 .recoverable = recoverable};
	verbs_region_open(lane, &lane->memory, verbs_memory_size(lane), 0);
	verbs_lay_out(lane);
	verbs_post_receives(lane);
}

static bool start_side(struct side *side, bool forged)
{
	uint8_t bytes[WIRE_HELLO_BYTES];
	struct wire_hello hello;

	verbs_describe(&other(side)->lane, &hello);
	wire_encode_hello(bytes, &hello);
	for (size_t i = 0; forged && i < sizeof(bytes); i++)
		bytes[i] ^= take(1);
	if (wire_decode_hello(&hello, bytes, sizeof(bytes)))
		return false;
	verbs_start(&side->lane, &hello);
	return true;
}

static void close_side(struct side *side)
{
	struct verbs_lane *lane = &side->lane;

	service_cancel(&lane->chores);
	verbs_region_unmap(&lane->memory);
	verbs_region_unmap(&lane->out.ring.grown);
	verbs_region_unmap(&lane->in.ring.grown);
}

static void play(void)
{
	while (script.left) {
		uint32_t code = take(1);

		step(&sides[code & 1], code >> 1 & 7, (code >> 4) + 1);
	}
	check_kept(&sides[0]);
	check_kept(&sides[1]);
	if (!script.honest)
		return;
	while (make_progress(&sides[0]) || make_progress(&sides[1]))
		;
	check_liveness(&sides[0]);
	check_liveness(&sides[1]);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	for (size_t i = pattern[1] ? sizeof(pattern) : 0; i < sizeof(pattern); i++)
		pattern[i] = i % PATTERN_PERIOD;
	script = (struct script){.next = data, .left = size};

	uint32_t choices = take(1);
	bool forged = choices >> 5 == 7;
	script.honest = !forged;
	open_side(&sides[0], choices & 1, choices >> 1);
	open_side(&sides[1], choices & 1, choices >> 3);
	if (start_side(&sides[0], forged) && start_side(&sides[1], false))
		play();
	close_side(&sides[0]);
	close_side(&sides[1]);
	return 0;
}
