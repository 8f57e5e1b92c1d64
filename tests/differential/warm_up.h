/* Exchanges by which a connection gets a lane. Their bytes are no part of the compared stream. */
#pragma once

#include <stdint.h>

/* By a bare system call, which the preload cannot answer. */
uint64_t tcp_received(int fd);

/*
 * One end pings and the other echoes, on blocking sockets, until the kernel carries neither
 * direction or the time is up. The first returns 1 for a lane and 0 for none, and the second 0.
 * Either returns -EIO if the connection fails.
 */
int warm_up_ping(int fd, int milliseconds);
int warm_up_echo(int fd);
