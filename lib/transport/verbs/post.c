/* Few requests are signalled: just enough that the send queue and the rings keep draining. */
#include <endian.h>

#include "base/guard.h"
#include "transport/verbs/state.h"

#define REFUSAL "the device refused a send"

static unsigned inline_flag(const struct verbs_lane *lane, uint32_t size)
{
	return size - 1 < lane->settings.inline_bytes ? IBV_SEND_INLINE : 0;
}

/* It is linked to the request that follows it in memory. */
static void fill(struct verbs_lane *lane, struct request *request, enum ibv_wr_opcode opcode,
		 const struct work *work)
{
	struct ibv_send_wr *to = &request->public;

	request->part = (struct ibv_sge){(uintptr_t)work->bytes, work->size, work->local_key};
	to->wr_id = (uintptr_t)&lane->share | DEVICE_SEND_TAG;
	to->next = &request[1].public;
	to->sg_list = &request->part;
	to->num_sge = work->size != 0;
	to->opcode = opcode;
	to->send_flags = work->reads ? 0 : inline_flag(lane, work->size);
	to->imm_data = htobe32(work->message);
	to->wr.rdma.remote_addr = work->address;
	to->wr.rdma.rkey = work->remote_key;
}

static struct request *append(struct verbs_lane *lane, enum ibv_wr_opcode opcode,
			      const struct work *work)
{
	struct request *request = &lane->queue.chain[lane->queue.chained++];

	fill(lane, request, opcode, work);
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

/* With `doorbell_lock`, which it releases. Under the preload, write() here cannot be cancelled. */
static ALWAYS_INLINE int ring_doorbell(struct verbs_lane *lane, struct request *first)
{
	struct ibv_send_wr *refused;
	int error;

	if (guard_sees_signals) {
		error = ibv_post_send(lane->qp, &first->public, &refused);
	} else {
		int cancel_state = device_call_begin();

		error = ibv_post_send(lane->qp, &first->public, &refused);
		device_call_end(cancel_state);
	}
	lock_release(&lane->doorbell_lock);
	return error;
}

void verbs_flush(struct verbs_lane *lane)
{
	struct send_queue *queue = &lane->queue;

	if (!queue->chained)
		return;
	queue->chain[queue->chained - 1].public.next = NULL;
	queue->chained = 0;
	if (unlikely(lane->failing))
		return;
	lock_acquire(&lane->doorbell_lock);
	if (unlikely(ring_doorbell(lane, queue->chain)))
		verbs_fail(lane, REFUSAL);
	if (unlikely(lane->watch.rests))
		verbs_watch_begin(lane);
}

/* iWARP has no immediates: the message follows in a send of its own. */
static struct request *append_on_iwarp(struct verbs_lane *lane, struct work work)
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

	lane->allowance.sends = 0;
	if (unlikely(work->signalled || queue->requests - queue->signalled.requests >=
						lane->settings.send_queue / 2)) {
		last->public.send_flags |= IBV_SEND_SIGNALED;
		queue->signalled =
			(struct mark){queue->requests, lane->out.sent, lane->iomap.bounced};
		queue->marks[queue->marks_made++ % MARK_COUNT] = queue->signalled;
	}
	if (!work->awaits_next || queue->chained > CHAIN_LENGTH - 2)
		verbs_flush(lane);
}

uint32_t verbs_prepare_small(struct verbs_lane *lane, const struct work *work)
{
	const struct send_queue *queue = &lane->queue;
	struct request *requests = lane->allowance.requests;
	struct work message = {.bytes = &requests[1].message, .size = sizeof(uint32_t)};
	uint32_t entries = lane->settings.send_queue;

	if (!verbs_can_post_many(lane, MOST_PIECES) || lane->watch.rests ||
	    (lane->iwarp && !inline_flag(lane, message.size)))
		return 0;
	fill(lane, requests, lane->iwarp ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_WRITE_WITH_IMM, work);
	if (lane->iwarp)
		fill(lane, &requests[1], IBV_WR_SEND, &message);
	requests[lane->iwarp].public.next = NULL;

	uint64_t last = size_min(queue->signalled.requests + entries / 2 - 1,
				 queue->done.requests + entries - 2ULL * MOST_PIECES);
	return (uint32_t)(last - queue->requests) >> lane->iwarp;
}

void verbs_post_small(struct verbs_lane *lane, uint32_t size, uint32_t message)
{
	struct request *requests = lane->allowance.requests;

	requests->part.length = size;
	requests->public.send_flags = inline_flag(lane, size);
	requests->public.imm_data = htobe32(message);
	requests[1].message = message;
	lane->queue.requests += 1 + lane->iwarp;
	lock_acquire(&lane->doorbell_lock);
	lock_release(&lane->lock);
	if (unlikely(ring_doorbell(lane, requests)))
		verbs_fail_unlocked(lane, REFUSAL);
	/* Only the sender touches these. */
	requests->public.wr.rdma.remote_addr += requests->part.length;
	requests->part.addr += requests->part.length;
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
