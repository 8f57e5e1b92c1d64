/* Few requests are signalled: just enough that the send queue and the rings keep draining. */
#include <endian.h>

#include "transport/verbs/state.h"

void verbs_submit(struct verbs_lane *lane, struct batch *batch)
{
	struct ibv_send_wr *refused;

	if (!batch->count)
		return;
	batch->requests[batch->count - 1].next = NULL;
	batch->count = 0;

	int cancel_state = device_call_begin();
	int error = ibv_post_send(lane->qp, batch->requests, &refused);
	device_call_end(cancel_state);
	if (unlikely(error))
		verbs_fail(lane, "the device refused a send");
	if (unlikely(lane->watch.rests))
		verbs_watch_begin(lane);
}

static inline struct ibv_send_wr *add_request(struct verbs_lane *lane, struct batch *batch,
					      enum ibv_wr_opcode opcode, const struct work *work)
{
	struct ibv_send_wr *request = &batch->requests[batch->count];
	struct ibv_sge *part = &batch->parts[batch->count++];

	*part = (struct ibv_sge){(uintptr_t)work->bytes, work->size, work->local_key};
	request->wr_id = (uintptr_t)&lane->share | DEVICE_SEND_TAG;
	request->next = request + 1;
	request->sg_list = part;
	request->num_sge = work->size != 0;
	request->opcode = opcode;
	request->send_flags =
		work->size && work->size <= lane->settings.inline_bytes && !work->reads
			? IBV_SEND_INLINE
			: 0;
	request->imm_data = htobe32(work->message);
	request->wr.rdma.remote_addr = work->address;
	request->wr.rdma.rkey = work->remote_key;
	lane->queue.requests++;
	return request;
}

/* Copies a payload to where it lasts as long as the next request needs it. */
static void stage(struct verbs_lane *lane, struct batch *batch, struct work *work)
{
	const struct send_queue *queue = &lane->queue;
	void *copy = batch->payloads[batch->count];

	if (queue->staging.bytes) {
		copy = queue->staging.bytes +
		       queue->requests % lane->settings.send_queue * PAYLOAD_BYTES;
		work->local_key = queue->staging.local_key;
	}
	if (work->size)
		work->bytes = memcpy(copy, work->bytes, work->size);
}

/* iWARP has no immediates: the message follows in a send of its own. */
static struct ibv_send_wr *add_iwarp_requests(struct verbs_lane *lane, struct batch *batch,
					      const struct work *work)
{
	struct work message = {.bytes = &work->message, .size = sizeof(work->message)};

	if (work->size)
		add_request(lane, batch, IBV_WR_RDMA_WRITE, work);
	stage(lane, batch, &message);
	return add_request(lane, batch, IBV_WR_SEND, &message);
}

static inline void signal_if_due(struct verbs_lane *lane, struct ibv_send_wr *request, bool due)
{
	struct send_queue *queue = &lane->queue;

	if (!due && queue->requests - queue->signalled.requests < lane->settings.send_queue / 2)
		return;
	request->send_flags |= IBV_SEND_SIGNALED;
	queue->signalled = (struct mark){queue->requests, lane->out.sent, lane->iomap.bounced};
	queue->marks[queue->marks_made++ % MARK_COUNT] = queue->signalled;
}

void verbs_post(struct verbs_lane *lane, struct batch *batch, const struct work *work)
{
	struct ibv_send_wr *last;

	if (!work->message)
		last = add_request(lane, batch, work->reads ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE,
				   work);
	else if (unlikely(lane->iwarp))
		last = add_iwarp_requests(lane, batch, work);
	else
		last = add_request(lane, batch, IBV_WR_RDMA_WRITE_WITH_IMM, work);
	signal_if_due(lane, last, work->signalled);
	if (batch->count + 2 > BATCH_REQUESTS)
		verbs_submit(lane, batch);
}

__attribute__((flatten)) void verbs_post_now(struct verbs_lane *lane, const struct work *work)
{
	struct batch batch;

	batch.count = 0;
	verbs_post(lane, &batch, work);
	verbs_submit(lane, &batch);
}

void verbs_post_control(struct verbs_lane *lane, struct batch *batch, uint32_t message,
			const void *payload, uint32_t size, uint64_t offset, bool signalled)
{
	struct work work = {
		.bytes = payload,
		.size = size,
		.address = lane->peer.slots.address + offset,
		.remote_key = lane->peer.slots.key,
		.message = message,
		.signalled = signalled,
	};

	stage(lane, batch, &work);
	verbs_post(lane, batch, &work);
}
