#include "wait/spin.h"

#include "base/clock.h"
#include "base/io.h"
#include "wait/endpoint.h"
#include "wait/source.h"

/* The bounds of a default budget, whatever is measured. */
#define SHORTEST_BUDGET (12 * MICROSECOND)
#define LONGEST_BUDGET (100 * MICROSECOND)
/* Enough for a few tries at getting two ends that sleep back to spinning. */
#define TOP_BALANCE (350 * MICROSECOND)
#define LONGEST_REST 128
/* A spin that only breaks even, as among requests at random times, would cost more than TCP. */
#define CREDIT_SIXTHS 5
/* Reading the thread's CPU clock is a system call. */
#define SLEEPS_PER_SAMPLE 32

/* In waits. */
struct rest {
	unsigned length, left;
};

static _Thread_local struct {
	struct rest rests[2], *current; /* by whether the peer slept */
	uint64_t balance;
	bool woke_peer;
	unsigned sleeps;
} history;

/* A running median of the sleeper's CPU for one sleep. Relaxed: a lost sample does no harm. */
static _Atomic uint64_t sleep_cost = SHORTEST_BUDGET;

void spin_note_woken_peer(void)
{
	history.woke_peer = true;
}

/* The waker pays about as much as the sleeper. */
static uint64_t worth_of_spin(void)
{
	uint64_t cost = atomic_load_explicit(&sleep_cost, memory_order_relaxed) * 2;

	return cost > SHORTEST_BUDGET ? cost : SHORTEST_BUDGET;
}

uint64_t spin_budget(uint64_t limit, bool is_busy)
{
	/* Across a fabric, a sender cannot tell whether it has woken anybody. */
	bool peer_slept = history.woke_peer || sources_reach_other_hosts();
	struct rest *rest = history.current = &history.rests[peer_slept];

	history.woke_peer = false;
	if (rest->left) {
		rest->left--;
		return 0;
	}
	if (limit != DEFAULT_SPIN)
		return limit;
	if (peer_slept && is_busy)
		return LONGEST_BUDGET;
	return size_min(worth_of_spin() << peer_slept, LONGEST_BUDGET);
}

void spin_record(uint64_t limit, uint64_t spent, bool has_found)
{
	struct rest *rest = history.current;
	uint64_t worth = limit == DEFAULT_SPIN ? worth_of_spin() * CREDIT_SIXTHS / 6 : limit;
	uint64_t means = history.balance + (has_found ? worth : 0);

	if (spent > means) {
		history.balance = 0;
		rest->left = rest->length = (unsigned)size_min(2 * rest->length + 1, LONGEST_REST);
		return;
	}
	history.balance = size_min(means - spent, TOP_BALANCE + worth);
	if (has_found && spent <= worth)
		rest->length /= 2;
}

uint64_t spin_begin_sleep(void)
{
	return history.sleeps++ % SLEEPS_PER_SAMPLE ? 0 : clock_of_thread();
}

void spin_end_sleep(uint64_t begun)
{
	if (!begun)
		return;
	uint64_t cost = atomic_load_explicit(&sleep_cost, memory_order_relaxed);

	/* A fixed step toward the sample, so that no outlier moves it far. */
	cost = clock_of_thread() - begun > cost ? cost + cost / 8 : cost - cost / 8;
	if (cost > SHORTEST_BUDGET / 2 && cost < LONGEST_BUDGET)
		atomic_store_explicit(&sleep_cost, cost, memory_order_relaxed);
}
