#include "base/guard.h"

#include <string.h>
#include <ucontext.h>
#include <unistd.h>

_Thread_local struct guard guard;
bool guard_sees_signals;
_Atomic bool guard_may_be_cancelled = true;

#ifndef HAS_STATIC_TLS
__attribute__((noinline)) struct guard *this_guard(void)
{
	return &guard;
}
#endif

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

/* As the kernel would have, but on this stack. */
__attribute__((noinline)) static void deliver_held_signal(uint64_t blocked)
{
	struct held_signal held = guard.held;
	ucontext_t context = {0};

	guard.held.handler = NULL;
	getcontext(&context);
	uint64_t mask = change_signal_mask(SIG_SETMASK, held.mask) & ~blocked;
	memcpy(&context.uc_sigmask, &mask, sizeof(mask));
	/* A forked child inherits no pending signal. */
	if (held.thread == gettid())
		held.handler(held.info.si_signo, &held.info, &context);
	sys_call(SYS_rt_sigprocmask, SIG_SETMASK, &context.uc_sigmask, NULL, KERNEL_SIGSET_BYTES);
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
	if (guard.held.handler)
		deliver_held_signal(blocked);
	else if (blocked)
		change_signal_mask(SIG_UNBLOCK, blocked);
	if (sleep_mask)
		sys_call(SYS_ppoll, NULL, 0, &(struct timespec){0}, sleep_mask,
			 KERNEL_SIGSET_BYTES);
	errno = saved_errno;
	return restart;
}

/*
 * Tests guard.interrupted and makes the call. A signal that falls between the two finds the thread
 * less than CHECK_BYTES past guard.last_check, and sends it back there to test again.
 */
#if defined(__x86_64__)
#define CHECK_BYTES 7
#define PROGRAM_COUNTER(context) ((context)->uc_mcontext.gregs[REG_RIP])

static long call_unless_interrupted(struct guard *own, long number, long a, long b, long c, long d,
				    long e)
{
	register long r10 __asm__("r10") = d;
	register long r8 __asm__("r8") = e;
	register long r9 __asm__("r9") = KERNEL_SIGSET_BYTES;

	__asm__ volatile("lea 1f(%%rip), %%rcx; mov %%rcx, %[check]\n"
			 "1: cmpb $0, (%%rbx); jne 2f; syscall; jmp 3f\n"
			 "2: mov %[refusal], %%rax\n"
			 "3:"
			 : "+a"(number), [check] "=m"(own->last_check)
			 : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9),
			   "b"(&own->interrupted), [refusal] "i"(-EINTR)
			 : "rcx", "r11", "cc", "memory");
	return number;
}
#else
#define CHECK_BYTES 12
#define PROGRAM_COUNTER(context) ((context)->uc_mcontext.pc)

static long call_unless_interrupted(struct guard *own, long number, long a, long b, long c, long d,
				    long e)
{
	register long x8 __asm__("x8") = number;
	register long x0 __asm__("x0") = a;
	register long x1 __asm__("x1") = b;
	register long x2 __asm__("x2") = c;
	register long x3 __asm__("x3") = d;
	register long x4 __asm__("x4") = e;
	register long x5 __asm__("x5") = KERNEL_SIGSET_BYTES;

	__asm__ volatile("adr x9, 1f; str x9, %[check]\n"
			 "1: ldrb w9, [%[flag]]; cbnz w9, 2f; svc 0; b 3f\n"
			 "2: mov x0, %[refusal]\n"
			 "3:"
			 : "+r"(x0), [check] "=m"(own->last_check)
			 : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4),
			   "r"(x5), [flag] "r"(&own->interrupted), [refusal] "i"(-EINTR)
			 : "x9", "memory");
	return x0;
}
#endif

void guard_resume_at(void *context, uintptr_t address)
{
	ucontext_t *state = context;

	PROGRAM_COUNTER(state) = (__typeof__(PROGRAM_COUNTER(state)))address;
}

bool guard_postpone(signal_fn *handler, siginfo_t *info, void *context, bool restarts)
{
	/* Until we return, so that another signal does not interleave here. */
	uint64_t mask = change_signal_mask(SIG_BLOCK, UINT64_MAX);
	ucontext_t *state = context;
	bool holds = info->si_signo >= SIGRTMIN && !guard.held.handler;

	if (holds)
		guard.held = (struct held_signal){handler, gettid(), mask, *info};
	else
		sys_call(SYS_rt_tgsigqueueinfo, getpid(), gettid(), info->si_signo, info);
	/* There is room to hold only one, so all real-time signals wait in the kernel meanwhile. */
	uint64_t waiting = holds ? -SIGNAL_BIT(SIGRTMIN) : SIGNAL_BIT(info->si_signo);
	memcpy(&mask, &state->uc_sigmask, sizeof(mask));
	guard.blocked |= waiting & ~mask;
	mask |= waiting;
	memcpy(&state->uc_sigmask, &mask, sizeof(mask));

	guard.needs_eintr |= !restarts;
	guard.interrupted = true;
	if ((uintptr_t)PROGRAM_COUNTER(state) - guard.last_check < CHECK_BYTES)
		guard_resume_at(context, guard.last_check);
	return !holds;
}

/* A handler that left by longjmp() never cleared the mark, but its signal is unblocked again. */
bool guard_is_in_handler(void)
{
	if (guard.handling && !(change_signal_mask(SIG_BLOCK, 0) & SIGNAL_BIT(guard.handling)))
		guard.handling = 0;
	return guard.handling;
}

static void undo_all(void *innermost)
{
	guard_enter();
	for (guard.undo = innermost; guard.undo;)
		undo_pop();
	guard_leave();
}

int guard_step_out(struct plain_call *call)
{
	struct undo *undo = guard.undo;
	unsigned depth = guard.depth;
	abandon_handler abandon;

	on_abandon(&abandon, undo_all, undo);
	guard.undo = NULL;
	guard.depth = 1;
	guard_leave();
	int result = call->run(call);
	if (result < 0)
		result = -errno;
	guard_enter();
	guard.depth = depth;
	guard.undo = undo;
	on_abandon_end(&abandon, false);
	call->was_made = true;
	return result;
}

/*
 * Until 1.2.4, musl misaligns the stack in an asynchronous cancellation. The program has not asked
 * for that kind, so the thread ends from here, and its own handlers start from a sound frame.
 */
#ifndef __GLIBC__
__attribute__((force_align_arg_pointer))
#endif
static void
unwind(void *unused)
{
	(void)unused;
	undo_all(guard.undo);
	guard.depth = 0;
#ifndef __GLIBC__
	pthread_exit(PTHREAD_CANCELED);
#endif
}

long guard_cancellable_call(long number, long a, long b, long c, long d, long e)
{
	struct guard *own = &guard;
	abandon_handler abandon;
	int type;

	on_abandon(&abandon, unwind, NULL);
	set_cancel_type(PTHREAD_CANCEL_ASYNCHRONOUS, &type);
	/* Finding a thread's variable may take a call, which would spoil the registers just set. */
	__asm__ volatile("" : "+r"(own));
	long result = call_unless_interrupted(own, number, a, b, c, d, e);
	set_cancel_type(type, NULL);
	/*
	 * pthread_cancel() may have sent its signal just as the sleep ended, and that would strike
	 * later, even with cancellation disabled. Any of libc's cancellation points waits for it.
	 */
	if (guard_may_be_cancelled && guard_sees_signals) {
		int saved_errno = errno;

		IGNORE_RESULT(pread(-1, &(char){0}, 0, 0));
		errno = saved_errno;
	}
	on_abandon_end(&abandon, false);
	return result;
}
