/* Where the program's calls meet a connection's SYN secret (peer/syn_secret.h). All keep errno. */
#pragma once

#include "libc/carry.h"

/* The program's connect(), on a descriptor of ours. */
int connect_with_stamp(int fd, const struct sockaddr *to, socklen_t length);

/*
 * For a send that would go straight to the kernel. True if it has been made here instead, with
 * `result` set; or if it has no message, and its wrapper is to send in pieces.
 */
bool send_with_stamp(int fd, struct carry *carry);

/* Whether a read of the error queue could find only stamps, which have now gone. */
bool error_queue_is_ours(struct endpoint *endpoint, int fd);

/* Before the program sets an option. */
void stamps_note_option(int fd, int level, int name);
