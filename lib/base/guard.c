#include "base/guard.h"

#include <pthread.h>
#include <ucontext.h>
#include <unistd.h>

_Thread_local struct guard guard;
bool guard_sees_signals;

/* The preload's wrapper passes this straight on while guard.depth is above zero. */
static void set_cancel_type(int type, int *previous)
{
	guard.depth++;
	pthread_setcanceltype(type, previous);
	guard.depth--;
}

void guard_defer_cancellation(void)
{
	set_cancel_type(PTHREAD_CANCEL_DEFERRED, NULL);
}

bool guard_leave_slowly(void)
{
	if (guard.cancels_at_once)
		set_cancel_type(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
	if (!guard.interrupted)
		return true;

	/* The handlers may enter a guard themselves, or never return: clear everything first. */
	bool restart = !guard.needs_eintr;
	const sigset_t *sleep_mask = guard.sleep_mask;
	uint64_t blocked = guard.blocked;
	int saved_errno = errno;

	guard.blocked = 0;
	guard.sleep_mask = NULL;
	guard.needs_eintr = guard.interrupted = false;
	if (blocked)
		sys_call(SYS_rt_sigprocmask, SIG_UNBLOCK, &blocked, NULL, KERNEL_SIGSET_BYTES);
	if (sleep_mask)
		sys_call(SYS_ppoll, NULL, 0, &(struct timespec){0}, sleep_mask,
			 KERNEL_SIGSET_BYTES);
	errno = saved_errno;
	return restart;
}

void guard_postpone(int signal, siginfo_t *info, void *context, bool restarts)
{
	sigset_t *mask_on_return = &((ucontext_t *)context)->uc_sigmask;
	uint64_t everything = UINT64_MAX;

	/* Until we return: the signal is queued again, and another must not interleave here. */
	sys_call(SYS_rt_sigprocmask, SIG_BLOCK, &everything, NULL, KERNEL_SIGSET_BYTES);
	sys_call(SYS_rt_tgsigqueueinfo, getpid(), gettid(), signal, info);
	if (!sigismember(mask_on_return, signal)) {
		sigaddset(mask_on_return, signal);
		guard.blocked |= UINT64_C(1) << (signal - 1);
	}
	guard.needs_eintr |= !restarts;
	guard.interrupted = true;
	guard.sleep = (struct timespec){0};
}

/* A handler that left by longjmp() never cleared the mark, but its signal is unblocked again. */
bool guard_is_in_handler(void)
{
	uint64_t blocked = 0;

	if (!guard.handling)
		return false;
	sys_call(SYS_rt_sigprocmask, SIG_BLOCK, NULL, &blocked, KERNEL_SIGSET_BYTES);
	if (!(blocked >> (guard.handling - 1) & 1))
		guard.handling = 0;
	return guard.handling;
}

static void unwind(void *unused)
{
	(void)unused;
	while (guard.undo)
		undo_pop();
	guard.depth = 0;
}

long guard_cancellable_call(long number, long a, long b, long c, long d, long e)
{
	volatile long result;
	int type;

	pthread_cleanup_push(unwind, NULL);
	set_cancel_type(PTHREAD_CANCEL_ASYNCHRONOUS, &type);
	result = sys_call(number, a, b, c, d, e);
	set_cancel_type(type, NULL);
	pthread_cleanup_pop(false);
	return result;
}
