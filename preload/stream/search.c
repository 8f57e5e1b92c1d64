#include "stream/search.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fork.h"
#include "base/heap.h"
#include "base/io.h"
#include "base/text.h"

/* Searching takes at most one part in this many of the time. */
#define SEARCH_SHARE 50

/* The fields of /proc/PID/stat, counted from the one after the name. */
#define PARENT_FIELD 1
#define START_FIELD 19

#define LONGEST_ANCESTRY 64
#define PATH_BYTES 64
#define SOCKET_LINK "socket:["

/* The process in which the count was made, above the count: a forked child starts from none. */
static _Atomic uint64_t spawns;
static _Atomic uint64_t spawning_since;

/* The last search, which answers for every socket with the same suspects. Service thread only. */
static struct search {
	struct suspects of;
	pid_t made_in;
	uint64_t began, next_allowed;
	bool is_incomplete; /* something that may be a holder cannot be looked into */
	uint64_t *inodes;   /* a hash set, at most half full, in which 0 is a free place */
	size_t count, capacity;
} search;

struct process {
	pid_t id, parent;
	uint64_t started; /* on the boot clock, rounded up to the kernel's tick */
};

static const char *path_of(char path[PATH_BYTES], pid_t id, const char *name)
{
	(void)snprintf(path, PATH_BYTES, "/proc/%d/%s", id, name);
	return path;
}

/* False if it has gone, or is hidden. */
static bool read_process(struct process *process, pid_t id)
{
	char path[PATH_BYTES], text[1024];
	const char *field =
		strrchr(text_file_read(path_of(path, id, "stat"), text, sizeof(text)), ')');
	uint64_t tick = SECOND / (uint64_t)sysconf(_SC_CLK_TCK);

	*process = (struct process){.id = id};
	for (int i = 0; field && i <= START_FIELD; i++) {
		field = strchr(field + 1, ' ');
		if (field && i == PARENT_FIELD)
			process->parent = (pid_t)strtol(field, NULL, 10);
	}
	if (field)
		process->started = (strtoull(field, NULL, 10) + 1) * tick;
	return field;
}

struct suspects suspects_from_now(void)
{
	struct suspects suspects = {.since = clock_read(CLOCK_BOOTTIME), .latest = clock_now()};
	struct process self;

	/* The child of vfork() is itself a suspect, and may have taken long to get here. */
	if (fork_memory_is_borrowed())
		suspects.since = read_process(&self, getpid()) ? self.started : 0;
	return suspects;
}

void suspects_merge(struct suspects *suspects, struct suspects more)
{
	/* A later forker was itself made by the earlier fork. */
	if (more.forker && (!suspects->forker || more.since < suspects->since))
		suspects->forker = more.forker;
	suspects->since = size_min(suspects->since, more.since);
	suspects->latest = clock_now();
}

static uint64_t no_spawns(void)
{
	return (uint64_t)fork_memory_owner() << 32;
}

bool spawn_is_under_way(void)
{
	uint64_t word = spawns;

	return word >> 32 == no_spawns() >> 32 && word != no_spawns();
}

void spawn_begin(void)
{
	uint64_t word = spawns;

	if (!spawn_is_under_way()) {
		spawning_since = clock_read(CLOCK_BOOTTIME);
		atomic_compare_exchange_strong(&spawns, &word, no_spawns());
	}
	spawns++;
}

void spawn_end(void)
{
	spawns--;
}

struct suspects suspects_of_spawns(void)
{
	return (struct suspects){.since = spawning_since, .latest = clock_now()};
}

struct suspects suspects_of_fork(void)
{
	return (struct suspects){spawning_since, fork_memory_owner(), clock_now()};
}

static bool is_ancestor_of_ours(pid_t id)
{
	struct process process = {.parent = fork_memory_owner()};

	for (int i = 0; i < LONGEST_ANCESTRY && read_process(&process, process.parent); i++)
		if (process.parent == id)
			return true;
	return false;
}

static bool is_in_our_cgroup(pid_t id)
{
	char path[PATH_BYTES], theirs[1024], ours[1024];

	return strcmp(text_file_read(path_of(path, id, "cgroup"), theirs, sizeof(theirs)),
		      text_file_read("/proc/self/cgroup", ours, sizeof(ours))) == 0;
}

/* A descendant of ours leads back to us, or as an orphan to an ancestor that has adopted it. */
static bool may_be_related(struct process process)
{
	pid_t id = process.id;

	for (int i = 0; i < LONGEST_ANCESTRY; i++) {
		if (process.id == fork_memory_owner() || process.id == search.of.forker)
			return true;
		if (process.started < search.of.since)
			return is_ancestor_of_ours(process.id) && is_in_our_cgroup(id);
		if (!process.parent)
			return false;
		if (!read_process(&process, process.parent))
			break;
	}
	return true;
}

static uint64_t *place_of(uint64_t inode)
{
	size_t at = inode % search.capacity;

	while (search.inodes[at] && search.inodes[at] != inode)
		at = (at + 1) % search.capacity;
	return &search.inodes[at];
}

static bool grow_set(void)
{
	const struct search old = search;
	uint64_t *inodes = heap_take((4 * old.capacity + 127) * sizeof(*inodes));

	if (!inodes)
		return false;
	search.inodes = inodes;
	search.capacity = 4 * old.capacity + 127;
	for (size_t i = 0; i < old.capacity; i++)
		if (old.inodes[i])
			*place_of(old.inodes[i]) = old.inodes[i];
	heap_give(old.inodes);
	return true;
}

static int note_descriptor(int folder, const char *name, void *unused)
{
	char link[PATH_BYTES] = {0};
	long length = sys_call(SYS_readlinkat, folder, name, link, sizeof(link) - 1);

	(void)unused;
	if (strncmp(link, SOCKET_LINK, strlen(SOCKET_LINK)) != 0)
		return length == -EACCES || length == -EPERM ? (int)length : 0;
	if (2 * search.count >= search.capacity && !grow_set())
		return -ENOMEM;

	uint64_t inode = strtoull(link + strlen(SOCKET_LINK), NULL, 10), *place = place_of(inode);

	search.count += !*place;
	*place = inode;
	return 0;
}

/* Returns whether that ends the search. */
static int search_process(int folder, const char *name, void *unused)
{
	pid_t id = (pid_t)strtol(name, NULL, 10);
	struct process process;
	char path[PATH_BYTES];

	(void)folder;
	(void)unused;
	if (id <= 0 || id == fork_memory_owner() || !read_process(&process, id) ||
	    (process.started < search.of.since && id != search.of.forker))
		return false;

	int error = folder_list(path_of(path, id, "fd"), note_descriptor, NULL);

	return error && error != -ENOENT && error != -ESRCH && may_be_related(process);
}

/* Another namespace's /proc shows other processes, and one with `hidepid` hides even the first. */
static bool proc_shows_all(void)
{
	return text_file_number("/proc/self/stat", 0) == fork_memory_owner() &&
	       text_file_number("/proc/1/stat", 0) == 1;
}

static bool search_covers(const struct suspects *suspects)
{
	return search.made_in == fork_memory_owner() && search.began > suspects->latest &&
	       search.of.since <= suspects->since &&
	       (!suspects->forker || suspects->forker == search.of.forker ||
		suspects->forker == fork_memory_owner());
}

static bool search_has_found(uint64_t inode)
{
	return search.is_incomplete || (search.count && *place_of(inode));
}

bool suspects_may_hold(const struct suspects *suspects, uint64_t inode)
{
	if (search_covers(suspects) && !search_has_found(inode))
		return false;

	uint64_t began = clock_now(), before = clock_of_thread();

	if (spawn_is_under_way() || began < search.next_allowed)
		return true;
	heap_give(search.inodes);
	search = (struct search){.of = *suspects, .made_in = fork_memory_owner(), .began = began};
	/* The list is in order of number and read as we go, so a child made meanwhile is met. */
	search.is_incomplete = !proc_shows_all() || folder_list("/proc", search_process, NULL);
	search.next_allowed = clock_next_turn(before, SEARCH_SHARE);
	return search_has_found(inode);
}
