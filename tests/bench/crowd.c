/*
 * Many connections on one epoll server, on the loopback address.
 *
 * crowd serve PORT               echoes, until it is ended
 * crowd hold PORT COUNT          gets that many onto lanes, uses each once, and leaves them quiet
 * crowd busy PORT COUNT SECONDS  keeps that many busy, and prints the round trips a second
 * crowd turn PORT COUNT SECONDS  uses that many in turn, at most until all have lanes, and prints
 *                                each second's round trips and lanes
 */
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common.h"

#define EVENTS_AT_ONCE 256
#define SMALL_MESSAGE 64
/* More than a quiet lane may keep resident. */
#define LARGE_MESSAGE (48 * 1024)
#define HOLD_LIMIT_SECONDS 60

static char message[LARGE_MESSAGE];

static struct sockaddr_in loopback(int port)
{
	return (struct sockaddr_in){.sin_family = AF_INET,
				    .sin_port = htons((uint16_t)port),
				    .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

static void watch(int epoll, int fd)
{
	setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
	CHECKED(epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.fd = fd}}));
}

/* Echoes what is ready. Returns how many were. */
static int echo(int epoll, int listener)
{
	struct epoll_event events[EVENTS_AT_ONCE];
	int count = epoll_wait(epoll, events, EVENTS_AT_ONCE, -1);

	for (int i = 0; i < count; i++) {
		int fd = events[i].data.fd;

		if (fd == listener) {
			watch(epoll, (int)CHECKED(accept(listener, NULL, NULL)));
			continue;
		}
		ssize_t size = recv(fd, message, sizeof(message), MSG_DONTWAIT);
		if (size > 0)
			send(fd, message, (size_t)size, MSG_NOSIGNAL);
		else if (!size || errno != EAGAIN)
			close(fd);
	}
	return count;
}

static void serve(int port)
{
	struct sockaddr_in address = loopback(port);
	int listener = (int)CHECKED(socket(AF_INET, SOCK_STREAM, 0));
	int epoll = (int)CHECKED(epoll_create1(0));

	CHECKED(bind(listener, (struct sockaddr *)&address, sizeof(address)));
	CHECKED(listen(listener, SOMAXCONN));
	watch(epoll, listener);
	for (;;)
		echo(epoll, listener);
}

static int connect_to(int port)
{
	struct sockaddr_in address = loopback(port);
	int fd = (int)CHECKED(socket(AF_INET, SOCK_STREAM, 0));

	CHECKED(connect(fd, (struct sockaddr *)&address, sizeof(address)));
	return fd;
}

static void exchange(int fd, size_t size)
{
	if (write(fd, message, size) != (ssize_t)size ||
	    recv(fd, message, size, MSG_WAITALL) != (ssize_t)size)
		err(EXIT_FAILURE, "an exchange failed");
}

static int count_lanes(void)
{
	FILE *maps = fopen("/proc/self/maps", "r");
	char line[512];
	int count = 0;

	while (maps && fgets(line, sizeof(line), maps))
		count += strstr(line, "rspreload-lane") != NULL;
	if (maps)
		(void)fclose(maps);
	return count;
}

static int *connect_many(int port, int count)
{
	int *fds = calloc((size_t)count, sizeof(*fds));

	if (!fds)
		err(EXIT_FAILURE, "calloc");
	for (int i = 0; i < count; i++)
		fds[i] = connect_to(port);
	return fds;
}

static void hold(int port, int count)
{
	double start = seconds_now();
	int *fds = connect_many(port, count);

	do {
		if (seconds_now() - start > HOLD_LIMIT_SECONDS)
			errx(EXIT_FAILURE, "only %d got lanes", count_lanes());
		for (int i = 0; i < count; i++)
			exchange(fds[i], SMALL_MESSAGE);
	} while (count_lanes() < count);
	double took = seconds_now() - start;
	for (int i = 0; i < count; i++)
		exchange(fds[i], sizeof(message));
	printf("ready after %f\n", took);
	(void)fflush(stdout);
	free(fds);
	sleep(10 * HOLD_LIMIT_SECONDS);
}

static void keep_busy(int port, int count, int seconds)
{
	int epoll = (int)CHECKED(epoll_create1(0));
	long trips = 0;

	for (int i = 0; i < count; i++) {
		int fd = connect_to(port);

		watch(epoll, fd);
		CHECKED(write(fd, message, SMALL_MESSAGE));
	}
	double start = seconds_now();
	while (seconds_now() - start < seconds)
		trips += echo(epoll, -1);
	printf("%f\n", (double)trips / (seconds_now() - start));
}

static void take_turns(int port, int count, int seconds)
{
	int *fds = connect_many(port, count);

	for (int next = 0, lanes = 0; seconds-- && lanes < count;) {
		long trips = 0;

		for (double end = seconds_now() + 1; seconds_now() < end; trips++) {
			exchange(fds[next], SMALL_MESSAGE);
			next = (next + 1) % count;
		}
		lanes = count_lanes();
		printf("%ld %d\n", trips, lanes);
	}
	free(fds);
}

int main(int argc, char **argv)
{
	struct rlimit limit;

	CHECKED(getrlimit(RLIMIT_NOFILE, &limit));
	limit.rlim_cur = limit.rlim_max;
	CHECKED(setrlimit(RLIMIT_NOFILE, &limit));
	if (argc == 3 && strcmp(argv[1], "serve") == 0)
		serve(number_from(argv[2]));
	else if (argc == 4 && strcmp(argv[1], "hold") == 0)
		hold(number_from(argv[2]), number_from(argv[3]));
	else if (argc == 5 && strcmp(argv[1], "busy") == 0)
		keep_busy(number_from(argv[2]), number_from(argv[3]), number_from(argv[4]));
	else if (argc == 5 && strcmp(argv[1], "turn") == 0)
		take_turns(number_from(argv[2]), number_from(argv[3]), number_from(argv[4]));
	else
		errx(2, "usage: crowd serve PORT | hold PORT COUNT | busy|turn PORT COUNT SECONDS");
	return EXIT_SUCCESS;
}
