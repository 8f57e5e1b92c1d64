/*
 * poll() and select() over any mix of our descriptors and the kernel's. They enter their own guard
 * and return a count or a negative error number. `timeout` is in nanoseconds, or FOREVER.
 */
#pragma once

#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/select.h>

#include "base/check.h"

MUST_CHECK int poll_wait(struct pollfd *fds, nfds_t count, uint64_t timeout, const sigset_t *mask);

/* The sets may be longer than FD_SETSIZE. */
MUST_CHECK int select_wait(int count, fd_set *input, fd_set *output, fd_set *urgent,
			   uint64_t timeout, const sigset_t *mask);

/* As select() does it: checks `timeout`, and leaves in it the time that was not used. */
MUST_CHECK int select_wait_timeval(int count, fd_set *input, fd_set *output, fd_set *urgent,
				   struct timeval *timeout);

/* Whether the sets name any descriptor of ours. */
bool select_names_ours(int count, fd_set *input, fd_set *output, fd_set *urgent);
