/*
 * Streams across fork(). A lane and our thread stay with the parent, so a child can use the socket
 * only on TCP. But most children never touch it, and must not cost their parent its lane.
 *
 * So each process has its own copy of the stream, and all have one share: a word of shared memory
 * that says who uses the socket. The processes are relatives, and one with a lease is the owner.
 *
 *	free	nobody has used it since the fork; the first who does may give it a lane
 *	used	by one process, on TCP
 *	leased	by the owner. A relative that needs it rings the owner's bell, and waits until it is
 *	pinned	on TCP for all. Each treats the others as heirs, until it holds the socket alone.
 */
#pragma once

#include "stream/internal.h"

/* Takes the locks, and may wait for the owner to leave its lane. */
void share_claim(struct stream *stream);

/* Service thread only, before any lease: lets relatives reach this process. */
MUST_CHECK int share_open_bell(void);

/* The rest need both locks, and do nothing for a stream that has no share. */

/* No other process holds the socket any more, or the stream is being freed. */
void share_release(struct stream *stream);

/* False if another process uses the socket. */
MUST_CHECK bool share_take_for_lease(struct stream *stream);
void share_end_lease(struct stream *stream);

/* Before the lease advances: has it leave if a relative waits. After: lets that relative go on. */
void share_heed_relatives(struct stream *stream);
void share_serve_relatives(struct stream *stream);

/* Tells the relatives that the socket is on TCP. */
void share_pin(struct stream *stream);

/* The same for a stranded lease, leaving them a copy of the unread bytes. */
void share_leave_remainder(struct stream *stream);

/* Widens `heirs` to the relatives. */
void share_count_as_heirs(const struct stream *stream, struct heirs *heirs);

/* Stays on TCP for as long as a relative holds the socket. */
void share_give_up(struct stream *stream);

/* Returns whether another process may still hold the socket. */
bool share_set_held(struct stream *stream, bool held);
