/* Few requests are signalled: just enough that the send queue and the rings keep draining. */
#include <endian.h>

#include "transport/verbs/state.h"

static ALWAYS_INLINE struct request *append(struct verbs_lane *lane, enum ibv_wr_opcode opcode,
					    const struct work *work)
{
	struct request *request = &lane->queue.chain[lane->queue.chained++];
	struct ibv_send_wr *to = &request->public;
	bool is_inline = work->size && work->size <= lane->settings.inline_bytes && !work->reads;

	request->part = (struct ibv_sge){(uintptr_t)work->bytes, work->size, work->local_key};
	to->wr_id = (uintptr_t)&lane->share | DEVICE_SEND_TAG;
	to->next = &request[1].public;
	to->sg_list = &request->part;
	to->num_sge = work->size != 0;
	to->opcode = opcode;
	to->send_flags = is_inline ? IBV_SEND_INLINE : 0;
	to->imm_data = htobe32(work->message);
	to->wr.rdma.remote_addr = work->address;
	to->wr.rdma.rkey = work->remote_key;
	lane->queue.requests++;
	return request;
}

/* A payload that cannot go inline is copied to where it lasts as long as the next request. */
static void stage(struct verbs_lane *lane, struct work *work)
{
	const struct send_queue *queue = &lane->queue;

	if (work->size <= lane->settings.inline_bytes)
		return;
	size_t offset = queue->requests % lane->settings.send_queue * PAYLOAD_BYTES;
	work->bytes = memcpy(queue->staging.bytes + offset, work->bytes, work->size);
	work->local_key = queue->staging.local_key;
}

static ALWAYS_INLINE void ring_doorbell(struct verbs_lane *lane, struct request *last)
{
	struct ibv_send_wr *refused;

	last->public.next = NULL;
	lane->queue.chained = 0;
	if (unlikely(lane->failing))
		return;
	int cancel_state = device_call_begin();
	int error = ibv_post_send(lane->qp, &lane->queue.chain[0].public, &refused);
	device_call_end(cancel_state);
	if (unlikely(error))
		verbs_fail(lane, "the device refused a send");
	if (unlikely(lane->watch.rests))
		verbs_watch_begin(lane);
}

void verbs_flush(struct verbs_lane *lane)
{
	if (lane->queue.chained)
		ring_doorbell(lane, &lane->queue.chain[lane->queue.chained - 1]);
}

/* iWARP has no immediates: the message follows in a send of its own. */
__attribute__((noinline)) static struct request *append_on_iwarp(struct verbs_lane *lane,
								 struct work work)
{
	if (work.size)
		append(lane, IBV_WR_RDMA_WRITE, &work);
	uint32_t *message = &lane->queue.chain[lane->queue.chained].message;

	*message = work.message;
	work = (struct work){.bytes = message, .size = sizeof(*message)};
	stage(lane, &work);
	return append(lane, IBV_WR_SEND, &work);
}

void verbs_post(struct verbs_lane *lane, const struct work *work)
{
	struct send_queue *queue = &lane->queue;
	enum ibv_wr_opcode silent = work->reads ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE;
	struct request *last =
		unlikely(lane->iwarp) && work->message
			? append_on_iwarp(lane, *work)
			: append(lane, work->message ? IBV_WR_RDMA_WRITE_WITH_IMM : silent, work);

	if (unlikely(work->signalled || queue->requests - queue->signalled.requests >=
						lane->settings.send_queue / 2)) {
		last->public.send_flags |= IBV_SEND_SIGNALED;
		queue->signalled =
			(struct mark){queue->requests, lane->out.sent, lane->iomap.bounced};
		queue->marks[queue->marks_made++ % MARK_COUNT] = queue->signalled;
	}
	if (!work->awaits_next || queue->chained > CHAIN_LENGTH - 2)
		ring_doorbell(lane, last);
}

void verbs_post_control(struct verbs_lane *lane, uint32_t message, const void *payload,
			uint32_t size, uint64_t offset, bool signalled)
{
	struct work work = {
		.bytes = payload,
		.size = size,
		.address = lane->peer.slots.address + offset,
		.remote_key = lane->peer.slots.key,
		.message = message,
		.signalled = signalled,
	};

	stage(lane, &work);
	verbs_post(lane, &work);
}
