/* The shares of a cgroup's limits, with its files written by the test. */
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <unistd.h>

#include "support/suite.h"
#include "transport/budget.h"

#define ROOT "/sys/fs/cgroup/"
#define MIB ((size_t)1024 * 1024)

static void write_file(const char *path, const char *text)
{
	int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);

	ck_assert_int_eq(write(fd, text, strlen(text)), (ssize_t)strlen(text));
	close(fd);
}

static void hide_real_groups(void)
{
	char map[32];

	(void)snprintf(map, sizeof(map), "0 %d 1", geteuid());
	if (unshare(CLONE_NEWNS)) {
		char groups[32];

		(void)snprintf(groups, sizeof(groups), "0 %d 1", getegid());
		ck_assert_int_eq(unshare(CLONE_NEWNS | CLONE_NEWUSER), 0);
		write_file("/proc/self/uid_map", map);
		write_file("/proc/self/setgroups", "deny");
		write_file("/proc/self/gid_map", groups);
	}
	ck_assert_int_eq(mount("none", "/", NULL, MS_REC | MS_PRIVATE, NULL), 0);
	ck_assert_int_eq(mount("none", ROOT, "tmpfs", 0, NULL), 0);
}

static const struct {
	const char *processes, *usage;
	size_t mebibytes;
} shares[] = {
	{"1\n", "anon 0\nfile 268435456\nshmem 0\n", 32},
	{"1\n2\n3\n4\n5\n6\n7\n8\n9\n10\n11\n12\n13\n14\n15\n16\n", "", 2},
	{"1\n2\n", "anon 67108864\nfile 0\nshmem 67108864\n", 8},
	{"1\n", "anon 300000000\n", 0},
};

START_TEST(processes_divide_a_share_of_what_is_free)
{
	size_t taken = 0;

	write_file(ROOT "memory.max", "268435456\n");
	write_file(ROOT "memory.stat", shares[_i].usage);
	write_file(ROOT "cgroup.procs", shares[_i].processes);
	ck_assert_int_eq(budget_charge_lane(MIB), shares[_i].mebibytes > 0);
	budget_refund_lane(MIB);
	while (budget_charge_memory(MIB))
		taken++;
	ck_assert_uint_eq(taken, shares[_i].mebibytes);
}
END_TEST

static const struct {
	const char *limit, *used;
	bool is_spare;
} tasks[] = {
	{"max\n", "5000\n", true},
	{"100\n", "25\n", true},
	{"100\n", "26\n", false},
	{"20\n", "1\n", false},
};

START_TEST(threads_take_only_spare_tasks)
{
	write_file(ROOT "pids.max", tasks[_i].limit);
	write_file(ROOT "pids.current", tasks[_i].used);
	ck_assert_int_eq(budget_allows_threads(), tasks[_i].is_spare);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("budget");
	TCase *cases = tcase_create("budget");

	tcase_add_checked_fixture(cases, hide_real_groups, NULL);
	tcase_add_loop_test(cases, processes_divide_a_share_of_what_is_free, 0,
			    sizeof(shares) / sizeof(*shares));
	tcase_add_loop_test(cases, threads_take_only_spare_tasks, 0,
			    sizeof(tasks) / sizeof(*tasks));
	suite_add_tcase(suite, cases);
	return suite;
}
