/* Making and freeing a stream, and the calls of the program's that change it. */
#include <sys/stat.h>

#include "base/pool.h"
#include "core/control.h"
#include "lease/plain.h"
#include "stream/internal.h"
#include "stream/share.h"
#include "wait/descriptor.h"

static struct pool stream_pool = {.size = sizeof(struct stream)};

/* For a socket that is not connected, and so not in the ledger. */
static struct record unlisted;

struct lease_terms stream_terms(struct stream *stream)
{
	return (struct lease_terms){.endpoint = &stream->endpoint,
				    .leg = &stream->leg,
				    .wishes = &stream->wishes,
				    .record = stream->record,
				    .stalls = &stream->stalls,
				    .calls = &stream->lane_calls};
}

uint64_t stream_inode(struct stream *stream)
{
	struct stat socket;

	if (!stream->inode && fstat(stream->leg.fd, &socket) == 0)
		stream->inode = socket.st_ino;
	return stream->inode;
}

void stream_use(struct stream *stream)
{
	if (unlikely(!stream->claimed))
		share_claim(stream);
}

void stream_note_tcp_only_option(struct stream *stream, enum tcp_only_option option)
{
	atomic_compare_exchange_strong(&stream->tcp_only_option,
				       &(enum tcp_only_option){OPTION_NONE}, option);
}

enum tcp_only_option stream_tcp_only_option(struct stream *stream)
{
	return stream->tcp_only_option;
}

void stream_note_spawn_action(struct stream *stream)
{
	stream->is_in_spawn_action = true;
}

bool stream_is_in_spawn_action(struct stream *stream)
{
	return stream->is_in_spawn_action;
}

bool stream_is_at(const struct stream *stream, int fd)
{
	struct stat file;

	return fstat(fd, &file) == 0 && file.st_ino == stream->inode;
}

bool stream_may_be_behind(struct stream *stream, int fd)
{
	/* The inode is written before the stage. */
	return stream->stage != STAGE_LANE || stream_is_at(stream, fd);
}

bool stream_has_lane(struct stream *stream)
{
	enum stage stage = stream->stage;

	return stage == STAGE_PAIRING || stage == STAGE_IDLE || stage == STAGE_LANE;
}

bool stream_has_verbs_lane(struct stream *stream)
{
	stream_lock(stream);
	const struct lane *lane = booking_lane(stream);
	bool has = lane && lane->ops->fabric;
	stream_unlock(stream);
	return has;
}

void stream_set_held(struct stream *stream, bool held)
{
	stream_lock(stream);
	const struct machine *machine = stream_machine(stream);
	if (share_set_held(stream, held) && !held && machine && machine_is_stranded(machine))
		share_leave_remainder(stream);
	stream_unlock(stream);
}

void stream_set_route(struct stream *stream, const struct route *route, bool connected_here,
		      const struct address *local, const struct address *peer)
{
	stream_lock(stream);
	if (stream->record == &unlisted)
		stream->record = ledger_open(stream->leg.fd, local, peer);
	/* A connect that failed may be followed by one to somewhere else. */
	if (stream->stage == STAGE_NEW || (stream->stage == STAGE_TCP && !stream->schedule.calls)) {
		stream->leg.connected_here = connected_here;
		stream->stage = STAGE_TCP;
		route_take_first(stream, route);
		reuse_begin(stream, local, peer);
	}
	stay_show(stream);
	stream_unlock(stream);
	if (route && route->action == RULE_AUTO && route->after == 0)
		schedule_consider(stream);
}

void stream_prepare_dissolving(struct stream *stream)
{
	stream_drop_lane(stream, REASON_SHUT_DOWN);
	stream_await_tcp(stream, FOREVER);
}

/* What was known of the socket stays, and what was known of its connection goes. */
void stream_start_over(struct stream *stream, int fd)
{
	struct endpoint *endpoint = stream_prepare(fd);

	stream_lock(stream);
	if (endpoint) {
		struct stream *next = stream_at(endpoint);

		next->tcp_only_option = stream->tcp_only_option;
		next->is_in_spawn_action = stream->is_in_spawn_action;
		if (stream->stay.outlasts_connection)
			stay_for_good(next, stream->stay.for_good);
		next->stay.outlasts_connection = stream->stay.outlasts_connection;
		next->stay.suspensions = stream->stay.suspensions;
		share_give_up(stream);
		if (stream->stay.heirs_reason)
			stay_for_heirs(next, &stream->stay.heirs, stream->stay.heirs_reason);
	}
	/* Only a stranded lease can be left, and the kernel has dropped unread bytes too. */
	if (stream_machine(stream))
		lease_drop_remainder(stream->lease);
	stay_for_good(stream, REASON_SHUT_DOWN);
	stream_unlock(stream);
	stream_await_tcp(stream, FOREVER);
	if (!endpoint)
		return;
	descriptor_replace(&stream->endpoint, endpoint);
	endpoint_put(endpoint);
}

static void advance_now(struct endpoint *endpoint)
{
	struct stream *stream = stream_at(endpoint);

	stream_lock(stream);
	booking_advance(stream);
	stream_unlock(stream);
}

static void end_blind_send(struct stream *stream)
{
	stream->blind_sends--;
	if (!stream->endpoint.managed)
		return;
	stream_lock(stream);
	/* It may have found no room, unseen by us. */
	if (stream->lease)
		lease_note_output_edge(stream->lease);
	endpoint_notify(&stream->endpoint);
	booking_advance(stream);
	stream_unlock(stream);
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
	return true;
}

void stream_end_blind_call(struct stream *stream, enum direction direction, size_t bytes)
{
	struct leg *leg = &stream->leg;

	if (direction == SENDING) {
		leg->sent += bytes;
		plain_show_sent(stream->record, leg);
		end_blind_send(stream);
	} else {
		leg->received += bytes;
		plain_show_received(stream->record, leg);
		endpoint_end_blind_wait(&stream->endpoint);
	}
	if (bytes)
		control_heed_knock();
	enum stage stage = stream->stage;
	if (bytes && (stage == STAGE_TCP || stage == STAGE_IDLE))
		schedule_count_call(stream, direction);
	endpoint_put(&stream->endpoint);
}

static int shut_down_lease(struct stream *stream, const struct machine *machine, int how)
{
	struct wishes *wishes = &stream->wishes;
	bool has_ended = machine->leg_events & POLLHUP || (wishes->shut_write && machine->saw_end);

	wishes->shut_read |= how != SHUT_WR;
	wishes->shut_write |= how != SHUT_RD;
	lease_note_shutdown(stream->lease);
	/* Only the kernel can wake a thread that is blocked there. */
	if ((wishes->shut_read && stream->endpoint.blind_waits) ||
	    (wishes->shut_write && stream->blind_sends))
		stay_for_good(stream, REASON_SHUT_DOWN);
	booking_advance(stream);
	endpoint_notify(&stream->endpoint);
	return has_ended ? -ENOTCONN : 0;
}

int stream_shutdown(struct stream *stream, int fd, int how)
{
	int result;

	if (how != SHUT_RD && how != SHUT_WR && how != SHUT_RDWR)
		return -EINVAL;
	stream_use(stream);
	stream_lock(stream);
	booking_advance(stream);
	const struct machine *machine = stream_machine(stream);
	if (machine) {
		result = shut_down_lease(stream, machine, how);
	} else {
		result = (int)sys_call(SYS_shutdown, fd, how);
		if (!result)
			stay_for_good(stream, REASON_SHUT_DOWN);
	}
	stream_unlock(stream);
	return result;
}

size_t stream_unsent(struct stream *stream)
{
	stream_lock(stream);
	const struct machine *machine = stream_machine(stream);
	size_t unsent = machine ? machine_unsent(machine) : 0;
	stream_unlock(stream);
	return unsent;
}

int stream_take_error(struct stream *stream)
{
	stream_lock(stream);
	booking_advance(stream);
	int error = -leg_take_error(&stream->leg);
	stream_unlock(stream);
	return error;
}

void stream_note_low_water(struct stream *stream)
{
	stream_lock(stream);
	if (stream->lease)
		lease_note_input_edge(stream->lease);
	stream_unlock(stream);
}

void stream_note_class(struct stream *stream)
{
	stream_lock(stream);
	if (booking_has_stale_class(stream))
		stay_drop_lane(stream, REASON_NEW_CLASS);
	stream_unlock(stream);
}

void stream_load_settings(struct stream *stream, int fd)
{
	stream_lock(stream);
	endpoint_load_settings(&stream->endpoint, fd);
	stream_unlock(stream);
}

void stream_begin_option_call(struct stream *stream, struct option_call *call)
{
	stream_lock(stream);
	if (call->resizes && stream_machine(stream)) {
		booking_update_wishes(stream);
		lease_prepare_resize(stream->lease);
	}
	call->ours = leg_reveal_options(&stream->leg);
}

void stream_end_option_call(struct stream *stream, const struct option_call *call)
{
	leg_cover_options(&stream->leg, &call->ours);
	if (call->resizes && stream_machine(stream)) {
		lease_finish_resize(stream->lease);
		endpoint_notify(&stream->endpoint);
	}
	stream_unlock(stream);
}

static void use(struct endpoint *endpoint)
{
	stream_use(stream_at(endpoint));
}

static void free_stream(struct endpoint *endpoint)
{
	struct stream *stream = stream_at(endpoint);

	INVARIANT(!stream->booking && !stream->lease && !stream->is_draining);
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
	       !stream->leg.sent && !stream->leg.received && !stream->record->lane_sent &&
	       !stream->record->lane_received;
}

static bool lingers(struct endpoint *endpoint)
{
	const struct stream *stream = stream_at(endpoint);
	enum stage stage = stream->stage;

	/* Without a lease yet, a relative may be counting on a registration that it shares. */
	return stage == STAGE_LANE || ((stage == STAGE_PAIRING || stage == STAGE_IDLE) &&
				       !stream->sharing.share && !stream->stay.heirs_reason);
}

struct witness *stream_witness(struct stream *stream)
{
	return &stream->witness;
}

static bool clear_own_errors(struct endpoint *endpoint, int fd)
{
	return witness_had_only_stamps(&stream_at(endpoint)->witness, fd);
}

static const struct endpoint_ops stream_ops = {
	.kind = ENDPOINT_STREAM,
	.poll = stream_poll,
	.send = stream_send,
	.recv = stream_recv,
	.use = use,
	.is_idle = is_idle,
	.lingers = lingers,
	.clear_own_errors = clear_own_errors,
	.blind_wait_ended = advance_now,
	.forget_fd = stream_forget_fd,
	.close = stream_close,
	.free = free_stream,
};

struct endpoint *stream_prepare(int fd)
{
	struct stream *stream = pool_take(&stream_pool);

	if (!stream)
		return NULL;
	stream->leg.fd = fd;
	stream->leg.witness = &stream->witness;
	stream->record = &unlisted;
	stream->stay.setback = REASON_NOT_BUSY;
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
	stream_lock(stream);
	bool is_new = stream->stage == STAGE_NEW && !stream->stay.heirs_reason;
	stream_unlock(stream);
	return is_new;
}
