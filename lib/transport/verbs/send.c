/*
 * A send copies its bytes to the ring and posts them before it returns. It takes none that it
 * cannot post, so they arrive even if this process never runs again.
 */
#include <endian.h>

#include "base/clock.h"
#include "transport/verbs/state.h"
#include "wait/source.h"

#define PIECE_BYTES (64 * 1024U)
/*
 * A large send starts with a short piece, so that the device works while the rest is copied. It is
 * too short for the reader to ring a doorbell to report it.
 */
#define LARGE_SEND_BYTES (16 * 1024U)
#define FIRST_PIECE_BYTES (2 * 1024U)
/* A longer copy is made without the lock, since the reader of completions may need it. */
#define LOCKED_COPY_BYTES 4096
#define USEFUL_ROOM 4096
/* A full send queue drains in one round trip, with no help from the peer's process. */
#define QUEUE_PATIENCE MILLISECOND
/* Enough for TCP to resend a lost packet. */
#define DELIVERY_TIME (500 * MILLISECOND)

static uint16_t credits_left(const struct outbound *out)
{
	return (uint16_t)(out->limit - out->withheld - out->messages);
}

static uint64_t buffer_room(const struct outbound *out)
{
	return size_min(out->granted, out->released + out->ring.capacity) - out->sent;
}

/*
 * The room that a send needs before it starts. TCP's buffer is larger and has no seams, so it would
 * keep a record whole. A plain lane's peer may grant nothing until its buffer's last byte is used.
 */
static size_t room_to_start(const struct verbs_lane *lane, size_t size)
{
	if (!lane->settings.recoverable)
		return 1;
	return size <= size_min(lane->out.window / 2, PIECE_BYTES) ? size : USEFUL_ROOM;
}

static unsigned pieces_to_start(const struct verbs_lane *lane)
{
	return lane->settings.recoverable ? MOST_PIECES : 1;
}

static inline bool peer_has_room(const struct verbs_lane *lane, size_t bytes, unsigned pieces)
{
	return buffer_room(&lane->out) >= bytes && credits_left(&lane->out) >= pieces;
}

static size_t useful_room(const struct verbs_lane *lane)
{
	return room_to_start(lane, size_max(lane->out.refused, USEFUL_ROOM));
}

bool verbs_is_writable(const struct verbs_lane *lane)
{
	return peer_has_room(lane, useful_room(lane), pieces_to_start(lane)) &&
	       verbs_can_post_many(lane, pieces_to_start(lane)) && !lane->iomap.blocked;
}

void verbs_await_room(struct verbs_lane *lane)
{
	lane->out.lacked = true;
	if (!lane->settings.recoverable || lane->out.ring.wanted ||
	    buffer_room(&lane->out) >= useful_room(lane))
		return;
	lane->out.ring.wanted = lane->settings.send_buffer;
	service_post(&lane->chores);
}

void verbs_queue_signal(struct verbs_lane *lane, struct signal signal)
{
	lane->out.signals[lane->out.signals_queued++ % SIGNAL_QUEUE_LENGTH] = signal;
}

/* What is left waits for the send queue or a credit, so no later byte can overtake it. */
void verbs_post_signals(struct verbs_lane *lane)
{
	struct outbound *out = &lane->out;

	if (unlikely(lane->iomap.unpublished))
		verbs_post_mappings(lane);
	while (out->signals_posted != out->signals_queued && !lane->iomap.unpublished &&
	       verbs_can_post(lane)) {
		struct signal signal = out->signals[out->signals_posted++ % SIGNAL_QUEUE_LENGTH];

		verbs_post_control(
			lane, signal.message, (char *)&out->mailbox + signal.offset, signal.size,
			signal.size ? verbs_peer_table_offset(lane) + signal.offset : 0, true);
		out->last_note_request = lane->queue.requests;
	}
}

/* The most that one message can carry: up to the end of our ring, or of the peer's buffer. */
static struct work next_piece(const struct outbound *out)
{
	const struct target *target = &out->targets[out->targets_filled % SLOT_COUNT];
	struct area run = ring_run(&out->ring, out->sent);

	return (struct work){
		.bytes = run.bytes,
		.size = (uint32_t)size_min(run.size, target->end - out->sent),
		.local_key = run.local_key,
		.address = target->origin + out->sent,
		.remote_key = target->key,
	};
}

/* Counts a piece as sent, and returns its message. */
static inline uint32_t count_piece(struct verbs_lane *lane, uint32_t size)
{
	lane->out.sent += size;
	lane->out.messages++;
	if (!lane->settings.recoverable)
		return size;
	lane->in.announced = lane->in.limit;
	return wire_encode_data_and_credit(size, lane->in.limit);
}

/* Only a completion frees a plain lane's ring, so it asks for one after this many more bytes. */
static uint64_t bytes_before_completion(const struct verbs_lane *lane)
{
	if (lane->settings.recoverable)
		return UINT64_MAX;
	return lane->queue.signalled.stream + lane->out.ring.capacity / 2 - lane->out.sent;
}

/* A piece that a buffer's end cuts short shares the next one's doorbell, unless it is the first. */
static void send_piece(struct verbs_lane *lane, struct io *io, bool starts)
{
	struct outbound *out = &lane->out;
	bool starts_short = starts && io->left > LARGE_SEND_BYTES;
	size_t most = size_min(size_min(io->left, buffer_room(out)),
			       starts_short ? FIRST_PIECE_BYTES : PIECE_BYTES);
	struct work piece = next_piece(out);

	piece.awaits_next = piece.size < most && !starts_short;
	piece.size = (uint32_t)size_min(piece.size, most);
	lane->queue.reserved = 1;
	lock_release(&lane->lock);
	bool has_copied = io_take(io, (void *)piece.bytes, piece.size);
	lock_acquire(&lane->lock);
	lane->queue.reserved = 0;
	if (likely(has_copied)) {
		piece.signalled = piece.size >= bytes_before_completion(lane);
		piece.message = count_piece(lane, piece.size);
		out->targets_filled +=
			out->sent == out->targets[out->targets_filled % SLOT_COUNT].end;
		verbs_post(lane, &piece);
	}
	verbs_settle(lane);
}

/* Sends what it can. False if nothing but the send queue held the rest up. */
static bool send_pieces(struct verbs_lane *lane, struct io *io, size_t wanted)
{
	while (io->left && !io->has_faulted) {
		bool starts = io->left == wanted;
		unsigned pieces = starts ? pieces_to_start(lane) : 1;

		if (!peer_has_room(lane, starts ? room_to_start(lane, wanted) : 1, pieces))
			break;
		if (!verbs_can_post_many(lane, pieces))
			return lane->failing;
		send_piece(lane, io, starts);
	}
	return true;
}

/* With the lock, which it releases. Completions may bring room, so it polls and tries again. */
__attribute__((noinline)) static ssize_t send_slowly(struct verbs_lane *lane, struct io *io)
{
	size_t wanted = io->left;
	uint64_t deadline = 0;

	lane->allowance.sends = 0;
	for (bool has_polled = false;; has_polled = true) {
		bool is_last_try = send_pieces(lane, io, wanted)
					   ? has_polled
					   : deadline && !clock_until(deadline);

		verbs_flush(lane);
		lane->out.refused = io->has_faulted ? 0 : io->left;
		if (!lane->out.refused || is_last_try)
			break;
		lock_release(&lane->lock);
		if (has_polled) {
			deadline = deadline ? deadline : clock_after(QUEUE_PATIENCE);
			sys_call(SYS_sched_yield);
		}
		device_poll(&lane->share);
		lock_acquire(&lane->lock);
	}
	if (lane->out.refused)
		verbs_await_room(lane);
	lock_release(&lane->lock);
	if (io->left != wanted)
		return (ssize_t)(wanted - io->left);
	if (io->has_faulted)
		return -EFAULT;
	return verbs_news(lane) & LANE_BROKEN ? -EPIPE : -EAGAIN;
}

/* A send that reaches the end of a buffer or needs a completion is left to send_piece(). */
static inline bool is_allowed(const struct allowance *allowance, size_t size)
{
	return allowance->sends && size < allowance->bytes;
}

__attribute__((noinline)) static bool renew_allowance(struct verbs_lane *lane, size_t size)
{
	struct allowance *allowance = &lane->allowance;
	struct outbound *out = &lane->out;
	struct work piece = next_piece(out);

	allowance->sends = 0;
	if (!peer_has_room(lane, size, MOST_PIECES))
		return false;
	out->refused = 0;
	allowance->sends = (uint32_t)size_min(verbs_prepare_small(lane, &piece),
					      credits_left(out) - MOST_PIECES + 1);
	allowance->bytes = (uint32_t)size_min(size_min(piece.size, buffer_room(out)),
					      bytes_before_completion(lane));
	return is_allowed(allowance, size);
}

__attribute__((flatten)) ssize_t verbs_send(struct lane *base, struct io *io)
{
	struct verbs_lane *lane = verbs_lane_of(base);
	struct allowance *allowance = &lane->allowance;
	size_t size = io->left;

	sources_attend();
	lock_acquire(&lane->lock);
	if (unlikely(size - 1 >= LOCKED_COPY_BYTES ||
		     !(likely(is_allowed(allowance, size)) || renew_allowance(lane, size)) ||
		     !io_take(io, (void *)(uintptr_t)allowance->requests->part.addr, size)))
		return send_slowly(lane, io);
	allowance->sends--;
	allowance->bytes -= (uint32_t)size;
	verbs_post_small(lane, (uint32_t)size, count_piece(lane, (uint32_t)size));
	return (ssize_t)size;
}

void verbs_tell(struct lane *base, enum lane_note note, uint64_t value)
{
	struct verbs_lane *lane = verbs_lane_of(base);
	struct outbound *out = &lane->out;

	lock_acquire(&lane->lock);
	if (!(out->told & LANE_HEARD(note))) {
		out->told |= LANE_HEARD(note);
		out->mailbox.notes[note] = htole64(value);
		verbs_queue_signal(lane,
				   (struct signal){wire_encode_note(note), note * sizeof(value),
						   lane_note_has_value(note) ? sizeof(value) : 0});
		out->awaits_delivery = true;
		verbs_settle(lane);
	}
	lock_release(&lane->lock);
}

struct iovec verbs_kept(struct lane *base, uint64_t from)
{
	struct outbound *out = &verbs_lane_of(base)->out;

	/* Only send changes `sent` or overwrites the ring, and the owner keeps it out. */
	if (from >= out->sent)
		return (struct iovec){0};
	struct area run = ring_run(&out->ring, from);
	return (struct iovec){run.bytes, size_min(run.size, out->sent - from)};
}

/*
 * On iWARP they have only reached our own TCP, and a disconnect could still lose them. A read
 * behind them is answered after they arrive. A peer that answers no reads is given time instead.
 */
static void take_completed_notes(struct verbs_lane *lane)
{
	struct outbound *out = &lane->out;

	if (!lane->iwarp || out->confirming_request == out->last_note_request) {
		out->awaits_delivery = false;
		verbs_raise(lane, LANE_EVENT_NEWS);
	} else if (verbs_probes_by_reading(lane)) {
		lane->pending |= PENDING_CONFIRM;
	} else {
		service_post_at(&lane->late_confirmation, clock_after(DELIVERY_TIME));
	}
}

void verbs_take_send_completion(struct verbs_lane *lane)
{
	struct send_queue *queue = &lane->queue;
	struct outbound *out = &lane->out;

	queue->done = queue->marks[queue->marks_done++ % MARK_COUNT];
	if (!lane->settings.recoverable)
		out->released = queue->done.stream;
	if (out->awaits_delivery && out->signals_posted == out->signals_queued &&
	    !(lane->pending & (PENDING_REPORT | PENDING_CONFIRM)) &&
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
	out->window =
		size_max(out->window, size_min(out->granted - out->released, out->ring.capacity));
	out->next_slot++;
	return true;
}

bool verbs_take_slot(struct verbs_lane *lane)
{
	volatile struct wire_buffer *slot = &lane->slots[lane->out.next_slot % SLOT_COUNT];
	uint32_t length = slot->length;

	if (!length)
		return true;
	/* The length is last in the slot, and the device writes in order. */
	atomic_thread_fence(memory_order_acquire);
	struct wire_buffer buffer = {slot->address, slot->key, length};
	slot->length = 0;
	return verbs_take_target(lane, buffer);
}

bool verbs_take_consumed(struct verbs_lane *lane, uint32_t low_bits)
{
	struct outbound *out = &lane->out;
	uint32_t more = (low_bits - (uint32_t)out->released) & WIRE_VALUE_MASK;

	if (more > out->sent - out->released)
		return false;
	out->released += more;
	return true;
}
