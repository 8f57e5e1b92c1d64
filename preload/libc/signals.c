/*
 * The program's handlers run through one of ours, which postpones a signal that arrives inside a
 * guard (base/guard.h). The program only ever sees its own.
 */
#include "base/fork.h"
#include "base/guard.h"
#include "core/next.h"
#include "core/process.h"
#include "libc/fortify.h"

typedef void handler_fn(int signal, siginfo_t *info, void *context);

/* Every handler can be called with three arguments, so a stale pairing of the two does no harm. */
static struct {
	handler_fn *_Atomic handler;
	_Atomic int flags;
} programs[NSIG];

static void dispatch(int signal, siginfo_t *info, void *context);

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

static void dispatch(int signal, siginfo_t *info, void *context)
{
	int flags = programs[signal].flags;

	if (guard.depth) {
		if (flags & SA_RESETHAND)
			install_again(signal);
		guard_postpone(signal, info, context, flags & SA_RESTART);
		return;
	}
	/* A guard that has just ended may still have signals to let in, once this one returns. */
	struct guard outer = guard;
	guard.handling = signal;
	guard.blocked = 0;
	guard.interrupted = false;
	guard.needs_eintr = false;
	guard.sleep_mask = NULL;
	programs[signal].handler(signal, info, context);
	outer.cancels_at_once = guard.cancels_at_once;
	guard = outer;
}

/* A fault cannot wait, since the instruction would only run again. */
static bool can_wait(int signal)
{
	return signal > 0 && signal < NSIG && signal != SIGSEGV && signal != SIGBUS &&
	       signal != SIGFPE && signal != SIGILL && signal != SIGTRAP && signal != SIGSYS &&
	       signal != SIGABRT;
}

static bool is_a_function(const struct sigaction *action)
{
	return action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN &&
	       action->sa_sigaction != dispatch;
}

/* The child of vfork() has handlers of its own, but its parent's table. */
static bool may_wrap(void)
{
	return !process_is_released() && !fork_memory_is_borrowed();
}

WRAPPER int sigaction(int signal, const struct sigaction *action, struct sigaction *previous)
{
	struct sigaction ours;

	if (!can_wait(signal))
		return NEXT(sigaction)(signal, action, previous);

	handler_fn *old_handler = programs[signal].handler;
	int old_flags = programs[signal].flags;
	if (action && is_a_function(action) && may_wrap()) {
		programs[signal].handler = action->sa_sigaction;
		programs[signal].flags = action->sa_flags;
		ours = *action;
		ours.sa_sigaction = dispatch;
		ours.sa_flags |= SA_SIGINFO;
		action = &ours;
	}
	int result = NEXT(sigaction)(signal, action, previous);
	if (result || !previous)
		return result;
	/* The kernel keeps the flags of a one-shot handler that has run. */
	bool was_ours = previous->sa_sigaction == dispatch;
	if (was_ours || (old_flags & previous->sa_flags & SA_RESETHAND && !is_a_function(previous)))
		previous->sa_flags &= old_flags | ~SA_SIGINFO;
	if (was_ours)
		previous->sa_sigaction = old_handler;
	return result;
}
ALIAS(__sigaction, sigaction);

/* libc's other ways in call its own sigaction(), so their handler is wrapped afterwards. */
static sighandler_t adopt(int signal, sighandler_t previous)
{
	struct sigaction installed = {.sa_handler = previous};

	if (previous == SIG_ERR || !can_wait(signal))
		return previous;
	if (installed.sa_sigaction == dispatch) {
		installed.sa_sigaction = programs[signal].handler;
		previous = installed.sa_handler;
	}
	if (may_wrap() && NEXT(sigaction)(signal, NULL, &installed) == 0 &&
	    is_a_function(&installed))
		sigaction(signal, &installed, NULL);
	return previous;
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

sighandler_t exported_sigset(int signal, sighandler_t handler) EXPORTED_AS(sigset);
sighandler_t exported_sigset(int signal, sighandler_t handler)
{
	return adopt(signal, NEXT(sigset)(signal, handler));
}

int exported_siginterrupt(int signal, int interrupts) EXPORTED_AS(siginterrupt);
int exported_siginterrupt(int signal, int interrupts)
{
	int result = NEXT(siginterrupt)(signal, interrupts);

	if (!result && can_wait(signal))
		programs[signal].flags =
			(programs[signal].flags & ~SA_RESTART) | (interrupts ? 0 : SA_RESTART);
	return result;
}

/* Asynchronous cancellation comes as a signal of libc's own, so a guard turns it off instead. */
WRAPPER int pthread_setcanceltype(int type, int *previous)
{
	int error = NEXT(pthread_setcanceltype)(type, previous);

	if (!error && !guard.depth)
		guard.cancels_at_once = type == PTHREAD_CANCEL_ASYNCHRONOUS;
	return error;
}
