/* What a wrapper needs in order to act on one of our descriptors. */
#pragma once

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

/*
 * The child of vfork() shares our table but has descriptors of its own. A wrapper that is about to
 * change the table asks this first; after a yes, the child's descriptors are all plain to us.
 */
bool table_is_borrowed(void);
bool table_was_borrowed(void);

/* For such a child: keeps the descriptor on TCP for as long as that child may hold it. */
void share_with_borrower(int fd);

/* table_was_borrowed(), for a call on `fd`. If so, the socket has been put back on TCP for it. */
bool lookup_is_for_kernel(int fd);
