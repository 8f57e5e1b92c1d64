#include "wait/wait.h"

#include "base/guard.h"

/* Spinning goes on without a system call for this long, and after that gives way to others. */
#define SILENT_SPIN (12 * MICROSECOND)
/* A yield that takes longer ran another thread. */
#define SHARED_CORE_YIELD (5 * MICROSECOND)
/* One that takes this long ran a thread that never waits; a sleeper would have preempted it. */
#define LOST_YIELD (700 * MICROSECOND)
#define LOST_YIELD_PENALTY 32
#define LOST_YIELD_PENALTY_LIMIT SECOND
/* On a shared core, how often to try whether silent spinning works again. */
#define CROWDED_WAITS 64
#define PAYOFF_LIMIT 4

/* A thread in a tight loop over lanes asks the kernel only this often, once it has been quiet. */
#define KERNEL_INTERVAL (50 * MICROSECOND)
#define QUIET_WAITS 16

/* What this thread's recent waits were like. */
static _Thread_local struct {
	int payoff;	  /* spinning is worth it while this is not negative */
	unsigned crowded; /* waits left in which to yield at once */
	uint64_t no_yield_until;
	unsigned quiet_waits; /* in a row, close together, with nothing from the kernel */
	uint64_t last_wait, kernel_asked;
} habit __attribute__((tls_model("initial-exec")));

static void wake_wait(struct listener *listener)
{
	waiter_wake(&container_of(listener, struct wait_listener, listener)->wait->waiter);
}

void wait_listen(struct wait *wait, struct wait_listener *listener, struct endpoint *endpoint)
{
	if (listener->wait)
		return;
	listener->wait = wait;
	listener->listener.notify = wake_wait;
	endpoint_listen(endpoint, &listener->listener);
}

void wait_unlisten(struct wait_listener *listener, struct endpoint *endpoint)
{
	if (listener->wait)
		endpoint_unlisten(endpoint, &listener->listener);
	listener->wait = NULL;
}

static bool involves_kernel(const struct wait *wait)
{
	return wait->fd_count || wait->needs_sources;
}

static bool kernel_is_due(const struct wait *wait)
{
	return wait->now - habit.kernel_asked > KERNEL_INTERVAL;
}

static void ask_kernel(struct wait *wait)
{
	struct pollfd *sources = wait->fds + wait->fd_count;
	size_t source_count = wait->needs_sources ? sources_describe(sources) : 0;

	if (sys_call(SYS_ppoll, wait->fds, wait->fd_count + source_count, &(struct timespec){0}))
		habit.quiet_waits = 0;
	habit.kernel_asked = wait->now;
	if (source_count)
		sources_drain(sources, source_count);
}

static int look(struct wait *wait, bool at_kernel, bool insist)
{
	if (at_kernel && involves_kernel(wait))
		ask_kernel(wait);
	sources_poll(insist);
	return wait->look(wait, false);
}

static int look_first(struct wait *wait)
{
	bool at_kernel = false;

	if (involves_kernel(wait)) {
		if (wait->now - habit.last_wait > KERNEL_INTERVAL)
			habit.quiet_waits = 0;
		habit.last_wait = wait->now;
		at_kernel = habit.quiet_waits < QUIET_WAITS || kernel_is_due(wait);
		habit.quiet_waits += habit.quiet_waits < QUIET_WAITS;
	}
	int ready = look(wait, at_kernel, true);
	/* "Nothing is ready" is never said without asking. */
	if (!ready && !wait->timeout && !at_kernel)
		ready = look(wait, true, true);
	return ready;
}

/* Returns whether another thread ran meanwhile. */
static bool yield(struct wait *wait)
{
	uint64_t before = wait->now;

	sys_call(SYS_sched_yield);
	wait->now = clock_now();
	uint64_t took = wait->now - before;
	if (took > LOST_YIELD)
		habit.no_yield_until =
			wait->now + size_min(took * LOST_YIELD_PENALTY, LOST_YIELD_PENALTY_LIMIT);
	return took > SHARED_CORE_YIELD;
}

static int spin_silently(struct wait *wait, uint64_t until)
{
	int ready = 0;

	while (!ready && wait->now < until && !guard.interrupted) {
		cpu_relax();
		ready = look(wait, kernel_is_due(wait), false);
		if (!ready)
			wait->now = clock_now();
	}
	return ready;
}

/* Yielding lets a peer on the same core answer, for less than a sleep and a wake-up cost. */
static int spin_politely(struct wait *wait, uint64_t until)
{
	bool others_ran = false;
	unsigned yields = 0;
	int ready = 0;

	while (!ready && wait->now < until && wait->now >= habit.no_yield_until &&
	       !guard.interrupted) {
		others_ran |= yield(wait);
		yields++;
		ready = look(wait, kernel_is_due(wait), false);
		if (!ready)
			ready = look(wait, true, false);
	}
	bool shares_core = others_ran || (ready && yields == 1);
	if (!shares_core && yields)
		habit.crowded = 0;
	else if (shares_core && !habit.crowded)
		habit.crowded = CROWDED_WAITS;
	return ready;
}

static int spin(struct wait *wait, uint64_t until)
{
	if (habit.crowded) {
		habit.crowded--;
	} else {
		int ready = spin_silently(wait, size_min(until, wait->now + SILENT_SPIN));

		if (ready)
			return ready;
	}
	return spin_politely(wait, until);
}

static int sleep_until_ready(struct wait *wait, uint64_t deadline)
{
	for (;;) {
		waiter_reset(&wait->waiter);
		int ready = wait->look(wait, true);
		if (ready)
			return ready;
		int error = waiter_sleep(&wait->waiter, wait->fds, wait->fd_count, deadline,
					 wait->mask);
		wait->now = clock_now();
		habit.quiet_waits = 0;
		/* The mask that let the signal in only applies to a call that it interrupts. */
		if (error && guard.sleep_mask)
			return error;
		ready = look(wait, wait->now >= deadline, true);
		if (ready || error)
			return ready ? ready : error;
		if (guard.interrupted)
			return -EINTR;
		if (wait->now >= deadline)
			return 0;
	}
}

static void record_payoff(bool paid)
{
	if (paid && habit.payoff < PAYOFF_LIMIT)
		habit.payoff++;
	else if (!paid && habit.payoff > -PAYOFF_LIMIT)
		habit.payoff--;
}

int wait_run(struct wait *wait)
{
	uint64_t start = wait->now = clock_now();

	sources_attend();
	int ready = look_first(wait);
	if (ready || !wait->timeout)
		return ready;

	uint64_t deadline = clock_add(start, wait->timeout);
	if (wait->spin && habit.payoff >= 0) {
		ready = spin(wait, size_min(deadline, clock_add(start, wait->spin)));
		if (ready) {
			record_payoff(true);
			return ready;
		}
	}
	/* Sleeps are measured too, so that spinning starts again when it would have paid. */
	ready = sleep_until_ready(wait, deadline);
	record_payoff(ready > 0 && wait->now - start <= wait->spin);
	return ready;
}
