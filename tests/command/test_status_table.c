/* The status table, written as the preload does and read by the command. */
#include <limits.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/own_fd.h"
#include "base/sys.h"
#include "core/status/format.h"
#include "core/status/option.h"
#include "support/suite.h"

#define MANY 10000
#define CHURN 200

static const struct address server = {.host = IN6ADDR_LOOPBACK_INIT, .port = 80};

static struct record *open_with(uint64_t tcp_sent)
{
	struct record *record = status_open(3, &server, &server);

	record->reason = REASON_NOT_BUSY;
	record->tcp_sent = tcp_sent;
	return record;
}

/* The sum of a metric's samples for this process, or -1 if the command shows none. */
static long metric(const char *name, const char *transport)
{
	char line[LINE_MAX], own[32];
	long sum = -1;
	int ends[2];

	snprintf(own, sizeof(own), "pid=\"%d\"", getpid());
	ck_assert_int_eq(pipe(ends), 0);
	pid_t command = fork();
	if (command == 0) {
		dup2(ends[1], STDOUT_FILENO);
		execl(RSPRELOAD, "rspreload", "status", "--prometheus", NULL);
		_exit(EXIT_FAILURE);
	}
	close(ends[1]);
	FILE *output = fdopen(ends[0], "r");
	while (fgets(line, sizeof(line), output))
		if (strstr(line, name) && strstr(line, own) && strstr(line, transport))
			sum = (sum < 0 ? 0 : sum) + strtol(strrchr(line, ' '), NULL, 10);
	fclose(output);
	int status;
	ck_assert_int_eq(waitpid(command, &status, 0), command);
	ck_assert_int_eq(status, 0);
	return sum;
}

static long open_count(void)
{
	return metric("rspreload_connections{", "");
}

static long sent(const char *transport)
{
	return metric("rspreload_sent_bytes_total{", transport);
}

static void expect_success(pid_t child)
{
	int status;

	ck_assert_int_eq(waitpid(child, &status, 0), child);
	ck_assert_int_eq(status, 0);
}

START_TEST(totals_keep_what_has_closed)
{
	ck_assert_int_eq(own_fd_next(0), -1);
	struct record *moved = open_with(10);
	moved->lane_path = PATH_VERBS;
	moved->lane_sent = 500;
	status_close(open_with(7));
	ck_assert_int_eq(open_count(), 1);
	status_close(moved);
	ck_assert_int_eq(open_count(), 0);
	ck_assert_int_eq(sent("\"tcp\""), 17);
	ck_assert_int_eq(sent("\"verbs\""), 500);
	ck_assert_uint_eq(status_open(3, NULL, &server)->lane_sent, 0);
}
END_TEST

START_TEST(a_connection_that_has_carried_much_is_not_called_idle)
{
	open_with(1);
	open_with(120 << 20);
	open_with(120 << 20)->option = OPTION_AFTER;
	ck_assert_int_eq(metric("rspreload_tcp_connections{", "not-busy"), 2);
	ck_assert_int_eq(metric("rspreload_tcp_connections{", "brief"), 1);
}
END_TEST

START_TEST(it_grows_with_one_descriptor)
{
	for (int i = 0; i < MANY; i++)
		open_with(1);
	ck_assert_int_eq(own_fd_next(own_fd_next(0) + 1), -1);
	ck_assert_int_eq(open_count(), MANY);
	ck_assert_int_eq(sent(""), MANY);
}
END_TEST

static void forbid_all_but_exit(void)
{
	struct sock_filter steps[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
	};
	struct sock_fprog filter = {ARRAY_SIZE(steps), steps};

	if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
	    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter))
		_exit(EXIT_FAILURE);
}

START_TEST(a_short_connection_makes_no_system_call)
{
	pid_t child = fork();

	if (child == 0) {
		status_close(open_with(1));
		forbid_all_but_exit();
		for (int i = 0; i < MANY; i++)
			status_close(open_with(1));
		sys_call(SYS_exit_group, 0);
	}
	expect_success(child);
}
END_TEST

START_TEST(a_child_has_its_own_copy)
{
	struct record *record = NULL;

	for (int i = 0; i < 1000; i++)
		record = open_with(100);
	pid_t child = fork();
	if (child == 0) {
		bool idle = open_count() == 0 && sent("") == 0;

		record->tcp_sent += 5;
		_exit(!(idle && record->tcp_sent == 105 && open_count() == 1 && sent("") == 5));
	}
	status_close(record);
	ck_assert_ptr_eq(open_with(1), record);
	expect_success(child);
	ck_assert_int_eq(sent(""), 100 * 1000 + 1);
}
END_TEST

static const int scarce[] = {RLIMIT_NOFILE, RLIMIT_FSIZE};

START_TEST(it_outlasts_a_shortage)
{
	struct rlimit usual;

	getrlimit(scarce[_i], &usual);
	setrlimit(scarce[_i], &(struct rlimit){0, usual.rlim_max});
	struct record *early = open_with(1);
	setrlimit(scarce[_i], &usual);
	ck_assert_int_eq(open_count(), -1);
	for (int i = 0; i < CHURN; i++)
		status_close(open_with(0));
	early->tcp_sent = 9;
	ck_assert_int_eq(sent(""), 9);
}
END_TEST

START_TEST(it_gives_its_number_up)
{
	struct record *record = open_with(1);
	int fd = own_fd_next(0);

	status_vacate(fd);
	ck_assert_int_eq(fcntl(fd, F_GETFD), -1);
	record->tcp_sent = 2;
	ck_assert_int_eq(sent(""), 2);
}
END_TEST

START_TEST(a_file_put_in_its_place_is_left_alone)
{
	FILE *file = tmpfile();

	open_with(1);
	dup2(fileno(file), own_fd_next(0));
	for (int i = 1; i < MANY; i++)
		open_with(1);
	ck_assert_int_eq(lseek(fileno(file), 0, SEEK_END), 0);
	ck_assert_int_eq(sent(""), MANY);
	fclose(file);
}
END_TEST

START_TEST(nonsense_harms_neither_side)
{
	static uint8_t noise[(size_t)CHURN * TABLE_SLOT_BYTES];
	struct record *records[CHURN];

	for (int i = 0; i < CHURN; i++)
		records[i] = open_with(1);
	srandom(1);
	for (size_t i = 0; i < sizeof(noise); i++)
		noise[i] = (uint8_t)random();
	ck_assert_int_eq(
		pwrite(own_fd_next(0), noise, sizeof(noise), offsetof(struct table_header, slots)),
		sizeof(noise));
	ck_assert_int_ge(open_count(), 0);
	for (int i = 0; i < CHURN; i++)
		status_close(records[i]);
	for (int i = 0; i < CHURN; i++)
		ck_assert_uint_eq(open_with(1)->lane_sent, 0);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("table");
	TCase *all = tcase_create("table");

	tcase_set_timeout(all, 60);
	tcase_add_test(all, totals_keep_what_has_closed);
	tcase_add_test(all, a_connection_that_has_carried_much_is_not_called_idle);
	tcase_add_test(all, it_grows_with_one_descriptor);
	tcase_add_test(all, a_short_connection_makes_no_system_call);
	tcase_add_test(all, a_child_has_its_own_copy);
	tcase_add_loop_test(all, it_outlasts_a_shortage, 0, ARRAY_SIZE(scarce));
	tcase_add_test(all, it_gives_its_number_up);
	tcase_add_test(all, a_file_put_in_its_place_is_left_alone);
	tcase_add_test(all, nonsense_harms_neither_side);
	suite_add_tcase(suite, all);
	return suite;
}
