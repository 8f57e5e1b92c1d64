#include "libc/stamps.h"

#include <netinet/tcp.h>

#include "core/directory.h"
#include "core/next.h"
#include "core/process.h"

#define PARTS_AT_ONCE 64

static void tell_syn_secret(void (*step)(struct syn_secret *syn_secret, int fd), int fd)
{
	int saved_errno = errno;
	LOOKED_UP struct endpoint *endpoint = lookup_begin(fd);

	if (stream_of(endpoint))
		step(stream_syn_secret(stream_of(endpoint)), fd);
	errno = saved_errno;
}

static bool may_share_memory(const struct address *peer)
{
	const struct route *route = rules_match(process_rules(), ROLE_CONNECT, peer, peer);

	return route && route->action == RULE_AUTO && route->via != VIA_VERBS;
}

int connect_with_stamp(int fd, const struct sockaddr *to, socklen_t length)
{
	struct address peer;

	if (directory_is_in_use() && address_from_socket(&peer, to, length) &&
	    may_share_memory(&peer))
		tell_syn_secret(syn_secret_connect, fd);
	return NEXT(connect)(fd, to, length);
}

ssize_t send_with_stamp(struct stream *stream, int fd, struct io *io, int flags)
{
	struct iovec parts[PARTS_AT_ONCE];
	int saved_errno = errno;

	guard_enter();
	ssize_t done = syn_secret_send(stream_syn_secret(stream), fd, io, flags);
	guard_leave();
	/* The rest goes as the program's call would: blocking if that would, until a short send. */
	while (done > 0 && io->left) {
		struct msghdr message = {
			.msg_iov = parts,
			.msg_iovlen = io_describe(io, io->left, parts, ARRAY_SIZE(parts))};
		ssize_t size = NEXT(sendmsg)(fd, &message, flags | MSG_NOSIGNAL);
		struct io offered;

		done += size > 0 ? size : 0;
		if (io_init(&offered, parts, message.msg_iovlen) || size != (ssize_t)offered.left)
			break;
		io_skip(io, offered.left);
	}
	errno = saved_errno;
	return with_errno(done);
}

void stamps_note_option(int fd, int level, int name)
{
	if (level == SOL_SOCKET &&
	    (name == SO_TIMESTAMPING || name == SO_TIMESTAMPING_NEW || name == SO_ZEROCOPY))
		tell_syn_secret(syn_secret_stop, fd);
	if (level == IPPROTO_TCP && name == TCP_SAVE_SYN)
		syn_secret_leave_syns();
}
