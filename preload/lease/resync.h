/*
 * The header: the only bytes of ours that ever cross a TCP leg, and only towards a peer that has
 * proved to be ours. It says where on the lane the bytes that follow it begin.
 */
#pragma once

#include <endian.h>
#include <stdint.h>
#include <string.h>

#include "base/io.h"

#define RESYNC_TOKEN                                                                               \
	"\x9e\x0b"                                                                                 \
	"resync\x01\xd4\x7f\x31\xa8\x56\xc2\xe9"

struct resync {
	char token[sizeof(RESYNC_TOKEN) - 1];
	uint64_t switch_offset; /* big-endian: where on the leg this stands */
	uint64_t lane_offset;	/* big-endian: the position on the lane of the next byte */
};

enum resync_verdict {
	RESYNC_INCOMPLETE,
	RESYNC_FOUND,
	RESYNC_ABSENT,
};

static inline struct resync resync_encode(uint64_t switch_offset, uint64_t lane_offset)
{
	struct resync resync = {.switch_offset = htobe64(switch_offset),
				.lane_offset = htobe64(lane_offset)};

	memcpy(resync.token, RESYNC_TOKEN, sizeof(resync.token));
	return resync;
}

/* Judges the first `size` bytes that follow the switch. */
static inline enum resync_verdict resync_decode(const struct resync *bytes, size_t size,
						uint64_t switch_offset, uint64_t *lane_offset)
{
	struct resync expected = resync_encode(switch_offset, 0);

	if (memcmp(bytes, &expected, size_min(size, offsetof(struct resync, lane_offset))) != 0)
		return RESYNC_ABSENT;
	if (size < sizeof(*bytes))
		return RESYNC_INCOMPLETE;
	*lane_offset = be64toh(bytes->lane_offset);
	return RESYNC_FOUND;
}
