/* select(), poll() and epoll, over lanes and the kernel's descriptors together. */
#include <sys/resource.h>
#include <sys/select.h>
#include <sys/timerfd.h>
#include <sys/wait.h>
#include <time.h>

#include "common.h"

int __poll_chk(struct pollfd *fds, nfds_t count, int timeout, size_t room);
int __ppoll_chk(struct pollfd *fds, nfds_t count, const struct timespec *timeout,
		const sigset_t *mask, size_t room);

enum {
	SELECT,
	PSELECT,
	RAW_PSELECT,
	POLL,
	CHECKED_POLL,
	PPOLL,
	CHECKED_PPOLL,
	RAW_PPOLL,
	EPOLL_WAIT,
	EPOLL_PWAIT,
	EPOLL_PWAIT2,
	RAW_EPOLL_PWAIT,
	WAIT_COUNT,
};

static struct task task;
static int set, kind;

static void control(int operation, int fd, uint32_t events)
{
	expect(epoll_ctl(set, operation, fd, &(struct epoll_event){events, {.fd = fd}}), 0);
}

/* A socket keeps its lane only in a set that is known to be waited on through libc. */
static void open_set(void)
{
	set = epoll_create1(0);
	expect(epoll_wait(set, &(struct epoll_event){0}, 1, 0), 0);
}

static void watch(int fd, uint32_t events)
{
	if (!set)
		open_set();
	control(EPOLL_CTL_ADD, fd, events);
}

/* The events of the one descriptor that is ready, which must be `fd`; or 0. */
static uint32_t next_events(int fd, int timeout)
{
	struct epoll_event events[4];
	int count = epoll_wait(set, events, COUNT(events), timeout);

	expect_true(count == 0 || (count == 1 && events[0].data.fd == fd));
	return count ? events[0].events : 0;
}

/* Waits for input on the server, which is in `set`, and returns how many are ready. */
static long wait_for_input(int timeout)
{
	struct timespec time = {timeout / 1000, timeout % 1000 * 1000000L};
	struct pollfd entry = {.fd = SERVER, .events = POLLIN};
	struct epoll_event event;
	fd_set input;

	FD_ZERO(&input);
	FD_SET(SERVER, &input);
	switch (kind) {
	case SELECT:
		return select(SERVER + 1, &input, NULL, NULL,
			      &(struct timeval){time.tv_sec, time.tv_nsec / 1000});
	case PSELECT:
		return pselect(SERVER + 1, &input, NULL, NULL, &time, NULL);
	case RAW_PSELECT:
		return syscall(SYS_pselect6, SERVER + 1, &input, NULL, NULL, &time, NULL);
	case POLL:
		return poll(&entry, 1, timeout);
	case CHECKED_POLL:
		return __poll_chk(&entry, 1, timeout, sizeof(entry));
	case PPOLL:
		return ppoll(&entry, 1, &time, NULL);
	case CHECKED_PPOLL:
		return __ppoll_chk(&entry, 1, &time, NULL, sizeof(entry));
	case RAW_PPOLL:
		return syscall(SYS_ppoll, &entry, 1, &time, NULL, 0);
	case EPOLL_WAIT:
		return epoll_wait(set, &event, 1, timeout);
	case EPOLL_PWAIT:
		return epoll_pwait(set, &event, 1, timeout, NULL);
	case EPOLL_PWAIT2:
		return epoll_pwait2(set, &event, 1, &time, NULL);
	default:
		return syscall(SYS_epoll_pwait, set, &event, 1, timeout, NULL, 0);
	}
}

static void sleep_until_input(void)
{
	ck_assert_msg(wait_for_input(PATIENCE_MS) == 1, "wait %d saw no input", kind);
}

START_TEST(every_wait_sees_input)
{
	watch(SERVER, EPOLLIN);
	for (kind = 0; kind < WAIT_COUNT; kind++) {
		expect(wait_for_input(0), 0);
		expect(wait_for_input(1), 0);
		task_start_blocked(&task, sleep_until_input);
		put(CLIENT, "a");
		task_join(&task);
		expect(wait_for_input(0), 1);
		get(SERVER, "a");
	}
}
END_TEST

/* The thread falls asleep in the kernel, before the accept that lets pairing begin. */
START_TEST(a_wait_from_before_the_lane_sees_input)
{
	static const int kinds[] = {SELECT, POLL, EPOLL_WAIT};
	int listener = listener_open(AF_INET);

	kind = kinds[_i];
	pair.server = end_connect(AF_INET, local_port(listener));
	watch(SERVER, EPOLLIN);
	task_start_blocked(&task, sleep_until_input);
	pair.client = end_accept(listener);
	usleep(5 * MOMENT_MS * 1000);
	put(CLIENT, "a");
	task_join(&task);
	get(SERVER, "a");
	pair_reach_lane(&pair);
}
END_TEST

/* musl's select() does not pass the kernel's update on. */
#ifdef __GLIBC__
#define UPDATES_TIMEOUT true
#else
#define UPDATES_TIMEOUT false
#endif

START_TEST(select_takes_high_descriptors_and_updates_its_timeout)
{
	enum {
		HIGH = 1500,
		BITS = 8 * sizeof(long)
	};
	unsigned long input[HIGH / BITS + 1] = {0}, output[HIGH / BITS + 1] = {0};
	struct timeval time = {.tv_usec = 1000};
	struct rlimit limit;

	getrlimit(RLIMIT_NOFILE, &limit);
	limit.rlim_cur = limit.rlim_max;
	setrlimit(RLIMIT_NOFILE, &limit);
	expect(dup2(SERVER, HIGH), HIGH);
	input[HIGH / BITS] = 1UL << HIGH % BITS;
	expect(select(HIGH + 1, (fd_set *)input, NULL, NULL, &time), 0);
	expect(input[HIGH / BITS] + time.tv_sec + time.tv_usec, UPDATES_TIMEOUT ? 0 : 1000);

	put(CLIENT, "a");
	await_events(SERVER, POLLIN);
	input[HIGH / BITS] = output[HIGH / BITS] = 1UL << HIGH % BITS;
	time.tv_sec = 100;
	expect(select(HIGH + 1, (fd_set *)input, (fd_set *)output, NULL, &time), 2);
	expect(input[HIGH / BITS] & output[HIGH / BITS], 1UL << HIGH % BITS);
	expect_true(time.tv_sec == 99 || time.tv_sec == 100);

	input[(HIGH - 1) / BITS] |= 1UL << (HIGH - 1) % BITS;
	expect_error(select(HIGH + 1, (fd_set *)input, NULL, NULL, &time), EBADF);
}
END_TEST

START_TEST(poll_answers_for_each_entry)
{
	int ends[2];

	expect(pipe(ends), 0);
	put(ends[1], "a");
	put(CLIENT, "a");
	await_events(SERVER, POLLIN);
	struct pollfd entries[] = {
		{SERVER, POLLIN, -1},
		{-1, POLLIN, -1},
		{ends[0], POLLIN, -1},
		{CLIENT, POLLIN, -1},
		{200, POLLIN, -1},
		{SERVER, 0, -1},
		{SERVER, POLLRDNORM | POLLWRNORM, -1},
	};
	const int expected[] = {POLLIN, 0, POLLIN, 0, POLLNVAL, 0, POLLRDNORM | POLLWRNORM};

	expect(poll(entries, COUNT(entries), -1), 4);
	for (int i = 0; i < COUNT(entries); i++)
		expect(entries[i].revents, expected[i]);
}
END_TEST

START_TEST(epoll_ctl_refuses_what_the_kernel_does)
{
	struct epoll_event event = {.events = EPOLLIN};

	set = epoll_create(1);
#ifdef __GLIBC__ /* musl 1.2.3 takes any size */
	expect_error(epoll_create(0), EINVAL);
#endif
	expect_error(epoll_ctl(set, EPOLL_CTL_MOD, SERVER, &event), ENOENT);
	expect_error(epoll_ctl(set, EPOLL_CTL_DEL, SERVER, NULL), ENOENT);
	expect_error(epoll_ctl(CLIENT, EPOLL_CTL_ADD, SERVER, &event), EINVAL);
	expect_error(epoll_ctl(-1, EPOLL_CTL_ADD, SERVER, &event), EBADF);
	expect_error(epoll_wait(SERVER, &event, 1, 0), EINVAL);
	watch(SERVER, EPOLLIN | EPOLLEXCLUSIVE);
	expect_error(epoll_ctl(set, EPOLL_CTL_ADD, SERVER, &event), EEXIST);
	expect_error(epoll_ctl(set, EPOLL_CTL_MOD, SERVER, &event), EINVAL);
	put(CLIENT, "a");
	expect(next_events(SERVER, PATIENCE_MS), EPOLLIN);
	expect(epoll_ctl(set, EPOLL_CTL_DEL, SERVER, NULL), 0);
	expect(next_events(SERVER, 0), 0);
}
END_TEST

/* Event loops such as Redis's change a socket's events by deleting it and adding it again. */
START_TEST(a_deleted_socket_is_gone_until_it_is_added_again)
{
	struct epoll_event event = {.events = EPOLLIN};

	watch(SERVER, EPOLLIN | EPOLLEXCLUSIVE);
	put(CLIENT, "a");
	expect(next_events(SERVER, PATIENCE_MS), EPOLLIN);
	control(EPOLL_CTL_DEL, SERVER, 0);
	expect_error(epoll_ctl(set, EPOLL_CTL_DEL, SERVER, NULL), ENOENT);
	expect_error(epoll_ctl(set, EPOLL_CTL_MOD, SERVER, &event), ENOENT);
	for (int i = 0; i < 2; i++) {
		control(EPOLL_CTL_ADD, SERVER, EPOLLOUT | EPOLLET);
		expect_error(epoll_ctl(set, EPOLL_CTL_ADD, SERVER, &event), EEXIST);
		expect(next_events(SERVER, 0), EPOLLOUT);
		control(EPOLL_CTL_DEL, SERVER, 0);
	}
	control(EPOLL_CTL_ADD, CLIENT, EPOLLOUT);
	control(EPOLL_CTL_DEL, CLIENT, 0);
	expect(next_events(SERVER, 0), 0);
	get(SERVER, "a");

	/* A registration that has been deleted does not tie the socket to its number. */
	int copy = dup(SERVER);
	uint64_t before = leg_bytes(SERVER);
	control(EPOLL_CTL_ADD, copy, EPOLLIN);
	control(EPOLL_CTL_DEL, copy, 0);
	expect(close(copy), 0);
	put(CLIENT, "b");
	get(SERVER, "b");
	expect_lane_carried_all(SERVER, before);
}
END_TEST

START_TEST(each_arrival_is_one_edge)
{
	uint64_t before = leg_bytes(SERVER);

	watch(SERVER, EPOLLIN | EPOLLRDHUP | EPOLLET);
	for (int i = 0; i < 3; i++) {
		put(CLIENT, "a");
		expect(next_events(SERVER, PATIENCE_MS), EPOLLIN);
		/* Unread bytes that move to TCP arrive a second time, which spoils the attempt. */
		if (next_events(SERVER, i)) {
			expect_true(lanes_expected() && leg_bytes(SERVER) != before);
			expect_lane(false);
			return;
		}
	}
	control(EPOLL_CTL_MOD, SERVER, EPOLLIN | EPOLLRDHUP | EPOLLET);
	expect(next_events(SERVER, 0), EPOLLIN);
	get(SERVER, "aaa");
	end_shut_down(&pair.client, SHUT_WR);
	expect(next_events(SERVER, PATIENCE_MS), EPOLLIN | EPOLLRDHUP);
}
END_TEST

START_TEST(room_after_a_lack_is_an_edge)
{
	watch(CLIENT, EPOLLOUT | EPOLLET);
	expect(next_events(CLIENT, 0), EPOLLOUT);
	size_t size = fill(&pair.client);
	expect(next_events(CLIENT, 0), 0);
	end_receive(&pair.server, size);
	expect(next_events(CLIENT, PATIENCE_MS), EPOLLOUT);
}
END_TEST

START_TEST(one_shot_fires_once)
{
	watch(SERVER, EPOLLIN | EPOLLONESHOT);
	put(CLIENT, "a");
	expect(next_events(SERVER, PATIENCE_MS), EPOLLIN);
	put(CLIENT, "b");
	expect(next_events(SERVER, MOMENT_MS), 0);
	control(EPOLL_CTL_MOD, SERVER, EPOLLIN | EPOLLOUT | EPOLLONESHOT);
	expect(next_events(SERVER, 0), EPOLLIN | EPOLLOUT);
	expect(next_events(SERVER, 0), 0);
}
END_TEST

/* Returns whether the byte went on a lane. */
static bool pass_a_byte(uint32_t events)
{
	uint64_t before = leg_bytes(CLIENT);

	put(SERVER, "a");
	expect(next_events(CLIENT, PATIENCE_MS), EPOLLIN);
	get(CLIENT, "a");
	expect_error(recv(CLIENT, &(char){0}, 1, MSG_DONTWAIT), EAGAIN);
	expect(next_events(CLIENT, 0), 0);
	if (events & EPOLLONESHOT)
		control(EPOLL_CTL_MOD, CLIENT, events);
	return leg_bytes(CLIENT) == before;
}

START_TEST(a_registration_lasts_from_before_the_connect_to_after_the_lane)
{
	const uint32_t events = EPOLLIN | (uint32_t[]){0, EPOLLET, EPOLLONESHOT}[_i];
	int listener = listener_open(AF_INET);
	struct sockaddr_storage address;
	socklen_t length = test_address(AF_INET, local_port(listener), &address);

	CLIENT = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
	watch(CLIENT, EPOLLOUT);
	expect_error(connect(CLIENT, (struct sockaddr *)&address, length), EINPROGRESS);
	expect(next_events(CLIENT, PATIENCE_MS), EPOLLOUT);
	control(EPOLL_CTL_MOD, CLIENT, events);
	pair.server = end_accept(listener);
	for (int64_t started = now_ms(); pass_a_byte(events) != lanes_expected();)
		expect_true(now_ms() - started < PATIENCE_MS);
	expect(pass_a_byte(events), lanes_expected());
	expect(fclose(fdopen(dup(SERVER), "r")), 0);
	expect(pass_a_byte(events), false);
	expect(pass_a_byte(events), false);
}
END_TEST

START_TEST(a_registration_follows_the_open_file)
{
	int number = SERVER, copy = dup(SERVER);

	watch(SERVER, EPOLLIN);
	close(SERVER);
	put(CLIENT, "a");
	expect(next_events(number, PATIENCE_MS), EPOLLIN);
	close(copy);
	expect(next_events(number, MOMENT_MS), 0);
}
END_TEST

START_TEST(a_copy_of_a_set_is_the_same_set)
{
	watch(SERVER, EPOLLIN);
	int original = set;
	set = dup(original);
	close(original);
	put(CLIENT, "a");
	expect(next_events(SERVER, PATIENCE_MS), EPOLLIN);
	control(EPOLL_CTL_MOD, SERVER, EPOLLOUT);
	expect(next_events(SERVER, 0), EPOLLOUT);
}
END_TEST

static int outer;

static void wait_for_set(void)
{
	struct pollfd entry = {.fd = set, .events = POLLIN};

	if (outer)
		expect(epoll_wait(outer, &(struct epoll_event){0}, 1, PATIENCE_MS), 1);
	else
		expect(poll(&entry, 1, PATIENCE_MS), 1);
	expect(next_events(SERVER, 0), EPOLLIN);
}

START_TEST(a_set_can_be_polled_or_nested)
{
	watch(SERVER, EPOLLIN);
	if (_i) {
		outer = epoll_create1(0);
		expect(epoll_ctl(outer, EPOLL_CTL_ADD, set,
				 &(struct epoll_event){.events = EPOLLIN}),
		       0);
	}
	for (int round = 0; round < 3; round++) {
		expect(events_now(set), 0);
		/* Traffic the other way is no event. */
		put(SERVER, "b");
		get(CLIENT, "b");
		expect(events_now(set), 0);
		task_start_blocked(&task, wait_for_set);
		put(CLIENT, "a");
		task_join(&task);
		expect(next_events(SERVER, PATIENCE_MS), EPOLLIN);
		get(SERVER, "a");
		expect(next_events(SERVER, 0), 0);
	}
}
END_TEST

START_TEST(an_inherited_set_works)
{
	watch(SERVER, EPOLLIN);
	put(CLIENT, "a");
	pid_t child = fork();
	if (!child) {
		expect(next_events(SERVER, PATIENCE_MS), EPOLLIN);
		get(SERVER, "a");
		_exit(EXIT_SUCCESS);
	}
	child_await(child);
	expect(next_events(SERVER, 0), 0);
	put(CLIENT, "b");
	expect(next_events(SERVER, PATIENCE_MS), EPOLLIN);
}
END_TEST

/* The program that gets the set waits on it in the kernel alone. */
START_TEST(a_set_that_is_passed_on_works)
{
	_Alignas(struct cmsghdr) char space[CMSG_SPACE(sizeof(int))] = {0};
	struct cmsghdr *header = (struct cmsghdr *)space;
	struct msghdr message = {.msg_iov = &(struct iovec){&(char){0}, 1},
				 .msg_iovlen = 1,
				 .msg_control = space,
				 .msg_controllen = sizeof(space)};
	int ends[2];

	watch(SERVER, EPOLLIN);
	expect(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
	*header = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof(int)),
				   .cmsg_level = SOL_SOCKET,
				   .cmsg_type = SCM_RIGHTS};
	memcpy(CMSG_DATA(header), &set, sizeof(int));
	expect(sendmsg(ends[0], &message, 0), 1);
	expect(recvmsg(ends[1], &message, 0), 1);
	memcpy(&set, CMSG_DATA(header), sizeof(int));
	put(CLIENT, "a");
	expect(next_events(SERVER, PATIENCE_MS), EPOLLIN);
}
END_TEST

START_TEST(a_busy_lane_starves_nothing)
{
	int listener = listener_open(AF_INET), timer = timerfd_create(CLOCK_MONOTONIC, 0), ends[2];
	struct epoll_event event;

	expect(pipe(ends), 0);
	put(CLIENT, "never read");
	watch(SERVER, EPOLLIN);
	watch(listener, EPOLLIN);
	watch(timer, EPOLLIN);
	watch(ends[0], EPOLLIN);
	for (int i = 0; i < 1000; i++)
		expect(epoll_wait(set, &event, 1, -1), 1);
	end_connect(AF_INET, local_port(listener));
	timerfd_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = 1000}, NULL);
	put(ends[1], "a");
	for (int left = 3; left;) {
		expect(epoll_wait(set, &event, 1, -1), 1);
		if (event.data.fd != SERVER) {
			control(EPOLL_CTL_DEL, event.data.fd, 0);
			left--;
		}
	}
}
END_TEST

static int64_t processor_ms(void)
{
	struct timespec used;

	clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
	return used.tv_sec * 1000 + used.tv_nsec / 1000000;
}

/* Its peer has gone, the end has been reported, and the last bytes stay unread. */
START_TEST(a_closed_lane_burns_nothing)
{
	const int idle_ms = 400;

	watch(SERVER, EPOLLIN | EPOLLET);
	put(CLIENT, "never read");
	end_close(&pair.client, 0);
	await_events(SERVER, POLLRDHUP);
	while (next_events(SERVER, 5 * MOMENT_MS))
		;
	int64_t before = processor_ms();
	expect(next_events(SERVER, idle_ms / 2), 0);
	expect(poll(&(struct pollfd){.fd = SERVER, .events = POLLPRI}, 1, idle_ms / 2), 0);
	expect_true(processor_ms() - before < idle_ms / 4);
}
END_TEST

START_TEST(a_thread_that_never_sleeps_still_hands_back)
{
	struct pair other;
	int status;

	pair_open(&other);
	pid_t child = fork();
	if (!child)
		_exit(write(CLIENT, "child", 5) != 5);
	while (!waitpid(child, &status, WNOHANG))
		expect(poll(&(struct pollfd){.fd = other.server.fd, .events = POLLIN}, 1, 0), 0);
	expect(status, 0);
	get(SERVER, "child");
}
END_TEST

START_TEST(closing_removes_a_one_shot_from_before_the_lane)
{
	struct epoll_event event = {.events = EPOLLOUT | EPOLLRDHUP | EPOLLONESHOT};
	int listener = listener_open(AF_INET);
	uint64_t before;

	open_set();
	pair.client = end_connect(AF_INET, local_port(listener));
	expect(epoll_ctl(set, EPOLL_CTL_ADD, CLIENT, &event), 0);
	pair.server = end_accept(listener);
	/* The other direction stays on TCP until the registration is changed. */
	do {
		before = leg_bytes(SERVER);
		put(CLIENT, "a");
		get(SERVER, "a");
	} while (lanes_expected() && leg_bytes(SERVER) != before);
	expect(close(CLIENT), 0);
	expect(epoll_wait(set, &event, 1, 0), 0);
}
END_TEST

/* Erlang leaves such a registration behind when it moves a busy socket to another set. */
START_TEST(a_one_shot_that_stays_fired_keeps_no_byte_on_tcp)
{
	struct epoll_event event = {.events = EPOLLIN | EPOLLONESHOT};
	int listener = listener_open(AF_INET), first = epoll_create1(0);

	pair.client = end_connect(AF_INET, local_port(listener));
	expect(epoll_ctl(first, EPOLL_CTL_ADD, CLIENT, &event), 0);
	pair.server = end_accept(listener);
	put(SERVER, "a");
	expect(epoll_wait(first, &event, 1, PATIENCE_MS), 1);
	get(CLIENT, "a");
	watch(CLIENT, EPOLLIN);
	for (int64_t started = now_ms(); pass_a_byte(EPOLLIN) != lanes_expected();)
		expect_true(now_ms() - started < PATIENCE_MS);
	put(SERVER, "b");
	expect(next_events(CLIENT, PATIENCE_MS), EPOLLIN);
	expect(epoll_wait(first, &event, 1, 0), 0);
	event.events = EPOLLIN | EPOLLONESHOT;
	expect(epoll_ctl(first, EPOLL_CTL_MOD, CLIENT, &event), 0);
	expect(epoll_wait(first, &event, 1, 0), 1);
	expect(epoll_wait(first, &event, 1, 0), 0);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("waiting");
	TCase *on_lane =
		ADD_CASE(suite, "on_a_lane", STAYING_ON_A_LANE, every_wait_sees_input,
			 select_takes_high_descriptors_and_updates_its_timeout,
			 poll_answers_for_each_entry, epoll_ctl_refuses_what_the_kernel_does,
			 one_shot_fires_once, a_deleted_socket_is_gone_until_it_is_added_again,
			 a_copy_of_a_set_is_the_same_set, a_busy_lane_starves_nothing);
	TCase *switching = ADD_CASE(suite, "switching", WITH_NOTHING,
				    closing_removes_a_one_shot_from_before_the_lane,
				    a_one_shot_that_stays_fired_keeps_no_byte_on_tcp);

	tcase_add_loop_test(on_lane, a_set_can_be_polled_or_nested, 0, 2);
	tcase_add_loop_test(switching, a_wait_from_before_the_lane_sees_input, 0, 3);
	tcase_add_loop_test(switching,
			    a_registration_lasts_from_before_the_connect_to_after_the_lane, 0, 3);
	ADD_CASE(suite, "leaving", WITH_A_LANE, each_arrival_is_one_edge,
		 room_after_a_lack_is_an_edge, a_registration_follows_the_open_file,
		 a_set_that_is_passed_on_works, a_closed_lane_burns_nothing);
	if (!HAS_THREAD_SANITIZER)
		ADD_CASE(suite, "forking", WITH_A_LANE, an_inherited_set_works,
			 a_thread_that_never_sleeps_still_hands_back);
	return suite;
}
