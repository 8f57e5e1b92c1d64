/* Endless byte streams in which every byte follows from a seed and its offset. Needs no Check. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* A place in a stream. */
struct seeded {
	uint64_t seed, offset;
};

/* Neither of these two moves the place on. */
void seeded_fill(struct seeded from, void *bytes, size_t size);

/* How many of the bytes, from the first, are the stream's. */
size_t seeded_match(struct seeded from, const void *bytes, size_t size);

/* A size from 1 to `limit`, as often tiny as huge, that follows from the place. */
size_t seeded_size(struct seeded at, size_t limit);

/*
 * Blocking transfers of `size` bytes, in pieces of mixed sizes, that move the place on. They return
 * NULL, or what went wrong. Safe in the child of vfork().
 */
const char *seeded_write(int fd, struct seeded *stream, size_t size);
const char *seeded_read(int fd, struct seeded *stream, size_t size);
