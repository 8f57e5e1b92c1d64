/* Reading a fuzzer's input as a series of choices. Past its end, every choice is 0. */
#pragma once

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define REQUIRE(condition)                                                                         \
	((condition) ? (void)0                                                                     \
		     : ((void)fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition),      \
			abort()))

struct script {
	const uint8_t *bytes;
	size_t left;
};

static inline uint64_t script_number(struct script *script, size_t bytes)
{
	uint64_t number = 0;

	for (size_t i = 0; i < bytes && script->left; i++, script->left--)
		number |= (uint64_t)*script->bytes++ << 8 * i;
	return number;
}

/* Mostly a number close to `near`, where the checks are, and otherwise any. */
static inline uint64_t script_number_near(struct script *script, uint64_t near)
{
	int8_t distance = (int8_t)script_number(script, 1);

	return distance == INT8_MIN ? script_number(script, sizeof(uint64_t)) : near + distance;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
