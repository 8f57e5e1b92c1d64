/*
 * A booking is a stream's claim on one lane. Its job runs on our thread, and takes it through:
 *
 *	pairing --proved--> lease --left--> idle --both ends tell RENEW--> lease ...
 *
 * One that takes a spare lane begins with a lease. It ends when the pairing fails, the lane breaks,
 * or the stream has no more use for it. An open stream may then book again, as schedule.c says.
 */
#include "base/log.h"
#include "base/pool.h"
#include "core/control.h"
#include "peer/pairing.h"
#include "stream/internal.h"
#include "stream/io_uring.h"
#include "stream/share.h"
#include "transport/budget.h"

/* A lane that waits longer than this for its next lease is not worth its memory. */
#define IDLE_LIMIT (30 * SECOND)
#define CUT_OFF_PAUSE (100 * MILLISECOND)
/* After these, a lane cannot serve this connection again. */
#define SPENT (LANE_BROKEN | LANE_CRAMPED | LANE_HEARD(LANE_NOTE_END))
#define PEER_HAS_LEFT (LANE_HEARD(LANE_NOTE_LEAVE) | LANE_HEARD(LANE_NOTE_FOLLOW))

/* It holds a reference to its stream, and our thread. The stream's locks guard it. */
struct booking {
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
	bool is_kept_while_off;
	uint64_t idle_since;
};

static struct pool booking_pool = {.size = sizeof(struct booking)};

void booking_wake(struct stream *stream)
{
	if (stream->booking)
		service_post(&stream->booking->job);
}

void booking_end_soon(struct stream *stream, enum reason reason)
{
	if (stream->booking && !stream->booking->ending)
		stream->booking->ending = reason;
	booking_wake(stream);
}

void booking_note_leg(struct stream *stream)
{
	if (stream->booking)
		stream->booking->pairing.leg = stream->leg.fd;
}

bool booking_is_ending(const struct stream *stream)
{
	return stream->booking && stream->booking->ending;
}

const struct lane *booking_lane(const struct stream *stream)
{
	return stream->booking ? stream->booking->lane : NULL;
}

bool booking_has_stale_class(const struct stream *stream)
{
	const struct booking *booking = stream->booking;

	if (!booking || !booking->lane || !booking->lane->ops->fabric || stream->route->names_class)
		return false;
	return socket_traffic_class(stream->leg.fd) !=
	       (booking->spare ? spare_class(booking->spare) : booking->pairing.socket_class);
}

static void notify(void *owner, enum lane_event event)
{
	struct booking *booking = owner;

	/* A lease trims its lane at its own pace. */
	if (event == LANE_EVENT_TRIM)
		return;
	endpoint_notify(&booking->stream->endpoint);
	if (event == LANE_EVENT_NEWS)
		service_post(&booking->job);
}

static void log_outcome(const struct pairing *pairing, const struct lane *lane, enum reason reason)
{
	char local[ADDRESS_TEXT_BYTES], peer[ADDRESS_TEXT_BYTES];

	if (log_threshold < LOG_LEVEL_INFO)
		return;
	address_format(&pairing->local, local);
	address_format(&pairing->peer, peer);
	if (lane && reason == REASON_NONE)
		log_line("%s to %s has a lane over %s", local, peer, lane->ops->name);
	else
		log_line("%s to %s stays on tcp: %s", local, peer, reason_name(reason));
}

/* These come of the process, or of the connection itself. Anything else may be over tomorrow. */
static bool is_final(enum reason reason)
{
	switch (reason) {
	case REASON_SANDBOX:
	case REASON_OLD_KERNEL:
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
static bool lane_can_be_parked(const struct booking *booking)
{
	struct lane *lane = booking->lane;
	uint32_t news = lane->ops->news(lane);

	if (booking->ending || news & (LANE_BROKEN | LANE_CRAMPED) ||
	    !(booking->has_closed_lane || news & LANE_HEARD(LANE_NOTE_CLOSED)))
		return false;
	if (booking->spare)
		return news;
	return spare_can_come_of(&booking->pairing) &&
	       habit_pays_for_leases(booking->stream->reuse.habit);
}

static void ignore_stray_event(struct job *job)
{
	(void)job;
}

/* Call it with both locks, and it releases them. */
static void end(struct booking *booking, enum reason reason)
{
	struct stream *stream = booking->stream;
	struct lane *lane = booking->lane;
	bool parks = lane && lane_can_be_parked(booking);

	if (!booking->spare)
		reuse_note_pairing(stream, parks);
	if (lane) {
		booking->lane = NULL;
		stream_unlock(stream);
		if (parks) {
			spare_park(booking->spare, lane, &booking->pairing);
		} else {
			lane->ops->destroy(lane);
			spare_discard(booking->spare);
		}
		stream_lock(stream);
	}
	service_cancel(&booking->job);
	stream->booking = NULL;
	stream->stay.setback = reason;
	stream->stage = STAGE_TCP;
	/* Without a lane, the heirs were all that stood in the way of a first attempt. */
	if (stream->stay.for_good || is_final(reason))
		stay_for_good(stream, reason);
	else if (route_is_to_blame(reason) && booking->pairing.route == stream->route)
		stay_suspend(stream, reason);
	else if (lane || !stay_reason(stream))
		schedule_another_attempt(stream);
	stay_show(stream);
	bool may_run_again = stream->leg.has_stray_watch;
	stream_unlock(stream);
	stay_announce_progress(stream);
	if (may_run_again)
		booking->job.run = ignore_stray_event;
	else
		pool_give(&booking_pool, booking);
	endpoint_put(&stream->endpoint);
	service_release();
}

/* Leases. */

void booking_update_wishes(struct stream *stream)
{
	bool is_watched = stream->booking && stream->booking->is_watched;

	stream->wishes.may_switch_tx = is_watched && !stream->blind_sends;
	stream->wishes.may_switch_rx = is_watched && !stream->endpoint.blind_waits;
}

void booking_advance(struct stream *stream)
{
	if (!stream->lease)
		return;
	share_heed_relatives(stream);
	booking_update_wishes(stream);
	lease_advance(stream->lease);
	share_serve_relatives(stream);
	if (lease_has_stopped(stream->lease))
		closing_finish(stream);
	if (lease_machine(stream->lease)->course != COURSE_RUNNING)
		stay_announce_progress(stream);
}

static enum reason find_obstacle(struct stream *stream)
{
	if (stream->wishes.closed || !leg_is_established(stream->leg.fd))
		return REASON_SHUT_DOWN;
	/* A spawn that another thread has begun may not have seen this socket. */
	if (heirs_are_being_made() && sys_fcntl(stream->leg.fd, F_GETFD, 0) == 0) {
		const struct heirs heirs = heirs_of_spawns_under_way();

		stay_for_heirs(stream, &heirs, REASON_EXEC);
	}
	return stream->booking->ending ? stream->booking->ending : stay_reason(stream);
}

static void show_lease(struct stream *stream, const struct lane *lane)
{
	stream->record->lane_path = path_of_lane(lane);
	if (lane->ops->fabric)
		stream->record->fabric = lane->ops->fabric(lane);
	stream->record->path = stream->record->lane_path;
	stream->record->reason = REASON_NONE;
}

/* With both locks, which it lets go of for a while. The lane is at the start of an epoch. */
static enum reason begin_lease(struct booking *booking)
{
	struct stream *stream = booking->stream;
	struct lease_terms terms = stream_terms(stream);

	terms.job = &booking->job;
	terms.has_fixed_buffer = stream->route->buffer != RULE_UNSET;
	terms.is_brief = booking->spare;
	stream_inode(stream);
	if (!share_take_for_lease(stream))
		return REASON_SHARED;
	struct lease *lease = lease_create(&terms, booking->lane);
	if (!lease) {
		share_end_lease(stream);
		return REASON_NO_MEMORY;
	}
	endpoint_load_settings(&stream->endpoint, stream->leg.fd);
	if (stream->route->spin != RULE_UNSET)
		stream->endpoint.spin = stream->route->spin;
	stream->lease = lease;
	stream->stage = STAGE_LANE;
	schedule_note_lane(stream);
	show_lease(stream, booking->lane);

	/* Only once every epoll set has been told may the machine say that the lane is watched. */
	stream_unlock(stream);
	endpoint_set_managed(&stream->endpoint, true);
	stream_lock(stream);
	booking->is_watched = true;
	booking_advance(stream);
	if (lease_has_stopped(lease) || booking->was_put_off)
		service_post(&booking->job);
	return REASON_NONE;
}

/* With both locks, which it lets go of for a while. */
static void retire_lease(struct booking *booking)
{
	struct stream *stream = booking->stream;
	const struct machine *machine = lease_machine(stream->lease);
	const struct wishes *wishes = &stream->wishes;
	enum reason reason = machine->reason ? machine->reason : REASON_SHUT_DOWN;

	booking->has_closed_lane = machine->told & LANE_HEARD(LANE_NOTE_CLOSED);
	stream->stay.setback = reason;
	stay_show(stream);
	if (!wishes->closed)
		log_info("descriptor %d is back on tcp: %s", stream->leg.fd, reason_name(reason));
	if (is_final(reason) || stream->leg.error)
		stay_for_good(stream, reason);
	else if (wishes->shut_read || wishes->shut_write || machine->saw_end)
		stay_for_good(stream, REASON_SHUT_DOWN);
	/* The kernel does not know our error; at exit, other threads must not reach the leg. */
	if (!stream->leg.error && !wishes->closed) {
		stream_unlock(stream);
		endpoint_set_managed(&stream->endpoint, false);
		stream_lock(stream);
	}
	lease_destroy(stream->lease);
	stream->lease = NULL;
	stream->wishes = (struct wishes){.closed = wishes->closed, .shared = wishes->shared};
	stream->stage = STAGE_IDLE;
	/* Not sooner: a relative puts the socket back into epoll sets that we may share with it. */
	share_end_lease(stream);
	booking->is_watched = booking->told_renew = booking->is_kept_while_off = false;
	booking->idle_since = clock_now();
	service_post_at(&booking->job, booking->idle_since + IDLE_LIMIT);
	if (reason == REASON_STALLED)
		schedule_pause(stream, stream->stalls.pause);
	stay_announce_progress(stream);
}

/* Whether this end could take a lease now. If not, a later call on TCP will ask again. */
static bool is_willing(struct booking *booking)
{
	struct stream *stream = booking->stream;

	schedule_at_next_call(stream);
	if (schedule_is_paused(stream))
		return false;
	if (stream->stay.setback == REASON_CUT_OFF &&
	    !leg_has_answered(stream->leg.fd, clock_now() - booking->idle_since)) {
		schedule_pause(stream, CUT_OFF_PAUSE);
		return false;
	}
	stay_look_for_heirs(stream);
	return !stay_reason(stream);
}

/*
 * The limit is for the end that keeps the lane waiting. It does not run while that end is turned
 * off, because the lane is then its only way to tell the peer of `rspreload on`.
 */
static bool has_waited_too_long(struct booking *booking)
{
	enum reason reason = stay_reason(booking->stream);
	bool is_off = reason == REASON_OFF;

	if (is_off || booking->is_kept_while_off) {
		bool needs_no_timer = is_off && booking->lane->ops->trim(booking->lane);

		booking->is_kept_while_off = is_off;
		booking->idle_since = clock_now();
		service_post_at(&booking->job,
				needs_no_timer ? FOREVER : booking->idle_since + IDLE_LIMIT);
	}
	return (reason || !booking->told_renew) && clock_now() - booking->idle_since >= IDLE_LIMIT;
}

static enum reason reason_to_end(struct booking *booking, uint32_t news)
{
	const struct stream *stream = booking->stream;

	if (booking->ending)
		return booking->ending;
	if (stream->wishes.closed || stream->stay.for_good || news & SPENT ||
	    has_waited_too_long(booking))
		return stream->stay.setback;
	return REASON_NONE;
}

/* A path that has died looks like a reader that has stopped, until the lane breaks. */
static void forgive_stalls(struct stream *stream)
{
	stream->stalls = (struct stall_history){0};
	stream->stay.setback = REASON_LANE_FAILED;
	schedule_pause(stream, 0);
}

/* Returns why the booking must end, if it must. */
static enum reason run_idle(struct booking *booking)
{
	struct stream *stream = booking->stream;
	struct lane *lane = booking->lane;

	lane->ops->refresh(lane);
	uint32_t news = lane->ops->news(lane);
	if (news & LANE_BROKEN && lane->ops->fabric && stream->stay.setback == REASON_STALLED)
		forgive_stalls(stream);
	enum reason reason = reason_to_end(booking, news);
	if (reason || !is_willing(booking))
		return reason;
	reason = find_obstacle(stream);
	if (reason)
		return reason == stay_reason(stream) && !stream->stay.for_good ? REASON_NONE
									       : reason;

	/* From here on, it is the peer's notes that run the job. */
	schedule_nothing(stream);
	if (!booking->told_renew && news & PEER_HAS_LEFT) {
		booking->told_renew = true;
		lane->ops->tell(lane, LANE_NOTE_RENEW, 0);
	}
	if (!booking->told_renew || !(news & LANE_HEARD(LANE_NOTE_RENEW)))
		return REASON_NONE;
	lane->ops->renew(lane);
	service_post_at(&booking->job, FOREVER);
	return begin_lease(booking);
}

/* Pairing. */

static enum reason take_lane(struct booking *booking, struct lane *lane)
{
	int error = share_open_bell();

	booking->lane = lane;
	if (error)
		return pairing_reason_for(error);
	closing_keep_spare();
	enum reason obstacle = find_obstacle(booking->stream);
	if (!obstacle && booking_has_stale_class(booking->stream))
		obstacle = REASON_NEW_CLASS;
	/* It has come too late for this connection, but may serve the next. */
	if (obstacle == REASON_SHUT_DOWN) {
		lane->ops->tell(lane, LANE_NOTE_CLOSED, 0);
		booking->has_closed_lane = true;
	}
	return obstacle ? obstacle : begin_lease(booking);
}

static void pairing_done(struct pairing *pairing, struct lane *lane, enum reason reason)
{
	struct booking *booking = container_of(pairing, struct booking, pairing);

	booking->is_pairing = false;
	stream_lock(booking->stream);
	if (lane)
		reason = take_lane(booking, lane);
	log_outcome(pairing, lane, reason);
	if (reason)
		end(booking, reason);
	else
		stream_unlock(booking->stream);
}

static void run_pairing(struct booking *booking)
{
	struct stream *stream = booking->stream;

	if (!booking->is_pairing)
		io_uring_avoid(stream);
	stream_lock(stream);
	if (!booking->is_pairing)
		stay_look_for_heirs(stream);
	enum reason objection = booking->ending ? booking->ending : stay_reason(stream);
	if (stream->wishes.closed && !(booking->is_pairing && stream->reuse.pays &&
				       pairing_go_on_for_spare(&booking->pairing)))
		objection = REASON_NOT_BUSY;
	if (objection && !booking->is_pairing) {
		end(booking, objection);
		return;
	}
	stay_show(stream);
	stream_unlock(stream);

	if (objection) {
		pairing_cancel(&booking->pairing, objection);
	} else if (!booking->is_pairing) {
		booking->is_pairing = true;
		pairing_start(&booking->pairing);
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

static void run(struct job *job)
{
	struct booking *booking = container_of(job, struct booking, job);
	struct stream *stream = booking->stream;

	if (stream->stage == STAGE_PAIRING) {
		run_pairing(booking);
		return;
	}
	if (booking->spare)
		look_for_rings_now_and_then(stream);
	stream_lock(stream);
	booking->was_put_off = stream->lease && !booking->is_watched;
	if (booking->was_put_off) {
		stream_unlock(stream);
		return;
	}
	closing_check_leg(stream);
	booking_advance(stream);
	if (stream->lease && lease_has_stopped(stream->lease))
		retire_lease(booking);

	enum reason reason = stream->lease ? REASON_NONE : run_idle(booking);
	if (reason)
		end(booking, reason);
	else
		stream_unlock(stream);
}

static enum reason hold_thread(void)
{
	if (!budget_allows_thread())
		return REASON_NO_MEMORY;
	int error = service_hold();
	if (!error)
		return REASON_NONE;
	return error == -EAGAIN ? REASON_NO_THREAD : pairing_reason_for(error);
}

/* With a hold on our thread. */
static void open_booking(struct booking *booking, struct stream *stream, enum stage stage)
{
	endpoint_get(&stream->endpoint);
	booking->stream = stream;
	booking->job.run = run;
	stream->booking = booking;
	stream->stage = stage;
}

void booking_take_spare(struct stream *stream, struct spare *spare)
{
	struct booking *booking = pool_take(&booking_pool);

	/* The lane's own hold keeps the thread running, so another cannot fail. */
	if (!booking || service_hold()) {
		spare_give_up(spare);
		return;
	}
	open_booking(booking, stream, STAGE_IDLE);
	booking->spare = spare;
	booking->lane = spare_lane(spare);
	booking->lane->ops->hand_over(booking->lane, notify, booking);
	stream_inode(stream);

	enum reason obstacle = find_obstacle(stream);
	if (!obstacle)
		obstacle = begin_lease(booking);
	if (obstacle)
		booking_end_soon(stream, obstacle);
}

static void begin(struct stream *stream)
{
	struct pairing pairing = {.offers = stream->leg.connected_here,
				  .had_lane = stream->schedule.had_lane,
				  .leg = stream->leg.fd,
				  .witness = &stream->witness,
				  .route = stream->route,
				  .notify = notify,
				  .done = pairing_done};

	/* It may still be connecting. */
	if (!address_of_peer(&pairing.peer, stream->leg.fd) ||
	    !address_of_local_end(&pairing.local, stream->leg.fd))
		return;
	struct booking *booking = pool_take(&booking_pool);
	enum reason reason = booking ? hold_thread() : REASON_NO_MEMORY;
	if (reason) {
		if (booking)
			pool_give(&booking_pool, booking);
		log_outcome(&pairing, NULL, reason);
		stream->stay.setback = reason;
		schedule_another_attempt(stream);
	} else {
		reuse_end_search(stream);
		booking->pairing = pairing;
		booking->pairing.owner = booking;
		open_booking(booking, stream, STAGE_PAIRING);
		/* The lane holds the thread from here on, also while it is a spare. */
		control_watch();
		if (pairing_would_wait(&pairing))
			service_post_unhurried(&booking->job);
		else
			service_post(&booking->job);
	}
	stay_show(stream);
}

void booking_seek(struct stream *stream)
{
	if (stream->stage == STAGE_TCP) {
		begin(stream);
	} else if (stream->stage == STAGE_IDLE) {
		schedule_nothing(stream);
		booking_wake(stream);
	}
}

void booking_forget(struct stream *stream)
{
	if (!stream->booking)
		return;
	if (stream->lease)
		lease_forget(stream->lease);
	pool_give(&booking_pool, stream->booking);
	stream->lease = NULL;
	stream->booking = NULL;
	stream->wishes = (struct wishes){0};
	stream->stage = stream->stay.for_good ? STAGE_PINNED : STAGE_TCP;
	schedule_at_next_call(stream);
	endpoint_put(&stream->endpoint);
}
