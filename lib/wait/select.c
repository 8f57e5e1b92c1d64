/* select() as a poll(). The sets are read by word, since programs make them any size. */
#include <dirent.h>
#include <limits.h>
#include <stdalign.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/guard.h"
#include "base/heap.h"
#include "base/own_fd.h"
#include "wait/descriptor.h"
#include "wait/poll.h"

#define WORD_BITS ((int)(CHAR_BIT * sizeof(unsigned long)))
#define FDS_ON_STACK 64
#define SET_COUNT 3

static const short asks[SET_COUNT] = {POLLIN, POLLOUT, POLLPRI};
static const short answers[SET_COUNT] = {POLLIN | POLLHUP | POLLERR, POLLOUT | POLLERR, POLLPRI};

struct selection {
	struct undo undo;
	const struct select_sets *given;
	struct pollfd *fds;
	size_t count;
};

/* The highest of the program's descriptors from FD_SETSIZE on; 0 if none; negative if unknown. */
static long highest_past_set_size(void)
{
	alignas(struct dirent64) char entries[1024] = {0};
	int folder = sys_open("/proc/thread-self/fd", O_RDONLY | O_DIRECTORY, 0);
	long highest = 0, size;

	if (folder < 0)
		return folder;
	/* An entry's offset is its number, after those of "." and "..". */
	sys_call(SYS_lseek, folder, FD_SETSIZE + 2, SEEK_SET);
	while ((size = sys_call(SYS_getdents64, folder, entries, sizeof(entries))) > 0)
		for (const char *at = entries; at < entries + size;) {
			const struct dirent64 *entry = (const struct dirent64 *)at;
			int fd = (int)strtol(entry->d_name, NULL, 10);

			highest = fd == folder || own_fd_is(fd) ? highest : fd;
			at += entry->d_reclen;
		}
	sys_close(folder);
	return highest;
}

/*
 * Programs pass getdtablesize() with sets of FD_SETSIZE bits, which works because the kernel stops
 * at the size of its table, a power of two. Our own descriptors make that table larger.
 */
int select_usable_count(int count)
{
	if (count <= FD_SETSIZE || (!own_fd_is(count - 1) && sys_fcntl(count - 1, F_GETFD, 0) >= 0))
		return count;
	long highest = highest_past_set_size(), size = FD_SETSIZE;
	while (size <= highest)
		size *= 2;
	return highest < 0 || size > count ? count : (int)size;
}

static unsigned long *words_of(const struct select_sets *given, int set)
{
	return (unsigned long *)given->sets[set];
}

/* The lowest descriptor from `fd` on that is in any set, or -1. */
static int next_selected(const struct select_sets *given, int fd)
{
	for (; fd < given->count; fd += WORD_BITS - fd % WORD_BITS) {
		unsigned long word = 0;

		for (int set = 0; set < SET_COUNT; set++)
			if (given->sets[set])
				word |= words_of(given, set)[fd / WORD_BITS];
		word >>= fd % WORD_BITS;
		if (word) {
			fd += __builtin_ctzl(word);
			return fd < given->count ? fd : -1;
		}
	}
	return -1;
}

static bool can_write_sets(const struct select_sets *given, unsigned limit)
{
	for (int set = 0; set < SET_COUNT; set++)
		if (given->sets[set] && !io_can_access(given->sets[set], (limit + 7) / 8, true))
			return false;
	return true;
}

static ALWAYS_INLINE bool has_one_of_ours(const unsigned long *words, unsigned limit)
{
	if (!words || !io_can_access(words, (limit + 7) / 8, false))
		return false;
	for (unsigned first = 0; first < limit; first += WORD_BITS)
		for (unsigned long word = *words++; word; word &= word - 1) {
			unsigned fd = first + (unsigned)__builtin_ctzl(word);

			if (fd < limit && descriptor_peek((int)fd))
				return true;
		}
	return false;
}

bool select_names_ours(const struct select_sets *given)
{
	/* Nothing of ours lies beyond, and the sets may be shorter than their count. */
	unsigned limit = (unsigned)size_min((size_t)given->count, (size_t)descriptor_highest + 1);

	return given->count > 0 &&
	       (has_one_of_ours(words_of(given, 0), limit) ||
		has_one_of_ours(words_of(given, 1), limit) ||
		has_one_of_ours(words_of(given, 2), limit)) &&
	       can_write_sets(given, limit);
}

static void describe(const struct select_sets *given, struct pollfd *entry)
{
	for (int fd = -1; (fd = next_selected(given, fd + 1)) >= 0; entry++) {
		*entry = (struct pollfd){.fd = fd};
		for (int set = 0; set < SET_COUNT; set++)
			if (given->sets[set] &&
			    words_of(given, set)[fd / WORD_BITS] >> fd % WORD_BITS & 1)
				entry->events = (short)(entry->events | asks[set]);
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
	size_t length = (size_t)(selection->given->count + WORD_BITS - 1) / WORD_BITS;

	for (int set = 0; set < SET_COUNT; set++) {
		unsigned long *words = words_of(selection->given, set);

		if (!words)
			continue;
		memset(words, 0, length * sizeof(*words));
		for (size_t i = 0; i < selection->count; i++) {
			int fd = selection->fds[i].fd;

			if (fd >= 0 && satisfies(&selection->fds[i], set))
				words[fd / WORD_BITS] |= 1UL << fd % WORD_BITS;
		}
	}
}

static bool was_plain(const struct plain_call *plain)
{
	return plain && plain->was_made;
}

static int wait_for_answers(const struct selection *selection, struct poll_terms terms)
{
	uint64_t deadline = clock_after(terms.timeout);
	int ready;

	describe(selection->given, selection->fds);
	while ((ready = poll_on_terms(selection->fds, selection->count, terms)) > 0 &&
	       !was_plain(terms.plain) && !(ready = count_answers(selection))) {
		terms.timeout = clock_until(deadline);
		terms.plain = NULL;
	}
	if (ready >= 0 && !was_plain(terms.plain))
		write_answers(selection);
	return ready;
}

static void release(struct undo *undo)
{
	struct selection *selection = container_of(undo, struct selection, undo);

	if (selection->count > FDS_ON_STACK)
		heap_give(selection->fds);
}

int select_on_terms(const struct select_sets *sets, struct poll_terms terms)
{
	struct pollfd fds[FDS_ON_STACK];
	struct selection selection = {.given = sets};

	if (sets->count < 0)
		return -EINVAL;
	for (int fd = -1; (fd = next_selected(sets, fd + 1)) >= 0;)
		selection.count++;

	guard_test_cancellation();
	guard_enter();
	selection.fds =
		selection.count > FDS_ON_STACK ? heap_take(selection.count * sizeof(*fds)) : fds;
	undo_push(&selection.undo, release);
	int ready = selection.fds ? wait_for_answers(&selection, terms) : -ENOMEM;
	undo_pop();
	guard_leave();
	return ready;
}

int select_by_timeval(const struct select_sets *sets, struct timeval *timeout,
		      struct plain_call *plain)
{
	if (!timeout)
		return select_on_terms(sets, (struct poll_terms){FOREVER, NULL, plain});
	if (timeout->tv_sec < 0 || timeout->tv_usec < 0)
		return -EINVAL;

	uint64_t duration = clock_add(clock_from_timespec((struct timespec){timeout->tv_sec, 0}),
				      size_min((uint64_t)timeout->tv_usec, INT_MAX) * MICROSECOND);
	uint64_t deadline = clock_after(duration);
	int ready = select_on_terms(sets, (struct poll_terms){duration, NULL, plain});
	if (duration && deadline != FOREVER && !was_plain(plain)) {
		struct timespec left = clock_to_timespec(clock_until(deadline));

		*timeout = (struct timeval){left.tv_sec, left.tv_nsec / (long)MICROSECOND};
	}
	return ready;
}
