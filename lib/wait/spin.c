#include "wait/spin.h"

#include "base/clock.h"
#include "base/io.h"
#include "wait/endpoint.h"
#include "wait/source.h"

/* The bounds of a default budget, whatever is measured. */
#define SHORTEST_BUDGET (12 * MICROSECOND)
#define LONGEST_BUDGET (100 * MICROSECOND)
/* A spin in vain loses its whole budget, and one that pays saves about half. */
#define GAIN 1
#define LOSS 2
#define TOP_SCORE 8
#define LONGEST_REST 128
#define BUSY_REST 7
/* Reading the thread's CPU clock is a system call. */
#define SLEEPS_PER_SAMPLE 32

struct record {
	int score;
	unsigned rest, rest_left; /* in waits */
};

static _Thread_local struct {
	struct record records[2], *current;
	bool woke_peer;
	unsigned sleeps;
} habit __attribute__((tls_model("initial-exec")));

/* A running median of the sleeper's CPU for one sleep. Relaxed: a lost sample does no harm. */
static _Atomic uint64_t sleep_cost = SHORTEST_BUDGET;

void spin_note_woken_peer(void)
{
	habit.woke_peer = true;
}

uint64_t spin_budget(uint64_t limit, bool is_busy)
{
	/* Across a fabric, a sender cannot tell whether it has woken anybody. */
	bool peer_slept = habit.woke_peer || sources_reach_other_hosts();
	struct record *record = habit.current = &habit.records[peer_slept];

	habit.woke_peer = false;
	if (record->rest_left) {
		record->rest_left--;
		return 0;
	}
	if (limit != DEFAULT_SPIN)
		return limit;
	if (peer_slept && is_busy)
		return LONGEST_BUDGET;
	/* The waker pays about half as much again. */
	uint64_t cost = atomic_load_explicit(&sleep_cost, memory_order_relaxed) * 3 / 2;
	return size_min((cost > SHORTEST_BUDGET ? cost : SHORTEST_BUDGET) << peer_slept,
			LONGEST_BUDGET);
}

void spin_record(bool paid)
{
	struct record *record = habit.current;

	if (paid) {
		record->score += record->score < TOP_SCORE ? GAIN : 0;
		record->rest /= 2;
	} else if ((record->score -= LOSS) < 0) {
		record->score = 0;
		record->rest_left = record->rest =
			(unsigned)size_min(2 * record->rest + 1, LONGEST_REST);
	}
}

/* Two ends that answer each other this soon must try often, or they never both spin at once. */
void spin_note_busy_wait(uint64_t duration)
{
	struct record *record = habit.current;
	unsigned longest = record == &habit.records[true] ? 0 : BUSY_REST;

	if (duration <= LONGEST_BUDGET && record->rest_left > longest)
		record->rest_left = record->rest = longest;
}

static uint64_t thread_cpu_time(void)
{
	struct timespec time = {0};

	sys_call(SYS_clock_gettime, CLOCK_THREAD_CPUTIME_ID, &time);
	return clock_from_timespec(time);
}

uint64_t spin_begin_sleep(void)
{
	return habit.sleeps++ % SLEEPS_PER_SAMPLE ? 0 : thread_cpu_time();
}

void spin_end_sleep(uint64_t begun)
{
	if (!begun)
		return;
	uint64_t cost = atomic_load_explicit(&sleep_cost, memory_order_relaxed);

	/* A fixed step toward the sample, so that no outlier moves it far. */
	cost = thread_cpu_time() - begun > cost ? cost + cost / 8 : cost - cost / 8;
	if (cost > SHORTEST_BUDGET / 2 && cost < LONGEST_BUDGET)
		atomic_store_explicit(&sleep_cost, cost, memory_order_relaxed);
}
