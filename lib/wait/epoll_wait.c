/*
 * Waiting on an epoll set. The terms are in epoll_set.h.
 *
 * A thread sleeps in the kernel's epoll_pwait(), which wakes one thread for each event and needs no
 * descriptor of ours. Only a lone sleeper whose set is not the host uses ppoll(), to watch the
 * sources beside the set.
 */
#include <limits.h>
#include <pthread.h>

#include "base/guard.h"
#include "wait/epoll_plain.h"
#include "wait/service.h"
#include "wait/wait.h"

/*
 * Another process that waits on the same set can take our cookies. After a fork, a lone sleeper
 * trusts them for this long, and then moves to ppoll().
 */
#define SHARED_SET_PATIENCE (100 * MILLISECOND)
/* A program whose waits are this far apart can afford a ring for each lane in between. */
#define LEISURE (50 * MICROSECOND)

#define EMPTY_POLLS_PER_MEMBER 256

enum sleep {
	AWAKE,
	IN_PPOLL,
	IN_KERNEL,
};

struct epoll_call {
	struct wait wait;
	struct listener listener;
	struct undo undo;
	struct epoll_set *set;
	struct epoll_batch batch;
	enum sleep sleep;
	bool has_looked, distrusts_cookies, may_be_shared;
	int from_sleep;		   /* events that the sleep has left in the batch's array */
	uint64_t edits, takeovers; /* the set's, when the sleep began */
	struct pollfd fds[1 + WAITER_SPARE_FDS];
};

static bool can_sleep_in_kernel(struct epoll_call *call)
{
	struct epoll_set *set = call->set;

	if (set->fd < 0 || service_writable_fd() < 0)
		return false;
	if (call->distrusts_cookies && !set->sleepers) {
		sources_leave(&set->host);
		return false;
	}
	return sources_are_in(&set->host) || sources_have_sleepers();
}

__attribute__((noinline)) static void begin_sleep(struct epoll_call *call)
{
	struct epoll_set *set = call->set;

	call->sleep = can_sleep_in_kernel(call) ? IN_KERNEL : IN_PPOLL;
	call->may_be_shared = set->was_forked && !set->sleepers;
	call->edits = set->edits;
	call->takeovers = set->takeovers;
	call->fds[0] = (struct pollfd){.fd = set->fd, .events = POLLIN};
	if (call->sleep == IN_PPOLL) {
		call->listener.waiter = NULL;
		endpoint_listen(&set->endpoint, &call->listener, &call->wait.waiter);
	} else if (!set->kernel_sleepers++) {
		set->is_waking_one = false;
		epoll_set_review_sleepers(set);
	}
	set->sleepers++;
}

static void end_sleep(struct epoll_call *call)
{
	struct epoll_set *set = call->set;

	INVARIANT(call->sleep != AWAKE && set->sleepers);
	if (call->sleep == IN_PPOLL) {
		endpoint_unlisten(&set->endpoint, &call->listener);
	} else {
		set->is_waking_one = false;
		set->kernel_sleepers--;
		epoll_set_review_sleepers(set);
	}
	set->sleepers--;
	call->sleep = AWAKE;
}

static int sleep_on_set(struct wait *wait, uint64_t deadline)
{
	struct epoll_call *call = container_of(wait, struct epoll_call, wait);

	/* It was woken before we counted as a sleeper. */
	if (call->set->any_woken)
		return 0;
	if (call->sleep == IN_PPOLL)
		return waiter_sleep(&wait->waiter, call->fds, 1, deadline, wait->mask);

	uint64_t timeout = clock_until(deadline);
	bool is_cut = call->may_be_shared && timeout > SHARED_SET_PATIENCE;
	/* Only a program that has called epoll_pwait2() can have asked for such a time. */
	bool is_precise = wait->timeout != FOREVER && wait->timeout % MILLISECOND;
	int count =
		guarded_epoll_wait(call->fds[0].fd, call->batch.events, call->batch.capacity,
				   is_cut ? SHARED_SET_PATIENCE : timeout, is_precise, wait->mask);
	call->distrusts_cookies = is_cut && !count;
	call->from_sleep = count > 0 ? count : 0;
	return count > 0 ? 0 : count;
}

__attribute__((noinline)) static void wake_up(struct epoll_call *call)
{
	struct epoll_set *set = call->set;

	if (call->sleep == IN_PPOLL && call->fds[0].revents)
		call->wait.asking = ASK_NOW;
	end_sleep(call);
	if (!call->from_sleep)
		return;
	epoll_set_note_reported(set, call->edits, call->batch.capacity, call->from_sleep);
	epoll_set_take_events(set, &call->batch, call->from_sleep);
	/* A socket that the kernel has just reported may be ours by now, and must not show twice.
	 */
	if (call->batch.count && call->takeovers != set->takeovers)
		call->batch.capacity = call->batch.count;
	wait_note_kernel(&call->wait, call->batch.count);
	set->kernel_asked_at = size_min(call->wait.now, set->looked_at);
	call->from_sleep = 0;
}

/*
 * A hot item rings nobody, and so gets no place in the kernel's order. That matters when the
 * program turns to other work, and data may then come both ways before it is back.
 */
static bool should_arm_on_leaving(const struct epoll_set *set, const struct wait *wait)
{
	bool has_kernel_connections = set->items.count > set->managed_count + set->listening_count;

	return !wait->timeout && (has_kernel_connections || wait->now > set->looked_at + LEISURE);
}

static void begin_looking(struct epoll_call *call)
{
	struct epoll_set *set = call->set;

	call->has_looked = true;
	if (unlikely(set->deleted))
		epoll_item_drop(set->deleted);
	if (set->managed_count && !set->is_polled && set->fd >= 0)
		sources_bid(&set->host, set->fd, COOKIE_SOURCE);
	/* Beside sleepers every item is armed, so a spin would save nobody a wake-up. */
	call->wait.spin = set->managed_count && !set->sleepers ? set->endpoint.spin : 0;
}

static int look(struct wait *wait, bool arm)
{
	struct epoll_call *call = container_of(wait, struct epoll_call, wait);
	struct epoll_set *set = call->set;

	lock_acquire(&set->lock);
	if (!call->has_looked)
		begin_looking(call);
	call->batch.before_sources = -1;
	bool arms_if_empty = should_arm_on_leaving(set, wait);
	bool has_company = set->sleepers > (call->sleep != AWAKE);
	if (has_company)
		set->is_looked_at = true;
	if (call->sleep != AWAKE)
		wake_up(call);
	if (!arm)
		sources_poll(wait->asking != ASK_AT_WILL);
	epoll_set_gather(set, &call->batch, wait, arm);
	int count = call->batch.count;

	if (has_company)
		set->is_looked_at = false;
	/* Hot items cannot be left to others who sleep. */
	if (has_company || set->is_polled || (!count && arms_if_empty))
		epoll_set_publish(set);
	if (arm && !count)
		begin_sleep(call);
	if (unlikely(set->is_kicked || set->endpoint.plain_waits))
		epoll_set_review_kick(set);
	lock_release(&set->lock);
	return count;
}

static void release(struct undo *undo)
{
	struct epoll_call *call = container_of(undo, struct epoll_call, undo);
	struct epoll_set *set = call->set;

	/* Cancelled or interrupted in its sleep, perhaps with a wake-up that was meant for any. */
	if (unlikely(call->sleep != AWAKE)) {
		lock_acquire(&set->lock);
		end_sleep(call);
		sources_serve_soon();
		if (set->sleepers)
			epoll_set_publish(set);
		epoll_set_review_kick(set);
		lock_release(&set->lock);
	}
	endpoint_put(&set->endpoint);
}

/* A program passes the same array again and again. */
static bool can_report_to(struct epoll_set *set, struct epoll_event *events)
{
	if (likely(events &&
		   events == atomic_load_explicit(&set->checked_array, memory_order_relaxed)))
		return true;
	if (!io_can_access(events, sizeof(*events), true))
		return false;
	atomic_store_explicit(&set->checked_array, events, memory_order_relaxed);
	return true;
}

/* After a wait that found nothing, a program may give the same structure to epoll_ctl(). */
static ALWAYS_INLINE int run_and_tidy(struct epoll_call *call)
{
	struct epoll_event *first = call->batch.events, before = *first;
	int result = wait_run(&call->wait);

	if (result <= 0 && epoll_is_cookie(first))
		*first = before;
	return result;
}

static ALWAYS_INLINE int wait_on_set(struct epoll_set *set, struct epoll_event *events,
				     int capacity, uint64_t timeout, const sigset_t *mask)
{
	struct epoll_call call;

	/* One by one, since clearing the whole takes far longer. */
	call.wait.look = look;
	call.wait.sleep = sleep_on_set;
	call.wait.fd_count = 1;
	call.wait.timeout = timeout;
	call.wait.mask = mask;
	call.wait.is_for_one = false;
	call.wait.waiter = (struct waiter){0};
	call.set = set;
	call.batch = (struct epoll_batch){.events = events, .capacity = capacity};
	call.sleep = AWAKE;
	call.has_looked = call.distrusts_cookies = false;
	call.from_sleep = 0;
	undo_push(&call.undo, release);
	epoll_set_begin_use(set);

	int result = -EINVAL;
	if (capacity > 0 && (size_t)capacity <= INT_MAX / sizeof(*events))
		result = can_report_to(set, events) ? run_and_tidy(&call) : -EFAULT;
	/* A loop at real-time priority may starve our thread, which watches for dead peers. */
	static _Thread_local unsigned empty_polls;
	if (!result && !timeout && ++empty_polls % EMPTY_POLLS_PER_MEMBER == 0)
		epoll_set_advance_member(set);
	guard.undo = call.undo.outer;
	release(&call.undo);
	return result;
}

int epoll_set_wait(int epoll_fd, struct epoll_event *events, int capacity, uint64_t timeout,
		   const sigset_t *mask)
{
	int result;

	guard_test_cancellation();
	guard_enter();
	struct epoll_set *set = epoll_set_get(epoll_fd);
	if (set)
		result = wait_on_set(set, events, capacity, timeout, mask);
	else
		result = sys_fcntl(epoll_fd, F_GETFD, 0) < 0 ? -EBADF : -EINVAL;
	guard_leave();
	return result;
}

void epoll_set_abandon_plain_wait(void *set)
{
	epoll_set_end_plain_wait(set);
	guard_enter();
	sources_serve_soon();
	guard_leave();
}

static int drop_cookies(struct epoll_event *events, int count)
{
	int kept = 0;

	for (int i = 0; i < count; i++)
		if (!epoll_is_cookie(&events[i]))
			events[kept++] = events[i];
	return kept;
}

int epoll_set_step_in(int epoll_fd, struct epoll_event *events, int count)
{
	struct epoll_batch batch = {.events = events, .capacity = count};

	guard_enter();
	struct epoll_set *set = epoll_set_get(epoll_fd);
	if (set) {
		epoll_set_begin_use(set);
		lock_acquire(&set->lock);
		epoll_set_take_events(set, &batch, count);
		if (set->sleepers)
			epoll_set_publish(set);
		epoll_set_review_kick(set);
		lock_release(&set->lock);
		endpoint_put(&set->endpoint);
	} else {
		batch.count = drop_cookies(events, count);
	}
	guard_leave();
	return batch.count;
}
