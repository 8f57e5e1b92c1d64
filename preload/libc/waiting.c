/* poll(), select() and epoll. A wait that names no managed descriptor is libc's own call. */
#include "libc/waiting.h"
#include "base/clock.h"
#include "base/own_fd.h"
#include "core/next.h"
#include "core/process.h"
#include "libc/fortify.h"
#include "libc/signals.h"
#include "stream/lookup.h"
#include "wait/epoll.h"
#include "wait/epoll_plain.h"
#include "wait/poll.h"

/* The arguments of any of the first four. */
struct libc_wait {
	struct plain_call call;
	struct pollfd *fds;
	nfds_t count;
	struct select_sets sets;
	int milliseconds;
	struct timeval *time_left;
	const struct timespec *timeout;
	const sigset_t *mask;
};

#define DEFINE_CALL(name, ...)                                                                     \
	static int call_##name(const struct plain_call *call)                                      \
	{                                                                                          \
		const struct libc_wait *w = (const struct libc_wait *)call;                        \
		return NEXT(name)(__VA_ARGS__);                                                    \
	}
#define SETS w->sets.count, w->sets.sets[0], w->sets.sets[1], w->sets.sets[2]

DEFINE_CALL(poll, w->fds, w->count, w->milliseconds)
DEFINE_CALL(ppoll, w->fds, w->count, w->timeout, w->mask)
DEFINE_CALL(select, SETS, w->time_left)
DEFINE_CALL(pselect, SETS, w->timeout, w->mask)

static ALWAYS_INLINE bool names_ours(struct pollfd *fds, nfds_t count)
{
	if (!descriptor_table_is_used() || count > DESCRIPTOR_LIMIT ||
	    !can_access(fds, count * sizeof(*fds), false))
		return false;
	for (nfds_t i = 0; i < count; i++)
		if (descriptor_peek(fds[i].fd))
			return can_access(fds, count * sizeof(*fds), true);
	return false;
}

static uint64_t duration_of(const struct timespec *timeout)
{
	return timeout ? clock_from_timespec(*timeout) : FOREVER;
}

WRAPPER int poll(struct pollfd *fds, nfds_t count, int timeout)
{
	if (!names_ours(fds, count))
		return NEXT(poll)(fds, count, timeout);

	struct libc_wait wait = {{.run = call_poll}, fds, count, .milliseconds = timeout};
	return (int)with_errno(poll_on_terms(
		fds, count,
		(struct poll_terms){clock_from_milliseconds(timeout), NULL, &wait.call}));
}
ALIAS(__poll, poll);

WRAPPER int ppoll(struct pollfd *fds, nfds_t count, const struct timespec *timeout,
		  const sigset_t *mask)
{
	if (!names_ours(fds, count) || !timeout_is_valid(timeout))
		return NEXT(ppoll)(fds, count, timeout, mask);

	struct libc_wait wait = {{.run = call_ppoll}, fds, count, .timeout = timeout, .mask = mask};
	return (int)with_errno(poll_on_terms(
		fds, count, (struct poll_terms){duration_of(timeout), mask, &wait.call}));
}

static int checked_poll(struct pollfd *fds, nfds_t count, int timeout, size_t room)
{
	check_fits(count, room / sizeof(*fds));
	return poll(fds, count, timeout);
}
ALIAS(__poll_chk, checked_poll);

static int checked_ppoll(struct pollfd *fds, nfds_t count, const struct timespec *timeout,
			 const sigset_t *mask, size_t room)
{
	check_fits(count, room / sizeof(*fds));
	return ppoll(fds, count, timeout, mask);
}
ALIAS(__ppoll_chk, checked_ppoll);

/* Whether the sets name one of ours. Either way, it cuts a count that only we make too large. */
static ALWAYS_INLINE bool selects_ours(struct select_sets *sets)
{
	if (!descriptor_table_is_used())
		return false;
	faults_catch();

	bool is_ours = select_names_ours(sets);
	if (sets->count > FD_SETSIZE &&
	    (is_ours || (!process_is_released() && own_fd_next(FD_SETSIZE) >= 0)))
		sets->count = select_usable_count(sets->count);
	return is_ours;
}

WRAPPER int select(int count, fd_set *input, fd_set *output, fd_set *urgent,
		   struct timeval *timeout)
{
	struct select_sets sets = {count, {input, output, urgent}};

	if (!selects_ours(&sets))
		return NEXT(select)(sets.count, input, output, urgent, timeout);

#ifndef __GLIBC__
	/* musl's select() leaves the timeout as it was. */
	struct timeval copy = timeout ? *timeout : (struct timeval){0};
	timeout = timeout ? &copy : NULL;
#endif
	struct libc_wait wait = {{.run = call_select}, .sets = sets, .time_left = timeout};
	return (int)with_errno(select_by_timeval(&sets, timeout, &wait.call));
}
ALIAS(__select, select);

WRAPPER int pselect(int count, fd_set *input, fd_set *output, fd_set *urgent,
		    const struct timespec *timeout, const sigset_t *mask)
{
	struct select_sets sets = {count, {input, output, urgent}};

	if (!selects_ours(&sets) || !timeout_is_valid(timeout))
		return NEXT(pselect)(sets.count, input, output, urgent, timeout, mask);

	struct libc_wait wait = {
		{.run = call_pselect}, .sets = sets, .timeout = timeout, .mask = mask};
	return (int)with_errno(select_on_terms(
		&sets, (struct poll_terms){duration_of(timeout), mask, &wait.call}));
}

/* Also before the rules are loaded: other libraries' constructors make sets too. */
WRAPPER int epoll_create1(int flags)
{
	if (!process_may_follow() || fork_memory_was_borrowed())
		return (int)with_errno(sys_call(SYS_epoll_create1, flags));
	return (int)with_errno(epoll_set_create(flags));
}

WRAPPER int epoll_create(int size)
{
	/* A seccomp filter may allow only the call that libc makes. */
	return size > 0 && process_may_follow() ? epoll_create1(0) : NEXT(epoll_create)(size);
}

APART static int epoll_ctl_ours(int epoll_fd, int operation, int fd, struct epoll_event *event)
{
	if (operation != EPOLL_CTL_DEL && descriptor_seems_managed(fd) &&
	    !can_access(event, sizeof(*event), false))
		return (int)with_errno(-EFAULT);
	/* A set that we did not see made is waited on without us. */
	if (operation == EPOLL_CTL_ADD && !descriptor_peek(epoll_fd) &&
	    sys_fcntl(epoll_fd, F_GETFD, 0) >= 0)
		pin_descriptor(fd, REASON_FOREIGN_EPOLL);

	int result = epoll_set_control(epoll_fd, operation, fd, event);

	if (unlikely(epoll_set_may_be_shared(epoll_fd)) && !result && operation != EPOLL_CTL_DEL) {
		LOOKED_UP struct endpoint *endpoint = lookup_begin(fd);

		if (stream_of(endpoint))
			stream_note_shared_edit(stream_of(endpoint));
	}
	return (int)with_errno(result);
}

WRAPPER int epoll_ctl(int epoll_fd, int operation, int fd, struct epoll_event *event)
{
	if (descriptor_peek(fd))
		return epoll_ctl_ours(epoll_fd, operation, fd, event);
	return (int)with_errno(sys_call(SYS_epoll_ctl, epoll_fd, operation, fd, event));
}

APART static int wait_with_care(int epoll_fd, struct epoll_event *events, int capacity, int timeout,
				const sigset_t *mask)
{
	faults_catch();
	return (int)with_errno(
		epoll_set_wait(epoll_fd, events, capacity, clock_from_milliseconds(timeout), mask));
}

static ALWAYS_INLINE int wait_on_set(int epoll_fd, struct epoll_event *events, int capacity,
				     int timeout, const sigset_t *mask, struct epoll_set *set)
{
	abandon_handler abandon;

	if (unlikely(!set->is_in_use))
		epoll_set_step_in(epoll_fd, NULL, 0);
	if (set->managed_count || (timeout && !epoll_set_begin_plain_wait(set)))
		return wait_with_care(epoll_fd, events, capacity, timeout, mask);

	uint64_t deadline = timeout > 0 ? clock_after((uint64_t)timeout * MILLISECOND) : 0;
	uint64_t edits = set->edits;

	if (timeout)
		on_abandon(&abandon, epoll_set_abandon_plain_wait, set);
	int found = mask ? NEXT(epoll_pwait)(epoll_fd, events, capacity, timeout, mask)
			 : NEXT(epoll_wait)(epoll_fd, events, capacity, timeout);
	if (timeout) {
		on_abandon_end(&abandon, false);
		epoll_set_end_plain_wait(set);
	}
	epoll_set_note_reported(set, edits, capacity, found);
	/* The answer may have cookies in it, or lack a socket that has just got its lane. */
	if (likely(epoll_set_is_answered(set, events, found)))
		return found;
	found = epoll_set_step_in(epoll_fd, events, found);
	if (timeout > 0)
		timeout = clock_to_milliseconds(clock_until(deadline));
	return found ? found : wait_with_care(epoll_fd, events, capacity, timeout, mask);
}

WRAPPER int epoll_wait(int epoll_fd, struct epoll_event *events, int capacity, int timeout)
{
	struct epoll_set *set = epoll_set_peek(epoll_fd);

	return set ? wait_on_set(epoll_fd, events, capacity, timeout, NULL, set)
		   : NEXT(epoll_wait)(epoll_fd, events, capacity, timeout);
}

WRAPPER int epoll_pwait(int epoll_fd, struct epoll_event *events, int capacity, int timeout,
			const sigset_t *mask)
{
	struct epoll_set *set = epoll_set_peek(epoll_fd);

	return set ? wait_on_set(epoll_fd, events, capacity, timeout, mask, set)
		   : NEXT(epoll_pwait)(epoll_fd, events, capacity, timeout, mask);
}

int epoll_pwait2_of_program(int epoll_fd, struct epoll_event *events, int capacity,
			    const struct timespec *timeout, const sigset_t *mask)
{
	if (descriptor_peek(epoll_fd) && timeout_is_valid(timeout))
		return (int)with_errno(
			epoll_set_wait(epoll_fd, events, capacity, duration_of(timeout), mask));
	if (NEXT(epoll_pwait2))
		return NEXT(epoll_pwait2)(epoll_fd, events, capacity, timeout, mask);
	return (int)with_errno(sys_call(SYS_epoll_pwait2, epoll_fd, events, capacity, timeout, mask,
					KERNEL_SIGSET_BYTES));
}
ALIAS(epoll_pwait2, epoll_pwait2_of_program);
