/*
 * For a program that is linked with the shared liburing, we stand between the two and read each
 * request before the kernel does. Work on files costs no lane. Anything else sends the whole
 * process back to TCP first, as does a use of the library that would let requests pass unread.
 * Rings that are made in other ways are stream/io_uring.c's concern.
 */
#include <dlfcn.h>
#include <linux/io_uring.h>

#include "core/linkage.h"
#include "core/next.h"
#include "core/process.h"
#include "libc/release.h"
#include "stream/io_uring.h"
#include "wait/descriptor.h"

/* Flags of io_uring_setup() that leave requests and mappings as we know them: not SQE128. */
#define KNOWN_SETUP_FLAGS 0x13bffU
#define NEWEST_KNOWN_VERSION 12

/*
 * The start of liburing's `struct io_uring`, which its inline functions have made part of its ABI.
 */
struct ring {
	unsigned *kernel_head, *kernel_tail, *mask, *entries, *flags, *dropped, *array;
	struct io_uring_sqe *requests;
	unsigned head, tail; /* of the requests that the kernel has not been shown */
};

/* These take a ring and up to five more words, which we pass on unread. */
#define SUBMITTING_CALLS(X)                                                                        \
	X(submit)                                                                                  \
	X(submit_and_wait)                                                                         \
	X(submit_and_wait_timeout)                                                                 \
	X(submit_and_get_events)                                                                   \
	X(submit_and_wait_min_timeout)                                                             \
	X(submit_and_wait_reg)                                                                     \
	X(wait_cqes)                                                                               \
	X(wait_cqe_timeout)                                                                        \
	X(wait_cqes_min_timeout)
#define OPAQUE_CALLS(X) X(setup) X(enter) X(enter2) X(register) X(queue_init_mem)

typedef int any_call(void *first, long a, long b, long c, long d, long e);

/* liburing's own functions. Only the constructor writes them. */
static struct {
#define MEMBER(name) any_call *name##_call;
	SUBMITTING_CALLS(MEMBER)
	OPAQUE_CALLS(MEMBER)
#undef MEMBER
	int (*queue_init_call)(unsigned entries, struct ring *ring, unsigned flags);
	int (*queue_init_params_call)(unsigned entries, struct ring *ring,
				      struct io_uring_params *parameters);
	void (*queue_exit_call)(struct ring *ring);
	int (*register_files_call)(struct ring *ring, const int *fds, unsigned count);
	int (*register_files_tags_call)(struct ring *ring, const int *fds, const void *tags,
					unsigned count);
	int (*register_files_update_call)(struct ring *ring, unsigned at, const int *fds,
					  unsigned count);
	int (*register_files_update_tag_call)(struct ring *ring, unsigned at, const int *fds,
					      const void *tags, unsigned count);
} real;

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

static void read_descriptors(const int *fds, unsigned count)
{
	for (unsigned i = 0; fds && i < count; i++)
		if (descriptor_peek(fds[i]))
			make_way();
}

#define PASS_ON_AFTER(name, step)                                                                  \
	static int watched_##name(void *first, long a, long b, long c, long d, long e)             \
	{                                                                                          \
		step;                                                                              \
		return real.name##_call(first, a, b, c, d, e);                                     \
	}
#define SUBMITTING(name) PASS_ON_AFTER(name, read_requests(first))
#define OPAQUE(name) PASS_ON_AFTER(name, make_way())
SUBMITTING_CALLS(SUBMITTING)
OPAQUE_CALLS(OPAQUE)

static int watched_queue_init_params(unsigned entries, struct ring *ring,
				     struct io_uring_params *parameters)
{
	if (parameters->flags & ~KNOWN_SETUP_FLAGS)
		make_way();
	io_uring_count_made();
	int result = real.queue_init_params_call(entries, ring, parameters);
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
	real.queue_exit_call(ring);
	io_uring_count_gone();
}

static int watched_register_files(struct ring *ring, const int *fds, unsigned count)
{
	read_descriptors(fds, count);
	return real.register_files_call(ring, fds, count);
}

static int watched_register_files_tags(struct ring *ring, const int *fds, const void *tags,
				       unsigned count)
{
	read_descriptors(fds, count);
	return real.register_files_tags_call(ring, fds, tags, count);
}

static int watched_register_files_update(struct ring *ring, unsigned at, const int *fds,
					 unsigned count)
{
	read_descriptors(fds, count);
	return real.register_files_update_call(ring, at, fds, count);
}

static int watched_register_files_update_tag(struct ring *ring, unsigned at, const int *fds,
					     const void *tags, unsigned count)
{
	read_descriptors(fds, count);
	return real.register_files_update_tag_call(ring, at, fds, tags, count);
}

#define WATCH(name) {"io_uring_" #name, (void **)&real.name##_call, (void *)watched_##name},

static const struct {
	const char *symbol;
	void **real, *watched;
} watches[] = {
	/* clang-format off */
	SUBMITTING_CALLS(WATCH) OPAQUE_CALLS(WATCH)
	WATCH(queue_init_params) WATCH(queue_init) WATCH(queue_exit) WATCH(register_files)
	WATCH(register_files_tags) WATCH(register_files_update) WATCH(register_files_update_tag)
	/* clang-format on */
};

/*
 * A copy inside another object calls itself directly, and a newer one may have new ways to submit.
 */
static bool can_be_watched(const void *linked)
{
	int (*minor_version)(void) = (int (*)(void))next_definition("io_uring_minor_version");
	Dl_info library;

	return linked == next_definition("io_uring_queue_exit") && dladdr(linked, &library) &&
	       strstr(library.dli_fname, "/liburing.so.2") &&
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
