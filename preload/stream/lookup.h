/* What a wrapper needs in order to act on one of our descriptors. */
#pragma once

#include "base/fork.h"
#include "base/guard.h"
#include "stream/stream.h"
#include "wait/descriptor.h"

/* Enters a guard and returns the endpoint; or returns NULL, outside a guard, if it is not ours. */
struct endpoint *lookup_begin(int fd);

/* Undoes a lookup_begin(), whatever it returned. Keeps errno. */
void lookup_end(struct endpoint *const *endpoint);

/* For the variable that takes a lookup's result: the lookup ends with its scope. */
#define LOOKED_UP __attribute__((cleanup(lookup_end)))

/* Keeps the descriptor on TCP for good, if it is a stream. */
void pin_descriptor(int fd, enum reason reason);
void pin_for_option(int fd, enum tcp_only_option option);

/* True in the child of vfork(). The socket then stays on TCP while that child may hold it. */
bool lookup_is_for_kernel(int fd);
