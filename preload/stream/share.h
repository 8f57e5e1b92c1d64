/*
 * Streams across fork(). Each process has its own copy of the stream, and all have one word of
 * shared memory that says who uses the socket. The first to use it after a fork may give it a lane,
 * or keep the one it has. When a second one uses it, it goes back to TCP for all. A process that
 * only closes it, or ignores it, disturbs nobody.
 */
#pragma once

#include "stream/internal.h"

/* Takes the locks, and may wait for the owner of the lane to hand it back. */
void share_claim(struct stream *stream);

/* When the stream is freed. */
void share_release(struct stream *stream);

/* The rest need both locks, and do nothing for a stream that has never been through a fork. */

/* False if another process uses the socket. */
bool share_take_for_lane(struct stream *stream);

/* Whether a relative waits for our lane to be handed back. */
bool share_is_wanted(const struct stream *stream);

/* Tells the relatives that the socket is plain TCP for good. */
void share_pin(struct stream *stream);

/* The same for a stranded stream, leaving them a copy of the unread bytes. */
void share_leave_remainder(struct stream *stream);

/* Returns whether another process may still hold the socket. */
bool share_set_held(struct stream *stream, bool held);
