/*
 * Makes one kind of call on descriptors that are not TCP sockets, or a connection too short for a
 * lane, for counting instructions.
 *
 * Usage: other_calls [NAME COUNT]    Without arguments, prints the names.
 */
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#include "common.h"

static int fd, epoll, ready_epoll, number;
static char byte;
static struct iovec part = {&byte, 1};
static struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
static struct pollfd entry;
static fd_set set;
static struct epoll_event event;

static long connect_and_ask(void)
{
	static struct sockaddr_in address = {.sin_family = AF_INET};
	static int listener;
	struct sockaddr *name = (struct sockaddr *)&address;
	struct sockaddr_storage peer;

	if (!listener) {
		address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
		listener = (int)CHECKED(socket(AF_INET, SOCK_STREAM, 0));
		CHECKED(bind(listener, name, sizeof(address)));
		CHECKED(listen(listener, 1));
		CHECKED(getsockname(listener, name, &(socklen_t){sizeof(address)}));
	}

	int client = (int)CHECKED(socket(AF_INET, SOCK_STREAM, 0));
	CHECKED(connect(client, name, sizeof(address)));
	int server = (int)CHECKED(
		accept(listener, (struct sockaddr *)&peer, &(socklen_t){sizeof(peer)}));
	CHECKED(write(client, &byte, 1));
	CHECKED(read(server, &byte, 1));
	CHECKED(write(server, &byte, 1));
	CHECKED(read(client, &byte, 1));
	return close(server) | close(client);
}

/* clang-format off */
#define CALLS(X) \
	X(read, read(fd, &byte, 1)) \
	X(write, write(fd, &byte, 1)) \
	X(readv, readv(fd, &part, 1)) \
	X(writev, writev(fd, &part, 1)) \
	X(recv, recv(fd, &byte, 1, 0)) \
	X(send, send(fd, &byte, 1, 0)) \
	X(recvmsg, recvmsg(fd, &message, 0)) \
	X(sendmsg, sendmsg(fd, &message, 0)) \
	X(fcntl, fcntl(fd, F_GETFL)) \
	X(ioctl, ioctl(fd, FIONREAD, &number)) \
	X(setsockopt, setsockopt(fd, SOL_SOCKET, SO_MARK, NULL, 0)) \
	X(close, close(fd + 100)) \
	X(poll, poll(&entry, 1, 0)) \
	X(select, select(fd + 1, NULL, &set, NULL, &(struct timeval){0})) \
	X(epoll_ctl, epoll_ctl(epoll, EPOLL_CTL_MOD, fd, &event)) \
	X(epoll_wait, epoll_wait(epoll, &event, 1, 0)) \
	X(epoll_wait_forever, epoll_wait(ready_epoll, &event, 1, -1)) \
	X(connection, connect_and_ask())
/* clang-format on */

#define DEFINE(name, call)                                                                         \
	static long call_##name(void)                                                              \
	{                                                                                          \
		return call;                                                                       \
	}
CALLS(DEFINE)

static const struct {
	const char *name;
	long (*call)(void);
} calls[] = {
#define ROW(name, call) {#name, call_##name},
	CALLS(ROW)};

int main(int argc, char **argv)
{
	int ends[2];

	CHECKED(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends));
	entry.fd = fd = ends[0];
	FD_SET(fd, &set);
	epoll = (int)CHECKED(epoll_create1(0));
	CHECKED(epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event));
	ready_epoll = (int)CHECKED(epoll_create1(0));
	CHECKED(epoll_ctl(ready_epoll, EPOLL_CTL_ADD, ends[1],
			  &(struct epoll_event){.events = EPOLLOUT}));
	for (size_t i = 0; i < sizeof(calls) / sizeof(calls[0]); i++) {
		if (argc != 3)
			puts(calls[i].name);
		else if (strcmp(argv[1], calls[i].name) == 0)
			for (int left = number_from(argv[2]); left; left--)
				calls[i].call();
	}
	return EXIT_SUCCESS;
}
