/* A shared-memory lane's memory, and the lane on it. The layout is part of the set-up protocol. */
#pragma once

#include "transport/lane.h"
#include "transport/shm/doorbell.h"
#include "transport/shm/ring.h"
#include "transport/shm/shm_lane.h"

/* Each end's news has the notes of even epochs, a mark for a broken lane, and those of odd ones. */
#define SHM_ODD_NOTES_SHIFT 17
#define SHM_NEWS_BROKEN (1U << 16)

/*
 * `wants` has POLLIN, POLLOUT and SHM_WANTS_NEWS, to be rung for by the doorbell. Shifted, it has
 * them again for each wake word. A reader and a writer sleep on different words.
 */
#define SHM_WAKE_WORDS 2
#define SHM_WANTS_NEWS 2U
#define SHM_WORD_WANTS(word, events) ((events) << 8 * ((word) + 1))

/* What one end writes, but for `wants`, `missed` and `wake_words`, which both do. */
struct shm_end {
	struct ring_header ring;		       /* the one that this end writes into */
	alignas(RING_ALIGNMENT) _Atomic uint32_t news; /* release, after the value of its note */
	_Atomic uint64_t switch_offset[2],
		resend_from[2]; /* the notes' values, by epoch likewise */
	alignas(RING_ALIGNMENT) _Atomic uint32_t wants;
	_Atomic uint32_t missed;
	/* Relaxed: each of these stands alone. */
	_Atomic uint32_t wake_words[SHM_WAKE_WORDS];
	_Atomic uint32_t unused, wants_times;
};

/* The region is this header, padded, then the offering end's ring and the accepting end's. */
struct shm_header {
	struct shm_end ends[2];
};

/* Keeps the rings on page boundaries for every page size up to 64 KiB. */
#define SHM_HEADER_BYTES ((size_t)64 * 1024)

static inline size_t shm_region_bytes(size_t ring_bytes)
{
	return SHM_HEADER_BYTES + 2 * ring_bytes;
}

/* Maps the memfd and makes a lane for end 0 or 1. Its bell still lacks the peer's address. */
int shm_lane_map(int memfd, enum shm_kind kind, size_t ring_bytes, int end, lane_notify_fn *notify,
		 void *owner, struct lane **lane);

struct bell *shm_lane_bell(struct lane *lane);
