#include "faults/pattern.h"

#define MARK_BYTES 8

uint64_t draw(struct seeded *dice, uint64_t limit)
{
	uint64_t number;

	seeded_fill(*dice, &number, sizeof(number));
	dice->offset += sizeof(number);
	return number % limit;
}

void pattern_finish(struct pattern *pattern)
{
	if (pattern->end == PATTERN_ENDLESS)
		pattern->end = pattern->place.offset + MARK_BYTES;
}

size_t pattern_fill(const struct pattern *pattern, uint8_t *bytes, size_t size)
{
	if (size > pattern->end - pattern->place.offset)
		size = pattern->end - pattern->place.offset;
	seeded_fill(pattern->place, bytes, size);
	for (size_t i = 0; pattern->end != PATTERN_ENDLESS && i < size; i++)
		bytes[i] = (uint8_t)~bytes[i];
	return size;
}

bool pattern_check(struct pattern *pattern, const uint8_t *bytes, size_t size)
{
	size_t done =
		pattern->end == PATTERN_ENDLESS ? seeded_match(pattern->place, bytes, size) : 0;

	for (pattern->place.offset += done; done < size; done++, pattern->place.offset++) {
		uint8_t expected;

		pattern_finish(pattern);
		if (!pattern_fill(pattern, &expected, 1) || bytes[done] != expected)
			return false;
	}
	return true;
}
