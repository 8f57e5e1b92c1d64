/* A seeded stream that ends with a few inverted bytes, so a cut one is never taken for a whole. */
#pragma once

#include <stdbool.h>

#include "support/seeded.h"

#define PATTERN_ENDLESS UINT64_MAX

struct pattern {
	struct seeded place;
	uint64_t end; /* the stream's length, once that is known */
};

static inline struct pattern pattern_start(uint64_t seed)
{
	return (struct pattern){.place.seed = seed, .end = PATTERN_ENDLESS};
}

static inline bool pattern_is_whole(const struct pattern *pattern)
{
	return pattern->place.offset == pattern->end;
}

/* Makes the stream end as soon as it can. */
void pattern_finish(struct pattern *pattern);

/* The next bytes, at most `size`. The caller moves the place on by as many as it sends. */
size_t pattern_fill(const struct pattern *pattern, uint8_t *bytes, size_t size);

/* Moves on past the bytes, or returns false at the first that is wrong. */
bool pattern_check(struct pattern *pattern, const uint8_t *bytes, size_t size);

/* The next of a sequence of numbers below `limit`. */
uint64_t draw(struct seeded *dice, uint64_t limit);
