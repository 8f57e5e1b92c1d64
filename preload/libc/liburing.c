/*
 * For a program that is linked with the shared liburing, we stand between the two and read each
 * request before the kernel does. Work on files costs no lane. Anything else sends the whole
 * process back to TCP first, as does a use of the library that would let requests pass unread.
 * Rings that are made in other ways are stream/io_uring.c's concern.
 */
#include <linux/io_uring.h>

#include "core/linkage.h"
#include "libc/internal.h"
#include "stream/io_uring.h"

/* Flags of io_uring_setup() that leave requests and mappings as we know them: not SQE128. */
#define KNOWN_SETUP_FLAGS 0x13bffU
#define NEWEST_KNOWN_VERSION 12

/* The start of liburing's `struct io_uring`, which its inline functions make part of its ABI. */
struct ring {
	unsigned *kernel_head, *kernel_tail, *mask, *entries, *flags, *dropped, *array;
	struct io_uring_sqe *requests;
	unsigned head, tail; /* of the requests that the kernel has not been shown */
};

/* Each takes up to six words, `a` to `f`, which we pass on after this step. */
#define WATCHED_CALLS(X)                                                                           \
	X(submit, read_requests(a))                                                                \
	X(submit_and_wait, read_requests(a))                                                       \
	X(submit_and_wait_timeout, read_requests(a))                                               \
	X(submit_and_get_events, read_requests(a))                                                 \
	X(submit_and_wait_min_timeout, read_requests(a))                                           \
	X(submit_and_wait_reg, read_requests(a))                                                   \
	X(wait_cqes, read_requests(a))                                                             \
	X(wait_cqe_timeout, read_requests(a))                                                      \
	X(wait_cqes_min_timeout, read_requests(a))                                                 \
	X(register_files, read_descriptors(b, c))                                                  \
	X(register_files_tags, read_descriptors(b, d))                                             \
	X(register_files_update, read_descriptors(c, d))                                           \
	X(register_files_update_tag, read_descriptors(c, e))                                       \
	X(setup, make_way())                                                                       \
	X(enter, make_way())                                                                       \
	X(enter2, make_way())                                                                      \
	X(register, make_way())                                                                    \
	X(queue_init_mem, make_way())

/* liburing's own functions. Only the constructor writes them. */
static int (*real_queue_init_params)(unsigned entries, struct ring *ring,
				     struct io_uring_params *parameters);
static void (*real_queue_exit)(struct ring *ring);
static void *real_queue_init;

/* Set once no stream has a lane or can get one. Sequentially consistent. */
static _Atomic bool has_made_way;

static void make_way(void)
{
	if (has_made_way)
		return;
	release_for_good(REASON_IO_URING);
	/* That returns at once if another thread has begun it. */
	release_streams(REASON_IO_URING);
	has_made_way = true;
}

static bool leaves_sockets_alone(const struct io_uring_sqe *request)
{
	switch (request->opcode) {
	case IORING_OP_NOP:
	case IORING_OP_TIMEOUT:
	case IORING_OP_TIMEOUT_REMOVE:
	case IORING_OP_LINK_TIMEOUT:
	case IORING_OP_ASYNC_CANCEL:
	case IORING_OP_FSYNC:
	case IORING_OP_SYNC_FILE_RANGE:
	case IORING_OP_FALLOCATE:
	case IORING_OP_FADVISE:
	case IORING_OP_MADVISE:
	case IORING_OP_OPENAT:
	case IORING_OP_OPENAT2:
	case IORING_OP_STATX:
	case IORING_OP_RENAMEAT:
	case IORING_OP_UNLINKAT:
	case IORING_OP_MKDIRAT:
		return true;
	case IORING_OP_READ:
	case IORING_OP_READV:
	case IORING_OP_READ_FIXED:
	case IORING_OP_WRITE:
	case IORING_OP_WRITEV:
	case IORING_OP_WRITE_FIXED:
	case IORING_OP_CLOSE:
		/* A registered file was looked at when it was registered. */
		return request->flags & IOSQE_FIXED_FILE || !descriptor_peek(request->fd);
	default:
		return false;
	}
}

static void read_requests(const struct ring *ring)
{
	for (unsigned at = ring->head; at != ring->tail && !has_made_way; at++)
		if (!leaves_sockets_alone(&ring->requests[at & *ring->mask]))
			make_way();
}

static void read_descriptors(const int *fds, const void *count)
{
	for (unsigned i = 0; fds && i < (unsigned)(uintptr_t)count; i++)
		if (descriptor_peek(fds[i]))
			make_way();
}

#define DEFINE_WATCHED(name, step)                                                                 \
	static int (*real_##name)(void *a, void *b, void *c, void *d, void *e, void *f);           \
	static int watched_##name(void *a, void *b, void *c, void *d, void *e, void *f)            \
	{                                                                                          \
		step;                                                                              \
		return real_##name(a, b, c, d, e, f);                                              \
	}
WATCHED_CALLS(DEFINE_WATCHED)

static int watched_queue_init_params(unsigned entries, struct ring *ring,
				     struct io_uring_params *parameters)
{
	if (parameters->flags & ~KNOWN_SETUP_FLAGS)
		make_way();
	io_uring_count_made();
	int result = real_queue_init_params(entries, ring, parameters);
	if (result < 0)
		io_uring_count_gone();
	return result;
}

/* The real one may call the function above, which would count the ring twice. */
static int watched_queue_init(unsigned entries, struct ring *ring, unsigned flags)
{
	return watched_queue_init_params(entries, ring, &(struct io_uring_params){.flags = flags});
}

static void watched_queue_exit(struct ring *ring)
{
	real_queue_exit(ring);
	io_uring_count_gone();
}

#define WATCH(name, ...) {"io_uring_" #name, (void **)&real_##name, (void *)watched_##name},

static const struct {
	const char *symbol;
	void **real, *watched;
} watches[] = {WATCHED_CALLS(WATCH) WATCH(queue_init_params) WATCH(queue_init) WATCH(queue_exit)};

/* A copy inside another object calls itself directly. A newer one may have new ways to submit. */
static bool can_be_watched(const void *linked)
{
	int (*minor_version)(void) = (int (*)(void))next_definition("io_uring_minor_version");

	return linked == next_definition("io_uring_queue_exit") &&
	       strstr(linkage_path_of(linked), "/liburing.so.2") &&
	       (!minor_version || minor_version() <= NEWEST_KNOWN_VERSION);
}

/* Its only system call is mprotect(), which any filter has just allowed the loader. */
__attribute__((constructor)) static void watch_liburing(void)
{
	const void *linked = io_uring_linked_function();
	int saved_errno = errno;
	bool is_watched =
		linked && io_uring_matters() && !process_is_released() && can_be_watched(linked);

	for (size_t i = 0; is_watched && i < ARRAY_SIZE(watches); i++) {
		void *address = *watches[i].real = next_definition(watches[i].symbol);

		if (address)
			is_watched = linkage_redirect(
				&(struct linkage_change){watches[i].symbol, address,
							 watches[i].watched, NULL},
				1);
	}
	if (is_watched)
		io_uring_note_watched();
	errno = saved_errno;
}
