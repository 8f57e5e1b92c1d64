/*
 * Credits go back as messages arrive, since a message needs no memory once it has been counted.
 * Buffer goes back as the program consumes it, in halves or quarters of the ring.
 */
#include <byteswap.h>
#include <endian.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "transport/verbs/state.h"
#include "wait/epoll.h"

#define RECEIVES_AT_ONCE 32
#define QUARTERED_RING_BYTES (256 * 1024U)
/* A writer that leaves the lane resends all that it does not know to be consumed. */
#define UNREPORTED_BYTES 4096

static uint64_t arrived_bytes(struct inbound *in)
{
	return atomic_load_explicit(&in->arrived, memory_order_acquire);
}

ssize_t verbs_recv(struct lane *base, struct io *io, int flags)
{
	struct verbs_lane *lane = verbs_lane_of(base);
	struct inbound *in = &lane->in;
	/* Relaxed: only recv stores it, under the owner's lock. */
	uint64_t start = atomic_load_explicit(&in->consumed, memory_order_relaxed);

	if (arrived_bytes(in) == start)
		device_poll(&lane->share);
	uint64_t waiting = arrived_bytes(in) - start;
	if (!waiting)
		return -EAGAIN;

	uint64_t end = start + size_min(waiting, io->left);
	if (unlikely(flags & MSG_TRUNC)) {
		io_skip(io, end - start);
	} else {
		for (uint64_t position = start; position < end;) {
			struct area run = ring_run(&in->ring, position);
			size_t size = size_min(run.size, end - position);

			if (likely(io_give(io, run.bytes, size)))
				position += size;
			else if ((end = position) == start)
				return -EFAULT;
		}
	}
	if (likely(!(flags & MSG_PEEK))) {
		atomic_store(&in->consumed, end);
		if (unlikely(end >= atomic_load(&in->attend_at))) {
			lock_acquire(&lane->lock);
			verbs_settle(lane);
			lock_release(&lane->lock);
		}
	}
	return (ssize_t)(end - start);
}

/* Completions are taken in the order in which they came, so these times are in that order too. */
static void stamp_if_empty(struct inbound *in)
{
	if (atomic_load_explicit(&epoll_wants_arrival_times, memory_order_relaxed) &&
	    arrived_bytes(in) == atomic_load_explicit(&in->consumed, memory_order_relaxed))
		atomic_store_explicit(&in->filled_at, clock_now(), memory_order_relaxed);
}

/* Upstream may send data after its shutdown. We never do. */
static inline bool take_data(struct verbs_lane *lane, uint32_t size)
{
	struct inbound *in = &lane->in;
	uint64_t arrived = arrived_bytes(in) + size;

	if (unlikely(!size || arrived > in->granted))
		return false;
	if (lane->settings.recoverable && unlikely(verbs_news(lane) & LANE_ENDED))
		return false;
	in->messages++;
	stamp_if_empty(in);
	atomic_store_explicit(&in->arrived, arrived, memory_order_release);
	if (atomic_exchange(&in->armed, false))
		verbs_raise(lane, LANE_EVENT_IO);
	return true;
}

static bool take_note(struct verbs_lane *lane, enum lane_note note)
{
	volatile struct wire_mailbox *mailbox = lane->table;
	bool is_ahead = verbs_news(lane) & LANE_HEARD(LANE_NOTE_RENEW);
	uint32_t heard = LANE_HEARD(note);

	if (note <= LANE_NOTE_CLOSED)
		stamp_if_empty(&lane->in);
	else if ((is_ahead ? lane->in.next_epochs_news : verbs_news(lane)) & heard)
		return false;
	/* The next epoch's values answer notes that we have yet to tell, so they cannot be here. */
	if (lane_note_has_value(note) && is_ahead)
		return false;
	if (lane_note_has_value(note))
		lane->in.note_values[note] = le64toh(mailbox->notes[note]);
	if (is_ahead)
		lane->in.next_epochs_news |= heard;
	else
		verbs_add_news(lane, heard);
	return true;
}

static bool take_greeting(struct verbs_lane *lane)
{
	volatile struct wire_mailbox *mailbox = lane->table;

	if (lane->in.greeted)
		return false;
	for (size_t i = 0; i < WIRE_GREETING_BYTES; i++)
		lane->in.greeting[i] = mailbox->greeting[i];
	lane->in.greeted = true;
	verbs_raise(lane, LANE_EVENT_NEWS);
	return true;
}

static bool take_signal(struct verbs_lane *lane, uint32_t signal, uint8_t argument)
{
	switch (signal) {
	case WIRE_SIGNAL_NOTE:
		return argument > LANE_NOTE_CLOSED && argument < LANE_NOTE_COUNT &&
		       take_note(lane, argument);
	case WIRE_SIGNAL_GROW:
		if (argument >= WIRE_VALUE_BITS || lane->in.ring.wanted)
			return false;
		lane->in.ring.wanted = UINT32_C(1) << argument;
		service_post(&lane->chores);
		return true;
	case WIRE_SIGNAL_CRAMPED:
		verbs_add_news(lane, LANE_CRAMPED);
		return true;
	default:
		return signal == WIRE_SIGNAL_GREETING && take_greeting(lane);
	}
}

/* False if the message breaks the protocol. */
static inline bool obey(struct verbs_lane *lane, uint32_t type, uint32_t value)
{
	bool recoverable = lane->settings.recoverable;
	struct outbound *out = &lane->out;

	switch (type) {
	case WIRE_TYPE_DATA:
		return take_data(lane, value);
	case WIRE_TYPE_DATA_AND_CREDIT:
		out->limit +=
			((value >> WIRE_SHORT_COUNT_BITS) - out->limit) & WIRE_SHORT_LIMIT_MASK;
		return recoverable && take_data(lane, value & WIRE_SHORT_COUNT_MASK);
	case WIRE_TYPE_SIGNAL:
		return !recoverable ||
		       take_signal(lane, value >> WIRE_ARGUMENT_BITS, (uint8_t)value);
	case WIRE_TYPE_CREDIT:
		out->limit = (uint16_t)value;
		/* On a plain lane, only the slot itself tells whether one came. */
		return recoverable || verbs_take_slot(lane);
	case WIRE_TYPE_GRANT:
		return recoverable && verbs_take_consumed(lane, value) && verbs_take_slot(lane);
	case WIRE_TYPE_MAPPING:
		lane->in.messages++;
		return !recoverable;
	case WIRE_TYPE_CONTROL:
		if (value == WIRE_CONTROL_SHUTDOWN)
			return take_note(lane, LANE_NOTE_END);
		return value != WIRE_CONTROL_DISCONNECT || take_note(lane, LANE_NOTE_CLOSED);
	default:
		return false;
	}
}

static inline void take_message(struct verbs_lane *lane, uint32_t index)
{
	uint32_t message = lane->messages[index];

	/* On iWARP a message is in its sender's byte order. */
	if (lane->iwarp && verbs_peer_swaps(lane))
		message = bswap_32(message);
	if (likely(obey(lane, message >> WIRE_VALUE_BITS, message & WIRE_VALUE_MASK)))
		return;
	lane->ended = true;
	verbs_fail(lane, "the peer broke the protocol");
}

static uint32_t next_index(const struct verbs_lane *lane, uint32_t index)
{
	return index + 1 == lane->settings.recv_queue ? 0 : index + 1;
}

void verbs_take_early_messages(struct verbs_lane *lane)
{
	bool had_ended = lane->ended;

	lane->ended = false;
	for (uint32_t i = 0; i < lane->in.unposted && !lane->ended; i++)
		take_message(lane, i);
	lane->ended |= had_ended;
}

void verbs_take_receive_completion(struct verbs_lane *lane, const struct ibv_wc *completion)
{
	uint32_t index = lane->in.next_completed;
	bool immediate = completion->opcode == IBV_WC_RECV_RDMA_WITH_IMM;

	lane->in.next_completed = next_index(lane, index);
	lane->in.unposted++;
	if (!lane->iwarp)
		lane->messages[index] = immediate ? be32toh(completion->imm_data) : 0;
	/* The peer's first message can overtake the connection manager's last. */
	if (likely(lane->started))
		take_message(lane, index);
	else if (lane->passive && !index)
		service_post(&lane->chores);
}

int verbs_post_receives(struct verbs_lane *lane)
{
	struct inbound *in = &lane->in;
	struct ibv_recv_wr requests[RECEIVES_AT_ONCE], *refused;
	struct ibv_sge parts[RECEIVES_AT_ONCE];

	while (in->unposted) {
		uint32_t count = (uint32_t)size_min(in->unposted, RECEIVES_AT_ONCE);

		for (uint32_t i = 0; i < count; i++)
			requests[i] =
				(struct ibv_recv_wr){(uintptr_t)&lane->share, &requests[i + 1],
						     lane->iwarp ? &parts[i] : NULL, lane->iwarp};
		for (uint32_t i = 0; lane->iwarp && i < count; i++) {
			parts[i] = (struct ibv_sge){(uintptr_t)&lane->messages[in->next_posted],
						    sizeof(uint32_t), lane->memory.area.local_key};
			in->next_posted = next_index(lane, in->next_posted);
		}
		requests[count - 1].next = NULL;

		int cancel_state = device_call_begin();
		int error = verb_result(ibv_post_recv(lane->qp, requests, &refused));
		device_call_end(cancel_state);
		if (error)
			return error;
		in->unposted -= count;
	}
	in->limit = (uint16_t)(in->credits + in->messages);
	return 0;
}

static uint32_t grant_step(const struct verbs_lane *lane)
{
	uint32_t capacity = lane->in.ring.capacity;
	bool quarters = lane->settings.recoverable || capacity >= QUARTERED_RING_BYTES;

	return capacity / (quarters && lane->peer.slots.length >= 4 ? 4 : 2);
}

/* The position up to which the ring is free. A grown area is free from its start. */
static uint64_t free_end(struct inbound *in, uint64_t consumed)
{
	uint64_t from = atomic_load_explicit(&in->ring.grown_from, memory_order_relaxed);

	return (from != UINT64_MAX && from > consumed ? from : consumed) + in->ring.capacity;
}

/* A slot may be written again once the buffer that it held has wholly arrived. */
static bool has_free_slot(struct verbs_lane *lane)
{
	uint64_t window = size_min(lane->peer.slots.length, SLOT_COUNT);

	return arrived_bytes(&lane->in) >=
	       lane->in.grant_ends[(lane->in.grants - window) % SLOT_COUNT];
}

static uint32_t encode_credit(struct inbound *in)
{
	in->announced = in->limit;
	return wire_encode(WIRE_TYPE_CREDIT, in->limit);
}

static void grant(struct verbs_lane *lane, uint64_t consumed, uint64_t most)
{
	struct inbound *in = &lane->in;
	struct area run = ring_run(&in->ring, in->granted);
	struct wire_buffer slot = {(uintptr_t)run.bytes, run.remote_key,
				   (uint32_t)size_min(run.size, most)};
	uint64_t offset = in->grants % lane->peer.slots.length * sizeof(slot);

	in->granted += slot.length;
	in->grant_ends[in->grants++ % SLOT_COUNT] = in->granted;
	if (verbs_peer_swaps(lane))
		slot = wire_swap_buffer(slot);
	in->reported = consumed;
	verbs_post_control(lane,
			   lane->settings.recoverable
				   ? wire_encode(WIRE_TYPE_GRANT, (uint32_t)consumed)
				   : encode_credit(in),
			   &slot, sizeof(slot), offset, false);
}

/* Returns the consumed position at which there will be more to do. */
static uint64_t grant_buffers(struct verbs_lane *lane, uint64_t consumed)
{
	struct inbound *in = &lane->in;
	uint32_t step = grant_step(lane);
	uint64_t room;

	while ((room = free_end(in, consumed) - in->granted) >= step && has_free_slot(lane) &&
	       verbs_can_post(lane))
		grant(lane, consumed, room & ~(uint64_t)(step - 1));
	return room >= step ? consumed : in->granted + step - in->ring.capacity;
}

void verbs_post_consumed(struct verbs_lane *lane, bool signalled)
{
	lane->in.reported = lane->in.consumed;
	verbs_post_control(lane, 0, &(uint64_t){htole64(lane->in.reported)}, sizeof(uint64_t),
			   verbs_peer_table_offset(lane) + offsetof(struct wire_mailbox, consumed),
			   signalled);
}

/* Likewise. A reader that has caught up says so between grants, which wakes nobody. */
static uint64_t report_quietly(struct verbs_lane *lane, uint64_t consumed)
{
	struct inbound *in = &lane->in;
	uint64_t due = size_max(in->reported + UNREPORTED_BYTES, arrived_bytes(in));

	if (consumed < due || !verbs_can_post(lane))
		return due;
	verbs_post_consumed(lane, false);
	return consumed + UNREPORTED_BYTES;
}

static void attend_to_consumption(struct verbs_lane *lane)
{
	struct inbound *in = &lane->in;
	uint64_t consumed, due;

	if (verbs_news(lane) & LANE_HEARD(LANE_NOTE_CLOSED))
		return;
	do {
		consumed = atomic_load(&in->consumed);
		due = grant_buffers(lane, consumed);
		if (lane->settings.recoverable)
			due = size_min(due, report_quietly(lane, consumed));
		atomic_store(&in->attend_at, due);
	} while (consumed < due && atomic_load(&in->consumed) >= due);
}

void verbs_post_grants(struct verbs_lane *lane)
{
	struct inbound *in = &lane->in;

	/* A message that cost no credit took a spare receive, which cannot wait for a batch. */
	bool spares_are_short = in->unposted != (uint16_t)(in->credits + in->messages - in->limit);

	if ((in->unposted >= in->repost_batch || spares_are_short) && verbs_post_receives(lane))
		verbs_fail(lane, "the device refused a receive");
	if (atomic_load(&in->consumed) >= atomic_load(&in->attend_at))
		attend_to_consumption(lane);
	if ((uint16_t)(in->limit - in->announced) >= in->credits / 2 && verbs_can_post(lane))
		verbs_post_control(lane, encode_credit(in), NULL, 0, 0, false);
}
