/* Finding the one-shot registrations that have fired in the kernel, which only /proc shows. */
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/heap.h"
#include "base/text.h"
#include "wait/epoll_set.h"

/* A reading takes time by the number of registrations: at most one part in so many of ours. */
#define READING_SHARE 50

struct reading {
	int set_fd;
	bool *has_fired; /* by descriptor */
	size_t count;
};

static uint64_t next_reading;

/* The kernel adds EPOLLERR to every registration, and takes it from a one-shot that has fired. */
static void note_if_fired(const char *line, void *context)
{
	const struct reading *reading = context;
	const char *events = strstr(line, " events:");

	if (!events || strncmp(line, "tfd:", strlen("tfd:")) != 0)
		return;
	size_t fd = strtoul(line + strlen("tfd:"), NULL, 10);
	if (fd < reading->count)
		reading->has_fired[fd] =
			!(strtoul(events + strlen(" events:"), NULL, 16) & EPOLLERR);
}

static int read_registrations(void *context)
{
	const struct reading *reading = context;
	uint64_t began = clock_of_thread();
	char path[sizeof("/proc/self/fdinfo/4294967295")];

	(void)snprintf(path, sizeof(path), "/proc/self/fdinfo/%u", (unsigned)reading->set_fd);
	text_file_lines(path, note_if_fired, context);
	next_reading = clock_next_turn(began, READING_SHARE);
	return 0;
}

/* One reading serves the whole set. Its lock keeps the program from arming any meanwhile. */
static void read_set(struct epoll_item *waiting, void *unused)
{
	struct reading reading = {waiting->set->fd, NULL, (size_t)descriptor_highest + 1};

	(void)unused;
	if (!waiting->awaits_change || clock_until(next_reading) ||
	    !(reading.has_fired = heap_take(reading.count)))
		return;
	in_private_table(read_registrations, &reading);
	list_each(item, &waiting->set->items, struct epoll_item, in_set)
		if (item->awaits_change && reading.has_fired[item->fd]) {
			item->has_fired = true;
			epoll_item_stop_awaiting_change(item);
		}
	heap_give(reading.has_fired);
}

void epoll_find_fired(struct endpoint *endpoint)
{
	epoll_each_item(endpoint, read_set, NULL);
}
