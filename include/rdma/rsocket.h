/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * Sockets over RDMA or shared memory; see rsocket(7). Each call takes the arguments and gives the
 * results of the system call that has its name without the leading "r".
 */
#ifndef RSOCKET_H
#define RSOCKET_H

#include <errno.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/select.h>
#include <sys/socket.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Opening and closing */

int rsocket(int domain, int type, int protocol);
int rbind(int fd, const struct sockaddr *address, socklen_t length);
int rlisten(int fd, int backlog);
int raccept(int fd, struct sockaddr *address, socklen_t *length);
int rconnect(int fd, const struct sockaddr *address, socklen_t length);
int rshutdown(int fd, int how);
int rclose(int fd);

/* Names and options */

#define SOL_RDMA 0x10000

/* Options at level SOL_RDMA, to be set before connecting. */
enum {
	RDMA_SQSIZE = 0,    /* entries in the send queue */
	RDMA_RQSIZE = 1,    /* entries in the receive queue */
	RDMA_INLINE = 2,    /* bytes that are sent inline */
	RDMA_IOMAPSIZE = 3, /* buffers that the peer may map */
	RDMA_ROUTE = 4	    /* an array of struct ibv_path_data */
};

int rgetsockname(int fd, struct sockaddr *address, socklen_t *length);
int rgetpeername(int fd, struct sockaddr *address, socklen_t *length);
int rgetsockopt(int fd, int level, int name, void *value, socklen_t *length);
int rsetsockopt(int fd, int level, int name, const void *value, socklen_t length);
int rfcntl(int fd, int command, ...);

/* Receiving */

ssize_t rread(int fd, void *buffer, size_t size);
ssize_t rreadv(int fd, const struct iovec *vector, int count);
ssize_t rrecv(int fd, void *buffer, size_t size, int flags);
ssize_t rrecvfrom(int fd, void *buffer, size_t size, int flags, struct sockaddr *address,
		  socklen_t *length);
ssize_t rrecvmsg(int fd, struct msghdr *message, int flags);

/* Sending */

ssize_t rwrite(int fd, const void *buffer, size_t size);
ssize_t rwritev(int fd, const struct iovec *vector, int count);
ssize_t rsend(int fd, const void *buffer, size_t size, int flags);
ssize_t rsendto(int fd, const void *buffer, size_t size, int flags, const struct sockaddr *address,
		socklen_t length);
ssize_t rsendmsg(int fd, const struct msghdr *message, int flags);

/* Writing straight into a buffer that the peer has mapped at an offset */

off_t riomap(int fd, void *buffer, size_t size, int protection, int flags, off_t offset);
int riounmap(int fd, void *buffer, size_t size);
size_t riowrite(int fd, const void *buffer, size_t size, off_t offset, int flags);

/* Waiting, for rsockets and ordinary descriptors alike */

int rpoll(struct pollfd *fds, nfds_t count, int timeout);
int rselect(int count, fd_set *readable, fd_set *writable, fd_set *exceptional,
	    struct timeval *timeout);

/* Like epoll_create1(). Close the result with rclose(). */
int repoll_create(int flags);
int repoll_ctl(int epoll_fd, int operation, int fd, struct epoll_event *event);
int repoll_wait(int epoll_fd, struct epoll_event *events, int capacity, int timeout);

#ifdef __cplusplus
}
#endif

#endif
