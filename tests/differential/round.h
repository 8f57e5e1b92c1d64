/* A round is one connection's life: a sequence of steps that follows from a seed. */
#pragma once

#include <stdint.h>

struct totals {
	uint64_t rounds, steps, hand_backs, returns;
	uint64_t bytes, bytes_off_tcp;
};

/* At most `capacity` bytes are ever left unread. It exits at a difference. */
void play_round(uint64_t seed, int capacity, struct totals *totals);
