/* Signals that arrive during a call, and what their handlers do. */
#include <setjmp.h>
#include <sys/select.h>
#include <sys/time.h>

#include "common.h"

static volatile sig_atomic_t handled;
static sigjmp_buf escape;
static char byte;

static void count(int signal)
{
	(void)signal;
	handled++;
}

static void handle(int signal, void (*handler)(int), int flags)
{
	expect(sigaction(signal, &(struct sigaction){.sa_handler = handler, .sa_flags = flags},
			 NULL),
	       0);
}

/* It repeats, so one of them meets the call however late that begins. 0 stops it. */
static void ring_every(long microseconds)
{
	struct timeval interval = {.tv_usec = microseconds};

	expect(setitimer(ITIMER_REAL, &(struct itimerval){interval, interval}, NULL), 0);
}

START_TEST(a_handler_interrupts_every_wait)
{
	struct pollfd entry = {.fd = SERVER, .events = POLLIN};
	int set = epoll_create1(0);
	fd_set input;

	FD_ZERO(&input);
	FD_SET(SERVER, &input);
	expect(epoll_ctl(set, EPOLL_CTL_ADD, SERVER, &(struct epoll_event){.events = EPOLLIN}), 0);
	handle(SIGALRM, count, 0);
	ring_every(5000);
	expect_error(read(SERVER, &byte, 1), EINTR);
	/* These are never restarted. */
	handle(SIGALRM, count, SA_RESTART);
	expect_error(poll(&entry, 1, -1), EINTR);
	expect_error(select(SERVER + 1, &input, NULL, NULL, NULL), EINTR);
	expect_error(epoll_wait(set, &(struct epoll_event){0}, 1, -1), EINTR);
	set_timeout(SERVER, SO_RCVTIMEO, PATIENCE_MS);
	expect_error(read(SERVER, &byte, 1), EINTR);
	ring_every(0);
}
END_TEST

static void notice_one(int signal)
{
	(void)signal;
	if (handled++)
		_exit(EXIT_FAILURE);
}

/* A signal that falls in a spin must not be handled and then forgotten. */
START_TEST(one_signal_is_enough_whenever_it_comes)
{
	sigset_t blocked, open;

	sigemptyset(&open);
	sigemptyset(&blocked);
	sigaddset(&blocked, SIGALRM);
	sigprocmask(SIG_BLOCK, &blocked, NULL);
	handle(SIGALRM, notice_one, 0);
	for (long delay = 1; delay < 200; delay += 7, handled = 0) {
		setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = delay}, NULL);
		expect_error(
			ppoll(&(struct pollfd){.fd = SERVER, .events = POLLIN}, 1, NULL, &open),
			EINTR);
		expect(handled, 1);
	}
	sigprocmask(SIG_BLOCK, NULL, &blocked);
	expect(sigismember(&blocked, SIGALRM), true);
}
END_TEST

static void let_two_signals_in(struct timespec timeout)
{
	sigset_t blocked, open;

	sigemptyset(&open);
	sigemptyset(&blocked);
	sigaddset(&blocked, SIGUSR1);
	sigaddset(&blocked, SIGUSR2);
	sigprocmask(SIG_BLOCK, &blocked, NULL);
	handle(SIGUSR1, count, 0);
	handle(SIGUSR2, count, 0);
	expect(raise(SIGUSR1), 0);
	expect(raise(SIGUSR2), 0);
	expect_error(ppoll(&(struct pollfd){.fd = SERVER, .events = POLLIN}, 1, &timeout, &open),
		     EINTR);
	expect(handled, 2);
	sigprocmask(SIG_BLOCK, NULL, &blocked);
	expect(sigismember(&blocked, SIGUSR1) + sigismember(&blocked, SIGUSR2), 2);
}

START_TEST(a_mask_lets_signals_in_and_then_is_gone)
{
	let_two_signals_in((struct timespec){.tv_sec = PATIENCE_MS / 1000});
	handled = 0;
	let_two_signals_in((struct timespec){0});
}
END_TEST

static int answer_to;

static void write_on_third(int signal)
{
	(void)signal;
	if (++handled == 3 && write(answer_to, "a", 1) != 1)
		_exit(EXIT_FAILURE);
}

START_TEST(a_read_restarts_and_a_handler_can_write)
{
	answer_to = CLIENT;
	signal(SIGALRM, write_on_third);
	ring_every(2000);
	expect(read(SERVER, &byte, 1), 1);
	ring_every(0);
}
END_TEST

START_TEST(a_splice_restarts)
{
	int ends[2];

	expect(pipe(ends), 0);
	answer_to = ends[1];
	handle(SIGALRM, write_on_third, SA_RESTART);
	ring_every(2000);
	expect(splice(ends[0], NULL, CLIENT, NULL, 1, 0), 1);
	handle(SIGALRM, count, 0);
	expect_error(splice(ends[0], NULL, CLIENT, NULL, 1, 0), EINTR);
	ring_every(0);
	get(SERVER, "a");
}
END_TEST

START_TEST(an_interrupted_transfer_returns_its_part)
{
	const size_t size = 32 * MIB;
	char *bytes = calloc(1, size);

	put(SERVER, "abc");
	await_unread(CLIENT, 3);
	handle(SIGALRM, count, SA_RESTART);
	ring_every(MOMENT_MS * 1000);
	expect(recv(CLIENT, bytes, 9, MSG_WAITALL), 3);
	ssize_t sent = write(CLIENT, bytes, size);
	ring_every(0);
	expect_true(sent > 0 && (size_t)sent < size);
	expect(recv(SERVER, bytes, (size_t)sent, MSG_WAITALL), sent);
	expect_error(recv(SERVER, bytes, 1, MSG_DONTWAIT), EAGAIN);
	free(bytes);
}
END_TEST

static void jump_out(int signal)
{
	(void)signal;
	ring_every(0);
	siglongjmp(escape, 1);
}

START_TEST(a_handler_can_jump_out_of_a_call)
{
	handle(SIGALRM, jump_out, 0);
	for (volatile int round = 0; round < 4; round++) {
		if (!sigsetjmp(escape, true)) {
			ring_every(2000);
			ck_abort_msg("the call returned %zd",
				     round % 2 ? read(SERVER, &byte, 1)
					       : poll(&(struct pollfd){SERVER, POLLIN, 0}, 1, -1));
		}
		expect_lane(pair_is_on_lane(&pair));
	}
	end_close(&pair.server, 0);
	end_expect(&pair.client, 0);
}
END_TEST

static void close_server(int signal)
{
	(void)signal;
	close(SERVER);
}

START_TEST(a_handler_can_close_the_socket)
{
	handle(SIGALRM, close_server, SA_RESTART | SA_RESETHAND);
	setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 5000}, NULL);
	expect_error(read(SERVER, &byte, 1), EBADF);
	end_expect(&pair.client, 0);
}
END_TEST

static void write_mark(int signal)
{
	int saved_errno = errno;

	(void)signal;
	handled += send(CLIENT, "!", 1, MSG_DONTWAIT) == 1;
	errno = saved_errno;
}

START_TEST(a_handler_can_write_in_the_middle_of_a_write)
{
	int marks = 0;

	handle(SIGALRM, write_mark, SA_RESTART);
	ring_every(verbs_expected() ? 10000 : 200);
	while (marks < 30) {
		put(CLIENT, "a");
		while (read(SERVER, &byte, 1) == 1 && byte == '!')
			marks++;
		expect(byte, 'a');
	}
	ring_every(0);
	for (; marks < handled; marks++)
		get(SERVER, "!");
}
END_TEST

static void with_information(int signal, siginfo_t *information, void *context)
{
	(void)signal;
	handled = context ? information->si_value.sival_int : -1;
}

START_TEST(the_program_sees_its_own_handlers)
{
	struct sigaction action = {.sa_sigaction = with_information, .sa_flags = SA_SIGINFO};
	struct sigaction previous;

	expect_true(signal(SIGUSR1, count) == SIG_DFL);
	expect_true(sysv_signal(SIGUSR1, jump_out) == count);
	expect_true(ssignal(SIGUSR1, count) == jump_out);
	expect(sigaction(SIGUSR1, &action, &previous), 0);
	expect_true(previous.sa_handler == count);
	expect(previous.sa_flags & (SA_SIGINFO | SA_RESTART), SA_RESTART);
	expect(sigqueue(getpid(), SIGUSR1, (union sigval){.sival_int = 42}), 0);
	expect(handled, 42);

	handle(SIGUSR2, count, SA_RESETHAND);
	raise(SIGUSR2);
	expect(sigaction(SIGUSR2, NULL, &action), 0);
	expect_true(action.sa_handler == SIG_DFL);
	expect(action.sa_flags & SA_SIGINFO, 0);
	expect_error(sigaction(SIGKILL, &(struct sigaction){.sa_handler = count}, NULL), EINVAL);
}
END_TEST

/* NOLINTBEGIN(clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork) */
START_TEST(a_vfork_child_has_handlers_of_its_own)
{
	handle(SIGUSR1, count, 0);
	pid_t child = vfork();
	if (!child)
		_exit(signal(SIGUSR1, _exit) != count);
	child_await(child);
	raise(SIGUSR1);
	expect(handled, 1);
}
END_TEST
/* NOLINTEND(clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork) */

static void jump_away(int signal)
{
	(void)signal;
	siglongjmp(escape, 1);
}

START_TEST(a_jump_out_of_a_read_on_tcp_does_not_keep_it_there)
{
	int listener = listener_open(AF_INET);

	/* It cannot have a lane before it is accepted. */
	pair.client = end_connect(AF_INET, local_port(listener));
	handle(SIGALRM, jump_away, 0);
	if (!sigsetjmp(escape, true)) {
		setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 20000}, NULL);
		expect(read(CLIENT, &byte, 1), -2);
	}
	pair.server = end_accept(listener);
	pair_reach_lane(&pair);
	expect_lane(pair_is_on_lane(&pair));
}
END_TEST

START_TEST(our_thread_takes_no_signal)
{
	sigset_t awaited;

	sigemptyset(&awaited);
	sigaddset(&awaited, SIGTERM);
	sigprocmask(SIG_BLOCK, &awaited, NULL);
	kill(getpid(), SIGTERM);
	expect_lane(pair_is_on_lane(&pair));
	expect(sigwaitinfo(&awaited, NULL), SIGTERM);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("signals");

	ADD_CASE(suite, "interrupting", STAYING_ON_A_LANE, a_handler_interrupts_every_wait,
		 one_signal_is_enough_whenever_it_comes, a_mask_lets_signals_in_and_then_is_gone,
		 a_read_restarts_and_a_handler_can_write, an_interrupted_transfer_returns_its_part,
		 a_handler_can_write_in_the_middle_of_a_write, our_thread_takes_no_signal);
	ADD_CASE(suite, "escaping", WITH_A_LANE, a_handler_can_jump_out_of_a_call,
		 a_handler_can_close_the_socket, a_splice_restarts);
	ADD_CASE(suite, "handlers", WITH_NOTHING, the_program_sees_its_own_handlers,
		 a_vfork_child_has_handlers_of_its_own,
		 a_jump_out_of_a_read_on_tcp_does_not_keep_it_there);
	return suite;
}
