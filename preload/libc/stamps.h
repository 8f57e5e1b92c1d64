/* Where the program's calls meet a connection's SYN secret (peer/syn_secret.h). All keep errno. */
#pragma once

#include "peer/syn_secret.h"
#include "stream/lookup.h"

/* The program's connect(), on a descriptor of ours. */
int connect_with_stamp(int fd, const struct sockaddr *to, socklen_t length);

/* Returns as send() does, or 0 if this is no moment for a stamp and nothing has been sent. */
ssize_t send_with_stamp(struct stream *stream, int fd, struct io *io, int flags);

/* Before the program sets an option. */
void stamps_note_option(int fd, int level, int name);
