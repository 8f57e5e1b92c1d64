#include "base/guard.h"

#include <pthread.h>
#include <ucontext.h>
#include <unistd.h>

_Thread_local struct guard guard __attribute__((tls_model("initial-exec")));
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

static void repeat_last_check(ucontext_t *context)
{
	if ((uintptr_t)PROGRAM_COUNTER(context) - guard.last_check < CHECK_BYTES)
		PROGRAM_COUNTER(context) = (__typeof__(PROGRAM_COUNTER(context)))guard.last_check;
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
	repeat_last_check(context);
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

static long call_cancellably(bool checks, long number, long a, long b, long c, long d, long e)
{
	volatile long result;
	int type;

	pthread_cleanup_push(unwind, NULL);
	set_cancel_type(PTHREAD_CANCEL_ASYNCHRONOUS, &type);
	result = checks ? call_unless_interrupted(&guard, number, a, b, c, d, e)
			: sys_call(number, a, b, c, d, e);
	set_cancel_type(type, NULL);
	pthread_cleanup_pop(false);
	return result;
}

long guard_cancellable_call(long number, long a, long b, long c, long d, long e)
{
	return call_cancellably(false, number, a, b, c, d, e);
}

long guard_interruptible_call(long number, long a, long b, long c, long d, long e)
{
	return call_cancellably(true, number, a, b, c, d, e);
}
