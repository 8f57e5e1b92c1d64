/*
 * liburing makes its system calls inline. What shows is the library itself, and a ring's memory.
 * Neither counts if it is watched: if libc/liburing.c reads its requests.
 */
#include "stream/io_uring.h"

#include <stdlib.h>

#include "base/private_table.h"
#include "base/text.h"
#include "stream/internal.h"

/* A process with many mappings is looked at less often, so that it takes this share of the time. */
#define LOOK_SHARE 20
/* A look this long means thousands of mappings, as when lanes are made without a pause. */
#define LONG_LOOK (MILLISECOND / 2)
#define LONG_LOOK_SHARE 100
#define RING_SIGN ":[io_uring]"
/* The two queues, and the requests. */
#define MAPPINGS_OF_A_RING 2

/* Not NULL if the program was linked with liburing. This needs no /proc. */
extern void io_uring_queue_exit(void *ring) __attribute__((weak, visibility("default")));

/* Only constructors write these. */
static bool rings_are_for_files, is_watched;

/* Watched rings. Each is counted for all the time that it is mapped; sequentially consistent. */
static _Atomic long rings_made, rings_gone;

static _Atomic bool was_found;
/* Service thread only. */
static uint64_t next_look;

/* Before the constructor that starts to watch. */
__attribute__((constructor(102))) static void read_setting(void)
{
	const char *setting = secure_getenv("RSPRELOAD_IO_URING");

	rings_are_for_files = setting && strcmp(setting, "files") == 0;
}

bool io_uring_matters(void)
{
	return !rings_are_for_files;
}

const void *io_uring_linked_function(void)
{
	return (const void *)io_uring_queue_exit;
}

void io_uring_note_watched(void)
{
	is_watched = true;
}

void io_uring_count_made(void)
{
	rings_made++;
}

void io_uring_count_gone(void)
{
	rings_gone++;
}

struct signs {
	long ring_mappings;
	bool has_library;
};

static void note_mapping(const char *line, void *context)
{
	struct signs *signs = context;

	signs->ring_mappings += !!strstr(line, RING_SIGN);
	signs->has_library |= !!strstr(line, is_watched ? "uring-ffi" : "/liburing");
}

/* Whether a ring or a liburing that is not watched is in memory. */
static int is_mapped(void *unused)
{
	uint64_t began = clock_of_thread();
	long gone_before = rings_gone;
	struct signs signs = {0};

	(void)unused;
	text_file_lines("/proc/self/maps", note_mapping, &signs);

	bool was_long = clock_of_thread() - began >= LONG_LOOK;
	next_look = clock_next_turn(began, was_long ? LONG_LOOK_SHARE : LOOK_SHARE);
	return signs.has_library ||
	       signs.ring_mappings > MAPPINGS_OF_A_RING * (rings_made - gone_before);
}

static bool shows_a_sign(void)
{
	if (io_uring_queue_exit && !is_watched)
		return true;
	return !clock_until(next_look) && in_private_table(is_mapped, NULL);
}

bool io_uring_was_found(void)
{
	return was_found;
}

void io_uring_avoid(struct stream *stream)
{
	if (!was_found && io_uring_matters() && shows_a_sign()) {
		was_found = true;
		streams_release(STREAMS_WITH_LANES, FOR_GOOD, AWAIT_NOTHING, REASON_IO_URING);
	}
	if (was_found)
		stream_release(stream, FOR_GOOD, AWAIT_NOTHING, REASON_IO_URING);
}
