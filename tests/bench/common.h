/* What the benchmark's small programs share. */
#pragma once

#include <err.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <time.h>

static inline double seconds_now(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static inline long checked(long result, const char *what)
{
	if (result < 0)
		err(EXIT_FAILURE, "%s", what);
	return result;
}

#define CHECKED(call) checked(call, #call)

static inline int number_from(const char *text)
{
	return (int)strtol(text, NULL, 10);
}

/* Of all the threads of a process, or of this one if `pid` is 0. */
static inline double cpu_seconds_of(pid_t pid)
{
	struct timespec used;
	clockid_t clock;

	if (clock_getcpuclockid(pid, &clock) || clock_gettime(clock, &used))
		errx(EXIT_FAILURE, "cannot read the CPU time of process %d", pid);
	return (double)used.tv_sec + (double)used.tv_nsec / 1e9;
}

/* If it is a TCP socket, turns Nagle's algorithm off. */
static inline int sending_at_once(int fd)
{
	const int on = 1;

	setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
	return fd;
}
