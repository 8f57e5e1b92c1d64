/* What a managed stream is ready for, by the rules of the kernel's tcp_poll(). */
#include "stream/internal.h"

#define READABLE (POLLIN | POLLRDNORM)
#define WRITABLE (POLLOUT | POLLWRNORM)
/* Keeps the machine's steps apart from byte counts in an edge. */
#define STEP_SHIFT 44

static bool is_enough(const struct stream *stream, size_t unread)
{
	size_t low_water = atomic_load_explicit(&stream->endpoint.low_water, memory_order_relaxed);

	return unread && unread >= size_min(low_water, LOW_WATER_LIMIT);
}

void stream_note_low_water(struct stream *stream)
{
	stream->low_water_edges++;
}

static uint32_t lane_wants(uint32_t wanted)
{
	return (wanted & READABLE ? POLLIN : 0) | (wanted & WRITABLE ? POLLOUT : 0);
}

/* Switching changes nothing that a program can see, so its steps are not edges. */
static uint64_t visible_steps(const struct machine *machine)
{
	bool is_whole = machine->course == COURSE_RUNNING && !machine->shut_read &&
			!machine->shut_write && !machine->saw_end;

	return is_whole ? 0 : machine->changes;
}

/* The peer's END can overtake its bytes. Until they are here a read would only give EAGAIN. */
static bool end_is_within_reach(const struct machine *machine, uint32_t events)
{
	if (!machine->saw_end)
		return false;
	return events & READABLE || machine->rx == RX_DONE ||
	       (machine->rx == RX_LANE &&
		(machine->course != COURSE_LEAVING || !machine_lane_unread(machine)));
}

/* Adds what shutdowns imply, and the edges. Bytes have `arrived` once a read could reach them. */
static void conclude(struct stream *stream, uint32_t wanted, uint64_t arrived,
		     struct readiness *ready)
{
	const struct machine *machine = &stream->machine;

	bool reads_end = machine->shut_read && !(machine->lane && machine_awaits_return(machine));
	if (reads_end || end_is_within_reach(machine, ready->events))
		ready->events |= READABLE | POLLRDHUP;
	if (machine->shut_write)
		ready->events |= WRITABLE | (ready->events & POLLRDHUP ? POLLHUP : 0);

	if (wanted & WRITABLE) {
		bool starved = !(ready->events & POLLOUT);

		if (starved != stream->starved && atomic_exchange(&stream->starved, starved))
			stream->output_edges += !starved;
		if (starved && stream_is_running(stream))
			stream_tick_later(stream);
	}
	ready->input_edge = (visible_steps(machine) << STEP_SHIFT) + machine->tcp_received +
			    arrived + stream->low_water_edges;
	ready->output_edge = (visible_steps(machine) << STEP_SHIFT) + stream->output_edges;
}

static bool poll_settled(struct stream *stream, uint32_t wanted, bool arm, struct readiness *ready)
{
	const struct machine *machine = &stream->machine;
	struct lane_status status;

	if (!stream->rx_settled ||
	    (wanted & WRITABLE && !stream->tx_settled && !machine->shut_write))
		return false;
	machine->lane->ops->status(machine->lane, lane_wants(wanted), arm, &status);
	if (unlikely(status.news != machine->news))
		return false;
	ready->events = (is_enough(stream, status.arrived - status.consumed) ? READABLE : 0) |
			(status.writable ? WRITABLE : 0);
	conclude(stream, wanted, status.arrived, ready);
	return true;
}

/* The bytes that reads would return now. `on_leg` was taken before the machine ran. */
static size_t readable_bytes(const struct machine *machine, size_t on_leg)
{
	if (machine->rx == RX_DONE || machine->rx == RX_TCP)
		return on_leg;
	if (machine->rx == RX_SKIP)
		return 0;
	uint64_t left = machine->rx == RX_READY ? machine_tcp_left(machine) : 0;
	if (on_leg < left)
		return on_leg;
	return left + (machine->course == COURSE_LEAVING ? 0 : machine_lane_unread(machine));
}

size_t stream_unread(struct stream *stream, int fd)
{
	stream_lock(stream);
	size_t on_leg = leg_unread(fd);
	stream_advance(stream);
	size_t unread = stream_is_running(stream) && stream->machine.rx != RX_DONE
				? readable_bytes(&stream->machine, on_leg)
				: leg_unread(fd);
	stream_unlock(stream);
	return unread;
}

static void poll_input(const struct stream *stream, uint32_t leg_events, size_t readable,
		       struct readiness *ready)
{
	const struct machine *machine = &stream->machine;

	if (machine->rx == RX_DONE) {
		ready->events |= leg_events & (READABLE | POLLRDHUP | POLLPRI | POLLHUP | POLLERR);
		ready->kernel_events |= READABLE | POLLRDHUP | POLLPRI;
		return;
	}
	if (is_enough(stream, readable))
		ready->events |= READABLE;
	if (machine->course == COURSE_PEER_GONE && leg_events & POLLRDHUP)
		ready->events |= READABLE | (leg_events & (POLLRDHUP | POLLHUP | POLLERR));
	else if (machine->rx <= RX_READY && !(leg_events & (POLLRDHUP | POLLHUP)))
		ready->kernel_events |= READABLE;
}

static void poll_output(const struct machine *machine, uint32_t leg_events, bool lane_has_room,
			struct readiness *ready)
{
	if (machine->tx == TX_TCP || machine->tx == TX_DONE) {
		ready->events |= leg_events & WRITABLE;
		ready->kernel_events |= leg_events & WRITABLE ? 0 : WRITABLE;
	} else if (machine->tx == TX_LANE && machine->course == COURSE_RUNNING && lane_has_room) {
		ready->events |= WRITABLE;
	}
}

static void poll_unsettled(struct stream *stream, uint32_t wanted, bool arm,
			   struct readiness *ready)
{
	struct machine *machine = &stream->machine;
	struct lane_status status = {0};
	size_t on_leg = leg_unread(machine->leg);

	stream_advance(stream);
	/* What comes after this look notifies, and news runs the job, which notifies too. */
	if (machine->lane)
		machine->lane->ops->status(machine->lane, lane_wants(wanted), arm, &status);
	if (machine->closed && stream->is_watched) {
		ready->events = machine->leg < 0 ? POLLHUP : 0;
		return;
	}

	uint32_t leg_events = sys_poll_now(machine->leg, READABLE | WRITABLE | POLLRDHUP | POLLPRI);
	size_t readable = readable_bytes(machine, on_leg);
	poll_input(stream, leg_events, readable, ready);
	poll_output(machine, leg_events, status.writable, ready);
	if (machine->error && machine->rx == RX_DONE)
		ready->events |= POLLERR;
	/* A hang-up is always reported by the kernel, but it has to be asked for something. */
	ready->kernel_events &= wanted | (machine->saw_end && wanted & POLLRDHUP ? READABLE : 0);
	if (machine->rx == RX_DONE)
		ready->kernel_events |= POLLHUP;
	ready->has_kernel_fd = true;
	ready->kernel_fd = machine->leg;
	conclude(stream, wanted, status.consumed + readable, ready);
	if (machine->rx == RX_DONE)
		ready->input_edge += (uint64_t)(leg_events & (POLLRDHUP | POLLHUP))
				     << (STEP_SHIFT + 6);
}

void stream_poll(struct endpoint *endpoint, uint32_t wanted, bool arm, struct readiness *ready)
{
	struct stream *stream = stream_at(endpoint);
	/* A thread that waits only to write keeps out of the way of one that reads. */
	struct lock *lock = wanted & READABLE ? &stream->rx_lock : &stream->tx_lock;

	lock_acquire(lock);
	bool is_answered = poll_settled(stream, wanted, arm, ready);
	lock_release(lock);
	if (likely(is_answered))
		return;
	stream_lock(stream);
	poll_unsettled(stream, wanted, arm, ready);
	stream_unlock(stream);
}
