/*
 * A habit is what earlier connections between two places have taught: how much each carried before
 * it closed, and whether pairing for them was wasted. It only steers, so the table is small, takes
 * no lock, and forgets whatever is crowded out. Safe from any thread.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/address.h"

/* Names a habit. A client knows a server by address and port, and a server a client by its host. */
typedef uint64_t habit_key;

habit_key habit_of(const struct address *server, const struct address *client, bool is_client);

/* What a connection has moved in all, on either path. */
struct usage {
	uint64_t calls, bytes;
};

void habit_note_close(habit_key key, struct usage usage);

/* Whether connections keep coming, and gain more from a spare lane than its lease costs. */
bool habit_pays_for_leases(habit_key key);

/* Whether so much use of a lane makes up for pairing. */
bool habit_repays_pairing(struct usage usage);

void habit_note_pairing(habit_key key, bool was_wasted);

/*
 * False if pairing for young connections has lately been wasted, and this is not a moment to try.
 */
bool habit_allows_early_pairing(habit_key key);
