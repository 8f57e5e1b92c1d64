/* Copies of a descriptor, the ways to close one, and calls that get past libc. */
#include <limits.h>
#include <sys/resource.h>

#include "base/sys.h"
#include "common.h"

#define SPARE 100

static int copy_by(int way, int fd)
{
	switch (way) {
	case 0:
		return dup(fd);
	case 1:
		return dup2(fd, SPARE);
	case 2:
		return dup3(fd, SPARE + 1, O_CLOEXEC);
	case 3:
		return fcntl(fd, F_DUPFD, SPARE);
	case 4:
		return fcntl64(fd, F_DUPFD_CLOEXEC, 2000);
	case 5:
		return (int)syscall(SYS_dup, fd);
	case 6:
		return (int)syscall(SYS_dup3, fd, SPARE, 0);
	default:
		return (int)syscall(SYS_fcntl, fd, F_DUPFD, SPARE);
	}
}

START_TEST(a_copy_is_the_same_socket)
{
	struct rlimit limit;

	getrlimit(RLIMIT_NOFILE, &limit);
	limit.rlim_cur = limit.rlim_max;
	setrlimit(RLIMIT_NOFILE, &limit);
	for (int way = 0; way < 8; way++) {
		int copy = copy_by(way, SERVER);

		expect(fcntl(copy, F_GETFD), way == 2 || way == 4 ? FD_CLOEXEC : 0);
		put(CLIENT, "ab");
		get(SERVER, "a");
		put(SERVER, "c");
		expect(close(SERVER), 0);
		SERVER = copy;
		get(SERVER, "b");
		put(SERVER, "d");
		get(CLIENT, "cd");
	}
}
END_TEST

START_TEST(a_copy_that_fails_changes_nothing)
{
	expect(dup2(SERVER, SERVER), SERVER);
	expect_error(dup3(SERVER, SERVER, 0), EINVAL);
	expect_error(dup3(CLIENT, SERVER, O_APPEND), EINVAL);
	expect_error(dup2(SPARE, SERVER), EBADF);
	expect_error(dup2(SERVER, -1), EBADF);
	expect_error(close_range((unsigned)SERVER, (unsigned)SERVER, 1 << 20), EINVAL);
	expect(close_range((unsigned)SERVER, (unsigned)SERVER, CLOSE_RANGE_CLOEXEC), 0);
	expect(fcntl(SERVER, F_GETFD), FD_CLOEXEC);
	expect_lane(pair_is_on_lane(&pair));
}
END_TEST

static void close_by(int way, int fd, int other)
{
	switch (way) {
	case 0:
		expect(close(fd), 0);
		break;
	case 1:
		expect(syscall(SYS_close, fd), 0);
		break;
	case 2:
		expect(close_range((unsigned)fd, UINT_MAX, 0), 0);
		break;
	case 3:
		expect(syscall(SYS_close_range, fd, fd, 0), 0);
		break;
	case 4:
		closefrom(fd);
		break;
	case 5:
		expect(fclose(fdopen(fd, "w")), 0);
		break;
	default:
		expect(dup2(other, fd), fd);
		return;
	}
	expect_error(write(fd, "a", 1), EBADF);
	expect(fcntl(other, F_DUPFD, fd), fd);
}

START_TEST(the_next_owner_of_a_number_is_a_stranger)
{
	int ends[2];

	expect(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
	expect(dup2(CLIENT, SPARE), SPARE);
	close(CLIENT);
	put(SPARE, "last");
	close_by(_i, SPARE, ends[0]);
	put(SPARE, "private");
	get(ends[1], "private");
	get(SERVER, "last");
	end_expect(&pair.server, 0);
}
END_TEST

START_TEST(a_socket_can_replace_another)
{
	struct pair other;

	pair_open(&other);
	expect(dup2(other.client.fd, CLIENT), CLIENT);
	end_expect(&pair.server, 0);
	close(other.client.fd);
	other.client.fd = CLIENT;
	expect(pair_is_on_lane(&other), false);
}
END_TEST

static int low_descriptor_count(void)
{
	int count = 0;

	for (int fd = 0; fd < SPARE; fd++)
		count += fcntl(fd, F_GETFD) >= 0;
	return count;
}

START_TEST(low_numbers_stay_the_programs)
{
	int before = low_descriptor_count();

	pair_open(&pair);
	expect(low_descriptor_count(), before + 2);
}
END_TEST

/* What a static library, or a runtime with system calls of its own, does. */
static long unseen_call(long number, long fd, const void *bytes, size_t size)
{
	return sys_call(number, fd, bytes, size);
}

START_TEST(unseen_bytes_before_a_lane_keep_it_on_tcp)
{
	int listener = listener_open(AF_INET);

	/* Pairing cannot begin before the accept. */
	pair.client = end_connect(AF_INET, local_port(listener));
	expect(unseen_call(SYS_write, CLIENT, "unseen", 6), 6);
	pair.server = end_accept(listener);
	get(SERVER, "unseen");
	for (int64_t started = now_ms(); now_ms() - started < 10 * MOMENT_MS; usleep(1000))
		expect(pair_is_on_lane(&pair), false);
	expect(unseen_call(SYS_write, CLIENT, "again", 5), 5);
	get(SERVER, "again");
}
END_TEST

/* A difference from TCP: their place in the stream is not known. */
START_TEST(unseen_bytes_beside_a_lane_reset_it)
{
	expect(unseen_call(SYS_write, CLIENT, "unseen", 6), 6);
	end_expect(&pair.server, ECONNRESET);
}
END_TEST

START_TEST(an_unseen_close_does_not_misdirect_the_next_socket)
{
	struct pair next;

	expect(unseen_call(SYS_close, CLIENT, NULL, 0), 0);
	int filler = open("/dev/null", O_RDONLY);
	pair_open(&next);
	expect_true(filler < CLIENT && local_port(next.client.fd));
	put(next.client.fd, "private");
	get(next.server.fd, "private");
	expect_true(read(SERVER, &(char){0}, 1) <= 0);
}
END_TEST

START_TEST(a_socket_that_outlives_an_unseen_close_disturbs_no_other)
{
	struct pair next;
	long copy = unseen_call(SYS_dup, CLIENT, NULL, 0);

	expect_true(copy >= 0);
	expect(unseen_call(SYS_close, CLIENT, NULL, 0), 0);
	pair_open(&next);
	put(next.client.fd, "before");
	get(next.server.fd, "before");
	/* An event for whoever still watches the first socket. */
	unseen_call(SYS_shutdown, copy, (void *)SHUT_RDWR, 0);
	put(next.server.fd, "after");
	get(next.client.fd, "after");
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("descriptors");

	ADD_CASE(suite, "copies", STAYING_ON_A_LANE, a_copy_is_the_same_socket,
		 a_copy_that_fails_changes_nothing);
	TCase *closing = ADD_CASE(suite, "closing", WITH_A_LANE, a_socket_can_replace_another,
				  an_unseen_close_does_not_misdirect_the_next_socket,
				  a_socket_that_outlives_an_unseen_close_disturbs_no_other);
	tcase_add_loop_test(closing, the_next_owner_of_a_number_is_a_stranger, 0, 7);
	if (lanes_expected())
		tcase_add_test(closing, unseen_bytes_beside_a_lane_reset_it);
	ADD_CASE(suite, "unseen", WITH_NOTHING, low_numbers_stay_the_programs,
		 unseen_bytes_before_a_lane_keep_it_on_tcp);
	return suite;
}
