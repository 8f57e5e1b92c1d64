/* A stream's life, as the program's calls see it. */
#include <sys/stat.h>

#include "base/own_fd.h"
#include "base/pool.h"
#include "stream/internal.h"
#include "stream/remainder.h"
#include "stream/share.h"
#include "wait/descriptor.h"
#include "wait/epoll.h"

static struct pool stream_pool = {.size = sizeof(struct stream)};

/* For a socket that is not connected, and so not in the ledger. */
static struct record unlisted;

void stream_stay_on_tcp(struct stream *stream, enum reason reason)
{
	struct machine *machine = &stream->machine;

	if (stream->stage == STAGE_PINNED || machine->wants_leave)
		return;
	machine->wants_leave = true;
	if (machine->reason == REASON_NONE)
		machine->reason = reason;
	if (stream->stage == STAGE_PAIRING || stream->stage == STAGE_LANE) {
		stream->rx_settled = stream->tx_settled = false;
		service_post(&stream->job);
		return;
	}
	stream->stage = STAGE_PINNED;
	stream->record->reason = (uint8_t)machine->reason;
}

void stream_use(struct stream *stream)
{
	if (unlikely(!stream->claimed))
		share_claim(stream);
}

void stream_request_pin(struct stream *stream, enum reason reason)
{
	if (reason == REASON_SOCKET_OPTION)
		stream->has_tcp_only_option = true;
	stream_use(stream);
	stream_lock(stream);
	stream_stay_on_tcp(stream, reason);
	if (stream->stage != STAGE_LANE)
		share_pin(stream);
	stream_unlock(stream);
}

/* For these, the program goes on reading through us, and needs its socket to stay a TCP socket. */
static bool can_keep_remainder_on_lane(enum reason reason)
{
	return reason == REASON_URGENT_DATA || reason == REASON_SOCKET_OPTION ||
	       reason == REASON_FOREIGN_EPOLL || reason == REASON_SHUT_DOWN;
}

void stream_pin(struct stream *stream, enum reason reason)
{
	stream_request_pin(stream, reason);
	if (stream->stage != STAGE_LANE)
		return;
	if (!stream_await_hand_back(stream, clock_after(HAND_BACK_LIMIT))) {
		stream_lock(stream);
		stream->give_up_at = 1;
		if (stream->stage == STAGE_LANE)
			service_post(&stream->job);
		stream_unlock(stream);
		stream_await_hand_back(stream, clock_after(HAND_BACK_LIMIT));
	}
	if (!can_keep_remainder_on_lane(reason) && remainder_replace_leg(stream))
		stream_await_hand_back(stream, clock_after(HAND_BACK_LIMIT));
}

bool stream_has_tcp_only_option(struct stream *stream)
{
	return stream->has_tcp_only_option;
}

bool stream_may_be_behind(struct stream *stream, int fd)
{
	struct stat file;

	/* The inode is written before the stage. */
	return stream->stage != STAGE_LANE ||
	       (fstat(fd, &file) == 0 && file.st_ino == stream->inode);
}

bool stream_has_lane(struct stream *stream)
{
	return stream->stage == STAGE_PAIRING || stream->stage == STAGE_LANE;
}

bool stream_has_verbs_lane(struct stream *stream)
{
	stream_lock(stream);
	bool has = stream->machine.lane && stream->machine.lane->ops->transport == LANE_VERBS;
	stream_unlock(stream);
	return has;
}

void stream_set_held(struct stream *stream, bool held)
{
	stream_lock(stream);
	share_set_held(stream, held);
	stream_unlock(stream);
}

void stream_set_route(struct stream *stream, const struct route *route, bool connected_here,
		      const struct address *local, const struct address *peer)
{
	bool is_auto = route && route->action == RULE_AUTO;

	stream_lock(stream);
	bool is_first = stream->record == &unlisted;
	if (is_first) {
		stream->record = ledger_open(stream->machine.leg, local, peer);
		stream->record->reason = stream->stage == STAGE_PINNED
						 ? (uint8_t)stream->machine.reason
						 : REASON_NOT_BUSY;
	}
	/* A connect that failed may be followed by one to somewhere else. */
	if (stream->stage == STAGE_NEW || (stream->stage == STAGE_COUNTING && !stream->calls)) {
		stream->route = route;
		stream->machine.connected_here = connected_here;
		if (is_auto)
			stream_plan_pairing(stream);
		else if (!route)
			stream_stay_on_tcp(stream, REASON_NO_RULE);
		else
			stream_stay_on_tcp(stream, route->action == RULE_TCP
							   ? REASON_TCP_RULE
							   : REASON_DIRECT_REFUSED);
	}
	stream_unlock(stream);
	if (is_auto && route->after == 0)
		stream_consider_pairing(stream);
}

static void advance_now(struct endpoint *endpoint)
{
	struct stream *stream = stream_at(endpoint);

	stream_lock(stream);
	stream_advance(stream);
	stream_unlock(stream);
}

static void end_blind_send(struct stream *stream)
{
	bool was_last = --stream->blind_sends == 0;

	if (!stream->endpoint.managed)
		return;
	/* It may have found no room, unseen by us. */
	stream->output_edges++;
	endpoint_notify(&stream->endpoint);
	if (was_last)
		advance_now(&stream->endpoint);
}

/* Sequentially consistent, like endpoint_begin_blind_wait(). */
static bool begin_blind_send(struct stream *stream)
{
	stream->blind_sends++;
	if (!stream->endpoint.managed)
		return true;
	end_blind_send(stream);
	return false;
}

bool stream_begin_blind_call(struct stream *stream, enum direction direction)
{
	stream_use(stream);
	if (stream->endpoint.managed)
		return false;
	if (direction == SENDING ? !begin_blind_send(stream)
				 : !endpoint_begin_blind_wait(&stream->endpoint))
		return false;
	/* Another thread may have forked before we were counted. */
	stream_use(stream);
	endpoint_get(&stream->endpoint);
	return true;
}

void stream_end_blind_call(struct stream *stream, enum direction direction, size_t bytes)
{
	struct record *record = stream->record;

	if (direction == SENDING) {
		stream_count_on_leg(&stream->machine.tcp_sent, &record->tcp_sent, bytes);
		end_blind_send(stream);
	} else {
		stream_count_on_leg(&stream->machine.tcp_received, &record->tcp_received, bytes);
		endpoint_end_blind_wait(&stream->endpoint);
	}
	if (bytes && stream->stage == STAGE_COUNTING) {
		stream->calls++;
		stream_consider_pairing(stream);
	}
	endpoint_put(&stream->endpoint);
}

static void shut_down_lane(struct stream *stream, int how)
{
	struct machine *machine = &stream->machine;

	machine->shut_read |= how != SHUT_WR;
	machine->shut_write |= how != SHUT_RD;
	machine->changes++;
	if (how != SHUT_RD && machine->tx == TX_DONE)
		sys_call(SYS_shutdown, machine->leg, SHUT_WR);
	/* Only the kernel can wake a thread that is blocked there. */
	if ((machine->shut_read && stream->endpoint.blind_waits) ||
	    (machine->shut_write && stream->blind_sends))
		stream_stay_on_tcp(stream, REASON_SHUT_DOWN);
	stream_advance(stream);
	endpoint_notify(&stream->endpoint);
}

int stream_shutdown(struct stream *stream, int fd, int how)
{
	int result = 0;

	if (how != SHUT_RD && how != SHUT_WR && how != SHUT_RDWR)
		return -EINVAL;
	stream_use(stream);
	stream_lock(stream);
	stream_advance(stream);
	if (stream_is_running(stream)) {
		const struct machine *machine = &stream->machine;

		if (machine->leg_events & POLLHUP || (machine->shut_write && machine->saw_end))
			result = -ENOTCONN;
		shut_down_lane(stream, how);
	} else {
		result = (int)sys_call(SYS_shutdown, fd, how);
		if (!result)
			stream_stay_on_tcp(stream, REASON_SHUT_DOWN);
	}
	stream_unlock(stream);
	return result;
}

size_t stream_unsent(struct stream *stream)
{
	stream_lock(stream);
	size_t unsent = stream_is_running(stream) ? machine_unsent(&stream->machine) : 0;
	stream_unlock(stream);
	return unsent;
}

int stream_take_error(struct stream *stream)
{
	stream_lock(stream);
	stream_advance(stream);
	int error = stream->machine.error;
	stream->machine.error = 0;
	stream_unlock(stream);
	return error;
}

void stream_begin_option_call(struct stream *stream)
{
	stream_lock(stream);
	if (stream_is_running(stream))
		leg_reveal_options(stream->machine.leg, &stream->machine.options);
}

void stream_end_option_call(struct stream *stream)
{
	struct machine *machine = &stream->machine;

	if (stream_is_running(stream))
		leg_cover_options(machine->leg, &machine->options,
				  machine->lane->ops->transport == LANE_VERBS);
	stream_unlock(stream);
}

static void use(struct endpoint *endpoint)
{
	stream_use(stream_at(endpoint));
}

static void forget_fd(struct endpoint *endpoint, int fd)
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
	if (stream->machine.leg == fd) {
		stream_move_leg(stream, descriptor_next(0, endpoint));
		/* A blocked call may be sleeping on the old number. */
		endpoint_notify(endpoint);
	}
	stream_unlock(stream);
}

void stream_check_leg(struct stream *stream)
{
	struct machine *machine = &stream->machine;

	if (!stream_is_running(stream) || machine->leg < 0 ||
	    stream_may_be_behind(stream, machine->leg))
		return;
	machine->leg = -1;
	machine_reset(machine, REASON_HIDDEN_IO);
}

static void close_stream(struct endpoint *endpoint)
{
	struct stream *stream = stream_at(endpoint);

	stream_lock(stream);
	stream_check_leg(stream);
	stream_close_lane(stream, false);
	if (!stream_is_running(stream)) {
		if (stream->leg_is_parked)
			own_fd_close(stream->machine.leg);
		stream->leg_is_parked = false;
		stream->machine.leg = -1;
	}
	stream_unlock(stream);
}

static void free_stream(struct endpoint *endpoint)
{
	struct stream *stream = stream_at(endpoint);

	if (stream->record != &unlisted)
		ledger_close(stream->record);
	share_release(stream);
	pool_give(&stream_pool, stream);
}

static bool is_idle(struct endpoint *endpoint)
{
	const struct stream *stream = stream_at(endpoint);
	enum stage stage = stream->stage;

	/* A send is counted before it ceases to be blind, so they are read in the other order. */
	return (stage == STAGE_PAIRING || stage == STAGE_LANE) && !stream->blind_sends &&
	       !stream->machine.tcp_sent && !stream->machine.tcp_received &&
	       !stream->record->lane_sent && !stream->record->lane_received;
}

static bool lingers(struct endpoint *endpoint)
{
	const struct stream *stream = stream_at(endpoint);

	/* Without a lane yet, a relative may be counting on a registration that it shares. */
	return stream->stage == STAGE_LANE || (stream->stage == STAGE_PAIRING && !stream->share);
}

static const struct endpoint_ops stream_ops = {
	.kind = ENDPOINT_STREAM,
	.poll = stream_poll,
	.send = stream_send,
	.recv = stream_recv,
	.use = use,
	.is_idle = is_idle,
	.lingers = lingers,
	.blind_wait_ended = advance_now,
	.forget_fd = forget_fd,
	.close = close_stream,
	.free = free_stream,
};

struct endpoint *stream_prepare(int fd)
{
	struct stream *stream = pool_take(&stream_pool);

	if (!stream)
		return NULL;
	stream->machine.leg = fd;
	stream->machine.tx = TX_DONE;
	stream->machine.rx = RX_DONE;
	stream->record = &unlisted;
	stream->job.run = stream_run_job;
	atomic_init(&stream->claimed, true);
	endpoint_init(&stream->endpoint, &stream_ops, false);
	return &stream->endpoint;
}

struct endpoint *stream_create(int fd)
{
	struct endpoint *endpoint = stream_prepare(fd);

	if (!endpoint || descriptor_install(fd, endpoint) == 0)
		return endpoint;
	endpoint_put(endpoint);
	return NULL;
}

bool stream_is_new(struct stream *stream)
{
	stream_use(stream);
	return stream->stage == STAGE_NEW;
}
