/*
 * The job that our thread runs for a stream with a lane. It takes that lane through:
 *
 *	pairing --proved--> lease --left--> idle --both ends tell RENEW--> lease ...
 *
 * One that takes a spare lane begins with a lease. It ends when the pairing fails, the lane breaks,
 * or the stream has no more use for it. An open stream may then begin another, as schedule.c says.
 */
#include "base/log.h"
#include "base/pool.h"
#include "core/control.h"
#include "peer/pairing.h"
#include "peer/verbs.h"
#include "stream/internal.h"
#include "stream/io_uring.h"
#include "wait/epoll.h"

#define CUT_OFF_PAUSE (100 * MILLISECOND)

/* A lease's job runs each second while there is traffic, and makes its slow checks this often. */
#define CHECK_INTERVAL (1500 * MILLISECOND)
/* After these, a lane cannot serve this connection again. */
#define SPENT (LANE_BROKEN | LANE_CRAMPED | LANE_HEARD(LANE_NOTE_CLOSED))
#define PEER_HAS_LEFT (LANE_HEARD(LANE_NOTE_LEAVE) | LANE_HEARD(LANE_NOTE_FOLLOW))

/* It holds a reference to its stream, and our thread. The stream's locks guard it. */
struct lane_job {
	uint64_t kept_by_pool;
	struct stream *stream;
	struct job job;
	enum reason ending; /* why it is to end, or REASON_NONE */

	/* Service thread only. */
	struct pairing pairing;
	bool is_pairing;

	struct lane *lane;
	struct spare *spare;  /* what the lane was taken as, or NULL if it came of the pairing */
	bool has_closed_lane; /* CLOSED has been told or heard */
	bool is_watched;      /* every wait that begins now looks at the lease */
	bool was_put_off; /* the job ran while a thread of the program was beginning the lease */
	bool told_renew;
	uint64_t idle_since, next_check;
};

static struct pool lane_job_pool = {.size = sizeof(struct lane_job)};

void lane_job_wake(struct stream *stream)
{
	if (stream->lane_job)
		service_post(&stream->lane_job->job);
}

void lane_job_end_soon(struct stream *stream, enum reason reason)
{
	if (stream->lane_job && !stream->lane_job->ending)
		stream->lane_job->ending = reason;
	lane_job_wake(stream);
}

void lane_job_note_leg(struct stream *stream)
{
	if (stream->lane_job)
		stream->lane_job->pairing.leg = stream->leg.fd;
}

bool lane_job_is_ending(const struct stream *stream)
{
	return stream->lane_job && stream->lane_job->ending;
}

const struct lane *lane_job_lane(const struct stream *stream)
{
	return stream->lane_job ? stream->lane_job->lane : NULL;
}

bool lane_job_has_stale_class(const struct stream *stream)
{
	const struct lane_job *self = stream->lane_job;

	if (!self || !self->lane || !self->lane->ops->fabric || stream->route->names_class)
		return false;
	return socket_traffic_class(stream->leg.fd) !=
	       (self->spare ? spare_class(self->spare) : self->pairing.socket_class);
}

static void notify(void *owner, enum lane_event event)
{
	struct lane_job *self = owner;

	/* A lease trims its lane at its own pace. */
	if (event == LANE_EVENT_TRIM)
		return;
	endpoint_notify(&self->stream->endpoint);
	if (event == LANE_EVENT_NEWS)
		service_post(&self->job);
	if (!self->stream->freshness.is_steady && self->stream->stage == STAGE_LANE)
		freshness_watch(self->stream);
}

static void log_outcome(const struct pairing *pairing, const struct lane *lane, enum reason reason)
{
	char local[ADDRESS_TEXT_BYTES], peer[ADDRESS_TEXT_BYTES];

	if (log_threshold < LOG_LEVEL_INFO)
		return;
	address_format(&pairing->local, local);
	address_format(&pairing->peer, peer);
	if (lane && reason == REASON_NONE)
		log_line("descriptor %d: %s to %s has a lane over %s", pairing->leg, local, peer,
			 lane->ops->name);
	else
		log_line("descriptor %d: %s to %s stays on tcp: %s (%s)", pairing->leg, local, peer,
			 reason_name(reason), reason_text(reason));
}

/* These come of the process, or of the connection itself. Anything else may be over tomorrow. */
static bool is_final(enum reason reason)
{
	switch (reason) {
	case REASON_SANDBOX:
	case REASON_OLD_KERNEL:
	case REASON_WEAK_PROOF:
	case REASON_DIRECT_REFUSED:
	case REASON_SHUT_DOWN:
	case REASON_HIDDEN_IO:
	case REASON_PEER_CLOSED:
		return true;
	default:
		return false;
	}
}

/* An end that has said nothing in this epoch may still be in the last. */
static bool can_become_spare(const struct lane_job *self)
{
	struct lane *lane = self->lane;
	uint32_t news = lane->ops->news(lane);

	if (self->ending || news & (LANE_BROKEN | LANE_CRAMPED) ||
	    !(self->has_closed_lane || news & LANE_HEARD(LANE_NOTE_CLOSED)))
		return false;
	if (self->spare)
		return news;
	return spare_can_come_of(&self->pairing) &&
	       history_pays_for_leases(reuse_history(self->stream));
}

static void ignore_stray_event(struct job *job)
{
	(void)job;
}

/* Call it with both locks, and it releases them. */
static void end(struct lane_job *self, enum reason reason)
{
	struct stream *stream = self->stream;
	struct lane *lane = self->lane;
	bool is_kept = lane && can_become_spare(self);

	if (!self->spare)
		reuse_note_pairing(stream, is_kept);
	if (lane) {
		self->lane = NULL;
		stream_unlock(stream);
		if (is_kept) {
			spare_keep(self->spare, lane, &self->pairing);
		} else {
			lane->ops->destroy(lane);
			spare_discard(self->spare);
		}
		stream_lock(stream);
	}
	service_cancel(&self->job);
	freshness_unwatch(stream);
	stream->lane_job = NULL;
	/* An attempt that a shutdown cuts short must not hide why the earlier ones failed. */
	if (reason != REASON_SHUT_DOWN || !stream->schedule.failing_since)
		stream->fallback.setback = reason;
	stream->stage = STAGE_TCP;
	if (stream->fallback.for_good || is_final(reason))
		fallback_for_good(stream, reason);
	else if (route_is_to_blame(reason) && self->pairing.route == stream->route)
		fallback_suspend(stream, reason);
	else if (lane || !fallback_reason(stream)) /* else the cause has set its own pause */
		schedule_another_attempt(stream);
	fallback_show(stream);
	bool may_run_again = stream->leg.has_stray_watch;
	stream_unlock(stream);
	stream_announce_progress(stream);
	if (may_run_again)
		self->job.run = ignore_stray_event;
	else
		pool_give(&lane_job_pool, self);
	endpoint_put(&stream->endpoint);
	service_release();
}

/* Leases. */

/* A first lease may also go by the calls that made the connection busy. */
static bool sees_readers_waits(struct stream *stream)
{
	const struct evidence *evidence = &stream->evidence;

	return evidence->waits_here || endpoint_is_awaited(&stream->endpoint) ||
	       (evidence->has_read && !stream->endpoint.nonblocking &&
		!stream->schedule.stalled_at);
}

void lane_job_update_requests(struct stream *stream)
{
	bool is_watched = stream->lane_job && stream->lane_job->is_watched;

	stream->requests.may_switch_tx = is_watched && !stream->plain_sends;
	stream->requests.may_switch_rx =
		is_watched && !stream->endpoint.plain_input_waits && sees_readers_waits(stream);
}

void lane_job_advance(struct stream *stream)
{
	if (!stream->lease)
		return;
	lane_job_update_requests(stream);
	lease_advance(stream->lease);
	if (lease_has_stopped(stream->lease))
		closing_finish(stream);
	if (machine_is_running(lease_machine(stream->lease)))
		return;
	if (!stream->fallback.leaving_since)
		stream->fallback.leaving_since = clock_now();
	stream_announce_progress(stream);
}

static bool would_bypass_encryption(const struct stream *stream)
{
	return stream->lane_job->lane->ops->fabric &&
	       verbs_check_encryption(stream->leg.fd, stream->route) == REASON_ENCRYPTED;
}

static enum reason find_obstacle(struct stream *stream)
{
	if (stream->requests.closed || !leg_is_established(stream->leg.fd))
		return REASON_SHUT_DOWN;
	/* A fork or a spawn that another thread has begun may not have seen this socket. */
	if (fork_is_under_way() || (spawn_is_under_way() && !sys_fcntl(stream->leg.fd, F_GETFD, 0)))
		holders_add(stream, suspects_of_spawns(), REASON_EXEC);
	if (!fallback_reason(stream) && endpoint_is_in_unseen_set(&stream->endpoint))
		return REASON_FOREIGN_EPOLL;
	return stream->lane_job->ending ? stream->lane_job->ending : fallback_reason(stream);
}

static void show_lease(struct stream *stream, const struct lane *lane)
{
	stream->record->lane_path = path_of_lane(lane);
	if (lane->ops->fabric)
		stream->record->fabric = lane->ops->fabric(lane);
	stream->record->reason = REASON_NO_READER;
}

/* With both locks, which it lets go of for a while. The lane is at the start of an epoch. */
static enum reason begin_lease(struct lane_job *self)
{
	struct stream *stream = self->stream;
	struct lease_terms terms = stream_terms(stream);

	terms.job = &self->job;
	terms.has_fixed_buffer = stream->route->buffer != RULE_UNSET;
	terms.is_brief = self->spare;
	stream_inode(stream);
	struct lease *lease = lease_create(&terms, self->lane);
	if (!lease)
		return REASON_NO_MEMORY;
	endpoint_load_settings(&stream->endpoint, stream->leg.fd);
	if (stream->route->spin != RULE_UNSET)
		stream->endpoint.spin = stream->route->spin;
	self->next_check = clock_after(CHECK_INTERVAL);
	stream->fallback.leaving_since = 0;
	stream->lease = lease;
	stream->stage = STAGE_LANE;
	passing_begin_lease(stream);
	schedule_note_lease(stream);
	show_lease(stream, self->lane);

	/* Only once every epoll set has been told may the machine say that the lane is watched. */
	stream_unlock(stream);
	endpoint_set_managed(&stream->endpoint, true);
	stream_lock(stream);
	self->is_watched = true;
	lane_job_advance(stream);
	if (lease_has_stopped(lease) || self->was_put_off)
		service_post(&self->job);
	return REASON_NONE;
}

/* With both locks, which it lets go of for a while. */
static void retire_lease(struct lane_job *self)
{
	struct stream *stream = self->stream;
	const struct machine *machine = lease_machine(stream->lease);
	const struct requests *requests = &stream->requests;
	enum reason reason = machine->reason ? machine->reason : REASON_SHUT_DOWN;

	self->has_closed_lane = (machine->told | machine->news) & LANE_HEARD(LANE_NOTE_CLOSED);
	/* A peer that has paired, and then says nothing, has no reader that we can see. */
	stream->fallback.setback = reason == REASON_PEER_SILENT ? REASON_NO_READER : reason;
	passing_end_lease(stream);
	fallback_show(stream);
	if (!requests->closed)
		log_info("descriptor %d is back on tcp: %s (%s)", stream->leg.fd,
			 reason_name(stream->fallback.setback),
			 reason_text(stream->fallback.setback));
	if (is_final(reason) || stream->leg.error)
		fallback_for_good(stream, reason);
	else if (requests->shut_read || requests->shut_write || self->has_closed_lane)
		fallback_for_good(stream, REASON_SHUT_DOWN);
	/* The kernel does not know our error, and a closed leg is in no epoll set. */
	if (!stream->leg.error && !requests->closed) {
		stream_unlock(stream);
		endpoint_set_managed(&stream->endpoint, false);
		stream_lock(stream);
	}
	stream->evidence.has_read = !machine_lane_unread(machine);
	stream->evidence.waits_here = false;
	lease_destroy(stream->lease);
	stream->lease = NULL;
	stream->requests =
		(struct requests){.closed = requests->closed, .is_exiting = requests->is_exiting};
	stream->stage = STAGE_IDLE;
	self->is_watched = self->told_renew = false;
	self->idle_since = clock_now();
	service_post_at(&self->job, self->idle_since + IDLE_LIMIT);
	schedule_note_lease_end(stream, reason);
	stream_announce_progress(stream);
}

/* Whether this end could take a lease now. If not, a later call on TCP will ask again. */
static bool is_willing(struct lane_job *self)
{
	struct stream *stream = self->stream;

	schedule_at_next_call(stream);
	/* The lane returns when its reader does. */
	if (schedule_is_paused(stream) ||
	    (!stream->evidence.has_read && leg_unread(stream->leg.fd)))
		return false;
	if (stream->fallback.setback == REASON_CUT_OFF &&
	    !leg_has_answered(stream->leg.fd, clock_now() - self->idle_since)) {
		schedule_pause(stream, CUT_OFF_PAUSE);
		return false;
	}
	holders_look(stream);
	return !fallback_reason(stream);
}

/* The limit is for the end that keeps the lane waiting. */
static bool has_waited_too_long(const struct lane_job *self)
{
	return (fallback_reason(self->stream) || !self->told_renew) &&
	       clock_now() - self->idle_since >= IDLE_LIMIT;
}

static enum reason reason_to_end(struct lane_job *self, uint32_t news)
{
	const struct stream *stream = self->stream;

	if (self->ending)
		return self->ending;
	if (stream->requests.closed || stream->fallback.for_good || news & SPENT ||
	    has_waited_too_long(self))
		return stream->fallback.setback;
	return REASON_NONE;
}

/* A path that has died looks like a reader that has stopped, until the lane breaks. */
static void forgive_stalls(struct stream *stream)
{
	stream->schedule.stalled_at = stream->schedule.unpaid = 0;
	stream->schedule.not_before_calls = 0;
	stream->fallback.setback = REASON_LANE_FAILED;
	schedule_pause(stream, 0);
}

/* Returns why the job must end, if it must. */
static enum reason run_idle(struct lane_job *self)
{
	struct stream *stream = self->stream;
	struct lane *lane = self->lane;

	lane->ops->refresh(lane);
	uint32_t news = lane->ops->news(lane);
	if (news & LANE_BROKEN && lane->ops->fabric && stream->fallback.setback == REASON_STALLED)
		forgive_stalls(stream);
	enum reason reason = reason_to_end(self, news);
	if (reason || !is_willing(self))
		return reason;
	reason = find_obstacle(stream);
	if (reason)
		return reason == fallback_reason(stream) && !stream->fallback.for_good ? REASON_NONE
										       : reason;

	/* From here on, it is the peer's notes that run the job. */
	schedule_nothing(stream);
	if (!self->told_renew && news & PEER_HAS_LEFT) {
		self->told_renew = true;
		lane->ops->tell(lane, LANE_NOTE_RENEW, 0);
	}
	if (!self->told_renew || !(news & LANE_HEARD(LANE_NOTE_RENEW)))
		return REASON_NONE;
	if (would_bypass_encryption(stream))
		return REASON_ENCRYPTED;
	lane->ops->renew(lane);
	return begin_lease(self);
}

/* Pairing. */

static enum reason take_lane(struct lane_job *self, struct lane *lane)
{
	self->lane = lane;

	enum reason obstacle = find_obstacle(self->stream);
	if (!obstacle && lane_job_has_stale_class(self->stream))
		obstacle = REASON_NEW_CLASS;
	/* It has come too late for this connection, but may serve the next. */
	if (obstacle == REASON_SHUT_DOWN) {
		lane->ops->tell(lane, LANE_NOTE_CLOSED, 0);
		lane->ops->tell(lane, LANE_NOTE_LEAVE, 0);
		self->has_closed_lane = true;
	}
	return obstacle ? obstacle : begin_lease(self);
}

static void pairing_done(struct pairing *pairing, struct lane *lane, enum reason reason)
{
	struct lane_job *self = container_of(pairing, struct lane_job, pairing);

	self->is_pairing = false;
	stream_lock(self->stream);
	if (lane)
		reason = take_lane(self, lane);
	log_outcome(pairing, lane, reason);
	if (reason)
		end(self, reason);
	else
		stream_unlock(self->stream);
}

/* A connection that is closed, or half closed, may yet leave a spare. */
static enum reason objection_to_pairing(struct lane_job *self)
{
	const struct stream *stream = self->stream;
	enum reason reason = fallback_reason(stream);
	bool has_ended = reason ? reason == REASON_SHUT_DOWN : stream->requests.closed;

	if (has_ended && !self->ending && self->is_pairing && stream->reuse.pays &&
	    pairing_go_on_for_spare(&self->pairing))
		return REASON_NONE;
	if (stream->requests.closed)
		return REASON_NOT_BUSY;
	return self->ending ? self->ending : reason;
}

static void run_pairing(struct lane_job *self)
{
	struct stream *stream = self->stream;

	if (!self->is_pairing)
		io_uring_avoid(stream);
	stream_lock(stream);
	if (!self->is_pairing)
		holders_look(stream);
	enum reason objection = objection_to_pairing(self);
	if (objection && !self->is_pairing) {
		end(self, objection);
		return;
	}
	fallback_show(stream);
	stream_unlock(stream);

	if (objection) {
		pairing_cancel(&self->pairing, objection);
	} else if (!self->is_pairing) {
		self->is_pairing = true;
		pairing_start(&self->pairing);
	}
}

/* Pairing looks each time, but a process that lives on spare lanes may never pair again. */
static void look_for_rings_now_and_then(struct stream *stream)
{
	static uint64_t next_look;

	if (clock_until(next_look))
		return;
	next_look = clock_after(SECOND);
	io_uring_avoid(stream);
}

/* Not at once: most programs soon arm a one-shot registration again, which moves it. */
static void look_for_fired_one_shots(struct stream *stream)
{
	stream_lock(stream);
	bool has_waited = stream->lease && !clock_until(stream->schedule.leased_at + FRESH_PERIOD);
	stream_unlock(stream);
	if (has_waited)
		epoll_find_fired(&stream->endpoint);
}

/* For causes of which no call of the program's tells. */
static void check_lease(struct lane_job *self)
{
	passing_check(self->stream);
	if (clock_until(self->next_check))
		return;
	self->next_check = clock_after(CHECK_INTERVAL);
	if (would_bypass_encryption(self->stream))
		fallback_drop_lane(self->stream, REASON_ENCRYPTED);
}

static void run(struct job *job)
{
	struct lane_job *self = container_of(job, struct lane_job, job);
	struct stream *stream = self->stream;

	if (stream->stage == STAGE_PAIRING) {
		run_pairing(self);
		return;
	}
	if (self->spare)
		look_for_rings_now_and_then(stream);
	if (stream->endpoint.plain_input_waits)
		look_for_fired_one_shots(stream);
	stream_lock(stream);
	self->was_put_off = stream->lease && !self->is_watched;
	if (self->was_put_off) {
		stream_unlock(stream);
		return;
	}
	closing_check_leg(stream);
	if (stream_machine(stream))
		check_lease(self);
	lane_job_advance(stream);
	if (stream->lease && lease_has_stopped(stream->lease))
		retire_lease(self);
	freshness_review(stream);

	enum reason reason = stream->lease ? REASON_NONE : run_idle(self);
	if (reason)
		end(self, reason);
	else
		stream_unlock(stream);
}

/* With a hold on our thread. */
static void open_job(struct lane_job *self, struct stream *stream, enum stage stage)
{
	endpoint_get(&stream->endpoint);
	self->stream = stream;
	self->job.run = run;
	stream->lane_job = self;
	stream->stage = stage;
}

void lane_job_take_spare(struct stream *stream, struct spare *spare)
{
	struct lane_job *self = pool_take(&lane_job_pool);

	/* The lane's own hold keeps the thread running, so another cannot fail. */
	if (!self || service_hold()) {
		spare_give_up(spare);
		return;
	}
	open_job(self, stream, STAGE_IDLE);
	self->spare = spare;
	self->lane = spare_lane(spare);
	self->lane->ops->hand_over(self->lane, notify, self);
	stream_inode(stream);

	enum reason obstacle = find_obstacle(stream);
	if (!obstacle)
		obstacle = begin_lease(self);
	if (obstacle)
		lane_job_end_soon(stream, obstacle);
}

static void begin(struct stream *stream)
{
	struct pairing pairing = {.offers = stream->leg.connected_here,
				  .had_lane = stream->schedule.had_lane,
				  .leg = stream->leg.fd,
				  .syn_secret = &stream->syn_secret,
				  .route = stream->route,
				  .notify = notify,
				  .done = pairing_done};

	/* It may still be connecting. */
	if (!address_of_peer(&pairing.peer, stream->leg.fd) ||
	    !address_of_local_end(&pairing.local, stream->leg.fd))
		return;
	struct lane_job *self = pool_take(&lane_job_pool);
	enum reason reason = self ? pairing_hold(&pairing) : REASON_NO_MEMORY;
	if (reason) {
		if (self)
			pool_give(&lane_job_pool, self);
		log_outcome(&pairing, NULL, reason);
		stream->fallback.setback = reason;
		schedule_another_attempt(stream);
	} else {
		closing_prepare();
		reuse_end_search(stream);
		self->pairing = pairing;
		self->pairing.owner = self;
		open_job(self, stream, STAGE_PAIRING);
		/* The lane holds the thread from here on, also while it is a spare. */
		control_watch();
		if (pairing_would_wait(&pairing))
			service_post_unhurried(&self->job);
		else
			service_post(&self->job);
	}
	fallback_show(stream);
}

void lane_job_seek(struct stream *stream)
{
	if (stream->stage == STAGE_TCP) {
		begin(stream);
	} else if (stream->stage == STAGE_IDLE) {
		schedule_nothing(stream);
		lane_job_wake(stream);
	}
}

void lane_job_forget(struct stream *stream)
{
	if (!stream->lane_job)
		return;
	if (stream->lease)
		lease_destroy(stream->lease);
	pool_give(&lane_job_pool, stream->lane_job);
	stream->lease = NULL;
	stream->lane_job = NULL;
	stream->requests = (struct requests){0};
	stream->stage = stream->fallback.for_good ? STAGE_PINNED : STAGE_TCP;
	schedule_at_next_call(stream);
	endpoint_put(&stream->endpoint);
}
