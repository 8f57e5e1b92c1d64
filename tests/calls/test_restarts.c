/* Without the preload, a blocked r* call obeys the SA_RESTART of the one handler that ran. */
#include <arpa/inet.h>
#include <pthread.h>

#include "rsocket/fixture.h"

#define SIGNALS 20

static pthread_t blocked;
static struct sockaddr_in address = {.sin_family = AF_INET};
static _Atomic bool was_interrupted;

static void do_nothing(int signal)
{
	(void)signal;
}

static void disturb(void)
{
	for (int i = 0; i < SIGNALS; i++) {
		usleep(2000);
		pthread_kill(blocked, SIGUSR1);
	}
}

static void *call_between_signals(void *unused)
{
	disturb();
	int fd = rsocket(AF_INET, SOCK_STREAM, 0);
	assert_ok(rconnect(fd, (struct sockaddr *)&address, sizeof(address)));
	disturb();
	ck_assert_int_eq(rsend(fd, "a", 1, 0), 1);
	for (; !was_interrupted; usleep(20000))
		pthread_kill(blocked, SIGUSR2);
	return unused;
}

START_TEST(each_handler_decides_for_itself)
{
	int listener = rsocket(AF_INET, SOCK_STREAM, 0);
	pthread_t caller;
	char byte;

	sigaction(SIGUSR1, &(struct sigaction){.sa_handler = do_nothing, .sa_flags = SA_RESTART},
		  NULL);
	sigaction(SIGUSR2, &(struct sigaction){.sa_handler = do_nothing}, NULL);
	blocked = pthread_self();
	inet_pton(AF_INET, getenv("RSPRELOAD_VIA") ? getenv("TEST_RDMA_ADDRESS") : "127.0.0.1",
		  &address.sin_addr);
	assert_ok(rbind(listener, (struct sockaddr *)&address, sizeof(address)));
	assert_ok(rlisten(listener, 1));
	assert_ok(
		rgetsockname(listener, (struct sockaddr *)&address, &(socklen_t){sizeof(address)}));
	assert_ok(pthread_create(&caller, NULL, call_between_signals, NULL));
	int fd = raccept(listener, NULL, NULL);
	ck_assert_int_ge(fd, 0);
	ck_assert_int_eq(rrecv(fd, &byte, 1, 0), 1);
	assert_fails(rrecv(fd, &byte, 1, 0), EINTR);
	assert_fails(raccept(listener, NULL, NULL), EINTR);
	was_interrupted = true;
	pthread_join(caller, NULL);
}

Suite *test_suite(void)
{
	Suite *suite = suite_create("restarts");
	TCase *tests = tcase_create("restarts");

	tcase_set_timeout(tests, 60);
	tcase_add_test(tests, each_handler_decides_for_itself);
	suite_add_tcase(suite, tests);
	return suite;
}
