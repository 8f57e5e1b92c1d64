/* Running a stream's machine, from the program's calls and from the service thread. */
#include <sys/epoll.h>

#include "base/log.h"
#include "base/own_fd.h"
#include "stream/internal.h"
#include "stream/share.h"
#include "wait/descriptor.h"

#define TICK SECOND
/* How long a closed connection may go on finishing in the background. */
#define DRAIN_LIMIT (60 * SECOND)

/* Closed streams whose machines have not finished. A futex, for exit. */
static _Atomic uint32_t draining_count;

void stream_tick_later(struct stream *stream)
{
	uint64_t none = 0;

	if (stream->tick_at)
		return;
	/* On whole ticks, so that the service thread wakes once for all streams. */
	uint64_t due = (clock_now() / TICK + 1) * TICK;
	if (atomic_compare_exchange_strong(&stream->tick_at, &none, due))
		service_post_at(&stream->job, due);
}

void stream_notify(void *owner, enum lane_event event)
{
	struct stream *stream = owner;

	if (event == LANE_EVENT_TRIM) {
		stream->wants_trim = true;
		stream_tick_later(stream);
		return;
	}
	endpoint_notify(&stream->endpoint);
	if (event == LANE_EVENT_NEWS)
		service_post(&stream->job);
}

static void announce_progress(struct stream *stream)
{
	stream->progress++;
	if (stream->pin_waiters)
		futex_wake_all(&stream->progress);
}

static void watch_leg(struct stream *stream)
{
	uint32_t events = machine_leg_interest(&stream->machine) | EPOLLET;

	if (events != stream->watched_events)
		service_watch(stream->machine.leg, events, &stream->job);
	stream->watched_events = events;
}

void stream_move_leg(struct stream *stream, int fd)
{
	struct machine *machine = &stream->machine;
	bool runs = stream_is_running(stream);

	if (runs)
		service_unwatch(machine->leg);
	if (fd < 0) {
		fd = own_fd_duplicate(machine->leg);
		stream->leg_is_parked = fd >= 0;
	}
	if (fd < 0 && runs) {
		machine_reset(machine, REASON_NO_DESCRIPTORS);
		stream_advance(stream);
	}
	machine->leg = fd < 0 ? -1 : fd;
	stream->watched_events = 0;
	if (stream_is_running(stream))
		watch_leg(stream);
}

static void refine_reason(struct machine *machine)
{
	/* A dead link looks like a stalled reader at first. */
	if (machine->reason == REASON_STALLED && machine->course == COURSE_FAILED)
		machine->reason = REASON_LANE_FAILED;
	/* The peer hears of our shortage, and may be the first to leave. */
	if (machine->reason == REASON_PEER_LEFT && machine->news & LANE_CRAMPED)
		machine->reason = REASON_NO_LOCKED_MEMORY;
}

static void stop(struct stream *stream)
{
	struct machine *machine = &stream->machine;

	if (machine->leg >= 0)
		service_unwatch(machine->leg);
	machine_stop(machine);
	if (machine->closed)
		share_pin(stream);
	stream->stopped = true;
	refine_reason(machine);
	if (!machine->closed) {
		stream->record->path = PATH_TCP;
		stream->record->reason = (uint8_t)machine->reason;
		log_info("descriptor %d is back on tcp: %s", machine->leg,
			 reason_name(machine->reason));
	}
	if (machine->closed && stream->leg_is_parked) {
		own_fd_close(machine->leg);
		stream->leg_is_parked = false;
		machine->leg = -1;
	}
	if (stream->draining && --draining_count == 0)
		futex_wake_all(&draining_count);
	service_post(&stream->job);
}

static void serve_relatives(struct stream *stream)
{
	struct machine *machine = &stream->machine;

	if (!share_is_wanted(stream) && !(machine->closed && machine->shared))
		return;
	if (machine_is_stranded(machine))
		share_leave_remainder(stream);
	else if (machine->course != COURSE_PEER_GONE && !machine->closed)
		stream_stay_on_tcp(stream, REASON_SHARED);
}

void stream_advance(struct stream *stream)
{
	struct machine *machine = &stream->machine;
	uint64_t changes = machine->changes;

	if (!stream_is_running(stream))
		return;
	machine->may_switch_tx = stream->is_watched && !stream->blind_sends;
	machine->may_switch_rx = stream->is_watched && !stream->endpoint.blind_waits;
	machine_run(machine);
	serve_relatives(stream);
	if (machine_is_finished(machine))
		stop(stream);
	else
		watch_leg(stream);

	bool is_calm =
		machine->course == COURSE_RUNNING && !machine->closed && !machine->wants_leave;
	stream->rx_settled = is_calm && machine->rx == RX_LANE;
	stream->tx_settled = is_calm && machine->tx == TX_LANE && !machine->shut_write;
	if (machine->changes != changes) {
		log_debug("descriptor %d: course %d, tx %d, rx %d, news %#x, leg %#x", machine->leg,
			  machine->course, machine->tx, machine->rx, machine->news,
			  machine->leg_events);
		endpoint_notify(&stream->endpoint);
		announce_progress(stream);
	}
}

/* Without a descriptor to keep the leg open, the closing call has to wait. */
static void drain_in_place(struct stream *stream)
{
	stream_unlock(stream);
	stream_await_hand_back(stream, clock_after(HAND_BACK_LIMIT));
	stream_lock(stream);
}

void stream_close_lane(struct stream *stream, bool exiting)
{
	struct machine *machine = &stream->machine;

	if (!machine->closed) {
		machine->closed = true;
		machine->shared = share_set_held(stream, false);
		if (stream->stage == STAGE_PAIRING)
			service_post(&stream->job);
		stream_advance(stream);
	}
	if (stream->stopped)
		share_pin(stream);
	if (!stream_is_running(stream))
		return;
	if (!stream->draining) {
		stream->draining = true;
		draining_count++;
		stream->give_up_at = clock_after(DRAIN_LIMIT);
		stream_tick_later(stream);
	}
	if (exiting || stream->leg_is_parked)
		return;

	int parked = own_fd_duplicate(machine->leg);
	if (parked >= 0)
		stream->leg_is_parked = true;
	else
		drain_in_place(stream);
	if (stream_is_running(stream))
		stream_move_leg(stream, parked);
}

bool stream_await_hand_back(struct stream *stream, uint64_t deadline)
{
	bool is_over;

	stream->pin_waiters++;
	for (;;) {
		uint32_t progress = stream->progress;

		stream_lock(stream);
		is_over = stream->stage != STAGE_LANE ||
			  (stream_is_running(stream) && machine_is_stranded(&stream->machine));
		stream_unlock(stream);
		if (is_over || !clock_until(deadline))
			break;
		futex_wait_until(&stream->progress, progress, deadline);
	}
	stream->pin_waiters--;
	return is_over;
}

/*
 * A program may count on TCP's larger buffers, and write more than a lane holds before anybody
 * reads. If a whole tick passes with nothing consumed, and the leg would take more, it goes back.
 */
static bool look_for_stall(struct stream *stream)
{
	struct machine *machine = &stream->machine;
	struct lane *lane = machine->lane;
	struct lane_status status;
	uint64_t sent, released;

	lane->ops->status(lane, POLLOUT, false, &status);
	bool is_full = machine->tx == TX_SWITCHING || (machine->tx == TX_LANE && !status.writable);
	if (!stream->starved || !is_full || machine->course != COURSE_RUNNING) {
		stream->stall_mark = 0;
		return false;
	}
	lane->ops->sent(lane, &sent, &released);
	uint64_t mark = 1 + released + machine->tcp_sent - leg_unacknowledged(machine->leg);
	if (mark != stream->stall_mark) {
		stream->stall_mark = mark;
		return true;
	}
	if (leg_send_buffer(machine->leg) > sent - released + leg_unacknowledged(machine->leg))
		stream_stay_on_tcp(stream, REASON_STALLED);
	return false;
}

static void tick(struct stream *stream)
{
	struct lane *lane = stream->machine.lane;

	stream->tick_at = 0;
	if (stream->wants_trim && stream->machine.course == COURSE_RUNNING && lane->ops->trim(lane))
		stream->wants_trim = false;
	if (look_for_stall(stream) || stream->give_up_at ||
	    (stream->wants_trim && stream->machine.course == COURSE_RUNNING))
		stream_tick_later(stream);
}

static void retire_lane(struct stream *stream, struct lane *lane, bool stays_managed)
{
	lane->ops->destroy(lane);
	bell_close(&stream->bell);
	if (!stays_managed)
		endpoint_set_managed(&stream->endpoint, false);
	stream_lock(stream);
	service_cancel(&stream->job);
	/* Not sooner: a relative puts the socket back into epoll sets that we may share with it. */
	share_pin(stream);
	if (!stream_start_afresh(stream))
		stream->stage = STAGE_PINNED;
	stream_unlock(stream);
	announce_progress(stream);
	endpoint_put(&stream->endpoint);
	service_release();
}

void stream_run_job(struct job *job)
{
	struct stream *stream = container_of(job, struct stream, job);
	struct machine *machine = &stream->machine;

	if (stream->stage == STAGE_PAIRING) {
		stream_run_pairing_job(stream);
		return;
	}
	stream_lock(stream);
	stream_check_leg(stream);
	stream_advance(stream);
	if (stream_is_running(stream) && stream->give_up_at && !clock_until(stream->give_up_at)) {
		machine_reset(machine, REASON_PEER_SILENT);
		stream_advance(stream);
	}
	if (stream_is_running(stream) && stream->tick_at && !clock_until(stream->tick_at))
		tick(stream);

	struct lane *finished = stream->stopped ? machine->lane : NULL;
	/* The kernel does not know our error; at exit, other threads must not reach the leg. */
	bool stays_managed = machine->error || machine->closed;
	if (finished)
		machine->lane = NULL;
	stream_unlock(stream);
	if (finished)
		retire_lane(stream, finished, stays_managed);
}

static void close_for_exit(struct endpoint *endpoint, int fd)
{
	struct stream *stream = stream_of(endpoint);

	(void)fd;
	if (!stream || (stream->stage == STAGE_PINNED && !stream->share))
		return;
	stream_lock(stream);
	stream_close_lane(stream, true);
	stream_unlock(stream);
}

void streams_await_closed(uint64_t deadline)
{
	uint32_t count;

	while ((count = draining_count) && clock_until(deadline))
		futex_wait_until(&draining_count, count, deadline);
}

void streams_finish(uint64_t deadline)
{
	descriptor_visit(close_for_exit);
	streams_await_closed(deadline);
}

void streams_forget_draining(void)
{
	draining_count = 0;
}
