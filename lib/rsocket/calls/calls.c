/*
 * The public calls that open, name and close rsockets, and those that wait. The preload makes some
 * of them too, and its rsocket may become a TCP socket at any time: then the kernel answers.
 */
#include <rdma/rsocket.h>
#include <stdarg.h>

#include "base/guard.h"
#include "rsocket/calls/calls.h"
#include "rsocket/datagram/datagram.h"
#include "wait/descriptor.h"
#include "wait/epoll.h"
#include "wait/poll.h"

#define TYPE_FLAGS (SOCK_NONBLOCK | SOCK_CLOEXEC)

struct connect_call {
	const struct sockaddr *to;
	socklen_t length;
};

ssize_t public_call(int fd, ssize_t (*body)(struct endpoint *endpoint, int fd, void *argument),
		    void *argument)
{
	return with_errno(blocking_call(fd, body, argument));
}

static int open_stream(int family, int flags)
{
	int fd = rsocket_open_placeholder(family, flags);

	if (fd < 0)
		return fd;

	struct rsocket *rsocket = rsocket_create(fd, family, rsocket_default_settings());
	if (!rsocket) {
		sys_close(fd);
		return -ENOMEM;
	}
	rsocket->endpoint.nonblocking = flags & SOCK_NONBLOCK;
	rsocket->single_fd.is_allowed = true;
	return rsocket_install(rsocket);
}

static int open_datagram(int family, int flags)
{
	int fd = (int)sys_call(SYS_socket, family, SOCK_DGRAM | flags, 0);
	int error = fd < 0 ? 0 : datagram_install(fd, family, rsocket_default_settings());

	if (error)
		sys_close(fd);
	return error ? error : fd;
}

static int open_rsocket(int family, int type, int protocol)
{
	int flags = type & TYPE_FLAGS;

	type &= ~TYPE_FLAGS;
	if (family != AF_INET && family != AF_INET6 && (family != AF_IB || type != SOCK_STREAM))
		return -EAFNOSUPPORT;
	if (type != SOCK_STREAM && type != SOCK_DGRAM)
		return type < 0 || type > SOCK_PACKET ? -EINVAL : -ESOCKTNOSUPPORT;
	if (protocol && protocol != (type == SOCK_STREAM ? IPPROTO_TCP : IPPROTO_UDP))
		return -EPROTONOSUPPORT;
	return type == SOCK_STREAM ? open_stream(family, flags) : open_datagram(family, flags);
}

int rsocket(int domain, int type, int protocol)
{
	guard_enter();
	int result = open_rsocket(domain, type, protocol);
	guard_leave();
	return (int)with_errno(result);
}

int rclose(int fd)
{
	guard_enter();
	int result = descriptor_remove(fd) ? sys_close(fd) : -EBADF;
	guard_leave();
	return (int)with_errno(result);
}

/* A call that never sleeps. At most one of `stream` and `datagram` is set. */
struct call {
	struct endpoint *endpoint, *datagram;
	struct rsocket *stream;
	int fd; /* -1 if it is not ours, for which the kernel gives EBADF */
};

/* Enters a guard, and takes a reference. */
static struct call enter(int fd)
{
	guard_enter();
	struct endpoint *endpoint = descriptor_get(fd);

	if (!endpoint)
		return (struct call){.fd = -1};
	return (struct call){endpoint, is_datagram(endpoint) ? endpoint : NULL,
			     is_stream(endpoint) ? rsocket_of(endpoint) : NULL, fd};
}

static int leave(struct call call, long result)
{
	if (call.endpoint)
		endpoint_put(call.endpoint);
	guard_leave();
	return (int)with_errno(result);
}

int rbind(int fd, const struct sockaddr *address, socklen_t length)
{
	struct call call = enter(fd);
	struct name name;

	if (!call.stream)
		return leave(call, sys_call(SYS_bind, call.fd, address, length));
	int error = name_take(&name, call.stream->family, address, length);
	return leave(call, error ? error : rsocket_bind(call.stream, name));
}

int rlisten(int fd, int backlog)
{
	struct call call = enter(fd);

	return leave(call, call.stream ? rsocket_listen(call.stream, backlog)
				       : sys_call(SYS_listen, call.fd, backlog));
}

static ssize_t run_accept(struct endpoint *endpoint, int fd, void *argument)
{
	struct accept_call *call = argument;
	uint64_t deadline = FOREVER;
	int error;

	if (!is_stream(endpoint))
		return refusal_of_non_stream(endpoint);
	while ((error = rsocket_take_connection(rsocket_of(endpoint), fd, call)))
		if (error != -EAGAIN || (error = wait_to_retry(endpoint, fd, POLLIN, 0, &deadline)))
			return error;
	call->accepted->single_fd.is_allowed = true;
	single_fd_begin(call->accepted);
	return rsocket_install(call->accepted);
}

int raccept(int fd, struct sockaddr *address, socklen_t *length)
{
	return (int)public_call(fd, run_accept, &(struct accept_call){.from = address, length});
}

static ssize_t run_connect(struct endpoint *endpoint, int fd, void *argument)
{
	const struct connect_call *call = argument;

	if (is_datagram(endpoint))
		return datagram_connect(endpoint, fd, call->to, call->length);
	if (!is_stream(endpoint))
		return -ENOTSOCK;
	return rsocket_connect(rsocket_of(endpoint), fd, call->to, call->length);
}

int rconnect(int fd, const struct sockaddr *address, socklen_t length)
{
	return (int)public_call(fd, run_connect, &(struct connect_call){address, length});
}

int rshutdown(int fd, int how)
{
	struct call call = enter(fd);

	if (call.stream)
		return leave(call, rsocket_shutdown(call.stream, how));
	return leave(call, call.datagram ? datagram_shutdown(call.datagram, fd, how)
					 : sys_call(SYS_shutdown, call.fd, how));
}

int rgetsockname(int fd, struct sockaddr *address, socklen_t *length)
{
	struct call call = enter(fd);

	return leave(call, call.stream ? rsocket_name(call.stream, false, address, length)
				       : sys_call(SYS_getsockname, call.fd, address, length));
}

int rgetpeername(int fd, struct sockaddr *address, socklen_t *length)
{
	struct call call = enter(fd);

	return leave(call, call.stream ? rsocket_name(call.stream, true, address, length)
				       : sys_call(SYS_getpeername, call.fd, address, length));
}

int rsetsockopt(int fd, int level, int name, const void *value, socklen_t length)
{
	struct call call = enter(fd);

	if (call.stream)
		return leave(call, rsocket_set_option(call.stream, fd, level, name, value, length));
	if (call.datagram)
		return leave(call,
			     datagram_set_option(call.datagram, fd, level, name, value, length));
	return leave(call, sys_setsockopt(call.fd, level, name, value, length));
}

int rgetsockopt(int fd, int level, int name, void *value, socklen_t *length)
{
	struct call call = enter(fd);

	if (call.stream)
		return leave(call, rsocket_get_option(call.stream, fd, level, name, value, length));
	if (call.datagram)
		return leave(call,
			     datagram_get_option(call.datagram, fd, level, name, value, length));
	return leave(call, sys_call(SYS_getsockopt, call.fd, level, name, value, length));
}

static int duplicate(struct call call, int command, int lowest)
{
	int error = call.stream ? single_fd_end(call.stream) : 0;
	int copy = error ? error : sys_fcntl(call.fd, command, lowest);

	if (copy < 0)
		return copy;
	error = descriptor_install(copy, call.endpoint);
	if (error)
		sys_close(copy);
	return error ? error : copy;
}

int rfcntl(int fd, int command, ...)
{
	bool duplicates = command == F_DUPFD || command == F_DUPFD_CLOEXEC;
	bool sets = command == F_SETFL || command == F_SETFD;
	va_list rest;

	va_start(rest, command);
	int value = duplicates || sets ? va_arg(rest, int) : 0;
	va_end(rest);

	struct call call = enter(fd);
	if (duplicates)
		return leave(call, duplicate(call, command, value));
	if (call.endpoint && !sets && command != F_GETFL && command != F_GETFD)
		return leave(call, -EINVAL);
	int result = call.stream ? single_fd_control(call.stream, fd, command, value)
				 : sys_fcntl(call.fd, command, value);
	if (call.endpoint && result >= 0 && command == F_SETFL)
		call.endpoint->nonblocking = value & O_NONBLOCK;
	return leave(call, result);
}

int rpoll(struct pollfd *fds, nfds_t count, int timeout)
{
	const struct poll_terms terms = {.timeout = clock_from_milliseconds(timeout)};

	return (int)with_errno(poll_on_terms(fds, count, terms));
}

int rselect(int count, fd_set *readable, fd_set *writable, fd_set *exceptional,
	    struct timeval *timeout)
{
	const struct select_sets sets = {select_usable_count(count),
					 {readable, writable, exceptional}};

	return (int)with_errno(select_by_timeval(&sets, timeout, NULL));
}

int repoll_create(int flags)
{
	return (int)with_errno(epoll_set_create(flags));
}

int repoll_ctl(int epoll_fd, int operation, int fd, struct epoll_event *event)
{
	return (int)with_errno(epoll_set_control(epoll_fd, operation, fd, event));
}

int repoll_wait(int epoll_fd, struct epoll_event *events, int capacity, int timeout)
{
	return (int)with_errno(
		epoll_set_wait(epoll_fd, events, capacity, clock_from_milliseconds(timeout), NULL));
}
