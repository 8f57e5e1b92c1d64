/* Deciding that a connection is worth a lane, and taking the lane that pairing gives. */
#include <sys/stat.h>

#include "base/fork.h"
#include "base/guard.h"
#include "base/log.h"
#include "stream/internal.h"
#include "stream/io_uring.h"
#include "stream/share.h"

#define BUSY_BYTES ((uint64_t)64 * 1024)
#define BUSY_CALLS 32
/* A connection that is over this soon could not have used its lane. */
#define BUSY_AGE (2 * MILLISECOND)
#define RETRY_FACTOR 4
/* Any user may enlarge a send buffer this far, with the kernel's default limits. */
#define ANY_LEG_TAKES ((size_t)256 * 1024)

static uint64_t bytes_moved(const struct stream *stream)
{
	return stream->machine.tcp_sent + stream->machine.tcp_received;
}

void stream_plan_pairing(struct stream *stream)
{
	bool by_default = stream->route->after == RULE_UNSET;

	stream->pair_at_bytes = by_default ? BUSY_BYTES : stream->route->after;
	stream->pair_at_calls = by_default ? BUSY_CALLS : UINT32_MAX;
	stream->pair_after = by_default ? clock_after(BUSY_AGE) : 0;
	stream->stage = STAGE_COUNTING;
}

/* The two ends count calls differently but bytes alike, so they meet again at a power of four. */
static void plan_another_attempt(struct stream *stream, enum reason reason)
{
	uint64_t mark = RETRY_FACTOR * RETRY_FACTOR * RETRY_FACTOR * RETRY_FACTOR;

	while (mark <= bytes_moved(stream))
		mark *= RETRY_FACTOR;
	stream->pair_at_bytes = mark;
	stream->pair_at_calls = UINT32_MAX;
	stream->record->reason = (uint8_t)reason;
	stream->stage = STAGE_COUNTING;
}

/* A lane that broke before any word from the peer was a pairing that only this end finished. */
bool stream_start_afresh(struct stream *stream)
{
	struct machine *machine = &stream->machine;

	if (machine->news != LANE_BROKEN || machine->wants_leave || machine->closed ||
	    machine->shut_read || machine->shut_write || machine->error || stream->share)
		return false;
	machine->course = COURSE_RUNNING;
	machine->reason = REASON_NONE;
	machine->news = machine->told = machine->leg_events = 0;
	stream->stopped = stream->is_watched = false;
	stream->watched_events = 0;
	stream->tick_at = 0;
	plan_another_attempt(stream, REASON_LANE_FAILED);
	return true;
}

static void log_outcome(const struct stream *stream, const struct lane *lane, enum reason reason)
{
	char local[ADDRESS_TEXT_BYTES], peer[ADDRESS_TEXT_BYTES];

	if (log_threshold < LOG_LEVEL_INFO)
		return;
	address_format(&stream->pairing.local, local);
	address_format(&stream->pairing.peer, peer);
	if (lane && reason == REASON_NONE)
		log_line("%s to %s has a lane over %s", local, peer,
			 lane->ops->transport == LANE_SHM ? "shm" : "verbs");
	else
		log_line("%s to %s stays on tcp: %s", local, peer, reason_name(reason));
}

static void begin_pairing(struct stream *stream)
{
	struct pairing *pairing = &stream->pairing;

	*pairing =
		(struct pairing){.offers = stream->machine.connected_here, .route = stream->route};
	/* It may still be connecting. */
	if (!address_of_peer(&pairing->peer, stream->machine.leg) ||
	    !address_of_local_end(&pairing->local, stream->machine.leg))
		return;
	int error = service_hold();
	if (error) {
		enum reason reason =
			error == -EAGAIN ? REASON_NO_THREAD : pairing_reason_for(error);

		log_outcome(stream, NULL, reason);
		plan_another_attempt(stream, reason);
		return;
	}
	endpoint_get(&stream->endpoint);
	stream->stage = STAGE_PAIRING;
	stream->record->reason = REASON_PAIRING;
	service_post(&stream->job);
}

void stream_consider_pairing(struct stream *stream)
{
	if (bytes_moved(stream) < stream->pair_at_bytes && stream->calls < stream->pair_at_calls)
		return;
	/* Starting a thread takes locks in libc that the interrupted code may hold. */
	if (clock_until(stream->pair_after) || guard_is_in_handler() || fork_memory_is_borrowed())
		return;
	stream_lock(stream);
	if (stream->stage == STAGE_COUNTING && !stream->machine.closed)
		begin_pairing(stream);
	stream_unlock(stream);
}

static void wake_job(struct bell *bell)
{
	service_post(&container_of(bell, struct stream, bell)->job);
}

/* At a hand-back, whatever the lane keeps has to fit into the leg. */
static void limit_to_what_leg_takes(const struct stream *stream, struct lane *lane)
{
	size_t room = leg_send_buffer(stream->machine.leg) / 2;

	if (lane->ops->limit && stream->route->buffer == RULE_UNSET)
		lane->ops->limit(lane, room > ANY_LEG_TAKES ? room : ANY_LEG_TAKES);
}

/* With both locks. */
static enum reason attach(struct stream *stream, struct lane *lane)
{
	struct machine *machine = &stream->machine;
	struct stat socket = {0};

	if (machine->closed || machine->wants_leave || !leg_is_established(machine->leg))
		return REASON_SHUT_DOWN;
	fstat(machine->leg, &socket);
	stream->inode = socket.st_ino;
	stream->bell = (struct bell){.rung = wake_job};
	int error = bell_open(&stream->bell);
	if (error)
		return pairing_reason_for(error);
	error = service_watch(machine->leg, 0, &stream->job);
	if (error || !share_take_for_lane(stream)) {
		service_unwatch(machine->leg);
		bell_close(&stream->bell);
		return error ? REASON_NO_MEMORY : REASON_SHARED;
	}
	endpoint_load_settings(&stream->endpoint, machine->leg);
	if (stream->route->spin != RULE_UNSET)
		stream->endpoint.spin = stream->route->spin;
	limit_to_what_leg_takes(stream, lane);
	machine_start(machine, lane);
	stream->stage = STAGE_LANE;
	stream->record->lane_path = lane->ops->transport == LANE_SHM ? PATH_SHM : PATH_VERBS;
	stream->record->path = stream->record->lane_path;
	stream->record->reason = REASON_NONE;
	return REASON_NONE;
}

/* A stranger can cause the first four, and must not so keep a connection on TCP for good. */
static bool may_pass(enum reason reason)
{
	switch (reason) {
	case REASON_PEER_USER:
	case REASON_PEER_VERSION:
	case REASON_WRONG_KEY:
	case REASON_PORT_TAKEN:
	case REASON_PEER_SILENT:
	case REASON_NO_DESCRIPTORS:
	case REASON_NO_MEMORY:
	case REASON_NO_THREAD:
	case REASON_NO_LOCKED_MEMORY:
	case REASON_NO_QUEUE_PAIR:
	case REASON_NO_DEVICE:
		return true;
	default:
		return false;
	}
}

/* The stage changes last, since another attempt may begin as soon as it has. */
static void give_up_pairing(struct stream *stream, enum reason reason)
{
	struct machine *machine = &stream->machine;

	stream_lock(stream);
	service_cancel(&stream->job);
	if (may_pass(reason) && !machine->wants_leave) {
		plan_another_attempt(stream, reason);
	} else {
		machine->wants_leave = false;
		stream->stage = STAGE_COUNTING;
		stream_stay_on_tcp(stream, reason);
	}
	stream_unlock(stream);
	endpoint_put(&stream->endpoint);
	service_release();
}

static void pairing_done(struct pairing *pairing, struct lane *lane, enum reason reason)
{
	struct stream *stream = container_of(pairing, struct stream, pairing);

	stream->is_pairing = false;
	if (lane) {
		stream_lock(stream);
		reason = attach(stream, lane);
		stream_unlock(stream);
	}
	log_outcome(stream, lane, reason);
	if (reason != REASON_NONE) {
		if (lane)
			lane->ops->destroy(lane);
		give_up_pairing(stream, reason);
		return;
	}
	/* Only once every epoll set has been told may the machine say that the lane is watched. */
	endpoint_set_managed(&stream->endpoint, true);
	stream_lock(stream);
	stream->is_watched = true;
	stream_advance(stream);
	stream_unlock(stream);
}

void stream_run_pairing_job(struct stream *stream)
{
	struct pairing *pairing = &stream->pairing;

	if (!stream->is_pairing)
		io_uring_avoid(stream);
	stream_lock(stream);
	bool is_wanted = !stream->machine.wants_leave && !stream->machine.closed;
	stream_unlock(stream);

	if (stream->is_pairing) {
		if (!is_wanted)
			pairing_cancel(pairing, REASON_NOT_BUSY);
	} else if (is_wanted) {
		stream->is_pairing = true;
		pairing->notify = stream_notify;
		pairing->owner = stream;
		pairing->done = pairing_done;
		pairing_start(pairing);
	} else {
		give_up_pairing(stream, REASON_NOT_BUSY);
	}
}
