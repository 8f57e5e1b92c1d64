#include "wait/waiter.h"

#include <linux/futex.h>
#include <sys/eventfd.h>

#include "base/fork.h"
#include "base/guard.h"
#include "base/lock.h"
#include "base/own_fd.h"

#define SPARE_LIMIT 8
/* How long to sleep at a time when no descriptor can be had to be woken through. */
#define UNWAKEABLE_SLEEP MILLISECOND

enum {
	WAITER_RUNNING,
	WAITER_ASLEEP,
	WAITER_WOKEN,
};

static struct {
	struct lock lock; /* guards the rest; nothing is locked under it */
	bool kept;
	size_t count;
	int fds[SPARE_LIMIT];
} spares;

struct sleep {
	struct undo undo;
	struct waiter *waiter;
	struct pollfd *sources;
	size_t source_count;
};

static int take_wake_fd(void)
{
	lock_acquire(&spares.lock);
	int fd = spares.count ? spares.fds[--spares.count] : -1;
	lock_release(&spares.lock);
	return fd >= 0 ? fd : own_fd((int)sys_call(SYS_eventfd2, 0, EFD_CLOEXEC | EFD_NONBLOCK));
}

static void give_wake_fd(int fd)
{
	lock_acquire(&spares.lock);
	if (spares.kept && spares.count < SPARE_LIMIT)
		spares.fds[spares.count++] = fd;
	else
		own_fd_close(fd);
	lock_release(&spares.lock);
}

void waiter_keep_spares(bool keep)
{
	lock_acquire(&spares.lock);
	spares.kept = keep;
	while (!keep && spares.count)
		own_fd_close(spares.fds[--spares.count]);
	lock_release(&spares.lock);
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
		if (waiter->wake_fd >= 0)
			sys_write(waiter->wake_fd, &(uint64_t){1}, sizeof(uint64_t));
		else
			sys_call(SYS_futex, &waiter->state, FUTEX_WAKE_PRIVATE, 1);
	}
	lock_release(&waiter->lock);
}

/* A signal that is postponed after this zeroes the timeout, so the sleep cannot miss it. */
static bool set_timeout(uint64_t timeout)
{
	guard.sleep = clock_to_timespec(timeout);
	atomic_signal_fence(memory_order_seq_cst);
	return !guard.interrupted;
}

int guarded_ppoll(struct pollfd *fds, size_t count, uint64_t timeout, const sigset_t *mask)
{
	uint64_t programs_mask = 0;

	if (mask) {
		sys_call(SYS_rt_sigprocmask, SIG_BLOCK, NULL, &programs_mask, KERNEL_SIGSET_BYTES);
		programs_mask &= ~guard.blocked;
	}
	if (!set_timeout(timeout))
		guard.sleep = (struct timespec){0};
	long result = guard_cancellable_call(SYS_ppoll, (long)fds, (long)count, (long)&guard.sleep,
					     (long)mask, KERNEL_SIGSET_BYTES);
	/* A signal on top of another saw the call's mask, and took itself for unblocked. */
	if (programs_mask && guard.blocked & programs_mask)
		guard.blocked &= ~programs_mask;
	if (result == -EINTR && guard.interrupted)
		guard.sleep_mask = mask;
	return result == 0 && guard.interrupted ? -EINTR : (int)result;
}

static int sleep_on_futex(struct waiter *waiter, uint64_t timeout)
{
	if (!set_timeout(timeout))
		return -EINTR;
	long result = guard_cancellable_call(SYS_futex, (long)&waiter->state, FUTEX_WAIT_PRIVATE,
					     WAITER_ASLEEP, (long)&guard.sleep, 0);
	return result == -EINTR ? -EINTR : 0;
}

static void end_sleep(struct undo *undo)
{
	struct sleep *sleep = container_of(undo, struct sleep, undo);
	struct waiter *waiter = sleep->waiter;

	lock_acquire(&waiter->lock);
	waiter->state = WAITER_WOKEN;
	lock_release(&waiter->lock);
	sources_end_sleep(waiter, sleep->sources, sleep->source_count);
	if (waiter->wake_fd >= 0)
		give_wake_fd(waiter->wake_fd);
}

static int sleep_on_fds(struct waiter *waiter, struct pollfd *fds, size_t count, uint64_t timeout,
			const sigset_t *mask)
{
	uint64_t wakes;

	if (waiter->wake_fd < 0 && timeout > UNWAKEABLE_SLEEP)
		timeout = UNWAKEABLE_SLEEP;
	fds[count] = (struct pollfd){.fd = waiter->wake_fd, .events = POLLIN};
	int result = guarded_ppoll(fds, count + 1, timeout, mask);
	if (fds[count].revents)
		sys_read(waiter->wake_fd, &wakes, sizeof(wakes));
	return result < 0 ? result : 0;
}

int waiter_sleep(struct waiter *waiter, struct pollfd *fds, size_t count, uint64_t deadline,
		 const sigset_t *mask)
{
	struct sleep sleep = {.waiter = waiter, .sources = fds + count};
	uint32_t running = WAITER_RUNNING;
	int result = 0;

	if (sources_begin_sleep(waiter))
		sleep.source_count = sources_describe(sleep.sources);
	count += sleep.source_count;
	bool polls = count || mask;
	waiter->wake_fd = polls ? take_wake_fd() : -1;
	undo_push(&sleep.undo, end_sleep);
	if (atomic_compare_exchange_strong(&waiter->state, &running, WAITER_ASLEEP)) {
		uint64_t timeout = clock_until(deadline);

		result = polls ? sleep_on_fds(waiter, fds, count, timeout, mask)
			       : sleep_on_futex(waiter, timeout);
	}
	undo_pop();
	return result;
}

static void forget_in_child(void)
{
	spares = (__typeof__(spares)){0};
}

__attribute__((constructor)) static void register_fork_hooks(void)
{
	static const struct fork_hooks hooks = {.child = forget_in_child};

	fork_register(FORK_WAKE_FDS, &hooks);
}
