/* Making and freeing a stream, and the calls of the program's that change it. */
#include <linux/tcp.h>
#include <sys/stat.h>

#include "base/pool.h"
#include "stream/internal.h"
#include "wait/descriptor.h"

static struct pool stream_pool = {.size = sizeof(struct stream)};

/* For a socket that is not connected, and so not in the status table. */
static struct record unlisted;

struct lease_terms stream_terms(struct stream *stream)
{
	return (struct lease_terms){.endpoint = &stream->endpoint,
				    .leg = &stream->leg,
				    .requests = &stream->requests,
				    .record = stream->record,
				    .stalled_at = stream->schedule.stalled_at,
				    .calls = &stream->lane_calls};
}

uint64_t inode_of(int fd)
{
	struct stat file;

	return fstat(fd, &file) == 0 ? file.st_ino : 0;
}

uint64_t stream_inode(struct stream *stream)
{
	if (!stream->inode)
		stream->inode = inode_of(stream->leg.fd);
	return stream->inode;
}

struct usage stream_lane_usage(const struct stream *stream)
{
	return (struct usage){stream->lane_calls.sends + stream->lane_calls.receives,
			      stream->record->lane_sent + stream->record->lane_received};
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

bool stream_may_be_behind(struct stream *stream, int fd)
{
	/* The inode is written before the stage. */
	return stream->stage != STAGE_LANE || inode_of(fd) == stream->inode;
}

bool stream_has_lane(struct stream *stream)
{
	enum stage stage = stream->stage;

	return stage == STAGE_PAIRING || stage == STAGE_IDLE || stage == STAGE_LANE;
}

void stream_set_route(struct stream *stream, const struct route *route, bool connected_here,
		      const struct address *local, const struct address *peer)
{
	stream_lock(stream);
	if (stream->record == &unlisted)
		stream->record = status_open(stream->leg.fd, local, peer);
	/* A connect that failed may be followed by one to somewhere else. */
	if (stream->stage == STAGE_NEW || (stream->stage == STAGE_TCP && !stream->schedule.calls)) {
		stream->leg.connected_here = connected_here;
		stream->stage = STAGE_TCP;
		route_take_first(stream, route);
		reuse_begin(stream, local, peer);
	}
	fallback_show(stream);
	stream_unlock(stream);
	if (stream->reuse.is_searching && !connected_here)
		reuse_search(stream);
	if (route && route->action == RULE_AUTO && route->after == 0)
		schedule_consider(stream);
}

void stream_prepare_dissolving(struct stream *stream)
{
	stream_release(stream, UNTIL_IT_PAIRS, AWAIT_NOTHING, REASON_SHUT_DOWN);
	stream_forsake(stream);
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
		if (stream->fallback.outlasts_connection)
			fallback_for_good(next, stream->fallback.for_good);
		next->fallback.outlasts_connection = stream->fallback.outlasts_connection;
		next->fallback.suspensions = stream->fallback.suspensions;
		if (stream->holders.reason)
			holders_add(next, stream->holders.suspects, REASON_EXEC);
	}
	/* Only an orphaned lease can be left, and the kernel has dropped unread bytes too. */
	if (stream_is_orphaned(stream))
		lease_take_last_bytes(stream->lease, &(struct last_bytes){0});
	fallback_for_good(stream, REASON_SHUT_DOWN);
	stream_unlock(stream);
	stream_forsake(stream);
	if (!endpoint)
		return;
	descriptor_replace(&stream->endpoint, endpoint);
	endpoint_put(endpoint);
}

static void advance_now(struct endpoint *endpoint)
{
	struct stream *stream = stream_at(endpoint);

	stream_lock(stream);
	lane_job_advance(stream);
	stream_unlock(stream);
}

/* It may have found no room, unseen by us. */
__attribute__((noinline)) static void note_late_plain_send(struct stream *stream)
{
	stream_lock(stream);
	if (stream->lease)
		lease_note_lack_of_room(stream->lease);
	endpoint_notify(&stream->endpoint);
	lane_job_advance(stream);
	stream_unlock(stream);
}

static void end_plain_send(struct stream *stream)
{
	stream->plain_sends--;
	if (unlikely(stream->endpoint.managed))
		note_late_plain_send(stream);
}

/* Sequentially consistent, like endpoint_begin_plain_wait(). */
static bool begin_plain_send(struct stream *stream)
{
	stream->plain_sends++;
	if (likely(!stream->endpoint.managed))
		return true;
	end_plain_send(stream);
	return false;
}

/* A lease that has left may read on for long, while sends need flags that only the kernel knows. */
__attribute__((noinline)) static bool begin_pinned_send(struct stream *stream)
{
	stream_lock(stream);
	bool is_plain = stream->fallback.for_good && !stream->leg.error &&
			!stream->requests.closed &&
			(!stream->lease || machine_has_resent(lease_machine(stream->lease)));
	stream->plain_sends += is_plain;
	stream_unlock(stream);
	return is_plain;
}

bool stream_begin_plain_call(struct stream *stream, enum direction direction)
{
	if (unlikely(stream->reuse.is_searching))
		reuse_search(stream);
	if (stream->endpoint.managed)
		return direction == SENDING && unlikely(stream->fallback.leaving_since) &&
		       begin_pinned_send(stream);
	return direction == SENDING ? begin_plain_send(stream)
				    : endpoint_begin_plain_wait(&stream->endpoint);
}

void stream_end_plain_call(struct stream *stream, enum direction direction, size_t bytes)
{
	if (direction == SENDING) {
		stream->leg.sent += bytes;
		stream->record->tcp_sent += bytes;
		end_plain_send(stream);
	} else {
		stream->leg.received += bytes;
		stream->record->tcp_received += bytes;
		atomic_store_explicit(&stream->evidence.has_read, true, memory_order_relaxed);
		endpoint_end_plain_wait(&stream->endpoint);
	}
	if (bytes)
		schedule_count_call(stream, direction);
	endpoint_put(&stream->endpoint);
}

/* The lease leaves, and passes this on to the kernel once the leg carries the stream. */
static int shut_down_lease(struct stream *stream, const struct machine *machine, int how)
{
	bool has_ended = machine->leg_events & POLLHUP;

	stream->requests.shut_read |= how != SHUT_WR;
	stream->requests.shut_write |= how != SHUT_RD;
	lease_note_shutdown(stream->lease);
	lane_job_advance(stream);
	endpoint_notify(&stream->endpoint);
	return has_ended ? -ENOTCONN : 0;
}

int stream_shutdown(struct stream *stream, int fd, int how)
{
	int result;

	if (how != SHUT_RD && how != SHUT_WR && how != SHUT_RDWR)
		return -EINVAL;
	stream_lock(stream);
	lane_job_advance(stream);
	const struct machine *machine = stream_machine(stream);
	if (machine) {
		result = shut_down_lease(stream, machine, how);
	} else {
		result = (int)sys_call(SYS_shutdown, fd, how);
		if (!result)
			fallback_for_good(stream, REASON_SHUT_DOWN);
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
	lane_job_advance(stream);
	int error = -leg_take_error(&stream->leg);
	stream_unlock(stream);
	return error;
}

static uint32_t milliseconds_since(uint64_t time, uint32_t most)
{
	return time ? (uint32_t)size_min((clock_now() - time) / MILLISECOND, most) : most;
}

void stream_correct_info(struct stream *stream, void *info, socklen_t length)
{
	const uint64_t *moved_at = stream->freshness.moved_at;
	struct tcp_info times = {0};
	size_t size = size_min(length, offsetof(struct tcp_info, tcpi_pmtu));

	memcpy(&times, info, size);
	stream_lock(stream);
	times.tcpi_last_data_sent =
		milliseconds_since(moved_at[SENDING], times.tcpi_last_data_sent);
	times.tcpi_last_ack_recv = milliseconds_since(moved_at[SENDING], times.tcpi_last_ack_recv);
	times.tcpi_last_data_recv =
		milliseconds_since(moved_at[RECEIVING], times.tcpi_last_data_recv);
	stream_unlock(stream);
	memcpy(info, &times, size);
}

void stream_note_class(struct stream *stream)
{
	stream_lock(stream);
	if (lane_job_has_stale_class(stream))
		fallback_drop_lane(stream, REASON_NEW_CLASS);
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
	call->ours = leg_reveal_options(&stream->leg);
}

void stream_end_option_call(struct stream *stream, const struct option_call *call)
{
	leg_cover_options(&stream->leg, &call->ours);
	if (call->resizes && stream_machine(stream)) {
		lease_resize(stream->lease);
		endpoint_notify(&stream->endpoint);
	}
	stream_unlock(stream);
}

void stream_restart_in_child(struct stream *stream, int fd)
{
	stream->rx_lock = stream->tx_lock = stream->syn_secret.lock = (struct lock){0};
	stream->plain_sends = stream->progress_waiters = 0;
	stream->freshness = (struct freshness){0};
	stream->leg.fd = fd;
	stream->leg.options = (struct leg_options){0};
	stream->reuse.ticket = 0;
	stream->reuse.is_searching = false;
	/* The parent still waits for a stopped writer, whose bytes will come on the leg. */
	if (stream->lease && !stream->leg.error)
		endpoint_set_managed(&stream->endpoint, false);
	lane_job_forget(stream);
	fallback_show(stream);
}

static void free_stream(struct endpoint *endpoint)
{
	struct stream *stream = stream_at(endpoint);

	INVARIANT(!stream->lane_job && !stream->lease && !stream->is_draining);
	if (stream->record != &unlisted)
		status_close(stream->record);
	holders_forget(stream);
	pool_give(&stream_pool, stream);
}

static bool is_idle(struct endpoint *endpoint)
{
	const struct stream *stream = stream_at(endpoint);
	enum stage stage = stream->stage;

	/* A send is counted before it ceases to be plain, so they are read in the other order. */
	return (stage == STAGE_PAIRING || stage == STAGE_LANE) && !stream->plain_sends &&
	       !stream->leg.sent && !stream->leg.received && !stream->record->lane_sent &&
	       !stream->record->lane_received;
}

static bool lingers(struct endpoint *endpoint)
{
	struct stream *stream = stream_at(endpoint);

	/* Without a lease, another holder may be counting on a registration that it shares. */
	return stream->stage == STAGE_LANE || (stream_has_lane(stream) && !stream->holders.reason);
}

struct syn_secret *stream_syn_secret(struct stream *stream)
{
	return &stream->syn_secret;
}

static bool clear_own_errors(struct endpoint *endpoint, int fd)
{
	return syn_secret_had_only_stamps(&stream_at(endpoint)->syn_secret, fd);
}

static const struct endpoint_ops stream_ops = {
	.kind = ENDPOINT_STREAM,
	.poll = stream_poll,
	.send = stream_send,
	.recv = stream_recv,
	.is_idle = is_idle,
	.lingers = lingers,
	.clear_own_errors = clear_own_errors,
	.plain_wait_ended = advance_now,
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
	stream->leg.syn_secret = &stream->syn_secret;
	stream->record = &unlisted;
	stream->fallback.setback = REASON_NOT_BUSY;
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
	stream_lock(stream);
	bool is_new = stream->stage == STAGE_NEW && !stream->holders.has_uncounted;
	stream_unlock(stream);
	return is_new;
}
