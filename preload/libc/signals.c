/*
 * The program's handlers run through one of ours, which postpones a signal that arrives inside a
 * guard (base/guard.h), and turns a fault in a copy into EFAULT (base/io.h). The program only ever
 * sees its own.
 */
#include "libc/signals.h"

#include "base/fork.h"
#include "base/private_table.h"
#include "core/next.h"
#include "core/process.h"
#include "libc/fortify.h"
#include "wait/waiter.h"

#define FLAGS_FOR_DEFAULT (SA_ONSTACK | SA_RESTART)

/* Every handler can be called with three arguments, so a stale pairing of the two does no harm. */
static struct {
	signal_fn *_Atomic handler;
	_Atomic int flags;
} programs[NSIG];

static _Atomic bool wraps_faults;

static void dispatch(int signal, siginfo_t *info, void *context);

static bool is_a_function(signal_fn *handler)
{
	return handler && (uintptr_t)handler != (uintptr_t)SIG_IGN;
}

static bool is_fault(int signal)
{
	return signal == SIGSEGV || signal == SIGBUS;
}

/* For a fault that the program has no handler for, or has blocked. */
static void act_as_kernel(int signal, siginfo_t *info, void *context)
{
	signal_fn *handler = programs[signal].handler;
	bool was_sent = info->si_code <= 0, is_blocked = guard.blocked_faults & SIGNAL_BIT(signal);

	change_signal_mask(SIG_BLOCK, UINT64_MAX);
	if (was_sent && is_blocked) {
		sigaddset(&((ucontext_t *)context)->uc_sigmask, signal);
	} else if (!was_sent || !handler) {
		/* The instruction runs again, and the kernel then does all that it would have. */
		NEXT(sigaction)(signal, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
	} else {
		return;
	}
	if (was_sent && is_blocked && info->si_code != SI_TKILL)
		sys_call(SYS_kill, getpid(), signal);
	else if (was_sent)
		sys_call(SYS_rt_tgsigqueueinfo, getpid(), gettid(), signal, info);
}

/* The kernel has just reset a one-shot handler that has yet to run. */
static void install_again(int signal)
{
	struct sigaction action;

	if (NEXT(sigaction)(signal, NULL, &action) != 0)
		return;
	action.sa_sigaction = dispatch;
	action.sa_flags = programs[signal].flags | SA_SIGINFO;
	NEXT(sigaction)(signal, &action, NULL);
}

/* Such a signal cannot wait, since the instruction would only run again. */
static bool is_from_instruction(int signal, const siginfo_t *info)
{
	return info->si_code > 0 &&
	       (is_fault(signal) || signal == SIGFPE || signal == SIGILL || signal == SIGTRAP);
}

static void dispatch(int signal, siginfo_t *info, void *context)
{
	signal_fn *handler = programs[signal].handler;
	int flags = programs[signal].flags;
	bool is_urgent = is_from_instruction(signal, info);

	if (is_fault(signal) && is_urgent && io_fail_copy(info->si_addr, context))
		return;
	if (is_fault(signal) &&
	    (!is_a_function(handler) || guard.blocked_faults & SIGNAL_BIT(signal))) {
		act_as_kernel(signal, info, context);
		return;
	}
	if (guard.depth && !is_urgent) {
		if (guard_postpone(dispatch, info, context, flags & SA_RESTART) &&
		    flags & SA_RESETHAND && !is_fault(signal))
			install_again(signal);
		return;
	}
	if (is_fault(signal) && flags & SA_RESETHAND)
		programs[signal].handler = NULL;
	/* The stack has run out with our locks held. In this role the handler's calls pass us by.
	 */
	if (guard.depth) {
		__typeof__(thread_role) role = thread_role;

		thread_role = THREAD_PRIVATE;
		handler(signal, info, context);
		thread_role = role;
		return;
	}
	/* A guard that has just ended may still have signals to let in, once this one returns. */
	struct guard outer = guard;
	guard = (struct guard){.handling = signal, .cancels_at_once = outer.cancels_at_once};
	handler(signal, info, context);
	outer.cancels_at_once = guard.cancels_at_once;
	guard = outer;
	faults_expect_mask(&((ucontext_t *)context)->uc_sigmask);
}

/* A filter's trap has to be answered at once, wherever it comes. */
static bool is_wrapped(int signal)
{
	if (is_fault(signal))
		return wraps_faults;
	return signal > 0 && signal < NSIG && signal != SIGSYS;
}

/* The child of vfork() has handlers of its own, but its parent's table. */
static bool may_wrap(void)
{
	return !process_is_released() && !fork_memory_is_borrowed();
}

static bool needs_wrapping(int signal, const struct sigaction *action)
{
	return action->sa_sigaction != dispatch &&
	       (is_fault(signal) || is_a_function(action->sa_sigaction)) && may_wrap();
}

WRAPPER int sigaction(int signal, const struct sigaction *action, struct sigaction *previous)
{
	struct sigaction ours;

	if (!is_wrapped(signal))
		return NEXT(sigaction)(signal, action, previous);

	signal_fn *old_handler = programs[signal].handler;
	int old_flags = programs[signal].flags;
	if (action && needs_wrapping(signal, action)) {
		programs[signal].handler = action->sa_sigaction;
		programs[signal].flags = action->sa_flags;
		ours = *action;
		ours.sa_sigaction = dispatch;
		ours.sa_flags |= SA_SIGINFO;
		ours.sa_flags |= is_a_function(action->sa_sigaction) ? 0 : FLAGS_FOR_DEFAULT;
		if (is_fault(signal))
			ours.sa_flags &= (int)~SA_RESETHAND;
		action = &ours;
	}
	int result = NEXT(sigaction)(signal, action, previous);
	if (result || !previous)
		return result;
	if (previous->sa_sigaction == dispatch) {
		const int changed = (int)(SA_SIGINFO | SA_RESETHAND | FLAGS_FOR_DEFAULT);

		previous->sa_sigaction = old_handler;
		previous->sa_flags = (previous->sa_flags & ~changed) | (old_flags & changed);
	} else if (old_flags & previous->sa_flags & SA_RESETHAND &&
		   !is_a_function(previous->sa_sigaction)) {
		/* The kernel keeps the flags of a one-shot handler that has run. */
		previous->sa_flags &= old_flags | ~SA_SIGINFO;
	}
	return result;
}
ALIAS(__sigaction, sigaction);

static void wrap_installed(int signal)
{
	struct sigaction installed, replaced;

	if (NEXT(sigaction)(signal, NULL, &installed) != 0 || !needs_wrapping(signal, &installed))
		return;
	/* Another thread may have installed its own in between. */
	if (sigaction(signal, &installed, &replaced) == 0 &&
	    replaced.sa_sigaction != installed.sa_sigaction)
		sigaction(signal, &replaced, NULL);
}

void faults_install_handler(void)
{
	if (!may_wrap())
		return;
	wraps_faults = true;
	wrap_installed(SIGSEGV);
	wrap_installed(SIGBUS);
	io_catches_faults = true;
}

void faults_unblock(void)
{
	faults_catch();
	if (!io_catches_faults)
		return;
	/* A pending one arrives before the mask could be returned, so that is read first. */
	guard.blocked_faults = change_signal_mask(SIG_BLOCK, 0) & FAULTS;
	guard.takes_faults = !guard.blocked_faults;
	if (guard.blocked_faults)
		change_signal_mask(SIG_UNBLOCK, FAULTS);
}

static bool is_ignored_fault(int signal)
{
	return is_fault(signal) && (uintptr_t)programs[signal].handler == (uintptr_t)SIG_IGN;
}

void faults_before_new_program(void)
{
	struct sigaction installed;

	for (int signal = SIGBUS; signal <= SIGSEGV; signal++)
		if (is_ignored_fault(signal) && !NEXT(sigaction)(signal, NULL, &installed) &&
		    installed.sa_sigaction == dispatch)
			NEXT(sigaction)(signal, &(struct sigaction){.sa_handler = SIG_IGN}, NULL);
}

void faults_after_new_program(void)
{
	for (int signal = SIGBUS; signal <= SIGSEGV; signal++)
		if (is_ignored_fault(signal))
			wrap_installed(signal);
}

WRAPPER int sigprocmask(int how, const sigset_t *set, sigset_t *previous)
{
	faults_expect_mask(set);
	return NEXT(sigprocmask)(how, set, previous);
}

WRAPPER int pthread_sigmask(int how, const sigset_t *set, sigset_t *previous)
{
	faults_expect_mask(set);
	return NEXT(pthread_sigmask)(how, set, previous);
}

#ifdef __GLIBC__
/* musl's is in musl.c. A sanitizer must not count a frame that never returns. */
CALLED_BY_SANITIZERS WRAPPER void longjmp(jmp_buf place, int value)
{
	faults_expect_mask(place->__mask_was_saved ? &place->__saved_mask : NULL);
	NEXT(siglongjmp)(place, value);
	__builtin_unreachable();
}
ALIAS(_longjmp, longjmp);
ALIAS(siglongjmp, longjmp);

CALLED_BY_SANITIZERS static void checked_longjmp(jmp_buf place, int value)
{
	faults_expect_mask(place->__mask_was_saved ? &place->__saved_mask : NULL);
	NEXT(__longjmp_chk)(place, value);
}
ALIAS(__longjmp_chk, checked_longjmp);

#ifdef MAKES_TAIL_CALLS
MAKES_TAIL_CALLS WRAPPER int setcontext(const ucontext_t *next)
{
	faults_expect_mask(&next->uc_sigmask);
	TAIL_CALL return NEXT(setcontext)(next);
}

MAKES_TAIL_CALLS WRAPPER int swapcontext(ucontext_t *present, const ucontext_t *next)
{
	faults_expect_mask(&next->uc_sigmask);
	TAIL_CALL return NEXT(swapcontext)(present, next);
}
#endif
#endif

WRAPPER int signalfd(int fd, const sigset_t *signals, int flags)
{
	waiter_note_signalfd();
	return NEXT(signalfd)(fd, signals, flags);
}

/* libc's other ways in call its own sigaction(), so their handler is wrapped afterwards. */
static sighandler_t adopt(int signal, sighandler_t previous)
{
	struct sigaction seen = {.sa_handler = previous};

	if (previous == SIG_ERR || !is_wrapped(signal))
		return previous;
	if (seen.sa_sigaction == dispatch)
		seen.sa_sigaction = programs[signal].handler;
	if (!process_is_released())
		wrap_installed(signal);
	return seen.sa_handler;
}

WRAPPER sighandler_t signal(int number, sighandler_t handler)
{
	return adopt(number, NEXT(signal)(number, handler));
}
ALIAS(bsd_signal, signal);
ALIAS(ssignal, signal);

WRAPPER sighandler_t sysv_signal(int signal, sighandler_t handler)
{
	return adopt(signal, NEXT(sysv_signal)(signal, handler));
}
ALIAS(__sysv_signal, sysv_signal);

static sighandler_t any_sigset(int signal, sighandler_t handler)
{
	guard.takes_faults &= !is_fault(signal);
	return adopt(signal, NEXT(sigset)(signal, handler));
}
ALIAS(sigset, any_sigset);

static int any_siginterrupt(int signal, int interrupts)
{
	int result = NEXT(siginterrupt)(signal, interrupts);

	if (!result && is_wrapped(signal))
		programs[signal].flags =
			(programs[signal].flags & ~SA_RESTART) | (interrupts ? 0 : SA_RESTART);
	return result;
}
ALIAS(siginterrupt, any_siginterrupt);

WRAPPER int pthread_cancel(pthread_t thread)
{
	guard_may_be_cancelled = true;
	return NEXT(pthread_cancel)(thread);
}

/* Asynchronous cancellation comes as a signal of libc's own, so a guard turns it off instead. */
WRAPPER int pthread_setcanceltype(int type, int *previous)
{
	int error = NEXT(pthread_setcanceltype)(type, previous);

	if (!error && !guard.depth)
		guard.cancels_at_once = type == PTHREAD_CANCEL_ASYNCHRONOUS;
	return error;
}
