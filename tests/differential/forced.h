/*
 * The differences from TCP that docs/compatibility.md lists as forced, as far as a round can meet
 * them. Nothing else is excused, and only forced.c excuses anything.
 */
#pragma once

#include "actor.h"

/*
 * A writer stops, dies or is cut off with fresh bytes on a lane, and just then the reader gives the
 * socket away. They come when they can. If it is dead, they come in a stand-in, or there is a
 * reset.
 *
 * `end` is the reader. Ask the first before the `call` that gives the socket away, and if that was
 * true, call the second afterwards.
 */
bool has_fresh_bytes(int end);
void allow_for_fresh_bytes(int end, enum call call);
/*
 * The same for the other direction: a reader was killed with such bytes unread, and their writer
 * `end` gives the socket away. The dead end's kernel has sent a FIN, so the reset shows as EPIPE.
 */
void allow_for_unread_fresh_bytes(int end);
/* To read or wait by the system call instruction is to give the socket away, in this sense. */
void allow_for_unseen_reader(int end);

/* Over verbs, a killed writer's last bytes may be lost, and the reader `end` gets ECONNRESET. */
void allow_for_killed_verbs_writer(int end);

/* A first write or close by the system call instruction may reset a socket that has a lane. */
void allow_for_raw_call(int end);

/* A wake-up may be spurious. Returns what an edge-triggered wait that gave `got` had to give. */
int allow_for_spurious_edge(int expected, int got, int level);

/*
 * The order between a lane and a kernel descriptor may be a guess. Returns an answer of
 * sides_gather() with those last that came by TCP in `by_lanes`, in the order of their numbers.
 */
int allow_for_guessed_order(int order, int by_lanes);

/* Prints how often each has made a difference. */
void forced_report(void);
