#include "transport/shm/foreign.h"

#include <pthread.h>

#include "base/fork.h"
#include "base/own_fd.h"
#include "base/sys.h"

#define CLOGGED_AT 16

#ifndef SO_PASSRIGHTS
#define SO_PASSRIGHTS 83
#endif

static _Atomic unsigned closing;
static pid_t counted_in; /* a forked child has none of its parent's threads */

static void forget_parents_threads(void)
{
	if (counted_in != fork_memory_owner())
		closing = 0;
	counted_in = fork_memory_owner();
}

static void *close_and_end(void *fd)
{
	own_fd_close((int)(intptr_t)fd);
	closing--;
	return NULL;
}

/* The new thread has our signal mask, which blocks all. */
void foreign_close(int fd)
{
	void *argument = (void *)(intptr_t)fd; /* NOLINT(performance-no-int-to-ptr) */
	pthread_t thread;

	forget_parents_threads();
	closing++;
	if (pthread_create(&thread, NULL, close_and_end, argument) == 0)
		pthread_detach(thread);
	else
		close_and_end(argument);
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
	forget_parents_threads();
	return closing >= CLOGGED_AT;
}

void foreign_refuse_descriptors(int fd)
{
	sys_set_int_option(fd, SOL_SOCKET, SO_PASSRIGHTS, false);
}
