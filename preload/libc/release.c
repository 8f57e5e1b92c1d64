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
	streams_release(STREAMS_INHERITED, WHILE_OTHERS_HOLD, AWAIT_HAND_OVER, REASON_EXEC);
}

void release_for_exec(void)
{
	streams_release(STREAMS_INHERITED, WHILE_OTHERS_HOLD, AWAIT_NOTHING, REASON_EXEC);
	streams_release(STREAMS_WITH_LANES, UNTIL_RESUMED, AWAIT_HAND_OVER, REASON_EXEC);
}

void release_undo_exec(void)
{
	streams_release(STREAMS_ALL, NO_LONGER, AWAIT_NOTHING, REASON_EXEC);
}

void release_lanes(enum reason reason)
{
	streams_release(STREAMS_WITH_LANES, UNTIL_IT_PAIRS, AWAIT_LEAVING, reason);
	drop_spares();
}

void release_streams(enum reason reason)
{
	streams_release(STREAMS_ALL, FOR_GOOD, AWAIT_NO_LEASE, reason);
}

void release_verbs_lanes(void)
{
	if (fork_memory_is_borrowed())
		return;
	streams_release(STREAMS_ON_VERBS, UNTIL_IT_PAIRS, AWAIT_NOTHING, REASON_CREDENTIALS);
	/* A job that is ending may have let go of its lane, and not yet of the device. */
	streams_release(STREAMS_DROPPING_LANES, AS_ASKED_BEFORE, AWAIT_NO_DEVICE, REASON_NONE);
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
		streams_release(STREAMS_WITH_LANES, UNTIL_IT_PAIRS, AWAIT_NO_LEASE, reason);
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
