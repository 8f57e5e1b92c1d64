/*
 * Blocking round trips of several sizes between two hosts, on sockets or on rsockets, for tools to
 * count. Each stage starts and ends with a call on a descriptor that a trace shows as bad0bad.
 *
 * Usage: round_trips sockets|rsockets serve|call ADDRESS PORT STAGES
 */
#include <arpa/inet.h>
#include <err.h>
#include <linux/tcp.h>
#include <pthread.h>
#include <rdma/rsocket.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CONNECTIONS 4
#define LARGEST 65536
#define QUIET_TRIPS 20
#define MARK 0xbad0bad

#define CALL(name, ...) (uses_rsockets ? r##name(__VA_ARGS__) : name(__VA_ARGS__))

/* In count_verbs.c. */
void count_verbs_report(const char *stage) __attribute__((weak));

static const struct stage {
	const char *name;
	size_t size, rounds, threads;
} stages[] =
	{
		{"small", 64, 300, 1},
		{"medium", 200, 50, 1},
		{"large", LARGEST, 20, 1},
		{"threads", 64, 50, CONNECTIONS},
},
  *stage;

ssize_t counted_send(int fd, void *bytes, size_t size);

static bool uses_rsockets, serves;

static void receive(int fd, void *bytes, size_t size)
{
	if (CALL(recv, fd, bytes, size, MSG_WAITALL) != (ssize_t)size)
		err(1, "recv");
}

/* Its instructions are counted by name. */
__attribute__((noinline)) ssize_t counted_send(int fd, void *bytes, size_t size)
{
	volatile ssize_t result = CALL(send, fd, bytes, size, 0);

	return result;
}

static void trip(int fd, void *bytes, size_t size)
{
	if (serves)
		receive(fd, bytes, size);
	if ((stage ? counted_send(fd, bytes, size) : CALL(send, fd, bytes, size, 0)) !=
	    (ssize_t)size)
		err(1, "send");
	if (!serves)
		receive(fd, bytes, size);
}

static uint64_t bytes_on_tcp(int fd)
{
	struct tcp_info info = {0};

	if (!uses_rsockets &&
	    getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof(info)}))
		err(1, "TCP_INFO");
	return info.tcpi_bytes_received + info.tcpi_bytes_acked;
}

/* Until the kernel's counters show that both directions have left TCP. */
static void warm_up(int fd)
{
	uint64_t seen = 0;

	for (unsigned char quiet = 0; quiet < QUIET_TRIPS;) {
		uint64_t now = bytes_on_tcp(fd);

		quiet = now == seen ? quiet + 1 : 0;
		seen = now;
		trip(fd, &quiet, sizeof(quiet));
	}
}

static void *run_stage(void *fd)
{
	char bytes[LARGEST] = {0};

	for (size_t round = 0; round < stage->rounds; round++)
		trip(*(int *)fd, bytes, stage->size);
	return NULL;
}

static void open_all(int *fds, size_t count, const struct sockaddr *name)
{
	int listener = serves ? CALL(socket, AF_INET, SOCK_STREAM, 0) : -1;

	if (serves && (CALL(bind, listener, name, sizeof(*name)) || CALL(listen, listener, 8)))
		err(1, "listen");
	for (int *fd = fds; fd < fds + count; fd++) {
		*fd = serves ? CALL(accept, listener, NULL, NULL)
			     : CALL(socket, AF_INET, SOCK_STREAM, 0);
		if (*fd < 0 || (!serves && CALL(connect, *fd, name, sizeof(*name))))
			err(1, "connect");
		warm_up(*fd);
	}
}

int main(int count, char **words)
{
	struct sockaddr_in name = {.sin_family = AF_INET};
	pthread_t threads[CONNECTIONS] = {0};
	int fds[CONNECTIONS];

	if (count != 6 || inet_pton(AF_INET, words[3], &name.sin_addr) != 1)
		errx(2, "usage: round_trips sockets|rsockets serve|call ADDRESS PORT STAGES");
	uses_rsockets = !strcmp(words[1], "rsockets");
	serves = !strcmp(words[2], "serve");
	name.sin_port = htons((uint16_t)strtoul(words[4], NULL, 10));
	open_all(fds, strstr(words[5], "threads") ? CONNECTIONS : 1, (struct sockaddr *)&name);

	if (count_verbs_report)
		count_verbs_report("set-up");
	for (stage = stages; stage < stages + sizeof(stages) / sizeof(*stages); stage++) {
		if (!strstr(words[5], stage->name))
			continue;
		uint64_t before = bytes_on_tcp(fds[0]);

		close(MARK);
		for (size_t i = 1; i < stage->threads; i++)
			pthread_create(&threads[i], NULL, run_stage, &fds[i]);
		run_stage(fds);
		for (size_t i = 1; i < stage->threads; i++)
			pthread_join(threads[i], NULL);
		close(MARK);
		if (count_verbs_report)
			count_verbs_report(stage->name);
		printf("%s trips: %zu\n%s bytes on TCP: %lu\n", stage->name,
		       stage->rounds * stage->threads, stage->name, bytes_on_tcp(fds[0]) - before);
	}
	/* Neither end closes while the other still counts. */
	stage = NULL;
	warm_up(fds[0]);
	return 0;
}
