/* What musl does in another way than glibc, and the other tests do not reach. */
#include <dlfcn.h>
#include <limits.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <setjmp.h>
#include <sys/mman.h>

#include "behaviour/common.h"

#define SMALL_STACK (16 * KIB)

static struct task task;

/* musl's lengths are ints, and the kernel's are longs. A program need not clear what lies between.
 */
static void fill_message(struct msghdr *message, struct iovec *part)
{
	memset(message, 0xff, sizeof(*message));
	message->msg_name = message->msg_control = NULL;
	message->msg_namelen = message->msg_controllen = 0;
	message->msg_iov = part;
	message->msg_iovlen = 1;
}

START_TEST(padding_in_a_message_is_ignored)
{
	char text[] = "hello", got[sizeof(text)] = "";
	struct msghdr message;

	fill_message(&message, &(struct iovec){text, sizeof(text)});
	expect(sendmsg(CLIENT, &message, 0), sizeof(text));
	fill_message(&message, &(struct iovec){got, sizeof(got)});
	expect(recvmsg(SERVER, &message, MSG_WAITALL), sizeof(text));
	expect(strcmp(text, got), 0);
	message.msg_iovlen = -1;
	expect_error(sendmsg(CLIENT, &message, 0), EMSGSIZE);
	expect_error(recvmsg(SERVER, &message, 0), EMSGSIZE);
}
END_TEST

START_TEST(a_socket_is_passed_despite_padding)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
	struct iovec part = {&(char){0}, 1};
	struct cmsghdr *header = (struct cmsghdr *)control;
	struct msghdr message;
	int ends[2], copy;

	expect(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
	fill_message(&message, &part);
	message.msg_control = memset(control, 0xff, sizeof(control));
	message.msg_controllen = sizeof(control);
	header->cmsg_len = CMSG_LEN(sizeof(int));
	header->cmsg_level = SOL_SOCKET;
	header->cmsg_type = SCM_RIGHTS;
	memcpy(CMSG_DATA(header), &CLIENT, sizeof(int));
	put(CLIENT, "first,");
	expect(sendmsg(ends[0], &message, 0), 1);
	expect(recvmsg(ends[1], &message, 0), 1);
	memcpy(&copy, CMSG_DATA(header), sizeof(copy));
	put(copy, "second");
	get(SERVER, "first,second");
}
END_TEST

static sigjmp_buf outside;

static void jump_out(int signal)
{
	siglongjmp(outside, signal);
}

static void jump_within(int signal)
{
	jmp_buf place;

	if (!setjmp(place))
		longjmp(place, signal);
}

/* A cleanup handler that was left behind in a dead frame would now be garbage. */
__attribute__((noinline)) static void overwrite_stack(void)
{
	char bytes[32 * KIB];

	memset(bytes, 0xa5, sizeof(bytes));
	__asm__ volatile("" : : "r"(bytes) : "memory");
}

static int blocking_way, epoll_set;
static void *signal_stack;

static void block_until_jump(void)
{
	if (signal_stack)
		expect(sigaltstack(&(stack_t){.ss_sp = signal_stack, .ss_size = 64 * KIB}, NULL),
		       0);
	if (!sigsetjmp(outside, true)) {
		while (blocking_way == 0)
			expect(read(SERVER, &(char){0}, 1), 1);
		while (blocking_way == 1)
			epoll_wait(epoll_set, &(struct epoll_event){0}, 1, -1);
		while (blocking_way == 2)
			poll(&(struct pollfd){SERVER, POLLIN, 0}, 1, -1);
	}
	overwrite_stack();
	pthread_exit(NULL);
}

/* The connection is still on TCP, so the call is libc's own. It must not hold the lane back. */
START_TEST(a_handler_jumps_out_of_a_call)
{
	/* Above the thread's stack, or below it. */
	char high[64 * KIB];
	static char low[sizeof(high)];

	signal_stack = (void *[]){NULL, high, low}[_i / 3];
	blocking_way = _i % 3;
	epoll_set = epoll_create1(0);
	sigaction(SIGUSR1, &(struct sigaction){.sa_handler = jump_out, .sa_flags = SA_ONSTACK},
		  NULL);
	sigaction(
		SIGUSR2,
		&(struct sigaction){.sa_handler = jump_within, .sa_flags = SA_ONSTACK | SA_RESTART},
		NULL);
	pair_connect(&pair);
	task_start_blocked(&task, block_until_jump);
	pthread_kill(task.thread, SIGUSR2);
	usleep(MOMENT_MS * 1000);
	pthread_kill(task.thread, SIGUSR1);
	task_join(&task);
	pair_reach_lane(&pair);
}
END_TEST

static _Atomic int misalignment = -1;

static void note_alignment(void *unused)
{
	(void)unused;
	misalignment = (int)((uintptr_t)__builtin_frame_address(0) % 16);
}

static void read_until_cancelled(void)
{
	pthread_cleanup_push(note_alignment, NULL);
	expect(read(SERVER, &(char){0}, 1), 1);
	pthread_cleanup_pop(false);
}

START_TEST(cancellation_leaves_the_stack_aligned)
{
	void *result;

	task_start_blocked(&task, read_until_cancelled);
	expect(pthread_cancel(task.thread), 0);
	expect(pthread_join(task.thread, &result), 0);
	expect_true(result == PTHREAD_CANCELED);
	expect(misalignment, 0);
	pair_reach_lane(&pair);
}
END_TEST

static void *talk_on_small_stack(void *unused)
{
	int set = epoll_create1(0);
	char byte;

	pair_connect(&pair);
	expect(epoll_ctl(set, EPOLL_CTL_ADD, SERVER, &(struct epoll_event){.events = EPOLLIN}), 0);
	for (int64_t started = now_ms(), carried = -1;
	     lanes_expected() && carried != (int64_t)leg_bytes(SERVER);) {
		expect_true(now_ms() - started < PATIENCE_MS);
		carried = (int64_t)leg_bytes(SERVER);
		expect(write(CLIENT, "a", 1), 1);
		expect(epoll_wait(set, &(struct epoll_event){0}, 1, -1), 1);
		expect(read(SERVER, &byte, 1), 1);
		expect(write(SERVER, "b", 1), 1);
		expect(poll(&(struct pollfd){CLIENT, POLLIN, 0}, 1, -1), 1);
		expect(read(CLIENT, &byte, 1), 1);
	}
	pair_close(&pair);
	return unused;
}

/* That is glibc's least. musl gives a thread 128 KiB unless it asks, and allows far less. */
START_TEST(a_thread_with_a_small_stack_gets_a_lane)
{
	pthread_attr_t attributes;

	pthread_attr_init(&attributes);
	expect(pthread_attr_setstacksize(&attributes, SMALL_STACK), 0);
	expect(pthread_create(&task.thread, &attributes, talk_on_small_stack, NULL), 0);
	expect(pthread_join(task.thread, NULL), 0);
}
END_TEST

static struct end *last_words;

__attribute__((destructor)) static void say_last_words(void)
{
	if (last_words)
		end_send(last_words, 1000);
}

static void speak_at_exit(struct end *end, size_t unused)
{
	static struct end kept;

	(void)unused;
	kept = *end;
	last_words = &kept;
}

/* musl runs destructors after the exit handlers. */
START_TEST(what_a_destructor_writes_arrives)
{
	struct peer peer;
	struct end end = peer_open(&peer);

	peer_do(&peer, speak_at_exit, 0);
	peer_finish(&peer);
	end_receive(&end, 1000);
	end_expect(&end, 0);
}
END_TEST

/* musl takes each of these names for itself. The second is Alpine's. */
START_TEST(a_name_from_libcs_handle_uses_the_lane)
{
	void *libc = dlopen(_i ? "libc.musl-x86_64.so.1" : "libc.so", RTLD_NOW);

	expect_true(libc);
	expect(((__typeof__(write) *)dlsym(libc, "write"))(CLIENT, "hello", 5), 5);
	get(SERVER, "hello");
}
END_TEST

START_TEST(stdio_follows_the_lanes_bytes)
{
	char line[16];

	put(CLIENT, "first,");
	put(SERVER, "reply\n");
	FILE *file = _i ? stdout : fdopen(CLIENT, "w");
	if (_i)
		expect(dup2(CLIENT, STDOUT_FILENO), STDOUT_FILENO);
	expect_true(fputs("second", file) >= 0 && fflush(file) == 0);
	get(SERVER, "first,second");
	ck_assert_pstr_eq(fgets(line, sizeof(line), fdopen(dup(CLIENT), "r")), "reply\n");
}
END_TEST

START_TEST(a_reopened_file_gets_its_own_bytes)
{
	FILE *file = fopen("/dev/null", "w");
	int number = fileno(file);

	close(number);
	expect(dup2(CLIENT, number), number);
	put(CLIENT, "first,");
	expect_true(fputs("second", file) >= 0 && freopen("/dev/null", "w", file));
	put(number, "elsewhere");
	close(CLIENT);
	get(SERVER, "first,second");
	end_expect(&pair.server, 0);
}
END_TEST

static FILE *open_file(int way)
{
	switch (way) {
	case 0:
		return fopen("/dev/null", "w");
	case 1:
		return freopen("/dev/null", "w", fopen("/dev/null", "r"));
	case 2:
		return fdopen(open("/dev/null", O_WRONLY), "w");
	case 3:
		return popen("true", "w"); /* NOLINT(cert-env33-c) */
	default:
		return tmpfile();
	}
}

/* The file is older than the first socket, and its number is free when that is copied there. */
START_TEST(a_write_through_any_file_keeps_its_place)
{
	FILE *file = open_file(_i);

	pair_open(&pair);
	close(fileno(file));
	expect(dup2(CLIENT, fileno(file)), fileno(file));
	put(CLIENT, "first,");
	expect_true(fputs("second,", file) >= 0 && fflush(file) == 0);
	put(CLIENT, "third");
	get(SERVER, "first,second,third");
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("differences");

	tcase_add_loop_test(
		ADD_CASE(suite, "staying", STAYING_ON_A_LANE, padding_in_a_message_is_ignored),
		a_name_from_libcs_handle_uses_the_lane, 0, 2);
	tcase_add_loop_test(ADD_CASE(suite, "lane", WITH_A_LANE, a_socket_is_passed_despite_padding,
				     cancellation_leaves_the_stack_aligned,
				     a_reopened_file_gets_its_own_bytes),
			    stdio_follows_the_lanes_bytes, 0, 2);
	tcase_add_loop_test(ADD_CASE(suite, "starting", WITH_NOTHING,
				     a_thread_with_a_small_stack_gets_a_lane,
				     what_a_destructor_writes_arrives),
			    a_handler_jumps_out_of_a_call, 0, 9);
	add_table(suite, "files", a_write_through_any_file_keeps_its_place, 5, 1);
	return suite;
}
