/*
 * epoll over any mix of our descriptors and the kernel's. The program's descriptor is a real epoll
 * descriptor, and is closed like any other of ours. These three enter their own guard and return
 * what the kernel's calls do, with negative error numbers.
 */
#pragma once

#include <signal.h>
#include <stdint.h>
#include <sys/epoll.h>

int epoll_set_create(int flags);
int epoll_set_control(int epoll_fd, int operation, int fd, struct epoll_event *event);
int epoll_set_wait(int epoll_fd, struct epoll_event *events, int capacity, uint64_t timeout,
		   const sigset_t *mask);
