#include "transport/budget.h"

#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fork.h"
#include "base/io.h"
#include "base/text.h"

#define MIB ((size_t)1024 * 1024)
#define ADDRESS_SPACE_SHARE 16
#define MEMORY_SHARE 8
/* A stack and glibc's arena. Under a limit, they may take a quarter of what is free. */
#define THREAD_ADDRESS_SPACE (72 * MIB)
#define FREE_SHARE 4
#define QUIET_LANE_MEMORY ((size_t)16 * 1024)
#define CGROUP_ROOT "/sys/fs/cgroup"

/* Relaxed throughout: these are estimates, and guard no data. */
static _Atomic size_t mapped, resident, memory_limit = SIZE_MAX;
static _Atomic uint64_t memory_limit_expires;

static size_t add(_Atomic size_t *total, size_t bytes)
{
	return atomic_fetch_add_explicit(total, bytes, memory_order_relaxed) + bytes;
}

static size_t address_space_limit(void)
{
	struct rlimit limit = {.rlim_cur = RLIM_INFINITY};

	sys_call(SYS_prlimit64, 0, RLIMIT_AS, NULL, &limit);
	return limit.rlim_cur;
}

static bool address_space_spares(size_t limit, size_t bytes)
{
	if (limit == RLIM_INFINITY)
		return true;
	size_t used = (size_t)text_file_number("/proc/self/statm", 0) * (size_t)getpagesize();
	return used + bytes * FREE_SHARE <= limit;
}

/* The least limit of the group and of those above it. "max" reads as no number. */
static size_t least_limit(const char *groups, const char *entry, const char *top, const char *file)
{
	const char *group = strstr(groups, entry);
	size_t least = LONG_MAX;
	char path[PATH_MAX];

	if (!group)
		return least;
	group += strlen(entry);
	for (const char *end = strchrnul(group, '\n'); end;
	     end = memrchr(group, '/', (size_t)(end - group))) {
		(void)snprintf(path, sizeof(path), "%s%.*s/%s", top, (int)(end - group), group,
			       file);
		least = size_min(least, (size_t)text_file_number(path, LONG_MAX));
	}
	return least;
}

static void read_memory_limit(void)
{
	char groups[2048];

	if (clock_until(memory_limit_expires))
		return;
	memory_limit_expires = clock_after(SECOND);
	text_file_read("/proc/self/cgroup", groups, sizeof(groups));
	size_t of_groups = size_min(
		least_limit(groups, "0::", CGROUP_ROOT, "memory.max"),
		least_limit(groups, ":memory:", CGROUP_ROOT "/memory", "memory.limit_in_bytes"));
	memory_limit = size_min(of_groups, (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)getpagesize());
}

bool budget_allows_thread(void)
{
	return mapped || address_space_spares(address_space_limit(), THREAD_ADDRESS_SPACE);
}

bool budget_is_tight(void)
{
	return address_space_limit() != RLIM_INFINITY;
}

bool budget_charge_lane(size_t bytes)
{
	size_t limit = address_space_limit();

	read_memory_limit();
	size_t total = add(&mapped, bytes);
	return budget_charge_memory(QUIET_LANE_MEMORY) && total <= limit / ADDRESS_SPACE_SHARE &&
	       address_space_spares(limit, total);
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
	return add(&resident, bytes) <= memory_limit / MEMORY_SHARE;
}

void budget_refund_memory(size_t bytes)
{
	add(&resident, -bytes);
}

/* No lane's memory is inherited. */
static void forget_in_child(void)
{
	mapped = resident = 0;
}

__attribute__((constructor)) static void register_fork_hooks(void)
{
	static const struct fork_hooks hooks = {.child = forget_in_child};

	fork_register(FORK_BUDGET, &hooks);
}
