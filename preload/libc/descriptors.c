/* Duplicating and closing descriptors, and keeping the program away from our own. */
#include <limits.h>
#include <linux/close_range.h>

#include "base/own_fd.h"
#include "core/status/table.h"
#include "libc/carry.h"
#include "libc/internal.h"
#include "wait/service.h"
#include "wait/waiter.h"

#define VACATE_TRIES 1000

/*
 * The child of vfork() must leave its parent's table alone. If we fail to know such a child, a
 * stream without a lane merely stays on TCP, and that is not worth a system call at every close.
 */
static bool is_ours_to_forget(int fd)
{
	struct endpoint *endpoint = descriptor_get(fd);
	bool is_plain =
		stream_of(endpoint) && !endpoint->managed && !stream_has_lane(stream_of(endpoint));

	if (endpoint)
		endpoint_put(endpoint);
#ifdef __x86_64__
	if (is_plain)
		return !fork_memory_was_borrowed();
#endif
	return (is_plain || descriptor_peek(fd)) && !fork_memory_is_borrowed();
}

void forget_descriptor(int fd)
{
	int saved_errno = errno;

	if (!descriptor_peek(fd))
		return;
	guard_enter();
	if (is_ours_to_forget(fd))
		descriptor_remove(fd);
	guard_leave();
	errno = saved_errno;
}

/* Another thread may be writing, and must not reach the leg ahead of the lane's bytes. */
static int close_managed(int fd)
{
	int saved_errno = errno, state;

	guard_enter();
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
	descriptor_begin_close(fd);
	errno = saved_errno;
	int result = NEXT(close)(fd);
	descriptor_end_close(fd);
	pthread_setcancelstate(state, NULL);
	guard_leave();
	return result;
}

APART static int close_with_care(int fd)
{
	if (own_fd_is(fd)) {
		/* To the program it is not open. Inside a guard, a library of ours is calling. */
		if (!guard.depth)
			return (int)with_errno(-EBADF);
		own_fd_disown(fd);
	}
	guard_test_cancellation();
	if (descriptor_seems_managed(fd) && !fork_memory_is_borrowed())
		return close_managed(fd);
	forget_descriptor(fd);
	return NEXT(close)(fd);
}

WRAPPER int close(int fd)
{
	return descriptor_peek(fd) || own_fd_is(fd) ? close_with_care(fd) : NEXT(close)(fd);
}
ALIAS(__close, close);

static int close_between(unsigned first, unsigned last, int flags)
{
	return first <= last ? (int)sys_call(SYS_close_range, first, last, flags) : 0;
}

int close_range_of_program(unsigned first, unsigned last, int flags)
{
	/* A range that no descriptor is in tries the flags, and whether the kernel has the call. */
	int error =
		(int)sys_call(SYS_close_range, UINT_MAX, UINT_MAX, flags & ~CLOSE_RANGE_UNSHARE);

	if (error || first > last || first > INT_MAX || flags & CLOSE_RANGE_CLOEXEC)
		return (int)with_errno(error ? error
					     : sys_call(SYS_close_range, first, last, flags));
	if (flags & CLOSE_RANGE_UNSHARE)
		release_everything(REASON_DISPLACED);

	for (int fd = descriptor_next((int)first, NULL); fd >= 0 && (unsigned)fd <= last;
	     fd = descriptor_next(fd + 1, NULL))
		forget_descriptor(fd);
	for (int own; !error && (own = own_fd_next((int)first)) >= 0 && (unsigned)own <= last;
	     first = (unsigned)own + 1)
		error = own ? close_between(first, (unsigned)own - 1, flags) : 0;
	return (int)with_errno(error ? error : close_between(first, last, flags));
}
ALIAS(close_range, close_range_of_program);

static void any_closefrom(int first)
{
	int saved_errno = errno;

	first = first < 0 ? 0 : first;
	if (close_range_of_program((unsigned)first, UINT_MAX, 0) != 0)
		for (int fd = first, limit = getdtablesize(); fd < limit; fd++)
			close(fd);
	errno = saved_errno;
}
ALIAS(closefrom, any_closefrom);

/* Makes `copy`, if it is a descriptor, name what `fd` does. Returns it. */
static int note_copy(int fd, int copy)
{
	if (copy < 0 || !descriptor_peek(fd))
		return copy;
	/* Our table cannot follow a vfork() child. Pinning may put another socket behind `fd`. */
	if (fork_memory_is_borrowed() && lookup_is_for_kernel(fd)) {
		sys_call(SYS_dup3, fd, copy,
			 sys_fcntl(copy, F_GETFD, 0) & FD_CLOEXEC ? O_CLOEXEC : 0);
		return copy;
	}
	LOOKED_UP struct endpoint *endpoint = lookup_begin(fd);
	if (!endpoint)
		return copy;
	bool is_followed = descriptor_install(copy, endpoint) == 0;
	if (stream_of(endpoint) && (!is_followed || copy <= STDERR_FILENO))
		stream_pin(stream_of(endpoint), is_followed ? REASON_STDIO : REASON_HIDDEN_IO);
	return copy;
}

WRAPPER int dup(int fd)
{
	return note_copy(fd, NEXT(dup)(fd));
}

/* The copy stays unknown to us, and the process that it came from leaves the lane. */
int pidfd_getfd_of_program(int process, int fd, unsigned flags)
{
	int copy = (int)sys_call(SYS_pidfd_getfd, process, fd, flags);

	if (copy >= 0)
		pin_descriptor(copy, REASON_PASSED);
	return (int)with_errno(copy);
}
ALIAS(pidfd_getfd, pidfd_getfd_of_program);

static bool vacate(int fd)
{
	/* The child of vfork() has copies of ours, and needs them only to wake our thread. */
	if (fork_memory_is_borrowed()) {
		release_lanes(REASON_DISPLACED);
		return true;
	}
	guard_enter();
	status_vacate(fd);
	guard_leave();
	if (own_fd_is(fd))
		release_everything(REASON_DISPLACED);
	/* A thread that was waiting for a lane sleeps on, and may be just between two sleeps. */
	for (int i = 0; i < VACATE_TRIES && own_fd_is(fd); i++) {
		guard_enter();
		waiter_vacate(fd);
		guard_leave();
		clock_sleep(MILLISECOND);
	}
	return !own_fd_is(fd);
}

/* Clears the way for a copy of `fd` at `target`. False, with errno, if that cannot be done. */
static bool prepare_target(int fd, int target)
{
	bool may_concern_us = descriptor_peek(fd) || descriptor_peek(target) || own_fd_is(target) ||
			      (!process_is_released() && own_fd_next(0) >= 0);

	if (fd == target || !may_concern_us || sys_fcntl(fd, F_GETFD, 0) < 0)
		return true;
	if (own_fd_is(target) && !vacate(target)) {
		errno = EBUSY;
		return false;
	}
	if (sys_fcntl(target, F_GETFD, 0) < 0) {
		service_reserve_number(fd, target);
	} else if ((descriptor_peek(fd) || descriptor_peek(target)) && !fork_memory_is_borrowed()) {
		/* Other threads may be using the number. Only the kernel can swap it at once. */
		pin_for_option(target, OPTION_DUP2);
		if (target > STDERR_FILENO)
			pin_for_call(fd, OPTION_DUP2);
	}
	forget_descriptor(target);
	return true;
}

WRAPPER int dup2(int fd, int target)
{
	if (!prepare_target(fd, target))
		return -1;
	int copy = NEXT(dup2)(fd, target);
	return fd == target ? copy : note_copy(fd, copy);
}
ALIAS(__dup2, dup2);

WRAPPER int dup3(int fd, int target, int flags)
{
	/* As the kernel does. Before 1.2.5, musl would make the copy. */
	if (flags & ~O_CLOEXEC)
		return (int)with_errno(-EINVAL);
	return prepare_target(fd, target) ? note_copy(fd, NEXT(dup3)(fd, target, flags)) : -1;
}

static bool is_carried(int command)
{
	/* clang-format off */
	switch (command) {
	case F_DUPFD: case F_DUPFD_CLOEXEC: case F_GETFD: case F_SETFD: case F_GETFL: case F_SETFL:
	case F_GETOWN: case F_SETOWN: case F_GETOWN_EX: case F_SETOWN_EX: case F_GETSIG: case F_SETSIG:
	case F_GETPIPE_SZ: /* is it a pipe? */
		return true;
	default:
		return false;
	}
	/* clang-format on */
}

APART static int fcntl_ours(int fd, int command, void *argument)
{
	if (!is_carried(command))
		pin_for_option(fd, OPTION_UNKNOWN);
	else if (command == F_SETFL && (long)argument & O_ASYNC)
		pin_for_option(fd, OPTION_O_ASYNC);

	int result = NEXT(fcntl)(fd, command, argument);
	if (command == F_DUPFD || command == F_DUPFD_CLOEXEC)
		return note_copy(fd, result);
	LOOKED_UP struct endpoint *endpoint =
		command == F_SETFL && !result ? lookup_begin(fd) : NULL;
	if (endpoint)
		options_changed(endpoint, fd);
	return result;
}

/* The optional argument comes in a register like any other, and va_arg() would cost far more. */
__attribute__((used)) static int any_fcntl(int fd, int command, void *argument)
{
	return descriptor_peek(fd) ? fcntl_ours(fd, command, argument)
				   : NEXT(fcntl)(fd, command, argument);
}
ALIAS(fcntl, any_fcntl);
ALIAS(fcntl64, any_fcntl);
ALIAS(__fcntl, any_fcntl);

/* stdio reads, writes and closes through entry points that no preload sees. */
WRAPPER FILE *fdopen(int fd, const char *mode)
{
	LOOKED_UP struct endpoint *endpoint = lookup_begin(fd);

	if (stream_of(endpoint)) {
		pin_descriptor(fd, REASON_STDIO);
		forget_descriptor(fd);
	}
	return NEXT(fdopen)(fd, mode);
}
