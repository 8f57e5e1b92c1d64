/* The definitions that ours stand in front of: libc's, or another preload's. */
#pragma once

#include <aio.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <grp.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/select.h>
#include <sys/sendfile.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <threads.h>
#include <ucontext.h>
#include <unistd.h>
#include <wordexp.h>

#ifdef __GLIBC__
#include <execinfo.h>
#endif

#include "base/sys.h"

/* Marks one of libc's names, which are all that we export. */
#define WRAPPER __attribute__((visibility("default")))

/* Keeps the slow part of a wrapper out of the part that every descriptor runs. */
#define APART __attribute__((noinline))

/* Like libc, it reads arguments from the stack that its caller may not have passed. */
#define TAKES_ALL_ARGUMENTS __attribute__((no_sanitize_address))

/* A sanitizer calls it while starting, when it can neither check code nor serve dlsym(). */
#define CALLED_BY_SANITIZERS __attribute__((no_sanitize("address", "thread", "undefined")))

/* For a wrapper that must end in a jump, which a sanitizer's code cannot. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#elif defined(__clang__)
#define MAKES_TAIL_CALLS
#define TAIL_CALL __attribute__((musttail))
#else
#define MAKES_TAIL_CALLS __attribute__((optimize("O2", "optimize-sibling-calls")))
#define TAIL_CALL
#endif

/* Exports a function of this file: under another of libc's names, or one that C reserves. */
#define ALIAS(name, target)                                                                        \
	extern __typeof__(target) alias_##name __asm__(#name)                                      \
		__attribute__((alias(#target), visibility("default")))

/* clang-format off */
#define NEXT_FUNCTIONS(X) \
	X(accept) X(accept4) X(bind) X(close) X(connect) X(daemon) X(dup) X(dup2) X(dup3) X(epoll_pwait) \
	X(execv) X(execve) X(execvp) X(execvpe) X(fcntl) X(fdopen) X(fexecve) X(getsockopt) \
	X(ioctl) X(listen) X(poll) X(popen) X(posix_spawn) X(posix_spawn_file_actions_adddup2) \
	X(posix_spawnp) X(ppoll) X(prctl) X(preadv2) X(pselect) \
	X(pthread_setcanceltype) X(pwritev2) X(read) X(readv) X(recvfrom) X(recvmmsg) X(recvmsg) \
	X(recv) X(select) X(send) X(sendfile) X(sendmmsg) X(sendmsg) X(sendto) X(setegid) X(seteuid) \
	X(setgid) X(setgroups) X(initgroups) X(setns) X(setregid) X(setresgid) X(setresuid) \
	X(setreuid) X(setsockopt) X(setuid) X(shutdown) X(sigaction) X(signal) X(socket) X(splice) \
	X(syscall) X(system) X(sysv_signal) X(unshare) X(vdprintf) X(write) X(writev) X(epoll_wait) \
	X(epoll_create) X(getpeername) X(getsockname) X(aio_read) X(aio_write) \
	X(lio_listio) X(clone) X(wordexp) X(setrlimit) X(prlimit) \
	X(pthread_cancel) X(pthread_sigmask) X(sigprocmask) X(signalfd) X(chroot) X(dlopen) X(vfork) \
	GLIBC_FUNCTIONS(X)
#ifdef __GLIBC__
#define GLIBC_FUNCTIONS(X) X(backtrace_symbols_fd) X(dlmopen) X(siglongjmp) X(setcontext) X(swapcontext)
#else
#define GLIBC_FUNCTIONS(X)
#endif
#define UNDECLARED_FUNCTIONS(X) \
	X(sigset) X(siginterrupt) X(_Fork) X(__vdprintf_chk) X(epoll_pwait2) X(pidfd_spawn) \
	X(pidfd_spawnp) X(__clone) X(__longjmp_chk)
/* clang-format on */

struct next_functions {
#define MEMBER(name) __typeof__(name) *next_##name;
	NEXT_FUNCTIONS(MEMBER)
#undef MEMBER
	/* Not in all of libc's headers, or deprecated there. The newer ones may be NULL. */
	sighandler_t (*next_sigset)(int signal, sighandler_t handler);
	int (*next_siginterrupt)(int signal, int interrupts);
	pid_t (*next__Fork)(void);
	int (*next___vdprintf_chk)(int fd, int level, const char *format, va_list arguments);
	int (*next_epoll_pwait2)(int fd, struct epoll_event *events, int capacity,
				 const struct timespec *timeout, const sigset_t *mask);
	__typeof__(clone) *next___clone;
	__typeof__(siglongjmp) *next___longjmp_chk;
	__typeof__(posix_spawn) *next_pidfd_spawn, *next_pidfd_spawnp;
};

extern struct next_functions next_functions __attribute__((visibility("hidden")));

/* NULL if there is none. For a name that we export use NEXT(): libc's table may lead to us. */
void *next_definition(const char *name);

/* Looks them all up, before libc's table is changed. */
void next_resolve(void);

void *next_fill(void *slot, const char *name);

/* Relaxed: a slot publishes nothing but itself. */
#define NEXT(name)                                                                                 \
	(__atomic_load_n(&next_functions.next_##name, __ATOMIC_RELAXED)                            \
		 ?: (__typeof__(next_functions.next_##name))next_fill(&next_functions.next_##name, \
								      #name))
