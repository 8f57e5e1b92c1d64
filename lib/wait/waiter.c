#include "wait/waiter.h"

#include <linux/futex.h>
#include <sys/eventfd.h>

#include "base/fork.h"
#include "base/guard.h"
#include "base/io.h"
#include "base/own_fd.h"
#include "wait/proxy_poll.h"
#include "wait/service.h"

#define WAKE_FD_LIMIT 8
/* Even a try takes a number for a moment, which may be the one that the program needs. */
#define SCARCITY_PAUSE SECOND
/* A sleeper that nobody can wake looks again after a time that doubles between these. */
#define FIRST_DOZE MILLISECOND
#define LONGEST_DOZE (128 * MILLISECOND)

enum {
	WAITER_RUNNING,
	WAITER_ASLEEP,
	WAITER_WOKEN,
};

static struct {
	struct lock lock; /* guards the rest; nothing is locked under it */
	bool are_kept; /* between sleeps: only while the service thread runs, which closes them */
	uint64_t scarce_until;
	size_t spare_count;
	int spares[WAKE_FD_LIMIT];
	struct list sleeps; /* that have one */
} wake_fds;

static _Atomic bool has_signalfd;

static _Thread_local struct waiter *inviting;

static _Thread_local struct {
	unsigned depth, count;
	_Atomic uint32_t *futexes[8];
} postponed;

struct sleep {
	struct link link;
	bool must_vacate;
	struct undo undo;
	struct waiter *waiter;
	bool needs_sources;
	struct pollfd *sources;
	size_t source_count;
	struct proxy_poll proxy_poll;
};

/* With the lock. Negative if there is none to be had. */
static int take_wake_fd(void)
{
	if (wake_fds.spare_count)
		return wake_fds.spares[--wake_fds.spare_count];
	if ((wake_fds.sleeps.count >= WAKE_FD_LIMIT && !has_signalfd) ||
	    clock_until(wake_fds.scarce_until))
		return -1;
	int fd = own_fd_if_spare((int)sys_call(SYS_eventfd2, 0, EFD_CLOEXEC | EFD_NONBLOCK));
	if (fd < 0)
		wake_fds.scarce_until = clock_after(SCARCITY_PAUSE);
	return fd;
}

/* With the lock. */
static void give_wake_fd(int fd)
{
	if (fd >= 0 && wake_fds.are_kept &&
	    wake_fds.sleeps.count + wake_fds.spare_count < WAKE_FD_LIMIT)
		wake_fds.spares[wake_fds.spare_count++] = fd;
	else
		own_fd_close(fd);
}

static void close_wake_fds(struct job *job)
{
	(void)job;
	lock_acquire(&wake_fds.lock);
	wake_fds.are_kept = false;
	while (wake_fds.spare_count)
		own_fd_close(take_wake_fd());
	lock_release(&wake_fds.lock);
}

void waiters_prepare(void)
{
	static struct job cleanup = {.run = close_wake_fds};

	proxy_poll_prepare();
	lock_acquire(&wake_fds.lock);
	if (!wake_fds.are_kept) {
		wake_fds.are_kept = true;
		/* So that a program with one thread never sees the number of descriptors change. */
		give_wake_fd(take_wake_fd());
	}
	lock_release(&wake_fds.lock);
	service_on_stop(&cleanup);
}

void waiter_note_signalfd(void)
{
	has_signalfd = true;
}

void waiter_invite_word(struct waiter *waiter)
{
	inviting = waiter;
}

/* The value is read before the lane is armed, so a ring that follows the arming changes it. */
bool wake_word_offer(struct wake_word *word)
{
	struct waiter *waiter = inviting;

	if (!waiter || waiter->word)
		return waiter && waiter->word == word;
	word->users++;
	waiter->word = word;
	waiter->word_value = *word->futex;
	return true;
}

void waiter_drop_word(struct waiter *waiter)
{
	waiter->word->users--;
	waiter->word = NULL;
}

bool wake_word_ring(_Atomic uint32_t *futex)
{
	++*futex;
	return sys_call(SYS_futex, futex, FUTEX_WAKE, INT32_MAX) > 0;
}

/* `state` is sequentially consistent: a reset and the look after it must not trade places. */
void waiter_reset(struct waiter *waiter)
{
	waiter->state = WAITER_RUNNING;
}

void waiter_wake(struct waiter *waiter)
{
	lock_acquire(&waiter->lock);
	if (atomic_exchange(&waiter->state, WAITER_WOKEN) == WAITER_ASLEEP) {
		if (waiter->word)
			wake_word_ring(waiter->word->futex);
		else if (waiter->wake_fd >= 0)
			sys_write(waiter->wake_fd, &(uint64_t){1}, sizeof(uint64_t));
		else if (postponed.depth && postponed.count < ARRAY_SIZE(postponed.futexes))
			postponed.futexes[postponed.count++] = &waiter->state;
		else
			sys_call(SYS_futex, &waiter->state, FUTEX_WAKE_PRIVATE, 1);
	}
	lock_release(&waiter->lock);
}

void waiters_postpone(void)
{
	postponed.depth++;
}

/* A waiter may have gone by now. That makes a spurious wake-up, which any futex must bear. */
void waiters_resume(void)
{
	for (postponed.depth--; !postponed.depth && postponed.count;)
		sys_call(SYS_futex, postponed.futexes[--postponed.count], FUTEX_WAKE_PRIVATE, 1);
}

/* For a call that takes a mask: returns the signals that the program had blocked before. */
static uint64_t begin_masked_call(const sigset_t *mask)
{
	uint64_t blocked = mask ? change_signal_mask(SIG_BLOCK, 0) : 0;

	return blocked & ~guard.blocked;
}

static int end_masked_call(const sigset_t *mask, uint64_t programs_mask, long result)
{
	if (result == 0 && guard.interrupted)
		result = -EINTR;
	/* A signal on top of another saw the call's mask, and took itself for unblocked. */
	if (programs_mask && guard.blocked & programs_mask)
		guard.blocked &= ~programs_mask;
	if (result == -EINTR && guard.interrupted)
		guard.sleep_mask = mask;
	return (int)result;
}

int guarded_ppoll(struct pollfd *fds, size_t count, uint64_t timeout, const sigset_t *mask)
{
	uint64_t programs_mask = begin_masked_call(mask);
	struct timespec time = clock_to_timespec(timeout);
	long result = guard_cancellable_call(SYS_ppoll, (long)fds, (long)count, (long)&time,
					     (long)mask, KERNEL_SIGSET_BYTES);

	return end_masked_call(mask, programs_mask, result);
}

int guarded_epoll_wait(int fd, struct epoll_event *events, int capacity, uint64_t timeout,
		       bool precise, const sigset_t *mask)
{
	uint64_t programs_mask = begin_masked_call(mask);
	const struct timespec exact = clock_to_timespec(timeout);
	long rounded = clock_to_milliseconds(timeout);
	long result = guard_cancellable_call(precise ? SYS_epoll_pwait2 : SYS_epoll_pwait, fd,
					     (long)events, capacity,
					     precise ? (long)&exact : rounded, (long)mask);

	return end_masked_call(mask, programs_mask, result);
}

static int sleep_on_futex(struct waiter *waiter, uint64_t timeout)
{
	const struct timespec time = clock_to_timespec(timeout);
	const struct wake_word *word = waiter->word;
	bool is_endless = timeout == FOREVER && !guard_sees_signals;
	long result = guard_cancellable_call(SYS_futex, (long)(word ? word->futex : &waiter->state),
					     word ? FUTEX_WAIT : FUTEX_WAIT_PRIVATE,
					     word ? waiter->word_value : WAITER_ASLEEP,
					     is_endless ? 0 : (long)&time, 0);
	return result == -EINTR ? -EINTR : 0;
}

/* A futex takes no mask. The guard postpones what the mask lets in, so there is no gap to mind. */
static int sleep_on_futex_masked(struct waiter *waiter, uint64_t timeout, const sigset_t *mask)
{
	if (!mask)
		return sleep_on_futex(waiter, timeout);
	uint64_t programs_mask = change_signal_mask(SIG_SETMASK, UINT64_MAX);
	programs_mask &= ~guard.blocked;
	sys_call(SYS_rt_sigprocmask, SIG_SETMASK, mask, NULL, KERNEL_SIGSET_BYTES);
	int result = sleep_on_futex(waiter, timeout);
	change_signal_mask(SIG_SETMASK, UINT64_MAX);
	result = end_masked_call(mask, programs_mask, result);
	change_signal_mask(SIG_SETMASK, programs_mask | guard.blocked);
	return result;
}

static int sleep_on_fds(struct waiter *waiter, struct pollfd *fds, size_t count, uint64_t timeout,
			const sigset_t *mask)
{
	uint64_t wakes;

	fds[count] = (struct pollfd){.fd = waiter->wake_fd, .events = POLLIN};
	int result = guarded_ppoll(fds, count + 1, timeout, mask);
	if (fds[count].revents)
		sys_read(waiter->wake_fd, &wakes, sizeof(wakes));
	return result < 0 ? result : 0;
}

/* poll() refuses more descriptors than RLIMIT_NOFILE, which ours may take it past. */
static int poll_singly(struct pollfd *fds, size_t count, uint64_t pause, const sigset_t *mask)
{
	int ready = 0;

	for (size_t i = 0; i < count; i++) {
		fds[i].revents = (short)sys_poll_now(fds[i].fd, (unsigned short)fds[i].events);
		ready += fds[i].revents != 0;
	}
	return ready ? ready : guarded_ppoll(NULL, 0, pause, mask);
}

/* The last resort, when the system refuses what a sound sleep needs. */
static int doze(struct waiter *waiter, struct pollfd *fds, size_t count, uint64_t deadline,
		const sigset_t *mask)
{
	int result = 0;

	for (uint64_t pause = FIRST_DOZE, left;
	     !result && waiter->state == WAITER_ASLEEP && (left = clock_until(deadline));
	     pause = size_min(2 * pause, LONGEST_DOZE)) {
		result = guarded_ppoll(fds, count, size_min(pause, left), mask);
		if (result == -EINVAL)
			result = poll_singly(fds, count, size_min(pause, left), mask);
	}
	return result < 0 ? result : 0;
}

static int sleep_somehow(struct sleep *sleep, struct pollfd *fds, size_t count, uint64_t deadline,
			 const sigset_t *mask)
{
	struct waiter *waiter = sleep->waiter;

	if (waiter->wake_fd >= 0) {
		int error = sleep_on_fds(waiter, fds, count, clock_until(deadline), mask);

		return error == -EINVAL ? doze(waiter, fds, count, deadline, mask) : error;
	}
	if (!count)
		return sleep_on_futex_masked(waiter, clock_until(deadline), mask);
	if (has_signalfd || !proxy_poll_begin(&sleep->proxy_poll, waiter, fds, count))
		return doze(waiter, fds, count, deadline, mask);

	int result = sleep_on_futex_masked(waiter, clock_until(deadline), mask);
	if (proxy_poll_end(&sleep->proxy_poll))
		sys_call(SYS_ppoll, fds, count, &(struct timespec){0});
	return result;
}

static void end_sleep(struct undo *undo)
{
	struct sleep *sleep = container_of(undo, struct sleep, undo);
	struct waiter *waiter = sleep->waiter;

	proxy_poll_end(&sleep->proxy_poll);
	lock_acquire(&waiter->lock);
	waiter->state = WAITER_WOKEN;
	lock_release(&waiter->lock);
	if (waiter->word)
		waiter_drop_word(waiter);
	if (sleep->needs_sources)
		sources_end_sleep(waiter, sleep->sources, sleep->source_count);
	if (waiter->wake_fd < 0)
		return;
	lock_acquire(&wake_fds.lock);
	list_remove(&sleep->link);
	/* Left open, its number cannot be taken again before the program replaces it. */
	if (sleep->must_vacate)
		own_fd_disown(waiter->wake_fd);
	else
		give_wake_fd(waiter->wake_fd);
	lock_release(&wake_fds.lock);
}

void waiter_vacate(int fd)
{
	bool is_lent = false;

	lock_acquire(&wake_fds.lock);
	list_each(sleep, &wake_fds.sleeps, struct sleep, link)
		if (sleep->waiter->wake_fd == fd)
			is_lent = sleep->must_vacate = true;
	if (is_lent)
		sys_write(fd, &(uint64_t){1}, sizeof(uint64_t));
	lock_release(&wake_fds.lock);
	while (is_lent && own_fd_is(fd))
		clock_sleep(FIRST_DOZE);
}

int waiter_sleep(struct waiter *waiter, struct pollfd *fds, size_t count, uint64_t deadline,
		 const sigset_t *mask)
{
	struct sleep sleep = {
		.waiter = waiter, .needs_sources = !waiter->word, .sources = fds + count};
	uint32_t running = WAITER_RUNNING;
	int result = 0;

	INVARIANT(!waiter->word || !count);
	if (sleep.needs_sources && sources_begin_sleep(waiter))
		sleep.source_count = sources_describe(sleep.sources);
	count += sleep.source_count;
	waiter->wake_fd = -1;
	if (count && !waiter->needs_kernels_restart) {
		lock_acquire(&wake_fds.lock);
		if ((waiter->wake_fd = take_wake_fd()) >= 0)
			list_append(&wake_fds.sleeps, &sleep.link);
		lock_release(&wake_fds.lock);
	}
	undo_push(&sleep.undo, end_sleep);
	if (atomic_compare_exchange_strong(&waiter->state, &running, WAITER_ASLEEP))
		result = sleep_somehow(&sleep, fds, count, deadline, mask);
	undo_pop();
	return result;
}

static void forget_in_child(void)
{
	wake_fds = (__typeof__(wake_fds)){0};
}

__attribute__((constructor)) static void register_fork_hooks(void)
{
	fork_register(FORK_WAKE_FDS, (struct fork_hooks){.child = forget_in_child});
}
