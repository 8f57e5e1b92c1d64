/* An actor's further connections, which show in which order epoll reports arrivals. */
#pragma once

#include "actor.h"

#define SIDE_COUNT 4
#define SIDE_BY_TCP 8

/* Each is a call, and `value` is the connection's number unless it says otherwise. */

/*
 * `value` is the listener, and `flags` says whether to accept. The end that connects then seeks
 * lanes for those that are bits of `variant`, each for `timeout`.
 */
int sides_open(const struct request *request);
int sides_send(const struct request *request);
int sides_await(const struct request *request);
/*
 * Reads what epoll reports. The answer has a hexadecimal digit for each, the first one highest: its
 * number plus one, with SIDE_BY_TCP if the kernel has carried its byte.
 */
int sides_gather(const struct request *request);
int sides_close(const struct request *request);
