#include "transport/budget.h"

#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fork.h"
#include "base/io.h"
#include "base/private_table.h"
#include "base/text.h"

#define ADDRESS_SPACE_SHARE 16
#define MEMORY_SHARE 8
/* Of free address space, we take at most one part in so many. */
#define FREE_SHARE 3
/* Threads start only while at most a quarter of a limit on tasks is used, and plenty are free. */
#define TASK_SHARE 4
#define FEWEST_FREE_TASKS 32
#define QUIET_LANE_MEMORY ((size_t)16 * 1024)
#define CGROUP_ROOT "/sys/fs/cgroup"
#define TEXT_BYTES 4096

/* Relaxed throughout: these are estimates, and guard no data. */
static _Atomic size_t mapped, resident, memory_share = SIZE_MAX;
static _Atomic uint64_t memory_share_expires;

static size_t add(_Atomic size_t *total, size_t bytes)
{
	return atomic_fetch_add_explicit(total, bytes, memory_order_relaxed) + bytes;
}

static size_t limit_on(int resource)
{
	struct rlimit limit = {.rlim_cur = RLIM_INFINITY};

	sys_call(SYS_prlimit64, 0, resource, NULL, &limit);
	return limit.rlim_cur;
}

bool budget_allows_mapping(size_t bytes)
{
	size_t limit = limit_on(RLIMIT_AS);

	if (limit == RLIM_INFINITY)
		return true;
	size_t used = (size_t)text_file_number("/proc/self/statm", 0) * (size_t)getpagesize();
	return used + bytes * FREE_SHARE <= limit;
}

/* A cgroup of this process in one hierarchy: first its own, then each one above it. */
struct group {
	char path[TEXT_BYTES / 4];
	size_t top; /* the length of the hierarchy's mount point */
};

/* Takes version 1's hierarchy for the controller, or else version 2's. True for the first. */
static bool find_group(struct group *group, const char *controller)
{
	char text[TEXT_BYTES / 2], label[32];

	(void)snprintf(label, sizeof(label), ":%s:", controller);
	const char *entry = strstr(text_file_read("/proc/self/cgroup", text, sizeof(text)), label);
	bool is_old = entry;

	/* Version 2's line has no controller's name. */
	entry = is_old ? entry : strstr(text, "::");
	entry = entry ? strchrnul(entry, '/') : "";
	group->top = strlen(CGROUP_ROOT) + (is_old ? strlen(label) - 1 : 0);
	(void)snprintf(group->path, sizeof(group->path), CGROUP_ROOT "%s%s%.*s", is_old ? "/" : "",
		       is_old ? controller : "", (int)strcspn(entry, "\n"), entry);
	return is_old;
}

static bool go_up(struct group *group)
{
	char *last = strrchr(group->path + group->top, '/');

	if (last)
		*last = '\0';
	return last;
}

static char *read_in(const struct group *group, const char *file, char text[TEXT_BYTES])
{
	char path[sizeof(group->path) + NAME_MAX];

	(void)snprintf(path, sizeof(path), "%s/%s", group->path, file);
	return text_file_read(path, text, TEXT_BYTES);
}

/* The number after `label`. "max", and what is not there, read as 0. */
static size_t number_after(const char *text, const char *label)
{
	const char *found = strstr(text, label);

	return found ? strtoul(found + strlen(label), NULL, 10) : 0;
}

static size_t count_processes(const struct group *group, char text[TEXT_BYTES])
{
	size_t count = 0;

	for (const char *c = read_in(group, "cgroup.procs", text); *c; c++)
		count += *c == '\n';
	return count ? count : 1;
}

/*
 * A cgroup's processes cannot see each other's lanes. So each takes an equal part of what the
 * group has free, not counting the files that the kernel caches.
 */
static int find_memory_share(void *unused)
{
	char text[TEXT_BYTES];
	struct group group;
	bool is_old = find_group(&group, "memory");
	size_t processes = count_processes(&group, text);

	(void)unused;
	text_file_read("/proc/meminfo", text, sizeof(text));
	size_t machine = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)getpagesize();
	size_t available = number_after(text, "MemAvailable:") * 1024;
	size_t least = available ? available + resident : machine;

	do {
		size_t limit = number_after(
			read_in(&group, is_old ? "memory.limit_in_bytes" : "memory.max", text), "");

		if (!limit || limit >= machine)
			continue;
		read_in(&group, "memory.stat", text);
		size_t used = number_after(text, is_old ? "total_rss " : "anon ") +
			      number_after(text, is_old ? "total_shmem " : "\nshmem ");
		least = size_min(least, (limit - size_min(limit, used) + resident) / processes);
	} while (go_up(&group));
	memory_share = least / MEMORY_SHARE;
	return 0;
}

static bool tasks_are_spare(size_t used, size_t limit)
{
	return used <= limit / TASK_SHARE && limit - used >= FEWEST_FREE_TASKS;
}

static int add_own_tasks(int proc, const char *name, void *total)
{
	char path[NAME_MAX + sizeof("/task")];
	struct stat tasks = {0};

	(void)snprintf(path, sizeof(path), "%s/task", name);
	/* A folder has two links more than it has folders in it. */
	if (*name <= '9' && sys_call(SYS_newfstatat, proc, path, &tasks, 0) == 0 &&
	    tasks.st_uid == getuid())
		*(size_t *)total += tasks.st_nlink - 2;
	return 0;
}

/* The limit is on all of a user's threads, and does not bind root. */
static bool user_has_spare_tasks(void)
{
	size_t limit = limit_on(RLIMIT_NPROC), used = 0;
	struct sysinfo machine = {0};

	sys_call(SYS_sysinfo, &machine);
	if (!getuid() || tasks_are_spare(machine.procs, limit))
		return true;
	if (tasks_are_spare(0, limit))
		folder_list("/proc", add_own_tasks, &used);
	return tasks_are_spare(used, limit);
}

static bool group_has_spare_tasks(void)
{
	char text[TEXT_BYTES];
	struct group group;

	find_group(&group, "pids");
	do {
		size_t limit = number_after(read_in(&group, "pids.max", text), "");

		if (limit &&
		    !tasks_are_spare(number_after(read_in(&group, "pids.current", text), ""),
				     limit))
			return false;
	} while (go_up(&group));
	return true;
}

bool budget_allows_threads(void)
{
	static _Atomic uint64_t refuses_until;

	if (clock_until(refuses_until))
		return false;
	bool allows = user_has_spare_tasks() && group_has_spare_tasks();
	if (!allows)
		refuses_until = clock_after(SECOND);
	return allows;
}

bool budget_allows_thread(void)
{
	return true;
}

bool budget_is_tight(void)
{
	return limit_on(RLIMIT_AS) != RLIM_INFINITY;
}

bool budget_charge_lane(size_t bytes)
{
	if (!clock_until(memory_share_expires)) {
		memory_share_expires = clock_after(SECOND);
		in_private_table(find_memory_share, NULL);
	}
	size_t total = add(&mapped, bytes);
	return budget_charge_memory(QUIET_LANE_MEMORY) && !budget_exceeds(limit_on(RLIMIT_AS)) &&
	       budget_allows_mapping(total);
}

void budget_refund_lane(size_t bytes)
{
	add(&mapped, -bytes);
	budget_refund_memory(QUIET_LANE_MEMORY);
}

bool budget_exceeds(size_t limit)
{
	return mapped > limit / ADDRESS_SPACE_SHARE;
}

bool budget_charge_memory(size_t bytes)
{
	return add(&resident, bytes) <= memory_share;
}

void budget_refund_memory(size_t bytes)
{
	add(&resident, -bytes);
}

/* No lane's memory is inherited. */
static void forget_in_child(void)
{
	mapped = resident = memory_share_expires = 0;
}

__attribute__((constructor)) static void register_fork_hooks(void)
{
	static const struct fork_hooks hooks = {.child = forget_in_child};

	fork_register(FORK_BUDGET, &hooks);
}
