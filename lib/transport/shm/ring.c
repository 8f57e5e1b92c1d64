#include "transport/shm/ring.h"

#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/lock.h"

#define PIECE_BYTES ((size_t)32 * 1024)
#define PREFETCH_DISTANCE 256
/* See let_writer_run(). */
#define SMALL_BATCHES 16
#define BATCH_TIME (2 * MICROSECOND)

/* The window may have shrunk below what is unconsumed. */
static size_t room_at(const struct ring_writer *ring, uint64_t written)
{
	return ring->window - size_min(ring->window, written - ring_position(&ring->released));
}

void ring_set_window(struct ring_writer *ring, size_t window)
{
	ring->window = size_min(window, ring->size);
	atomic_store_explicit(&ring->header->window, ring->window, memory_order_relaxed);
}

/* The reader's cache has the line from the last time round. */
static void prefetch_for_writing(const char *line)
{
#if defined(__x86_64__)
	__asm__("prefetchw %0" : : "m"(*line));
#else
	__builtin_prefetch(line, 1);
#endif
}

static size_t offset_of(uint64_t position, uint64_t base, size_t size)
{
	return (position - base) & (size - 1);
}

bool ring_update_released(struct ring_writer *ring)
{
	uint64_t consumed = atomic_load_explicit(&ring->header->consumed, memory_order_acquire);
	uint64_t released = ring_position(&ring->released);

	if (consumed - released > ring_position(&ring->written) - released)
		return false;
	if (consumed != released)
		ring->written_at_release = ring_position(&ring->written);
	atomic_store_explicit(&ring->released, consumed, memory_order_relaxed);
	return true;
}

/* The reader has no use for `base` while the ring is empty, and gets it with the next position. */
static bool rewind_if_empty(struct ring_writer *ring)
{
	uint64_t written = ring_position(&ring->written);

	if (ring_position(&ring->released) != written)
		return false;
	ring->base = written;
	atomic_store_explicit(&ring->header->base, written, memory_order_relaxed);
	return true;
}

ssize_t ring_write(struct ring_writer *ring, struct io *io)
{
	uint64_t written = ring_position(&ring->written);
	size_t size = size_min(io->left, PIECE_BYTES);
	size_t offset = offset_of(written, ring->base, ring->size);
	size_t room = room_at(ring, written);

	/* The reader's position costs a cache miss, so it is read once a page. */
	if (size > room || offset % RING_PAGE + size >= RING_PAGE) {
		if (!ring_update_released(ring))
			return -EPROTO;
		if (rewind_if_empty(ring))
			offset = 0;
		size = size_min(size_min(size, room_at(ring, written)), ring->size - offset);
		if (!size)
			return 0;
		if (offset + size > ring->touched)
			ring->touched = offset + size;
	}
	if (!io_take(io, ring->bytes + offset, size))
		return 0;
	prefetch_for_writing(ring->bytes +
			     ((offset + size + PREFETCH_DISTANCE) & (ring->size - 1)));
	atomic_store_explicit(&ring->written, written + size, memory_order_relaxed);
	atomic_store_explicit(&ring->header->written, written + size, memory_order_release);
	return (ssize_t)size;
}

static bool update_arrived(struct ring_reader *ring)
{
	uint64_t written = atomic_load_explicit(&ring->header->written, memory_order_acquire);

	if (written - ring_position(&ring->consumed) > ring->size)
		return false;
	ring->arrived = written;
	atomic_store_explicit(&ring->base, ring_position(&ring->header->base),
			      memory_order_relaxed);
	return true;
}

static size_t copy_piece(const struct ring_reader *ring, uint64_t from, struct io *io, bool discard)
{
	size_t offset = offset_of(from, ring_position(&ring->base), ring->size);
	size_t size = size_min(size_min(io->left, ring->arrived - from),
			       size_min(ring->size - offset, PIECE_BYTES));

	if (unlikely(discard))
		io_skip(io, size);
	else if (size && !io_give(io, ring->bytes + offset, size))
		return 0;
	return size;
}

/*
 * Each look at the writer's position takes its cache line away, and stalls the writer's next call.
 * A reader that chases a stream of small writes therefore spaces its looks out.
 */
static void let_writer_run(struct ring_reader *ring)
{
	uint64_t now;

	while ((now = clock_now()) - ring->looked_at < BATCH_TIME)
		cpu_relax();
	ring->looked_at = now;
}

bool ring_look(struct ring_reader *ring, size_t wanted)
{
	uint64_t before = ring->arrived;

	if (before - ring_position(&ring->consumed) >= wanted)
		return true;
	if (ring->small_batches >= SMALL_BATCHES)
		let_writer_run(ring);
	ring_prefetch(ring);
	if (!update_arrived(ring))
		return false;
	if (ring->arrived - before > PIECE_BYTES / 2)
		ring->small_batches = 0;
	else if (ring->arrived != before && ring->small_batches < SMALL_BATCHES)
		ring->small_batches++;
	return true;
}

size_t ring_read(struct ring_reader *ring, struct io *io, bool discard)
{
	uint64_t consumed = ring_position(&ring->consumed);
	size_t size = copy_piece(ring, consumed, io, discard);
	if (size) {
		atomic_store_explicit(&ring->consumed, consumed + size, memory_order_relaxed);
		atomic_store_explicit(&ring->header->consumed, consumed + size,
				      memory_order_release);
	}
	return size;
}

ssize_t ring_peek(struct ring_reader *ring, struct io *io, bool discard)
{
	uint64_t consumed = ring_position(&ring->consumed);
	size_t total = 0, size;

	if (!update_arrived(ring))
		return -EPROTO;
	while ((size = copy_piece(ring, consumed + total, io, discard)))
		total += size;
	return (ssize_t)total;
}

struct iovec ring_kept(const struct ring_writer *ring, uint64_t from)
{
	size_t offset = offset_of(from, ring->base, ring->size);

	return (struct iovec){ring->bytes + offset,
			      size_min(ring_position(&ring->written) - from, ring->size - offset)};
}

bool ring_trim(struct ring_writer *ring)
{
	if (!ring_update_released(ring) || !rewind_if_empty(ring))
		return false;
	/* The kernel would round the length up to a page, and so into the other ring. */
	if (ring->size >= (size_t)getpagesize())
		madvise(ring->bytes, ring->size, MADV_REMOVE);
	ring->touched = 0;
	return true;
}
