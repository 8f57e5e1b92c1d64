#include "sides.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "base/sys.h"
#include "warm_up.h"

static int sides[SIDE_COUNT], epoll;
static uint64_t tcp_received_before[SIDE_COUNT];

int sides_open(const struct request *request)
{
	epoll = epoll_create1(EPOLL_CLOEXEC);
	for (int i = 0; i < SIDE_COUNT; i++) {
		struct epoll_event event = {.events = EPOLLIN, .data.u32 = i};
		int fd = sides[i] = request->flags
					    ? accept(FIRST_LISTENER_FD + request->value, NULL, NULL)
					    : actor_connect(request->value, 0);

		if (setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) ||
		    (request->flags ? warm_up_echo(fd)
				    : warm_up_ping(fd, request->variant >> i & 1 ? request->timeout
										 : 0)) < 0 ||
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

int sides_gather(const struct request *request)
{
	struct epoll_event events[SIDE_COUNT];
	int count = epoll_wait(epoll, events, SIDE_COUNT, 0), order = 0;

	(void)request;
	for (int i = 0; i < count; i++) {
		int side = (int)events[i].data.u32;

		if (read(sides[side], &(char){0}, 1) != 1)
			return -EIO;
		bool by_tcp = tcp_received(sides[side]) != tcp_received_before[side];
		order = order << 4 | (side + 1) | (by_tcp ? SIDE_BY_TCP : 0);
	}
	for (int side = 0; side < SIDE_COUNT; side++)
		tcp_received_before[side] = tcp_received(sides[side]);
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
