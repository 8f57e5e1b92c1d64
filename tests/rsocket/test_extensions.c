/* What rsockets add to TCP, and where they differ from it. */
#include <dirent.h>
#include <sys/resource.h>

#include "fixture.h"

#define WINDOW_BYTES ((size_t)600 * 1024)
#define WINDOW_OFFSET 0x10000

static unsigned char window[WINDOW_BYTES], source[WINDOW_BYTES];

static struct pair pair_with_iomap(void)
{
	int listener = listener_at(here(AF_INET));
	struct place service = name_of(listener);
	struct pair pair = {.client = rsocket(AF_INET, SOCK_STREAM, 0)};

	set_number(listener, SOL_RDMA, RDMA_IOMAPSIZE, 4);
	set_number(pair.client, SOL_RDMA, RDMA_IOMAPSIZE, 4);
	assert_ok(rconnect(pair.client, &service.any, service.length));
	pair.server = raccept(listener, NULL, NULL);
	ck_assert_int_eq(riomap(pair.server, window, WINDOW_BYTES, PROT_WRITE, 0, WINDOW_OFFSET),
			 WINDOW_OFFSET);
	send_text(pair.server, "mapped");
	expect_text(pair.client, "mapped");
	return pair;
}

/* The second round maps the source too, so that the device reads it in place. */
START_TEST(a_mapped_write_lands_before_later_bytes)
{
	struct pair pair = pair_with_iomap();
	long packets = on_verbs() ? device_packets() : 0;

	if (_i)
		ck_assert_int_eq(riomap(pair.client, source, WINDOW_BYTES, PROT_NONE, 0, -1),
				 (off_t)source);
	fill_pattern(source, WINDOW_BYTES, 7);
	ck_assert_uint_eq(riowrite(pair.client, source, WINDOW_BYTES - 2, WINDOW_OFFSET + 1, 0),
			  WINDOW_BYTES - 2);
	send_text(pair.client, "done");
	expect_text(pair.server, "done");
	ck_assert(memcmp(window + 1, source, WINDOW_BYTES - 2) == 0);
	ck_assert(!window[0] && !window[WINDOW_BYTES - 1]);
	if (on_verbs())
		assert_device_sends(packets, WINDOW_BYTES / 4096);
}

START_TEST(a_write_that_does_not_wait_leaves_the_buffer_free)
{
	struct pair pair = pair_with_iomap();

	ck_assert_int_eq(riomap(pair.client, source, WINDOW_BYTES, PROT_NONE, 0, -1),
			 (off_t)source);
	memset(source, 1, WINDOW_BYTES);
	size_t size = riowrite(pair.client, source, WINDOW_BYTES, WINDOW_OFFSET, MSG_DONTWAIT);
	ck_assert(size && size <= WINDOW_BYTES);
	memset(source, 2, WINDOW_BYTES);
	send_text(pair.client, "done");
	expect_text(pair.server, "done");
	ck_assert(window[size - 1] == 1 && !memchr(window, 2, size));
}

static bool connects_or_says_why(struct place service, int spare_count)
{
	int client = rsocket(AF_INET, SOCK_STREAM, 0), spare[4];

	assert_ok(setrlimit(RLIMIT_NOFILE, &(struct rlimit){256, 256}));
	for (int i = 0; i < spare_count; i++)
		spare[i] = dup(0);
	while (dup(0) >= 0)
		;
	for (int i = 0; i < spare_count; i++)
		close(spare[i]);
	return rconnect(client, &service.any, service.length) == 0 || errno == EMFILE;
}

/* The client has a process of its own: a listener that lacks descriptors lets its callers wait. */
START_TEST(a_connect_without_descriptors_says_so)
{
	struct place service = name_of(listener_at(here(AF_INET)));
	pid_t child = fork();

	if (!child) {
		send_text(client_of(service), "all is loaded");
		_exit(!connects_or_says_why(service, _i));
	}
	expect_exit(child, 0);
}

START_TEST(a_mapped_write_needs_no_call_from_the_reader)
{
	struct pair pair = pair_with_iomap();
	const volatile unsigned char *flag = window;

	ck_assert_uint_eq(riowrite(pair.client, "!", 1, WINDOW_OFFSET, 0), 1);
	for (int i = 0; i < PATIENCE && !*flag; i++)
		usleep(1000);
	ck_assert_int_eq(*flag, '!');
}

START_TEST(writes_stay_inside_mappings)
{
	struct pair pair = pair_with_iomap();
	int idle = rsocket(AF_INET, SOCK_STREAM, 0);

	assert_fails(riowrite(pair.client, "x", 1, WINDOW_OFFSET - 1, 0), EINVAL);
	assert_fails(riowrite(pair.client, "x", 1, -5, 0), EINVAL);
	assert_fails(riowrite(pair.client, NULL, 1, WINDOW_OFFSET, 0), EFAULT);
	ck_assert_uint_eq(riowrite(pair.client, "xyz", 3, WINDOW_OFFSET + WINDOW_BYTES - 1, 0), 1);
	send_text(pair.client, "done");
	expect_text(pair.server, "done");
	assert_fails(riomap(pair.server, NULL, 1, PROT_WRITE, 0, 0), EINVAL);
	assert_fails(riomap(pair.server, source, 1, PROT_EXEC, 0, 0), EINVAL);
	assert_fails(riomap(idle, source, 1, PROT_WRITE, 0, 0), ENOTCONN);
	assert_fails(riounmap(pair.server, window, 1), EINVAL);
	assert_ok(riounmap(pair.server, window, WINDOW_BYTES));
	assert_fails(riounmap(pair.server, window, WINDOW_BYTES), EINVAL);

	riowrite(pair.client, "x", 1, WINDOW_OFFSET, MSG_NOSIGNAL);
	rsend(pair.client, "x", 1, MSG_NOSIGNAL);
	await(pair.server, POLLIN);
	ck_assert_int_eq(window[0], 0);
}

START_TEST(sizes_are_capped_and_then_fixed)
{
	int listener = listener_at(here(AF_INET)), fd = rsocket(AF_INET, SOCK_STREAM, 0), one = 1;
	struct place service = name_of(listener);
	struct ibv_path_data route = {.flags = 5}, got;
	socklen_t length = sizeof(got);

	set_number(listener, SOL_RDMA, RDMA_RQSIZE, 100);
	set_number(fd, SOL_RDMA, RDMA_SQSIZE, 1 << 20);
	ck_assert_int_eq(get_number(fd, SOL_RDMA, RDMA_SQSIZE), 65534);
	set_number(fd, SOL_RDMA, RDMA_SQSIZE, 32);
	set_number(fd, SOL_RDMA, RDMA_INLINE, 16);
	ck_assert_int_eq(get_number(fd, SOL_RDMA, RDMA_INLINE), 16);
	set_number(fd, SOL_RDMA, RDMA_IOMAPSIZE, 600);
	ck_assert_int_eq(get_number(fd, SOL_RDMA, RDMA_IOMAPSIZE), 512);
	assert_fails(rsetsockopt(fd, SOL_RDMA, 99, &one, sizeof(one)), ENOPROTOOPT);
	assert_ok(rconnect(fd, &service.any, service.length));
	ck_assert_int_eq(get_number(fd, SOL_RDMA, RDMA_SQSIZE), 32);
	assert_fails(rsetsockopt(fd, SOL_RDMA, RDMA_SQSIZE, &one, sizeof(one)), EINVAL);
	ck_assert_int_eq(get_number(raccept(listener, NULL, NULL), SOL_RDMA, RDMA_RQSIZE), 100);

	fd = rsocket(AF_INET, SOCK_STREAM, 0);
	assert_fails(rsetsockopt(fd, SOL_RDMA, RDMA_ROUTE, &route, 3), EINVAL);
	assert_ok(rsetsockopt(fd, SOL_RDMA, RDMA_ROUTE, &route, sizeof(route)));
	assert_ok(rgetsockopt(fd, SOL_RDMA, RDMA_ROUTE, &got, &length));
	ck_assert_uint_eq(got.flags, 5);
}

START_TEST(a_killed_peer_resets_after_what_arrived)
{
	int listener = listener_at(here(AF_INET));
	struct place service = name_of(listener);
	char byte;

	pid_t child = fork();
	if (!child) {
		send_text(client_of(service), "before");
		pause();
	}
	int fd = raccept(listener, NULL, NULL);
	await(fd, POLLIN);
	kill(child, SIGKILL);
	await(fd, POLLERR);
	expect_text(fd, "before");
	assert_fails(rread(fd, &byte, 1), ECONNRESET);
	expect_exit(child, SIGKILL);
}

static bool is_child;

/* A child forgets its parent's lanes on purpose, which LeakSanitizer would report. */
int __lsan_is_turned_off(void);
int __lsan_is_turned_off(void)
{
	return is_child;
}

START_TEST(a_child_cannot_use_or_harm_what_it_inherits)
{
	int listener = listener_at(here(AF_INET));
	struct pair pair = connected_pair();
	char byte;

	send_text(pair.client, "kept");
	pid_t child = fork();
	if (!child) {
		is_child = true;
		assert_fails(rread(pair.server, &byte, 1), EBADF);
		assert_fails(rwrite(pair.client, "x", 1), EBADF);
		assert_fails(rshutdown(pair.client, SHUT_RDWR), EBADF);
		assert_fails(raccept(listener, NULL, NULL), EBADF);
		ck_assert(events_now(pair.server) & POLLERR);
		assert_ok(rclose(pair.client));
		assert_ok(rclose(listener));
		exit(0);
	}
	expect_exit(child, 0);
	send_text(pair.client, " on");
	expect_text(pair.server, "kept on");
	client_of(name_of(listener));
}

/* Software devices do not send on an inherited context, which the program's own ids must keep. */
START_TEST(a_child_sends_though_its_parent_had_listed_the_devices)
{
	rdma_free_devices(rdma_get_devices(NULL));

	pid_t child = fork();
	if (!child) {
		struct pair pair = connected_pair();

		is_child = true;
		send_text(pair.client, "anew");
		expect_text(pair.server, "anew");
		exit(0);
	}
	expect_exit(child, 0);
}

static int count_descriptors(void)
{
	DIR *folder = opendir("/proc/self/fd");
	int count = 0;

	ck_assert_ptr_nonnull(folder);
	while (readdir(folder))
		count++;
	closedir(folder);
	return count;
}

START_TEST(closing_leaves_no_descriptor)
{
	connected_pair();

	int before = count_descriptors();
	for (int i = 0; i < 10; i++) {
		struct pair pair = connected_pair();

		assert_ok(rclose(pair.client));
		assert_ok(rclose(pair.server));
	}
	for (int i = 0; i < PATIENCE && count_descriptors() > before; i++)
		usleep(1000);
	ck_assert_int_le(count_descriptors(), before);
}

START_TEST(a_connection_takes_one_descriptor)
{
	int listener = listener_at(here(AF_INET));
	struct place service = name_of(listener);
	int wanted = 0;

	for (int i = 0; i <= 20; i++) {
		int client = client_of(service), server = raccept(listener, NULL, NULL);

		set_number(client, IPPROTO_TCP, TCP_NODELAY, 1);
		assert_ok(rfcntl(server, F_SETFL, O_NONBLOCK));
		send_text(client, "counted");
		await(server, POLLIN);
		expect_text(server, "counted");
		wanted = i ? wanted + 2 : count_descriptors();
	}
	for (int i = 0; i < PATIENCE && count_descriptors() > wanted; i++)
		usleep(1000);
	ck_assert_int_le(count_descriptors(), wanted);
}

/* A duplicate, or a rare option, gives the connection its second descriptor back. */
START_TEST(settings_outlast_a_change_of_descriptors)
{
	struct pair pair = connected_pair();
	int fd = pair.server;

	set_number(fd, IPPROTO_TCP, TCP_KEEPIDLE, 77);
	assert_ok(rfcntl(fd, F_SETFL, O_NONBLOCK));
	assert_ok(rfcntl(fd, F_SETFD, _i ? FD_CLOEXEC : 0));
	for (int round = 0; round < 2; round++) {
		ck_assert_int_eq(get_number(fd, IPPROTO_TCP, TCP_KEEPIDLE), 77);
		ck_assert_int_eq(get_number(fd, SOL_SOCKET, SO_TYPE), SOCK_STREAM);
		ck_assert_int_eq(rfcntl(fd, F_GETFL), O_RDWR | O_NONBLOCK);
		ck_assert_int_eq(rfcntl(fd, F_GETFD), _i ? FD_CLOEXEC : 0);
		if (_i) {
			set_number(fd, IPPROTO_IP, IP_TTL, 9);
			ck_assert_int_eq(get_number(fd, IPPROTO_IP, IP_TTL), 9);
		} else {
			fd = rfcntl(pair.server, F_DUPFD, 0);
		}
		send_text(pair.client, "still here");
		await(fd, POLLIN);
		expect_text(fd, "still here");
	}
}

START_TEST(a_killed_peer_is_noticed_though_its_child_lives)
{
	int listener = listener_at(here(AF_INET)), lifeline[2];
	struct place service = name_of(listener);
	char byte;

	assert_ok(pipe(lifeline));
	pid_t peer = fork();
	if (!peer) {
		int client = client_of(service);

		close(lifeline[1]);
		expect_text(client, "fork");
		if (fork())
			(void)raise(SIGKILL);
		_exit((int)read(lifeline[0], &byte, 1));
	}
	int server = raccept(listener, NULL, NULL);
	send_text(server, "fork");
	await(server, POLLIN);
	assert_fails(rrecv(server, &byte, 1, 0), ECONNRESET);
}

START_TEST(keepalive_probes_an_idle_peer)
{
	struct pair pair = connected_pair();

	set_number(pair.client, IPPROTO_TCP, TCP_KEEPIDLE, 1);
	usleep(300000);

	long packets = device_packets();
	set_number(pair.client, SOL_SOCKET, SO_KEEPALIVE, 1);
	sleep(1);
	assert_device_sends(packets, 1);
	ck_assert_int_eq(events_now(pair.server), POLLOUT);
}

/* The lab's root may raise its limit this far. */
START_TEST(descriptors_above_65535_work)
{
	enum {
		HIGH = 66000
	};
	struct rlimit limit = {HIGH + 100, HIGH + 100};
	struct pair pair = connected_pair();

	assert_ok(setrlimit(RLIMIT_NOFILE, &limit));
	ck_assert_int_eq(rfcntl(pair.server, F_DUPFD, HIGH), HIGH);
	assert_ok(rclose(pair.server));
	send_text(pair.client, "high");
	await(HIGH, POLLIN);
	expect_text(HIGH, "high");
}

START_TEST(closing_with_unread_bytes_resets)
{
	struct pair pair = connected_pair();
	char byte;

	send_text(pair.client, "unread");
	assert_ok(rclose(pair.server));
	assert_fails(rread(pair.client, &byte, 1), ECONNRESET);
}

START_TEST(clients_past_the_backlog_wait)
{
	enum {
		CLIENTS = 140
	};
	int listener = listener_at(here(AF_INET)), clients[CLIENTS];
	struct place service = name_of(listener);

	for (int i = 0; i < CLIENTS; i++) {
		clients[i] = rsocket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
		assert_fails(rconnect(clients[i], &service.any, service.length), EINPROGRESS);
	}
	ck_assert_int_eq(events_now(clients[CLIENTS - 1]), 0);
	for (int i = 0; i < CLIENTS; i++)
		ck_assert_int_ge(raccept(listener, NULL, NULL), 0);
	for (int i = 0; i < CLIENTS; i++) {
		await(clients[i], POLLOUT);
		ck_assert_int_eq(get_number(clients[i], SOL_SOCKET, SO_ERROR), 0);
	}
}

void add_extension_tests(Suite *suite)
{
	TCase *tests = add_case(suite, "extensions");

	tcase_add_loop_test(tests, a_mapped_write_lands_before_later_bytes, 0, 2);
	tcase_add_test(tests, a_mapped_write_needs_no_call_from_the_reader);
	tcase_add_test(tests, a_write_that_does_not_wait_leaves_the_buffer_free);
	tcase_add_loop_test(tests, a_connect_without_descriptors_says_so, 0, 4);
	tcase_add_test(tests, writes_stay_inside_mappings);
	tcase_add_test(tests, sizes_are_capped_and_then_fixed);
	tcase_add_test(tests, a_killed_peer_resets_after_what_arrived);
	tcase_add_test(tests, a_child_cannot_use_or_harm_what_it_inherits);
	tcase_add_test(tests, a_child_sends_though_its_parent_had_listed_the_devices);
	tcase_add_test(tests, closing_leaves_no_descriptor);
	tcase_add_test(tests, a_connection_takes_one_descriptor);
	tcase_add_loop_test(tests, settings_outlast_a_change_of_descriptors, 0, 2);
	if (on_verbs()) {
		tcase_add_test(tests, keepalive_probes_an_idle_peer);
	} else {
		tcase_add_test(tests, closing_with_unread_bytes_resets);
		tcase_add_test(tests, clients_past_the_backlog_wait);
		tcase_add_test(tests, a_killed_peer_is_noticed_though_its_child_lives);
	}
	if (getenv("TEST_SHARE"))
		tcase_add_test(tests, descriptors_above_65535_work);
}
