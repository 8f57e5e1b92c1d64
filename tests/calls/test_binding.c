/* Calls that are bound straight to libc, and sockets that are taken by pidfd_getfd(). */
#include <dlfcn.h>
#include <gnu/lib-names.h>
#include <wchar.h>

#include "behaviour/common.h"

typedef ssize_t write_fn(int fd, const void *bytes, size_t size);

static void *in_libc(const char *name)
{
	return dlsym(dlopen(LIBC_SO, RTLD_NOW), name);
}

START_TEST(a_name_from_libcs_handle_uses_the_lane)
{
	/* Without a sanitizer, also one that is taken before the first socket. */
	write_fn *early = getenv("TEST_SANITIZED") ? NULL : (write_fn *)in_libc("write");

	pair_open(&pair);
	uint64_t before = leg_bytes(SERVER);
	expect((early ? early : (write_fn *)in_libc("write"))(CLIENT, "hello", 5), 5);
	get(SERVER, "hello");
	expect_lane_carried_all(SERVER, before);
}
END_TEST

/* It is loaded before the first socket or after it, and bound at once or lazily. */
START_TEST(a_deeply_bound_plug_in_uses_the_lane)
{
	int flags = RTLD_DEEPBIND | (_i & 1 ? RTLD_LAZY : RTLD_NOW);
#ifdef __GLIBC__
	/* libc expands this for the caller of dlopen(), which must not seem to be the preload. */
	const char *path = "$ORIGIN/libplug_in.so";
#else
	const char *path = sibling_path("libplug_in.so");
#endif
	void *plug_in = _i & 2 ? dlopen(path, flags) : NULL;

	pair_open(&pair);
	plug_in = plug_in ? plug_in : dlopen(path, flags);
	expect_true(plug_in);

	uint64_t before = leg_bytes(SERVER);
	expect(((write_fn *)dlsym(plug_in, "plug_in_write"))(CLIENT, "hello", 5), 5);
	get(SERVER, "hello");
	expect_lane_carried_all(SERVER, before);
}
END_TEST

START_TEST(a_file_that_follows_such_a_close_gets_its_own_bytes)
{
	int ends[2];

	expect(pipe(ends), 0);
	expect(((int (*)(int))in_libc("close"))(CLIENT), 0);
	expect(fcntl(ends[1], F_DUPFD, CLIENT), CLIENT);
	put(CLIENT, "a");
	expect(read(ends[0], &(char){0}, 1), 1);
	end_expect(&pair.server, 0);
}
END_TEST

/* The number is free when the socket is copied there, so only stdio's own calls show the use. */
START_TEST(stdio_works_on_a_socket_put_under_a_file)
{
	FILE *file = fopen("/dev/null", _i == 2 ? "r" : "w");
	char line[16];

	close(fileno(file));
	expect(dup2(CLIENT, fileno(file)), fileno(file));
	put(CLIENT, "first,");
	put(SERVER, "reply\n");
	if (_i == 0)
		expect_true(fputs("second", file) >= 0);
	else if (_i == 1)
		expect_true(fputws(L"second", file) >= 0);
	else if (_i == 2)
		ck_assert_pstr_eq(fgets(line, sizeof(line), file), "reply\n");
	int number = fileno(file);
	expect(fclose(file), 0);
	expect_error(write(number, "a", 1), EBADF);
	get(SERVER, _i < 2 ? "first,second" : "first,");
}
END_TEST

START_TEST(a_socket_taken_from_its_own_process_works)
{
	long copy = syscall(SYS_pidfd_getfd, syscall(SYS_pidfd_open, getpid(), 0), CLIENT, 0);

	put(CLIENT, "first,");
	put((int)copy, "second");
	get(SERVER, "first,second");
	put(SERVER, "reply");
	get((int)copy, "reply");
}
END_TEST

static void tell_number(struct end *end, size_t unused)
{
	(void)unused;
	expect(write(end->fd, &end->fd, sizeof(end->fd)), sizeof(end->fd));
}

START_TEST(a_socket_taken_from_another_process_works)
{
	struct peer peer;
	struct end end = peer_open(&peer);
	int number = -1;

	peer_do(&peer, end_send, 100);
	peer_begin(&peer, tell_number, 0);
	end_receive(&end, 100);
	expect(read(end.fd, &number, sizeof(number)), sizeof(number));
	peer_await(&peer);
	long copy = syscall(SYS_pidfd_getfd, syscall(SYS_pidfd_open, peer.pid, 0), number, 0);
	put((int)copy, "hello");
	get(end.fd, "hello");
	put(end.fd, "reply");
	get((int)copy, "reply");
	peer_finish(&peer);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("binding");

	ADD_CASE(suite, "handle", WITH_NOTHING, a_name_from_libcs_handle_uses_the_lane);
	tcase_add_loop_test(ADD_CASE(suite, "leaving", WITH_A_LANE,
				     a_file_that_follows_such_a_close_gets_its_own_bytes,
				     a_socket_taken_from_its_own_process_works),
			    stdio_works_on_a_socket_put_under_a_file, 0, 4);
	ADD_CASE(suite, "taking", WITH_NOTHING, a_socket_taken_from_another_process_works);
	/* The sanitizers refuse RTLD_DEEPBIND. */
	if (!getenv("TEST_SANITIZED"))
		add_table(suite, "plug_in", a_deeply_bound_plug_in_uses_the_lane, 4, 2);
	return suite;
}
