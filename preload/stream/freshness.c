/*
 * The timer behind the rule that a lane holds only fresh bytes (lease/age.c). It runs for the
 * streams on a list: those whose lanes hold bytes that no waiting reader has been woken for.
 *
 * With sparse traffic the program's own calls start and stop the timer, so it never fires. With
 * more, that would cost more than letting it run: the process is then busy, and a stream with
 * traffic is steady. It stays on the list, and its calls pay one test.
 */
#include "stream/internal.h"

/* A process is busy from so many starts of the timer in a period, while one has so many calls. */
#define STARTS_WHEN_BUSY 8
#define CALLS_WHEN_BUSY 16

static struct aging {
	struct lock lock; /* guards the rest and the links; only the service's is taken under it */
	struct list streams;
	bool is_running, is_checking;
	_Atomic bool is_busy; /* a hint outside the lock */
	bool has_read;	      /* service thread only: from some lane, in the last period */
	unsigned starts;
	uint64_t counted_since;
} aging;

static void check_all(struct job *job);

static struct job timer = {.run = check_all};

static void set_timer(bool runs)
{
	uint64_t period = FRESH_PERIOD + aging.streams.count * FRESH_PERIOD_FOR_A_LANE;

	aging.is_running = runs;
	service_post_at(&timer, runs ? clock_after(period) : FOREVER);
}

static void start_timer(void)
{
	uint64_t now = clock_now();

	if (now - aging.counted_since > FRESH_PERIOD) {
		aging.counted_since = now;
		aging.starts = 0;
	}
	aging.is_busy = ++aging.starts >= STARTS_WHEN_BUSY;
	set_timer(true);
}

void freshness_watch(struct stream *stream)
{
	lock_acquire(&aging.lock);
	if (!stream->freshness.link.list)
		list_append(&aging.streams, &stream->freshness.link);
	if (!aging.is_running)
		start_timer();
	stream->freshness.is_listed = true;
	stream->freshness.is_steady = aging.is_busy;
	lock_release(&aging.lock);
}

void freshness_unwatch(struct stream *stream)
{
	lock_acquire(&aging.lock);
	list_remove(&stream->freshness.link);
	stream->freshness.is_listed = stream->freshness.is_steady = false;
	if (aging.is_running && !aging.is_checking && !aging.streams.first)
		set_timer(false);
	lock_release(&aging.lock);
}

static bool has_waiting_bytes(const struct stream *stream)
{
	return stream->lease && lease_has_waiting_bytes(stream->lease);
}

/* Bytes that come just before it is off the list are found by the second look. */
void freshness_review(struct stream *stream)
{
	if (!has_waiting_bytes(stream)) {
		if (!stream->freshness.is_listed || aging.is_busy)
			return;
		freshness_unwatch(stream);
		if (!has_waiting_bytes(stream))
			return;
	}
	if (!stream->freshness.is_listed || aging.is_busy)
		freshness_watch(stream);
}

static bool lock_unless_in_call(struct stream *stream)
{
	if (!lock_try(&stream->rx_lock))
		return false;
	if (lock_try(&stream->tx_lock))
		return true;
	lock_release(&stream->rx_lock);
	return false;
}

/* With both locks. Adds the calls that it has had since the last check. */
static void check(struct stream *stream, uint64_t now, struct lane_calls *total)
{
	struct freshness *freshness = &stream->freshness;
	uint64_t sends = stream->lane_calls.sends - freshness->calls.sends;
	uint64_t receives = stream->lane_calls.receives - freshness->calls.receives;

	total->sends += sends;
	total->receives += receives;
	freshness->calls = stream->lane_calls;
	if (sends && freshness->is_steady)
		freshness->moved_at[SENDING] = now;
	if (receives && freshness->is_steady)
		freshness->moved_at[RECEIVING] = now;
	if (stream->lease)
		lease_check_age(stream->lease, aging.has_read);
	freshness_unwatch(stream);
	if (has_waiting_bytes(stream) || (aging.is_busy && sends + receives))
		freshness_watch(stream);
}

/* Only our thread frees a stream that has a lane, so one that was listed stays valid. */
static void check_all(struct job *job)
{
	uint64_t now = clock_now();
	struct lane_calls calls = {0};
	bool met_call = false;
	struct stream *stream;

	(void)job;
	lock_acquire(&aging.lock);
	aging.is_checking = aging.is_running = true;
	while ((stream = list_first(&aging.streams, struct stream, freshness.link)) &&
	       stream->freshness.checked_at != now) {
		stream->freshness.checked_at = now;
		list_remove(&stream->freshness.link);
		list_append(&aging.streams, &stream->freshness.link);
		lock_release(&aging.lock);
		/* Waiting for a call would make the next one wait for us. */
		if (lock_unless_in_call(stream)) {
			check(stream, now, &calls);
			stream_unlock(stream);
		} else {
			met_call = true;
		}
		lock_acquire(&aging.lock);
	}
	aging.is_checking = aging.is_running = false;
	aging.is_busy =
		calls.sends + calls.receives >= CALLS_WHEN_BUSY || (met_call && aging.is_busy);
	aging.has_read = aging.is_busy && calls.receives;
	if (aging.streams.first)
		set_timer(true);
	lock_release(&aging.lock);
}

void freshness_forget_in_child(void)
{
	aging = (struct aging){0};
}
