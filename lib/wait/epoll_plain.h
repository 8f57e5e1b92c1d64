/*
 * While a set has no managed member, the program's own epoll_wait() serves, outside any guard. This
 * is all that a process without lanes pays, so it is inline, and takes no lock and no reference.
 */
#pragma once

#include "wait/epoll_set.h"
#include "wait/own_errors.h"

/* For on_abandon(): the thread may have taken a wake-up with it. */
void epoll_set_abandon_plain_wait(void *set);

static inline void epoll_set_end_plain_wait(struct epoll_set *set)
{
	set->endpoint.plain_waits--;
}

/*
 * For a wait that may sleep; false if the set has a managed member. Sequentially consistent: a
 * thread that adds one is seen here, or sees this wait and kicks it.
 */
MUST_CHECK static inline bool epoll_set_begin_plain_wait(struct epoll_set *set)
{
	set->endpoint.plain_waits++;
	if (likely(!set->managed_count))
		return true;
	epoll_set_end_plain_wait(set);
	return false;
}

/* Whether the kernel's result, a count or -1, can go to the program as it is. */
static inline bool epoll_set_is_answered(const struct epoll_set *set,
					 const struct epoll_event *events, int count)
{
	if (count <= 0)
		return count || !set->managed_count;
	while (count--)
		if (epoll_is_cookie(&events[count]) || own_errors_may_be_in(&events[count]))
			return false;
	return true;
}

/*
 * After any other, and before the set is in use: acts on our own among the `events`, and returns
 * how many others there are. Enters its own guard.
 */
int epoll_set_step_in(int epoll_fd, struct epoll_event *events, int count);
