/* The random choices of a step. */
#pragma once

#include "actor.h"

/* Each step has numbers of its own, so that a short count in one does not change the next. */
void seed_step(uint64_t seed, int step);

int below(int limit);
bool one_in(int count);

/* Every order of magnitude is as likely, and so are sizes beside a power of two. */
int draw_size(int most);

struct request draw(enum call call);
struct request draw_with(enum call call, int value);

/* A read or a write that does not block, or only for a moment. */
struct request draw_transfer(enum call call, int size, uint32_t flags);
uint32_t draw_events(void);
