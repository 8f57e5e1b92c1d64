/* A preload that gives a program the kernel's SMC sockets in place of TCP's, as smc_run does. */
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int socket(int domain, int type, int protocol)
{
	int kind = type & ~(SOCK_NONBLOCK | SOCK_CLOEXEC);

	if ((domain == AF_INET || domain == AF_INET6) && kind == SOCK_STREAM)
		return (int)syscall(SYS_socket, AF_SMC, type, domain == AF_INET6);
	return (int)syscall(SYS_socket, domain, type, protocol);
}
