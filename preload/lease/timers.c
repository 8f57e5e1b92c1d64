/*
 * The tick comes once a second while a lease has traffic. It has the kernel probe the leg, leaves
 * if a firewall has cut that off, returns idle memory, and bounds the waits of a lease that ends.
 */
#include "lease/internal.h"

#define TICK SECOND
/* At most twice this, a sleeper on a brief lease may learn late that its peer has been killed. */
#define WATCH_DELAY (16 * MILLISECOND)
/* Probing goes on for this many ticks after the last send, so that it is not always restarting. */
#define PROBING_TICKS 1
/* On a reused lane, the notes of the switch wake nobody, and an idle end finds them at a tick. */
#define SETTLING_TICKS 4
/* The receive buffer becomes this part of what has been received, as far as tcp_rmem allows. */
#define TUNING_SHARE 4
#define FIRST_TUNING ((uint64_t)512 * 1024)
/* Longer than the peer's thread ever rests. */
#define ANSWER_WAIT (120 * MILLISECOND)

#define LANE_PROBE_INTERVAL (250 * MILLISECOND)
/* A peer that is running has found a broken lane, and sent its header, long before this. */
#define HEADER_TICKS 10

static void set_timer(const struct lease *lease)
{
	service_post_at(lease->terms.job,
			size_min(lease->tick_at, size_min(lease->watch_at, lease->answer_at)));
}

/* On whole periods, so that the service thread wakes once for all leases. */
static uint64_t after_whole(unsigned count, uint64_t period)
{
	return (clock_now() / period + count) * period;
}

void lease_set_tick(struct lease *lease)
{
	if (atomic_compare_exchange_strong(&lease->tick_at, &(uint64_t){FOREVER},
					   after_whole(1, TICK)))
		set_timer(lease);
}

void lease_timers_start(struct lease *lease)
{
	bool is_brief = lease->terms.is_brief && lease->flow.lane->ops->is_lossless;

	lease->watch_at = is_brief ? after_whole(2, WATCH_DELAY) : FOREVER;
	lease->tick_at = lease->answer_at = FOREVER;
	lease->sent_at_tick = machine_kept(&lease->machine).to;
	lease->quiet_ticks = PROBING_TICKS;
	lease->next_tuning = lease->terms.record->lane_received + FIRST_TUNING;
	lease_set_tick(lease);
}

void lease_tune_receive_buffer(struct lease *lease)
{
	uint64_t received = lease->terms.record->lane_received;

	lease->next_tuning = 2 * received;
	leg_tune_receive_buffer(lease->terms.leg->fd, received / TUNING_SHARE);
}

static enum reason reason_to_leave(const struct lease *lease)
{
	if (lease->terms.leg->options.keepalive == KEEPALIVE_FAST &&
	    leg_is_cut_off(lease->terms.leg->fd))
		return REASON_CUT_OFF;
	/* Calls are slower than on plain TCP while the lease waits for its first word. */
	return lease->ticks > 1 && !lease->machine.news ? REASON_PEER_SILENT : REASON_NONE;
}

/* Returns whether there is reason to tick again. */
static bool tick_while_running(struct lease *lease)
{
	struct lane *lane = lease->flow.lane;
	uint64_t sent = machine_kept(&lease->machine).to;

	if (!lease->own_reason)
		lease->own_reason = reason_to_leave(lease);
	lease->quiet_ticks = sent == lease->sent_at_tick ? lease->quiet_ticks + 1 : 0;
	lease->sent_at_tick = sent;
	/* That reader may have been stopped before it could act. */
	lane->woke_reader = false;

	/* Both ends learn that their last bytes were read, after which a death loses nothing. */
	lease->is_quiet = lease->quiet_ticks && !lane->ops->is_lossless;
	if (lease->is_quiet)
		lane->ops->report(lane);

	bool is_trimmed = lane->ops->trim(lane);

	return (lease->terms.leg->options.aborts && lease->quiet_ticks < SETTLING_TICKS) ||
	       !is_trimmed || lease->quiet_ticks < PROBING_TICKS || !lease->machine.news ||
	       (!lease->rx_settled && lease->ticks < SETTLING_TICKS);
}

/* A peer that the leg cannot reach either is not one that is alive. */
static bool tick_while_ending(struct lease *lease)
{
	struct machine *machine = &lease->machine;

	if (lease->is_slow_to_end)
		machine_stop_lingering(machine);
	lease->is_slow_to_end = lease->requests.forsakes || lease->requests.closed;
	if (lease->requests.forsakes && !machine_is_released(machine) &&
	    leg_is_cut_off(machine->leg->fd))
		machine_reset(machine, REASON_PEER_SILENT);
	else if (machine_may_wait_in_vain(machine) && ++lease->ticks_in_doubt > HEADER_TICKS)
		machine_reset(machine, REASON_LANE_FAILED);
	if (machine_awaits_fin(machine) && ++lease->ticks_without_fin == FIN_TICKS)
		machine_note_change(machine);
	return lease->is_slow_to_end || machine_may_wait_in_vain(machine);
}

void lease_timers_run(struct lease *lease)
{
	uint64_t now = clock_now();

	if (now < lease->watch_at && now < lease->answer_at && now < lease->tick_at)
		return;
	if (now >= lease->watch_at)
		lease->watch_at = FOREVER;
	if (now >= lease->answer_at) {
		lease->answer_at = FOREVER;
		lease->has_waited = true;
	}
	if (now >= lease->tick_at) {
		lease->ticks++;

		bool goes_on = machine_is_running(&lease->machine) ? tick_while_running(lease)
								   : tick_while_ending(lease);

		lease->tick_at = goes_on ? after_whole(1, TICK) : FOREVER;
	}
	set_timer(lease);
}

static enum keepalive choose_keepalive(const struct lease *lease)
{
	const struct machine *machine = &lease->machine;

	if (lease->stopped || machine_is_orphaned(machine) || machine_is_released(machine))
		return KEEPALIVE_THEIRS;
	/* A lease that ends within a tick, as nearly all do, changes no option for that. */
	if (machine_is_running(machine) ? lease->quiet_ticks < PROBING_TICKS
					: lease->is_slow_to_end)
		return KEEPALIVE_FAST;
	return machine->lane->ops->fabric ? KEEPALIVE_SLOW : KEEPALIVE_THEIRS;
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
	if (machine_awaits_peer(machine) && !lease->has_waited && lease->answer_at == FOREVER) {
		lease->answer_at = clock_after(ANSWER_WAIT);
		set_timer(lease);
	}
	if (machine_is_running(machine))
		return;
	if (!lease->stopped && (lease->requests.forsakes || lease->requests.closed ||
				machine_may_wait_in_vain(machine) || machine_awaits_fin(machine)))
		lease_set_tick(lease);
}
