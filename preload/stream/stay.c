/*
 * Why a stream is on TCP, and getting it there. A cause lasts for good, until it is lifted, or
 * while other processes hold the socket. Our thread does the leaving, since the caller may be the
 * child of vfork(), whose descriptors are not the ones that the lease knows.
 */
#include "stream/internal.h"
#include "stream/remainder.h"
#include "stream/share.h"

/* Heirs are looked for again after this part of the time that they have had the socket. */
#define HEIRS_SHARE 4
#define SHORTEST_HEIRS_PAUSE (2 * MILLISECOND)
#define LONGEST_HEIRS_PAUSE (2 * SECOND)

_Static_assert(REASON_COUNT <= 64, "a suspension is a bit");

enum manner {
	QUIETLY,
	HANDING_OVER,
	FORSAKING,
};

enum reason stay_reason(const struct stream *stream)
{
	const struct stay *stay = &stream->stay;

	if (stay->for_good || stay->heirs_reason)
		return stay->for_good ? stay->for_good : stay->heirs_reason;
	return stay->suspensions ? (enum reason)__builtin_ctzll(stay->suspensions) : REASON_NONE;
}

void stay_show(struct stream *stream)
{
	enum reason reason = stay_reason(stream);

	if (stream->stage == STAGE_NEW || stream_machine(stream))
		return;
	/* Attempts may follow one another, and must not hide why they fail. */
	if (!reason)
		reason = stream->stage == STAGE_PAIRING && !stream->schedule.failing_since
				 ? REASON_PAIRING
				 : stream->stay.setback;
	stream->record->path = PATH_TCP;
	stream->record->option = (uint8_t)stream->tcp_only_option;
	stream->record->reason = (uint8_t)route_reason_to_show(stream, reason);
}

/* The wishes last until the lease has gone. */
static void ask_to_leave(struct stream *stream, enum reason reason, enum manner manner)
{
	struct wishes *wishes = &stream->wishes;

	if (stream->lease) {
		wishes->leave = wishes->leave ? wishes->leave : reason;
		wishes->hands_over |= manner >= HANDING_OVER;
		wishes->forsakes |= manner >= FORSAKING;
		lease_unsettle(stream->lease);
	} else if (manner >= HANDING_OVER && stay_reason(stream)) {
		share_pin(stream);
	}
	booking_wake(stream);
	stay_show(stream);
}

void stay_for_good(struct stream *stream, enum reason reason)
{
	if (!stream->stay.for_good)
		stream->stay.for_good = reason;
	if (!stream->booking)
		stream->stage = STAGE_PINNED;
	ask_to_leave(stream, reason, FORSAKING);
}

void stay_for_heirs(struct stream *stream, const struct heirs *heirs, enum reason reason)
{
	struct stay *stay = &stream->stay;

	if (!stay->heirs_reason) {
		stay->heirs = *heirs;
		stay->heirs_reason = reason;
	}
	heirs_merge(&stay->heirs, heirs);
	share_count_as_heirs(stream, &stay->heirs);
	schedule_pause(stream, SHORTEST_HEIRS_PAUSE);
	ask_to_leave(stream, reason, HANDING_OVER);
}

void stay_look_for_heirs(struct stream *stream)
{
	struct stay *stay = &stream->stay;
	const struct heirs heirs = stay->heirs;
	uint64_t inode = stream_inode(stream);

	if (!stay->heirs_reason)
		return;
	stream_unlock(stream);
	bool may_hold = heirs_may_hold(&heirs, inode);
	stream_lock(stream);
	if (may_hold || stay->heirs.latest != heirs.latest) {
		uint64_t pause = (clock_now() - stay->heirs.latest) / HEIRS_SHARE;

		schedule_pause(stream, size_min(SHORTEST_HEIRS_PAUSE + pause, LONGEST_HEIRS_PAUSE));
		return;
	}
	stay->heirs_reason = REASON_NONE;
	stream->leg.sent_is_stale = stream->leg.received_is_stale = true;
	share_release(stream);
}

void stream_request_pin(struct stream *stream, enum reason reason)
{
	stream_use(stream);
	stream_lock(stream);
	stream->stay.outlasts_connection |= reason != REASON_NO_RULE;
	stay_for_good(stream, reason);
	stream_unlock(stream);
}

void stream_expect_heirs(struct stream *stream, enum reason reason)
{
	const struct heirs heirs = heirs_from_now();

	stream_use(stream);
	stream_lock(stream);
	stay_for_heirs(stream, &heirs, reason);
	stream_unlock(stream);
}

static void suspend(struct stream *stream, enum reason reason, enum manner manner)
{
	stream->stay.suspensions |= UINT64_C(1) << reason;
	ask_to_leave(stream, reason, stream->lease ? manner : QUIETLY);
}

void stay_suspend(struct stream *stream, enum reason reason)
{
	suspend(stream, reason, QUIETLY);
}

void stay_resume(struct stream *stream, enum reason reason)
{
	if (!(stream->stay.suspensions & UINT64_C(1) << reason))
		return;
	stream->stay.suspensions &= ~(UINT64_C(1) << reason);
	schedule_pause(stream, 0);
	booking_wake(stream);
	stay_show(stream);
}

void stay_drop_lane(struct stream *stream, enum reason reason)
{
	booking_end_soon(stream, reason);
	if (stream->lease)
		ask_to_leave(stream, reason, FORSAKING);
}

void stream_suspend_for_exec(struct stream *stream, enum reason reason)
{
	stream_lock(stream);
	suspend(stream, reason, FORSAKING);
	stream_unlock(stream);
}

void stream_resume(struct stream *stream, enum reason reason)
{
	stream_lock(stream);
	stay_resume(stream, reason);
	stream_unlock(stream);
}

void stream_drop_lane(struct stream *stream, enum reason reason)
{
	stream_lock(stream);
	stay_drop_lane(stream, reason);
	stream_unlock(stream);
}

void stay_announce_progress(struct stream *stream)
{
	stream->progress++;
	if (stream->progress_waiters)
		futex_wake_all(&stream->progress);
}

static void await(struct stream *stream, bool (*is_over)(const struct stream *stream),
		  uint64_t deadline)
{
	stream->progress_waiters++;
	for (;;) {
		uint32_t progress = stream->progress;

		stream_lock(stream);
		const struct machine *machine = stream_machine(stream);
		bool is_done = (machine && machine_is_stranded(machine)) || is_over(stream);
		stream_unlock(stream);
		if (is_done || !clock_until(deadline))
			break;
		futex_wait_until(&stream->progress, progress, deadline);
	}
	stream->progress_waiters--;
}

static bool has_stopped(const struct stream *stream)
{
	return !stream_machine(stream);
}

void stay_await_stop(struct stream *stream, uint64_t deadline)
{
	await(stream, has_stopped, deadline);
}

static bool is_on_tcp(const struct stream *stream)
{
	const struct machine *machine = stream_machine(stream);

	if (booking_is_ending(stream))
		return false;
	if (machine && !stream->wishes.forsakes)
		return !stream->wishes.hands_over || machine_is_released(machine);
	return stream->stage != STAGE_LANE;
}

void stream_await_tcp(struct stream *stream, uint64_t deadline)
{
	await(stream, is_on_tcp, deadline);
}

void stream_await_hand_over(struct stream *stream, uint64_t deadline)
{
	stream_await_tcp(stream, deadline);
	if (remainder_replace_leg(stream))
		stream_await_tcp(stream, deadline);
}

/* For these, the program goes on reading through us, and needs its socket to stay a TCP socket. */
static bool can_keep_remainder_on_lane(enum reason reason)
{
	return reason == REASON_URGENT_DATA || reason == REASON_SOCKET_OPTION ||
	       reason == REASON_FOREIGN_EPOLL;
}

void stream_pin(struct stream *stream, enum reason reason)
{
	stream_request_pin(stream, reason);
	if (stream->stage != STAGE_LANE)
		return;
	if (can_keep_remainder_on_lane(reason))
		stream_await_tcp(stream, FOREVER);
	else
		stream_await_hand_over(stream, FOREVER);
}
