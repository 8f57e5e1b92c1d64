/*
 * Getting streams back to TCP, and waiting until they are there. Our thread does the leaving, since
 * the caller may be the child of vfork(), whose descriptors are not the ones that the lease knows.
 */
#include "base/guard.h"
#include "stream/internal.h"
#include "transport/verbs/verbs_lane.h"
#include "wait/descriptor.h"

/* A hand-over waits this long for a writer to resend, or to die, before it takes that on trust. */
#define RESEND_WAIT (200 * MILLISECOND)

/* A lease that the peer is ending can take until that peer's next step, or the network's. */
#define LEAVING_LIMIT (3 * SECOND)

void stream_announce_progress(struct stream *stream)
{
	stream->progress++;
	if (stream->progress_waiters)
		futex_wake_all(&stream->progress);
}

/* Returns early, and true, if the lease is orphaned. */
static bool await(struct stream *stream, bool (*is_over)(const struct stream *stream),
		  uint64_t deadline)
{
	bool is_orphaned;

	stream->progress_waiters++;
	for (;;) {
		uint32_t progress = stream->progress;

		stream_lock(stream);
		is_orphaned = stream_is_orphaned(stream);
		bool is_done = is_orphaned || is_over(stream);
		stream_unlock(stream);
		if (is_done || !clock_until(deadline))
			break;
		futex_wait_until(&stream->progress, progress, deadline);
	}
	stream->progress_waiters--;
	return is_orphaned;
}

static bool has_stopped(const struct stream *stream)
{
	return !stream_machine(stream);
}

void stream_await_stop(struct stream *stream)
{
	await(stream, has_stopped, clock_after(LEAVING_LIMIT));
}

static bool takes_sends(const struct stream *stream)
{
	return !stream->lease || !lease_holds_sends_back(stream->lease);
}

void stream_await_sends(struct stream *stream)
{
	stream_unlock(stream);
	await(stream, takes_sends, clock_after(RESEND_WAIT));
	stream_lock(stream);
	/* The lane may have broken. From here on it is a lack of room like any other. */
	if (!takes_sends(stream))
		lease_note_lack_of_room(stream->lease);
}

static bool has_no_lease(const struct stream *stream)
{
	return stream->stage != STAGE_LANE && !lane_job_is_ending(stream);
}

/* Another thread's request may have come too late for one lease, and then no other begins. */
static bool is_released(const struct stream *stream)
{
	const struct machine *machine = stream_machine(stream);

	return machine ? machine_is_released(machine) : has_no_lease(stream);
}

/* A writer that has stayed silent is waited for once, and not at each fork. */
static bool await_resend(struct stream *stream, uint64_t began)
{
	uint64_t since = stream->fallback.leaving_since;

	return await(stream, has_no_lease, (since && since < began ? since : began) + RESEND_WAIT);
}

static void await_hand_over(struct stream *stream, uint64_t began)
{
	if (stream->stage != STAGE_LANE ||
	    !(await_resend(stream, began) || await(stream, is_released, began + LEAVING_LIMIT)))
		return;
	stand_in_install(stream);
	await(stream, has_no_lease, clock_after(LEAVING_LIMIT));
}

void stream_forsake(struct stream *stream)
{
	stream_lock(stream);
	stream->requests.forsakes = stream->requests.leave != REASON_NONE;
	lane_job_wake(stream);
	stream_unlock(stream);
	await(stream, has_no_lease, clock_after(LEAVING_LIMIT));
}

static void await_no_lease(struct stream *stream, uint64_t began)
{
	stream_lock(stream);
	stream->requests.hands_over |= stream->requests.leave != REASON_NONE;
	stream_unlock(stream);
	await_hand_over(stream, began);
	if (stream->stage == STAGE_LANE && !clock_until(began + LEAVING_LIMIT))
		return;
	stream_forsake(stream);
}

/* Only once it is settled from where the writer resends, since no note can tell that afterwards. */
static int leave_device(void *argument)
{
	struct stream *stream = argument;

	stream_lock(stream);
	const struct machine *machine = stream_machine(stream);
	bool leaves = machine && machine->lane->ops->fabric &&
		      (machine_is_released(machine) || machine->news & LANE_BROKEN);
	if (leaves)
		verbs_lane_leave_device(machine->lane);
	stream_unlock(stream);
	return leaves;
}

static void await_no_device(struct stream *stream, uint64_t began)
{
	await_resend(stream, began);
	if (stream->stage != STAGE_LANE || service_call(leave_device, stream) != true)
		await_no_lease(stream, began);
}

static void ask(struct stream *stream, enum release_term term, enum reason reason)
{
	stream_lock(stream);
	switch (term) {
	case FOR_GOOD:
		stream->fallback.outlasts_connection |= reason != REASON_NO_RULE;
		fallback_for_good(stream, reason);
		break;
	case WHILE_OTHERS_HOLD:
		holders_add(stream, suspects_from_now(), reason);
		break;
	case WHILE_FORK_HOLDS:
		holders_add(stream, suspects_of_fork(), reason);
		break;
	case UNTIL_RESUMED:
		fallback_suspend(stream, reason);
		fallback_leave(stream, reason, true);
		break;
	case UNTIL_IT_PAIRS:
		fallback_drop_lane(stream, reason);
		break;
	case NO_LONGER:
		fallback_resume(stream, reason);
		break;
	case AS_ASKED_BEFORE:
		break;
	}
	stream_unlock(stream);
}

static void await_as(struct stream *stream, enum release_wait wait, uint64_t began)
{
	if (wait == AWAIT_LEAVING)
		await_resend(stream, began);
	else if (wait == AWAIT_HAND_OVER)
		await_hand_over(stream, began);
	else if (wait == AWAIT_NO_LEASE)
		await_no_lease(stream, began);
	else if (wait == AWAIT_NO_DEVICE)
		await_no_device(stream, began);
}

void stream_release(struct stream *stream, enum release_term term, enum release_wait wait,
		    enum reason reason)
{
	ask(stream, term, reason);
	await_as(stream, wait, clock_now());
}

void stream_pin(struct stream *stream, enum reason reason)
{
	bool hands_over = !fallback_still_reads_through_us(reason);

	stream_release(stream, FOR_GOOD, hands_over ? AWAIT_HAND_OVER : AWAIT_NOTHING, reason);
	if (!hands_over && stream->stage == STAGE_LANE)
		await(stream, is_released, clock_after(LEAVING_LIMIT));
}

static bool is_chosen(struct stream *stream, int fd, enum stream_choice choice)
{
	if (choice == STREAMS_INHERITED)
		return (stream->is_in_spawn_action || sys_fcntl(fd, F_GETFD, 0) == 0) &&
		       stream_may_be_behind(stream, fd);
	if (choice == STREAMS_ALL || choice == STREAMS_WITH_LANES)
		return choice == STREAMS_ALL || stream_has_lane(stream);
	stream_lock(stream);

	const struct lane *lane = lane_job_lane(stream);
	bool is =
		choice == STREAMS_ON_VERBS ? lane && lane->ops->fabric : lane_job_is_ending(stream);

	stream_unlock(stream);
	return is;
}

static void release_each(enum stream_choice choice, enum release_term term, enum release_wait wait,
			 enum reason reason)
{
	uint64_t began = clock_now();

	for (int fd = 0; (fd = descriptor_next(fd, NULL)) >= 0; fd++) {
		struct endpoint *endpoint = descriptor_get(fd);
		struct stream *stream = stream_of(endpoint);

		if (stream && is_chosen(stream, fd, choice)) {
			ask(stream, term, reason);
			await_as(stream, wait, began);
		}
		if (endpoint)
			endpoint_put(endpoint);
	}
}

/* All are asked before any is waited for, so that they leave side by side. */
void streams_release(enum stream_choice choice, enum release_term term, enum release_wait wait,
		     enum reason reason)
{
	int saved_errno = errno;

	guard_enter();
	if (term != AS_ASKED_BEFORE)
		release_each(choice, term, AWAIT_NOTHING, reason);
	if (wait != AWAIT_NOTHING)
		release_each(choice, AS_ASKED_BEFORE, wait, reason);
	guard_leave();
	errno = saved_errno;
}
