/* The service thread, around an allocator that takes a lock whenever a thread starts or ends. */
#include <pthread.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "support/suite.h"
#include "wait/service.h"

#define LOCKED_MICROSECONDS 20000

static _Atomic bool allocator_is_locked;
static void *(*thread_body)(void *argument);

static void use_allocator(void)
{
	allocator_is_locked = true;
	usleep(LOCKED_MICROSECONDS);
	allocator_is_locked = false;
}

static void *start_and_end_slowly(void *argument)
{
	use_allocator();
	thread_body(argument);
	use_allocator();
	return NULL;
}

__typeof__(pthread_create) __real_pthread_create, __wrap_pthread_create;

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes,
			  void *(*body)(void *), void *argument)
{
	thread_body = body;
	return __real_pthread_create(thread, attributes, start_and_end_slowly, argument);
}

static void expect_a_free_allocator_in_the_child(void)
{
	uint64_t deadline = clock_after(2 * SECOND);
	int status;

	while (!allocator_is_locked && clock_until(deadline))
		usleep(100);
	pid_t child = fork();
	if (!child)
		_exit(allocator_is_locked ? EXIT_FAILURE : EXIT_SUCCESS);
	ck_assert_int_eq(waitpid(child, &status, 0), child);
	ck_assert_int_eq(status, 0);
}

static int do_nothing(void *unused)
{
	(void)unused;
	return 0;
}

START_TEST(a_fork_waits_for_the_thread_to_start)
{
	ck_assert_int_eq(service_hold(), 0);
	expect_a_free_allocator_in_the_child();
}
END_TEST

START_TEST(a_fork_waits_for_the_thread_to_end)
{
	ck_assert_int_eq(service_call(do_nothing, NULL), 0);
	service_stop(clock_now());
	expect_a_free_allocator_in_the_child();
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("service");
	TCase *forks = tcase_create("forks");

	tcase_set_timeout(forks, 20);
	tcase_add_test(forks, a_fork_waits_for_the_thread_to_start);
	tcase_add_test(forks, a_fork_waits_for_the_thread_to_end);
	suite_add_tcase(suite, forks);
	return suite;
}
