/*
 * Names of glibc's that the shared tests use and musl lacks. Their build for musl includes this
 * ahead of every file, and glibc_names.c makes them plain system calls.
 */
#pragma once

#include <linux/close_range.h>
#include <pthread.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/uio.h>

#define __SOCKADDR_ARG struct sockaddr *
#define RTLD_DEEPBIND 0
#define RWF_NOWAIT 0x00000008

int close_range(unsigned first, unsigned last, int flags);
void closefrom(int first);
int epoll_pwait2(int fd, struct epoll_event *events, int capacity, const struct timespec *timeout,
		 const sigset_t *mask);
int execveat(int directory, const char *path, char *const argv[], char *const envp[], int flags);
int fcntl64(int fd, int command, ...);
ssize_t preadv2(int fd, const struct iovec *vector, int count, off_t offset, int flags);
ssize_t preadv64v2(int fd, const struct iovec *vector, int count, off_t offset, int flags);
ssize_t pwritev2(int fd, const struct iovec *vector, int count, off_t offset, int flags);
ssize_t pwritev64v2(int fd, const struct iovec *vector, int count, off_t offset, int flags);
int pthread_sigqueue(pthread_t thread, int number, union sigval value);
sighandler_t ssignal(int number, sighandler_t handler);
sighandler_t sysv_signal(int number, sighandler_t handler);
