/*
 * Gathering an epoll set's events, in the order in which their data came. The terms are in
 * epoll_set.h.
 *
 * A lane says when its oldest unread byte was written, and ready items are sorted by that. The
 * harder part is to miss nothing older than what is reported:
 *
 * - A scan may pass one lane just before it and a later one are written. So if it finds data from
 *   after the look began, it is repeated for whatever is older than that.
 * - A cold item, or a connection in the kernel, shows only when we ask the kernel. So a set that
 *   has any asks after the scan, before anything is reported.
 * - The kernel gives its events an order, and no times. One of them is the first ring of a cold
 *   lane. Apart from that, they are taken to have come half-way since we last asked.
 */
#include "wait/epoll_set.h"
#include "wait/own_errors.h"
#include "wait/wait.h"

/* An item goes cold when it has been idle for both. Waking it costs its peer a system call. */
#define HOT_PASSES 16
#define HOT_TIME (4 * MILLISECOND)
/* Or when this many waits have ended without it: looking that often costs as much as the call. */
#define HOT_RETURNS 128
/* A time further ahead is from a peer with another clock, or one that lies. */
#define CLOCK_TOLERANCE SECOND

#define INPUT_EVENTS (EPOLLIN | EPOLLRDNORM | EPOLLRDHUP)
#define OUTPUT_EVENTS (EPOLLOUT | EPOLLWRNORM)
#define MODE_FLAGS (EPOLLET | EPOLLONESHOT | EPOLLEXCLUSIVE | EPOLLWAKEUP)

static struct epoll_item *first_of(const struct list *list)
{
	return list_first(list, struct epoll_item, active);
}

static void heat_woken(struct epoll_set *set)
{
	if (!set->any_woken)
		return;
	lock_acquire(&set->woken_lock);
	list_each(item, &set->woken, struct epoll_item, woken) {
		list_remove(&item->woken);
		epoll_item_heat(item);
	}
	set->any_woken = false;
	lock_release(&set->woken_lock);
}

static bool has_edge(const struct epoll_item *item, const struct readiness *ready)
{
	uint32_t wanted = item->event.events;

	if (item->unseen || (wanted & OUTPUT_EVENTS && ready->output_edge != item->output_edge))
		return true;
	return ready->input_edge != item->input_edge &&
	       (wanted & INPUT_EVENTS || ready->events & POLL_ALWAYS);
}

/* Whether the item has something to report. An armed item that has nothing goes cold. */
static ALWAYS_INLINE bool examine(struct epoll_item *item, bool arm)
{
	uint32_t wanted = item->event.events & ~(uint32_t)MODE_FLAGS;
	struct readiness ready = {0};

	INVARIANT(item->managed && !item->disabled && lock_is_held(&item->set->lock));
	if (arm)
		item->armed = true;
	item->endpoint->ops->poll(item->endpoint, wanted, arm, &ready);
	uint32_t events = ready.events & (wanted | POLL_ALWAYS);
	if (events && (!(item->event.events & EPOLLET) || has_edge(item, &ready))) {
		item->found = (__typeof__(item->found)){item->set->looks, ready.input_edge,
							ready.output_edge, events};
		if (events & INPUT_EVENTS && ready.unread_since > item->ready_since &&
		    ready.unread_since < item->set->looked_at + CLOCK_TOLERANCE)
			item->ready_since = ready.unread_since;
		return true;
	}
	if (item->ready_since < item->set->looked_at)
		item->ready_since = item->set->looked_at;
	if (arm) {
		epoll_item_set_hint(item, ready.kernel_events);
		list_remove(&item->active);
		item->was_cold = true;
	}
	return false;
}

static bool has_cooled(struct epoll_item *item, uint64_t now)
{
	if (!item->idle_passes++) {
		item->idle_since = now;
		return false;
	}
	return item->is_sparse || item->set->returns - item->reported_in > HOT_RETURNS ||
	       (item->idle_passes > HOT_PASSES && now > item->idle_since + HOT_TIME);
}

/* Equal times keep the order that they have. */
static struct epoll_item *merge(struct epoll_item *a, struct epoll_item *b)
{
	struct epoll_item *first = NULL, **end = &first;

	while (a && b) {
		struct epoll_item **earlier = b->ready_since < a->ready_since ? &b : &a;

		*end = *earlier;
		end = &(*earlier)->next_found;
		*earlier = *end;
	}
	*end = a ? a : b;
	return first;
}

__attribute__((noinline)) static void sort_queue(struct epoll_set *set)
{
	/* runs[i] holds 2^i items, or none. */
	struct epoll_item *runs[32], *sorted = NULL;
	size_t used = 0, i;

	list_each(item, &set->queue, struct epoll_item, active) {
		struct epoll_item *run = item;

		item->next_found = NULL;
		for (i = 0; i < used && runs[i]; runs[i++] = NULL)
			run = merge(runs[i], run);
		runs[i] = run;
		used += i == used;
	}
	for (i = 0; i < used; i++)
		sorted = merge(runs[i], sorted);
	set->queue = (struct list){0};
	for (; sorted; sorted = sorted->next_found)
		list_append(&set->queue, &sorted->active);
}

/* What one look has found so far. */
struct findings {
	uint64_t latest;
	bool needs_sorting;
};

/* Queues the hot items that have been ready since `limit` or before. */
static ALWAYS_INLINE void scan(struct epoll_set *set, bool arm, uint64_t limit,
			       struct findings *findings)
{
	heat_woken(set);
	list_each(item, &set->hot, struct epoll_item, active) {
		if (!examine(item,
			     (arm && !set->queue.first) || has_cooled(item, set->looked_at)) ||
		    item->ready_since > limit)
			continue;
		list_remove(&item->active);
		list_append(&set->queue, &item->active);
		if (item->ready_since < findings->latest)
			findings->needs_sorting = true;
		else
			findings->latest = item->ready_since;
	}
}

static void take_hint(struct epoll_set *set, int fd)
{
	struct endpoint *endpoint = descriptor_get(fd);

	if (!endpoint)
		return;
	struct epoll_item *item = epoll_item_find(set, endpoint, fd);
	if (item && item->managed) {
		item->armed = true;
		epoll_item_wake(item);
	}
	endpoint_put(endpoint);
}

void epoll_set_take_events(struct epoll_set *set, struct epoll_batch *batch, int count)
{
	INVARIANT(!batch->count && count <= batch->capacity);
	for (int i = 0; i < count; i++) {
		struct epoll_event *event = &batch->events[i];
		uint64_t cookie = event->data.u64;

		if (!epoll_is_cookie(event)) {
			if (!own_errors_may_be_in(event) || own_errors_drop_from_event(set, event))
				batch->events[batch->count++] = *event;
		} else if (cookie == COOKIE_KICK) {
			set->is_waking_one = false;
		} else if (cookie < COOKIE_SOURCE) {
			take_hint(set, (int)(cookie - COOKIE_TAG));
		} else {
			if (batch->before_sources < 0)
				batch->before_sources = batch->count;
			sources_drain((int)(cookie - COOKIE_SOURCE));
		}
	}
	sources_await_drain();
}

/* The kernel and the items take turns at a short array, so that neither starves the other. */
__attribute__((noinline)) static void ask_kernel(struct epoll_set *set, struct epoll_batch *batch,
						 struct wait *wait)
{
	int room = batch->capacity - (int)size_min(set->owed, set->queue.count);
	long count = 0;

	if (room <= 0)
		return;
	/* A set that is not the host has to ask about the sources too. */
	if (sources_are_in(&set->host) || !set->managed_count || sources_check_with(set->fd))
		count = sys_call(SYS_epoll_pwait, set->fd, batch->events, room, 0);
	batch->was_cut_short = count == room;
	epoll_set_note_reported(set, set->edits, room, (int)count);
	epoll_set_take_events(set, batch, (int)count);
	wait_note_kernel(wait, batch->count);
}

static void report_item(struct epoll_item *item, struct epoll_batch *batch)
{
	struct epoll_set *set = item->set;

	batch->events[batch->count++] = (struct epoll_event){item->found.events, item->event.data};
	item->unseen = item->was_cold = false;
	item->input_edge = item->found.input_edge;
	item->output_edge = item->found.output_edge;
	item->is_sparse = set->returns - item->reported_in > HOT_RETURNS;
	item->reported_in = set->returns;
	item->disabled = item->event.events & EPOLLONESHOT;
	/* If it stays ready it goes behind what is here now, as in the kernel. */
	item->ready_since = set->looked_at;
	item->idle_passes = 0;
}

/* Reports the queued items that have been ready since before `time`, and returns how many. */
static ALWAYS_INLINE int report_until(struct epoll_set *set, struct epoll_batch *batch,
				      uint64_t time)
{
	int before = batch->count;
	struct epoll_item *item;

	while (batch->count < batch->capacity && (item = first_of(&set->queue)) &&
	       (item->ready_since < time || time == FOREVER)) {
		if (item->found.look == set->looks || examine(item, false))
			report_item(item, batch);
		list_remove(&item->active);
		epoll_item_heat(item);
	}
	return batch->count - before;
}

static void reverse(struct epoll_event *events, int count)
{
	for (int low = 0, high = count - 1; low < high; low++, high--) {
		struct epoll_event kept = events[low];

		events[low] = events[high];
		events[high] = kept;
	}
}

/* Reports what is older than `time`, in front of the last `behind` events of the batch. */
__attribute__((noinline)) static void
report_in_front(struct epoll_set *set, struct epoll_batch *batch, uint64_t time, int behind)
{
	int added = behind ? report_until(set, batch, time) : 0;
	struct epoll_event *start = batch->events + batch->count - added - behind;

	if (!added)
		return;
	reverse(start, behind + added);
	reverse(start, added);
	reverse(start + added, behind);
}

static uint64_t first_ring(const struct epoll_set *set)
{
	list_each(item, &set->queue, struct epoll_item, active)
		if (item->was_cold)
			return item->ready_since;
	return FOREVER;
}

static void report(struct epoll_set *set, struct epoll_batch *batch, bool has_scanned)
{
	int from_kernel = batch->count;

	if (from_kernel && set->queue.first) {
		uint64_t guess = set->kernel_asked_at + (set->looked_at - set->kernel_asked_at) / 2;
		uint64_t ring = batch->before_sources < 0 ? FOREVER : first_ring(set);
		int after = ring == FOREVER ? 0 : from_kernel - batch->before_sources;

		if (after < from_kernel)
			report_in_front(set, batch, size_min(guess, ring), from_kernel);
		report_in_front(set, batch, guess > ring ? guess : ring + 1, after);
	}
	report_until(set, batch, FOREVER);
	set->returns += has_scanned && batch->count > from_kernel;
	set->owed = (unsigned)size_min(set->queue.count, (size_t)from_kernel);
}

/* Whether data on any connection shows without a system call. */
static bool sees_every_connection(const struct epoll_set *set)
{
	return set->hot.count + set->queue.count + set->listening_count == set->items.count;
}

static bool must_ask_kernel(const struct epoll_set *set, const struct wait *wait, bool arm)
{
	if (wait->asking == ASK_NOW)
		return true;
	if (!set->queue.first && (arm || wait->asking != ASK_AT_WILL))
		return false;
	return wait->asking == ASK_IF_READY ||
	       (wait->asking != ASK_NOT && !sees_every_connection(set));
}

static void gather_once(struct epoll_set *set, struct epoll_batch *batch, struct wait *wait,
			bool arm)
{
	/* What is queued already is older than anything that a scan would add. */
	bool scans = set->queue.count < (size_t)batch->capacity;
	struct findings findings = {0};

	if (scans)
		scan(set, arm, FOREVER, &findings);
	bool asks = !batch->count && must_ask_kernel(set, wait, arm);
	if (asks)
		ask_kernel(set, batch, wait);
	bool kernel_is_later = asks && batch->count;
	bool may_have_missed = set->any_woken || kernel_is_later ||
			       (findings.latest > wait->now && set->hot.first);
	while (scans && may_have_missed) {
		bool is_last = set->queue.first;
		/* Nothing from before the look began may be left out. */
		uint64_t limit =
			findings.latest > set->looked_at ? findings.latest : set->looked_at;

		scan(set, arm, is_last && !kernel_is_later ? limit : FOREVER, &findings);
		may_have_missed = !is_last && findings.latest > wait->now && set->hot.first;
	}
	if (findings.needs_sorting)
		sort_queue(set);
	report(set, batch, scans);
	if (asks)
		set->kernel_asked_at = wait->now;
}

/* With one connection and no call to the kernel, there is nothing to put in order. */
static bool gather_only_item(struct epoll_set *set, struct epoll_batch *batch,
			     const struct wait *wait)
{
	struct epoll_item *item = first_of(&set->hot);

	if (!item || set->items.count != set->listening_count + 1 || batch->count ||
	    wait->asking > ASK_AT_WILL || item->event.events & EPOLLONESHOT)
		return false;
	if (examine(item, false)) {
		report_item(item, batch);
		set->returns++;
	}
	return true;
}

void epoll_set_gather(struct epoll_set *set, struct epoll_batch *batch, struct wait *wait, bool arm)
{
	if (wait->now > set->looked_at)
		set->looked_at = wait->now;
	if (gather_only_item(set, batch, wait))
		return;
	/* Cookies, or items that are no longer ready, may have filled a short array. */
	for (int cookies_left = SOURCE_LIMIT + 2;;) {
		bool had_queue = set->queue.first;

		set->looks++;
		batch->was_cut_short = false;
		gather_once(set, batch, wait, arm);
		if (batch->count || !(had_queue || (batch->was_cut_short && cookies_left--)))
			return;
	}
}

void epoll_set_publish(struct epoll_set *set)
{
	heat_woken(set);
	/* One is enough, since whoever comes for it publishes again. The others go cold. */
	struct epoll_item *item;
	while (((item = first_of(&set->queue)) || (item = first_of(&set->hot))) &&
	       !examine(item, true))
		;
	if (item) {
		if (set->is_polled)
			epoll_set_kick(set);
		epoll_set_wake_one(set);
	}
	epoll_set_review_kick(set);
}
