/* A bad address in a call is EFAULT, and the program's own faults stay its own. */
#include <setjmp.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <ucontext.h>

#include "behaviour/common.h"

#define PAGE ((size_t)getpagesize())

static volatile sig_atomic_t handled;
static sigjmp_buf escape;
static struct task task;

static void *forbidden_page(int protection)
{
	return mmap(NULL, PAGE, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static void *page_of_shrunk_file(void)
{
	int file = memfd_create("shrunk", 0);

	expect(ftruncate(file, (off_t)PAGE), 0);
	void *page = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	expect(ftruncate(file, 0), 0);
	return page;
}

static void expect_faults_at(void *bad)
{
	char good[4] = "";
	struct iovec parts[] = {{good, 2}, {bad, 2}};

	expect_error(write(CLIENT, bad, 100), EFAULT);
	expect_error(send(CLIENT, bad, PAGE, MSG_DONTWAIT), EFAULT);
	expect_error(writev(CLIENT, parts, COUNT(parts)), EFAULT);
	put(CLIENT, "kept");
	await_unread(SERVER, 4);
	expect_error(read(SERVER, bad, 4), EFAULT);
	expect_error(recv(SERVER, bad, 4, MSG_PEEK), EFAULT);
	expect_error(readv(SERVER, parts, COUNT(parts)), EFAULT);
	get(SERVER, "kept");
	expect_error(recv(SERVER, good, 1, MSG_DONTWAIT), EAGAIN);
}

static void expect_both_faults(void)
{
	expect_faults_at(forbidden_page(PROT_NONE));
	expect_faults_at(page_of_shrunk_file());
}

START_TEST(a_bad_buffer_leaves_the_stream_intact)
{
	expect_both_faults();
}
END_TEST

START_TEST(a_long_write_stops_short_of_a_bad_page)
{
	const size_t good = 10 * PAGE;
	char *bytes =
		mmap(NULL, good + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	seeded_fill(pair.client.out, bytes, good);
	expect(mprotect(bytes + good, PAGE, PROT_NONE), 0);
	ssize_t size = write(CLIENT, bytes, good + PAGE);
	expect_true(size > 0 ? (size_t)size <= good : errno == EFAULT);
	pair.client.out.offset += size > 0 ? (size_t)size : 0;
	end_receive(&pair.server, size > 0 ? (size_t)size : 0);
	put(CLIENT, "next");
	get(SERVER, "next");
}
END_TEST

START_TEST(bad_arguments_are_refused)
{
	void *bad = forbidden_page(PROT_NONE);
	struct msghdr message = {.msg_iov = bad, .msg_iovlen = 1};
	int set = epoll_create1(0);

	put(CLIENT, "kept");
	await_unread(SERVER, 4);
	volatile size_t huge = SIZE_MAX;
	expect_error(syscall(SYS_read, SERVER, &message, huge), EFAULT);
	expect_error(syscall(SYS_write, CLIENT, &message, huge), EFAULT);
	expect_error(writev(CLIENT, bad, 1), EFAULT);
	expect_error(readv(SERVER, bad, 1), EFAULT);
	expect_error(sendmsg(CLIENT, &message, 0), EFAULT);
	expect_error(recvmsg(SERVER, &message, 0), EFAULT);
#ifdef __GLIBC__ /* musl itself reads the message */
	expect_error(sendmsg(CLIENT, bad, 0), EFAULT);
	expect_error(recvmsg(SERVER, bad, 0), EFAULT);
	expect_error(sendmmsg(CLIENT, bad, 1, 0), EFAULT);
	expect_error(recvmmsg(SERVER, bad, 1, 0, NULL), EFAULT);
#endif
	expect_error(sendto(CLIENT, "a", 1, 0, bad, 16), EFAULT);
	expect_error(ioctl(SERVER, FIONREAD, bad), EFAULT);
	expect_error(setsockopt(SERVER, SOL_SOCKET, SO_RCVLOWAT, bad, sizeof(int)), EFAULT);
	expect_error(syscall(SYS_prlimit64, 0, RLIMIT_NOFILE, bad, NULL), EFAULT);
	expect(syscall(SYS_io_submit, 0, 1, bad), -1);
	expect(syscall(SYS_clone3, bad, 64), -1);
	expect_error(poll(bad, 1, 0), EFAULT);
	expect_error(select(SERVER + 1, bad, NULL, NULL, NULL), EFAULT);
	expect_error(epoll_ctl(set, EPOLL_CTL_ADD, SERVER, bad), EFAULT);
	expect(epoll_ctl(set, EPOLL_CTL_ADD, SERVER, &(struct epoll_event){.events = EPOLLIN}), 0);
	expect_error(epoll_wait(set, forbidden_page(PROT_READ), 1, 0), EFAULT);
	get(SERVER, "kept");
}
END_TEST

static void fault_with_everything_blocked(void)
{
	sigset_t mask;

	expect_both_faults();
	sigfillset(&mask);
	expect(pthread_sigmask(SIG_BLOCK, &mask, NULL), 0);
	expect_both_faults();
	expect(pthread_sigmask(SIG_BLOCK, NULL, &mask), 0);
	expect_true(sigismember(&mask, SIGSEGV) && sigismember(&mask, SIGBUS));
	expect_both_faults();
}

START_TEST(a_thread_may_block_the_signals)
{
	task_start(&task, fault_with_everything_blocked);
	task_join(&task);
}
END_TEST

static void jump_out(int signal, siginfo_t *info, void *context)
{
	(void)context;
	handled = info->si_signo == signal ? signal : -1;
	siglongjmp(escape, 1);
}

static int signal_from_touching(volatile char *page)
{
	handled = 0;
	if (!sigsetjmp(escape, true))
		*page = 1;
	return handled;
}

/* In the first round the handlers are there before the lane. */
START_TEST(the_programs_handlers_get_only_its_own_faults)
{
	struct sigaction own = {.sa_sigaction = jump_out, .sa_flags = SA_SIGINFO}, seen;

	if (_i)
		pair_open(&pair);
	expect(sigaction(SIGSEGV, &own, NULL), 0);
	own.sa_flags |= (int)SA_RESETHAND;
	expect(sigaction(SIGBUS, &own, NULL), 0);
	if (!_i)
		pair_open(&pair);
	expect_both_faults();
	expect(handled, 0);
	expect(sigaction(SIGSEGV, NULL, &seen), 0);
	expect_true(seen.sa_sigaction == jump_out && !(seen.sa_flags & SA_ONSTACK));
	expect(signal_from_touching(forbidden_page(PROT_NONE)), SIGSEGV);
	expect(signal_from_touching(page_of_shrunk_file()), SIGBUS);
	expect_true(signal(SIGBUS, SIG_DFL) == SIG_DFL);
	expect_both_faults();
}
END_TEST

static void die_by(int way)
{
	sigset_t all;

	setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
	signal(SIGSEGV, way == 2 ? SIG_IGN : SIG_DFL);
	signal(SIGBUS, SIG_DFL);
	if (way == 3) {
		sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = jump_out}, NULL);
		sigfillset(&all);
		sigprocmask(SIG_BLOCK, &all, NULL);
	}
	pair_open(&pair);
	expect_both_faults();
	if (way == 4)
		kill(getpid(), SIGSEGV);
	else
		signal_from_touching(way == 1 ? page_of_shrunk_file() : forbidden_page(PROT_NONE));
	_exit(EXIT_SUCCESS);
}

START_TEST(a_fault_of_the_programs_still_kills_it)
{
	int status;
	pid_t child = fork();

	if (!child)
		die_by(_i);
	expect(waitpid(child, &status, 0), child);
	expect(WIFSIGNALED(status) ? WTERMSIG(status) : 0, _i == 1 ? SIGBUS : SIGSEGV);
}
END_TEST

START_TEST(a_blocked_signal_that_is_sent_stays_pending)
{
	sigset_t only;

	sigemptyset(&only);
	sigaddset(&only, SIGBUS);
	expect(sigprocmask(SIG_BLOCK, &only, NULL), 0);
	put(CLIENT, "a");
	expect(raise(SIGBUS), 0);
	get(SERVER, "a");
	expect(sigtimedwait(&only, NULL, &(struct timespec){0}), SIGBUS);
}
END_TEST

static void expect_faults_blocked(void)
{
	sigset_t mask;

	expect(pthread_sigmask(SIG_BLOCK, NULL, &mask), 0);
	expect_true(sigismember(&mask, SIGSEGV));
}

START_TEST(a_mask_outlasts_a_jump_and_reaches_a_new_thread)
{
	sigset_t all;

	sigfillset(&all);
	sigdelset(&all, SIGALRM);
	expect(sigprocmask(SIG_BLOCK, &all, NULL), 0);
	if (!sigsetjmp(escape, true)) {
		expect_both_faults();
		siglongjmp(escape, 1);
	}
	expect_both_faults();
	task_start(&task, expect_faults_blocked);
	task_join(&task);
}
END_TEST

static void mask_faults(int how)
{
	sigset_t faults;

	sigemptyset(&faults);
	sigaddset(&faults, SIGSEGV);
	sigaddset(&faults, SIGBUS);
	expect(sigprocmask(how, &faults, NULL), 0);
}

static void block_faults_on_return(int signal, siginfo_t *info, void *context)
{
	(void)signal, (void)info;
	sigaddset(&((ucontext_t *)context)->uc_sigmask, SIGSEGV);
}

/* Each way blocks the signals without sigprocmask(), after a call that found them unblocked. */
START_TEST(a_jump_may_block_the_signals)
{
	mask_faults(SIG_BLOCK);
	if (!sigsetjmp(escape, true)) {
		mask_faults(SIG_UNBLOCK);
		expect_both_faults();
		siglongjmp(escape, 1);
	}
	expect_faults_blocked();
	expect_both_faults();
}
END_TEST

START_TEST(a_handlers_return_may_block_the_signals)
{
	struct sigaction action = {.sa_sigaction = block_faults_on_return, .sa_flags = SA_SIGINFO};

	expect(sigaction(SIGUSR1, &action, NULL), 0);
	expect_both_faults();
	expect(raise(SIGUSR1), 0);
	expect_faults_blocked();
	expect_both_faults();
}
END_TEST

START_TEST(the_system_call_may_block_the_signals)
{
	uint64_t only = UINT64_C(1) << (SIGSEGV - 1);

	expect_both_faults();
	expect(syscall(SYS_rt_sigprocmask, SIG_BLOCK, &only, NULL, sizeof(only)), 0);
	expect_both_faults();
}
END_TEST

#ifdef __GLIBC__
START_TEST(a_context_may_block_the_signals)
{
	static ucontext_t blocked, left;
	static volatile int arrivals;

	mask_faults(SIG_BLOCK);
	expect(getcontext(&blocked), 0);
	expect_faults_blocked();
	expect_both_faults();
	mask_faults(SIG_UNBLOCK);
	expect_both_faults();
	if (++arrivals == 1)
		setcontext(&blocked);
	if (arrivals == 2)
		swapcontext(&left, &blocked);
	expect(arrivals, 3);
}
END_TEST
#endif

START_TEST(an_ignored_fault_stays_ignored_in_a_new_program)
{
	signal(SIGBUS, SIG_IGN);
	expect_both_faults();
	unsetenv("LD_PRELOAD");
	expect(system("kill -BUS $$"), 0); /* NOLINT(cert-env33-c) */
	pair_open(&pair);
	expect_both_faults();
}
END_TEST

static _Atomic int notes;

static void send_note(int signal)
{
	(void)signal;
	send(CLIENT, "", 0, MSG_DONTWAIT);
	notes++;
}

static void exchange_until_noted(void)
{
	while (notes < 100) {
		put(CLIENT, "abc");
		get(SERVER, "abc");
	}
}

START_TEST(a_sent_abort_waits_for_our_locks)
{
	signal(SIGABRT, send_note);
	task_start(&task, exchange_until_noted);
	for (int sent = 0; sent < 100; sent++) {
		expect(pthread_kill(task.thread, SIGABRT), 0);
		while (notes == sent)
			usleep(100);
	}
	task_join(&task);
}
END_TEST

/* A call on TCP that still counted as under way would keep the connection there. */
START_TEST(a_lane_comes_after_jumps_out_of_calls)
{
	struct sigaction action = {.sa_sigaction = jump_out, .sa_flags = SA_SIGINFO}, before;
	char byte;

	pair_connect(&pair);
	expect(sigaction(SIGALRM, &action, &before), 0);
	for (volatile int jumps = 0; jumps < 500; jumps++) {
		if (sigsetjmp(escape, true))
			continue;
		setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 200}, NULL);
		for (;;)
			recv(SERVER, &byte, 1, MSG_DONTWAIT);
	}
	expect(sigaction(SIGALRM, &before, NULL), 0);
	pair_reach_lane(&pair);
}
END_TEST

static void say_last_words(int signal)
{
	(void)signal;
	send(CLIENT, "bye", 3, MSG_NOSIGNAL);
	close(CLIENT);
	_exit(EXIT_SUCCESS);
}

static void overflow_stack(void)
{
	static char spare[64 * 1024];

	sigaltstack(&(stack_t){.ss_sp = spare, .ss_size = sizeof(spare)}, NULL);
	for (;;) {
		*(volatile char *)__builtin_alloca(16) = 0;
		if (write(CLIENT, "a", 1) != 1 || read(SERVER, spare, 1) != 1)
			_exit(EXIT_FAILURE);
	}
}

/* The steps are small, so the end of the stack is met at the deepest point of a call. */
START_TEST(a_handler_can_write_when_the_stack_ends_inside_a_call)
{
	pid_t child = fork();

	if (!child) {
		pthread_attr_t small;

		sigaction(SIGSEGV,
			  &(struct sigaction){.sa_handler = say_last_words, .sa_flags = SA_ONSTACK},
			  NULL);
		pair_open(&pair);
		pthread_attr_init(&small);
		pthread_attr_setstacksize(&small, 128 * KIB);
		pthread_setattr_default_np(&small);
		task_start(&task, overflow_stack);
		task_join(&task);
	}
	child_await(child);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("faults");

	ADD_CASE(suite, "calls", WITH_A_LANE, a_bad_buffer_leaves_the_stream_intact,
		 a_long_write_stops_short_of_a_bad_page, bad_arguments_are_refused,
		 a_thread_may_block_the_signals, a_blocked_signal_that_is_sent_stays_pending);
	ADD_CASE(suite, "masks", WITH_A_LANE, a_mask_outlasts_a_jump_and_reaches_a_new_thread,
		 an_ignored_fault_stays_ignored_in_a_new_program, a_sent_abort_waits_for_our_locks);
	ADD_CASE(suite, "blocking", WITH_A_LANE, a_jump_may_block_the_signals,
		 a_handlers_return_may_block_the_signals, the_system_call_may_block_the_signals);
	ADD_CASE(suite, "jumps", WITH_NOTHING, a_lane_comes_after_jumps_out_of_calls);
#ifdef __GLIBC__
	/* A sanitized build cannot wrap these calls. */
	if (!getenv("TEST_SANITIZED"))
		ADD_CASE(suite, "contexts", WITH_A_LANE, a_context_may_block_the_signals);
#endif
	/* A sanitizer's own code meets the end first. */
	if (!getenv("TEST_SANITIZED"))
		ADD_CASE(suite, "stack", WITH_NOTHING,
			 a_handler_can_write_when_the_stack_ends_inside_a_call);
	add_table(suite, "handlers", the_programs_handlers_get_only_its_own_faults, 2, 1);
	add_table(suite, "deaths", a_fault_of_the_programs_still_kills_it, 5, 3);
	return suite;
}
