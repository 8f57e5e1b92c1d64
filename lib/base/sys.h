/*
 * System calls that bypass libc. The preload defines libc's names, and our code must not re-enter
 * them. These return a negative error number, leave errno alone and are not cancellation points.
 */
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stddef.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>

/* For what code outside the sanitizers' care calls. */
#define ALWAYS_INLINE __attribute__((always_inline)) inline

static ALWAYS_INLINE long sys_call6(long number, long a, long b, long c, long d, long e, long f)
{
#if defined(__x86_64__)
	register long r10 __asm__("r10") = d;
	register long r8 __asm__("r8") = e;
	register long r9 __asm__("r9") = f;
	long result;

	__asm__ volatile("syscall"
			 : "=a"(result)
			 : "a"(number), "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
			 : "rcx", "r11", "memory");
	return result;
#elif defined(__aarch64__)
	register long x8 __asm__("x8") = number;
	register long x0 __asm__("x0") = a;
	register long x1 __asm__("x1") = b;
	register long x2 __asm__("x2") = c;
	register long x3 __asm__("x3") = d;
	register long x4 __asm__("x4") = e;
	register long x5 __asm__("x5") = f;

	__asm__ volatile("svc 0"
			 : "+r"(x0)
			 : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5)
			 : "memory");
	return x0;
#else
#error "only x86-64 and AArch64 are supported"
#endif
}

#define SYS_CALL_PADDED(number, a, b, c, d, e, f, ...)                                             \
	sys_call6(number, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))

/* sys_call(SYS_name, arguments...) */
#define sys_call(...) SYS_CALL_PADDED(__VA_ARGS__, 0, 0, 0, 0, 0, 0, 0)

/* The size of the kernel's signal set, which is smaller than libc's. */
#define KERNEL_SIGSET_BYTES 8

/* From the kernel's tcp_states.h. libc's copy cannot be included beside <linux/tcp.h>. */
#define STATE_ESTABLISHED 1
#define STATE_CLOSE 7

#define container_of(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))
#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
#define likely(condition) __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)

/* The public edge: turns a negative error number into -1 and errno. */
static ALWAYS_INLINE long with_errno(long result)
{
	if (likely(result >= 0))
		return result;
	errno = (int)-result;
	return -1;
}

static inline int sys_open(const char *path, int flags, mode_t mode)
{
	return (int)sys_call(SYS_openat, AT_FDCWD, path, flags | O_CLOEXEC, mode);
}

static inline int sys_close(int fd)
{
	return (int)sys_call(SYS_close, fd);
}

static inline ssize_t sys_read(int fd, void *buffer, size_t size)
{
	return sys_call(SYS_read, fd, buffer, size);
}

static inline ssize_t sys_write(int fd, const void *buffer, size_t size)
{
	return sys_call(SYS_write, fd, buffer, size);
}

static inline ssize_t sys_recv(int fd, void *buffer, size_t size, int flags)
{
	return sys_call(SYS_recvfrom, fd, buffer, size, flags);
}

static inline ssize_t sys_send(int fd, const void *buffer, size_t size, int flags)
{
	return sys_call(SYS_sendto, fd, buffer, size, flags | MSG_NOSIGNAL);
}

static inline int sys_fcntl(int fd, int command, long argument)
{
	return (int)sys_call(SYS_fcntl, fd, command, argument);
}

static inline int sys_socket(int domain, int type, int protocol)
{
	return (int)sys_call(SYS_socket, domain, type | SOCK_CLOEXEC, protocol);
}

static inline int sys_getsockopt(int fd, int level, int name, void *value, socklen_t size)
{
	return (int)sys_call(SYS_getsockopt, fd, level, name, value, &size);
}

static inline int sys_setsockopt(int fd, int level, int name, const void *value, socklen_t size)
{
	return (int)sys_call(SYS_setsockopt, fd, level, name, value, size);
}

/* The value of an option that is a non-negative int. */
static inline int sys_get_int_option(int fd, int level, int name)
{
	int value = 0;
	int error = sys_getsockopt(fd, level, name, &value, sizeof(value));

	return error ? error : value;
}

static inline int sys_set_int_option(int fd, int level, int name, int value)
{
	return sys_setsockopt(fd, level, name, &value, sizeof(value));
}

/* What poll() reports for one descriptor now. */
static inline unsigned sys_poll_now(int fd, unsigned events)
{
	struct pollfd entry = {.fd = fd, .events = (short)events};
	struct timespec zero = {0};

	while (sys_call(SYS_ppoll, &entry, 1, &zero) == -EINTR)
		;
	return (unsigned short)entry.revents;
}
