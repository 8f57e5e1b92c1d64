#include "stream/heirs.h"

#include <dirent.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fork.h"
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

/* The last search, which answers for every socket that had no other heirs. Service thread only. */
static struct search {
	struct heirs of;
	pid_t made_in;
	uint64_t began, next_allowed;
	bool is_blind; /* something that may be an heir cannot be looked into */
	uint64_t *inodes;
	size_t count, capacity;
} search;

struct process {
	pid_t id, parent;
	uint64_t started; /* on the boot clock, rounded up to the kernel's tick */
};

struct heirs heirs_from_now(void)
{
	struct timespec now = {0};

	clock_gettime(CLOCK_BOOTTIME, &now);
	return (struct heirs){.since = clock_from_timespec(now), .latest = clock_now()};
}

void heirs_merge(struct heirs *heirs, const struct heirs *more)
{
	/* A later forker is itself an heir of the earlier fork. */
	if (more->forker && (!heirs->forker || more->since < heirs->since))
		heirs->forker = more->forker;
	heirs->since = size_min(heirs->since, more->since);
	heirs->latest = clock_now();
}

static uint64_t no_spawns(void)
{
	return (uint64_t)fork_memory_owner() << 32;
}

bool heirs_are_being_made(void)
{
	uint64_t word = spawns;

	return word >> 32 == no_spawns() >> 32 && word != no_spawns();
}

void heirs_begin_spawn(void)
{
	uint64_t word = spawns;

	if (!heirs_are_being_made()) {
		spawning_since = heirs_from_now().since;
		atomic_compare_exchange_strong(&spawns, &word, no_spawns());
	}
	spawns++;
}

void heirs_end_spawn(void)
{
	spawns--;
}

struct heirs heirs_of_spawns_under_way(void)
{
	return (struct heirs){.since = spawning_since, .latest = clock_now()};
}

static const char *path_of(char path[PATH_BYTES], pid_t id, const char *name)
{
	(void)snprintf(path, PATH_BYTES, "/proc/%d/%s", id, name);
	return path;
}

/* False if it has gone. */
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

static void add_inode(uint64_t inode)
{
	if (search.count == search.capacity) {
		size_t capacity = 2 * search.capacity + 64;
		uint64_t *inodes = reallocarray(search.inodes, capacity, sizeof(*inodes));

		search.is_blind |= !inodes;
		if (!inodes)
			return;
		search.inodes = inodes;
		search.capacity = capacity;
	}
	search.inodes[search.count++] = inode;
}

/* False if its descriptors cannot be seen. */
static bool list_sockets(pid_t id)
{
	char path[PATH_BYTES], link[PATH_BYTES];
	DIR *folder = opendir(path_of(path, id, "fd"));
	bool is_seen = folder || errno == ENOENT || errno == ESRCH;

	for (const struct dirent *entry; folder && (entry = readdir(folder));) {
		long length = sys_call(SYS_readlinkat, dirfd(folder), entry->d_name, link,
				       sizeof(link) - 1);

		is_seen &= length != -EACCES && length != -EPERM;
		link[length > 0 ? length : 0] = '\0';
		if (strncmp(link, SOCKET_LINK, strlen(SOCKET_LINK)) == 0)
			add_inode(strtoull(link + strlen(SOCKET_LINK), NULL, 10));
	}
	if (folder)
		closedir(folder);
	return is_seen;
}

static int compare_inodes(const void *a, const void *b)
{
	uint64_t first = *(const uint64_t *)a, second = *(const uint64_t *)b;

	return (first > second) - (first < second);
}

/* Another namespace's /proc would show other processes, under other numbers. */
static bool proc_is_ours(void)
{
	return text_file_number("/proc/self/stat", 0) == fork_memory_owner();
}

/* The list is in order of number and read as we go, so a child made meanwhile is met later. */
static void search_processes(void)
{
	DIR *all = proc_is_ours() ? opendir("/proc") : NULL;
	struct process process;

	search.is_blind = !all;
	search.count = 0;
	for (const struct dirent *entry; !search.is_blind && (entry = readdir(all));) {
		pid_t id = (pid_t)strtol(entry->d_name, NULL, 10);

		if (id > 0 && id != fork_memory_owner() && read_process(&process, id) &&
		    (process.started >= search.of.since || id == search.of.forker) &&
		    !list_sockets(id) && may_be_related(process))
			search.is_blind = true;
	}
	if (all)
		closedir(all);
	if (search.count)
		qsort(search.inodes, search.count, sizeof(*search.inodes), compare_inodes);
}

static bool search_covers(const struct heirs *heirs)
{
	return search.made_in == fork_memory_owner() && search.began > heirs->latest &&
	       search.of.since <= heirs->since &&
	       (!heirs->forker || heirs->forker == search.of.forker ||
		heirs->forker == fork_memory_owner());
}

static bool search_has_found(uint64_t inode)
{
	return search.is_blind || (search.count && bsearch(&inode, search.inodes, search.count,
							   sizeof(inode), compare_inodes));
}

bool heirs_may_hold(const struct heirs *heirs, uint64_t inode)
{
	if (search_covers(heirs) && !search_has_found(inode))
		return false;
	uint64_t began = clock_now();
	if (heirs_are_being_made() || began < search.next_allowed)
		return true;

	uint64_t before = clock_of_thread();
	search.of = *heirs;
	search.made_in = fork_memory_owner();
	search.began = began;
	search_processes();
	search.next_allowed = clock_after((clock_of_thread() - before) * SEARCH_SHARE);
	return search_has_found(inode);
}
