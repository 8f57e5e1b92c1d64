#pragma once

#include "wait/endpoint.h"

/* The program has changed O_NONBLOCK or a timeout. Call it in a guard. */
void options_changed(struct endpoint *endpoint, int fd);

/*
 * Before a send with MSG_ZEROCOPY, inside a guard: goes back to TCP if the socket heeds that flag.
 */
void options_before_zero_copy(struct endpoint *endpoint, int fd);
