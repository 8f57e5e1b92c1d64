#include "peer/habit.h"

#include <stdatomic.h>

#include "base/clock.h"
#include "base/io.h"

#define HABIT_BITS 7
#define FNV_PRIME UINT64_C(0x100000001b3)
#define GOLDEN_RATIO UINT64_C(0x9e3779b97f4a7c15)

/* Processor time at both ends together, against TCP's. Only their ratios matter. */
#define GAIN_OF_CALL (10 * MICROSECOND)
#define BYTES_FOR_A_NANOSECOND 4
#define COST_OF_LEASE (180 * MICROSECOND)
#define COST_OF_PAIRING (600 * MICROSECOND)
/* A first request and its answer are on TCP in any case. */
#define CALLS_BEFORE_LEASE 2

/* One long connection among short ones must not outweigh them. */
#define GREATEST_GAIN (4 * COST_OF_LEASE)
#define WEIGHT 8
#define STREAK_TO_TRUST 4
#define STREAK_BREAK (2 * SECOND)

/* After waste, both ends try in the same windows of the wall clock, which get rarer. */
#define WINDOW (20 * MILLISECOND)
#define WASTES_FOR_A_DOUBLING 2
#define MOST_WASTES (7 * WASTES_FOR_A_DOUBLING)

/* Relaxed throughout: a lost update costs one sample. */
static struct habit {
	_Atomic habit_key key;
	_Atomic uint64_t gain, last_close, last_waste;
	_Atomic unsigned streak, wastes;
} habits[1 << HABIT_BITS];

#define GET(field) atomic_load_explicit(&(field), memory_order_relaxed)
#define SET(field, value) atomic_store_explicit(&(field), value, memory_order_relaxed)

habit_key habit_of(const struct address *server, const struct address *client, bool is_client)
{
	const struct in6_addr *host = is_client ? &server->host : &client->host;
	uint64_t hash = (uint64_t)server->port << 1 | is_client;

	for (size_t i = 0; i < ARRAY_SIZE(host->s6_addr32); i++)
		hash = (hash * FNV_PRIME) ^ host->s6_addr32[i];
	return hash * GOLDEN_RATIO;
}

static struct habit *place_of(habit_key key)
{
	return &habits[key >> (64 - HABIT_BITS)];
}

static struct habit *find(habit_key key)
{
	return GET(place_of(key)->key) == key ? place_of(key) : NULL;
}

static struct habit *find_or_make(habit_key key)
{
	struct habit *habit = place_of(key);

	if (GET(habit->key) != key) {
		SET(habit->streak, 0);
		SET(habit->wastes, 0);
		SET(habit->key, key);
	}
	return habit;
}

static uint64_t gain_of(struct usage usage)
{
	if (usage.calls <= CALLS_BEFORE_LEASE)
		return 0;
	return (usage.calls - CALLS_BEFORE_LEASE) *
	       (GAIN_OF_CALL + usage.bytes / usage.calls / BYTES_FOR_A_NANOSECOND);
}

void habit_note_close(habit_key key, struct usage usage)
{
	uint64_t gain = size_min(gain_of(usage), GREATEST_GAIN);

	/* A connection that could gain nothing starts no habit, and so costs next to nothing. */
	if (!gain && !find(key))
		return;
	struct habit *habit = find_or_make(key);
	uint64_t now = clock_now();
	unsigned streak = now - GET(habit->last_close) < STREAK_BREAK ? GET(habit->streak) : 0;

	SET(habit->gain, streak ? (GET(habit->gain) * (WEIGHT - 1) + gain) / WEIGHT : gain);
	SET(habit->streak, (unsigned)size_min(streak + 1, STREAK_TO_TRUST));
	SET(habit->last_close, now);
}

bool habit_pays_for_leases(habit_key key)
{
	struct habit *habit = find(key);

	return habit && GET(habit->streak) == STREAK_TO_TRUST &&
	       GET(habit->gain) >= COST_OF_LEASE &&
	       clock_now() - GET(habit->last_close) < STREAK_BREAK;
}

bool habit_repays_pairing(struct usage usage)
{
	return gain_of(usage) >= COST_OF_PAIRING;
}

void habit_note_pairing(habit_key key, bool was_wasted)
{
	struct habit *habit = find_or_make(key);

	/*
	 * On busy cores most connections end before they have paired, yet the few that do bring
	 * lanes for all the rest. So where those would pay, a whole window counts as one waste.
	 */
	if (was_wasted && habit_pays_for_leases(key) &&
	    clock_now() - GET(habit->last_waste) < WINDOW)
		return;
	SET(habit->last_waste, was_wasted ? clock_now() : 0);
	SET(habit->wastes,
	    was_wasted ? (unsigned)size_min(GET(habit->wastes) + 1, MOST_WASTES) : 0);
}

bool habit_allows_early_pairing(habit_key key)
{
	struct habit *habit = find(key);
	unsigned doublings = habit ? GET(habit->wastes) / WASTES_FOR_A_DOUBLING : 0;

	return doublings < 2 || clock_of_day() % (WINDOW << doublings) < WINDOW;
}
