/* Our threads take no number, right, priority or room on which the program counts. */
#include <dirent.h>
#include <linux/capability.h>
#include <sched.h>
#include <sys/fsuid.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "behaviour/common.h"

#define STRANGER 54321
#define NOBODY 65534

static void read_file(const char *path, char *text, size_t size)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC);
	ssize_t length = read(fd, text, size - 1);

	text[length > 0 ? length : 0] = '\0';
	close(fd);
}

/* Returns how many of ours there are. */
static int for_our_threads(void (*check)(pid_t thread))
{
	DIR *folder = opendir("/proc/self/task");
	int count = 0;

	expect_true(folder);
	for (struct dirent *entry; folder && (entry = readdir(folder));) {
		char path[sizeof(entry->d_name) + 32], name[32];

		(void)snprintf(path, sizeof(path), "/proc/self/task/%s/comm", entry->d_name);
		read_file(path, name, sizeof(name));
		if (strncmp(name, "rspreload", strlen("rspreload")) != 0)
			continue;
		count++;
		if (check)
			check((pid_t)strtol(entry->d_name, NULL, 10));
	}
	if (folder)
		closedir(folder);
	return count;
}

/* Numbers. */

static void reuse_number(int null, int slot, bool by_dup2)
{
	struct stat file;

	expect(close(slot), 0);
	pair_is_on_lane(&pair);
	expect(by_dup2 ? dup2(null, slot) : open("/dev/null", O_WRONLY | O_CLOEXEC), slot);
	pair_is_on_lane(&pair);
	expect(fstat(slot, &file), 0);
	expect_true(S_ISCHR(file.st_mode));
}

START_TEST(a_free_number_stays_free_while_connections_pair)
{
	int null = open("/dev/null", O_WRONLY | O_CLOEXEC), slot = dup(null);

	for (int connection = 0; connection < (verbs_expected() ? 3 : 20); connection++) {
		int64_t deadline = now_ms() + 6 * (int64_t)PATIENCE_MS;

		pair_connect(&pair);
		do {
			for (int i = 0; i < 20; i++)
				reuse_number(null, slot, !_i);
			expect_true(now_ms() < deadline);
		} while (pair_is_on_lane(&pair) != lanes_expected());
		pair_close(&pair);
	}
}
END_TEST

/* Rights. An ordinary user is refused most of these, and the threads must then agree as well. */

static void copy_rights(pid_t thread, char *rights, size_t size)
{
	static const char *const labels[] = {"\nUid:",	  "\nGid:",    "\nGroups:",    "\nCapPrm:",
					     "\nCapEff:", "\nCapBnd:", "\nNoNewPrivs:"};
	char path[64], status[4096];
	size_t used = 0;

	(void)snprintf(path, sizeof(path), "/proc/self/task/%d/status", thread);
	read_file(path, status, sizeof(status));
	for (int i = 0; i < COUNT(labels); i++) {
		const char *line = strstr(status, labels[i]);

		expect_true(line);
		if (line)
			used += (size_t)snprintf(rights + used, size - used, "%.*s",
						 (int)strcspn(line + 1, "\n") + 1, line);
	}
}

static void expect_our_rights(pid_t thread)
{
	char programs[1024], ours[1024];

	copy_rights(gettid(), programs, sizeof(programs));
	copy_rights(thread, ours, sizeof(ours));
	ck_assert_str_eq(ours, programs);
}

int capset(cap_user_header_t header, cap_user_data_t data);

static struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
static struct __user_cap_data_struct only_setgid[2] = {{1 << CAP_SETGID, 1 << CAP_SETGID, 0}};

static void as_setpriv_does(void)
{
	prctl(PR_SET_KEEPCAPS, 1, 0, 0, 0);
	(void)!setresuid(NOBODY, NOBODY, NOBODY);
	capset(&header, only_setgid);
	(void)!setresgid(NOBODY, NOBODY, NOBODY);
}

static void by_capset(void)
{
	capset(&header, only_setgid);
}

static void by_raw_capset(void)
{
	syscall(SYS_capset, &header, only_setgid);
}

static void by_bounding_set(void)
{
	prctl(PR_CAPBSET_DROP, CAP_SYS_ADMIN, 0, 0, 0);
}

static void by_no_new_privileges(void)
{
	prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
}

static void by_setfsuid(void)
{
	setfsuid(NOBODY);
}

static void by_raw_setresuid(void)
{
	syscall(SYS_setresuid, NOBODY, NOBODY, NOBODY);
}

static void by_setuid(void)
{
	(void)!setuid(NOBODY);
}

static void (*const changes[])(void) = {
	as_setpriv_does,      by_capset,   by_raw_capset,    by_bounding_set,
	by_no_new_privileges, by_setfsuid, by_raw_setresuid, by_setuid,
};

START_TEST(our_threads_keep_no_right_and_the_lane_returns)
{
	pair_open(&pair);
	changes[_i]();
	for_our_threads(expect_our_rights);
	pair_reach_lane(&pair);
	expect(for_our_threads(expect_our_rights) > 0, lanes_expected());
}
END_TEST

/* Room and priority. */

static void expect_usual_policy(pid_t thread)
{
	expect(sched_getscheduler(thread), SCHED_OTHER);
}

START_TEST(our_threads_have_the_usual_policy)
{
	/* The second is for those who may not have the first. */
	if (sched_setscheduler(0, _i ? SCHED_IDLE : SCHED_RR,
			       &(struct sched_param){.sched_priority = !_i}) ||
	    geteuid())
		expect(sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0}), 0);
	pair_connect(&pair);
	for (int i = 0; i < 1000 && !for_our_threads(NULL); i++)
		pair_is_on_lane(&pair);
	expect(sched_setscheduler(0, SCHED_OTHER, &(struct sched_param){0}), 0);
	pair_reach_lane(&pair);
	expect(for_our_threads(expect_usual_policy) > 0, lanes_expected());
}
END_TEST

/* Dovecot's usual limit, and the stacks that a large RLIMIT_STACK gives. */
START_TEST(a_lane_fits_into_a_small_address_space)
{
	size_t before = address_space(), limit = before + 234 * MIB;
	pthread_attr_t usual;

	pthread_attr_init(&usual);
	pthread_attr_setstacksize(&usual, 128 * MIB);
	expect(pthread_setattr_default_np(&usual), 0);
	expect(setrlimit(RLIMIT_AS, &(struct rlimit){limit, limit}), 0);
	pair_open(&pair);
	expect_true(address_space() - before < (verbs_expected() ? 40 : 8) * MIB);
}
END_TEST

/* In the second row, our threads are running as the limit is set. */
START_TEST(no_thread_starts_under_a_low_limit_on_processes)
{
	/* The limit does not bind root. */
	expect_true(geteuid() || setuid(STRANGER) == 0);
	if (_i)
		pair_open(&pair);
	expect(setrlimit(RLIMIT_NPROC, &(struct rlimit){10, 10}), 0);
	pair_connect(&pair);
	for (int i = 0; i < 100; i++, usleep(1000))
		expect(pair_is_on_lane(&pair), false);
	expect(for_our_threads(NULL), 0);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("threads");

	/* libibverbs opens a device in the program's table, so on verbs only dup2() is safe. */
	add_table(suite, "numbers", a_free_number_stays_free_while_connections_pair,
		  verbs_expected() ? 1 : 2, 1);
	add_table(suite, "rights", our_threads_keep_no_right_and_the_lane_returns, COUNT(changes),
		  8);
	add_table(suite, "policy", our_threads_have_the_usual_policy, 2, 2);
	add_table(suite, "tasks", no_thread_starts_under_a_low_limit_on_processes, 2, 2);
#ifndef __SANITIZE_ADDRESS__
	add_table(suite, "space", a_lane_fits_into_a_small_address_space, 1, 1);
#endif
	return suite;
}
