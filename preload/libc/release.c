#include "libc/release.h"

#include "base/clock.h"
#include "base/fork.h"
#include "base/guard.h"
#include "core/process.h"
#include "core/status/ledger.h"
#include "direct/direct.h"
#include "stream/stream.h"
#include "wait/descriptor.h"
#include "wait/epoll.h"
#include "wait/service.h"

#define STOP_LIMIT (4 * SECOND)

typedef bool chooser(struct stream *stream, int fd);

/* Returns whether any was chosen. */
static bool for_chosen(chooser *chooses, void (*act)(struct stream *stream, enum reason reason),
		       enum reason reason)
{
	bool any = false;

	for (int fd = descriptor_next(0, NULL); fd >= 0; fd = descriptor_next(fd + 1, NULL)) {
		struct endpoint *endpoint = descriptor_get(fd);

		if (stream_of(endpoint) && chooses(stream_of(endpoint), fd)) {
			act(stream_of(endpoint), reason);
			any = true;
		}
		if (endpoint)
			endpoint_put(endpoint);
	}
	return any;
}

/* All are asked before any is waited for, so that their peers answer side by side. */
static void release(chooser *chooses, enum reason reason)
{
	int saved_errno = errno;

	guard_enter();
	if (for_chosen(chooses, stream_request_pin, reason))
		for_chosen(chooses, stream_pin, reason);
	guard_leave();
	errno = saved_errno;
}

static bool is_inherited(struct stream *stream, int fd)
{
	return sys_fcntl(fd, F_GETFD, 0) == 0 && stream_may_be_behind(stream, fd);
}

static bool has_lane(struct stream *stream, int fd)
{
	(void)fd;
	return stream_has_lane(stream);
}

static bool has_verbs_lane(struct stream *stream, int fd)
{
	(void)fd;
	return stream_has_verbs_lane(stream);
}

static bool is_any(struct stream *stream, int fd)
{
	(void)stream;
	(void)fd;
	return true;
}

static void stop_service(void)
{
	guard_enter();
	service_stop(clock_after(STOP_LIMIT));
	guard_leave();
}

void release_inherited(void)
{
	release(is_inherited, REASON_EXEC);
}

void release_lanes(enum reason reason)
{
	release(has_lane, reason);
}

void release_streams(enum reason reason)
{
	release(is_any, reason);
}

void release_verbs_lanes(void)
{
	if (fork_memory_is_borrowed())
		return;
	release(has_verbs_lane, REASON_CREDENTIALS);
	direct_pause_verbs_listeners();
	/* If nothing else needs the thread, it takes the devices with it. */
	guard_enter();
	if (service_is_idle())
		stop_service();
	guard_leave();
}

void release_everything(enum reason reason)
{
	if (fork_memory_is_borrowed())
		return;
	release_lanes(reason);
	direct_pause_listeners();
	stop_service();
}

static void forget_plain(struct endpoint *endpoint, int fd)
{
	if (!endpoint->managed && !epoll_set_has_lanes(fd))
		descriptor_remove(fd);
}

void release_for_good(enum reason reason)
{
	if (process_is_released() || fork_memory_is_borrowed())
		return;
	process_mark_released();
	release_streams(reason);
	direct_pause_listeners();
	stop_service();
}

void release_and_forget(enum reason reason)
{
	static _Atomic bool is_done;

	/* An earlier seccomp filter may forbid even the calls that this takes. */
	if (is_done || fork_memory_is_borrowed())
		return;
	is_done = true;
	release_for_good(reason);
	guard_enter();
	descriptor_visit(forget_plain);
	ledger_report();
	ledger_restrict();
	guard_leave();
}
