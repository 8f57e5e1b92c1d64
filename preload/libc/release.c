#include "libc/release.h"

#include "base/clock.h"
#include "base/fork.h"
#include "base/guard.h"
#include "core/process.h"
#include "core/status/table.h"
#include "direct/direct.h"
#include "peer/spare.h"
#include "stream/stream.h"
#include "wait/descriptor.h"
#include "wait/epoll.h"
#include "wait/service.h"

#define STOP_LIMIT (4 * SECOND)
#define STOP_ROUND (10 * MILLISECOND)

static bool is_inherited(struct stream *stream, int fd)
{
	return (stream_is_in_spawn_action(stream) || sys_fcntl(fd, F_GETFD, 0) == 0) &&
	       stream_may_be_behind(stream, fd);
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

static bool is_dropping_lane(struct stream *stream, int fd)
{
	(void)fd;
	return stream_is_dropping_lane(stream);
}

static bool is_any(struct stream *stream, int fd)
{
	(void)stream;
	(void)fd;
	return true;
}

static void drop_spares(void)
{
	/* They stay the parent's, and the child may have replaced what wakes our thread. */
	if (fork_memory_is_borrowed())
		return;
	guard_enter();
	spares_drop();
	guard_leave();
}

static bool stop_service(uint64_t limit)
{
	drop_spares();
	guard_enter();
	bool has_gone = service_stop(clock_after(limit));
	guard_leave();
	return has_gone;
}

void release_for_spawn(void)
{
	streams_release(is_inherited, stream_expect_holders, stream_await_hand_over, REASON_EXEC);
}

void release_for_exec(void)
{
	streams_release(is_inherited, stream_expect_holders, NULL, REASON_EXEC);
	streams_release(has_lane, stream_suspend, stream_await_hand_over, REASON_EXEC);
}

void release_undo_exec(void)
{
	streams_release(is_any, stream_resume, NULL, REASON_EXEC);
}

void release_lanes(enum reason reason)
{
	streams_release(has_lane, stream_drop_lane, stream_await_leaving, reason);
	drop_spares();
}

void release_streams(enum reason reason)
{
	streams_release(is_any, stream_request_pin, stream_await_no_lease, reason);
}

void release_verbs_lanes(void)
{
	if (fork_memory_is_borrowed())
		return;
	streams_release(has_verbs_lane, stream_drop_lane, NULL, REASON_CREDENTIALS);
	/* A job that is ending may have let go of its lane, and not yet of the device. */
	streams_release(is_dropping_lane, NULL, stream_await_no_lease, REASON_NONE);
	drop_spares();
	direct_pause_verbs_listeners();
	/* If nothing else needs the thread, it takes the devices with it. */
	guard_enter();
	if (service_is_idle())
		stop_service(STOP_LIMIT);
	guard_leave();
}

void release_everything(enum reason reason)
{
	if (fork_memory_is_borrowed())
		return;
	uint64_t deadline = clock_after(STOP_LIMIT);

	/* Another thread may begin a pairing or leave a spare behind us, which holds ours. */
	do {
		streams_release(has_lane, stream_drop_lane, stream_await_no_lease, reason);
		direct_pause_listeners();
	} while (!stop_service(STOP_ROUND) && clock_until(deadline));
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
	stop_service(STOP_LIMIT);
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
	status_report();
	status_restrict();
	guard_leave();
}
