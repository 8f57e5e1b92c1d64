/* A library that lets the shared tests, and the system's Check and liburing, link against musl. */
#include <dlfcn.h>
#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Past the preload, as a call inside libc is. */
#include "base/sys.h"

#define NAMED(name, type, parameters)                                                              \
	type named_##name parameters __asm__(#name);                                               \
	type named_##name parameters

#define SYSTEM_CALL(name, ...)                                                                     \
	NAMED(name, long, (long a, long b, long c, long d, long e, long f, long g))                \
	{                                                                                          \
		(void)(a | b | c | d | e | f | g);                                                 \
		return with_errno(sys_call(__VA_ARGS__));                                          \
	}

SYSTEM_CALL(__read, SYS_read, a, b, c)
SYSTEM_CALL(__read_chk, SYS_read, a, b, c)
SYSTEM_CALL(__recv_chk, SYS_recvfrom, a, b, c, e)
SYSTEM_CALL(__recvfrom_chk, SYS_recvfrom, a, b, c, e, f, g)
SYSTEM_CALL(__send, SYS_sendto, a, b, c, d)
SYSTEM_CALL(__write, SYS_write, a, b, c)
SYSTEM_CALL(__poll_chk, SYS_poll, a, b, c)
SYSTEM_CALL(close_range, SYS_close_range, a, b, c)
SYSTEM_CALL(closefrom, SYS_close_range, a, ~0U)
SYSTEM_CALL(execveat, SYS_execveat, a, b, c, d, e)
SYSTEM_CALL(epoll_pwait2, SYS_epoll_pwait2, a, b, c, d, e, KERNEL_SIGSET_BYTES)
SYSTEM_CALL(fcntl64, SYS_fcntl, a, b, c)
SYSTEM_CALL(preadv2, SYS_preadv2, a, b, c, d, 0, e)
SYSTEM_CALL(preadv64v2, SYS_preadv2, a, b, c, d, 0, e)
SYSTEM_CALL(pwritev2, SYS_pwritev2, a, b, c, d, 0, e)
SYSTEM_CALL(pwritev64v2, SYS_pwritev2, a, b, c, d, 0, e)
/* musl 1.2.3 ignores bad flags. */
SYSTEM_CALL(dup3, SYS_dup3, a, b, c)
/* musl refuses these, since the kernel applies them to one thread. */
SYSTEM_CALL(sched_getscheduler, SYS_sched_getscheduler, a)
SYSTEM_CALL(sched_setscheduler, SYS_sched_setscheduler, a, b, c)

/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define FORWARD(name, target, type, parameters, arguments)                                         \
	NAMED(name, type, parameters)                                                              \
	{                                                                                          \
		return ((type(*) parameters)dlsym(RTLD_NEXT, #target))arguments;                   \
	}
/* NOLINTEND(bugprone-macro-parentheses) */

/* clang-format off */
FORWARD(__libc_malloc, malloc, void *, (size_t size), (size))
FORWARD(__libc_calloc, calloc, void *, (size_t count, size_t size), (count, size))
FORWARD(__libc_realloc, realloc, void *, (void *block, size_t size), (block, size))
FORWARD(__libc_free, free, void, (void *block), (block))
FORWARD(__longjmp_chk, longjmp, void, (jmp_buf place, int value), (place, value))
FORWARD(__ppoll_chk, ppoll, int, (void *fds, size_t count, void *time, void *mask),
	(fds, count, time, mask))
FORWARD(ssignal, signal, sighandler_t, (int number, sighandler_t handler), (number, handler))
FORWARD(sysv_signal, signal, sighandler_t, (int number, sighandler_t handler), (number, handler))
/* clang-format on */

#define PRINTS(call)                                                                               \
	va_list rest;                                                                              \
	va_start(rest, format);                                                                    \
	int length = call;                                                                         \
	va_end(rest);                                                                              \
	(void)level;                                                                               \
	return length

NAMED(__dprintf_chk, int, (int fd, int level, const char *format, ...))
{
	PRINTS(vdprintf(fd, format, rest));
}

NAMED(__fprintf_chk, int, (FILE * file, int level, const char *format, ...))
{
	PRINTS(vfprintf(file, format, rest));
}

NAMED(__printf_chk, int, (int level, const char *format, ...))
{
	PRINTS(vprintf(format, rest));
}

NAMED(__snprintf_chk, int, (char *to, size_t size, int level, size_t room, const char *format, ...))
{
	PRINTS(vsnprintf(to, size < room ? size : room, format, rest));
}

NAMED(__vfprintf_chk, int, (FILE * file, int level, const char *format, va_list rest))
{
	(void)level;
	return vfprintf(file, format, rest);
}

NAMED(__vsnprintf_chk, int,
      (char *to, size_t size, int level, size_t room, const char *format, va_list rest))
{
	(void)level;
	return vsnprintf(to, size < room ? size : room, format, rest);
}

/* Check only unlocks a mutex in these handlers, and no test is cancelled while it holds that. */
#define DOES_NOTHING(name)                                                                         \
	NAMED(name, void, (void))                                                                  \
	{                                                                                          \
	}
DOES_NOTHING(__pthread_register_cancel)
DOES_NOTHING(__pthread_unregister_cancel)
DOES_NOTHING(__pthread_unwind_next)

/* A thread's clock has the thread's id in it. */
int pthread_sigqueue(pthread_t thread, int number, union sigval value)
{
	siginfo_t info = {.si_signo = number, .si_code = SI_QUEUE};
	clockid_t clock;

	info.si_value = value;
	pthread_getcpuclockid(thread, &clock);
	return (int)-sys_call(SYS_rt_tgsigqueueinfo, getpid(), ~(clock >> 3), number, &info);
}
