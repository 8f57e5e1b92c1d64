/*
 * The process's side of `rspreload capture` (capture_format.h). It records the program's calls and
 * not the lanes, so a stream is whole whichever path its bytes take. It never waits for the
 * command.
 *
 * Call these inside a guard, with no lock.
 */
#pragma once

#include "core/capture_format.h"
#include "wait/endpoint.h"

/* What a capture needs of a connection. Its owner fills in the first part. */
struct tap {
	uint64_t id;
	struct address local, peer; /* without a port, the bytes count as dropped */
	bool connected_here;
	const struct record *record;
	const _Atomic uint32_t *plain_calls[2]; /* by direction: those that take no lock of ours */

	bool overlapped[2]; /* a plain call has run beside another; under capture.c's order lock */
	/* The labels' `first`, and the buffer that it is for; under capture.c's other lock. */
	uint64_t first[2], generation;
};

/* Relaxed: it only spares the lock, under which the buffer is looked at. */
extern _Atomic bool capture_runs __attribute__((visibility("hidden")));

static inline bool capture_is_on(void)
{
	return unlikely(atomic_load_explicit(&capture_runs, memory_order_relaxed));
}

extern _Thread_local bool capture_is_calling __attribute__((visibility("hidden")));

/* For an endpoint's send and recv: whether to go through capture_call(), which calls them again. */
static inline bool capture_wants_call(void)
{
	return capture_is_on() && !capture_is_calling;
}

__attribute__((cold)) ssize_t capture_call(struct tap *tap, enum capture_direction direction,
					   struct endpoint *endpoint, struct io *io, int flags);

/* Where the bytes that a call has moved can be read again. If nowhere, they count as dropped. */
struct moved {
	size_t size;
	struct io io; /* if it has bytes left */
	bool is_in_file;
	int file;
	off_t position;
};

/* After a plain call, which the record does not count yet. A receive of no bytes is the end. */
void capture_plain_call(struct tap *tap, enum capture_direction direction, int flags,
			struct moved *moved);

/* This process closes the connection, which `ends` unless another holds it. Any lock may be held.
 */
void capture_close(struct tap *tap, bool ends);

/* At a notice: begins to use a new buffer, if the command has made one. */
void capture_heed(void);

/* Before a change of rights. A parent's buffer shows others' bytes. It needs no guard. */
void capture_leave_inherited(void);
