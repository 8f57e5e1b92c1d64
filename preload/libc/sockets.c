/* Making, connecting and shutting down TCP sockets: where rules meet connections. */
#include <netinet/in.h>

#include "core/control.h"
#include "core/next.h"
#include "core/process.h"
#include "direct/direct.h"
#include "libc/internal.h"
#include "libc/stamps.h"
#include "peer/syn_secret.h"
#include "rsocket/common/settings.h"
#include "stream/lookup.h"

#define TYPE_MASK (~(SOCK_NONBLOCK | SOCK_CLOEXEC))

/* Ask only about a TCP socket, so that other programs read no rules. */
static bool may_follow(void)
{
	return process_rules() && !fork_memory_was_borrowed() && binding_prepare();
}

/* With a reference, inside a guard; or NULL. */
static struct endpoint *follow(int fd)
{
	struct endpoint *endpoint = stream_create(fd);

	/* stdio would use it behind our back. */
	if (endpoint && fd <= STDERR_FILENO)
		stream_pin(stream_of(endpoint), REASON_STDIO);
	exit_mind_last_thread();
	return endpoint;
}

static bool is_tcp(int domain, int type, int protocol)
{
	return (domain == AF_INET || domain == AF_INET6) && (type & TYPE_MASK) == SOCK_STREAM &&
	       (protocol == 0 || protocol == IPPROTO_TCP);
}

WRAPPER int socket(int domain, int type, int protocol)
{
	int fd = NEXT(socket)(domain, type, protocol);

	if (fd >= 0)
		direct_note_socket(fd, domain, type, protocol);
	if (fd < 0 || !is_tcp(domain, type, protocol) || !may_follow())
		return fd;
	guard_enter();
	control_heed();
	struct endpoint *endpoint = follow(fd);
	if (endpoint)
		endpoint_put(endpoint);
	guard_leave();
	return fd;
}

WRAPPER int bind(int fd, const struct sockaddr *to, socklen_t length)
{
	int saved_errno = errno, result = NEXT(bind)(fd, to, length);

	if (!result || errno != EADDRINUSE || !descriptor_peek(fd) || !streams_free_ports())
		return result;
	errno = saved_errno;
	return NEXT(bind)(fd, to, length);
}

/* `local` is NULL if it connected here. */
static void give_route(struct endpoint *endpoint, int fd, const struct address *local,
		       const struct address *peer)
{
	control_heed();
	const struct rules *rules = process_rules();
	const struct route *route = local ? rules_match(rules, ROLE_LISTEN, local, peer)
					  : rules_match(rules, ROLE_CONNECT, peer, peer);
	struct stream *stream = stream_of(endpoint);

	if (direct_take_over(endpoint, fd, route, local, peer))
		return;
	stream_set_route(stream, route, !local, local, peer);
	/* Another thread's reload has passed over a stream that had no route yet. */
	if (rules && rules != process_rules_in_force())
		stream_heed_orders(stream);
}

static void note_connecting(int fd, const struct address *peer)
{
	LOOKED_UP struct endpoint *endpoint = lookup_begin(fd);

	if (stream_of(endpoint))
		give_route(endpoint, fd, NULL, peer);
}

/* The socket's connection ends, and it may be given another. */
static int dissolve(int fd, const struct sockaddr *nowhere, socklen_t length)
{
	LOOKED_UP struct endpoint *endpoint = lookup_begin(fd);
	struct stream *stream = stream_of(endpoint);

	if (stream)
		stream_prepare_dissolving(stream);
	int result = (int)sys_call(SYS_connect, fd, nowhere, length);
	if (stream && !result)
		stream_start_over(stream, fd);
	return (int)with_errno(result);
}

APART static int connect_ours(int fd, const struct sockaddr *to, socklen_t length)
{
	struct address peer;
	int result;

	faults_catch();
	if (direct_connect(fd, to, length, &result))
		return result;
	if (length >= sizeof(to->sa_family) && io_can_access(to, sizeof(to->sa_family), false) &&
	    to->sa_family == AF_UNSPEC)
		return dissolve(fd, to, length);
	result = connect_with_stamp(fd, to, length);
	if (result && errno == EADDRNOTAVAIL && streams_free_ports())
		result = connect_with_stamp(fd, to, length);
	int error = errno;
	if ((!result || error == EINPROGRESS || error == EINTR) &&
	    address_from_socket(&peer, to, length))
		note_connecting(fd, &peer);
	errno = error;
	return result;
}

WRAPPER int connect(int fd, const struct sockaddr *to, socklen_t length)
{
	return descriptor_peek(fd) ? connect_ours(fd, to, length) : NEXT(connect)(fd, to, length);
}
ALIAS(__connect, connect);

static bool note_listener(int fd)
{
	LOOKED_UP struct endpoint *endpoint = lookup_begin(fd);

	if (!endpoint)
		return false;
	endpoint->is_listening = true;
	status_note_listener();
	return true;
}

WRAPPER int listen(int fd, int backlog)
{
	int result = NEXT(listen)(fd, backlog);

	if (result || !note_listener(fd))
		return result;
	if (direct_listen(fd, backlog)) {
		/* We, and not the kernel, then write names to the program's addresses. */
		faults_catch();
	} else {
		/* A listener never has a lane, so no fork need concern itself with it. */
		pin_descriptor(fd, REASON_NO_RULE);
		syn_secret_listen(fd);
	}
	return result;
}

/* `name` may be NULL. */
static void follow_accepted(struct stream *listener, int listener_fd, int fd,
			    const struct sockaddr *name, socklen_t length)
{
	struct address local, peer;

	if (!address_of_local_end(&local, fd) ||
	    !(address_from_socket(&peer, name, length) || address_of_peer(&peer, fd)))
		return;
	if (!listener)
		syn_secret_listen(listener_fd);
	struct endpoint *endpoint = follow(fd);
	if (!endpoint)
		return;
	/* A connection inherits its listener's options. */
	if (listener && stream_tcp_only_option(listener)) {
		stream_note_tcp_only_option(stream_of(endpoint), stream_tcp_only_option(listener));
		stream_pin(stream_of(endpoint), REASON_SOCKET_OPTION);
	}
	give_route(endpoint, fd, &local, &peer);
	endpoint_put(endpoint);
}

static int note_accepted(int listener, int fd, const struct sockaddr *name, socklen_t length)
{
	int saved_errno = errno;

	/* An inherited listener is unknown to us, and then only the new socket can say what it is.
	 */
	if (fd < 0 || process_is_released() ||
	    (!descriptor_peek(listener) &&
	     sys_get_int_option(fd, SOL_SOCKET, SO_PROTOCOL) != IPPROTO_TCP) ||
	    !may_follow())
		return fd;
	guard_enter();
	struct endpoint *endpoint = descriptor_get(listener);
	follow_accepted(stream_of(endpoint), listener, fd, name, length);
	if (endpoint)
		endpoint_put(endpoint);
	guard_leave();
	errno = saved_errno;
	return fd;
}

/* As the kernel would have. */
static int give_name(const struct sockaddr *name, socklen_t size, struct sockaddr *to,
		     socklen_t *room)
{
	faults_catch();
	int error = option_give_bytes(name, size, to, room);

	if (!error)
		*room = size;
	return error;
}

typedef int accept_fn(int fd, struct sockaddr *from, socklen_t *length, int flags);

/* The name comes to us first, since the program's threads may share their room for it. */
static int accept_with(accept_fn *call, int listener, struct sockaddr *from, socklen_t *length,
		       int flags)
{
	struct sockaddr_storage storage;
	struct sockaddr *name = (struct sockaddr *)&storage;
	socklen_t size = sizeof(storage);
	int fd;

	if (direct_accept(listener, from, length, flags, &fd))
		return direct_is_rsocket(fd) ? fd : note_accepted(listener, fd, NULL, 0);
	if (!descriptor_peek(listener))
		return note_accepted(listener, call(listener, from, length, flags), NULL, 0);
	fd = call(listener, name, &size, flags);

	int error = fd >= 0 && from ? give_name(name, size, from, length) : 0;

	if (!error)
		return note_accepted(listener, fd, name, size);
	sys_close(fd);
	return (int)with_errno(error);
}

static int call_accept(int fd, struct sockaddr *from, socklen_t *length, int flags)
{
	(void)flags;
	return NEXT(accept)(fd, from, length);
}

static int call_accept4(int fd, struct sockaddr *from, socklen_t *length, int flags)
{
	return NEXT(accept4)(fd, from, length, flags);
}

WRAPPER int accept(int fd, struct sockaddr *from, socklen_t *length)
{
	return accept_with(call_accept, fd, from, length, 0);
}

WRAPPER int accept4(int fd, struct sockaddr *from, socklen_t *length, int flags)
{
	return accept_with(call_accept4, fd, from, length, flags);
}

APART static int shutdown_ours(int fd, int how)
{
	int result;

	if (direct_shutdown(fd, how, &result))
		return result;

	LOOKED_UP struct endpoint *endpoint = lookup_begin(fd);
	return stream_of(endpoint) ? (int)with_errno(stream_shutdown(stream_of(endpoint), fd, how))
				   : NEXT(shutdown)(fd, how);
}

WRAPPER int shutdown(int fd, int how)
{
	return descriptor_peek(fd) ? shutdown_ours(fd, how) : NEXT(shutdown)(fd, how);
}
