/*
 * When a stream seeks a lane. It does so only at the end of a call that moved bytes, so an idle
 * connection costs nothing. The two ends cannot talk until they have paired, so after a failure
 * each picks moments that the other will pick too: powers of four of the byte count, and whole
 * periods of the wall clock.
 */
#include "base/fork.h"
#include "base/guard.h"
#include "stream/internal.h"

#define CALL_COUNT_LIMIT (1U << 31)

/* The period is a part of the time since the failures began. A peer that once paired is worth more.
 */
static const struct {
	unsigned share;
	uint64_t longest;
} periods[] = {
	[false] = {2, LONGEST_PERIOD},
	[true] = {16, LONGEST_PERIOD_AFTER_LANE},
};

static uint64_t bytes_moved(const struct stream *stream)
{
	return stream->leg.sent + stream->leg.received;
}

static void set(struct schedule *schedule, uint64_t bytes, uint32_t calls, uint64_t time)
{
	atomic_store_explicit(&schedule->at_bytes, bytes, memory_order_relaxed);
	atomic_store_explicit(&schedule->at_calls, calls, memory_order_relaxed);
	atomic_store_explicit(&schedule->at_time, time, memory_order_relaxed);
}

void schedule_pause(struct stream *stream, uint64_t duration)
{
	atomic_store_explicit(&stream->schedule.not_before, duration ? clock_after(duration) : 0,
			      memory_order_relaxed);
}

bool schedule_is_paused(const struct stream *stream)
{
	uint64_t until = atomic_load_explicit(&stream->schedule.not_before, memory_order_relaxed);

	return stream->schedule.calls < stream->schedule.not_before_calls ||
	       (until && clock_until(until));
}

void schedule_first_attempt(struct stream *stream)
{
	bool by_default = stream->route->after == RULE_UNSET;

	set(&stream->schedule, by_default ? BUSY_BYTES : stream->route->after,
	    by_default ? BUSY_CALLS : UINT32_MAX, FOREVER);
	uint64_t now = by_default ? clock_now() : 0;
	atomic_store_explicit(&stream->schedule.not_before, by_default ? now + BUSY_AGE : 0,
			      memory_order_relaxed);
	stream->schedule.young_until = by_default ? now + YOUTH : 0;
	stream->schedule.counted_since = now;
}

bool schedule_is_young(const struct stream *stream)
{
	return clock_until(stream->schedule.young_until);
}

void schedule_hurry(struct stream *stream)
{
	if (!stream->schedule.young_until || stream->holders.reason)
		return;
	schedule_at_next_call(stream);
	schedule_pause(stream, 0);
}

void schedule_at_next_call(struct stream *stream)
{
	set(&stream->schedule, 0, UINT32_MAX, FOREVER);
}

void schedule_nothing(struct stream *stream)
{
	set(&stream->schedule, UINT64_MAX, UINT32_MAX, FOREVER);
}

void schedule_note_lease(struct stream *stream)
{
	stream->schedule.had_lane = true;
	stream->schedule.failing_since = 0;
	stream->schedule.leased_at = clock_now();
	stream->schedule.usage_before = stream_lane_usage(stream);
}

/* A program that keeps driving its connection off the lane must not pay for that each time. */
void schedule_note_lease_end(struct stream *stream, enum reason reason)
{
	struct schedule *schedule = &stream->schedule;
	struct usage usage = stream_lane_usage(stream);
	uint64_t now = clock_now(), cost = reason == REASON_STALLED ? STALL_COST : 1;
	uint64_t calls = usage.calls - schedule->usage_before.calls;
	uint64_t bytes = usage.bytes - schedule->usage_before.bytes;
	bool was_used = calls >= PAYING_CALLS || bytes >= PAYING_BYTES;
	bool has_lasted = now - schedule->leased_at >= PAYING_TIME && reason != REASON_PEER_SILENT;
	/* Among thousands of connections that take turns, a lease lasts and yet is hardly used. */
	bool was_wasted = reason == REASON_STALLED && !was_used;
	bool has_paid = calls >= cost * PAYING_CALLS || bytes >= cost * PAYING_BYTES ||
			(has_lasted && !was_wasted);

	if (reason == REASON_STALLED)
		schedule->stalled_at = now;
	schedule->unpaid = has_paid ? 0 : schedule->unpaid + 1;
	if (schedule->unpaid <= UNPAID_BY_CHANCE)
		return;

	unsigned doublings = schedule->unpaid - UNPAID_BY_CHANCE;

	schedule_pause(stream, FIRST_PAUSE << size_min(doublings, PAUSE_DOUBLINGS));
	if (was_wasted)
		schedule->not_before_calls = (uint32_t)size_min(
			schedule->calls + (BUSY_CALLS << size_min(doublings, CALL_DOUBLINGS)),
			CALL_COUNT_LIMIT);
}

static uint64_t time_to_next_period(const struct schedule *schedule, uint64_t now)
{
	uint64_t wanted =
		size_min((now - schedule->failing_since) / periods[schedule->had_lane].share,
			 periods[schedule->had_lane].longest);
	uint64_t period = SHORTEST_PERIOD;

	/* Powers of two, so that one end's moments include those of an end with a longer period. */
	while (2 * period <= wanted)
		period *= 2;
	return period - clock_of_day() % period;
}

void schedule_another_attempt(struct stream *stream)
{
	struct schedule *schedule = &stream->schedule;
	bool has_just_lost_lane = schedule->had_lane && !schedule->failing_since;
	uint64_t now = clock_now(), mark = FIRST_RETRY_BYTES;

	if (!schedule->failing_since)
		schedule->failing_since = now;
	while (mark <= bytes_moved(stream))
		mark *= RETRY_FACTOR;
	if (has_just_lost_lane)
		set(schedule, UINT64_MAX, UINT32_MAX, now + PAUSE_AFTER_LANE);
	else
		set(schedule, mark, UINT32_MAX, now + time_to_next_period(schedule, now));
}

static inline bool has_reached_a_mark(const struct stream *stream)
{
	const struct schedule *schedule = &stream->schedule;

	return bytes_moved(stream) >= schedule->at_bytes || schedule->calls >= schedule->at_calls ||
	       !clock_until(schedule->at_time);
}

static bool is_due(const struct stream *stream)
{
	return has_reached_a_mark(stream) && !schedule_is_paused(stream);
}

static void count(_Atomic uint32_t *calls)
{
	uint32_t so_far = atomic_load_explicit(calls, memory_order_relaxed);

	atomic_store_explicit(calls, so_far + (so_far < CALL_COUNT_LIMIT), memory_order_relaxed);
}

void schedule_count_call(struct stream *stream, enum direction direction)
{
	count(&stream->schedule.calls);
	if (direction == RECEIVING)
		count(&stream->schedule.receives);
	if (unlikely(has_reached_a_mark(stream)) &&
	    (stream->stage == STAGE_TCP || stream->stage == STAGE_IDLE))
		schedule_consider(stream);
}

static bool must_grow_older(const struct stream *stream)
{
	return stream->stage == STAGE_TCP && schedule_is_young(stream) &&
	       !history_allows_early_pairing(reuse_history(stream));
}

static bool has_only_large_calls(const struct stream *stream)
{
	const struct schedule *schedule = &stream->schedule;

	return stream->stage == STAGE_TCP && schedule->young_until && !schedule->had_lane &&
	       bytes_moved(stream) > schedule->calls * BURST_BYTES && schedule->not_before;
}

/* One of many connections that take turns at bulk, for which TCP's warm buffers are cheaper. */
static bool has_only_burst(const struct stream *stream)
{
	return has_only_large_calls(stream) &&
	       clock_now() > stream->schedule.not_before + BURST_PAUSE;
}

static bool ends_first_burst(const struct stream *stream)
{
	return stream->schedule.calls == CALLS_OF_BURST && has_only_large_calls(stream);
}

static void see_if_burst_lasts(struct stream *stream)
{
	set(&stream->schedule, UINT64_MAX, stream->schedule.calls + CALLS_OF_BURST, FOREVER);
	schedule_pause(stream, BUSY_AGE);
}

static bool is_sparse(const struct stream *stream)
{
	const struct schedule *schedule = &stream->schedule;

	return stream->stage == STAGE_TCP && schedule->at_calls != UINT32_MAX &&
	       !clock_until(schedule->counted_since + BUSY_SPAN);
}

static void count_again(struct stream *stream)
{
	struct schedule *schedule = &stream->schedule;

	set(schedule, bytes_moved(stream) + BUSY_BYTES, schedule->calls + BUSY_CALLS, FOREVER);
	schedule->counted_since = clock_now();
}

__attribute__((noinline)) void schedule_consider(struct stream *stream)
{
	/* Starting a thread takes locks in libc that the interrupted code may hold. */
	if (!is_due(stream) || guard_is_in_handler() || fork_memory_is_borrowed())
		return;
	stream_lock(stream);
	if (stream->fallback.suspensions)
		schedule_pause(stream, FOREVER);
	else if (must_grow_older(stream))
		schedule_pause(stream, clock_until(stream->schedule.young_until));
	else if (is_sparse(stream))
		count_again(stream);
	else if (has_only_burst(stream))
		see_if_burst_lasts(stream);
	else if (!stream->requests.closed && is_due(stream) && !ends_first_burst(stream))
		lane_job_seek(stream);
	stream_unlock(stream);
}
