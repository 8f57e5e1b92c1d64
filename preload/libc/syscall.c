/* syscall(): another way to make each call that we wrap, and the only way to make some. */
#include <dlfcn.h>
#include <linux/aio_abi.h>

#include "libc/internal.h"
#include "libc/waiting.h"
#include "stream/io_uring.h"
#include "wait/waiter.h"

#define ARGUMENT_COUNT 6
/* Not a result that any of these calls gives. */
#define NOT_TAKEN (-2L)

#define INT(n) ((int)a[n])
#define SIZE(n) ((size_t)a[n])
#define POINTER(n) ((void *)a[n]) /* NOLINT(performance-no-int-to-ptr): that is the interface */

static long pass_on(long number, const long a[ARGUMENT_COUNT])
{
	return NEXT(syscall)(number, a[0], a[1], a[2], a[3], a[4], a[5]);
}

/*
 * Wrappers that take the kernel's own arguments. All of these come in registers, so one kind of
 * call serves, and only the width of the result differs.
 */
#define AS_IT_IS(name, type)                                                                       \
	case SYS_##name:                                                                           \
		return ((type(*)(long, ...))hide_type(name))(a[0], a[1], a[2], a[3], a[4], a[5]);
#define GIVES_INT(name) AS_IT_IS(name, int)
#define GIVES_SIZE(name) AS_IT_IS(name, ssize_t)

static void *hide_type(void *function)
{
	__asm__("" : "+r"(function));
	return function;
}

/* clang-format off */
/* Calls whose first argument is one of our descriptors. */
static long take_call_on_ours(long number, const long a[ARGUMENT_COUNT])
{
	switch (number) {
	GIVES_SIZE(read) GIVES_SIZE(readv) GIVES_SIZE(recvfrom) GIVES_SIZE(recvmsg) GIVES_INT(recvmmsg)
	GIVES_SIZE(write) GIVES_SIZE(writev) GIVES_SIZE(sendto)
	GIVES_INT(connect) GIVES_INT(listen) GIVES_INT(shutdown) GIVES_INT(dup) GIVES_INT(epoll_pwait)
	GIVES_INT(getsockname) GIVES_INT(getpeername) GIVES_INT(setsockopt) GIVES_INT(getsockopt)
	GIVES_INT(fcntl) GIVES_INT(ioctl)
#ifdef SYS_epoll_wait
	GIVES_INT(epoll_wait)
#endif
	case SYS_preadv2:
		return preadv2(INT(0), POINTER(1), INT(2), a[3], INT(5));
	case SYS_pwritev2:
		return pwritev2(INT(0), POINTER(1), INT(2), a[3], INT(5));
	case SYS_epoll_pwait2:
		return epoll_pwait2_of_program(INT(0), POINTER(1), INT(2), POINTER(3), POINTER(4));
	default:
		return NOT_TAKEN;
	}
}
/* clang-format on */

/* Unlike libc's forms, the kernel's leave in the timeout what was not used. */
static long wait_and_update_timeout(long number, const long a[ARGUMENT_COUNT])
{
	struct timespec *timeout = number == SYS_ppoll ? POINTER(2) : POINTER(4);
	uint64_t deadline = timeout ? clock_after(clock_from_timespec(*timeout)) : FOREVER;
	const sigset_t *const *mask_and_size = POINTER(5);
	int result = number == SYS_ppoll ? ppoll(POINTER(0), SIZE(1), timeout, POINTER(3))
					 : pselect(INT(0), POINTER(1), POINTER(2), POINTER(3),
						   timeout, mask_and_size ? *mask_and_size : NULL);

	if (timeout && deadline != FOREVER && timeout_is_valid(timeout) &&
	    (timeout->tv_sec || timeout->tv_nsec))
		*timeout = clock_to_timespec(clock_until(deadline));
	return result;
}

/* clang-format off */
/* Calls that may concern us whatever their first argument is. */
static long take_call(long number, const long a[ARGUMENT_COUNT])
{
	switch (number) {
	GIVES_INT(socket) GIVES_INT(accept) GIVES_INT(accept4) GIVES_INT(close) GIVES_INT(dup3)
	GIVES_SIZE(sendmsg) GIVES_INT(sendmmsg) GIVES_SIZE(sendfile) GIVES_SIZE(splice)
	GIVES_INT(epoll_create1) GIVES_INT(epoll_ctl)
	GIVES_INT(execve) GIVES_INT(prctl) GIVES_INT(unshare) GIVES_INT(setns)
#ifdef SYS_dup2
	GIVES_INT(dup2) GIVES_INT(poll) GIVES_INT(select) GIVES_INT(epoll_create)
#endif
	case SYS_ppoll:
	case SYS_pselect6:
		return wait_and_update_timeout(number, a);
	case SYS_close_range:
		return close_range_of_program((unsigned)a[0], (unsigned)a[1], INT(2));
	case SYS_pidfd_getfd:
		return pidfd_getfd_of_program(INT(0), INT(1), (unsigned)a[2]);
	case SYS_execveat:
		return execveat_of_program(INT(0), POINTER(1), POINTER(2), POINTER(3), INT(4));
	case SYS_exit:
		exit_this_thread(INT(0));
	case SYS_exit_group:
		_exit(INT(0));
	default:
		return descriptor_peek(INT(0)) ? take_call_on_ours(number, a) : NOT_TAKEN;
	}
}
/* clang-format on */

/* CLONE_VM for a call that makes no copy of the process. */
static uint64_t clone_flags(long number, const long a[ARGUMENT_COUNT])
{
#ifdef SYS_fork
	if (number == SYS_fork)
		return 0;
#endif
	/* The flags are the first member of clone3()'s structure. */
	if (number == SYS_clone3 && SIZE(1) >= sizeof(uint64_t) &&
	    io_can_access(POINTER(0), sizeof(uint64_t), false))
		return *(const uint64_t *)POINTER(0);
	return number == SYS_clone ? (unsigned long)a[0] : CLONE_VM;
}

/* libuv only tries io_uring, for epoll_ctl(), and does as well without it. */
static bool is_libuv(const void *caller)
{
	void *known = dlsym(RTLD_DEFAULT, "uv_loop_init");
	Dl_info theirs, libuvs;

	if (!known)
		dlerror();
	return known && dladdr(caller, &theirs) && dladdr(known, &libuvs) &&
	       theirs.dli_fbase == libuvs.dli_fbase;
}

static void pin_submitted(long count, struct iocb *const requests[])
{
	for (long i = 0; i < count && descriptor_table_is_used() &&
			 can_access(&requests[i], sizeof(void *), false) &&
			 can_access(requests[i], sizeof(struct iocb), false);
	     i++)
		pin_descriptor((int)requests[i]->aio_fildes, REASON_HIDDEN_IO);
}

/* Calls that the kernel gets as they are, once we are out of their way. */
static void make_way(long number, const long a[ARGUMENT_COUNT])
{
	switch (number) {
	case SYS_io_uring_setup:
	case SYS_io_uring_enter:
	case SYS_io_uring_register:
		if (io_uring_matters())
			release_for_good(REASON_IO_URING);
		break;
#ifdef SYS_signalfd
	case SYS_signalfd:
#endif
	case SYS_signalfd4:
		waiter_note_signalfd();
		break;
	case SYS_io_submit:
		pin_submitted(a[1], POINTER(2));
		break;
	case SYS_rt_sigprocmask:
		guard.takes_faults &= !a[1];
		break;
	default:
		privileges_prepare(number, a);
		break;
	}
}

APART static long syscall_with_care(long number, const long a[ARGUMENT_COUNT], const void *caller)
{
	if (guard.depth)
		return pass_on(number, a);
	if (clone_prepare(clone_flags(number, a))) {
		long child = pass_on(number, a);

		fork_finish(child == 0);
		return child;
	}
	if (number == SYS_io_uring_setup && !process_is_released() && is_libuv(caller))
		return with_errno(-ENOSYS);
	make_way(number, a);

	long result = take_call(number, a);
	return result == NOT_TAKEN ? pass_on(number, a) : result;
}

TAKES_ALL_ARGUMENTS WRAPPER long syscall(long number, ...)
{
	long a[ARGUMENT_COUNT];
	va_list arguments;

	va_start(arguments, number);
	for (int i = 0; i < ARGUMENT_COUNT; i++)
		a[i] = va_arg(arguments, long);
	va_end(arguments);
	/* Locks in other languages' libraries come this way all the time. */
	if (number == SYS_futex)
		return pass_on(number, a);
	return syscall_with_care(number, a, __builtin_return_address(0));
}
