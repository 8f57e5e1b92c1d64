/*
 * liburing makes its system calls inline, so nothing announces its rings. This program has a static
 * copy, which leaves no trace until it makes one, and loads the shared one where a test says so.
 */
#include <dlfcn.h>
#include <liburing.h>

#include "common.h"

static struct io_uring ring;

static void make_ring(void)
{
	expect(io_uring_queue_init(2, &ring, 0), 0);
}

static void load_library(void)
{
	expect_true(dlopen("liburing.so.2", RTLD_NOW | RTLD_LOCAL));
}

/* For long enough to pair, if it were going to. */
static void talk_on_tcp(void)
{
	pair_connect(&pair);
	for (int64_t started = now_ms(); now_ms() - started < (verbs_expected() ? 1000 : 100);
	     usleep(2000))
		expect(pair_is_on_lane(&pair), false);
}

/* Only the waiting goes through the ring, which no counter of the socket's would show. */
static void wait_through_ring(void)
{
	struct io_uring_cqe *completion;

	io_uring_prep_poll_add(io_uring_get_sqe(&ring), SERVER, POLLIN);
	expect(io_uring_submit(&ring), 1);
	put(CLIENT, "a");
	expect(io_uring_wait_cqe(&ring, &completion), 0);
	expect(completion->res & POLLIN, POLLIN);
	get(SERVER, "a");
}

START_TEST(a_ring_keeps_connections_on_tcp)
{
	make_ring();
	talk_on_tcp();
	wait_through_ring();
}
END_TEST

START_TEST(so_does_the_library_before_its_first_ring)
{
	load_library();
	talk_on_tcp();
	make_ring();
	wait_through_ring();
}
END_TEST

START_TEST(the_next_pairing_hands_back_the_lanes_from_before_a_ring)
{
	struct pair earlier;

	pair_open(&earlier);
	make_ring();
	/* Looks are spaced by what they cost. */
	for (int64_t started = now_ms(); pair_is_on_lane(&earlier); pair_close(&pair)) {
		expect_true(now_ms() - started < PATIENCE_MS);
		pair_connect(&pair);
		for (int i = 0; i < MOMENT_MS; i++, usleep(1000))
			pair_is_on_lane(&pair);
	}
	pair = earlier;
	wait_through_ring();
}
END_TEST

START_TEST(the_operator_can_vouch_for_the_rings)
{
	load_library();
	make_ring();
	pair_open(&pair);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("liburing");

	if (getenv("RSPRELOAD_IO_URING"))
		ADD_CASE(suite, "files", WITH_NOTHING, the_operator_can_vouch_for_the_rings);
	else
		ADD_CASE(suite, "sockets", WITH_NOTHING, a_ring_keeps_connections_on_tcp,
			 so_does_the_library_before_its_first_ring,
			 the_next_pairing_hands_back_the_lanes_from_before_a_ring);
	return suite;
}
