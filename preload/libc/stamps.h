/* Where the program's calls meet a connection's SYN secret (peer/syn_secret.h). All keep errno. */
#pragma once

#include "libc/carry.h"

/* The program's connect(), on a descriptor of ours. */
int connect_with_stamp(int fd, const struct sockaddr *to, socklen_t length);

/* Whether its next send on TCP should be made by the function below. */
bool stream_wants_stamp(struct stream *stream);

/* Returns as send() does, or 0 if this is no moment for a stamp and nothing has been sent. */
ssize_t send_with_stamp(struct stream *stream, int fd, struct io *io, int flags);

/* Whether a read of the error queue could find only stamps, which have now gone. */
bool error_queue_is_ours(struct stream *stream, int fd);

/* Before the program sets an option. */
void stamps_note_option(int fd, int level, int name);
