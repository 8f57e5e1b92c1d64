/*
 * Accepted bytes are copied to the ring, and posted from there. Those that are not yet posted form
 * one piece, for which a credit and the peer's buffer are in hand, so they need no help from the
 * peer. The piece waits, and later sends join it, while the send queue is full or credits are
 * scarce: a burst of small sends then costs few messages, and stalls only for lack of buffer.
 */
#include <endian.h>

#include "base/clock.h"
#include "transport/verbs/state.h"
#include "wait/source.h"

#define PIECE_BYTES (64 * 1024U)
/* A longer copy is made without the lock, since the reader of completions may need it. */
#define LOCKED_COPY_BYTES 4096
#define USEFUL_ROOM 4096
#define HOLD_TIME (10 * MILLISECOND)

static uint16_t credits_left(const struct outbound *out)
{
	return (uint16_t)(out->limit - out->spared - out->messages);
}

static uint64_t buffer_room(const struct outbound *out)
{
	return size_min(out->granted, out->released + out->ring.capacity) - out->accepted;
}

static const struct target *current_target(const struct outbound *out)
{
	return &out->targets[out->targets_filled % SLOT_COUNT];
}

/* How many more bytes the piece can take. */
static inline size_t piece_room(const struct outbound *out, const struct area *run)
{
	uint64_t room = buffer_room(out);

	if (!room)
		return 0;
	uint64_t most =
		size_min(size_min(run->size, PIECE_BYTES), current_target(out)->end - out->posted);
	return size_min(room, most - (out->accepted - out->posted));
}

/* Whether something that later bytes must not overtake is waiting to be posted. */
static bool has_barrier(const struct verbs_lane *lane)
{
	return lane->out.notes_posted != lane->out.notes_told || lane->iomap.unpublished;
}

static bool can_accept(const struct verbs_lane *lane)
{
	return credits_left(&lane->out) && !lane->failing && !has_barrier(lane);
}

/* Another implementation may grant nothing until its buffer's last byte is used. */
static uint64_t useful_room(const struct verbs_lane *lane)
{
	return lane->settings.recoverable ? USEFUL_ROOM : 1;
}

/* To go past the piece's end, a send has to post it and have a credit left for the next. */
static uint64_t room_at_once(const struct verbs_lane *lane, const struct area *run)
{
	const struct outbound *out = &lane->out;

	return credits_left(out) > 1 && verbs_can_post(lane) ? buffer_room(out)
							     : piece_room(out, run);
}

bool verbs_is_writable(const struct verbs_lane *lane)
{
	const struct outbound *out = &lane->out;
	struct area run = ring_run(&out->ring, out->posted);

	return can_accept(lane) && room_at_once(lane, &run) >= useful_room(lane) &&
	       piece_room(out, &run) && !lane->iomap.blocked;
}

void verbs_await_room(struct verbs_lane *lane)
{
	lane->out.lacked = true;
	if (!lane->settings.recoverable || lane->send_growth_asked ||
	    buffer_room(&lane->out) >= USEFUL_ROOM)
		return;
	lane->send_growth_asked = true;
	service_post(&lane->chores);
}

static inline void post_piece(struct verbs_lane *lane, struct batch *batch, const struct area *run)
{
	struct outbound *out = &lane->out;
	const struct target *target = current_target(out);
	uint32_t size = (uint32_t)(out->accepted - out->posted);
	struct work work = {
		.bytes = run->bytes,
		.size = size,
		.local_key = run->local_key,
		.address = target->origin + out->posted,
		.remote_key = target->key,
		.message = wire_encode(WIRE_TYPE_DATA, size),
	};

	if (lane->settings.recoverable) {
		work.message = wire_encode_data_and_credit(size, lane->in.limit);
		lane->in.announced = lane->in.limit;
	} else {
		work.signalled =
			out->accepted - lane->queue.signalled.stream >= out->ring.capacity / 2;
	}
	out->posted = out->accepted;
	out->messages++;
	out->flush_due = false;
	if (out->posted == target->end)
		out->targets_filled++;
	verbs_post(lane, batch, &work);
}

static inline void offer_piece(struct verbs_lane *lane, struct batch *batch, const struct area *run)
{
	struct outbound *out = &lane->out;

	if (unlikely(!verbs_can_post(lane) || !credits_left(out)))
		return;
	if (likely(credits_left(out) > out->scarce) || out->flush_due || has_barrier(lane) ||
	    !piece_room(out, run)) {
		post_piece(lane, batch, run);
	} else if (!out->flush_timed) {
		/* A peer may hold its credits back until the last one is used. */
		out->flush_timed = true;
		service_post_at(&lane->flush, clock_after(HOLD_TIME));
	}
}

static void post_note(struct verbs_lane *lane, struct batch *batch)
{
	struct outbound *out = &lane->out;
	enum lane_note note = out->note_order[out->notes_posted++ % NOTE_QUEUE_LENGTH];
	uint64_t value = htole64(out->note_values[note]);
	uint64_t offset = verbs_peer_table_offset(lane) + note * sizeof(value);
	bool has_value = lane_note_has_value(note);

	verbs_post_control(lane, batch, wire_encode_note(note), &value,
			   has_value ? sizeof(value) : 0, has_value ? offset : 0, true);
	out->last_note_request = lane->queue.requests;
}

void verbs_post_stream(struct verbs_lane *lane, struct batch *batch)
{
	struct outbound *out = &lane->out;

	if (out->posted != out->accepted && !out->filling) {
		struct area run = ring_run(&out->ring, out->posted);

		offer_piece(lane, batch, &run);
	}
	if (likely(!has_barrier(lane)) || out->posted != out->accepted)
		return;
	verbs_post_mappings(lane, batch);
	while (out->notes_posted != out->notes_told && verbs_can_post(lane))
		post_note(lane, batch);
}

static void copy_without_lock(struct verbs_lane *lane, struct io *io, char *to, size_t size)
{
	lane->out.filling = true;
	lock_release(&lane->lock);
	io_take(io, to, size);
	lock_acquire(&lane->lock);
	lane->out.filling = false;
	lane->out.accepted += size;
	verbs_settle(lane);
}

static inline void fill(struct verbs_lane *lane, struct io *io)
{
	struct outbound *out = &lane->out;
	struct batch batch;

	while (io->left && can_accept(lane)) {
		struct area run = ring_run(&out->ring, out->posted);
		size_t size = size_min(io->left, piece_room(out, &run));
		char *to = run.bytes + (out->accepted - out->posted);

		if (!size)
			return;
		/* TCP's buffer is larger and has no seams, so it would keep a small write whole. */
		if (unlikely(size < io->left) && io->left <= useful_room(lane) &&
		    io->left > room_at_once(lane, &run))
			return;
		if (size > LOCKED_COPY_BYTES) {
			copy_without_lock(lane, io, to, size);
			continue;
		}
		io_take(io, to, size);
		out->accepted += size;
		batch.count = 0;
		offer_piece(lane, &batch, &run);
		verbs_submit(lane, &batch);
	}
}

ssize_t verbs_send(struct lane *base, struct io *io)
{
	struct verbs_lane *lane = verbs_lane_of(base);
	size_t wanted = io->left;

	sources_attend();
	lock_acquire(&lane->lock);
	fill(lane, io);
	bool held_up = io->left || lane->out.posted != lane->out.accepted;
	lock_release(&lane->lock);
	if (unlikely(held_up))
		device_poll(&lane->share);
	if (unlikely(io->left)) {
		lock_acquire(&lane->lock);
		fill(lane, io);
		if (io->left)
			verbs_await_room(lane);
		lock_release(&lane->lock);
	}
	if (likely(io->left != wanted))
		return (ssize_t)(wanted - io->left);
	if (verbs_news(lane) & LANE_BROKEN)
		return -EPIPE;
	return wanted ? -EAGAIN : 0;
}

void verbs_tell(struct lane *base, enum lane_note note, uint64_t value)
{
	struct verbs_lane *lane = verbs_lane_of(base);
	struct outbound *out = &lane->out;

	lock_acquire(&lane->lock);
	if (!(out->told & LANE_HEARD(note))) {
		out->told |= LANE_HEARD(note);
		out->note_values[note] = value;
		out->note_order[out->notes_told++ % NOTE_QUEUE_LENGTH] = (uint8_t)note;
		out->awaits_delivery = true;
		verbs_settle(lane);
	}
	lock_release(&lane->lock);
}

struct iovec verbs_kept(struct lane *base, uint64_t from)
{
	struct outbound *out = &verbs_lane_of(base)->out;

	/* Only send changes `accepted` or overwrites the ring, and the owner keeps it out. */
	if (from >= out->accepted)
		return (struct iovec){0};
	struct area run = ring_run(&out->ring, from);
	return (struct iovec){run.bytes, size_min(run.size, out->accepted - from)};
}

/* On iWARP they have only reached our own TCP. A read behind them is answered after they arrive. */
static void take_completed_notes(struct verbs_lane *lane)
{
	struct outbound *out = &lane->out;

	if (lane->iwarp && lane->settings.recoverable &&
	    out->confirming_request != out->last_note_request) {
		lane->errands |= ERRAND_CONFIRM;
		return;
	}
	out->awaits_delivery = false;
	verbs_raise(lane, LANE_EVENT_NEWS);
}

void verbs_take_send_completion(struct verbs_lane *lane)
{
	struct send_queue *queue = &lane->queue;
	struct outbound *out = &lane->out;

	queue->done = queue->marks[queue->marks_done++ % MARK_COUNT];
	if (!lane->settings.recoverable)
		out->released = queue->done.stream;
	if (out->awaits_delivery && out->notes_posted == out->notes_told &&
	    !(lane->errands & (ERRAND_REPORT | ERRAND_CONFIRM)) &&
	    queue->done.requests >= out->last_note_request)
		take_completed_notes(lane);
	if (lane->iomap.in_place_request && queue->done.requests >= lane->iomap.in_place_request) {
		lane->iomap.in_place_request = 0;
		verbs_raise(lane, LANE_EVENT_IO);
	}
	if (unlikely(queue->done.requests <= lane->trial.last))
		verbs_raise(lane, LANE_EVENT_NEWS);
	lane->iomap.blocked = false;
}

bool verbs_take_target(struct verbs_lane *lane, struct wire_buffer buffer)
{
	struct outbound *out = &lane->out;
	struct target *last = &out->targets[(out->targets_taken - 1) % SLOT_COUNT];
	struct target target = {buffer.address - out->granted, out->granted + buffer.length,
				buffer.key};
	uint32_t waiting = out->targets_taken - out->targets_filled;

	if (lane->peer.ours && waiting && last->origin == target.origin && last->key == target.key)
		last->end = target.end;
	else if (waiting < SLOT_COUNT)
		out->targets[out->targets_taken++ % SLOT_COUNT] = target;
	else
		return false;
	out->granted = target.end;
	out->next_slot++;
	return true;
}

bool verbs_take_slots(struct verbs_lane *lane, uint32_t most)
{
	for (; most; most--) {
		volatile struct wire_buffer *slot = &lane->slots[lane->out.next_slot % SLOT_COUNT];
		uint32_t length = slot->length;

		if (!length)
			break;
		/* The length is last in the slot, and the device writes in order. */
		atomic_thread_fence(memory_order_acquire);
		struct wire_buffer buffer = {slot->address, slot->key, length};
		slot->length = 0;
		if (!verbs_take_target(lane, buffer))
			return false;
	}
	return true;
}

bool verbs_take_consumed(struct verbs_lane *lane, uint32_t low_bits)
{
	struct outbound *out = &lane->out;
	uint32_t more = (low_bits - (uint32_t)out->released) & WIRE_VALUE_MASK;

	if (more > out->posted - out->released)
		return false;
	out->released += more;
	/* An owner that has ended its stream may be waiting for the peer to consume it. */
	if (out->released == out->accepted &&
	    out->told & (LANE_HEARD(LANE_NOTE_END) | LANE_HEARD(LANE_NOTE_CLOSED)))
		verbs_raise(lane, LANE_EVENT_NEWS);
	return true;
}
