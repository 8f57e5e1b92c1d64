#include "libc/release.h"

#include "base/clock.h"
#include "base/fork.h"
#include "base/guard.h"
#include "core/process.h"
#include "core/status/ledger.h"
#include "direct/direct.h"
#include "peer/spare.h"
#include "stream/stream.h"
#include "wait/descriptor.h"
#include "wait/epoll.h"
#include "wait/service.h"

#define STOP_LIMIT (4 * SECOND)
/*
 * A lease that the peer is ending can take until that peer's next step, or the network's. A spawn
 * goes on without: this process stays, and finishes the lease as soon as it can.
 */
#define SPAWN_LIMIT (2 * SECOND)

/* What to do with which streams. Either step may be NULL. */
struct release {
	bool (*chooses)(struct stream *stream, int fd);
	void (*ask)(struct stream *stream, enum reason reason);
	void (*await)(struct stream *stream, uint64_t deadline);
	enum reason reason;
	uint64_t patience; /* 0 for no limit */
};

/* Returns whether any was chosen. */
static bool for_chosen(const struct release *release, bool awaits)
{
	uint64_t deadline = clock_after(release->patience ? release->patience : FOREVER);
	bool any = false;

	for (int fd = descriptor_next(0, NULL); fd >= 0; fd = descriptor_next(fd + 1, NULL)) {
		struct endpoint *endpoint = descriptor_get(fd);
		struct stream *stream = stream_of(endpoint);

		if (stream && release->chooses(stream, fd)) {
			if (awaits)
				release->await(stream, deadline);
			else
				release->ask(stream, release->reason);
			any = true;
		}
		if (endpoint)
			endpoint_put(endpoint);
	}
	return any;
}

/* All are asked before any is waited for, so that they leave side by side. */
static void carry_out(const struct release *release)
{
	int saved_errno = errno;

	guard_enter();
	if ((!release->ask || for_chosen(release, false)) && release->await)
		for_chosen(release, true);
	guard_leave();
	errno = saved_errno;
}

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

static void stop_service(void)
{
	drop_spares();
	guard_enter();
	service_stop(clock_after(STOP_LIMIT));
	guard_leave();
}

void release_for_spawn(void)
{
	carry_out(&(struct release){is_inherited, stream_expect_heirs, stream_await_hand_over,
				    REASON_EXEC, SPAWN_LIMIT});
}

void release_for_exec(void)
{
	carry_out(&(struct release){has_lane, stream_suspend_for_exec, NULL, REASON_EXEC, 0});
	carry_out(&(struct release){is_inherited, stream_expect_heirs, stream_await_hand_over,
				    REASON_EXEC, 0});
	carry_out(&(struct release){has_lane, NULL, stream_await_tcp, REASON_NONE, 0});
}

void release_undo_exec(void)
{
	carry_out(&(struct release){is_any, stream_resume, NULL, REASON_EXEC, 0});
}

void release_lanes(enum reason reason)
{
	carry_out(&(struct release){has_lane, stream_drop_lane, stream_await_hand_over, reason, 0});
	drop_spares();
}

void release_streams(enum reason reason)
{
	carry_out(&(struct release){is_any, stream_request_pin, stream_await_hand_over, reason, 0});
}

void release_verbs_lanes(void)
{
	if (fork_memory_is_borrowed())
		return;
	carry_out(&(struct release){has_verbs_lane, stream_drop_lane, NULL, REASON_CREDENTIALS, 0});
	/* A booking that is ending may have let go of its lane, and not yet of the device. */
	carry_out(&(struct release){has_lane, NULL, stream_await_tcp, REASON_NONE, 0});
	drop_spares();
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
