#pragma once

#include <signal.h>
#include <stdbool.h>
#include <sys/epoll.h>

#include "base/clock.h"

/* A call with any other is left to the kernel to refuse. */
static inline bool timeout_is_valid(const struct timespec *timeout)
{
	return !timeout || (timeout->tv_sec >= 0 && (uint64_t)timeout->tv_nsec < SECOND);
}

/* epoll_pwait2(), which an older libc does not declare. */
int epoll_pwait2_of_program(int epoll_fd, struct epoll_event *events, int capacity,
			    const struct timespec *timeout, const sigset_t *mask);
