#include "transport/shm/foreign.h"

#include <sched.h>
#include <stdalign.h>

#include "base/fork.h"
#include "base/own_fd.h"
#include "base/sys.h"

#define CLOGGED_AT 16
#define CLOSER_LIMIT 64
#define CLOSER_STACK_BYTES 256
#define CLOSER_FLAGS                                                                               \
	(CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD | CLONE_SYSVSEM |        \
	 CLONE_PARENT_SETTID | CLONE_CHILD_CLEARTID)

#ifndef SO_PASSRIGHTS
#define SO_PASSRIGHTS 83
#endif

/* Bare threads, since pthread_create() calls the program's allocator. */
static struct closer {
	alignas(max_align_t) char stack[CLOSER_STACK_BYTES];
	_Atomic pid_t thread; /* the kernel sets it, and clears it when the stack is free */
} closers[CLOSER_LIMIT];

/* libc's clone(), under the name that no sanitizer takes for a fork. */
int bare_clone(int (*run)(void *), void *stack, int flags, void *argument, ...) __asm__("__clone");

static size_t count_closers(void)
{
	static pid_t counted_in; /* a forked child has none of its parent's threads */
	size_t count = 0;

	for (size_t i = 0; i < CLOSER_LIMIT; i++) {
		if (counted_in && counted_in != fork_memory_owner())
			closers[i].thread = 0;
		count += closers[i].thread != 0;
	}
	counted_in = fork_memory_owner();
	return count;
}

__attribute__((no_sanitize("address", "thread"))) static int close_and_end(void *fd)
{
	return (int)sys_call(SYS_close, fd);
}

/* The new thread has our table, and our signal mask, which blocks all. */
void foreign_close(int fd)
{
	void *argument = (void *)(intptr_t)fd; /* NOLINT(performance-no-int-to-ptr) */
	struct closer *closer = count_closers() < CLOSER_LIMIT ? closers : NULL;

	own_fd_disown(fd);
	while (closer && closer->thread)
		closer++;
	if (!closer || bare_clone(close_and_end, closer->stack + CLOSER_STACK_BYTES, CLOSER_FLAGS,
				  argument, &closer->thread, NULL, &closer->thread) < 0)
		sys_close(fd);
}

void foreign_close_handle(int fd)
{
	if (fd >= 0 && sys_fcntl(fd, F_GETFL, 0) & O_PATH)
		own_fd_close(fd);
	else if (fd >= 0)
		foreign_close(fd);
}

/* Credentials that find no room tell an empty message from the end of file. */
static bool has_message(int fd)
{
	struct msghdr message = {0};
	long result;

	sys_set_int_option(fd, SOL_SOCKET, SO_PASSCRED, true);
	do
		result = sys_call(SYS_recvmsg, fd, &message, MSG_PEEK | MSG_DONTWAIT);
	while (result == -ECONNRESET);
	return result >= 0 && message.msg_flags & MSG_CTRUNC;
}

/* False if a connection is left waiting. */
static bool turn_away_callers(int listener)
{
	int fd;

	while ((fd = (int)sys_call(SYS_accept4, listener, NULL, NULL, SOCK_CLOEXEC)) >= 0) {
		sys_call(SYS_shutdown, fd, SHUT_RD);
		if (has_message(fd))
			foreign_close(own_fd(fd));
		else
			sys_close(fd);
	}
	return fd == -EAGAIN || fd == -EINVAL;
}

void foreign_close_socket(int fd)
{
	bool listens = sys_get_int_option(fd, SOL_SOCKET, SO_ACCEPTCONN) > 0;

	/* Nothing more can be queued after this. */
	sys_call(SYS_shutdown, fd, SHUT_RD);
	if (listens ? turn_away_callers(fd) : !has_message(fd))
		own_fd_close(fd);
	else
		foreign_close(fd);
}

bool foreign_is_clogged(void)
{
	return count_closers() >= CLOGGED_AT;
}

void foreign_refuse_descriptors(int fd)
{
	sys_set_int_option(fd, SOL_SOCKET, SO_PASSRIGHTS, false);
}
