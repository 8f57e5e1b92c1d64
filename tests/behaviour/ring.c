#include "ring.h"

#include <linux/io_uring.h>
#include <sys/mman.h>

#include "common.h"

static struct io_uring_params layout;
static struct io_uring_sqe *entry;
static char *queues;
static int ring;

static void *map(size_t size, off_t what)
{
	void *mapped = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, ring, what);

	expect_true(mapped != MAP_FAILED);
	return mapped;
}

void ring_open(void)
{
	ring = (int)syscall(SYS_io_uring_setup, 1, &layout);
	expect_true(ring >= 0);
	queues = map(layout.sq_off.array + sizeof(unsigned), IORING_OFF_SQ_RING);
	entry = map(sizeof(*entry), IORING_OFF_SQES);
}

static unsigned *word(unsigned offset)
{
	return (unsigned *)(queues + offset);
}

/* One request at a time, and the system call orders the accesses. */
static ssize_t perform(uint8_t operation, int fd, const void *bytes, size_t size)
{
	const struct io_uring_cqe *completions = (void *)(queues + layout.cq_off.cqes);

	*entry = (struct io_uring_sqe){
		.opcode = operation, .fd = fd, .addr = (uintptr_t)bytes, .len = (unsigned)size};
	++*word(layout.sq_off.tail);
	expect(syscall(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0), 1);
	int result = completions[(*word(layout.cq_off.head))++ % layout.cq_entries].res;
	errno = -result;
	return result < 0 ? -1 : result;
}

static ssize_t ring_read(int fd, void *bytes, size_t size)
{
	return perform(IORING_OP_RECV, fd, bytes, size);
}

static ssize_t ring_write(int fd, const void *bytes, size_t size)
{
	return perform(IORING_OP_SEND, fd, bytes, size);
}

const struct mover through_ring = {ring_read, ring_write};
