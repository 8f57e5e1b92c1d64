#pragma once

#include <signal.h>
#include <sys/epoll.h>

/* epoll_pwait2(), which an older libc does not declare. */
int epoll_pwait2_of_program(int epoll_fd, struct epoll_event *events, int capacity,
			    const struct timespec *timeout, const sigset_t *mask);
