/* liburing makes its system calls inline. What shows is the library itself, and a ring's memory. */
#include "stream/io_uring.h"

#include <stdlib.h>

#include "stream/internal.h"
#include "wait/descriptor.h"

/* A process with many mappings is looked at less often, so that it takes this share of the time. */
#define LOOK_SHARE 20
#define LONGEST_SIGN 16

/* Not NULL if the program was linked with liburing. This needs no /proc. */
extern void io_uring_queue_exit(void *ring) __attribute__((weak, visibility("default")));

static bool rings_are_for_files;

/* Service thread only. */
static bool was_found;
static uint64_t next_look;

__attribute__((constructor)) static void read_setting(void)
{
	const char *setting = secure_getenv("RSPRELOAD_IO_URING");

	rings_are_for_files = setting && strcmp(setting, "files") == 0;
}

bool io_uring_matters(void)
{
	return !rings_are_for_files;
}

static bool is_mapped(void)
{
	int fd = sys_open("/proc/self/maps", O_RDONLY, 0);
	char text[LONGEST_SIGN + 4096 + 1];
	bool found = false;
	ssize_t size;

	if (fd < 0)
		return false;
	memset(text, ' ', LONGEST_SIGN);
	while (!found && (size = sys_read(fd, text + LONGEST_SIGN, 4096)) > 0) {
		text[LONGEST_SIGN + size] = '\0';
		found = strstr(text, ":[io_uring]") || strstr(text, "/liburing");
		memmove(text, text + size, LONGEST_SIGN);
	}
	sys_close(fd);
	return found;
}

static bool shows_a_sign(void)
{
	if (io_uring_queue_exit)
		return true;
	if (clock_until(next_look))
		return false;
	uint64_t before = clock_of_thread();
	bool found = is_mapped();
	next_look = clock_after((clock_of_thread() - before) * LOOK_SHARE);
	return found;
}

static void keep_on_tcp(struct endpoint *endpoint, int fd)
{
	struct stream *stream = stream_of(endpoint);

	(void)fd;
	if (!stream || !stream_has_lane(stream))
		return;
	stream_lock(stream);
	stay_for_good(stream, REASON_IO_URING);
	stream_unlock(stream);
}

void io_uring_avoid(struct stream *stream)
{
	if (!was_found && io_uring_matters() && shows_a_sign()) {
		was_found = true;
		descriptor_visit(keep_on_tcp);
	}
	if (was_found)
		keep_on_tcp(&stream->endpoint, -1);
}
