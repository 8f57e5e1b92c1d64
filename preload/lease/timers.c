/*
 * What a lease does as time passes, so that the connection fares as it would on TCP.
 *
 * The stall timer runs while a writer lacks room. A lane holds about what TCP's send buffer does,
 * and TCP has the reader's buffer as well. So if the reader takes nothing for a while, the lease
 * leaves and the writer goes on over the leg.
 *
 * The tick comes once a second while there is traffic. It has the kernel probe the leg, and leaves
 * if a firewall has cut that off. It also hands a stuck stream to TCP_USER_TIMEOUT, and returns
 * idle memory.
 */
#include <netinet/in.h>
#include <netinet/tcp.h>

#include "lease/internal.h"

#define TICK SECOND
/* At most twice this, a sleeper on a brief lease may learn late that its peer has been killed. */
#define WATCH_DELAY (16 * MILLISECOND)
/* Probing goes on for this many ticks after the last send, so that it is not always restarting. */
#define PROBING_TICKS 1
/* On a reused lane, the notes of the switch wake nobody, and an idle end finds them at a tick. */
#define SETTLING_TICKS 4
#define LEAST_PATIENCE (10 * MILLISECOND)
/*
 * A lossless lane holds as much as the send buffer, so it can sit out a reader that lacks a core.
 */
#define LOSSLESS_PATIENCE (100 * MILLISECOND)
/* A relay whose other side lacks a core looks crossed too, for a few time slices. */
#define CROSSED_PATIENCE (30 * MILLISECOND)
#define MOST_PATIENCE (250 * MILLISECOND)
/* A lossy lane needs several round trips to grow. */
#define PATIENCE_IN_ROUND_TRIPS 500
#define PATIENCE_DOUBLINGS 3
#define CROSSED_BYTES ((size_t)8 * 1024)
#define STALL_MEMORY (10 * SECOND)
/*
 * A program whose writes outrun its reader by design would wait in each round. So after repeated
 * stalls, TCP is kept this many times as long as the writer had waited.
 */
#define PAUSE_FACTOR 20
#define STALLS_BY_CHANCE 3
/* A lane that the rule made larger than this holds more than TCP would. */
#define MOST_TCP_HOLDS ((size_t)16 * 1024 * 1024)
/* Less than this, TCP's receiver would have taken in without its program. */
#define SURELY_TAKEN_IN ((size_t)64 * 1024)
/* The receive buffer becomes this part of what has been received, as far as tcp_rmem allows. */
#define TUNING_SHARE 4
#define FIRST_TUNING ((uint64_t)512 * 1024)
#define LANE_PROBE_INTERVAL (250 * MILLISECOND)
/* A peer that is running has found a broken lane, and sent its header, long before this. */
#define HEADER_TICKS 10
/* A resend is a burst, so its last bytes may be acknowledged only after a retransmission. */
#define TRIES_TIME SECOND
#define TRY_INTERVAL (20 * MILLISECOND)

static void run_out(struct job *job)
{
	struct lease_timer *timer = container_of(job, struct lease_timer, job);

	timer->has_run_out = true;
	service_post(timer->owner);
}

static bool has_run_out(struct lease_timer *timer)
{
	if (!timer->has_run_out)
		return false;
	timer->has_run_out = timer->is_set = false;
	return true;
}

void lease_set_tick(struct lease *lease)
{
	/* On whole ticks, so that the service thread wakes once for all leases. */
	if (!atomic_exchange(&lease->tick_timer.is_set, true))
		service_post_at(&lease->tick_timer.job, (clock_now() / TICK + 1) * TICK);
}

static unsigned recent_stalls(const struct lease *lease)
{
	const struct stall_history *stalls = lease->terms.stalls;

	return clock_now() - stalls->latest < STALL_MEMORY ? stalls->count : 0;
}

/* Both ends write before either reads, so waiting will not help. */
static bool is_crossed(const struct machine *machine)
{
	return machine_lane_unread(machine) >= CROSSED_BYTES;
}

static uint64_t patience(const struct lease *lease)
{
	const struct machine *machine = &lease->machine;
	uint64_t least = is_crossed(machine) ? CROSSED_PATIENCE : LOSSLESS_PATIENCE;

	if (!machine->lane->ops->is_lossless)
		least = LEAST_PATIENCE + PATIENCE_IN_ROUND_TRIPS * lease->round_trip;
	return size_min(least << size_min(recent_stalls(lease), PATIENCE_DOUBLINGS), MOST_PATIENCE);
}

void lease_timers_start(struct lease *lease)
{
	lease->stall_timer = lease->tick_timer = lease->watch_timer = lease->try_timer =
		(struct lease_timer){.job.run = run_out, .owner = lease->terms.job};
	lease->kept_at_tick = machine_kept(&lease->machine);
	lease->quiet_ticks = PROBING_TICKS;
	if (!lease->machine.lane->ops->is_lossless)
		lease->round_trip = leg_round_trip(lease->terms.leg->fd);
	lease->next_tuning = lease->terms.record->lane_received + FIRST_TUNING;
	lease_set_tick(lease);
	if (lease->puts_off_watch)
		service_post_at(&lease->watch_timer.job,
				(clock_now() / WATCH_DELAY + 2) * WATCH_DELAY);
}

void lease_timers_stop(struct lease *lease)
{
	service_cancel(&lease->watch_timer.job);
	service_cancel(&lease->try_timer.job);
	service_cancel(&lease->stall_timer.job);
	service_cancel(&lease->tick_timer.job);
}

/* Changes whenever the reader takes something, from either path. */
static uint64_t readers_progress(const struct machine *machine)
{
	if (machine->tx == TX_SWITCHING)
		return machine->leg->sent - leg_unacknowledged(machine->leg->fd);
	return machine_kept(machine).from;
}

static bool may_stall(const struct machine *machine)
{
	return machine->course == COURSE_RUNNING &&
	       (machine->tx == TX_SWITCHING || machine->tx == TX_LANE);
}

void lease_mind_stall(struct lease *lease)
{
	if (!may_stall(&lease->machine) || lease->stall_timer.is_set ||
	    atomic_exchange(&lease->stall_timer.is_set, true))
		return;
	lease->patience = patience(lease);
	lease->stall_mark = readers_progress(&lease->machine);
	service_post_at(&lease->stall_timer.job, clock_after(lease->patience));
}

static bool leave_for_stall(struct lease *lease, uint64_t waited)
{
	struct stall_history *stalls = lease->terms.stalls;
	struct kept kept = machine_kept(&lease->machine);

	if (lease->own_reason || kept.to - kept.from > MOST_TCP_HOLDS)
		return false;
	stalls->count = recent_stalls(lease) + 1;
	stalls->latest = clock_now();
	bool is_by_design = stalls->count > (is_crossed(&lease->machine) ? 1 : STALLS_BY_CHANCE);
	stalls->pause = is_by_design ? PAUSE_FACTOR * waited : 0;
	lease->own_reason = REASON_STALLED;
	return true;
}

/*
 * On one host, programs count on TCP taking megabytes in one go. Between hosts it takes them only
 * over several round trips, and so may we. A stream that keeps stalling learns to wait as well.
 */
bool lease_overflows_at_once(struct lease *lease)
{
	const struct machine *machine = &lease->machine;

	if (machine->tx != TX_LANE || machine->course != COURSE_RUNNING ||
	    !machine->lane->ops->is_lossless || lease->stall_timer.is_set || recent_stalls(lease))
		return false;
	if (!machine->lane->ops->is_unattended(machine->lane))
		return false;
	/* The reader may only have been waiting for this core. */
	uint64_t progress = readers_progress(machine);
	sys_call(SYS_sched_yield);
	return readers_progress(machine) == progress && leave_for_stall(lease, 0);
}

static void look_for_stall(struct lease *lease)
{
	const struct machine *machine = &lease->machine;
	struct lane_status status;

	if (!may_stall(machine) || !lease->starved)
		return;
	machine->lane->ops->refresh(machine->lane);
	machine->lane->ops->status(machine->lane, POLLOUT, false, &status);
	if (machine->tx == TX_LANE && status.writable)
		return;
	if (readers_progress(machine) == lease->stall_mark)
		leave_for_stall(lease, lease->patience);
	else
		lease_mind_stall(lease);
}

void lease_tune_receive_buffer(struct lease *lease)
{
	uint64_t received = lease->terms.record->lane_received;

	lease->next_tuning = 2 * received;
	leg_tune_receive_buffer(lease->terms.leg->fd, received / TUNING_SHARE);
}

/* TCP would be probing a closed window by now, against the program's time limit. */
static bool must_time_out(const struct lease *lease, struct kept kept)
{
	return kept.from == lease->kept_at_tick.from &&
	       lease->kept_at_tick.to - kept.from > SURELY_TAKEN_IN &&
	       sys_get_int_option(lease->terms.leg->fd, IPPROTO_TCP, TCP_USER_TIMEOUT) > 0;
}

static enum reason reason_to_leave(const struct lease *lease, struct kept kept)
{
	if (lease->terms.leg->options.keepalive == KEEPALIVE_FAST &&
	    leg_is_cut_off(lease->terms.leg->fd))
		return REASON_CUT_OFF;
	if (must_time_out(lease, kept))
		return REASON_STALLED;
	/* Calls are slower than on plain TCP while the lease waits for its first word. */
	return lease->ticks > 1 && !lease->machine.news ? REASON_PEER_SILENT : REASON_NONE;
}

/* Returns whether there is reason to tick again. */
static bool tick_while_running(struct lease *lease)
{
	struct lane *lane = lease->machine.lane;
	struct kept kept = machine_kept(&lease->machine);

	if (!lease->own_reason)
		lease->own_reason = reason_to_leave(lease, kept);
	lease->quiet_ticks = kept.to == lease->kept_at_tick.to ? lease->quiet_ticks + 1 : 0;
	lease->kept_at_tick = kept;
	bool is_trimmed = lane->ops->trim(lane);
	return !is_trimmed || lease->quiet_ticks < PROBING_TICKS || !lease->machine.news ||
	       (!lease->rx_settled && lease->ticks < SETTLING_TICKS) ||
	       kept.to - kept.from > SURELY_TAKEN_IN;
}

/* A peer that the leg cannot reach either is not one that is alive. */
static bool tick_while_ending(struct lease *lease)
{
	struct machine *machine = &lease->machine;

	if (lease->is_slow_to_end)
		machine_stop_lingering(machine);
	lease->is_slow_to_end = lease->wishes.forsakes || lease->wishes.closed;
	if (lease->is_slow_to_end && !machine_is_released(machine) &&
	    leg_is_cut_off(machine->leg->fd))
		machine_reset(machine, REASON_PEER_SILENT);
	else if (machine_may_wait_in_vain(machine) && ++lease->ticks_in_doubt > HEADER_TICKS)
		machine_reset(machine, REASON_LANE_FAILED);
	return lease->is_slow_to_end || machine_may_wait_in_vain(machine);
}

static void set_try_timer(struct lease *lease)
{
	if (!atomic_exchange(&lease->try_timer.is_set, true))
		service_post_at(&lease->try_timer.job, clock_after(TRY_INTERVAL));
}

/* The kernel wakes nobody for fewer bytes than SO_RCVLOWAT, though the lane may hold more. */
static bool leg_may_end_unnoticed(const struct lease *lease)
{
	return lease->terms.endpoint->low_water && lease->machine.rx == RX_READY &&
	       machine_heard(&lease->machine, LANE_NOTE_SWITCH);
}

void lease_mind_last_bytes(struct lease *lease, size_t on_leg)
{
	if (!lease->stopped && leg_may_end_unnoticed(lease) &&
	    on_leg < machine_tcp_left(&lease->machine))
		set_try_timer(lease);
}

/*
 * TCP takes bytes until its buffer is full, but reports room only while a third is free. A sender
 * that TCP alone would never have refused could wait for that for ever, so for a while we report
 * it.
 */
bool lease_owes_tries(struct lease *lease)
{
	const struct wishes *wishes = lease->terms.wishes;

	if (lease->machine.course != COURSE_LEFT || lease->machine.tx != TX_DONE || wishes->leave ||
	    wishes->closed || wishes->shut_write)
		return false;
	if (!lease->tries_until && lease->was_refused)
		lease->tries_until = clock_after(TRIES_TIME);
	if (!clock_until(lease->tries_until) || lease->machine.leg_events & (POLLERR | POLLHUP) ||
	    leg_unacknowledged(lease->terms.leg->fd) < SURELY_TAKEN_IN)
		return false;
	set_try_timer(lease);
	return true;
}

void lease_timers_run(struct lease *lease)
{
	if (has_run_out(&lease->try_timer) &&
	    (leg_may_end_unnoticed(lease) ||
	     (lease->was_refused && leg_has_room(lease->terms.leg->fd))))
		machine_note_change(&lease->machine);
	if (has_run_out(&lease->watch_timer))
		lease->puts_off_watch = false;
	if (has_run_out(&lease->stall_timer))
		look_for_stall(lease);
	if (!has_run_out(&lease->tick_timer))
		return;
	lease->ticks++;
	if (lease->machine.course == COURSE_RUNNING ? tick_while_running(lease)
						    : tick_while_ending(lease))
		lease_set_tick(lease);
}

static enum keepalive choose_keepalive(const struct lease *lease)
{
	const struct machine *machine = &lease->machine;

	if (lease->stopped || machine->course == COURSE_PEER_GONE || machine_is_released(machine))
		return KEEPALIVE_THEIRS;
	/* A lease that ends within a tick, as nearly all do, changes no option for that. */
	if (machine->course == COURSE_RUNNING ? lease->quiet_ticks < PROBING_TICKS
					      : lease->is_slow_to_end)
		return KEEPALIVE_FAST;
	return machine->lane->ops->is_lossless ? KEEPALIVE_THEIRS : KEEPALIVE_SLOW;
}

static void review_probes(struct lease *lease)
{
	struct lane *lane = lease->machine.lane;
	bool probes = !lease->stopped && machine_needs_probes(&lease->machine);

	if (probes != lease->probes_lane)
		lane->ops->keep_alive(lane, probes ? LANE_PROBE_INTERVAL : 0);
	lease->probes_lane = probes;
}

void lease_review_leg(struct lease *lease)
{
	const struct machine *machine = &lease->machine;

	review_probes(lease);
	leg_set_keepalive(lease->terms.leg, choose_keepalive(lease));
	if (machine->course == COURSE_RUNNING)
		return;
	if (!lease->stopped &&
	    (lease->wishes.forsakes || lease->wishes.closed || machine_may_wait_in_vain(machine)))
		lease_set_tick(lease);
}
