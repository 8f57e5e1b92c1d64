/* A program that is linked with the shared liburing has lanes until a ring meets a socket. */
#include <dlfcn.h>
#include <liburing.h>
#include <sys/mman.h>

#include "common.h"

static struct io_uring ring;
static char bytes[16];

static struct io_uring_sqe *request(void)
{
	return io_uring_get_sqe(&ring);
}

static int completed(void)
{
	struct __kernel_timespec patience = {.tv_sec = PATIENCE_MS / 1000};
	struct io_uring_cqe *completion;

	expect(io_uring_wait_cqe_timeout(&ring, &completion, &patience), 0);
	int result = completion->res;
	io_uring_cqe_seen(&ring, completion);
	return result;
}

static int submitted(void)
{
	expect(io_uring_submit(&ring), 1);
	return completed();
}

static void open_ring_and_pair(void)
{
	expect(io_uring_queue_init(4, &ring, 0), 0);
	pair_open(&pair);
}

START_TEST(work_on_files_costs_no_lane)
{
	int file = fileno(tmpfile());

	open_ring_and_pair();
	io_uring_prep_write(request(), file, "words", 5, 0);
	expect(submitted(), 5);
	io_uring_prep_fsync(request(), file, 0);
	expect(submitted(), 0);
	expect(io_uring_register_files(&ring, &file, 1), 0);
	struct io_uring_sqe *fixed = request();
	io_uring_prep_read(fixed, 0, bytes, sizeof(bytes), 0);
	fixed->flags |= IOSQE_FIXED_FILE;
	expect(submitted(), 5);
	ck_assert_str_eq(bytes, "words");
	expect_lane(pair_is_on_lane(&pair));
	io_uring_queue_exit(&ring);
	pair_open(&pair);
}
END_TEST

static void by_recv(void)
{
	io_uring_prep_recv(request(), SERVER, bytes, 4, MSG_WAITALL);
	expect(submitted(), 4);
}

static void by_read_behind_other_work(void)
{
	io_uring_prep_nop(request());
	io_uring_prep_read(request(), SERVER, bytes, 4, 0);
	expect(io_uring_submit_and_wait(&ring, 1), 2);
	expect(completed() + completed(), 4);
}

static void by_a_registered_file(void)
{
	expect(io_uring_register_files(&ring, &(int){-1}, 1), 0);
	expect(io_uring_register_files_update(&ring, 0, &SERVER, 1), 1);
	struct io_uring_sqe *fixed = request();
	io_uring_prep_read(fixed, 0, bytes, 4, 0);
	fixed->flags |= IOSQE_FIXED_FILE;
	expect(submitted(), 4);
}

static void by_waiting_alone(void)
{
	io_uring_prep_poll_add(request(), SERVER, POLLIN);
	expect(submitted() & POLLIN, POLLIN);
	expect(recv(SERVER, bytes, 4, MSG_WAITALL), 4);
}

/* As another language's binding does. */
static void by_a_function_that_was_looked_up(void)
{
	int (*submit)(struct io_uring *) = (int (*)(struct io_uring *))dlsym(
		dlopen("liburing.so.2", RTLD_NOW), "io_uring_submit");

	io_uring_prep_recv(request(), SERVER, bytes, 4, MSG_WAITALL);
	expect(submit(&ring), 1);
	expect(completed(), 4);
}

static void by_entering_the_kernel_itself(void)
{
	io_uring_prep_recv(request(), SERVER, bytes, 4, MSG_WAITALL);
	ring.sq.sqe_head = ring.sq.sqe_tail;
	io_uring_smp_store_release(ring.sq.ktail, ring.sq.sqe_tail);
	expect(syscall(SYS_io_uring_enter, ring.ring_fd, 1, 0, 0, NULL, 0), 1);
	expect(completed(), 4);
}

static void by_long_requests(void)
{
	io_uring_queue_exit(&ring);
	expect(io_uring_queue_init(4, &ring, IORING_SETUP_SQE128), 0);
	by_read_behind_other_work();
}

/* The loader fills this pointer before any constructor runs. */
static int (*volatile const early_submit)(struct io_uring *) = io_uring_submit;

static void by_a_pointer_in_data(void)
{
	io_uring_prep_recv(request(), SERVER, bytes, 4, MSG_WAITALL);
	expect(early_submit(&ring), 1);
	expect(completed(), 4);
}

static void (*const ways[])(void) = {by_recv,
				     by_read_behind_other_work,
				     by_a_registered_file,
				     by_waiting_alone,
				     by_a_function_that_was_looked_up,
				     by_entering_the_kernel_itself,
				     by_long_requests,
				     by_a_pointer_in_data};

START_TEST(a_ring_finds_the_bytes_that_were_on_the_lane)
{
	open_ring_and_pair();
	put(CLIENT, "ping");
	await_unread(SERVER, 4);
	ways[_i]();
	ck_assert_str_eq(bytes, "ping");
	put(SERVER, "po");
	io_uring_prep_send(request(), SERVER, "ng", 2, 0);
	expect(submitted(), 2);
	get(CLIENT, "pong");
}
END_TEST

START_TEST(a_request_that_waits_keeps_later_connections_on_tcp)
{
	expect(io_uring_queue_init(4, &ring, 0), 0);
	pair_connect(&pair);
	io_uring_prep_poll_add(request(), SERVER, POLLRDHUP);
	expect(io_uring_submit(&ring), 1);
	pair_connect(&pair);
	for (int i = 0; i < 50; i++, usleep(2000))
		expect(pair_is_on_lane(&pair), false);
}
END_TEST

/* To us, that is what a ring of another copy of liburing looks like. */
START_TEST(ring_memory_that_is_not_accounted_for_keeps_connections_on_tcp)
{
	expect(io_uring_queue_init(4, &ring, 0), 0);
	expect_true(mmap(NULL, ring.sq.ring_sz, PROT_READ, MAP_SHARED, ring.ring_fd,
			 IORING_OFF_SQ_RING) != MAP_FAILED);
	pair_connect(&pair);
	for (int i = 0; i < 50; i++, usleep(2000))
		expect(pair_is_on_lane(&pair), false);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("shared liburing");
	TCase *rings = ADD_CASE(suite, "rings", WITH_NOTHING, work_on_files_costs_no_lane,
				a_request_that_waits_keeps_later_connections_on_tcp,
				ring_memory_that_is_not_accounted_for_keeps_connections_on_tcp);

	tcase_add_loop_test(rings, a_ring_finds_the_bytes_that_were_on_the_lane, 0, COUNT(ways));
	return suite;
}
