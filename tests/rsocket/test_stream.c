/* Moving bytes, and ending. */
#include <limits.h>
#include <pthread.h>
#include <sys/time.h>

#include "fixture.h"

#define BULK_BYTES ((size_t)3 * 1024 * 1024)
#define LARGEST_CALL 70000

static void *send_bulk(void *argument)
{
	static unsigned char block[LARGEST_CALL];
	int fd = *(int *)argument;
	unsigned seed = 1;

	for (size_t done = 0, size; done < BULK_BYTES; done += size) {
		size = 1 + rand_r(&seed) % (rand_r(&seed) % 2 ? 100 : LARGEST_CALL);
		size = size < BULK_BYTES - done ? size : BULK_BYTES - done;
		fill_pattern(block, size, done);
		ck_assert_int_eq(rwrite(fd, block, size), size);
	}
	assert_ok(rclose(fd));
	return NULL;
}

START_TEST(mixed_sizes_arrive_intact_before_the_end)
{
	static unsigned char got[LARGEST_CALL], wanted[LARGEST_CALL];
	struct pair pair = connected_pair();
	long packets = on_verbs() ? device_packets() : 0;
	unsigned seed = 2;
	pthread_t sender;
	size_t done = 0;
	ssize_t size;

	assert_ok(pthread_create(&sender, NULL, send_bulk, &pair.client));
	while ((size = rread(pair.server, got, 1 + rand_r(&seed) % LARGEST_CALL)) > 0) {
		fill_pattern(wanted, size, done);
		ck_assert(memcmp(got, wanted, size) == 0);
		done += size;
	}
	ck_assert_int_eq(size, 0);
	ck_assert_uint_eq(done, BULK_BYTES);
	pthread_join(sender, NULL);
	if (on_verbs())
		assert_device_sends(packets, BULK_BYTES / 4096);
}

START_TEST(every_buffer_of_a_vector_is_used)
{
	struct pair pair = connected_pair();
	struct iovec out[] = {{"ab", 2}, {NULL, 0}, {"cde", 3}, {"f", 1}};
	char first[2] = "", second[8] = "";
	struct iovec in[] = {{first, 1}, {NULL, 0}, {second, 5}};
	struct place name = {.length = 0};
	struct msghdr message = {.msg_iov = out, .msg_iovlen = 4};

	ck_assert_int_eq(rwritev(pair.client, out, 4), 6);
	ck_assert_int_eq(rrecv(pair.server, second, 6, MSG_PEEK | MSG_WAITALL), 6);
	memset(second, 0, sizeof(second));
	ck_assert_int_eq(rreadv(pair.server, in, 3), 6);
	ck_assert_str_eq(first, "a");
	ck_assert_str_eq(second, "bcdef");

	out[2].iov_base = "CDE";
	ck_assert_int_eq(rsendmsg(pair.server, &message, 0), 6);
	message = (struct msghdr){&name.any, sizeof(name.v6), in, 3, .msg_flags = -1};
	ck_assert_int_eq(rrecvmsg(pair.client, &message, MSG_WAITALL), 6);
	ck_assert_str_eq(second, "bCDEf");
	ck_assert_int_eq(message.msg_namelen, 0);
}

START_TEST(a_stream_ignores_addresses)
{
	struct pair pair = connected_pair();
	struct place place = place_at("127.0.0.1", 9);
	char byte;

	ck_assert_int_eq(rsendto(pair.client, "x", 1, 0, &place.any, place.length), 1);
	ck_assert_int_eq(rrecvfrom(pair.server, &byte, 1, 0, &place.any, &place.length), 1);
	ck_assert_int_eq(byte, 'x');
	ck_assert_int_eq(place.length, 0);
}

START_TEST(flags_peek_discard_and_do_not_wait)
{
	struct pair pair = connected_pair();
	char got[8] = "";

	assert_fails(rrecv(pair.server, got, 1, MSG_DONTWAIT), EAGAIN);
	assert_fails(rrecv(pair.server, got, 1, MSG_OOB), EINVAL);
	assert_fails(rrecv(pair.server, got, 1, MSG_ERRQUEUE), EAGAIN);
	ck_assert_int_eq(rsend(pair.client, "", 0, 0), 0);
	send_text(pair.client, "abcdef");
	ck_assert_int_eq(rrecv(pair.server, got, 4, MSG_PEEK | MSG_WAITALL), 4);
	ck_assert_str_eq(got, "abcd");
	got[0] = '-';
	ck_assert_int_eq(rrecv(pair.server, got, 2, MSG_TRUNC), 2);
	ck_assert_int_eq(got[0], '-');
	expect_text(pair.server, "cdef");
}

START_TEST(a_recv_into_no_room_tells_whether_bytes_wait)
{
	struct pair pair = connected_pair();
	char byte;

	assert_fails(rrecv(pair.server, &byte, 0, MSG_DONTWAIT), EAGAIN);
	ck_assert_int_eq(rread(pair.server, &byte, 0), 0);
	ck_assert_int_eq(rreadv(pair.server, &(struct iovec){&byte, 0}, 1), 0);
	send_text(pair.client, "x");
	await(pair.server, POLLIN);
	ck_assert_int_eq(rrecv(pair.server, &byte, 0, MSG_DONTWAIT), 0);
	expect_text(pair.server, "x");
	assert_ok(rclose(pair.client));
	await(pair.server, POLLRDHUP);
	ck_assert_int_eq(rrecv(pair.server, &byte, 0, MSG_DONTWAIT), 0);
}

START_TEST(a_full_stream_takes_more_once_it_is_read)
{
	struct pair pair = connected_pair();
	size_t left = fill_up(pair.client);
	static char block[65536];

	ck_assert_int_eq(events_now(pair.client), 0);
	while (left) {
		ssize_t size = rread(pair.server, block, sizeof(block));

		ck_assert_int_gt(size, 0);
		left -= size;
	}
	await(pair.client, POLLOUT);
}

START_TEST(nonblocking_mode_and_timeouts_end_a_wait)
{
	struct pair pair = connected_pair();
	struct timeval time = {.tv_usec = 20000};
	char byte;

	assert_ok(rfcntl(pair.server, F_SETFL, O_NONBLOCK));
	ck_assert(rfcntl(pair.server, F_GETFL) & O_NONBLOCK);
	assert_fails(rread(pair.server, &byte, 1), EAGAIN);
	assert_ok(rsetsockopt(pair.client, SOL_SOCKET, SO_RCVTIMEO, &time, sizeof(time)));
	assert_fails(rread(pair.client, &byte, 1), EAGAIN);
}

static volatile sig_atomic_t signals;

static void count_signal(int number)
{
	(void)number;
	signals++;
}

START_TEST(a_signal_interrupts_a_wait)
{
	struct pair pair = connected_pair();
	struct itimerval often = {{.tv_usec = 50000}, {.tv_usec = 50000}};
	char byte;

	sigaction(SIGALRM, &(struct sigaction){.sa_handler = count_signal}, NULL);
	setitimer(ITIMER_REAL, &often, NULL);
	assert_fails(rread(pair.server, &byte, 1), EINTR);
	setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
}

START_TEST(a_half_close_leaves_the_other_way_open)
{
	struct pair pair = connected_pair();
	char byte;

	send_text(pair.client, "last");
	assert_ok(rshutdown(pair.client, SHUT_WR));
	await(pair.server, POLLRDHUP);
	ck_assert_int_eq(events_now(pair.server), POLLIN | POLLOUT | POLLRDHUP);
	expect_text(pair.server, "last");
	ck_assert_int_eq(rread(pair.server, &byte, 1), 0);
	send_text(pair.server, "reply");
	expect_text(pair.client, "reply");

	(void)signal(SIGPIPE, count_signal);
	assert_fails(rsend(pair.client, "x", 1, MSG_NOSIGNAL), EPIPE);
	ck_assert_int_eq(signals, 0);
	assert_fails(rsend(pair.client, "x", 1, 0), EPIPE);
	ck_assert_int_eq(signals, 1);

	assert_ok(rshutdown(pair.server, SHUT_WR));
	await(pair.client, POLLRDHUP);
	ck_assert_int_eq(events_now(pair.client), POLLIN | POLLOUT | POLLRDHUP | POLLHUP);
}

static void *read_the_end(void *argument)
{
	char byte;

	ck_assert_int_eq(rread(*(int *)argument, &byte, 1), 0);
	return NULL;
}

START_TEST(shutdown_wakes_a_reader)
{
	struct pair pair = connected_pair();
	pthread_t reader;

	assert_ok(pthread_create(&reader, NULL, read_the_end, &pair.server));
	usleep(20000);
	assert_fails(rshutdown(pair.server, 7), EINVAL);
	assert_ok(rshutdown(pair.server, SHUT_RD));
	pthread_join(reader, NULL);
	send_text(pair.server, "still");
	expect_text(pair.client, "still");
}

START_TEST(only_the_second_write_to_a_closed_peer_fails)
{
	struct pair pair = connected_pair();
	char byte;

	assert_ok(rclose(pair.server));
	ck_assert_int_eq(rread(pair.client, &byte, 1), 0);
	ck_assert_int_eq(rsend(pair.client, "", 0, 0), 0);
	ck_assert_int_eq(events_now(pair.client), POLLIN | POLLOUT | POLLRDHUP);
	send_text(pair.client, "x");
	await(pair.client, POLLERR | POLLHUP);
	assert_fails(rsend(pair.client, "x", 1, MSG_NOSIGNAL), EPIPE);
	ck_assert_int_eq(rread(pair.client, &byte, 1), 0);
}

START_TEST(a_zero_linger_resets)
{
	struct pair pair = connected_pair();
	struct linger at_once = {.l_onoff = 1};
	struct place name = {.length = sizeof(name.v6)};
	char byte;

	assert_ok(rsetsockopt(pair.server, SOL_SOCKET, SO_LINGER, &at_once, sizeof(at_once)));
	assert_ok(rclose(pair.server));
	await(pair.client, POLLERR | POLLHUP);
	assert_fails(rread(pair.client, &byte, 1), ECONNRESET);
	ck_assert_int_eq(rread(pair.client, &byte, 1), 0);
	assert_fails(rsend(pair.client, "x", 1, MSG_NOSIGNAL), EPIPE);
	assert_fails(rgetpeername(pair.client, &name.any, &name.length), ENOTCONN);
}

START_TEST(exit_delivers_what_was_sent)
{
	static unsigned char sent[50000], got[sizeof(sent) + 1];
	int listener = listener_at(here(AF_INET));
	struct place place = name_of(listener);

	fill_pattern(sent, sizeof(sent), 0);
	pid_t child = fork();
	if (!child)
		exit(rwrite(client_of(place), sent, sizeof(sent)) != sizeof(sent));

	int fd = raccept(listener, NULL, NULL);
	ck_assert_int_eq(rrecv(fd, got, sizeof(got), MSG_WAITALL), sizeof(sent));
	ck_assert(memcmp(got, sent, sizeof(sent)) == 0);
	ck_assert_int_eq(rread(fd, got, 1), 0);
	expect_exit(child, 0);
}

START_TEST(a_duplicate_keeps_the_stream_open)
{
	struct pair pair = connected_pair();
	int copy = rfcntl(pair.client, F_DUPFD_CLOEXEC, 100);
	char byte;

	ck_assert_int_eq(copy, 100);
	ck_assert_int_eq(rfcntl(copy, F_GETFD), FD_CLOEXEC);
	assert_ok(rclose(pair.client));
	send_text(copy, "copy");
	expect_text(pair.server, "copy");
	assert_ok(rclose(copy));
	ck_assert_int_eq(rread(pair.server, &byte, 1), 0);
}

START_TEST(bad_arguments_set_errno)
{
	static struct iovec many[IOV_MAX + 1];
	struct pair pair = connected_pair();
	void *volatile nothing = NULL;
	volatile int negative = -1;
	char byte;

	send_text(pair.client, "x");
	await(pair.server, POLLIN);
	assert_fails(rrecv(pair.server, nothing, 1, 0), EFAULT);
	assert_fails(rsend(pair.client, nothing, 1, 0), EFAULT);
	assert_fails(rrecvmsg(pair.server, nothing, 0), EFAULT);
	assert_fails(rsendmsg(pair.client, nothing, 0), EFAULT);
	assert_fails(rwritev(pair.client, nothing, 1), EFAULT);
	assert_fails(rwritev(pair.client, many, negative), EINVAL);
	assert_fails(rreadv(pair.server, many, IOV_MAX + 1), EINVAL);
	assert_fails(rsendmsg(pair.client,
			      &(struct msghdr){.msg_iov = many, .msg_iovlen = IOV_MAX + 1}, 0),
		     EMSGSIZE);
	assert_fails(rread(-1, &byte, 1), EBADF);
	assert_fails(rwrite(INT_MAX, &byte, 1), EBADF);
	assert_ok(rclose(pair.client));
	assert_fails(rclose(pair.client), EBADF);
	assert_fails(rfcntl(pair.client, F_GETFL), EBADF);
	expect_text(pair.server, "x");
}

void add_stream_tests(Suite *suite)
{
	TCase *tests = add_case(suite, "stream");

	tcase_add_test(tests, mixed_sizes_arrive_intact_before_the_end);
	tcase_add_test(tests, every_buffer_of_a_vector_is_used);
	tcase_add_test(tests, a_stream_ignores_addresses);
	tcase_add_test(tests, flags_peek_discard_and_do_not_wait);
	tcase_add_test(tests, a_recv_into_no_room_tells_whether_bytes_wait);
	tcase_add_test(tests, a_full_stream_takes_more_once_it_is_read);
	tcase_add_test(tests, nonblocking_mode_and_timeouts_end_a_wait);
	tcase_add_test(tests, a_signal_interrupts_a_wait);
	tcase_add_test(tests, a_half_close_leaves_the_other_way_open);
	tcase_add_test(tests, shutdown_wakes_a_reader);
	tcase_add_test(tests, only_the_second_write_to_a_closed_peer_fails);
	tcase_add_test(tests, a_zero_linger_resets);
	tcase_add_test(tests, exit_delivers_what_was_sent);
	tcase_add_test(tests, a_duplicate_keeps_the_stream_open);
	tcase_add_test(tests, bad_arguments_set_errno);
}
