/*
 * Closing what another process has sent, or may have left queued on a Unix socket. The last close
 * of a socket that lingers, or of a file on a dead server, waits as long as its maker likes, so a
 * thread that does nothing else takes it. Service thread only.
 */
#pragma once

#include <stdbool.h>

/* A descriptor that a peer sent, and that has not proved harmless. */
void foreign_close(int fd);

/* One that should have been opened with O_PATH, which is harmless; or a negative number. */
void foreign_close_handle(int fd);

/* A SOCK_SEQPACKET socket of ours, connected or listening. Usually nothing is queued on it. */
void foreign_close_socket(int fd);

/* So many of those threads are stuck that nobody new should be heard. */
bool foreign_is_clogged(void);

/* Lets nobody send descriptors to the socket. Kernels before 6.16 cannot do that. */
void foreign_refuse_descriptors(int fd);
