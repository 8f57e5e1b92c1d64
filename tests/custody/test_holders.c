/* Another process that holds a socket can use it, whatever has become of the one with the lane. */
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdatomic.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "base/sys.h"
#include "custody.h"

#define EXCHANGES 200
#define FORKS (verbs_expected() ? 2 : 20)
#define IDLE_SOCKETS 100

static struct gate go, done;
static int channel[2];

static void make_gates(void)
{
	go = gate_make();
	done = gate_make();
	expect(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, channel), 0);
}

/* Long enough for a lane to return, if the holder were not known. */
static void keep_busy(void)
{
	for (int i = 0; i < EXCHANGES; i++, usleep(1000))
		exchange(&end);
}

static void await_and_echo(struct end *own)
{
	gate_pass(go);
	echo_to_the_end(own, 0);
	_exit(EXIT_SUCCESS);
}

static void fork_and_end(struct end *own, size_t ending)
{
	if (!fork())
		await_and_echo(own);
	end_by(own, ending);
}

START_TEST(a_child_outlives_its_parent)
{
	make_gates();
	open_connection();
	peer_begin(&peer, fork_and_end, _i);
	await_ending(_i);
	gate_open(go);
	keep_busy();
}
END_TEST

static void fork_a_user(struct end *own, size_t size)
{
	if (fork())
		return;
	gate_pass(go);
	end_send(own, size);
	end_receive(own, size);
	gate_open(done);
	_exit(EXIT_SUCCESS);
}

START_TEST(a_child_talks_beside_its_stopped_parent)
{
	bool is_sent_first = _i;

	make_gates();
	open_connection();
	if (is_sent_first)
		end_send(&end, KIB);
	peer_do(&peer, fork_a_user, KIB);
	peer_stop(&peer);
	gate_open(go);
	end_receive(&end, KIB);
	if (!is_sent_first)
		end_send(&end, KIB);
	gate_pass(done);
}
END_TEST

/* The child of a vfork() has the socket from the start, however long it takes to reach exec. */
START_TEST(a_slow_vfork_child_writes_later)
{
	char *words[] = {"/bin/sh", "-c", "read go; printf hello", NULL};

	make_gates();
	open_connection();
	peer_begin(&peer, echo_to_the_end, 0);
	/* NOLINTBEGIN(clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork) */
	pid_t child = vfork();
	if (!child) {
		usleep(_i ? 100000 : 15000);
		dup2(go.ends[0], STDIN_FILENO);
		dup2(end.fd, STDOUT_FILENO);
		_exit(execve(words[0], words, (char *const[]){NULL}));
	}
	/* NOLINTEND(clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork) */
	keep_busy();
	put(go.ends[1], "\n");
	get(end.fd, "hello");
	child_await(child);
	exchange_until_on_lane(&end);
}
END_TEST

/* Having let go without a word, by its death, it is no reason to stay on TCP. */
START_TEST(the_lane_returns_when_the_child_has_gone)
{
	open_connection();
	peer_begin(&peer, echo_to_the_end, 0);
	pid_t child = fork();
	if (!child) {
		exchange(&end);
		end_by(&end, BY_EXIT + _i);
	}
	expect(waitpid(child, NULL, 0), child);
	exchange_until_on_lane(&end);
}
END_TEST

static atomic_bool is_finished;

static void open_sockets(void)
{
	while (!is_finished) {
		int fd = socket(AF_INET, SOCK_STREAM, 0);

		usleep(20);
		close(fd);
	}
}

static void echo_each_connection(int listener)
{
	for (;;) {
		struct end own = end_accept(listener);

		echo_to_the_end(&own, 0);
		end_close(&own, 0);
	}
}

START_TEST(forking_while_a_thread_opens_sockets)
{
	int listener = listener_open(AF_INET), low = dup(listener);
	struct task task;

	if (!fork())
		echo_each_connection(listener);
	/* The other thread's sockets come below these, and the connection above. */
	for (int i = 0; i < IDLE_SOCKETS; i++)
		expect_true(socket(AF_INET, SOCK_STREAM, 0) >= 0);
	close(low);
	task_start(&task, open_sockets);
	for (int round = 0; round < FORKS; round++) {
		end = end_connect(AF_INET, local_port(listener));
		low = end.fd;
		end.fd = fcntl(low, F_DUPFD, 2 * IDLE_SOCKETS);
		close(low);
		exchange_until_on_lane(&end);
		pid_t child = fork();
		if (!child) {
			exchange(&end);
			_exit(EXIT_SUCCESS);
		}
		end_close(&end, 0);
		child_await(child);
	}
	is_finished = true;
	task_join(&task);
}
END_TEST

/* As for a service manager's store of descriptors. The helper is gone, and the socket is not. */
static void pass_by_a_helper(struct end *own, size_t unused)
{
	pid_t helper = fork();

	(void)unused;
	if (!helper) {
		send_descriptor(channel[0], own->fd);
		_exit(EXIT_SUCCESS);
	}
	child_await(helper);
}

START_TEST(a_helper_passes_the_socket_to_an_older_process)
{
	enum ending ending = _i ? BY_SIGKILL : BY_QUICK_EXIT;

	make_gates();
	if (!fork())
		await_and_echo(&(struct end){.fd = receive_descriptor(channel[1])});
	open_connection();
	peer_do(&peer, pass_by_a_helper, 0);
	for (int i = 0; i < EXCHANGES; i++, usleep(1000))
		peer_is_on_lane(&peer, &end);
	peer_begin(&peer, end_by, ending);
	await_ending(ending);
	gate_open(go);
	exchange(&end);
}
END_TEST

static void name_the_socket(struct end *own, size_t unused)
{
	const int name[] = {getpid(), own->fd};

	(void)unused;
	/* It fails where no security module would stand in the way. */
	prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
	expect(write(channel[0], name, sizeof(name)), sizeof(name));
}

static void take_the_socket(bool is_raw)
{
	int name[2];

	expect(read(channel[1], name, sizeof(name)), sizeof(name));
	long owner = syscall(SYS_pidfd_open, name[0], 0);
	long fd = is_raw ? sys_call(SYS_pidfd_getfd, owner, name[1], 0)
			 : syscall(SYS_pidfd_getfd, owner, name[1], 0);
	expect_true(fd >= 0);
	gate_open(done);
	await_and_echo(&(struct end){.fd = (int)fd});
}

/* The owner is not asked, and learns nothing until it lets go. */
START_TEST(a_successor_takes_the_socket_by_pidfd)
{
	enum ending ending = _i & 4 ? BY_EXIT : BY_CLOSE;
	bool has_unread_bytes = _i & 1;

	make_gates();
	if (!fork())
		take_the_socket(_i & 2);
	open_connection();
	if (has_unread_bytes) {
		uint64_t before = leg_bytes(end.fd);

		put(end.fd, "early");
		for (int64_t deadline = now_ms() + PATIENCE_MS; leg_bytes(end.fd) == before;
		     usleep(1000))
			expect_true(now_ms() < deadline);
	}
	peer_do(&peer, name_the_socket, 0);
	gate_pass(done);
	peer_begin(&peer, end_by, ending);
	await_ending(ending);
	gate_open(go);
	if (has_unread_bytes)
		get(end.fd, "early");
	keep_busy();
}
END_TEST

START_TEST(a_socket_that_is_passed_unconnected_keeps_its_options)
{
	int fd = _i ? listener_open(AF_INET) : socket(AF_INET, SOCK_STREAM, 0);

	set_option(fd, IPPROTO_TCP, TCP_SYNCNT, 2);
	fd = pass_to_self(fd);
	expect(get_option(fd, IPPROTO_TCP, TCP_SYNCNT), 2);
	if (!_i)
		return;
	pair.client = end_connect(AF_INET, local_port(fd));
	pair.server = end_accept(fd);
	pair_reach_lane(&pair);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("holders");

	add_table(suite, "orphan", a_child_outlives_its_parent, ENDING_COUNT, BY_SIGTERM);
	add_table(suite, "stopped", a_child_talks_beside_its_stopped_parent, 2, 2);
	add_table(suite, "vfork", a_slow_vfork_child_writes_later, 2, 2);
	add_table(suite, "return", the_lane_returns_when_the_child_has_gone, ENDING_COUNT - BY_EXIT,
		  ENDING_COUNT);
	add_table(suite, "thread", forking_while_a_thread_opens_sockets, 1, 1);
	add_table(suite, "helper", a_helper_passes_the_socket_to_an_older_process, 2, 2);
	add_table(suite, "pidfd", a_successor_takes_the_socket_by_pidfd, 8, 8);
	add_table(suite, "unconnected", a_socket_that_is_passed_unconnected_keeps_its_options, 2,
		  1);
	return suite;
}
