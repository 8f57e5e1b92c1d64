/* poll(), select() and epoll. A wait that names none of our descriptors is the kernel's alone. */
#include "libc/waiting.h"
#include "base/clock.h"
#include "core/next.h"
#include "core/process.h"
#include "libc/abandon.h"
#include "libc/fortify.h"
#include "stream/lookup.h"
#include "wait/epoll.h"
#include "wait/epoll_blind.h"
#include "wait/poll.h"

static bool names_ours(const struct pollfd *fds, nfds_t count)
{
	for (nfds_t i = 0; fds && count <= DESCRIPTOR_LIMIT && i < count; i++)
		if (descriptor_peek(fds[i].fd))
			return true;
	return false;
}

static uint64_t duration_of(const struct timespec *timeout)
{
	return timeout ? clock_from_timespec(*timeout) : FOREVER;
}

APART static int poll_with_care(struct pollfd *fds, nfds_t count, int timeout)
{
	if (!names_ours(fds, count))
		return NEXT(poll)(fds, count, timeout);
	return (int)with_errno(poll_wait(fds, count, clock_from_milliseconds(timeout), NULL));
}

WRAPPER int poll(struct pollfd *fds, nfds_t count, int timeout)
{
	return count == 1 && fds && !descriptor_peek(fds->fd) ? NEXT(poll)(fds, 1, timeout)
							      : poll_with_care(fds, count, timeout);
}
ALIAS(__poll, poll);

WRAPPER int ppoll(struct pollfd *fds, nfds_t count, const struct timespec *timeout,
		  const sigset_t *mask)
{
	if (!names_ours(fds, count) || !timeout_is_valid(timeout))
		return NEXT(ppoll)(fds, count, timeout, mask);
	return (int)with_errno(poll_wait(fds, count, duration_of(timeout), mask));
}

int checked_poll(struct pollfd *fds, nfds_t count, int timeout, size_t room)
	EXPORTED_AS(__poll_chk);
int checked_poll(struct pollfd *fds, nfds_t count, int timeout, size_t room)
{
	check_fits(count, room / sizeof(*fds));
	return poll(fds, count, timeout);
}

int checked_ppoll(struct pollfd *fds, nfds_t count, const struct timespec *timeout,
		  const sigset_t *mask, size_t room) EXPORTED_AS(__ppoll_chk);
int checked_ppoll(struct pollfd *fds, nfds_t count, const struct timespec *timeout,
		  const sigset_t *mask, size_t room)
{
	check_fits(count, room / sizeof(*fds));
	return ppoll(fds, count, timeout, mask);
}

APART static int select_with_care(int count, fd_set *input, fd_set *output, fd_set *urgent,
				  struct timeval *timeout)
{
	if (!select_names_ours(count, input, output, urgent))
		return NEXT(select)(count, input, output, urgent, timeout);
	return (int)with_errno(select_wait_timeval(count, input, output, urgent, timeout));
}

static uint64_t first_word(const fd_set *set)
{
	return set ? (uint64_t)set->fds_bits[0] : 0;
}

WRAPPER int select(int count, fd_set *input, fd_set *output, fd_set *urgent,
		   struct timeval *timeout)
{
	if (count > 0 && count <= DESCRIPTOR_LOW_COUNT && !urgent &&
	    !((first_word(input) | first_word(output)) & descriptor_low_bits))
		return NEXT(select)(count, input, output, urgent, timeout);
	return select_with_care(count, input, output, urgent, timeout);
}
ALIAS(__select, select);

WRAPPER int pselect(int count, fd_set *input, fd_set *output, fd_set *urgent,
		    const struct timespec *timeout, const sigset_t *mask)
{
	if (!select_names_ours(count, input, output, urgent) || !timeout_is_valid(timeout))
		return NEXT(pselect)(count, input, output, urgent, timeout, mask);
	return (int)with_errno(
		select_wait(count, input, output, urgent, duration_of(timeout), mask));
}

/* Also before the rules are loaded: other libraries' constructors make sets too. */
WRAPPER int epoll_create1(int flags)
{
	if (!process_may_follow() || table_was_borrowed())
		return (int)with_errno(sys_call(SYS_epoll_create1, flags));
	return (int)with_errno(epoll_set_create(flags));
}

WRAPPER int epoll_create(int size)
{
#ifdef SYS_epoll_create
	/* A seccomp filter may allow only the call that the program makes. */
	if (!process_may_follow())
		return (int)with_errno(sys_call(SYS_epoll_create, size));
#endif
	return size > 0 ? epoll_create1(0) : (int)with_errno(-EINVAL);
}

APART static int epoll_ctl_ours(int epoll_fd, int operation, int fd, struct epoll_event *event)
{
	/* A set that we did not see made is waited on without us. */
	if (!descriptor_peek(epoll_fd) && operation == EPOLL_CTL_ADD &&
	    sys_fcntl(epoll_fd, F_GETFD, 0) >= 0)
		pin_descriptor(fd, REASON_FOREIGN_EPOLL);
	return (int)with_errno(epoll_set_control(epoll_fd, operation, fd, event));
}

WRAPPER int epoll_ctl(int epoll_fd, int operation, int fd, struct epoll_event *event)
{
	if (descriptor_peek(fd))
		return epoll_ctl_ours(epoll_fd, operation, fd, event);
	return (int)with_errno(sys_call(SYS_epoll_ctl, epoll_fd, operation, fd, event));
}

struct set_wait {
	int epoll_fd, capacity, timeout;
	struct epoll_event *events;
	const sigset_t *mask;
};

static int wait_with_care(const struct set_wait *wait, uint64_t duration)
{
	return (int)with_errno(
		epoll_set_wait(wait->epoll_fd, wait->events, wait->capacity, duration, wait->mask));
}

/* The kernel's answer may have cookies in it, or lack a socket that has just got its lane. */
APART static int check_answer(const struct set_wait *wait, const struct epoll_set *set, int found,
			      uint64_t deadline)
{
	if (epoll_set_is_answered(set, wait->events, found))
		return found;
	int count = epoll_set_take_cookies(wait->epoll_fd, wait->events, found);
	return count ? count : wait_with_care(wait, clock_until(deadline));
}

static void abandon_blind_wait(void *set)
{
	epoll_set_end_blind_wait(set);
	guard_enter();
	sources_serve_soon();
	guard_leave();
}

static ALWAYS_INLINE int call_kernel(const struct set_wait *wait)
{
	return wait->mask ? NEXT(epoll_pwait)(wait->epoll_fd, wait->events, wait->capacity,
					      wait->timeout, wait->mask)
			  : NEXT(epoll_wait)(wait->epoll_fd, wait->events, wait->capacity,
					     wait->timeout);
}

static ALWAYS_INLINE int wait_blindly(struct epoll_set *set, const struct set_wait *wait)
{
	abandon_handler abandon;

	on_abandon(&abandon, abandon_blind_wait, set);
	int found = call_kernel(wait);
	on_abandon_end(&abandon, false);
	epoll_set_end_blind_wait(set);
	return found;
}

APART static void note_first_wait(int epoll_fd)
{
	guard_enter();
	struct epoll_set *set = epoll_set_get(epoll_fd);
	if (set) {
		epoll_set_note_seen(set);
		endpoint_put(&set->endpoint);
	}
	guard_leave();
}

APART static int wait_on_set(struct epoll_set *set, const struct set_wait *wait)
{
	uint64_t duration = clock_from_milliseconds(wait->timeout), edits = set->edits;

	if (duration ? !epoll_set_begin_blind_wait(set) : !epoll_set_is_plain(set))
		return wait_with_care(wait, duration);
	uint64_t deadline = duration ? clock_after(duration) : 0;
	int found = duration ? wait_blindly(set, wait) : call_kernel(wait);
	epoll_set_note_harvest(set, edits, wait->capacity, found);
	return check_answer(wait, set, found, deadline);
}

/* The same with less to do, for a set that has never had anything of ours. */
static ALWAYS_INLINE int wait_on_any_set(struct epoll_set *set, const struct set_wait *wait)
{
	int found;

	if (unlikely(!set->is_seen))
		note_first_wait(wait->epoll_fd);
	if (wait->timeout > 0 ||
	    (wait->timeout ? !epoll_set_begin_untouched_wait(set) : set->is_touched))
		return wait_on_set(set, wait);
	found = wait->timeout ? wait_blindly(set, wait) : call_kernel(wait);
	return likely(!set->is_touched)
		       ? found
		       : check_answer(wait, set, found, wait->timeout ? FOREVER : 0);
}

WRAPPER int epoll_wait(int epoll_fd, struct epoll_event *events, int capacity, int timeout)
{
	struct epoll_set *set = epoll_set_peek(epoll_fd);

	return set ? wait_on_any_set(set,
				     &(struct set_wait){epoll_fd, capacity, timeout, events, NULL})
		   : NEXT(epoll_wait)(epoll_fd, events, capacity, timeout);
}

WRAPPER int epoll_pwait(int epoll_fd, struct epoll_event *events, int capacity, int timeout,
			const sigset_t *mask)
{
	struct epoll_set *set = epoll_set_peek(epoll_fd);

	return set ? wait_on_any_set(set,
				     &(struct set_wait){epoll_fd, capacity, timeout, events, mask})
		   : NEXT(epoll_pwait)(epoll_fd, events, capacity, timeout, mask);
}

int epoll_pwait2_of_program(int epoll_fd, struct epoll_event *events, int capacity,
			    const struct timespec *timeout, const sigset_t *mask)
{
	if (descriptor_peek(epoll_fd) && timeout_is_valid(timeout))
		return (int)with_errno(
			epoll_set_wait(epoll_fd, events, capacity, duration_of(timeout), mask));
	return (int)with_errno(sys_call(SYS_epoll_pwait2, epoll_fd, events, capacity, timeout, mask,
					KERNEL_SIGSET_BYTES));
}
ALIAS(epoll_pwait2, epoll_pwait2_of_program);
