#include "wait/wait.h"

#include "base/guard.h"
#include "wait/spin.h"

/* Spinning goes on without a system call for this long, and after that gives way to others. */
#define SILENT_SPIN (12 * MICROSECOND)
/* A yield that takes longer ran another thread. */
#define SHARED_CORE_YIELD (2 * MICROSECOND)
/* One that takes this long ran a thread that never waits; a sleeper would have preempted it. */
#define LOST_YIELD (700 * MICROSECOND)
#define LOST_YIELD_PENALTY 32
#define LOST_YIELD_PENALTY_LIMIT SECOND
/* On a shared core, how often to try whether silent spinning works again. */
#define CROWDED_WAITS 64
/*
 * A yield need not run a thread of another scheduling group. So if one has lately run the peer, a
 * wait sleeps after this many in vain, up to this many times in a row.
 */
#define VAIN_YIELDS 3
#define VAIN_WAITS 2
/* A thread is busy if it waits again this soon. */
#define BUSY_PAUSE (40 * MICROSECOND)

/* A thread in a tight loop over lanes asks the kernel only this often, once it has been quiet. */
#define KERNEL_INTERVAL (50 * MICROSECOND)
#define QUIET_WAITS 16

/* What this thread's recent waits were like. */
static _Thread_local struct {
	unsigned crowded; /* waits left in which to yield at once */
	unsigned vain_waits_left;
	uint64_t no_yield_until;
	uint64_t lent;	      /* the part of this spin in which other threads had the core */
	unsigned quiet_waits; /* in a row, close together, with nothing from the kernel */
	uint64_t last_wait, kernel_asked, last_ended;
} history;

void wait_note_kernel(const struct wait *wait, bool had_events)
{
	if (had_events)
		history.quiet_waits = 0;
	history.kernel_asked = wait->now;
}

static enum asking ask_when_due(const struct wait *wait)
{
	return wait->now - history.kernel_asked > KERNEL_INTERVAL ? ASK_NOW : ASK_AT_WILL;
}

static int look(struct wait *wait, enum asking asking, bool insist)
{
	wait->asking = asking;
	if (wait->sleep)
		return wait->look(wait, false);
	if (asking >= ASK_IF_READY && wait->fd_count)
		wait_note_kernel(wait, sys_call(SYS_ppoll, wait->fds, wait->fd_count,
						&(struct timespec){0}));
	/* A wait on one endpoint is woken by whoever is at the sources, so it need not queue. */
	sources_poll(insist && !(wait->is_for_one && wait->timeout));
	return wait->look(wait, false);
}

static int look_first(struct wait *wait)
{
	if (!wait->fd_count)
		return look(wait, ASK_NOT, true);

	if (wait->now - history.last_wait > KERNEL_INTERVAL)
		history.quiet_waits = 0;
	history.last_wait = wait->now;
	bool asks = history.quiet_waits < QUIET_WAITS || ask_when_due(wait) == ASK_NOW;
	history.quiet_waits += history.quiet_waits < QUIET_WAITS;
	if (asks)
		return look(wait, wait->timeout ? ASK_IF_READY : ASK_NOW, true);
	int ready = look(wait, ASK_FOR_ORDER, true);
	/* "Nothing is ready" is never said without asking. */
	return ready || wait->timeout ? ready : look(wait, ASK_NOW, true);
}

/* Returns whether another thread ran meanwhile. */
static bool yield(struct wait *wait)
{
	uint64_t before = wait->now;

	sys_call(SYS_sched_yield);
	wait->now = clock_now();
	uint64_t took = wait->now - before;
	if (took > LOST_YIELD)
		history.no_yield_until =
			wait->now + size_min(took * LOST_YIELD_PENALTY, LOST_YIELD_PENALTY_LIMIT);
	history.lent += took > SHARED_CORE_YIELD ? took - SHARED_CORE_YIELD : 0;
	return took > SHARED_CORE_YIELD;
}

static int spin_silently(struct wait *wait, uint64_t until)
{
	/* The first look may have left the kernel to a sleep. */
	enum asking asking = wait->sleep && wait->asking == ASK_IF_READY ? ASK_NOW : ASK_AT_WILL;
	int ready = 0;

	while (!ready && wait->now < until && !guard.interrupted) {
		cpu_relax();
		ready = look(wait, asking, false);
		if (!ready)
			wait->now = clock_now();
		asking = ask_when_due(wait);
	}
	return ready;
}

/* Yielding lets a peer on the same core answer, for less than a sleep and a wake-up cost. */
static int spin_politely(struct wait *wait, uint64_t until)
{
	bool others_ran = false;
	unsigned yields = 0;
	int ready = 0;

	while (!ready && wait->now < until && wait->now >= history.no_yield_until &&
	       !guard.interrupted) {
		others_ran |= yield(wait);
		yields++;
		ready = look(wait, ask_when_due(wait), false);
		if (!ready)
			ready = look(wait, ASK_NOW, false);
		if (!ready && !others_ran && yields == VAIN_YIELDS && history.vain_waits_left) {
			history.vain_waits_left--;
			return 0;
		}
	}
	bool shares_core = others_ran || (ready && yields == 1);
	if (others_ran && ready && history.crowded)
		history.vain_waits_left = VAIN_WAITS;
	if (!shares_core && yields)
		history.crowded = 0;
	else if (shares_core && !history.crowded)
		history.crowded = CROWDED_WAITS;
	return ready;
}

static int spin(struct wait *wait, uint64_t until)
{
	if (history.crowded) {
		history.crowded--;
		return spin_politely(wait, until);
	}
	/* Part of the time is left for a yield, which is how a shared core is found out. */
	uint64_t silence = size_min(SILENT_SPIN, (until - wait->now) * 3 / 4);
	int ready = spin_silently(wait, wait->now + silence);
	return ready ? ready : spin_politely(wait, until);
}

static int look_and_arm(struct wait *wait)
{
	struct waiter *waiter = &wait->waiter;

	waiter_reset(waiter);
	wait->asking = ASK_IF_READY;
	if (!wait->is_for_one)
		return wait->look(wait, true);

	waiter_invite_word(waiter);
	int ready = wait->look(wait, true);
	waiter_invite_word(NULL);
	if (!waiter->word || (!ready && !wait->fd_count))
		return ready;
	waiter_drop_word(waiter);
	/* A descriptor cannot be slept on beside the word, so the lane has to ring after all. */
	return ready ? ready : wait->look(wait, true);
}

static int sleep_once(struct wait *wait, uint64_t deadline)
{
	uint64_t begun = spin_begin_sleep();
	int error = wait->sleep ? wait->sleep(wait, deadline)
				: waiter_sleep(&wait->waiter, wait->fds, wait->fd_count, deadline,
					       wait->mask);

	spin_end_sleep(begun);
	wait->now = clock_now();
	history.quiet_waits = 0;
	return error;
}

static int sleep_until_ready(struct wait *wait, uint64_t deadline)
{
	for (;;) {
		int ready = look_and_arm(wait);
		if (ready)
			return ready;
		int error = sleep_once(wait, deadline);
		/* The mask that let the signal in only applies to a call that it interrupts. */
		if (error && guard.sleep_mask)
			return error;
		ready = look(wait, wait->now >= deadline ? ASK_NOW : ASK_NOT, true);
		if (ready || error)
			return ready ? ready : error;
		if (guard.interrupted)
			return -EINTR;
		if (wait->now >= deadline)
			return 0;
	}
}

int wait_run(struct wait *wait)
{
	uint64_t start = wait->now = clock_now();

	INVARIANT(guard.depth);
	sources_attend();
	int ready = look_first(wait);
	if (ready || !wait->timeout) {
		history.last_ended = start;
		return ready;
	}

	uint64_t deadline = clock_add(start, wait->timeout);
	bool is_busy = start - history.last_ended < BUSY_PAUSE;
	uint64_t budget = wait->spin ? spin_budget(wait->spin, is_busy) : 0;
	if (budget) {
		history.lent = 0;
		ready = spin(wait, size_min(deadline, clock_add(start, budget)));
		spin_record(wait->spin, wait->now - start - history.lent, ready);
	}
	if (!ready)
		ready = sleep_until_ready(wait, deadline);
	history.last_ended = wait->now;
	return ready;
}
