/*
 * Makes musl's headers look like glibc's, to which the sources are written. Only the build for musl
 * includes this, ahead of every file. What needs code is in preload/libc/musl.c.
 */
#pragma once

#ifndef __x86_64__
#error "the build for musl is for x86-64 only"
#endif

/* We define these with glibc's prototypes, which pass the same registers. */
#define lio_listio musl_lio_listio
#define recvmmsg musl_recvmmsg
#define sendmmsg musl_sendmmsg
#include <aio.h>
#include <sys/socket.h>
#undef lio_listio
#undef recvmmsg
#undef sendmmsg

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/types.h>
#include <sys/uio.h>
#include <ucontext.h>

#ifndef STATX_BASIC_STATS
#include <linux/stat.h>
#endif

int lio_listio(int mode, struct aiocb *const requests[], int count, struct sigevent *notice);
int recvmmsg(int fd, struct mmsghdr *messages, unsigned count, int flags, struct timespec *timeout);
int sendmmsg(int fd, struct mmsghdr *messages, unsigned count, int flags);

/* Names that we wrap and musl lacks, or has only in later releases. */
ssize_t preadv2(int fd, const struct iovec *vector, int count, off_t offset, int flags);
ssize_t pwritev2(int fd, const struct iovec *vector, int count, off_t offset, int flags);
sighandler_t sysv_signal(int signal, sighandler_t handler);

typedef int __rlimit_resource_t;

#define __val __bits
#define _PATH_SERVICES "/etc/services"
#define DEFFILEMODE 0666
#define SO_TIMESTAMP_NEW 63
#define SO_TIMESTAMPNS_NEW 64
#define SO_TIMESTAMPING_NEW 65
#define SO_RCVTIMEO_NEW 66
#define SO_SNDTIMEO_NEW 67
#define RWF_HIPRI 0x00000001
#define RWF_DSYNC 0x00000002
#define RWF_SYNC 0x00000004
#define RWF_NOWAIT 0x00000008
#define RWF_APPEND 0x00000010

#define getcontext(context) ((void)(context))
#define mallopt(option, value) ((void)0)
#define strerrordesc_np(error) strerror(error)

int on_exit(void (*run)(int status, void *argument), void *argument);

/* musl's basename() may write to its argument. */
#define basename(path) (strrchr(path, '/') ? strrchr(path, '/') + 1 : (path))

void musl_before_main_thread_ends(void);

#define _pthread_cleanup_buffer __ptcb
