/*
 * Whether the path between the two devices works, for recoverable lanes.
 *
 * The trial runs once, before the lane is used. A path may carry the connection manager's small
 * packets and drop full ones, which would otherwise show as a stall in the middle of a stream.
 *
 * The watch runs while requests are outstanding. A device's own retries cannot be relied on to end:
 * adapters have a least timeout of their own, and iWARP retries for as long as TCP does.
 */
#include "base/clock.h"
#include "transport/verbs/state.h"

/* The watch looks this many times within its patience. */
#define LOOKS 2

/* It names a real key, since 0 is special on some iWARP adapters. */
static struct work empty_write(const struct verbs_lane *lane)
{
	return (struct work){.address = lane->peer.slots.address,
			     .remote_key = lane->peer.slots.key,
			     .signalled = true};
}

void verbs_lane_begin_trial(struct lane *base)
{
	struct verbs_lane *lane = verbs_lane_of(base);
	const struct area *ring = &lane->in.ring.first;

	/* TCP finds the right size of packet by itself. */
	if (lane->iwarp)
		return;
	/* Both receive rings are still empty, so the bytes can go there. */
	struct work full = {
		.bytes = ring->bytes,
		.size = fabric_mtu_bytes(lane->fabric.mtu),
		.local_key = ring->local_key,
		.address = lane->peer.first.address,
		.remote_key = lane->peer.first.key,
	};
	struct work empty = empty_write(lane);

	lock_acquire(&lane->lock);
	verbs_post(lane, &empty);
	lane->trial.small = lane->queue.requests;
	verbs_post(lane, &full);
	full.reads = full.signalled = true;
	verbs_post(lane, &full);
	lane->trial.last = lane->queue.requests;
	lock_release(&lane->lock);
}

enum verbs_trial verbs_lane_trial(struct lane *base)
{
	struct verbs_lane *lane = verbs_lane_of(base);

	lock_acquire(&lane->lock);
	uint64_t done = lane->queue.done.requests;
	lock_release(&lane->lock);
	if (done >= lane->trial.last)
		return VERBS_TRIAL_PASSED;
	return done >= lane->trial.small ? VERBS_TRIAL_SMALL_PASSED : VERBS_TRIAL_UNANSWERED;
}

/* On iWARP a write completes once TCP has it, so only a read shows that the peer is there. */
void verbs_post_probe(struct verbs_lane *lane)
{
	struct work probe = empty_write(lane);

	if (verbs_probes_by_reading(lane)) {
		probe.bytes = lane->probed_byte;
		probe.size = 1;
		probe.local_key = lane->memory.area.local_key;
		probe.reads = true;
	}
	verbs_post(lane, &probe);
}

void verbs_watch_begin(struct verbs_lane *lane)
{
	lane->watch.rests = false;
	service_post_at(&lane->watch.job, clock_after(lane->watch.interval));
}

/* Looks are counted, and not time, so a process that was stopped blames no path. */
static void look(struct job *job)
{
	struct verbs_lane *lane = container_of(job, struct verbs_lane, watch.job);
	struct watch *watch = &lane->watch;

	device_poll(&lane->share);
	lock_acquire(&lane->lock);
	uint64_t done = lane->queue.done.requests;
	bool is_answered = done >= watch->probed;

	watch->misses = is_answered || done != watch->done ? 0 : watch->misses + 1;
	watch->done = done;
	if (watch->misses == LOOKS)
		verbs_fail(lane, "its path answers nothing");
	if (lane->failing || (is_answered && lane->queue.requests == watch->probed)) {
		watch->rests = true;
		lane->allowance.sends = 0;
	} else {
		if (is_answered) {
			lane->pending |= PENDING_PROBE;
			verbs_settle(lane);
			watch->probed = lane->queue.requests;
		}
		verbs_watch_begin(lane);
	}
	lock_release(&lane->lock);
}

void verbs_watch_init(struct verbs_lane *lane, uint64_t patience)
{
	lane->watch = (struct watch){
		.job.run = look, .interval = patience / LOOKS, .rests = patience != 0};
}
