#include <aio.h>
#include <grp.h>
#include <linux/aio_abi.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stddef.h>
#include <sys/prctl.h>

#include "common.h"
#include "ring.h"
#include "ways.h"

#define NOBODY 65534

static int run(struct errand *errand)
{
	return errand_run(errand, &through_libc);
}

/* Passing. */

static int pass(struct errand *errand, bool as_one_of_many)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {0};
	struct iovec part = {&(char){0}, 1};
	struct mmsghdr many = {.msg_hdr = {.msg_iov = &part,
					   .msg_iovlen = 1,
					   .msg_control = control,
					   .msg_controllen = sizeof(control)}};
	struct cmsghdr *header = (struct cmsghdr *)control;
	int ends[2];

	expect(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
	pid_t receiver = fork();
	if (!receiver) {
		close(errand->fd);
		expect(recvmsg(ends[1], &many.msg_hdr, 0), 1);
		memcpy(&errand->fd, CMSG_DATA(header), sizeof(int));
		return run(errand);
	}
	*header = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof(int)),
				   .cmsg_level = SOL_SOCKET,
				   .cmsg_type = SCM_RIGHTS};
	memcpy(CMSG_DATA(header), &errand->fd, sizeof(int));
	expect(as_one_of_many ? sendmmsg(ends[0], &many, 1, 0) : sendmsg(ends[0], &many.msg_hdr, 0),
	       1);
	close(errand->fd);
	child_await(receiver);
	return EXIT_SUCCESS;
}

static int by_sendmsg(struct errand *errand)
{
	return pass(errand, false);
}

static int by_sendmmsg(struct errand *errand)
{
	return pass(errand, true);
}

/* I/O that libc or the kernel does out of our sight. */

static FILE *input, *output;

static ssize_t stdio_read(int fd, void *bytes, size_t size)
{
	size_t moved = fread(bytes, 1, size, input);

	(void)fd;
	return !moved && ferror(input) ? -1 : (ssize_t)moved;
}

static ssize_t stdio_write(int fd, const void *bytes, size_t size)
{
	(void)fd;
	return fwrite(bytes, 1, size, output) == size && !fflush(output) ? (ssize_t)size : -1;
}

static const struct mover through_stdio = {stdio_read, stdio_write};

static int by_fdopen(struct errand *errand)
{
	input = fdopen(dup(errand->fd), "r");
	output = fdopen(errand->fd, "w");
	return errand_run(errand, &through_stdio) || fclose(input) || fclose(output);
}

static int by_standard_streams(struct errand *errand)
{
	expect(dup2(errand->fd, STDIN_FILENO), STDIN_FILENO);
	close(STDOUT_FILENO);
	expect(dup(errand->fd), STDOUT_FILENO);
	close(errand->fd);
	input = stdin;
	output = stdout;
	return errand_run(errand, &through_stdio);
}

static int by_io_uring(struct errand *errand)
{
	ring_open();
	return errand_run(errand, &through_ring);
}

static ssize_t finish_posix_aio(struct aiocb *request)
{
	while (aio_error(request) == EINPROGRESS)
		aio_suspend((const struct aiocb *[]){request}, 1, NULL);
	errno = aio_error(request);
	return aio_return(request);
}

static ssize_t posix_aio_read(int fd, void *bytes, size_t size)
{
	struct aiocb request = {.aio_fildes = fd, .aio_buf = bytes, .aio_nbytes = size};

	request.aio_sigevent.sigev_notify = SIGEV_NONE;
	return aio_read(&request) ? -1 : finish_posix_aio(&request);
}

static ssize_t posix_aio_write(int fd, const void *bytes, size_t size)
{
	struct aiocb request = {.aio_fildes = fd, .aio_buf = (void *)bytes, .aio_nbytes = size};

	request.aio_sigevent.sigev_notify = SIGEV_NONE;
	return aio_write(&request) ? -1 : finish_posix_aio(&request);
}

static int by_posix_aio(struct errand *errand)
{
	return errand_run(errand, &(struct mover){posix_aio_read, posix_aio_write});
}

static ssize_t kernel_aio_read(int fd, void *bytes, size_t size)
{
	static aio_context_t context;
	struct iocb request = {.aio_lio_opcode = IOCB_CMD_PREAD,
			       .aio_fildes = (uint32_t)fd,
			       .aio_buf = (uintptr_t)bytes,
			       .aio_nbytes = size};
	struct io_event event = {0};

	if (!context)
		expect(syscall(SYS_io_setup, 1, &context), 0);
	expect(syscall(SYS_io_submit, context, 1, (struct iocb *[]){&request}), 1);
	expect(syscall(SYS_io_getevents, context, 1, 1, &event, NULL), 1);
	errno = (int)-event.res;
	return event.res < 0 ? -1 : event.res;
}

static int by_kernel_aio(struct errand *errand)
{
	return errand_run(errand, &(struct mover){kernel_aio_read, write});
}

/* Credentials and confinement. */

/* Whoever is not root can only be so in a namespace, where there is no other user to become. */
static int after_setuid(struct errand *errand)
{
	if (setgroups(0, NULL) != 0 || setgid(NOBODY) != 0 || setuid(NOBODY) != 0)
		expect(setuid(getuid()), 0);
	return run(errand);
}

/* Each of these gives the calling thread new credentials, and no other thread. */
static int after_changing_one_threads_credentials(struct errand *errand)
{
	expect(prctl(PR_SET_KEEPCAPS, 1), 0);
	expect(syscall(SYS_setuid, getuid()), 0);
	return run(errand);
}

static int after_chroot(struct errand *errand)
{
	if (geteuid() != 0)
		expect(unshare(CLONE_NEWUSER), 0);
	expect(chroot("/proc/self/fdinfo"), 0);
	expect(chdir("/"), 0);
	_exit(run(errand));
}

/* The kernel refuses this to a process with a second thread. */
static int after_unshare(struct errand *errand)
{
	expect(unshare(CLONE_VM), 0);
	return run(errand);
}

#define ALLOW(name)                                                                                \
	BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##name, 0, 1),                                     \
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)

static struct sock_filter steps[] = {
	BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
	ALLOW(read),
	ALLOW(write),
	ALLOW(close),
	ALLOW(exit_group),
#ifdef __SANITIZE_ADDRESS__
	ALLOW(sigaltstack),
	ALLOW(getpid),
#endif
	BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
};
static const struct sock_fprog filter = {COUNT(steps), steps};

static int under_a_filter(struct errand *errand)
{
	expect(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
	expect(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter), 0);
	_exit(run(errand) || close(errand->fd));
}

static int under_a_filter_on_all_threads(struct errand *errand)
{
	expect(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
	expect(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &filter),
	       0);
	_exit(run(errand) || close(errand->fd));
}

static int under_a_filter_in_a_child(struct errand *errand)
{
	pid_t child = fork();

	if (!child)
		return under_a_filter(errand);
	child_await(child);
	return EXIT_SUCCESS;
}

static int under_a_filter_after_io_uring(struct errand *errand)
{
	ring_open();
	return under_a_filter(errand);
}

/* Descriptors and options. */

static int after_closing_every_other_descriptor(struct errand *errand)
{
	for (int fd = 0; (fd = next_high_descriptor(fd)) >= 0; fd++)
		close(fd);
	closefrom((errand->fd > errand->report ? errand->fd : errand->report) + 1);
	return run(errand);
}

static int after_dup2_onto_our_descriptors(struct errand *errand)
{
	int null = open("/dev/null", O_RDWR);

	for (int fd = 0; (fd = next_high_descriptor(fd)) >= 0; fd++)
		expect(dup2(null, fd), fd);
	return run(errand);
}

static int after_asking_for_sigio(struct errand *errand)
{
	expect(fcntl(errand->fd, F_SETFL, O_ASYNC), 0);
	return run(errand);
}

const struct way ways_within_a_process[] = {
	WAY(by_sendmsg, HANDED_BACK),
	WAY(by_sendmmsg, HANDED_BACK),
	WAY(by_fdopen, HANDED_BACK),
	WAY(by_standard_streams, HANDED_BACK),
	WAY(by_io_uring, HANDED_BACK),
	WAY(by_posix_aio, HANDED_BACK),
	WAY(by_kernel_aio, HANDED_BACK),
	WAY(after_setuid, EITHER),
	WAY(after_changing_one_threads_credentials, EITHER),
	WAY(after_chroot, EITHER),
	WAY(after_unshare, HANDED_BACK),
	WAY(under_a_filter, HANDED_BACK),
	WAY(under_a_filter_on_all_threads, HANDED_BACK),
	WAY(under_a_filter_in_a_child, HANDED_BACK),
	WAY(under_a_filter_after_io_uring, HANDED_BACK),
	WAY(after_closing_every_other_descriptor, UNDISTURBED),
	WAY(after_dup2_onto_our_descriptors, HANDED_BACK),
	WAY(after_asking_for_sigio, HANDED_BACK),
	{0},
};
