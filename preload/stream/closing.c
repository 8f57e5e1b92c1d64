/*
 * Closing a stream. Its lease leaves, so that the kernel ends the connection. close() returns at
 * once: a lease that takes longer gets a descriptor of our own for the leg, and ends on our thread.
 */
#include <unistd.h>

#include "base/fork.h"
#include "base/guard.h"
#include "base/own_fd.h"
#include "stream/internal.h"
#include "wait/descriptor.h"
#include "wait/epoll.h"

/* A closed lease has ended by then, unless its peer is stopped. */
#define PORT_WAIT (200 * MILLISECOND)

/*
 * Closed streams whose leases have not stopped: a futex, for exit and exec. Both are sequentially
 * consistent, so a waiter that the last stream misses finds the count at zero.
 */
static _Atomic uint32_t draining_count;
static _Atomic bool has_been_awaited;

/* A number for a leg to stay open on when the program has used up the rest, or -1. */
static _Atomic int reserve = -1;

static void replace_reserve(int fd)
{
	own_fd_close(atomic_exchange(&reserve, fd < 0 ? -1 : fd));
}

static void close_reserve(struct job *job)
{
	(void)job;
	replace_reserve(-1);
}

void closing_prepare(void)
{
	static struct job cleanup = {.run = close_reserve};

	if (reserve < 0)
		replace_reserve(own_fd(sys_socket(AF_UNIX, SOCK_DGRAM, 0)));
	service_on_stop(&cleanup);
}

void streams_prepare_for_descriptor_limit(size_t limit)
{
	int fd = reserve;

	if (fd >= 0 && (size_t)fd >= limit)
		replace_reserve(own_fd_duplicate_if_spare(fd, limit));
}

/* A program that has closed sockets counts on their numbers. One with a blocked call cannot. */
static int copy_leg(const struct stream *stream)
{
	int fd = stream->leg.fd;
	int copy = stream->requests.closed ? own_fd_duplicate_if_spare(fd, (size_t)getdtablesize())
					   : own_fd_duplicate(fd);

	if (copy < 0 && (copy = atomic_exchange(&reserve, -1)) >= 0 &&
	    sys_call(SYS_dup3, fd, copy, O_CLOEXEC) < 0) {
		own_fd_close(copy);
		return -1;
	}
	return copy;
}

static void set_leg(struct stream *stream, int fd)
{
	if (stream->lease)
		lease_unwatch_leg(stream->lease);
	int own = stream->leg_is_ours ? stream->leg.fd : -1;
	stream->leg_is_ours = false;
	stream->leg.fd = fd;
	lane_job_note_leg(stream);
	if (own >= 0)
		own_fd_close(own);
	if (stream->lease && fd >= 0)
		lease_watch_leg(stream->lease);
}

/* exit() goes on to run handlers and to flush stdio, which may still use the socket. */
static void reopen_for_exit(struct stream *stream)
{
	if (!stream->requests.is_exiting || !stream->requests.closed || !stream->endpoint.managed)
		return;
	stream->requests.closed = false;
	if (!stream->lease)
		return;
	/* Its close will be a reset, and the leg may hold repeats. */
	if (!machine_has_returned(lease_machine(stream->lease)))
		leg_reset(stream->leg.fd);
	lease_advance(stream->lease);
	endpoint_notify(&stream->endpoint);
}

void closing_finish(struct stream *stream)
{
	reopen_for_exit(stream);
	if (stream->requests.closed && stream->leg_is_ours) {
		machine_prepare_late_close(lease_machine(stream->lease));
		set_leg(stream, -1);
	}
	if (stream->is_draining && --draining_count == 0 && has_been_awaited)
		futex_wake_all(&draining_count);
	stream->is_draining = false;
}

void closing_check_leg(struct stream *stream)
{
	int fd = 0;

	if (!stream_has_lane(stream) || stream->leg.fd < 0 ||
	    inode_of(stream->leg.fd) == stream->inode)
		return;
	while ((fd = descriptor_next(fd, &stream->endpoint)) >= 0 && inode_of(fd) != stream->inode)
		fd++;
	stream->leg.fd = -1;
	set_leg(stream, fd);
	if (stream->lease && fd < 0) {
		lease_reset(stream->lease, REASON_HIDDEN_IO);
		/* Calls on the number are for whatever has it now. */
		stream->leg.error = 0;
	}
	fallback_for_good(stream, REASON_HIDDEN_IO);
}

static void begin_closing(struct stream *stream)
{
	struct requests *requests = &stream->requests;

	if (requests->closed)
		return;
	if (capture_is_on() && stream->tap.peer.port)
		capture_close(&stream->tap, !stream->holders.reason);
	reuse_note_close(stream);
	requests->closed = true;
	holders_let_go(stream);
	if (stream_machine(stream)) {
		stream->is_draining = true;
		draining_count++;
	}
	lane_job_advance(stream);
	if (!stream->lease)
		lane_job_wake(stream);
}

/* The leg's descriptor is about to close, with no other to take its place. */
static void keep_leg_open(struct stream *stream)
{
	int own = copy_leg(stream);

	if (own < 0 && stream_machine(stream)) {
		begin_closing(stream);
		stream_unlock(stream);
		stream_await_stop(stream);
		stream_lock(stream);
		if (stream_machine(stream))
			lease_reset(stream->lease, REASON_NO_DESCRIPTORS);
	}
	set_leg(stream, own < 0 ? -1 : own);
	stream->leg_is_ours = own >= 0;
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
			keep_leg_open(stream);
		/* A blocked call may be sleeping on the old number. */
		endpoint_notify(endpoint);
	}
	stream_unlock(stream);
}

void stream_close(struct endpoint *endpoint)
{
	struct stream *stream = stream_at(endpoint);

	stream_lock(stream);
	stream->requests.is_exiting = false;
	if (stream->lease)
		closing_check_leg(stream);
	begin_closing(stream);
	if (!stream_machine(stream))
		set_leg(stream, -1);
	else if (!stream->leg_is_ours)
		keep_leg_open(stream);
	stream_unlock(stream);
}

static void close_for_exit(struct endpoint *endpoint, int fd)
{
	struct stream *stream = stream_of(endpoint);

	(void)fd;
	if (!stream || stream->stage == STAGE_PINNED)
		return;
	stream_lock(stream);
	stream->requests.is_exiting = true;
	begin_closing(stream);
	if (!stream_machine(stream))
		reopen_for_exit(stream);
	stream_unlock(stream);
}

void streams_await_closed(uint64_t deadline)
{
	uint32_t count;

	has_been_awaited = true;
	while ((count = draining_count) && clock_until(deadline))
		futex_wait_until(&draining_count, count, deadline);
}

bool streams_free_ports(void)
{
	if (!draining_count || fork_memory_is_borrowed())
		return false;
	guard_enter();
	streams_await_closed(clock_after(PORT_WAIT));
	guard_leave();
	return true;
}

void streams_finish(uint64_t deadline)
{
	descriptor_visit(close_for_exit);
	streams_await_closed(deadline);
}

void closing_forget_in_child(void)
{
	draining_count = 0;
	reserve = -1;
}
