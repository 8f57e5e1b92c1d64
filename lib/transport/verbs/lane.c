#include <endian.h>
#include <poll.h>

#include "base/clock.h"
#include "transport/verbs/state.h"

/*
 * Receives that are kept for the messages that cost no credit: all that a peer can send while we
 * are stopped. On iWARP a message that finds no receive ends the connection.
 */
#define SPARE_RECEIVES 12
#define RECOVERABLE_SPARE_RECEIVES 24
#define REPOST_BATCH 32
#define PAGE_BYTES 4096

static void post_pending(struct verbs_lane *lane)
{
	struct outbound *out = &lane->out;

	if (lane->pending & PENDING_REPORT && verbs_can_post(lane)) {
		verbs_post_consumed(lane, true);
		out->last_note_request = lane->queue.requests;
		lane->pending &= ~(uint32_t)PENDING_REPORT;
	}
	if (lane->pending && verbs_can_post(lane)) {
		verbs_post_probe(lane);
		if (lane->pending & PENDING_CONFIRM)
			out->last_note_request = out->confirming_request = lane->queue.requests;
		lane->pending = 0;
	}
}

void verbs_settle(struct verbs_lane *lane)
{
	if (unlikely(!lane->started))
		return;
	if (likely(!lane->failing)) {
		if (unlikely(lane->pending))
			post_pending(lane);
		verbs_post_grants(lane);
		verbs_post_signals(lane);
	} else if (lane->ended && !(verbs_news(lane) & LANE_BROKEN)) {
		verbs_add_news(lane, LANE_BROKEN);
	}
	if (lane->out.lacked && verbs_is_writable(lane)) {
		lane->out.lacked = false;
		verbs_raise(lane, LANE_EVENT_IO);
	}
	if (lane->events && lane->base.notify)
		lane->base.notify(lane->base.owner, lane->events & 1U << LANE_EVENT_NEWS
							    ? LANE_EVENT_NEWS
							    : LANE_EVENT_IO);
	lane->events = 0;
}

/* Receives complete in order, so after one that failed nothing more can have arrived. */
void verbs_complete(struct device_share *share, const struct ibv_wc *completions, int count)
{
	struct verbs_lane *lane = container_of(share, struct verbs_lane, share);

	lock_acquire(&lane->lock);
	for (const struct ibv_wc *completion = completions; count--; completion++) {
		bool is_send = completion->wr_id & DEVICE_SEND_TAG;

		if (unlikely(completion->status != IBV_WC_SUCCESS)) {
			lane->ended |= !is_send;
			verbs_fail(lane, ibv_wc_status_str(completion->status));
		} else if (is_send) {
			verbs_take_send_completion(lane);
		} else if (likely(!lane->ended)) {
			verbs_take_receive_completion(lane, completion);
		}
	}
	verbs_settle(lane);
	lock_release(&lane->lock);
}

static uint32_t get_news(struct lane *base)
{
	return verbs_news(verbs_lane_of(base));
}

static void get_status(struct lane *base, uint32_t wanted, bool arm, struct lane_status *status)
{
	struct verbs_lane *lane = verbs_lane_of(base);

	if (arm && wanted & POLLIN)
		atomic_exchange(&lane->in.armed, true);
	status->writable = false;
	if (wanted & POLLOUT) {
		lock_acquire(&lane->lock);
		status->writable = verbs_is_writable(lane);
		if (!status->writable)
			verbs_await_room(lane);
		lock_release(&lane->lock);
	}
	status->news = verbs_news(lane);
	/* Acquire, and in this order, so that `consumed` is never past `arrived`. */
	status->consumed = atomic_load_explicit(&lane->in.consumed, memory_order_acquire);
	status->arrived = atomic_load_explicit(&lane->in.arrived, memory_order_acquire);
	status->unread_since = atomic_load_explicit(&lane->in.filled_at, memory_order_relaxed);
}

static void refresh(struct lane *base)
{
	device_poll(&verbs_lane_of(base)->share);
}

/* A value never changes once the news has shown its note. */
static uint64_t heard(struct lane *base, enum lane_note note)
{
	return verbs_lane_of(base)->in.note_values[note];
}

static bool delivered(struct lane *base)
{
	struct verbs_lane *lane = verbs_lane_of(base);

	lock_acquire(&lane->lock);
	bool awaits = lane->out.awaits_delivery;
	lock_release(&lane->lock);
	return !awaits;
}

static void get_sent(struct lane *base, uint64_t *sent, uint64_t *released)
{
	struct verbs_lane *lane = verbs_lane_of(base);

	lock_acquire(&lane->lock);
	*sent = lane->out.sent;
	*released = lane->out.released;
	lock_release(&lane->lock);
	if (!lane->settings.recoverable)
		return;
	uint64_t reported = le64toh(((volatile struct wire_mailbox *)lane->table)->consumed);
	if (reported > *released && reported <= *sent)
		*released = reported;
}

void verbs_post_soon(struct verbs_lane *lane, enum pending what)
{
	lock_acquire(&lane->lock);
	lane->pending |= what;
	lane->out.awaits_delivery |= what == PENDING_REPORT;
	verbs_settle(lane);
	lock_release(&lane->lock);
}

static void report(struct lane *base)
{
	verbs_post_soon(verbs_lane_of(base), PENDING_REPORT);
}

static void renew(struct lane *base)
{
	struct verbs_lane *lane = verbs_lane_of(base);

	lane_drop_unread(base);
	lock_acquire(&lane->lock);
	lane->out.told = 0;
	atomic_store_explicit(&lane->news,
			      (verbs_news(lane) & (LANE_BROKEN | LANE_CRAMPED)) |
				      lane->in.next_epochs_news,
			      memory_order_release);
	lane->in.next_epochs_news = 0;
	atomic_store(&lane->in.attend_at, 0);
	verbs_settle(lane);
	lock_release(&lane->lock);
}

/* The peer reports what it has consumed only in steps of the ring, which a limit would stall. */
static void limit(struct lane *base, size_t bytes)
{
	(void)base;
	(void)bytes;
}

/* Registered memory stays until the lane goes. */
static bool trim(struct lane *base)
{
	(void)base;
	return true;
}

static void keep_alive(struct lane *base, uint64_t interval)
{
	struct verbs_lane *lane = verbs_lane_of(base);

	lane->probe_interval = interval;
	service_post_at(&lane->probe, interval ? clock_after(interval) : FOREVER);
}

static void probe(struct job *job)
{
	struct verbs_lane *lane = container_of(job, struct verbs_lane, probe);
	uint64_t interval = lane->probe_interval;

	verbs_post_soon(lane, PENDING_PROBE);
	if (interval && !(verbs_news(lane) & LANE_BROKEN))
		service_post_at(job, clock_after(interval));
}

static void confirm(struct job *job)
{
	verbs_post_soon(container_of(job, struct verbs_lane, late_confirmation), PENDING_CONFIRM);
}

static struct fabric get_fabric(const struct lane *base)
{
	return verbs_lane_of((struct lane *)base)->fabric;
}

static void hand_over(struct lane *base, lane_notify_fn *notify, void *owner)
{
	struct verbs_lane *lane = verbs_lane_of(base);

	lock_acquire(&lane->lock);
	base->notify = notify;
	base->owner = owner;
	lock_release(&lane->lock);
}

static const struct lane_ops operations = {
	.transport = LANE_VERBS,
	.name = "verbs",
	.send = verbs_send,
	.recv = verbs_recv,
	.news = get_news,
	.status = get_status,
	.refresh = refresh,
	.tell = verbs_tell,
	.heard = heard,
	.delivered = delivered,
	.sent = get_sent,
	.kept = verbs_kept,
	.report = report,
	.renew = renew,
	.limit = limit,
	.trim = trim,
	.keep_alive = keep_alive,
	.fabric = get_fabric,
	.hand_over = hand_over,
	.abandon = verbs_lane_abandon,
	.destroy = verbs_lane_destroy,
};

void verbs_lane_greet(struct lane *base, const uint8_t greeting[WIRE_GREETING_BYTES])
{
	struct verbs_lane *lane = verbs_lane_of(base);

	lock_acquire(&lane->lock);
	memcpy(lane->out.mailbox.greeting, greeting, WIRE_GREETING_BYTES);
	verbs_queue_signal(lane, (struct signal){wire_encode_signal(WIRE_SIGNAL_GREETING, 0),
						 offsetof(struct wire_mailbox, greeting),
						 WIRE_GREETING_BYTES});
	verbs_settle(lane);
	lock_release(&lane->lock);
}

bool verbs_lane_greeting(struct lane *base, uint8_t greeting[WIRE_GREETING_BYTES])
{
	struct verbs_lane *lane = verbs_lane_of(base);

	lock_acquire(&lane->lock);
	bool greeted = lane->in.greeted;
	memcpy(greeting, lane->in.greeting, WIRE_GREETING_BYTES);
	lock_release(&lane->lock);
	return greeted;
}

/* Offsets into the lane's memory, which starts with the slots. */
struct layout {
	size_t table, staging, messages, recv_ring, send_ring, end;
};

static struct layout plan_layout(const struct verbs_lane *lane)
{
	const struct verbs_settings *settings = &lane->settings;
	struct layout layout = {.table = SLOT_COUNT * sizeof(struct wire_buffer)};

	layout.staging =
		layout.table + (settings->recoverable
					? sizeof(struct wire_mailbox)
					: settings->iomap_entries * sizeof(struct wire_mapping));
	layout.messages = layout.staging;
	if (settings->inline_bytes < PAYLOAD_BYTES)
		layout.messages += (size_t)settings->send_queue * PAYLOAD_BYTES;
	layout.recv_ring = layout.messages + settings->recv_queue * sizeof(uint32_t) + 1;
	layout.recv_ring = (layout.recv_ring + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
	layout.send_ring = layout.recv_ring +
			   (settings->recoverable ? lane->first_ring : settings->recv_buffer);
	layout.end = layout.send_ring +
		     (settings->recoverable ? lane->first_ring : settings->send_buffer);
	return layout;
}

size_t verbs_memory_size(const struct verbs_lane *lane)
{
	return plan_layout(lane).end;
}

static struct area part_of_memory(const struct verbs_lane *lane, size_t from, size_t to)
{
	struct area part = lane->memory.area;

	part.bytes += from;
	part.size = (uint32_t)(to - from);
	return part;
}

void verbs_lay_out(struct verbs_lane *lane)
{
	struct layout layout = plan_layout(lane);
	char *memory = lane->memory.area.bytes;
	struct inbound *in = &lane->in;

	lane->base.ops = &operations;
	lane->probe.run = probe;
	lane->late_confirmation.run = confirm;
	lane->slots = (void *)memory;
	lane->table = memory + layout.table;
	lane->messages = (void *)(memory + layout.messages);
	lane->probed_byte = memory + layout.recv_ring - 1;
	if (layout.messages != layout.staging)
		lane->queue.staging = part_of_memory(lane, layout.staging, layout.messages);
	ring_init(&lane->out.ring, part_of_memory(lane, layout.send_ring, layout.end));
	ring_init(&in->ring, part_of_memory(lane, layout.recv_ring, layout.send_ring));

	in->granted = in->grant_ends[in->grants++] = in->ring.capacity;
	in->unposted = lane->settings.recv_queue;
	size_t spares = lane->settings.recoverable ? RECOVERABLE_SPARE_RECEIVES : SPARE_RECEIVES;
	in->credits = in->announced = (uint16_t)(in->unposted - size_min(spares, in->unposted / 2));
	in->repost_batch = (uint32_t)size_min(in->credits / 4, REPOST_BATCH);
}

void verbs_describe(const struct verbs_lane *lane, struct wire_hello *hello)
{
	const struct area *ring = &lane->in.ring.first;

	*hello = (struct wire_hello){
		.big_endian = WIRE_HOST_IS_BIG_ENDIAN,
		.ours = true,
		.recoverable = lane->settings.recoverable,
		.readable = lane->iwarp && !lane->settings.recoverable,
		.mtu = (uint8_t)lane->settings.mtu,
		.credits = lane->in.credits,
		.mappings = lane->settings.iomap_entries,
		.slots = {(uintptr_t)lane->slots, ring->remote_key, SLOT_COUNT},
		.first = {(uintptr_t)ring->bytes, ring->remote_key, ring->size},
	};
}

/* Both ends use the smaller one's size, or its ring would fill before the other granted more. */
static void match_rings(struct verbs_lane *lane)
{
	uint32_t size = lane->first_ring;

	while (size > lane->peer.first.length && size > LEAST_RING_BYTES)
		size /= 2;
	lane->peer.first.length = (uint32_t)size_min(lane->peer.first.length, size);
	lane->in.ring.capacity = lane->in.ring.first.size = size;
	lane->out.ring.capacity = lane->out.ring.first.size = size;
	lane->in.granted = lane->in.grant_ends[0] = size;
}

void verbs_start(struct verbs_lane *lane, const struct wire_hello *peer)
{
	lock_acquire(&lane->lock);
	lane->peer = *peer;
	lane->out.limit = peer->credits;
	/* Another implementation may keep no receive spare, and iWARP does not wait for one. */
	if (lane->iwarp && !peer->ours)
		lane->out.withheld = (uint16_t)size_min(peer->credits / 4, SPARE_RECEIVES);
	if (lane->settings.recoverable)
		match_rings(lane);
	verbs_take_target(lane, lane->peer.first);
	lane->started = true;
	verbs_take_early_messages(lane);
	verbs_settle(lane);
	if (lane->failing)
		service_post(&lane->chores);
	lock_release(&lane->lock);
}
