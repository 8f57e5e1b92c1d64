#include "peer/history.h"

#include <stdatomic.h>

#include "base/clock.h"
#include "base/io.h"
#include "core/policy.h"

#define HISTORY_BITS 7
#define FNV_PRIME UINT64_C(0x100000001b3)
#define GOLDEN_RATIO UINT64_C(0x9e3779b97f4a7c15)

/* Relaxed throughout: a lost update costs one sample. */
static struct history {
	_Atomic history_key key;
	_Atomic uint64_t gain, last_close, last_waste;
	_Atomic unsigned streak, wastes;
} histories[1 << HISTORY_BITS];

static _Atomic bool is_in_use;

#define GET(field) atomic_load_explicit(&(field), memory_order_relaxed)
#define SET(field, value) atomic_store_explicit(&(field), value, memory_order_relaxed)

history_key history_of(const struct address *server, const struct address *client, bool is_client)
{
	const struct in6_addr *host = is_client ? &server->host : &client->host;
	uint64_t hash = (uint64_t)server->port << 1 | is_client;

	for (size_t i = 0; i < ARRAY_SIZE(host->s6_addr32); i++)
		hash = (hash * FNV_PRIME) ^ host->s6_addr32[i];
	return hash * GOLDEN_RATIO;
}

static struct history *place_of(history_key key)
{
	return &histories[key >> (64 - HISTORY_BITS)];
}

static struct history *find(history_key key)
{
	return GET(place_of(key)->key) == key ? place_of(key) : NULL;
}

static struct history *find_or_make(history_key key)
{
	struct history *history = place_of(key);

	if (GET(history->key) != key) {
		SET(history->streak, 0);
		SET(history->wastes, 0);
		SET(history->key, key);
		SET(is_in_use, true);
	}
	return history;
}

bool history_is_in_use(void)
{
	return GET(is_in_use);
}

void history_note_close(history_key key, struct usage usage)
{
	uint64_t gain = size_min(policy_gain(usage.calls, usage.bytes), GREATEST_GAIN);

	if (!gain && usage.bytes < BUSY_BYTES && !find(key))
		return;
	struct history *history = find_or_make(key);
	uint64_t now = clock_now();
	unsigned streak = now - GET(history->last_close) < STREAK_BREAK ? GET(history->streak) : 0;

	SET(history->gain,
	    streak ? (GET(history->gain) * (HISTORY_WEIGHT - 1) + gain) / HISTORY_WEIGHT : gain);
	SET(history->streak, (unsigned)size_min(streak + 1, STREAK_TO_TRUST));
	SET(history->last_close, now);
}

/* Whether connections keep coming, so that the next is likely to resemble them. */
static bool is_trusted(struct history *history)
{
	return GET(history->streak) == STREAK_TO_TRUST &&
	       clock_now() - GET(history->last_close) < STREAK_BREAK;
}

bool history_pays_for_leases(history_key key)
{
	struct history *history = find(key);

	return history && GET(history->gain) >= COST_OF_LEASE && is_trusted(history);
}

bool history_repays_pairing(struct usage usage)
{
	return policy_gain(usage.calls, usage.bytes) >= COST_OF_PAIRING;
}

void history_note_pairing(history_key key, bool was_wasted)
{
	struct history *history = find_or_make(key);

	/*
	 * On busy cores most connections end before they have paired, yet the few that do bring
	 * lanes for all the rest. So where those would pay, a whole window counts as one waste.
	 */
	if (was_wasted && history_pays_for_leases(key) &&
	    clock_now() - GET(history->last_waste) < RETRY_WINDOW)
		return;
	SET(history->last_waste, was_wasted ? clock_now() : 0);
	SET(history->wastes,
	    was_wasted ? (unsigned)size_min(GET(history->wastes) + 1, MOST_WASTES) : 0);
}

bool history_allows_early_pairing(history_key key)
{
	struct history *history = find(key);

	if (!history)
		return true;
	if (GET(history->gain) < COST_OF_LEASE && is_trusted(history))
		return false;

	unsigned doublings = GET(history->wastes) / WASTES_FOR_A_DOUBLING;

	return doublings < 2 || clock_of_day() % (RETRY_WINDOW << doublings) < RETRY_WINDOW;
}
