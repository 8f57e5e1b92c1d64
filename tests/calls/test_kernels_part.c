/* What a lane does not carry is the kernel's, and what concerns no lane is libc's. */
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/signalfd.h>

#include "base/sys.h"
#include "behaviour/common.h"

#define POLLERS 12
#define BURSTS 200
#define BURST 4

static struct task tasks[POLLERS];

static void ask_for_something_else(int fd, int what)
{
	union {
		struct cmsghdr header;
		char bytes[CMSG_SPACE(sizeof(int))];
	} control = {{.cmsg_len = CMSG_LEN(sizeof(int)),
		      .cmsg_level = SOL_SOCKET,
		      .cmsg_type = SO_TIMESTAMPING}};

	switch (what) {
	case 0:
		set_option(fd, SOL_SOCKET, SO_RCVLOWAT, 2);
		break;
	case 1:
		set_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, 16 * 1024);
		break;
	case 2:
		set_option(fd, SOL_SOCKET, SO_SELECT_ERR_QUEUE, true);
		break;
	case 3:
		expect(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){-1, 0},
				  sizeof(struct timeval)),
		       0);
		break;
	case 4:
		expect_error(fcntl(fd, F_SETLEASE, F_RDLCK), EINVAL);
		break;
	case 5:
		expect_error(ioctl(fd, FIOQSIZE, &(int64_t){0}), ENOTTY);
		break;
	case 6:
		expect(send(fd, "", 0, MSG_PROXY), 0);
		break;
	default:
		expect(sendmsg(fd,
			       &(struct msghdr){.msg_control = &control,
						.msg_controllen = sizeof(control)},
			       0),
		       0);
	}
}

START_TEST(anything_else_moves_it_to_tcp)
{
	pair_open(&pair);
	put(SERVER, "unread");
	ask_for_something_else(CLIENT, _i);
	await_unread(CLIENT, 6);
	get(CLIENT, "unread");

	uint64_t before = leg_bytes(SERVER);
	put(CLIENT, "after");
	get(SERVER, "after");
	expect(leg_bytes(SERVER), before + 5);
	if (_i == 3)
		expect_error(read(CLIENT, &(char){0}, 1), EAGAIN);
}
END_TEST

START_TEST(a_listener_passes_that_on)
{
	int listener = listener_open(AF_INET);

	ask_for_something_else(listener, _i + 1);
	pair.client = end_connect(AF_INET, local_port(listener));
	pair.server = end_accept(listener);
	for (int i = 0; i < 50; i++, usleep(2000))
		expect(pair_is_on_lane(&pair), false);
}
END_TEST

START_TEST(what_services_set_costs_no_lane)
{
	static const int options[][3] = {
		{IPPROTO_TCP, TCP_NODELAY, 1},	 {IPPROTO_TCP, TCP_QUICKACK, 1},
		{IPPROTO_TCP, TCP_KEEPCNT, 3},	 {IPPROTO_TCP, TCP_USER_TIMEOUT, 20000},
		{IPPROTO_TCP, TCP_MAXSEG, 1400}, {IPPROTO_TCP, TCP_NOTSENT_LOWAT, 0},
		{SOL_SOCKET, SO_REUSEADDR, 1},	 {SOL_SOCKET, SO_RCVBUF, 1 << 18},
		{SOL_SOCKET, SO_RCVLOWAT, 1},	 {SOL_SOCKET, SO_PRIORITY, 1},
		{IPPROTO_IP, IP_TTL, 32},	 {IPPROTO_IP, IP_RECVTTL, 0},
	};

	for (int i = 0; i < COUNT(options); i++)
		set_option(CLIENT, options[i][0], options[i][1], options[i][2]);
	expect(get_option(CLIENT, IPPROTO_TCP, TCP_USER_TIMEOUT), 20000);
	expect(ioctl(CLIENT, FIOCLEX), 0);
	expect_error(ioctl(CLIENT, TCGETS, (char[64]){0}), ENOTTY);
	expect_lane(pair_is_on_lane(&pair));
}
END_TEST

static _Atomic size_t accepted;
static _Atomic bool has_to_stop;

static void write_until_stopped(void)
{
	while (!has_to_stop && accepted < 16 * KIB) {
		expect(send(CLIENT, "a", 1, MSG_NOSIGNAL), 1);
		accepted++;
	}
}

static void write_until_closed(void)
{
	while (accepted < 16 * KIB && send(CLIENT, "a", 1, MSG_NOSIGNAL) == 1)
		accepted++;
}

static size_t count_to_the_end(int fd)
{
	char bytes[4096];
	size_t total = 0;
	ssize_t size;

	while ((size = read(fd, bytes, sizeof(bytes))) > 0)
		total += (size_t)size;
	expect(size, 0);
	return total;
}

static void start_writer(void (*body)(void))
{
	pair_open(&pair);
	task_start(&tasks[0], body);
	while (accepted < 100)
		sched_yield();
}

START_TEST(dup2_beside_a_writer_loses_nothing)
{
	struct pair next;

	pair_open(&next);
	start_writer(write_until_stopped);
	expect(dup2(next.client.fd, CLIENT), CLIENT);
	has_to_stop = true;
	task_join(&tasks[0]);
	close(next.client.fd);
	close(CLIENT);
	expect(count_to_the_end(SERVER) + count_to_the_end(next.server.fd), accepted);
}
END_TEST

START_TEST(close_beside_a_writer_loses_nothing)
{
	start_writer(write_until_closed);
	expect(close(CLIENT), 0);
	task_join(&tasks[0]);
	expect(count_to_the_end(SERVER), accepted);
}
END_TEST

static void poll_for_a_byte(void)
{
	int ends[2];

	expect(pipe(ends), 0);
	expect(poll((struct pollfd[]){{SERVER, POLLIN, 0}, {ends[0], POLLIN, 0}}, 2, -1), 1);
	get(SERVER, "a");
}

START_TEST(dup2_takes_our_numbers_from_a_sleeper)
{
	int null = open("/dev/null", O_RDWR), numbers[32], count = 0;

	task_start_blocked(&tasks[0], poll_for_a_byte);
	for (int round = 0; round < 2; round++, count = 0) {
		for (int fd = 0; count < COUNT(numbers) && (fd = next_high_descriptor(fd)) >= 0;
		     fd++)
			numbers[count++] = fd;
		while (count--)
			expect(dup2(null, numbers[count]), numbers[count]);
		await_state(tasks[0].id, 'S');
	}
	put(CLIENT, "a");
	task_join(&tasks[0]);
}
END_TEST

START_TEST(select_stops_where_the_programs_table_would)
{
	static struct {
		fd_set set;
		char after[4096];
	} memory;
	struct rlimit limit;
	int ends[2];

	getrlimit(RLIMIT_NOFILE, &limit);
	limit.rlim_cur = limit.rlim_max;
	setrlimit(RLIMIT_NOFILE, &limit);
	pair_open(&pair);
	expect(pipe(ends), 0);
	memset(memory.after, 'a', sizeof(memory.after));
	for (int i = 0; i < 2; i++) {
		FD_ZERO(&memory.set);
		FD_SET(i ? CLIENT : ends[1], &memory.set);
		expect(select(getdtablesize(), NULL, &memory.set, NULL, NULL), 1);
		expect(memory.after[0], 'a');
	}
}
END_TEST

static _Atomic int next_value;

static void expect_next_value(int signal, siginfo_t *info, void *context)
{
	(void)signal;
	(void)context;
	next_value = info->si_value.sival_int == next_value ? next_value + 1 : -BURSTS * BURST;
}

static void poll_until_stopped(void)
{
	while (!has_to_stop)
		poll(&(struct pollfd){.fd = SERVER, .events = POLLIN}, 1, MOMENT_MS);
}

START_TEST(queued_signals_keep_their_order)
{
	sigaction(SIGRTMIN,
		  &(struct sigaction){.sa_sigaction = expect_next_value, .sa_flags = SA_SIGINFO},
		  NULL);
	task_start_blocked(&tasks[0], poll_until_stopped);
	for (int value = 0; value < BURSTS * BURST; value++) {
		expect(pthread_sigqueue(tasks[0].thread, SIGRTMIN, (union sigval){value}), 0);
		if (value % BURST == 0)
			usleep(200);
	}
	for (int64_t started = now_ms(); next_value != BURSTS * BURST; usleep(1000))
		expect_true(next_value >= 0 && now_ms() - started < PATIENCE_MS);
	has_to_stop = true;
	task_join(&tasks[0]);
}
END_TEST

static sigset_t own_signal;

static void poll_own_signalfd(void)
{
	struct pollfd fds[] = {{SERVER, POLLIN, 0}, {signalfd(-1, &own_signal, 0), POLLIN, 0}};

	expect(poll(fds, COUNT(fds), -1), 1);
	expect(fds[1].revents, POLLIN);
}

START_TEST(each_thread_polls_its_own_signalfd)
{
	sigaddset(&own_signal, SIGUSR1);
	sigprocmask(SIG_BLOCK, &own_signal, NULL);
	for (int i = 0; i < POLLERS; i++)
		task_start_blocked(&tasks[i], poll_own_signalfd);
	for (int i = POLLERS; i--;) {
		expect(pthread_kill(tasks[i].thread, SIGUSR1), 0);
		task_join(&tasks[i]);
	}
}
END_TEST

static _Atomic bool is_shielded, has_begun;

static void shield_between_waits(void)
{
	for (has_begun = true;;) {
		ppoll(&(struct pollfd){.fd = SERVER, .events = POLLIN}, 1,
		      &(struct timespec){.tv_nsec = 1000}, NULL);
		pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);
		is_shielded = true;
		usleep(1);
		is_shielded = false;
		pthread_setcancelstate(PTHREAD_CANCEL_ENABLE, NULL);
	}
}

START_TEST(no_cancellation_comes_while_it_is_disabled)
{
	(_i ? pair_open : pair_connect)(&pair);
	for (int64_t started = now_ms(), round = 0; now_ms() - started < 300; round++) {
		has_begun = false;
		task_start(&tasks[0], shield_between_waits);
		while (!has_begun)
			sched_yield();
		usleep((unsigned)round % 100);
		expect(pthread_cancel(tasks[0].thread), 0);
		task_join(&tasks[0]);
		expect(is_shielded, false);
	}
	pair_reach_lane(&pair);
}
END_TEST

/* As Bun does. */
START_TEST(a_raw_wait_meets_only_the_programs_events)
{
	struct epoll_event events[4] = {{EPOLLIN, {.u64 = 7}}};
	int set = epoll_create1(0);

	expect(epoll_ctl(set, EPOLL_CTL_ADD, SERVER, events), 0);
	for (int i = 0; i < 100; i++) {
		put(CLIENT, "a");
		expect(sys_call(SYS_epoll_pwait, set, events, COUNT(events), PATIENCE_MS), 1);
		expect(events[0].data.u64, 7);
		get(SERVER, "a");
	}
}
END_TEST

START_TEST(accept_gives_the_name_as_the_kernel_does)
{
	int listener = listener_open(AF_INET);
	struct end client = end_connect(AF_INET, local_port(listener));
	struct sockaddr_in name = {.sin_addr = {1}};
	struct sockaddr *unmapped = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	socklen_t room = offsetof(struct sockaddr_in, sin_addr);

	expect_true(accept(listener, (struct sockaddr *)&name, &room) >= 0);
	expect(room, sizeof(name));
	expect(ntohs(name.sin_port), local_port(client.fd));
	expect(name.sin_addr.s_addr, 1);

	/* The connection is lost with the name. */
	client = end_connect(AF_INET, local_port(listener));
	expect_error(accept(listener, unmapped, &room), EFAULT);
	end_expect(&client, 0);
	end_connect(AF_INET, local_port(listener));
	expect_error(accept4(listener, (struct sockaddr *)&name, &(socklen_t){-1U}, 0), EINVAL);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("the kernel's part");

	add_table(suite, "unlisted", anything_else_moves_it_to_tcp, 8, 3);
	add_table(suite, "listener", a_listener_passes_that_on, 2, 2);
	add_table(suite, "dup2", dup2_beside_a_writer_loses_nothing, 8, 8);
	add_table(suite, "close", close_beside_a_writer_loses_nothing, 16, 8);
	add_table(suite, "cancellation", no_cancellation_comes_while_it_is_disabled, 2, 1);
	ADD_CASE(suite, "select", WITH_NOTHING, select_stops_where_the_programs_table_would);
	ADD_CASE(suite, "accept", WITH_NOTHING, accept_gives_the_name_as_the_kernel_does);
	ADD_CASE(suite, "lane", WITH_A_LANE, dup2_takes_our_numbers_from_a_sleeper,
		 what_services_set_costs_no_lane, each_thread_polls_its_own_signalfd,
		 a_raw_wait_meets_only_the_programs_events);
	/* It delivers signals in an order of its own. */
	if (!HAS_THREAD_SANITIZER)
		ADD_CASE(suite, "signals", WITH_A_LANE, queued_signals_keep_their_order);
	return suite;
}
