/* Few requests are signalled: just enough that the send queue and the rings keep draining. */
#include <endian.h>

#include "transport/verbs/state.h"

struct request {
	struct ibv_send_wr public;
	struct ibv_sge part;
};

static inline void describe(struct verbs_lane *lane, struct request *request,
			    enum ibv_wr_opcode opcode, const struct work *work)
{
	struct ibv_send_wr *to = &request->public;
	bool is_inline = work->size && work->size <= lane->settings.inline_bytes && !work->reads;

	request->part = (struct ibv_sge){(uintptr_t)work->bytes, work->size, work->local_key};
	to->wr_id = (uintptr_t)&lane->share | DEVICE_SEND_TAG;
	to->next = NULL;
	to->sg_list = &request->part;
	to->num_sge = work->size != 0;
	to->opcode = opcode;
	to->send_flags = is_inline ? IBV_SEND_INLINE : 0;
	to->imm_data = htobe32(work->message);
	to->wr.rdma.remote_addr = work->address;
	to->wr.rdma.rkey = work->remote_key;
	lane->queue.requests++;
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

static inline void submit(struct verbs_lane *lane, struct request *first, struct request *last,
			  bool signalled)
{
	struct send_queue *queue = &lane->queue;
	struct ibv_send_wr *refused;

	if (signalled ||
	    queue->requests - queue->signalled.requests >= lane->settings.send_queue / 2) {
		last->public.send_flags |= IBV_SEND_SIGNALED;
		queue->signalled =
			(struct mark){queue->requests, lane->out.sent, lane->iomap.bounced};
		queue->marks[queue->marks_made++ % MARK_COUNT] = queue->signalled;
	}
	int cancel_state = device_call_begin();
	int error = ibv_post_send(lane->qp, &first->public, &refused);
	device_call_end(cancel_state);
	if (unlikely(error))
		verbs_fail(lane, "the device refused a send");
	if (unlikely(lane->watch.rests))
		verbs_watch_begin(lane);
}

/* iWARP has no immediates: the message follows in a send of its own. */
static void post_on_iwarp(struct verbs_lane *lane, const struct work *work)
{
	struct work message = {.bytes = &work->message, .size = sizeof(work->message)};
	struct request write, send;

	if (work->size)
		describe(lane, &write, IBV_WR_RDMA_WRITE, work);
	write.public.next = &send.public;
	stage(lane, &message);
	describe(lane, &send, IBV_WR_SEND, &message);
	submit(lane, work->size ? &write : &send, &send, work->signalled);
}

void verbs_post(struct verbs_lane *lane, const struct work *work)
{
	enum ibv_wr_opcode silent = work->reads ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE;
	struct request request;

	if (unlikely(lane->iwarp) && work->message) {
		post_on_iwarp(lane, work);
		return;
	}
	describe(lane, &request, work->message ? IBV_WR_RDMA_WRITE_WITH_IMM : silent, work);
	submit(lane, &request, &request, work->signalled);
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
