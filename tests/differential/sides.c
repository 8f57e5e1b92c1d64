#include "sides.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "base/sys.h"

static int sides[SIDE_COUNT], epoll;
static uint64_t tcp_received_before[SIDE_COUNT];

static uint64_t tcp_received(int fd)
{
	struct tcp_info info = {0};

	sys_getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, sizeof(info));
	return info.tcpi_bytes_received;
}

static bool warm_up(int fd, int tries)
{
	char byte = 1;

	for (int i = 0; i < tries; i++) {
		uint64_t before = tcp_received(fd);

		if (write(fd, &byte, 1) != 1 || read(fd, &byte, 1) != 1)
			return false;
		if (tcp_received(fd) == before)
			break;
		warm_up_pause(i);
	}
	return write(fd, "", 1) == 1;
}

static bool echo_until_told(int fd)
{
	char byte = 1;

	while (read(fd, &byte, 1) == 1 && byte && write(fd, &byte, 1) == 1)
		;
	return !byte;
}

int sides_open(const struct request *request)
{
	epoll = epoll_create1(EPOLL_CLOEXEC);
	for (int i = 0; i < SIDE_COUNT; i++) {
		struct epoll_event event = {.events = EPOLLIN, .data.u32 = i};
		int fd = sides[i] = request->flags
					    ? accept(FIRST_LISTENER_FD + request->value, NULL, NULL)
					    : actor_connect(request->value, 0);

		if (setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) ||
		    !(request->flags
			      ? echo_until_told(fd)
			      : warm_up(fd, request->variant >> i & 1 ? request->size : 0)) ||
		    epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event))
			return -EIO;
	}
	return 0;
}

int sides_send(const struct request *request)
{
	return (int)write(sides[request->value], "x", 1);
}

int sides_await(const struct request *request)
{
	return poll(&(struct pollfd){sides[request->value], POLLIN, 0}, 1, request->timeout);
}

int sides_paths(const struct request *request)
{
	int by_tcp = 0;

	(void)request;
	for (int i = 0; i < SIDE_COUNT; i++)
		by_tcp |= (tcp_received(sides[i]) != tcp_received_before[i]) << i;
	return by_tcp;
}

int sides_gather(const struct request *request)
{
	struct epoll_event events[SIDE_COUNT];
	int count = epoll_wait(epoll, events, SIDE_COUNT, 0), order = 0;
	uint32_t reported = 0;

	for (int i = 0; i < count; i++) {
		uint32_t side = events[i].data.u32;

		reported |= (uint32_t)(read(sides[side], &(char){0}, 1) == 1) << side;
		if (!(request->flags >> side & 1))
			order = 10 * order + (int)side + 1;
	}
	for (int side = 0; side < SIDE_COUNT; side++) {
		if ((reported & request->flags) >> side & 1)
			order = 10 * order + side + 1;
		tcp_received_before[side] = tcp_received(sides[side]);
	}
	/* The kernel keeps what it has reported in its place, until it finds it not ready. */
	return epoll_wait(epoll, events, SIDE_COUNT, 0) ? -EIO : order;
}

int sides_close(const struct request *request)
{
	int result = close(epoll);

	(void)request;
	for (int i = 0; i < SIDE_COUNT; i++)
		result |= close(sides[i]);
	return result;
}
