/*
 * Closing a stream. close() returns at once: a lease that still has something to do gets a
 * descriptor of our own for the leg, where it is "parked", and drains on our thread.
 */
#include "base/own_fd.h"
#include "stream/internal.h"
#include "stream/share.h"
#include "wait/descriptor.h"
#include "wait/epoll.h"

/* With no descriptor to park on, a close waits this long for a lease that cannot end by itself. */
#define CLOSE_LIMIT (3 * SECOND)

/*
 * Closed streams whose leases have not stopped: a futex, for exit and exec. Both are sequentially
 * consistent, so a waiter that the last stream misses finds the count at zero.
 */
static _Atomic uint32_t draining_count;
static _Atomic bool has_been_awaited;

/* A number to park on when the program has used up the rest, or -1. Only ever exchanged. */
static _Atomic int spare = -1;

static void close_spare(struct job *job)
{
	(void)job;
	own_fd_close(atomic_exchange(&spare, -1));
}

void closing_keep_spare(void)
{
	static struct job cleanup = {.run = close_spare};

	if (spare >= 0)
		return;
	int fd = own_fd(sys_socket(AF_UNIX, SOCK_DGRAM, 0));
	spare = fd < 0 ? -1 : fd;
	service_on_stop(&cleanup);
}

void streams_prepare_for_descriptor_limit(size_t limit)
{
	int fd = spare;

	if (fd < 0 || (size_t)fd < limit || !atomic_compare_exchange_strong(&spare, &fd, -1))
		return;
	int moved = own_fd_duplicate_if_spare(fd, limit);
	own_fd_close(fd);
	own_fd_close(atomic_exchange(&spare, moved < 0 ? -1 : moved));
}

static int park(int fd)
{
	int parked = own_fd_duplicate(fd);

	if (parked < 0 && (parked = atomic_exchange(&spare, -1)) >= 0 &&
	    sys_call(SYS_dup3, fd, parked, O_CLOEXEC) < 0) {
		own_fd_close(parked);
		return -1;
	}
	return parked < 0 ? -1 : parked;
}

static void set_leg(struct stream *stream, int fd)
{
	if (stream->lease)
		lease_unwatch_leg(stream->lease);
	int parked = stream->leg_is_parked ? stream->leg.fd : -1;
	stream->leg_is_parked = false;
	stream->leg.fd = fd;
	booking_note_leg(stream);
	own_fd_close(parked);
	if (stream->lease && fd >= 0)
		lease_watch_leg(stream->lease);
}

void closing_finish(struct stream *stream)
{
	if (stream->wishes.closed) {
		share_pin(stream);
		if (stream->leg_is_parked)
			set_leg(stream, -1);
	}
	if (stream->is_draining && --draining_count == 0 && has_been_awaited)
		futex_wake_all(&draining_count);
	stream->is_draining = false;
}

void closing_check_leg(struct stream *stream)
{
	if (!stream_has_lane(stream) || stream->leg.fd < 0 || stream_is_at(stream, stream->leg.fd))
		return;
	stream->leg.fd = -1;
	if (stream->lease)
		lease_reset(stream->lease, REASON_HIDDEN_IO);
	stay_for_good(stream, REASON_HIDDEN_IO);
}

static void begin_closing(struct stream *stream)
{
	struct wishes *wishes = &stream->wishes;

	if (wishes->closed)
		return;
	reuse_note_close(stream);
	wishes->closed = true;
	wishes->shared = share_set_held(stream, false) || wishes->hands_over;
	if (stream_machine(stream)) {
		stream->is_draining = true;
		draining_count++;
	}
	booking_advance(stream);
	if (!stream->lease)
		booking_wake(stream);
}

/* The leg's descriptor is about to close, with no other to take its place. */
static void park_leg(struct stream *stream)
{
	int parked = park(stream->leg.fd);

	if (parked < 0 && stream_machine(stream)) {
		begin_closing(stream);
		stream_unlock(stream);
		stay_await_stop(stream, clock_after(CLOSE_LIMIT));
		stream_lock(stream);
		if (stream_machine(stream))
			lease_reset(stream->lease, REASON_NO_DESCRIPTORS);
	}
	set_leg(stream, parked);
	stream->leg_is_parked = parked >= 0;
}

void stream_forget_fd(struct endpoint *endpoint, int fd)
{
	struct stream *stream = stream_at(endpoint);

	/* The kernel would go on reporting it under this number, by which we could not reach it. */
	if (epoll_has_registration(endpoint, fd)) {
		if (descriptor_next(0, endpoint) >= 0)
			stream_pin(stream, REASON_FOREIGN_EPOLL);
		else
			epoll_transfer(endpoint, NULL);
	}
	stream_lock(stream);
	if (stream->leg.fd == fd) {
		int other = descriptor_next(0, endpoint);

		if (other >= 0)
			set_leg(stream, other);
		else
			park_leg(stream);
		/* A blocked call may be sleeping on the old number. */
		endpoint_notify(endpoint);
	}
	stream_unlock(stream);
}

void stream_close(struct endpoint *endpoint)
{
	struct stream *stream = stream_at(endpoint);

	stream_lock(stream);
	if (stream->lease)
		closing_check_leg(stream);
	begin_closing(stream);
	if (!stream_machine(stream))
		set_leg(stream, -1);
	else if (!stream->leg_is_parked)
		park_leg(stream);
	stream_unlock(stream);
}

static void close_for_exit(struct endpoint *endpoint, int fd)
{
	struct stream *stream = stream_of(endpoint);

	(void)fd;
	if (!stream || (stream->stage == STAGE_PINNED && !stream->sharing.share))
		return;
	stream_lock(stream);
	begin_closing(stream);
	stream_unlock(stream);
}

void streams_await_closed(uint64_t deadline)
{
	uint32_t count;

	has_been_awaited = true;
	while ((count = draining_count) && clock_until(deadline))
		futex_wait_until(&draining_count, count, deadline);
}

void streams_finish(uint64_t deadline)
{
	descriptor_visit(close_for_exit);
	streams_await_closed(deadline);
}

void closing_forget_in_child(void)
{
	draining_count = 0;
	spare = -1;
}
