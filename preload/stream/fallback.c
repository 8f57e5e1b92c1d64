/*
 * Why a stream is on TCP. A cause lasts for good, until it is lifted, or while other processes hold
 * the socket. These functions only ask a lease to leave; hand_over.c waits for that.
 */
#include "stream/internal.h"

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

bool fallback_still_reads_through_us(enum reason reason)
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
	fallback_leave(stream, reason, !fallback_still_reads_through_us(reason));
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
