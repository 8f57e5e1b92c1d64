/* Several threads on one socket. */
#include "common.h"

#define RECORD 64

static struct task tasks[4];
static int set;

static size_t bulk(void)
{
	return verbs_expected() ? MIB / 2 : 3 * MIB;
}

static void client_sends(void)
{
	end_send(&pair.client, bulk());
}

static void client_receives(void)
{
	end_receive(&pair.client, bulk());
}

static void server_sends(void)
{
	end_send(&pair.server, bulk());
}

static void server_receives(void)
{
	end_receive(&pair.server, bulk());
}

static void start_both_directions(void)
{
	void (*bodies[])(void) = {client_sends, client_receives, server_sends, server_receives};

	for (int i = 0; i < COUNT(bodies); i++)
		task_start(&tasks[i], bodies[i]);
}

static void join_all(void)
{
	for (int i = 0; i < COUNT(tasks); i++)
		task_join(&tasks[i]);
}

START_TEST(one_reads_while_another_writes)
{
	start_both_directions();
	join_all();
}
END_TEST

START_TEST(the_switch_comes_under_busy_threads)
{
	pair_connect(&pair);
	start_both_directions();
	join_all();
	pair_reach_lane(&pair);
}
END_TEST

START_TEST(the_hand_back_comes_under_busy_threads)
{
	start_both_directions();
	usleep(500);
	expect(fcntl(SERVER, F_SETFL, O_ASYNC), 0);
	join_all();
	expect(pair_is_on_lane(&pair), false);
}
END_TEST

static int record_count(void)
{
	return verbs_expected() ? 200 : 500;
}

static void write_records(void)
{
	static _Atomic char next_mark = 'a';
	char record[RECORD];

	memset(record, next_mark++, RECORD);
	for (int i = 0; i < record_count(); i++)
		expect(write(CLIENT, record, RECORD), RECORD);
}

/* They all fit, so no write waits, and the kernel then keeps each whole. */
START_TEST(two_write_at_once)
{
	int counts[2] = {0};
	char record[RECORD];

	task_start(&tasks[0], write_records);
	task_start(&tasks[1], write_records);
	for (int i = 0; i < 2 * record_count(); i++) {
		expect(recv(SERVER, record, RECORD, MSG_WAITALL), RECORD);
		expect(memcmp(record, record + 1, RECORD - 1), 0);
		counts[record[0] == 'a']++;
	}
	task_join(&tasks[0]);
	task_join(&tasks[1]);
	expect(counts[0], counts[1]);
}
END_TEST

static void read_a_byte(void)
{
	expect(read(SERVER, &(char){0}, 1), 1);
}

START_TEST(each_of_two_readers_is_woken)
{
	task_start_blocked(&tasks[0], read_a_byte);
	task_start_blocked(&tasks[1], read_a_byte);
	put(CLIENT, "ab");
	task_join(&tasks[0]);
	task_join(&tasks[1]);
}
END_TEST

static void read_the_end(void)
{
	end_expect(&pair.server, 0);
}

START_TEST(a_shutdown_wakes_a_reader)
{
	task_start_blocked(&tasks[0], read_the_end);
	expect(shutdown(SERVER, SHUT_RD), 0);
	task_join(&tasks[0]);
}
END_TEST

static void write_until_refused(void)
{
	static char bytes[64 * KIB];
	ssize_t size;

	while ((size = send(CLIENT, bytes, sizeof(bytes), MSG_NOSIGNAL)) > 0)
		;
	expect_error(size, EPIPE);
}

START_TEST(a_shutdown_wakes_a_writer)
{
	task_start_blocked(&tasks[0], write_until_refused);
	expect(shutdown(CLIENT, SHUT_WR), 0);
	task_join(&tasks[0]);
}
END_TEST

/* The call holds the socket open, and the number may go to something else meanwhile. */
START_TEST(a_close_leaves_a_reader_waiting)
{
	task_start_blocked(&tasks[0], read_a_byte);
	expect(dup2(open("/dev/null", O_RDWR), SERVER), SERVER);
	expect(poll(&(struct pollfd){.fd = CLIENT, .events = POLLIN}, 1, MOMENT_MS), 0);
	put(CLIENT, "a");
	task_join(&tasks[0]);
	end_expect(&pair.client, 0);
}
END_TEST

static void wait_on_set(void)
{
	expect(epoll_wait(set, &(struct epoll_event){0}, 1, PATIENCE_MS), 1);
}

START_TEST(a_registration_wakes_a_waiter)
{
	set = epoll_create1(0);
	put(CLIENT, "a");
	task_start_blocked(&tasks[0], wait_on_set);
	expect(epoll_ctl(set, EPOLL_CTL_ADD, SERVER, &(struct epoll_event){.events = EPOLLIN}), 0);
	task_join(&tasks[0]);

	expect(epoll_ctl(set, EPOLL_CTL_MOD, SERVER, &(struct epoll_event){0}), 0);
	task_start_blocked(&tasks[0], wait_on_set);
	task_start_blocked(&tasks[1], wait_on_set);
	expect(epoll_ctl(set, EPOLL_CTL_MOD, SERVER, &(struct epoll_event){.events = EPOLLIN}), 0);
	task_join(&tasks[0]);
	task_join(&tasks[1]);
}
END_TEST

static void poll_for_input(void)
{
	expect(poll(&(struct pollfd){.fd = SERVER, .events = POLLIN}, 1, -1), 1);
}

static void cancel(struct task *task)
{
	void *result = NULL;

	expect(pthread_cancel(task->thread), 0);
	expect(pthread_join(task->thread, &result), 0);
	expect_true(result == PTHREAD_CANCELED);
}

START_TEST(a_blocked_call_is_a_cancellation_point)
{
	void (*bodies[])(void) = {read_a_byte, poll_for_input, wait_on_set};

	set = epoll_create1(0);
	expect(epoll_ctl(set, EPOLL_CTL_ADD, SERVER, &(struct epoll_event){.events = EPOLLIN}), 0);
	for (int i = 0; i < COUNT(bodies); i++) {
		task_start_blocked(&tasks[0], bodies[i]);
		cancel(&tasks[0]);
		expect_lane(pair_is_on_lane(&pair));
	}
	end_close(&pair.server, 0);
	end_expect(&pair.client, 0);
}
END_TEST

static void echo_for_ever(void)
{
	/* NOLINTNEXTLINE(cert-pos47-c): iperf3 does */
	pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
	while (write(CLIENT, "a", 1) == 1 && read(SERVER, &(char){0}, 1) == 1)
		;
}

START_TEST(a_busy_thread_can_be_cancelled_at_any_moment)
{
	for (int round = 0; round < 10; round++) {
		task_start(&tasks[0], echo_for_ever);
		usleep(1000);
		cancel(&tasks[0]);
	}
	put(CLIENT, "z");
	for (char byte = 0; byte != 'z';)
		expect(read(SERVER, &byte, 1), 1);
	end_close(&pair.server, 0);
	end_expect(&pair.client, 0);
}
END_TEST

START_TEST(forks_disturb_no_busy_thread)
{
	start_both_directions();
	for (int i = 0; i < 5; i++) {
		pid_t child = fork();

		if (!child)
			_exit(close(SERVER));
		child_await(child);
	}
	join_all();
	pair_reach_lane(&pair);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("threads");

	ADD_CASE(suite, "sharing", STAYING_ON_A_LANE, one_reads_while_another_writes,
		 two_write_at_once, each_of_two_readers_is_woken, a_registration_wakes_a_waiter);
	ADD_CASE(suite, "ending", WITH_A_LANE, the_hand_back_comes_under_busy_threads,
		 forks_disturb_no_busy_thread, a_shutdown_wakes_a_reader, a_shutdown_wakes_a_writer,
		 a_close_leaves_a_reader_waiting);
	ADD_CASE(suite, "switching", WITH_NOTHING, the_switch_comes_under_busy_threads);
	ADD_CASE(suite, "cancelling", WITH_A_LANE, a_blocked_call_is_a_cancellation_point,
		 a_busy_thread_can_be_cancelled_at_any_moment);
	return suite;
}
