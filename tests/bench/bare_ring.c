/*
 * The limit for a lane over shared memory: a ring between two spinning processes, with no sockets,
 * no locks and no sleeping. It copies in and out, as any socket must.
 *
 * Usage: bare_ring ping-pong|messages|bulk SECONDS CORE CORE
 * Prints how many messages went through, and in how many seconds.
 */
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common.h"

#define RING_BYTES ((size_t)1024 * 1024)
#define PIECE_BYTES ((size_t)32 * 1024)
#define SMALL_MESSAGE ((size_t)64)
#define LARGE_MESSAGE ((size_t)128 * 1024)

struct ring {
	alignas(128) _Atomic size_t written;
	alignas(128) _Atomic size_t consumed;
	alignas(4096) char bytes[RING_BYTES];
};

/* One end's view. Messages divide the ring evenly, so none wraps. */
struct end {
	struct ring *ring;
	size_t own, others;
};

static alignas(4096) char message[LARGE_MESSAGE];

static void put(struct end *end, size_t size)
{
	size_t piece = size < PIECE_BYTES ? size : PIECE_BYTES;

	for (size_t done = 0; done < size; done += piece) {
		while (end->own + piece - end->others > RING_BYTES)
			end->others =
				atomic_load_explicit(&end->ring->consumed, memory_order_acquire);
		memcpy(end->ring->bytes + end->own % RING_BYTES, message + done, piece);
		end->own += piece;
		atomic_store_explicit(&end->ring->written, end->own, memory_order_release);
	}
}

static void get(struct end *end, size_t size)
{
	size_t piece = size < PIECE_BYTES ? size : PIECE_BYTES;

	for (size_t done = 0; done < size; done += piece) {
		while (end->others == end->own)
			end->others =
				atomic_load_explicit(&end->ring->written, memory_order_acquire);
		memcpy(message + done, end->ring->bytes + end->own % RING_BYTES, piece);
		end->own += piece;
		atomic_store_explicit(&end->ring->consumed, end->own, memory_order_release);
	}
}

static void run_on(int core)
{
	cpu_set_t cores;

	CPU_ZERO(&cores);
	CPU_SET(core, &cores);
	CHECKED(sched_setaffinity(0, sizeof(cores), &cores));
}

int main(int argc, char **argv)
{
	if (argc != 5)
		errx(2, "usage: bare_ring ping-pong|messages|bulk SECONDS CORE CORE");
	bool answers = strcmp(argv[1], "ping-pong") == 0;
	size_t size = strcmp(argv[1], "bulk") == 0 ? LARGE_MESSAGE : SMALL_MESSAGE;
	struct ring *rings = mmap(NULL, 2 * sizeof(*rings), PROT_READ | PROT_WRITE,
				  MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	if (rings == MAP_FAILED)
		err(EXIT_FAILURE, "mmap");
	struct end forth = {.ring = &rings[0]}, back = {.ring = &rings[1]};

	/* The first byte of the last message is 1. */
	if (CHECKED(fork()) == 0) {
		run_on(number_from(argv[3]));
		while (!message[0]) {
			get(&forth, size);
			if (answers)
				put(&back, size);
		}
		return EXIT_SUCCESS;
	}
	run_on(number_from(argv[4]));
	double start = seconds_now(), duration = number_from(argv[2]);
	long count = 0;
	while (!message[0]) {
		message[0] = (char)(++count % 1024 == 0 && seconds_now() - start > duration);
		put(&forth, size);
		if (answers)
			get(&back, size);
	}
	wait(NULL);
	printf("%ld %f\n", count, seconds_now() - start);
	return EXIT_SUCCESS;
}
