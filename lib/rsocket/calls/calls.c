/* The public calls that open, name and close rsockets, and those that wait. */
#include <rdma/rsocket.h>
#include <stdarg.h>

#include "base/guard.h"
#include "rsocket/calls/calls.h"
#include "rsocket/datagram/datagram.h"
#include "wait/descriptor.h"
#include "wait/epoll.h"
#include "wait/poll.h"

#define TYPE_FLAGS (SOCK_NONBLOCK | SOCK_CLOEXEC)

struct arguments {
	int level, name; /* or a call's only number */
	const void *in;
	socklen_t in_length;
	void *out;
	socklen_t *out_length;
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

	struct rsocket *rsocket = rsocket_create(family, rsocket_default_settings());
	if (!rsocket) {
		sys_close(fd);
		return -ENOMEM;
	}
	rsocket->endpoint.nonblocking = flags & SOCK_NONBLOCK;
	rsocket->fold.fd = fd;
	return rsocket_install(rsocket, fd);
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

static ssize_t run_bind(struct endpoint *endpoint, int fd, void *argument)
{
	const struct arguments *call = argument;

	if (!is_stream(endpoint))
		return sys_call(SYS_bind, fd, call->in, call->in_length);
	return rsocket_bind(rsocket_of(endpoint), fd, call->in, call->in_length);
}

int rbind(int fd, const struct sockaddr *address, socklen_t length)
{
	return (int)public_call(fd, run_bind, &(struct arguments){.in = address, length});
}

static ssize_t run_listen(struct endpoint *endpoint, int fd, void *argument)
{
	const int *backlog = argument;

	if (!is_stream(endpoint))
		return refusal_of_non_stream(endpoint);
	return rsocket_listen(rsocket_of(endpoint), fd, *backlog);
}

int rlisten(int fd, int backlog)
{
	return (int)public_call(fd, run_listen, &backlog);
}

static int take_connection(struct rsocket *listener, int fd, void *argument)
{
	const struct arguments *call = argument;
	struct rsocket *accepted;

	if (call->out && (!call->out_length || (int)*call->out_length < 0))
		return call->out_length ? -EINVAL : -EFAULT;

	int result = rsocket_take_connection(listener, fd, 0, &accepted);
	if (result < 0)
		return result;
	if (call->out)
		name_give(&accepted->peer, call->out, call->out_length);
	accepted->fold.fd = result;
	rsocket_fold(accepted);
	return rsocket_install(accepted, result);
}

static ssize_t run_accept(struct endpoint *endpoint, int fd, void *argument)
{
	if (!is_stream(endpoint))
		return refusal_of_non_stream(endpoint);
	return rsocket_accept(rsocket_of(endpoint), fd, take_connection, argument);
}

int raccept(int fd, struct sockaddr *address, socklen_t *length)
{
	return (int)public_call(fd, run_accept, &(struct arguments){.out = address, length});
}

static ssize_t run_connect(struct endpoint *endpoint, int fd, void *argument)
{
	const struct arguments *call = argument;

	if (is_datagram(endpoint))
		return datagram_connect(endpoint, fd, call->in, call->in_length);
	if (!is_stream(endpoint))
		return -ENOTSOCK;
	return rsocket_connect(rsocket_of(endpoint), fd, call->in, call->in_length);
}

int rconnect(int fd, const struct sockaddr *address, socklen_t length)
{
	return (int)public_call(fd, run_connect, &(struct arguments){.in = address, length});
}

static ssize_t run_shutdown(struct endpoint *endpoint, int fd, void *argument)
{
	const int *how = argument;

	if (is_datagram(endpoint))
		return datagram_shutdown(endpoint, fd, *how);
	return is_stream(endpoint) ? rsocket_shutdown(rsocket_of(endpoint), *how) : -ENOTSOCK;
}

int rshutdown(int fd, int how)
{
	return (int)public_call(fd, run_shutdown, &how);
}

static ssize_t run_get_name(struct endpoint *endpoint, int fd, void *argument)
{
	const struct arguments *call = argument;

	if (!is_stream(endpoint))
		return sys_call(call->name, fd, call->out, call->out_length);
	return rsocket_name(rsocket_of(endpoint), call->name == SYS_getpeername, call->out,
			    call->out_length);
}

int rgetsockname(int fd, struct sockaddr *address, socklen_t *length)
{
	struct arguments call = {.name = SYS_getsockname, .out = address, length};

	return (int)public_call(fd, run_get_name, &call);
}

int rgetpeername(int fd, struct sockaddr *address, socklen_t *length)
{
	struct arguments call = {.name = SYS_getpeername, .out = address, length};

	return (int)public_call(fd, run_get_name, &call);
}

static ssize_t run_set_option(struct endpoint *endpoint, int fd, void *argument)
{
	const struct arguments *call = argument;

	if (is_datagram(endpoint))
		return datagram_set_option(endpoint, fd, call->level, call->name, call->in,
					   call->in_length);
	if (!is_stream(endpoint))
		return -ENOTSOCK;
	return rsocket_set_option(rsocket_of(endpoint), fd, call->level, call->name, call->in,
				  call->in_length);
}

int rsetsockopt(int fd, int level, int name, const void *value, socklen_t length)
{
	struct arguments call = {level, name, .in = value, length};

	return (int)public_call(fd, run_set_option, &call);
}

static ssize_t run_get_option(struct endpoint *endpoint, int fd, void *argument)
{
	const struct arguments *call = argument;

	if (is_datagram(endpoint))
		return datagram_get_option(endpoint, fd, call->level, call->name, call->out,
					   call->out_length);
	if (!is_stream(endpoint))
		return -ENOTSOCK;
	return rsocket_get_option(rsocket_of(endpoint), fd, call->level, call->name, call->out,
				  call->out_length);
}

int rgetsockopt(int fd, int level, int name, void *value, socklen_t *length)
{
	struct arguments call = {level, name, .out = value, length};

	return (int)public_call(fd, run_get_option, &call);
}

static int duplicate(struct endpoint *endpoint, int fd, int command, int lowest)
{
	int error = is_stream(endpoint) ? rsocket_unfold(rsocket_of(endpoint)) : 0;
	int copy = error ? error : sys_fcntl(fd, command, lowest);

	if (copy < 0)
		return copy;
	error = descriptor_install(copy, endpoint);
	if (error)
		sys_close(copy);
	return error ? error : copy;
}

static ssize_t run_control(struct endpoint *endpoint, int fd, void *argument)
{
	const int *words = argument;
	int command = words[0], value = words[1];

	if (command == F_DUPFD || command == F_DUPFD_CLOEXEC)
		return duplicate(endpoint, fd, command, value);
	if (command != F_GETFL && command != F_SETFL && command != F_GETFD && command != F_SETFD)
		return -EINVAL;

	int result = is_stream(endpoint) ? fold_control(rsocket_of(endpoint), fd, command, value)
					 : sys_fcntl(fd, command, value);
	if (result >= 0 && command == F_SETFL)
		endpoint->nonblocking = value & O_NONBLOCK;
	return result;
}

int rfcntl(int fd, int command, ...)
{
	int words[2] = {command};
	va_list rest;

	va_start(rest, command);
	if (command == F_SETFL || command == F_SETFD || command == F_DUPFD ||
	    command == F_DUPFD_CLOEXEC)
		words[1] = va_arg(rest, int);
	va_end(rest);
	return (int)public_call(fd, run_control, words);
}

int rpoll(struct pollfd *fds, nfds_t count, int timeout)
{
	if (!fds && count)
		return (int)with_errno(-EFAULT);
	return (int)with_errno(poll_wait(fds, count, clock_from_milliseconds(timeout), NULL));
}

int rselect(int count, fd_set *readable, fd_set *writable, fd_set *exceptional,
	    struct timeval *timeout)
{
	return (int)with_errno(
		select_wait_timeval(count, readable, writable, exceptional, timeout));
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
