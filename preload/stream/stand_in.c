/*
 * A peer that is killed can leave fresh bytes on the lane, which nobody can resend. A holder that
 * cannot read the lane then gets a stand-in in place of the leg: a TCP socket that has received
 * those bytes and the same ending. It is connected to the peer's own address, since programs trust
 * by address. Where that is not this host's, the holder gets a reset instead.
 */
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/un.h>

#include "base/fork.h"
#include "base/pool.h"
#include "stream/internal.h"
#include "transport/shm/meeting.h"
#include "wait/descriptor.h"
#include "wait/epoll.h"

/* A firewall may drop the handshake. */
#define HANDSHAKE_MICROSECONDS 200000

/* What a program is likely to read back. */
static const struct {
	int level, name;
} copied_options[] = {
	{SOL_SOCKET, SO_KEEPALIVE}, {SOL_SOCKET, SO_LINGER},	{SOL_SOCKET, SO_RCVTIMEO},
	{SOL_SOCKET, SO_SNDTIMEO},  {IPPROTO_TCP, TCP_NODELAY},
};

static void copy_options(int from, int to)
{
	for (size_t i = 0; i < ARRAY_SIZE(copied_options); i++) {
		struct timeval value = {0};

		sys_getsockopt(from, copied_options[i].level, copied_options[i].name, &value,
			       sizeof(value));
		sys_setsockopt(to, copied_options[i].level, copied_options[i].name, &value,
			       sizeof(value));
	}
}

static void limit_waits(int fd)
{
	const struct timeval time = {.tv_usec = HANDSHAKE_MICROSECONDS};

	sys_setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &time, sizeof(time));
	sys_setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &time, sizeof(time));
}

/* Connects `near`, and returns the far end or a negative error number. */
static int connect_to_host(int near, struct address host)
{
	union socket_address name;
	struct address ours, callers;

	host.port = 0;

	socklen_t length = address_to_socket(&host, &name);
	int listener = sys_socket(name.any.sa_family, SOCK_STREAM, 0), far = -ECONNREFUSED;

	limit_waits(listener);
	limit_waits(near);
	if (!sys_call(SYS_bind, listener, &name, length) && !sys_call(SYS_listen, listener, 1) &&
	    !sys_call(SYS_getsockname, listener, &name, &length) &&
	    !sys_call(SYS_connect, near, &name, length))
		far = (int)sys_call(SYS_accept4, listener, NULL, NULL, SOCK_CLOEXEC);
	sys_close(listener);
	/* A stranger may have called first. */
	if (address_of_local_end(&ours, near) && address_of_peer(&callers, far) &&
	    ours.port == callers.port && address_same_host(&ours, &callers))
		return far;
	sys_close(far);
	return -ECONNREFUSED;
}

static int make_socket(const struct stream *stream, const struct last_bytes *last)
{
	int near =
		sys_socket(address_is_v4(&stream->reuse.peer) ? AF_INET : AF_INET6, SOCK_STREAM, 0);
	int far = connect_to_host(near, stream->reuse.peer);

	if (far < 0) {
		sys_close(near);
		return far;
	}
	copy_options(stream->leg.fd, near);
	leg_tune_receive_buffer(near, 2 * last->size);
	leg_make_room(far, last->size);
	if (sys_send(far, last->bytes, last->size, 0) != (ssize_t)last->size ||
	    (last->error && last->error != EPIPE))
		leg_set_aborting(&(struct leg){.fd = far}, true);
	sys_close(far);
	/* A write after the FIN draws a reset, as it did on the leg. */
	if (last->error == EPIPE || (last->was_reset && !last->error))
		sys_send(near, "", 1, 0);
	if (last->was_reset && !last->error)
		sys_get_int_option(near, SOL_SOCKET, SO_ERROR);
	return near;
}

/* Puts `socket` behind this table's descriptors for `inode`. Without one, the leg is reset. */
static void install(struct stream *stream, uint64_t inode, int socket)
{
	for (int fd = 0; (fd = descriptor_next(fd, &stream->endpoint)) >= 0; fd++) {
		/* The child of vfork() may have closed or reused a number that we still list. */
		if (inode_of(fd) != inode)
			continue;
		if (socket < 0) {
			leg_reset(fd);
			continue;
		}
		sys_fcntl(socket, F_SETFL, sys_fcntl(fd, F_GETFL, 0) & O_NONBLOCK);
		sys_call(SYS_dup3, socket, fd,
			 sys_fcntl(fd, F_GETFD, 0) & FD_CLOEXEC ? O_CLOEXEC : 0);
	}
	sys_close(socket);
}

struct replacement {
	struct stream *stream;
	struct sockaddr_un child; /* where the child of vfork() takes the same stand-in */
	socklen_t child_length;	  /* 0 if there is no such child */
};

static void pass_to_child(const struct replacement *replacement, int socket)
{
	int sender = sys_socket(AF_UNIX, SOCK_DGRAM, 0);

	if (!sys_call(SYS_connect, sender, &replacement->child, replacement->child_length))
		IGNORE_RESULT(meeting_send(sender, "", 1, socket));
	sys_close(sender);
}

static int replace_leg(void *argument)
{
	const struct replacement *replacement = argument;
	struct stream *stream = replacement->stream;

	stream_lock(stream);
	bool replaces = stream_is_orphaned(stream);
	if (replaces) {
		size_t size = lease_last_bytes_size(stream->lease);
		struct last_bytes last = {.bytes = pages_take(size + 1)};

		last.size = last.bytes ? size : 0;
		lease_take_last_bytes(stream->lease, &last);

		int socket = make_socket(stream, &last);

		pages_give(last.bytes, size + 1);
		if (replacement->child_length && socket >= 0)
			pass_to_child(replacement, socket);
		install(stream, stream->inode, socket);
		stream->inode = inode_of(stream->leg.fd);
		fallback_for_good(stream, REASON_PEER_CLOSED);
	}
	stream_unlock(stream);
	if (replaces)
		epoll_follow_new_file(&stream->endpoint);
	return 0;
}

/* Parent and child need the very same socket, or both could read the same bytes. */
static void replace_leg_for_child(struct replacement *replacement)
{
	struct stream *stream = replacement->stream;
	int receiver = sys_socket(AF_UNIX, SOCK_DGRAM, 0), socket = -1;
	uint64_t old_inode = stream->inode;
	char byte;

	replacement->child.sun_family = AF_UNIX;
	replacement->child_length = sizeof(replacement->child);
	sys_call(SYS_bind, receiver, &replacement->child, sizeof(sa_family_t));
	sys_call(SYS_getsockname, receiver, &replacement->child, &replacement->child_length);
	service_call(replace_leg, replacement);
	IGNORE_RESULT(meeting_receive(receiver, &byte, 1, &socket));
	sys_close(receiver);
	install(stream, old_inode, inode_of(socket) == stream->inode ? socket : -1);
}

void stand_in_install(struct stream *stream)
{
	struct replacement replacement = {.stream = stream};

	if (fork_memory_is_borrowed())
		replace_leg_for_child(&replacement);
	else
		replace_leg(&replacement);
}
