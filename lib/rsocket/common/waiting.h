/* Waiting, for the calls that wait/blocking.h does not carry whole. */
#pragma once

#include "base/clock.h"
#include "wait/blocking.h"

/*
 * After a try that gave -EAGAIN: waits for POLLIN or POLLOUT, as O_NONBLOCK and the socket's
 * timeout allow. 0 to try again, or the call's error. `*deadline` starts as FOREVER.
 */
static inline int wait_to_retry(struct endpoint *endpoint, int fd, uint32_t events, int flags,
				uint64_t *deadline)
{
	uint64_t timeout = events & POLLIN ? endpoint->recv_timeout : endpoint->send_timeout;

	if (flags & MSG_DONTWAIT || endpoint->nonblocking)
		return -EAGAIN;
	if (timeout && *deadline == FOREVER)
		*deadline = clock_after(timeout);
	return blocking_wait(endpoint, fd, events, *deadline);
}
