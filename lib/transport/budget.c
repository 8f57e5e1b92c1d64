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

/* In version 1's hierarchy for the controller, or with "" in version 2's. False if there is none.
 */
static bool find_group(struct group *group, const char *controller)
{
	char text[TEXT_BYTES / 2], label[32];

	(void)snprintf(label, sizeof(label), ":%s:", controller);
	const char *entry = strstr(text_file_read("/proc/self/cgroup", text, sizeof(text)), label);

	if (!entry)
		return false;
	entry += strlen(label);
	group->top = (size_t)snprintf(group->path, sizeof(group->path), CGROUP_ROOT "%s%s",
				      *controller ? "/" : "", controller);
	(void)snprintf(group->path + group->top, sizeof(group->path) - group->top, "%.*s",
		       (int)strcspn(entry, "\n"), entry);
	return true;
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

static size_t count_lines(const char *text)
{
	size_t count = 0;

	for (; *text; text++)
		count += *text == '\n';
	return count;
}

/*
 * A cgroup's processes cannot see each other's lanes. So each takes an equal part of what the
 * group has free, not counting the files that the kernel caches.
 */
static size_t part_of_group(bool is_old, size_t machine)
{
	size_t least = SIZE_MAX, processes = 0;
	char text[TEXT_BYTES];
	struct group group;

	for (bool exists = find_group(&group, is_old ? "memory" : ""); exists;
	     exists = go_up(&group)) {
		size_t limit = number_after(
			read_in(&group, is_old ? "memory.limit_in_bytes" : "memory.max", text), "");

		/* Without a cgroup namespace, a container has its own group's files at the top. */
		if (!processes)
			processes = count_lines(read_in(&group, "cgroup.procs", text));
		if (!limit || limit >= machine)
			continue;
		read_in(&group, "memory.stat", text);
		size_t used = number_after(text, is_old ? "total_rss " : "anon ") +
			      number_after(text, is_old ? "total_shmem " : "\nshmem ");
		size_t free_bytes = limit - size_min(limit, used) + resident;
		least = size_min(least, free_bytes / (processes ? processes : 1));
	}
	return least;
}

static int find_memory_share(void *unused)
{
	char text[TEXT_BYTES];
	size_t machine = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)getpagesize();
	size_t available =
		number_after(text_file_read("/proc/meminfo", text, sizeof(text)), "MemAvailable:") *
		1024;
	size_t of_groups = size_min(part_of_group(false, machine), part_of_group(true, machine));

	(void)unused;
	memory_share =
		size_min(of_groups, available ? available + resident : machine) / MEMORY_SHARE;
	return 0;
}

static bool tasks_are_spare(size_t used, size_t limit)
{
	return used <= limit / TASK_SHARE && limit - used >= BUDGET_FREE_TASKS;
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

static bool group_has_spare_tasks(const char *controller)
{
	char text[TEXT_BYTES];
	struct group group;

	for (bool exists = find_group(&group, controller); exists; exists = go_up(&group)) {
		size_t limit = number_after(read_in(&group, "pids.max", text), "");

		if (limit &&
		    !tasks_are_spare(number_after(read_in(&group, "pids.current", text), ""),
				     limit))
			return false;
	}
	return true;
}

bool budget_allows_threads(void)
{
	static _Atomic uint64_t refuses_until;

	if (clock_until(refuses_until))
		return false;
	bool allows = user_has_spare_tasks() && group_has_spare_tasks("") &&
		      group_has_spare_tasks("pids");
	if (!allows)
		refuses_until = clock_after(SECOND);
	return allows;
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
	fork_register(FORK_BUDGET, (struct fork_hooks){.child = forget_in_child});
}
