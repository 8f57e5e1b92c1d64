/* select() as a poll(). The sets are read by word, since programs make them any size. */
#include <limits.h>
#include <pthread.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/guard.h"
#include "base/own_fd.h"
#include "base/pool.h"
#include "base/text.h"
#include "wait/descriptor.h"
#include "wait/poll.h"

#define WORD_BITS ((int)(CHAR_BIT * sizeof(unsigned long)))
#define FDS_ON_STACK 64
#define SET_COUNT 3

static const short asks[SET_COUNT] = {POLLIN, POLLOUT, POLLPRI};
static const short answers[SET_COUNT] = {POLLIN | POLLHUP | POLLERR, POLLOUT | POLLERR, POLLPRI};

struct selection {
	struct undo undo;
	unsigned long *sets[SET_COUNT];
	int limit;
	struct pollfd *fds;
	size_t count;
};

/*
 * Programs pass getdtablesize() with sets of FD_SETSIZE bits, which works because the kernel stops
 * at the size of its own table. Stop where a descriptor can no longer be open.
 */
static int usable_limit(int limit)
{
	char status[1024];

	if (limit <= FD_SETSIZE)
		return limit;
	const char *field =
		strstr(text_file_read("/proc/self/status", status, sizeof(status)), "\nFDSize:");
	long size = field ? strtol(field + strlen("\nFDSize:"), NULL, 10) : limit;
	/* Our own descriptors may be what made the table that large. */
	while (size > FD_SETSIZE && size <= limit &&
	       (own_fd_is((int)size - 1) || sys_fcntl((int)size - 1, F_GETFD, 0) < 0))
		size--;
	return size < limit ? (int)size : limit;
}

static struct selection selection_of(int limit, fd_set *input, fd_set *output, fd_set *urgent)
{
	return (struct selection){
		.sets = {(unsigned long *)input, (unsigned long *)output, (unsigned long *)urgent},
		.limit = limit,
	};
}

/* The lowest descriptor from `fd` on that is in any set, or -1. */
static int next_selected(const struct selection *selection, int fd)
{
	while (fd < selection->limit) {
		unsigned long word = 0;

		for (int set = 0; set < SET_COUNT; set++)
			if (selection->sets[set])
				word |= selection->sets[set][fd / WORD_BITS];
		word >>= fd % WORD_BITS;
		if (word) {
			fd += __builtin_ctzl(word);
			return fd < selection->limit ? fd : -1;
		}
		fd += WORD_BITS - fd % WORD_BITS;
	}
	return -1;
}

bool select_names_ours(int count, fd_set *input, fd_set *output, fd_set *urgent)
{
	struct selection selection = selection_of(count, input, output, urgent);

	/* Past FD_SETSIZE, look only where a descriptor of ours shows that the sets may reach. */
	if (count > FD_SETSIZE) {
		selection.limit = FD_SETSIZE;
		for (int fd = descriptor_next(FD_SETSIZE, NULL); fd >= 0 && fd < count;
		     fd = descriptor_next(fd + 1, NULL))
			selection.limit = fd + 1;
	}
	for (int fd = next_selected(&selection, 0); fd >= 0; fd = next_selected(&selection, fd + 1))
		if (descriptor_peek(fd))
			return true;
	return false;
}

static void describe(const struct selection *selection)
{
	struct pollfd *entry = selection->fds;

	for (int fd = next_selected(selection, 0); fd >= 0; fd = next_selected(selection, fd + 1)) {
		*entry = (struct pollfd){.fd = fd};
		for (int set = 0; set < SET_COUNT; set++)
			if (selection->sets[set] &&
			    selection->sets[set][fd / WORD_BITS] >> fd % WORD_BITS & 1)
				entry->events = (short)(entry->events | asks[set]);
		entry++;
	}
}

static bool satisfies(const struct pollfd *entry, int set)
{
	return entry->events & asks[set] && entry->revents & answers[set];
}

/* Counts the answers. An event that select() ignores is dropped, so that it wakes us only once. */
static int count_answers(const struct selection *selection)
{
	int ready = 0;

	for (size_t i = 0; i < selection->count; i++) {
		struct pollfd *entry = &selection->fds[i];
		int before = ready;

		if (entry->revents & POLLNVAL)
			return -EBADF;
		for (int set = 0; set < SET_COUNT; set++)
			ready += satisfies(entry, set);
		if (entry->revents && ready == before)
			entry->fd = -1;
	}
	return ready;
}

static void write_answers(const struct selection *selection)
{
	size_t words = (size_t)(selection->limit + WORD_BITS - 1) / WORD_BITS;

	for (int set = 0; set < SET_COUNT; set++) {
		if (!selection->sets[set])
			continue;
		memset(selection->sets[set], 0, words * sizeof(unsigned long));
		for (size_t i = 0; i < selection->count; i++) {
			int fd = selection->fds[i].fd;

			if (fd >= 0 && satisfies(&selection->fds[i], set))
				selection->sets[set][fd / WORD_BITS] |= 1UL << fd % WORD_BITS;
		}
	}
}

static int wait_for_answers(const struct selection *selection, uint64_t timeout,
			    const sigset_t *mask)
{
	uint64_t deadline = clock_after(timeout);
	int ready;

	describe(selection);
	while ((ready = poll_wait(selection->fds, selection->count, timeout, mask)) > 0 &&
	       !(ready = count_answers(selection)))
		timeout = clock_until(deadline);
	if (ready >= 0)
		write_answers(selection);
	return ready;
}

static void release(struct undo *undo)
{
	struct selection *selection = container_of(undo, struct selection, undo);

	if (selection->count > FDS_ON_STACK)
		pages_give(selection->fds, selection->count * sizeof(struct pollfd));
}

int select_wait(int count, fd_set *input, fd_set *output, fd_set *urgent, uint64_t timeout,
		const sigset_t *mask)
{
	struct pollfd fds[FDS_ON_STACK];
	struct selection selection = selection_of(usable_limit(count), input, output, urgent);

	if (count < 0)
		return -EINVAL;
	for (int fd = next_selected(&selection, 0); fd >= 0; fd = next_selected(&selection, fd + 1))
		selection.count++;

	if (!guard.depth)
		pthread_testcancel();
	guard_enter();
	selection.fds =
		selection.count > FDS_ON_STACK ? pages_take(selection.count * sizeof(*fds)) : fds;
	undo_push(&selection.undo, release);
	int ready = selection.fds ? wait_for_answers(&selection, timeout, mask) : -ENOMEM;
	undo_pop();
	guard_leave();
	return ready;
}

int select_wait_timeval(int count, fd_set *input, fd_set *output, fd_set *urgent,
			struct timeval *timeout)
{
	if (!timeout)
		return select_wait(count, input, output, urgent, FOREVER, NULL);
	if (timeout->tv_sec < 0 || timeout->tv_usec < 0)
		return -EINVAL;

	uint64_t duration = clock_add(clock_from_timespec((struct timespec){timeout->tv_sec, 0}),
				      size_min((uint64_t)timeout->tv_usec, INT_MAX) * MICROSECOND);
	uint64_t deadline = clock_after(duration);
	int ready = select_wait(count, input, output, urgent, duration, NULL);
	if (duration && deadline != FOREVER) {
		struct timespec left = clock_to_timespec(clock_until(deadline));

		*timeout = (struct timeval){left.tv_sec, left.tv_nsec / (long)MICROSECOND};
	}
	return ready;
}
