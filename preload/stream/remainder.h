/*
 * A remainder is what a peer that has gone left unread on the lane. Nobody can resend it, so a
 * holder that cannot read the lane gets a stand-in: a local socket with those bytes, in place of
 * the leg.
 */
#pragma once

#include "stream/internal.h"

/* With both locks. Puts a stand-in behind each of this process's descriptors for the stream. */
void remainder_install(struct stream *stream, const struct remainder *remainder);

/* Does so if the stream's lease is stranded. True if the lease then ends. Takes the locks. */
bool remainder_replace_leg(struct stream *stream);
