/*
 * Every system call that the preload, or a library on its behalf, makes unasked. One that is
 * missing here can kill a program, and the test `behaviour-filters` looks for such.
 * What the loader has called under the same filter is left out: openat(), read(), pread(), close(),
 * fstatat(), brk(), mprotect(), munmap(), set_robust_list() and rseq().
 */
#include <linux/futex.h>
#include <linux/netlink.h>
#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "core/sandbox/trial.h"

#define NO_FD (-1)
#define NO_PID 0x7fffffff
#define BAD_POINTER 1
#define BAD_FLAG 0x40000000
/* Those of pthread_create(), less CLONE_SIGHAND, without which the kernel refuses. */
#define THREAD_FLAGS                                                                               \
	(CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SYSVSEM | CLONE_THREAD | CLONE_SETTLS |         \
	 CLONE_PARENT_SETTID | CLONE_CHILD_CLEARTID)

#define LANES (NEED_SHM | NEED_VERBS)
#define MEMORY_FILES (NEED_STATUS | NEED_SHM)

/* clang-format off */
#define CALL(name, needed_by, outcome, ...) {#name, SYS_##name, needed_by, outcome, {__VA_ARGS__}}
/* clang-format on */

/* A limit of 1, unlike 0, also keeps the kernel from starting a core handler. */
static const struct rlimit no_core = {1, 1};

const struct trial_call trial_calls[] = {
	/* The child must leave no core file, and the parent needs a way to reap it. */
	CALL(prlimit64, NEED_CORE_LIMIT, SUCCEEDS, 0, RLIMIT_CORE, (long)&no_core),
	CALL(prctl, NEED_NO_CORE, SUCCEEDS, PR_SET_DUMPABLE),
	CALL(wait4, NEED_WAIT4, ECHILD, -1, 0, __WALL),
	CALL(waitid, NEED_WAITID, ECHILD, P_ALL, 0, 0, __WALL | WEXITED),

	/* Threads, time and signals. */
	CALL(clone3, NEED_BASICS, MAY_FAIL, 0),
	CALL(clone, NEED_BASICS, MAY_FAIL, THREAD_FLAGS),
	CALL(prctl, NEED_BASICS, MAY_FAIL, PR_SET_NAME, BAD_POINTER),
	CALL(prctl, NEED_BASICS, MAY_FAIL, PR_GET_SECCOMP),
	CALL(close_range, NEED_BASICS, MAY_FAIL, 1, 0),
	CALL(futex, NEED_BASICS, EINVAL, BAD_POINTER, FUTEX_WAIT_BITSET),
	CALL(futex, NEED_BASICS, EINVAL, BAD_POINTER, FUTEX_WAKE_PRIVATE),
	CALL(gettid, NEED_BASICS, SUCCEEDS, 0),
	CALL(getuid, NEED_BASICS, SUCCEEDS, 0),
	CALL(geteuid, NEED_BASICS, SUCCEEDS, 0),
	CALL(kill, NEED_BASICS, ESRCH, NO_PID),
	CALL(tgkill, NEED_BASICS, ESRCH, NO_PID, NO_PID),
	CALL(rt_tgsigqueueinfo, NEED_BASICS, EFAULT, NO_PID, NO_PID, 0, BAD_POINTER),
	CALL(sched_yield, NEED_BASICS, MAY_FAIL, 0),
	CALL(sched_getaffinity, NEED_BASICS, MAY_FAIL, 0),
	CALL(nanosleep, NEED_BASICS, EFAULT, BAD_POINTER),
	CALL(clock_gettime, NEED_BASICS, EFAULT, CLOCK_THREAD_CPUTIME_ID, BAD_POINTER),
	CALL(getrandom, NEED_BASICS, MAY_FAIL, 0),
	CALL(prlimit64, NEED_BASICS, SUCCEEDS, 0, RLIMIT_NOFILE),

	/* Memory. */
	CALL(mmap, NEED_BASICS, MAY_FAIL, 0, 0, PROT_READ | PROT_WRITE, MAP_SHARED, NO_FD),
	CALL(sysinfo, NEED_BASICS, MAY_FAIL, 0),
	CALL(madvise, NEED_BASICS, MAY_FAIL, 0, 0, MADV_DONTNEED),
	CALL(madvise, NEED_BASICS, MAY_FAIL, 0, 0, MADV_DONTFORK),

	/* Descriptors and waiting. */
	CALL(write, NEED_BASICS, EBADF, NO_FD),
	CALL(fstat, NEED_BASICS, EBADF, NO_FD),
	CALL(lseek, NEED_BASICS, EBADF, NO_FD),
	CALL(fcntl, NEED_BASICS, EBADF, NO_FD, F_GETFL),
	CALL(fcntl, NEED_BASICS, EBADF, NO_FD, F_DUPFD_CLOEXEC),
	CALL(getdents64, NEED_BASICS, EBADF, NO_FD),
	CALL(readlinkat, NEED_BASICS, MAY_FAIL, NO_FD),
	CALL(dup3, NEED_BASICS, EINVAL, NO_FD, NO_FD),
	CALL(pipe2, NEED_BASICS, EINVAL, 0, BAD_FLAG),
	CALL(eventfd2, NEED_BASICS, EINVAL, 0, BAD_FLAG),
	CALL(timerfd_create, NEED_BASICS, EINVAL, CLOCK_MONOTONIC, BAD_FLAG),
	CALL(timerfd_settime, NEED_BASICS, EFAULT, NO_FD, 0, BAD_POINTER),
	CALL(epoll_create1, NEED_BASICS, EINVAL, BAD_FLAG),
	CALL(epoll_ctl, NEED_BASICS, EFAULT, NO_FD),
	CALL(epoll_pwait, NEED_BASICS, EBADF, NO_FD, 0, 1),
	CALL(ppoll, NEED_BASICS, EFAULT, 0, 0, BAD_POINTER),

	/* The leg, and Unix sockets. */
	CALL(socket, NEED_BASICS, MAY_FAIL, AF_UNIX, SOCK_DGRAM | BAD_FLAG),
	CALL(bind, NEED_BASICS, MAY_FAIL, NO_FD),
	CALL(connect, NEED_BASICS, EBADF, NO_FD),
	CALL(shutdown, NEED_BASICS, EBADF, NO_FD),
	CALL(getsockname, NEED_BASICS, EBADF, NO_FD),
	CALL(getpeername, NEED_BASICS, EBADF, NO_FD),
	CALL(getsockopt, NEED_BASICS, EBADF, NO_FD, IPPROTO_TCP, TCP_INFO),
	CALL(setsockopt, NEED_BASICS, EBADF, NO_FD, SOL_SOCKET, SO_SNDBUF),
	CALL(ioctl, NEED_BASICS, EBADF, NO_FD, FIONREAD),
	CALL(ioctl, NEED_BASICS, EBADF, NO_FD, SIOCOUTQ),
	CALL(sendto, NEED_BASICS, EBADF, NO_FD),
	CALL(sendmsg, NEED_BASICS, EBADF, NO_FD),
	CALL(recvfrom, NEED_BASICS, EBADF, NO_FD),
	CALL(recvmsg, NEED_BASICS, EBADF, NO_FD),
	CALL(recvmmsg, NEED_BASICS, EBADF, NO_FD),
	CALL(socket, LANES, MAY_FAIL, AF_NETLINK, SOCK_DGRAM | BAD_FLAG, NETLINK_SOCK_DIAG),

	CALL(uname, LANES, MAY_FAIL, 0),
	CALL(munlock, LANES, MAY_FAIL, 0),

	CALL(memfd_create, MEMORY_FILES, EINVAL, 0, BAD_FLAG),
	CALL(ftruncate, MEMORY_FILES, EBADF, NO_FD),
	CALL(fcntl, MEMORY_FILES, EBADF, NO_FD, F_ADD_SEALS),
	CALL(fcntl, NEED_STATUS, EBADF, NO_FD, F_GET_SEALS),
	CALL(pwrite64, NEED_STATUS, EBADF, NO_FD),

	CALL(socket, NEED_SHM, MAY_FAIL, AF_UNIX, SOCK_SEQPACKET | BAD_FLAG),
	CALL(getegid, NEED_SHM, SUCCEEDS, 0),
	CALL(listen, NEED_SHM, EBADF, NO_FD),
	CALL(accept4, NEED_SHM, EBADF, NO_FD),
	CALL(fstatfs, NEED_SHM, EBADF, NO_FD),

	CALL(statx, NEED_DIRECTORY, EFAULT, NO_FD, BAD_POINTER),
	CALL(fchmodat, NEED_DIRECTORY, EFAULT, NO_FD, BAD_POINTER),
	CALL(unlinkat, NEED_DIRECTORY, EFAULT, NO_FD, BAD_POINTER),
	CALL(getdents64, NEED_DIRECTORY, EBADF, NO_FD),
	CALL(ioctl, NEED_DIRECTORY, MAY_FAIL, NO_FD, SIOCETHTOOL),
	CALL(socket, NEED_DIRECTORY, MAY_FAIL, AF_NETLINK, SOCK_RAW | BAD_FLAG, NETLINK_ROUTE),

	/* Mostly libibverbs', libnl's and the providers'. */
	CALL(socket, NEED_VERBS, MAY_FAIL, AF_NETLINK, SOCK_RAW | BAD_FLAG, NETLINK_RDMA),
	CALL(socket, NEED_VERBS, MAY_FAIL, AF_NETLINK, SOCK_RAW | BAD_FLAG, NETLINK_ROUTE),
	CALL(ioctl, NEED_VERBS, EBADF, NO_FD, RDMA_VERBS_IOCTL),
	CALL(mlock, NEED_VERBS, MAY_FAIL, 0),
#ifdef SYS_poll
	CALL(poll, NEED_VERBS, SUCCEEDS, 0),
#endif
	{0},
};
