#include "stream/lookup.h"

#include "base/fork.h"
#include "stream/internal.h"

static struct endpoint *enter_and_get(int fd)
{
	if (likely(!descriptor_peek(fd)))
		return NULL;
	guard_enter();
	struct endpoint *endpoint = descriptor_get(fd);
	if (!endpoint)
		guard_leave();
	return endpoint;
}

__attribute__((noinline)) static void share_with_borrower(int fd)
{
	int saved_errno = errno;
	LOOKED_UP struct endpoint *endpoint = enter_and_get(fd);
	struct stream *stream = stream_of(endpoint);

	if (stream && stream_may_be_behind(stream, fd))
		stream_release(stream, WHILE_OTHERS_HOLD, AWAIT_HAND_OVER, REASON_EXEC);
	errno = saved_errno;
}

bool lookup_is_for_kernel(int fd)
{
	if (likely(!fork_memory_was_borrowed()))
		return false;
	share_with_borrower(fd);
	return true;
}

struct endpoint *lookup_begin(int fd)
{
	return descriptor_peek(fd) && !lookup_is_for_kernel(fd) ? enter_and_get(fd) : NULL;
}

void lookup_end(struct endpoint *const *endpoint)
{
	if (!*endpoint)
		return;

	int saved_errno = errno;
	endpoint_put(*endpoint);
	guard_leave();
	errno = saved_errno;
}

static void pin(int fd, enum reason reason, enum tcp_only_option option)
{
	int saved_errno = errno;
	LOOKED_UP struct endpoint *endpoint = enter_and_get(fd);
	struct stream *stream = stream_of(endpoint);

	if (stream && (!fork_memory_was_borrowed() || stream_may_be_behind(stream, fd))) {
		stream_note_tcp_only_option(stream, option);
		stream_pin(stream, reason);
	}
	errno = saved_errno;
}

void pin_descriptor(int fd, enum reason reason)
{
	int saved_errno = errno;

	pin(fd, reason, OPTION_NONE);
	if (reason == REASON_PASSED)
		passing_announce(fd);
	errno = saved_errno;
}

void pin_for_option(int fd, enum tcp_only_option option)
{
	pin(fd, REASON_SOCKET_OPTION, option);
}
