/* Every call that moves bytes carries them on the lane, in order with the others. */
#include <limits.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/uio.h>

#include "common.h"

#define SIZE ((size_t)3000)
#define PART ((size_t)1234)

/* Names that libc exports, and that its headers declare only in some modes or not at all. */
ssize_t __read_chk(int fd, void *bytes, size_t size, size_t room);
ssize_t __recv_chk(int fd, void *bytes, size_t size, size_t room, int flags);
ssize_t __recvfrom_chk(int fd, void *restrict bytes, size_t size, size_t room, int flags,
		       __SOCKADDR_ARG from, socklen_t *restrict length);
int __dprintf_chk(int fd, int level, const char *format, ...);
ssize_t __read(int fd, void *bytes, size_t size);
ssize_t __write(int fd, const void *bytes, size_t size);
ssize_t __send(int fd, const void *bytes, size_t size, int flags);

static char bytes[SIZE];
static struct iovec parts[] = {{bytes, PART}, {NULL, 0}, {bytes + PART, SIZE - PART}};
static struct msghdr message = {.msg_iov = parts, .msg_iovlen = COUNT(parts)};
static struct mmsghdr messages[] = {{.msg_hdr = {.msg_iov = parts, .msg_iovlen = 1}},
				    {.msg_hdr = {.msg_iov = parts + 1, .msg_iovlen = 2}}};

static ssize_t total_of(long count)
{
	return count == COUNT(messages) ? (ssize_t)messages[0].msg_len + messages[1].msg_len : -1;
}

static int file_with(const void *content, size_t size)
{
	int file = memfd_create("content", 0);

	expect(pwrite(file, content, size, 0), size);
	return file;
}

static int pipe_with_bytes(void)
{
	int ends[2];

	expect(pipe(ends), 0);
	expect(write(ends[1], bytes, SIZE), SIZE);
	return ends[0];
}

static int print_through_list(int fd, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	int length = vdprintf(fd, format, arguments);
	va_end(arguments);
	return length;
}

static void expect_sent(const char *call, ssize_t size)
{
	char found[SIZE];

	ck_assert_msg(size == SIZE, "%s gave %zd: %s", call, size, strerror(errno));
	expect(recv(SERVER, found, SIZE, MSG_WAITALL), SIZE);
	ck_assert_msg(memcmp(found, bytes, SIZE) == 0, "%s sent other bytes", call);
}

/* Letters, for dprintf(). */
static void change_bytes(char *changed)
{
	static struct seeded place;

	seeded_fill(place, changed, SIZE);
	place.offset += SIZE;
	for (size_t i = 0; i < SIZE; i++)
		changed[i] = (char)('@' + (changed[i] & 0x1f));
}

#define SENDS(call) (change_bytes(bytes), expect_sent(#call, call))

START_TEST(every_call_that_writes)
{
	struct sockaddr_storage ignored;
	socklen_t length = test_address(AF_INET, 1, &ignored);

	SENDS(write(CLIENT, bytes, SIZE));
	SENDS(__write(CLIENT, bytes, SIZE));
	SENDS(writev(CLIENT, parts, COUNT(parts)));
	SENDS(pwritev2(CLIENT, parts, COUNT(parts), -1, 0));
	SENDS(pwritev64v2(CLIENT, parts, COUNT(parts), -1, RWF_NOWAIT));
	SENDS(send(CLIENT, bytes, SIZE, MSG_EOR));
#ifdef __x86_64__ /* younger ports of glibc keep it private */
	SENDS(__send(CLIENT, bytes, SIZE, 0));
#endif
	SENDS(sendto(CLIENT, bytes, SIZE, 0, (struct sockaddr *)&ignored, length));
	SENDS(sendmsg(CLIENT, &message, 0));
	SENDS(total_of(sendmmsg(CLIENT, messages, COUNT(messages), 0)));
	SENDS(dprintf(CLIENT, "%.*s", (int)SIZE, bytes));
	SENDS(__dprintf_chk(CLIENT, 1, "%.*s", (int)SIZE, bytes));
	SENDS(print_through_list(CLIENT, "%.*s", (int)SIZE, bytes));
	SENDS(sendfile(CLIENT, file_with(bytes, SIZE), NULL, SIZE));
	SENDS(sendfile64(CLIENT, file_with(bytes, SIZE), &(off64_t){0}, 2 * SIZE));
	SENDS(syscall(SYS_write, CLIENT, bytes, SIZE));
	SENDS(syscall(SYS_writev, CLIENT, parts, COUNT(parts)));
	SENDS(syscall(SYS_pwritev2, CLIENT, parts, COUNT(parts), -1L, -1L, 0));
	SENDS(syscall(SYS_sendto, CLIENT, bytes, SIZE, 0, NULL, 0));
	SENDS(syscall(SYS_sendmsg, CLIENT, &message, 0));
	SENDS(total_of(syscall(SYS_sendmmsg, CLIENT, messages, COUNT(messages), 0)));
	SENDS(syscall(SYS_sendfile, CLIENT, file_with(bytes, SIZE), NULL, SIZE));
}
END_TEST

static char sent[SIZE];
static int sink[2];

static void send_new_bytes(void)
{
	change_bytes(sent);
	expect(write(CLIENT, sent, SIZE), SIZE);
	await_unread(SERVER, SIZE);
}

static void expect_received(const char *call, ssize_t size)
{
	ck_assert_msg(size == SIZE, "%s gave %zd: %s", call, size, strerror(errno));
	ck_assert_msg(memcmp(sent, bytes, SIZE) == 0, "%s received other bytes", call);
}

static ssize_t from_sink(ssize_t size)
{
	return size > 0 ? read(sink[0], bytes, SIZE) : size;
}

#define RECEIVES(call) (send_new_bytes(), expect_received(#call, call))

START_TEST(a_call_on_a_pipe_goes_to_tcp)
{
	expect(pipe(sink), 0);
	if (_i == 0)
		SENDS(splice(pipe_with_bytes(), NULL, CLIENT, NULL, 2 * SIZE, 0));
	else if (_i == 1)
		SENDS(syscall(SYS_splice, pipe_with_bytes(), NULL, CLIENT, NULL, SIZE, 0));
	else if (_i == 2)
		RECEIVES(from_sink(splice(SERVER, NULL, sink[1], NULL, 2 * SIZE, 0)));
	else
		RECEIVES(from_sink(sendfile(sink[1], SERVER, NULL, SIZE)));
	expect(pair_is_on_lane(&pair), false);
}
END_TEST

START_TEST(every_call_that_reads)
{
	RECEIVES(read(SERVER, bytes, SIZE));
	RECEIVES(__read(SERVER, bytes, SIZE));
	RECEIVES(__read_chk(SERVER, bytes, SIZE, SIZE));
	RECEIVES(readv(SERVER, parts, COUNT(parts)));
	RECEIVES(preadv2(SERVER, parts, COUNT(parts), -1, 0));
	RECEIVES(preadv64v2(SERVER, parts, COUNT(parts), -1, RWF_NOWAIT));
	RECEIVES(recv(SERVER, bytes, SIZE, 0));
	RECEIVES(__recv_chk(SERVER, bytes, SIZE, SIZE, 0));
	RECEIVES(recvfrom(SERVER, bytes, SIZE, 0, NULL, NULL));
	RECEIVES(__recvfrom_chk(SERVER, bytes, SIZE, SIZE, 0, NULL, NULL));
	RECEIVES(recvmsg(SERVER, &message, 0));
	RECEIVES(total_of(recvmmsg(SERVER, messages, COUNT(messages), 0, NULL)));
	RECEIVES(syscall(SYS_read, SERVER, bytes, SIZE));
	RECEIVES(syscall(SYS_readv, SERVER, parts, COUNT(parts)));
	RECEIVES(syscall(SYS_preadv2, SERVER, parts, COUNT(parts), -1L, -1L, 0));
	RECEIVES(syscall(SYS_recvfrom, SERVER, bytes, SIZE, 0, NULL, NULL));
	RECEIVES(syscall(SYS_recvmsg, SERVER, &message, 0));
	RECEIVES(total_of(syscall(SYS_recvmmsg, SERVER, messages, COUNT(messages), 0, NULL)));
}
END_TEST

START_TEST(a_stream_has_no_sender_and_no_control_data)
{
	struct sockaddr_storage from;
	socklen_t length = sizeof(from);
	char control[64];
	struct iovec no_buffer = {NULL, 2};

	put(CLIENT, "a");
	expect(recvfrom(SERVER, bytes, 1, 0, (struct sockaddr *)&from, &length), 1);
	expect(length, 0);
	put(CLIENT, "b");
	message = (struct msghdr){.msg_name = &from,
				  .msg_namelen = sizeof(from),
				  .msg_iov = parts,
				  .msg_iovlen = 1,
				  .msg_control = control,
				  .msg_controllen = sizeof(control),
				  .msg_flags = -1};
	expect(recvmsg(SERVER, &message, 0), 1);
	expect(message.msg_namelen + message.msg_controllen, 0);
	expect(message.msg_flags, 0);
	put(CLIENT, "cd");
	await_unread(SERVER, 2);
	message = (struct msghdr){.msg_namelen = 7, .msg_iov = &no_buffer, .msg_iovlen = 1};
	expect(recvmsg(SERVER, &message, MSG_TRUNC), 2);
	expect(message.msg_namelen, 7);
	expect_error(recvmsg(SERVER, &message, MSG_ERRQUEUE), EAGAIN);
	expect_error(recv(SERVER, bytes, 1, MSG_OOB), EINVAL);
}
END_TEST

START_TEST(calls_for_no_bytes)
{
	expect(write(CLIENT, bytes, 0), 0);
	expect(send(CLIENT, NULL, 0, 0), 0);
	expect(writev(CLIENT, parts, 0), 0);
	expect(sendmmsg(CLIENT, messages, 0, 0), 0);
	expect(read(SERVER, bytes, 0), 0);
	expect(readv(SERVER, parts + 1, 1), 0);
	expect_error(recv(SERVER, bytes, 0, MSG_DONTWAIT), EAGAIN);
	put(CLIENT, "a");
	expect(recv(SERVER, bytes, 0, 0), 0);
	get(SERVER, "a");
}
END_TEST

START_TEST(bad_arguments_lose_nothing)
{
	static struct iovec many[IOV_MAX + 1] = {{bytes, 1}};
	struct iovec huge[] = {{bytes, 1}, {bytes, SIZE_MAX}};
	void *volatile nowhere = NULL;
	volatile int negative = -1;

	put(CLIENT, "kept");
	await_unread(SERVER, 4);
	expect_error(read(SERVER, nowhere, 1), EFAULT);
	expect_error(write(CLIENT, nowhere, 1), EFAULT);
	expect_error(readv(SERVER, nowhere, 1), EFAULT);
#ifdef __GLIBC__ /* musl itself reads the message */
	expect_error(recvmsg(SERVER, nowhere, 0), EFAULT);
#endif
	expect_error(sendmsg(CLIENT, nowhere, 0), EFAULT);
	expect_error(readv(SERVER, many, COUNT(many)), EINVAL);
	expect_error(writev(CLIENT, many, negative), EINVAL);
	expect_error(writev(CLIENT, huge, COUNT(huge)), EINVAL);
	expect_error(
		sendmsg(CLIENT, &(struct msghdr){.msg_iov = many, .msg_iovlen = COUNT(many)}, 0),
		EMSGSIZE);
	message = (struct msghdr){
		.msg_name = (void *)1, .msg_namelen = 1, .msg_iov = many, .msg_iovlen = 1};
	expect_error(sendmsg(CLIENT, &message, 0), EFAULT);
	message.msg_namelen = (socklen_t)negative;
	expect_error(recvmsg(SERVER, &message, 0), EINVAL);
	expect_error(preadv2(SERVER, parts, 1, 0, 0), ESPIPE);
	expect_error(recvmmsg(SERVER, messages, 1, 0, &(struct timespec){.tv_nsec = -1}), EINVAL);
	expect_error(shutdown(CLIENT, 3), EINVAL);
	get(SERVER, "kept");
	expect_error(recv(SERVER, bytes, 1, MSG_DONTWAIT), EAGAIN);
}
END_TEST

START_TEST(the_kernel_judges_unknown_flags)
{
	put(CLIENT, "kept");
	expect_error(preadv2(SERVER, parts, 1, -1, 1 << 29), EOPNOTSUPP);
	expect_error(pwritev2(CLIENT, parts, 1, -1, 1 << 29), EOPNOTSUPP);
	expect_error(syscall(SYS_read, SERVER, bytes, (size_t)1 << 62), EFAULT);
	get(SERVER, "kept");
}
END_TEST

START_TEST(recvmmsg_can_wait_for_just_one)
{
	put(CLIENT, "a");
	expect(recvmmsg(SERVER, messages, COUNT(messages), MSG_WAITFORONE, NULL), 1);
	expect(messages[0].msg_len, 1);
}
END_TEST

START_TEST(success_leaves_errno_alone)
{
	struct pollfd entry = {.fd = SERVER, .events = POLLIN};

	errno = EDOM;
	expect(write(CLIENT, "a", 1), 1);
	expect(poll(&entry, 1, -1), 1);
	expect(read(SERVER, bytes, 1), 1);
	expect(close(dup(SERVER)), 0);
	expect(errno, EDOM);
}
END_TEST

static int seeded_file(const struct end *end, size_t size)
{
	char *content = malloc(size);

	seeded_fill(end->out, content, size);
	int file = file_with(content, size);
	free(content);
	return file;
}

START_TEST(sendfile_keeps_the_offsets)
{
	int file = file_with("0123456789", 10);
	off_t offset = 6;

	expect(sendfile(CLIENT, file, NULL, 3), 3);
	expect(sendfile(CLIENT, file, &offset, 100), 4);
	expect(offset, 10);
	expect(lseek(file, 0, SEEK_CUR), 3);
	expect(sendfile(CLIENT, file, &offset, 100), 0);
	expect(sendfile(CLIENT, file, NULL, 1), 1);
	get(SERVER, "01267893");
}
END_TEST

START_TEST(sendfile_sends_what_fits_without_blocking)
{
	int file = seeded_file(&pair.client, MIB);
	off_t offset = 0;

	set_nonblocking(CLIENT, true);
	while ((size_t)offset < MIB) {
		off_t before = offset;

		await_events(CLIENT, POLLOUT);
		ssize_t size = sendfile(CLIENT, file, &offset, MIB);
		expect_true(size > 0 && offset == before + size);
		end_receive(&pair.server, (size_t)size);
	}
}
END_TEST

#define LARGE_FILE (16 * MIB)

static int large_file;

static void send_large_file(void)
{
	expect(sendfile(CLIENT, large_file, &(off_t){0}, LARGE_FILE), LARGE_FILE);
}

START_TEST(a_blocked_sendfile_keeps_its_socket_open)
{
	struct task sender;

	large_file = seeded_file(&pair.client, LARGE_FILE);
	task_start_blocked(&sender, send_large_file);
	end_receive(&pair.server, MIB);
	expect(close(CLIENT), 0);
	end_receive(&pair.server, LARGE_FILE - MIB);
	task_join(&sender);
	end_expect(&pair.server, 0);
}
END_TEST

START_TEST(sendfile_refuses_what_the_kernel_does)
{
	int file = file_with("a", 1);

	expect_error(sendfile(CLIENT, -1, NULL, 1), EBADF);
	expect_error(sendfile(CLIENT, open("/dev/null", O_WRONLY), NULL, 1), EBADF);
	expect_error(sendfile(CLIENT, open("/", O_RDONLY), NULL, 1), EINVAL);
	expect_error(sendfile(CLIENT, file, &(off_t){-1}, 1), EINVAL);
	expect_error(sendfile(CLIENT, pipe_with_bytes(), &(off_t){0}, 1), ESPIPE);
	expect_error(sendfile(CLIENT, SERVER, NULL, 1), EINVAL);
}
END_TEST

START_TEST(splice_takes_only_what_it_can_give)
{
	expect(pipe(sink), 0);
	expect_error(splice(sink[0], NULL, CLIENT, NULL, 1, SPLICE_F_NONBLOCK), EAGAIN);
	put(CLIENT, "kept");
	await_unread(SERVER, 4);
	expect_error(splice(SERVER, NULL, sink[0], NULL, 1, 0), EBADF);
	expect_error(splice(sink[1], NULL, CLIENT, NULL, 1, 0), EBADF);
	expect_error(splice(SERVER, NULL, CLIENT, NULL, 1, 0), EINVAL);

	set_nonblocking(sink[1], true);
	while (write(sink[1], bytes, SIZE) > 0 || write(sink[1], bytes, 1) > 0)
		;
	expect_error(splice(SERVER, NULL, sink[1], NULL, 4, 0), EAGAIN);
	signal(SIGPIPE, SIG_IGN);
	close(sink[0]);
	expect_error(splice(SERVER, NULL, sink[1], NULL, 4, 0), EPIPE);
	get(SERVER, "kept");
}
END_TEST

START_TEST(splice_relays_a_stream)
{
	const size_t total = 40 * KIB;

	expect(pipe(sink), 0);
	end_send(&pair.client, total);
	for (size_t done = 0; done < total;) {
		ssize_t size = splice(SERVER, NULL, sink[1], NULL, 7000, SPLICE_F_MOVE);

		expect_true(size > 0);
		expect(splice(sink[0], NULL, SERVER, NULL, MIB, 0), size);
		done += (size_t)size;
	}
	pair.client.in = pair.server.in;
	end_receive(&pair.client, total);
	close(sink[1]);
	expect(splice(sink[0], NULL, SERVER, NULL, 1, 0), 0);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("calls");

	ADD_CASE(suite, "bytes", STAYING_ON_A_LANE, every_call_that_writes, every_call_that_reads,
		 a_stream_has_no_sender_and_no_control_data, calls_for_no_bytes,
		 bad_arguments_lose_nothing, recvmmsg_can_wait_for_just_one,
		 success_leaves_errno_alone);
	if (!verbs_expected())
		ADD_CASE(suite, "large-file", WITH_A_LANE,
			 a_blocked_sendfile_keeps_its_socket_open);
	ADD_CASE(suite, "files", STAYING_ON_A_LANE, sendfile_keeps_the_offsets);
	tcase_add_loop_test(ADD_CASE(suite, "leaving", WITH_A_LANE, the_kernel_judges_unknown_flags,
				     sendfile_sends_what_fits_without_blocking,
				     sendfile_refuses_what_the_kernel_does,
				     splice_takes_only_what_it_can_give, splice_relays_a_stream),
			    a_call_on_a_pipe_goes_to_tcp, 0, 4);
	return suite;
}
