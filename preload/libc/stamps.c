#include "libc/stamps.h"

#include <netinet/tcp.h>

#include "core/directory.h"
#include "core/next.h"
#include "core/process.h"
#include "peer/syn_secret.h"
#include "stream/lookup.h"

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

/* As the program's own call would have: blocking if that would, and stopping at a short send. */
static size_t send_rest(int fd, struct io *io, int flags)
{
	struct iovec parts[PARTS_AT_ONCE];
	size_t done = 0;

	while (io->left) {
		struct msghdr message = {
			.msg_iov = parts,
			.msg_iovlen = io_describe(io, io->left, parts, ARRAY_SIZE(parts))};
		size_t wanted = 0;

		for (size_t i = 0; i < (size_t)message.msg_iovlen; i++)
			wanted += parts[i].iov_len;
		ssize_t size = NEXT(sendmsg)(fd, &message, flags | MSG_NOSIGNAL);
		if (size > 0)
			done += (size_t)size;
		if (size < 0 || (size_t)size < wanted)
			break;
		io_skip(io, wanted);
	}
	return done;
}

bool send_with_stamp(int fd, struct carry *carry)
{
	struct syn_secret *syn_secret = stream_syn_secret(carry->plain);
	const struct msghdr *message = carry->message;
	int saved_errno = errno;
	struct io io;

	if (likely(!syn_secret_wants_send(syn_secret)))
		return false;
	if (!message) {
		carry_end(carry, 0);
		carry->plain = NULL;
		return true;
	}
	if (message->msg_controllen || io_init(&io, message->msg_iov, message->msg_iovlen))
		return false;
	guard_enter();
	ssize_t size = syn_secret_send(syn_secret, fd, &io, carry->flags);
	guard_leave();
	if (!size)
		return false;
	if (size > 0)
		size += (ssize_t)send_rest(fd, &io, carry->flags);
	errno = saved_errno;
	carry->result = carry_end(carry, with_errno(size));
	return true;
}

bool error_queue_is_ours(struct endpoint *endpoint, int fd)
{
	return stream_of(endpoint) &&
	       syn_secret_clear_errors(stream_syn_secret(stream_of(endpoint)), fd);
}

void stamps_note_option(int fd, int level, int name)
{
	if (level == SOL_SOCKET &&
	    (name == SO_TIMESTAMPING || name == SO_TIMESTAMPING_NEW || name == SO_ZEROCOPY))
		tell_syn_secret(syn_secret_stop, fd);
	if (level == IPPROTO_TCP && name == TCP_SAVE_SYN)
		syn_secret_leave_syns();
}
