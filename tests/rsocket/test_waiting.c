/* rpoll(), rselect() and repoll_*(). */
#include <pthread.h>

#include "fixture.h"

static int watch(int fd, uint32_t events)
{
	int set = repoll_create(EPOLL_CLOEXEC);

	ck_assert_int_ge(set, 0);
	assert_ok(repoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){events, {.fd = fd}}));
	return set;
}

static void expect_event(int set, int fd, uint32_t events)
{
	struct epoll_event got[2];

	ck_assert_int_eq(repoll_wait(set, got, 2, PATIENCE), 1);
	ck_assert_int_eq(got[0].data.fd, fd);
	ck_assert_uint_eq(got[0].events, events);
}

static void expect_nothing(int set)
{
	struct epoll_event got;

	ck_assert_int_eq(repoll_wait(set, &got, 1, 20), 0);
}

static void *send_soon(void *argument)
{
	usleep(30000);
	send_text(*(int *)argument, "x");
	return NULL;
}

START_TEST(poll_mixes_rsockets_and_other_descriptors)
{
	struct pair pair = connected_pair();
	pthread_t sender;
	int ends[2];

	assert_ok(pipe(ends));
	struct pollfd fds[] = {{pair.server, POLLIN, 0}, {ends[0], POLLIN, 0}, {-1, POLLIN, 0}};
	ck_assert_int_eq(rpoll(fds, 3, 10), 0);
	assert_ok(pthread_create(&sender, NULL, send_soon, &pair.client));
	ck_assert_int_eq(rpoll(fds, 3, -1), 1);
	ck_assert_int_eq(fds[0].revents, POLLIN);
	ck_assert_int_eq(write(ends[1], "x", 1), 1);
	ck_assert_int_eq(rpoll(fds, 3, -1), 2);
	ck_assert_int_eq(fds[1].revents, POLLIN);
	pthread_join(sender, NULL);
}

START_TEST(select_marks_what_is_ready)
{
	struct pair pair = connected_pair();
	struct timeval time = {.tv_usec = 10000};
	fd_set input, output;

	FD_ZERO(&input);
	FD_ZERO(&output);
	FD_SET(pair.server, &input);
	ck_assert_int_eq(rselect(FD_SETSIZE, &input, NULL, NULL, &time), 0);
	ck_assert_int_eq(time.tv_usec, 0);
	send_text(pair.client, "x");
	await(pair.server, POLLIN);
	FD_SET(pair.server, &input);
	FD_SET(pair.client, &input);
	FD_SET(pair.client, &output);
	ck_assert_int_eq(rselect(FD_SETSIZE, &input, &output, NULL, NULL), 2);
	ck_assert(FD_ISSET(pair.server, &input) && !FD_ISSET(pair.client, &input));
	ck_assert(FD_ISSET(pair.client, &output));
}

START_TEST(the_low_water_mark_holds_input_back)
{
	struct pair pair = connected_pair();
	struct pollfd entry = {pair.server, POLLIN, 0};

	set_number(pair.server, SOL_SOCKET, SO_RCVLOWAT, 4);
	send_text(pair.client, "abc");
	ck_assert_int_eq(rpoll(&entry, 1, 50), 0);
	send_text(pair.client, "d");
	await(pair.server, POLLIN);
}

START_TEST(a_level_is_reported_while_it_lasts)
{
	struct pair pair = connected_pair();
	int set = watch(pair.server, EPOLLIN);
	pthread_t sender;

	expect_nothing(set);
	assert_ok(pthread_create(&sender, NULL, send_soon, &pair.client));
	expect_event(set, pair.server, EPOLLIN);
	expect_event(set, pair.server, EPOLLIN);
	expect_text(pair.server, "x");
	expect_nothing(set);
	pthread_join(sender, NULL);
	assert_ok(rclose(set));
}

START_TEST(every_arrival_is_an_edge)
{
	struct pair pair = connected_pair();
	int set = watch(pair.server, EPOLLIN | EPOLLRDHUP | EPOLLET);

	for (int i = 0; i < 2; i++) {
		send_text(pair.client, "x");
		expect_event(set, pair.server, EPOLLIN);
		expect_nothing(set);
	}
	assert_ok(rclose(pair.client));
	expect_event(set, pair.server, EPOLLIN | EPOLLRDHUP);
}

START_TEST(returning_room_is_an_edge)
{
	struct pair pair = connected_pair();
	int set = watch(pair.client, EPOLLOUT | EPOLLET);

	expect_event(set, pair.client, EPOLLOUT);
	expect_nothing(set);

	size_t queued = fill_up(pair.client);
	char *bytes = malloc(queued);
	ck_assert_int_eq(rrecv(pair.server, bytes, queued, MSG_WAITALL), queued);
	free(bytes);
	expect_event(set, pair.client, EPOLLOUT);
}

START_TEST(a_one_shot_waits_to_be_armed_again)
{
	struct pair pair = connected_pair();
	struct epoll_event again = {EPOLLIN | EPOLLONESHOT, {.fd = pair.server}};
	int set = watch(pair.server, again.events);

	send_text(pair.client, "x");
	expect_event(set, pair.server, EPOLLIN);
	send_text(pair.client, "y");
	expect_nothing(set);
	assert_ok(repoll_ctl(set, EPOLL_CTL_MOD, pair.server, &again));
	expect_event(set, pair.server, EPOLLIN);
}

START_TEST(a_set_sees_clients_and_forgets_closed_members)
{
	int listener = listener_at(here(AF_INET));
	int set = watch(listener, EPOLLIN);

	expect_nothing(set);
	client_of(name_of(listener));
	expect_event(set, listener, EPOLLIN);
	assert_ok(rclose(listener));
	expect_nothing(set);
}

START_TEST(a_set_gives_epolls_errors)
{
	struct pair pair = connected_pair();
	struct epoll_event event = {.events = EPOLLIN};
	int set = watch(pair.server, EPOLLIN);
	volatile int none = 0;

	assert_fails(repoll_create(1), EINVAL);
	assert_fails(repoll_ctl(set, EPOLL_CTL_ADD, pair.server, &event), EEXIST);
	assert_fails(repoll_ctl(set, EPOLL_CTL_MOD, pair.client, &event), ENOENT);
	assert_fails(repoll_ctl(set, EPOLL_CTL_ADD, pair.client, NULL), EFAULT);
	assert_fails(repoll_ctl(set, EPOLL_CTL_ADD, 999, &event), EBADF);
	assert_fails(repoll_ctl(set, EPOLL_CTL_ADD, set, &event), EINVAL);
	assert_fails(repoll_ctl(pair.client, EPOLL_CTL_ADD, pair.server, &event), EINVAL);
	assert_fails(repoll_wait(set, &event, none, 0), EINVAL);
	assert_fails(repoll_wait(999, &event, 1, 0), EBADF);
	assert_ok(repoll_ctl(set, EPOLL_CTL_DEL, pair.server, NULL));
	assert_fails(repoll_ctl(set, EPOLL_CTL_DEL, pair.server, NULL), ENOENT);
}

void add_waiting_tests(Suite *suite)
{
	TCase *tests = add_case(suite, "waiting");

	tcase_add_test(tests, poll_mixes_rsockets_and_other_descriptors);
	tcase_add_test(tests, select_marks_what_is_ready);
	tcase_add_test(tests, the_low_water_mark_holds_input_back);
	tcase_add_test(tests, a_level_is_reported_while_it_lasts);
	tcase_add_test(tests, every_arrival_is_an_edge);
	tcase_add_test(tests, returning_room_is_an_edge);
	tcase_add_test(tests, a_one_shot_waits_to_be_armed_again);
	tcase_add_test(tests, a_set_sees_clients_and_forgets_closed_members);
	tcase_add_test(tests, a_set_gives_epolls_errors);
}
