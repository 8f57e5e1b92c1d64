/*
 * What a peer that has gone left unread. Nobody can resend it, so a holder that cannot read the
 * lane gets a local socket that holds it, in place of the TCP socket.
 */
#pragma once

#include "stream/internal.h"

struct remainder {
	char *bytes;
	size_t size;
	bool is_cut; /* ECONNRESET follows, not end of file */
};

/* These two need both locks and a stranded machine; `fd` is the leg. The bytes stay unread. */
size_t remainder_size(const struct stream *stream, int fd);
void remainder_copy(struct stream *stream, int fd, struct remainder *into);

/* Puts the local socket behind each of this process's descriptors for the stream. */
void remainder_install(struct stream *stream, const struct remainder *remainder);

/* All of that, if the stream is stranded. True if its lane then ends. Takes the locks. */
bool remainder_replace_leg(struct stream *stream);
