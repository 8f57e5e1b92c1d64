/* An actor's further connections, which show in which order epoll reports arrivals. */
#pragma once

#include "actor.h"

#define SIDE_COUNT 4

/* Each is a call, and `value` is the connection's number unless it says otherwise. */

/*
 * `value` is the listener, and `flags` says whether to accept. The end that connects then makes
 * exchanges on those that are bits of `variant`, until they are off TCP or it has made `size`.
 */
int sides_open(const struct request *request);
int sides_send(const struct request *request);
int sides_await(const struct request *request);
/* Answers with a bit for each whose last byte came by TCP. */
int sides_paths(const struct request *request);
/*
 * Reads what epoll reports, and answers with a decimal digit for each: its number, plus one. Those
 * that are bits of `flags` come last, in the order of their numbers.
 */
int sides_gather(const struct request *request);
int sides_close(const struct request *request);
