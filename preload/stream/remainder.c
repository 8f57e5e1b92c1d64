#include "stream/remainder.h"

#include <limits.h>
#include <netinet/in.h>

#include "base/fork.h"
#include "base/pool.h"
#include "stream/share.h"
#include "wait/descriptor.h"

static bool takes_all(int fd, const struct remainder *remainder)
{
	for (size_t done = 0; done < remainder->size;) {
		ssize_t size = sys_send(fd, remainder->bytes + done, remainder->size - done,
					MSG_DONTWAIT | MSG_NOSIGNAL);

		if (size < 0)
			return false;
		done += (size_t)size;
	}
	return true;
}

/* A TCP socket that is connected to itself. Its buffers are not bound by net.core.wmem_max. */
static int make_roomy_socket(const struct remainder *remainder)
{
	struct sockaddr_in name = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
	struct timeval patience = {.tv_sec = 1}, for_ever = {0};
	socklen_t length = sizeof(name);
	int fd = sys_socket(AF_INET, SOCK_STREAM, 0);

	if (fd < 0)
		return fd;
	/* A firewall may drop the handshake. */
	sys_setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience));
	if (sys_call(SYS_bind, fd, &name, length) ||
	    sys_call(SYS_getsockname, fd, &name, &length) ||
	    sys_call(SYS_connect, fd, &name, length) || !takes_all(fd, remainder)) {
		sys_close(fd);
		return -ENOBUFS;
	}
	sys_setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &for_ever, sizeof(for_ever));
	sys_call(SYS_shutdown, fd, SHUT_WR);
	return fd;
}

/* Usually the near end of a socket pair whose far end has written the bytes and closed. */
static int make_socket(const struct remainder *remainder)
{
	int ends[2] = {-1, -1};
	int error = (int)sys_call(SYS_socketpair, AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends);

	if (error)
		return error;
	if (sys_set_int_option(ends[1], SOL_SOCKET, SO_SNDBUFFORCE, INT_MAX / 2))
		sys_set_int_option(ends[1], SOL_SOCKET, SO_SNDBUF, INT_MAX / 2);
	bool fits = takes_all(ends[1], remainder);
	/* Closing an end that has an unread byte gives the other ECONNRESET after its own bytes. */
	if (remainder->is_cut || !fits)
		sys_send(ends[0], "", 1, MSG_DONTWAIT);
	sys_close(ends[1]);

	int roomy = fits || remainder->is_cut ? -1 : make_roomy_socket(remainder);
	if (roomy < 0)
		return ends[0];
	sys_close(ends[0]);
	return roomy;
}

/* The child of vfork() may have closed or reused a number that the table still has. */
static int next_descriptor(const struct stream *stream, int fd)
{
	while ((fd = descriptor_next(fd, &stream->endpoint)) >= 0 && !stream_is_at(stream, fd))
		fd++;
	return fd;
}

void remainder_install(struct stream *stream, const struct remainder *remainder)
{
	int socket = make_socket(remainder);

	for (int fd = 0; (fd = next_descriptor(stream, fd)) >= 0; fd++) {
		if (socket < 0) {
			leg_reset(fd);
			continue;
		}
		sys_fcntl(socket, F_SETFL, sys_fcntl(fd, F_GETFL, 0) & O_NONBLOCK);
		sys_call(SYS_dup3, socket, fd,
			 sys_fcntl(fd, F_GETFD, 0) & FD_CLOEXEC ? O_CLOEXEC : 0);
	}
	if (socket >= 0)
		sys_close(socket);
}

static bool replace_leg(struct stream *stream)
{
	int fd = next_descriptor(stream, 0);
	size_t size = lease_remainder_size(stream->lease, fd);
	struct remainder remainder = {.bytes = pages_take(size + 1)};
	/* The child of vfork() takes a copy, and leaves its parent's stream as it is. */
	bool is_own = !fork_memory_is_borrowed();

	remainder.size = remainder.bytes ? size : 0;
	lease_copy_remainder(stream->lease, fd, &remainder);
	if (is_own) {
		share_leave_remainder(stream);
		lease_unwatch_leg(stream->lease);
	}
	remainder_install(stream, &remainder);
	pages_give(remainder.bytes, size + 1);
	if (is_own) {
		stream->inode = 0;
		stream_inode(stream);
		stay_for_good(stream, REASON_PEER_CLOSED);
		lease_drop_remainder(stream->lease);
	}
	return is_own;
}

bool remainder_replace_leg(struct stream *stream)
{
	stream_lock(stream);
	const struct machine *machine = stream_machine(stream);
	bool ends = machine && machine_is_stranded(machine) && replace_leg(stream);
	stream_unlock(stream);
	return ends;
}
