/*
 * poll() and select() over any mix of our descriptors and the kernel's. They enter their own guard
 * and return a count or a negative error number. `timeout` is in nanoseconds, or FOREVER.
 */
#pragma once

#include <poll.h>
#include <sys/select.h>

#include "base/guard.h"

struct poll_terms {
	uint64_t timeout;
	const sigset_t *mask;
	struct plain_call *plain; /* optional: made instead, if no descriptor is managed */
};

MUST_CHECK int poll_on_terms(struct pollfd *fds, nfds_t count, struct poll_terms terms);

/* The sets may be longer than FD_SETSIZE. */
struct select_sets {
	int count;
	fd_set *sets[3]; /* input, output and urgent; each may be NULL */
};

/* How much of select()'s `count` the kernel would read, if our descriptors were not open. */
int select_usable_count(int count);

bool select_names_ours(const struct select_sets *sets);
MUST_CHECK int select_on_terms(const struct select_sets *sets, struct poll_terms terms);

/* As select() does it: checks `timeout`, and leaves in it the time that was not used. */
MUST_CHECK int select_by_timeval(const struct select_sets *sets, struct timeval *timeout,
				 struct plain_call *plain);
