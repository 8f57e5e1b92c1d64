/*
 * Pairing over shared memory, wherever the two ends meet. The offer listens and the claim calls,
 * each checks the other, and then the offer hands the memory over. A `shm_way` says where they meet
 * and how they check. Its functions run in the private table (private_table.h).
 */
#pragma once

#include "base/check.h"
#include "peer/pairing.h"

struct shm_way;

/* The first member of a way's own state, which starts zeroed. */
struct shm_attempt {
	const struct shm_way *way;
	int listener, socket;
	bool is_checked;
	struct lane *lane; /* made, and not yet given to the owner */
};

/*
 * Results are 0 or a negative error number. -EAGAIN means that the step will run again, and
 * -ECONNREFUSED that the other end is not there or not the peer, who may yet come. -ECANCELED ends
 * the attempt with the reason in `setback`.
 */
struct shm_way {
	size_t attempt_bytes;
	/* Sees that `listener` listens. Runs before each wait for a caller. */
	int (*listen)(struct pairing *pairing);
	/* Connects a new `socket`. */
	int (*call)(struct pairing *pairing);
	/* Whether the other end of `socket` is the peer. */
	int (*check)(struct pairing *pairing);
	/* Optional: the lane is complete. */
	void (*equip)(struct pairing *pairing, struct lane *lane);
	/* Optional: `socket` has been closed. */
	void (*hung_up)(struct pairing *pairing);
	/* Closes `listener`, if it is open. */
	void (*withdraw)(struct pairing *pairing);
};

/* What a way's pairing_method consists of. */
void shm_pairing_step(struct pairing *pairing, const struct shm_way *way);
void shm_pairing_release(struct pairing *pairing, enum reason outcome);

/* Listens on the bound `listener`, and runs the step when somebody calls. */
MUST_CHECK int shm_pairing_listen(struct pairing *pairing);
