/* A round is one connection's life: a sequence of steps that follows from a seed. */
#pragma once

#include <stdint.h>

struct totals {
	uint64_t rounds, steps, deaths, losses;
	uint64_t lanes_sought, lanes, returns;
	uint64_t bytes, bytes_off_tcp; /* of those that were read promptly, after a lane was seen */
};

extern struct totals totals;

/* At most `capacity` bytes are ever left unread. It exits at a difference. */
void play_round(uint64_t seed, int capacity);
