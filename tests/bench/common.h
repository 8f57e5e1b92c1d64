/* What the benchmark's small programs share. */
#pragma once

#include <err.h>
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
