#include "core/capture.h"

#include <sys/mman.h>

#include "base/clock.h"
#include "base/fork.h"
#include "base/guard.h"
#include "core/sandbox/sandbox.h"
#include "transport/budget.h"

#define ORDER_LOCKS 64
/* Bytes may not use the last word's cells, so that a close can still show what was dropped. */
#define LEAST_WORDS 2
#define DISCARD_BYTES 1024

_Atomic bool capture_runs;
_Thread_local bool capture_is_calling;

/* The lock guards the rest. Only the status table's and the budget's are taken under it. */
static struct {
	struct lock lock;
	struct capture_buffer *buffer;
	off_t offset;	     /* in the file */
	size_t words;	     /* as many as are mapped */
	uint64_t generation; /* counts the buffers */
	bool is_inherited;
} capture;

/* One is held across a call and its recording, so that the bytes agree with their offsets. */
static struct lock order_locks[ORDER_LOCKS];

static void unmap(void)
{
	struct capture_buffer *buffer = capture.buffer;

	if (!buffer)
		return;
	/* A command that was killed could not give the pages back. */
	if (buffer->reader & FUTEX_OWNER_DIED && sandbox_allows(NEED_SHM))
		sys_call(SYS_madvise, buffer, CAPTURE_BYTES(capture.words), MADV_REMOVE);
	sys_call(SYS_munmap, buffer, CAPTURE_BYTES(capture.words));
	capture.buffer = NULL;
	capture.is_inherited = false;
}

static void let_go(void)
{
	capture_runs = false;
	unmap();
}

static bool has_reader(void)
{
	if (capture.buffer && !(capture.buffer->reader & FUTEX_TID_MASK))
		let_go();
	return capture.buffer;
}

static bool can_spare(size_t bytes)
{
	bool may_be_mapped = budget_charge_lane(bytes),
	     may_be_resident = budget_charge_memory(bytes);

	/* It stays uncharged, so that a capture pushes no connection off its lane. */
	budget_refund_memory(bytes);
	budget_refund_lane(bytes);
	return may_be_mapped && may_be_resident;
}

static void take_buffer(int table)
{
	off_t offset = capture_find_buffer(table);
	size_t words = CAPTURE_WORDS;

	if (!offset || (capture.buffer && !capture.is_inherited && offset == capture.offset))
		return;
	while (words > LEAST_WORDS && !can_spare(CAPTURE_BYTES(words)))
		words /= 2;
	/* Under mlockall(), the kernel would fill all the pages of a mapping that can be used. */
	size_t bytes = CAPTURE_BYTES(words);
	long place = sys_call(SYS_mmap, NULL, bytes, PROT_NONE, MAP_SHARED, table, offset);
	if (place < 0)
		return;
	if (sandbox_allows(NEED_SHM))
		sys_call(SYS_munlock, place, bytes);
	sys_call(SYS_madvise, place, bytes, MADV_DONTDUMP);
	if (sys_call(SYS_mprotect, place, bytes, PROT_READ | PROT_WRITE)) {
		sys_call(SYS_munmap, place, bytes);
		return;
	}
	/* No call may pass unrecorded between two buffers. */
	unmap();
	capture.buffer = (void *)place; /* NOLINT(performance-no-int-to-ptr) */
	capture.offset = offset;
	capture.words = words;
	capture.generation++;
	capture_runs = true;
}

void capture_heed(void)
{
	lock_acquire(&capture.lock);
	has_reader();
	status_use_file(take_buffer);
	lock_release(&capture.lock);
}

void capture_leave_inherited(void)
{
	if (!capture_is_on() || guard.depth || fork_memory_is_borrowed())
		return;
	guard_enter();
	lock_acquire(&capture.lock);
	if (capture.is_inherited)
		let_go();
	lock_release(&capture.lock);
	guard_leave();
}

/* The lowest free cell, so that memory is touched only as far as the command lags; or -1. */
static int take_cell(size_t words)
{
	for (size_t word = 0; word < words; word++) {
		_Atomic uint64_t *taken = &capture.buffer->taken[word];

		for (uint64_t tried = *taken; ~tried;) {
			int bit = __builtin_ctzll(~tried);
			uint64_t before = atomic_fetch_or(taken, CAPTURE_BIT(bit));

			if (!(before >> bit & 1))
				return (int)word * CAPTURE_WORD_CELLS + bit;
			tried |= before;
		}
	}
	return -1;
}

static bool read_again(struct moved *moved, char *to, size_t size)
{
	if (!moved->is_in_file)
		return size <= moved->io.left && io_take(&moved->io, to, size);
	moved->position += (off_t)size;
	return sys_call(SYS_pread64, moved->file, to, size, moved->position - (off_t)size) ==
	       (long)size;
}

/* Leaves in `moved` what it could not record. With no bytes, it records only the label. */
static void fill_cells(struct capture_label *label, struct moved *moved)
{
	do {
		int index = take_cell(capture.words - !!moved->size);
		size_t size = size_min(moved->size, CAPTURE_PAYLOAD_BYTES);

		if (index < 0)
			return;
		struct capture_cell *cell = capture_cell(capture.buffer, (size_t)index);
		bool has_failed = size && !read_again(moved, cell->bytes, size);

		label->offsets[label->direction] += has_failed ? moved->size : 0;
		label->size = has_failed ? 0 : (uint16_t)size;
		label->time = clock_of_day();
		cell->label = *label;
		capture.buffer->full[index / CAPTURE_WORD_CELLS] |= CAPTURE_BIT(index);
		if (has_failed)
			return;
		label->offsets[label->direction] += size;
		moved->size -= size;
	} while (moved->size);
}

static void record(struct tap *tap, struct capture_label label, struct moved *moved)
{
	lock_acquire(&capture.lock);
	if (has_reader()) {
		if (tap->generation != capture.generation)
			memcpy(tap->first, label.offsets, sizeof(tap->first));
		tap->generation = capture.generation;
		memcpy(label.first, tap->first, sizeof(label.first));
		if (label.peer.port)
			fill_cells(&label, moved);
		if (moved->size)
			capture.buffer->dropped += moved->size;
	}
	lock_release(&capture.lock);
}

static struct capture_label label_of(const struct tap *tap, enum capture_direction direction)
{
	const struct record *counts = tap->record;

	return (struct capture_label){.offsets = {counts->tcp_sent + counts->lane_sent,
						  counts->tcp_received + counts->lane_received},
				      .id = tap->id,
				      .local = tap->local,
				      .peer = tap->peer,
				      .pid = fork_memory_owner(),
				      .direction = (uint8_t)direction,
				      .connected_here = tap->connected_here};
}

/* A receive into buffers that overlap has overwritten some of its own bytes. */
static bool buffers_overlap(const struct io *io)
{
	for (const struct iovec *a = io->part; a < io->part + io->parts; a++)
		for (const struct iovec *b = io->part; a->iov_len && b < a; b++)
			if ((uintptr_t)a->iov_base - (uintptr_t)b->iov_base < b->iov_len ||
			    (uintptr_t)b->iov_base - (uintptr_t)a->iov_base < a->iov_len)
				return true;
	return false;
}

/* Only the kernel knows in which order it served calls that ran at once. */
static void record_call(struct tap *tap, struct capture_label label, struct moved *moved,
			bool is_in_order)
{
	label.ends = !moved->size;
	if (!is_in_order || (label.direction == CAPTURE_RECEIVED && buffers_overlap(&moved->io)))
		*moved = (struct moved){.size = moved->size};
	record(tap, label, moved);
}

static struct lock *order_lock(const struct tap *tap, enum capture_direction direction)
{
	return &order_locks[((uintptr_t)tap->record / TABLE_SLOT_BYTES * 2 + direction) %
			    ORDER_LOCKS];
}

static ssize_t move(struct tap *tap, enum capture_direction direction, struct endpoint *endpoint,
		    struct io *io, int flags)
{
	bool sends = direction == CAPTURE_SENT;
	const _Atomic uint64_t *on_tcp =
		sends ? &tap->record->tcp_sent : &tap->record->tcp_received;
	struct capture_label label = label_of(tap, direction);
	struct moved moved = {.io = *io};
	uint64_t tcp_before = *on_tcp;
	ssize_t size = (sends ? endpoint->ops->send : endpoint->ops->recv)(endpoint, io, flags);

	if (size < 0 || !moved.io.left || (sends && !size))
		return size;
	moved.size = (size_t)size;

	bool overlaps = *on_tcp != tcp_before && *tap->plain_calls[direction];
	uint64_t end = label_of(tap, direction).offsets[direction];

	tap->overlapped[direction] |= overlaps;
	record_call(tap, label, &moved, !overlaps && end == label.offsets[direction] + moved.size);
	return size;
}

/* MSG_TRUNC copies nothing, so the bytes are received into a buffer of ours. */
static ssize_t discard(struct tap *tap, struct endpoint *endpoint, struct io *io, int flags)
{
	char bytes[DISCARD_BYTES];
	ssize_t done = 0, size;

	do {
		struct iovec part = {bytes, size_min(io->left, sizeof(bytes))};
		struct io ours = io_of(&part);

		size = move(tap, CAPTURE_RECEIVED, endpoint, &ours,
			    (flags & ~MSG_TRUNC) | (done ? IO_KEEP_ERROR : 0));
		if (size <= 0)
			break;
		io_skip(io, (size_t)size);
		done += size;
	} while (io->left && size == sizeof(bytes));
	return done ? done : size;
}

ssize_t capture_call(struct tap *tap, enum capture_direction direction, struct endpoint *endpoint,
		     struct io *io, int flags)
{
	bool receives = direction == CAPTURE_RECEIVED;
	ssize_t size;

	capture_is_calling = true;
	lock_acquire(order_lock(tap, direction));
	if (receives && flags & MSG_PEEK)
		size = endpoint->ops->recv(endpoint, io, flags);
	else if (receives && flags & MSG_TRUNC)
		size = discard(tap, endpoint, io, flags);
	else
		size = move(tap, direction, endpoint, io, flags);
	lock_release(order_lock(tap, direction));
	capture_is_calling = false;
	return size;
}

void capture_plain_call(struct tap *tap, enum capture_direction direction, int flags,
			struct moved *moved)
{
	lock_acquire(order_lock(tap, direction));

	/* A call is counted before it ceases to be plain, so they are read in the other order. */
	bool overlaps = *tap->plain_calls[direction] > 1;
	bool is_discarded = direction == CAPTURE_RECEIVED && flags & MSG_TRUNC;

	record_call(tap, label_of(tap, direction), moved,
		    !overlaps && !tap->overlapped[direction] && !is_discarded);
	tap->overlapped[direction] = overlaps;
	lock_release(order_lock(tap, direction));
}

void capture_close(struct tap *tap, bool ends)
{
	struct capture_label label = label_of(tap, CAPTURE_SENT);

	label.ends = ends;
	record(tap, label_of(tap, CAPTURE_RECEIVED), &(struct moved){0});
	record(tap, label, &(struct moved){0});
}

static void after_fork_in_child(void)
{
	for (size_t i = 0; i < ORDER_LOCKS; i++)
		if (lock_is_held(&order_locks[i]))
			order_locks[i] = (struct lock){0};
	capture.is_inherited = capture.buffer;
}

__attribute__((constructor)) static void register_fork_hooks(void)
{
	fork_register(FORK_CAPTURE,
		      (struct fork_hooks){.lock = &capture.lock, .child = after_fork_in_child});
}
