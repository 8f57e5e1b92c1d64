#include "base/io.h"

#include <limits.h>
#include <setjmp.h>

#include "base/guard.h"

/* The compiler's own form saves three registers, and libc's all of them. */
#if defined(__clang__) && defined(__aarch64__)
#define MARK_PLACE(place) _setjmp(*(jmp_buf *)(place))
#define RETURN_TO(place) _longjmp(*(jmp_buf *)(place), 1)
#else
#define MARK_PLACE(place) __builtin_setjmp((void **)(place))
#define RETURN_TO(place) __builtin_longjmp((void **)(place), 1)
#endif

_Atomic bool io_catches_faults;

bool io_copy_catching(void *to, const void *from, size_t size)
{
	jmp_buf place;

	if (MARK_PLACE(place))
		return false;
	guard.copy = place;
	atomic_signal_fence(memory_order_seq_cst);
	memcpy(to, from, size);
	atomic_signal_fence(memory_order_seq_cst);
	guard.copy = NULL;
	return true;
}

static void leave_copy(void)
{
	void *place = guard.copy;

	guard.copy = NULL;
	RETURN_TO(place);
}

/* The handler returns first, so that the kernel puts back the mask and the signal stack. */
bool io_fail_copy(const void *address, void *context)
{
	/* Just below the copy's own frame lies no buffer: there the stack has run out. */
	if (!guard.copy || (uintptr_t)guard.copy - (uintptr_t)address < SMALLEST_PAGE)
		return false;
	guard_resume_at(context, (uintptr_t)leave_copy);
	return true;
}

/* The compiler expects a return to the marked place only from a call. */
__attribute__((noinline)) static void touch(char *start, size_t size, bool writes)
{
	for (size_t at = 0; at < size;
	     at += SMALLEST_PAGE - (uintptr_t)(start + at) % SMALLEST_PAGE) {
		volatile char *byte = start + at, value = *byte;

		if (writes)
			*byte = value;
	}
}

bool io_touch_pages(const void *start, size_t size, bool writes)
{
	jmp_buf place;

	if (!start)
		return !size;
	if (MARK_PLACE(place))
		return false;
	guard.copy = place;
	atomic_signal_fence(memory_order_seq_cst);
	touch((char *)start, size, writes);
	atomic_signal_fence(memory_order_seq_cst);
	guard.copy = NULL;
	return true;
}

int io_init(struct io *io, const struct iovec *vector, size_t count)
{
	size_t total = 0;
	bool lacks_buffer = false;

	io->part = NULL;
	if (count > IOV_MAX)
		return -EINVAL;
	if (!io_can_access(vector, count * sizeof(*vector), false))
		return -EFAULT;
	for (size_t i = 0; i < count; i++) {
		if (vector[i].iov_len > SSIZE_MAX)
			return -EINVAL;
		lacks_buffer |= vector[i].iov_len && !vector[i].iov_base;
		total = size_min(total + vector[i].iov_len, IO_LIMIT);
	}
	*io = (struct io){.part = vector, .parts = count, .left = total};
	return lacks_buffer ? -EFAULT : 0;
}

/* Steps over the next contiguous run of at most `limit` bytes, and returns it. */
static struct iovec next_run(struct io *io, size_t limit)
{
	while (io->offset == io->part->iov_len) {
		io->part++;
		io->parts--;
		io->offset = 0;
	}
	struct iovec run = {(char *)io->part->iov_base + io->offset,
			    size_min(limit, io->part->iov_len - io->offset)};
	io->offset += run.iov_len;
	io->left -= run.iov_len;
	return run;
}

__attribute__((noinline)) static bool copy_scattered(struct io *io, char *ours, size_t size,
						     bool takes)
{
	struct io rest = *io;

	for (size_t done = 0; done < size;) {
		struct iovec run = next_run(&rest, size - done);

		if (!io_copy(takes ? ours + done : run.iov_base, takes ? run.iov_base : ours + done,
			     run.iov_len))
			return io_end_copy(io, 0, false);
		done += run.iov_len;
	}
	*io = rest;
	return true;
}

bool io_take_scattered(struct io *io, void *to, size_t size)
{
	return copy_scattered(io, to, size, true);
}

bool io_give_scattered(struct io *io, const void *from, size_t size)
{
	return copy_scattered(io, (char *)from, size, false);
}

void io_skip(struct io *io, size_t size)
{
	while (size)
		size -= next_run(io, size).iov_len;
}

size_t io_describe(const struct io *io, size_t limit, struct iovec *vector, size_t capacity)
{
	struct io rest = *io;
	size_t count = 0;

	for (limit = size_min(limit, io->left); limit && count < capacity; count++) {
		vector[count] = next_run(&rest, limit);
		limit -= vector[count].iov_len;
	}
	return count;
}
