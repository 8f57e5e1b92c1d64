/*
 * A history is what earlier connections between two places have taught: how much each carried
 * before it closed, and whether pairing for them was wasted. It only steers, so the table is small,
 * takes no lock, and forgets whatever is crowded out. Safe from any thread.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/address.h"

/* Names a history. A client knows a server by address and port, and a server a client by its host.
 */
typedef uint64_t history_key;

history_key history_of(const struct address *server, const struct address *client, bool is_client);

/* What a connection has moved in all, on either path. */
struct usage {
	uint64_t calls, bytes;
};

/* False while the process has no history at all. */
bool history_is_in_use(void);

void history_note_close(history_key key, struct usage usage);

/* Whether connections keep coming, and gain more from a spare lane than its lease costs. */
bool history_pays_for_leases(history_key key);

/* Whether so much use of a lane makes up for pairing. */
bool history_repays_pairing(struct usage usage);

void history_note_pairing(history_key key, bool was_wasted);

/* False if young connections end too soon, or if pairing for them has lately been wasted. */
bool history_allows_early_pairing(history_key key);
