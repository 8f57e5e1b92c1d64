#include "seeded.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#define PIECE_BITS 17
#define PIECE_LIMIT ((size_t)1 << PIECE_BITS)
#define WORD sizeof(uint64_t)

static size_t smaller(size_t a, size_t b)
{
	return a < b ? a : b;
}

static uint64_t mix(uint64_t seed, uint64_t index)
{
	uint64_t word = (index + (seed << 40) + 1) * UINT64_C(0x9e3779b97f4a7c15);

	word = (word ^ word >> 29) * UINT64_C(0xbf58476d1ce4e5b9);
	return word ^ word >> 32;
}

void seeded_fill(struct seeded from, void *bytes, size_t size)
{
	for (size_t done = 0; done < size;) {
		uint64_t word = mix(from.seed, (from.offset + done) / WORD);
		size_t skip = (from.offset + done) % WORD;
		size_t part = smaller(WORD - skip, size - done);

		if (part == WORD)
			memcpy((char *)bytes + done, &word, WORD);
		else
			memcpy((char *)bytes + done, (char *)&word + skip, part);
		done += part;
	}
}

size_t seeded_match(struct seeded from, const void *bytes, size_t size)
{
	char expected[4096];

	for (size_t done = 0; done < size; done += sizeof(expected)) {
		const char *given = (const char *)bytes + done;
		size_t part = smaller(sizeof(expected), size - done);

		seeded_fill((struct seeded){from.seed, from.offset + done}, expected, part);
		if (memcmp(given, expected, part) == 0)
			continue;
		for (size_t i = 0; i < part; i++)
			if (given[i] != expected[i])
				return done + i;
	}
	return size;
}

size_t seeded_size(struct seeded at, size_t limit)
{
	uint64_t word = mix(~at.seed, at.offset);

	return smaller(1 + (word >> 8) % ((size_t)1 << word % (PIECE_BITS + 1)), limit);
}

const char *seeded_write(int fd, struct seeded *stream, size_t size)
{
	char piece[PIECE_LIMIT];

	while (size) {
		size_t wanted = seeded_size(*stream, size);

		seeded_fill(*stream, piece, wanted);
		ssize_t moved = write(fd, piece, wanted);
		if (moved < 0)
			return strerror(errno);
		stream->offset += (size_t)moved;
		size -= (size_t)moved;
	}
	return NULL;
}

const char *seeded_read(int fd, struct seeded *stream, size_t size)
{
	char piece[PIECE_LIMIT];

	while (size) {
		struct seeded other = {stream->seed + 1, stream->offset};
		ssize_t moved = read(fd, piece, seeded_size(other, size));

		if (moved <= 0)
			return moved ? strerror(errno) : "early end of file";
		size_t right = seeded_match(*stream, piece, (size_t)moved);
		stream->offset += right;
		if (right != (size_t)moved)
			return "wrong byte";
		size -= right;
	}
	return NULL;
}
