/* TCP_INQ: each recvmsg() tells how many bytes are left, which spares a read that finds none. */
#include <limits.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include "stream/internal.h"

static enum hint_state ask_kernel(int fd)
{
	return sys_get_int_option(fd, IPPROTO_TCP, TCP_INQ) > 0 ? HINT_WANTED : HINT_UNWANTED;
}

void stream_load_hint_wish(struct stream *stream, int fd)
{
	stream->hint_state = ask_kernel(fd);
}

/* The first recvmsg() on a lane asks, since the option may have come from a listener. */
static bool wants_hint(struct stream *stream, int fd)
{
	enum hint_state unknown = HINT_UNKNOWN;

	if (stream->hint_state == HINT_UNKNOWN)
		atomic_compare_exchange_strong(&stream->hint_state, &unknown, ask_kernel(fd));
	return stream->hint_state == HINT_WANTED;
}

/* The peer's end counts as a byte, so that the program reads once more and finds it. */
static int count_left(struct stream *stream, int fd)
{
	size_t unread = stream_unread(stream, fd);
	struct readiness ready = {0};

	stream_poll(&stream->endpoint, POLLIN | POLLRDHUP, false, &ready);
	return (int)size_min(unread + !!(ready.events & POLLRDHUP), INT_MAX);
}

void stream_add_hint(struct stream *stream, int fd, struct msghdr *message, size_t room)
{
	const struct cmsghdr header = {.cmsg_len = size_min(CMSG_LEN(sizeof(int)), room),
				       .cmsg_level = IPPROTO_TCP,
				       .cmsg_type = TCP_CM_INQ};
	char *control = message->msg_control;

	if (!wants_hint(stream, fd))
		return;
	if (!control || room < CMSG_LEN(sizeof(int)))
		message->msg_flags |= MSG_CTRUNC;
	if (!control || room < CMSG_LEN(0))
		return;
	int left = count_left(stream, fd);
	memcpy(control, &header, sizeof(header));
	memcpy(control + CMSG_LEN(0), &left, header.cmsg_len - CMSG_LEN(0));
	message->msg_controllen = size_min(CMSG_SPACE(sizeof(int)), room);
}
