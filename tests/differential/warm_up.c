#include "warm_up.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/sys.h"

/* More than it takes at default settings to make a connection busy. */
#define EXCHANGES_AT_FULL_SPEED 40
#define PAUSE_MICROSECONDS 500

static struct tcp_info info_of(int fd)
{
	struct tcp_info info = {0};

	sys_getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, sizeof(info));
	return info;
}

uint64_t tcp_received(int fd)
{
	return info_of(fd).tcpi_bytes_received;
}

static uint64_t tcp_moved(int fd)
{
	struct tcp_info info = info_of(fd);

	return info.tcpi_bytes_received + info.tcpi_bytes_sent;
}

static bool exchange(int fd, char byte)
{
	char echo;

	return write(fd, &byte, 1) == 1 && read(fd, &echo, 1) == 1 && echo == byte;
}

int warm_up_ping(int fd, int milliseconds)
{
	uint64_t deadline = clock_after(milliseconds * MILLISECOND);
	bool is_on_lane = false;

	for (int i = 0; !is_on_lane && clock_until(deadline); i++) {
		uint64_t before = tcp_moved(fd);

		if (!exchange(fd, 'x'))
			return -EIO;
		is_on_lane = tcp_moved(fd) == before;
		if (!is_on_lane && i > EXCHANGES_AT_FULL_SPEED)
			usleep(PAUSE_MICROSECONDS);
	}
	return exchange(fd, 0) ? is_on_lane : -EIO;
}

int warm_up_echo(int fd)
{
	char byte;

	do {
		if (read(fd, &byte, 1) != 1 || write(fd, &byte, 1) != 1)
			return -EIO;
	} while (byte);
	return 0;
}
