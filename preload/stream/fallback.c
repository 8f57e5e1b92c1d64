/*
 * Why a stream is on TCP, and getting it there. A cause lasts for good, until it is lifted, or
 * while other processes hold the socket. Our thread does the leaving, since the caller may be the
 * child of vfork(), whose descriptors are not the ones that the lease knows.
 */
#include "base/guard.h"
#include "stream/internal.h"
#include "wait/descriptor.h"

/* A hand-over waits this long for a writer to resend, or to die, before it takes that on trust. */
#define RESEND_WAIT (200 * MILLISECOND)

/* A lease that the peer is ending can take until that peer's next step, or the network's. */
#define LEAVING_LIMIT (3 * SECOND)

_Static_assert(REASON_COUNT <= 64, "a suspension is a bit");

static enum reason first_suspension(const struct fallback *fallback)
{
	return fallback->suspensions ? (enum reason)__builtin_ctzll(fallback->suspensions)
				     : REASON_NONE;
}

enum reason fallback_reason(const struct stream *stream)
{
	const struct fallback *fallback = &stream->fallback;

	if (fallback->for_good || stream->holders.reason)
		return fallback->for_good ? fallback->for_good : stream->holders.reason;
	return first_suspension(fallback);
}

void fallback_show(struct stream *stream)
{
	enum reason reason = fallback_reason(stream);

	if (stream->stage == STAGE_NEW || stream_machine(stream))
		return;
	/* A fork before it is busy, or a shutdown after other obstacles, is not why it is on TCP.
	 */
	if ((reason == REASON_SHARED && !stream->holders.were_sought &&
	     !stream->schedule.had_lane) ||
	    (reason == REASON_SHUT_DOWN &&
	     (stream->schedule.failing_since || stream->fallback.suspensions)))
		reason = first_suspension(&stream->fallback);
	/* Attempts may follow one another, and must not hide why they fail. */
	if (!reason)
		reason = stream->stage == STAGE_PAIRING && !stream->schedule.failing_since
				 ? REASON_PAIRING
				 : stream->fallback.setback;
	if (reason == REASON_SHUT_DOWN && stream->record->reason == REASON_NO_READER)
		return;
	stream->record->path = PATH_TCP;
	bool has_threshold = stream->route && stream->route->after != RULE_UNSET;
	stream->record->option = has_threshold && reason != REASON_SOCKET_OPTION
					 ? OPTION_AFTER
					 : (uint8_t)stream->tcp_only_option;
	stream->record->reason = (uint8_t)route_reason_to_show(stream, reason);
}

/* The requests last until the lease has gone. */
void fallback_leave(struct stream *stream, enum reason reason, bool hands_over)
{
	struct requests *requests = &stream->requests;

	if (stream->lease) {
		requests->leave = requests->leave ? requests->leave : reason;
		requests->hands_over |= hands_over;
		lease_unsettle(stream->lease);
	}
	lane_job_wake(stream);
	fallback_show(stream);
}

/* For these, the program goes on reading through us, and so can read what the lane still has. */
static bool still_reads_through_us(enum reason reason)
{
	return reason == REASON_URGENT_DATA || reason == REASON_SOCKET_OPTION ||
	       reason == REASON_FOREIGN_EPOLL;
}

void fallback_for_good(struct stream *stream, enum reason reason)
{
	if (!stream->fallback.for_good)
		stream->fallback.for_good = reason;
	if (!stream->lane_job)
		stream->stage = STAGE_PINNED;
	fallback_leave(stream, reason, !still_reads_through_us(reason));
}

void fallback_suspend(struct stream *stream, enum reason reason)
{
	stream->fallback.suspensions |= UINT64_C(1) << reason;
	fallback_leave(stream, reason, false);
}

void fallback_resume(struct stream *stream, enum reason reason)
{
	if (!(stream->fallback.suspensions & UINT64_C(1) << reason))
		return;
	stream->fallback.suspensions &= ~(UINT64_C(1) << reason);
	schedule_pause(stream, 0);
	lane_job_wake(stream);
	fallback_show(stream);
}

void fallback_drop_lane(struct stream *stream, enum reason reason)
{
	lane_job_end_soon(stream, reason);
	fallback_leave(stream, reason, false);
}

void stream_request_pin(struct stream *stream, enum reason reason)
{
	stream_lock(stream);
	stream->fallback.outlasts_connection |= reason != REASON_NO_RULE;
	fallback_for_good(stream, reason);
	stream_unlock(stream);
}

void stream_expect_holders(struct stream *stream, enum reason reason)
{
	const struct suspects suspects = suspects_from_now();

	stream_lock(stream);
	holders_add(stream, &suspects, reason);
	stream_unlock(stream);
}

void stream_suspend(struct stream *stream, enum reason reason)
{
	stream_lock(stream);
	fallback_suspend(stream, reason);
	fallback_leave(stream, reason, true);
	stream_unlock(stream);
}

void stream_resume(struct stream *stream, enum reason reason)
{
	stream_lock(stream);
	fallback_resume(stream, reason);
	stream_unlock(stream);
}

void stream_drop_lane(struct stream *stream, enum reason reason)
{
	stream_lock(stream);
	fallback_drop_lane(stream, reason);
	stream_unlock(stream);
}

void fallback_announce_progress(struct stream *stream)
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

void fallback_await_stop(struct stream *stream)
{
	await(stream, has_stopped, clock_after(LEAVING_LIMIT));
}

static bool takes_sends(const struct stream *stream)
{
	return !stream->lease || !lease_holds_sends_back(stream->lease);
}

void fallback_await_sends(struct stream *stream)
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

void stream_await_leaving(struct stream *stream, uint64_t began)
{
	await_resend(stream, began);
}

void stream_await_hand_over(struct stream *stream, uint64_t began)
{
	if (stream->stage != STAGE_LANE ||
	    !(await_resend(stream, began) || await(stream, is_released, began + LEAVING_LIMIT)))
		return;
	stand_in_install(stream);
	await(stream, has_no_lease, clock_after(LEAVING_LIMIT));
}

void fallback_forsake(struct stream *stream)
{
	stream_lock(stream);
	stream->requests.forsakes = stream->requests.leave != REASON_NONE;
	lane_job_wake(stream);
	stream_unlock(stream);
	await(stream, has_no_lease, clock_after(LEAVING_LIMIT));
}

void stream_await_no_lease(struct stream *stream, uint64_t began)
{
	stream_lock(stream);
	stream->requests.hands_over |= stream->requests.leave != REASON_NONE;
	stream_unlock(stream);
	stream_await_hand_over(stream, began);
	if (stream->stage == STAGE_LANE && !clock_until(began + LEAVING_LIMIT))
		return;
	fallback_forsake(stream);
}

void stream_pin(struct stream *stream, enum reason reason)
{
	stream_request_pin(stream, reason);
	if (!still_reads_through_us(reason))
		stream_await_hand_over(stream, clock_now());
	else if (stream->stage == STAGE_LANE)
		await(stream, is_released, clock_after(LEAVING_LIMIT));
}

/* All are asked before any is waited for, so that they leave side by side. */
void streams_release(bool (*chooses)(struct stream *stream, int fd),
		     void (*ask)(struct stream *stream, enum reason reason),
		     void (*await_one)(struct stream *stream, uint64_t began), enum reason reason)
{
	int saved_errno = errno;
	uint64_t began = 0;

	guard_enter();
	for (int awaits = !ask; awaits <= !!await_one; awaits++) {
		for (int fd = 0; (fd = descriptor_next(fd, NULL)) >= 0; fd++) {
			struct endpoint *endpoint = descriptor_get(fd);
			struct stream *stream = stream_of(endpoint);
			bool is_chosen = stream && chooses(stream, fd);

			if (is_chosen && awaits)
				await_one(stream, began = began ? began : clock_now());
			else if (is_chosen)
				ask(stream, reason);
			if (endpoint)
				endpoint_put(endpoint);
		}
	}
	guard_leave();
	errno = saved_errno;
}
