/* A library that makes wrapped calls as it starts, as an allocator does. */
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

const char *early_fault = "the constructor did not run";

static const char *make_calls(void)
{
	int fd = (int)syscall(SYS_openat, AT_FDCWD, "/dev/zero", O_RDWR);
	char byte = 1;

	if (read(fd, &byte, 1) != 1 || byte || write(fd, &byte, 1) != 1 || close(fd) != 0)
		return "file calls failed";
	if (close(socket(AF_INET, SOCK_STREAM, 0)) != 0 || close(epoll_create1(0)) != 0)
		return "socket calls failed";
	return poll(NULL, 0, 0) || sigaction(SIGUSR1, NULL, NULL) ? "other calls failed" : NULL;
}

/* -1 until a test wants the fork handlers to act. */
int early_fork_calls = -1;

static void use_a_socket(void)
{
	if (early_fork_calls >= 0)
		early_fork_calls += close(socket(AF_INET, SOCK_STREAM, 0)) == 0;
}

__attribute__((constructor)) static void start_early(void)
{
	pthread_atfork(use_a_socket, use_a_socket, use_a_socket);
	early_fault = make_calls();
}
