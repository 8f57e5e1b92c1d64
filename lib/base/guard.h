/*
 * A guarded section is one that no signal handler and no asynchronous cancellation interrupts.
 * Every public call that takes a lock runs in one. The preload's handler wrapper postpones a signal
 * that arrives inside, the call unwinds, and guard_leave() lets the signal in. So a handler may
 * call us, or jump away, with nothing of ours held.
 */
#pragma once

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/check.h"
#include "base/sys.h"

/* Something to release if the thread is cancelled while it sleeps. */
struct undo {
	void (*run)(struct undo *undo);
	struct undo *outer;
};

typedef void signal_fn(int signal, siginfo_t *info, void *context);

/* A real-time signal that has been postponed. Queued again, it would go behind later ones. */
struct held_signal {
	signal_fn *handler; /* NULL if there is none */
	pid_t thread;
	uint64_t mask; /* that the kernel set for its handler */
	siginfo_t info;
};

/* Shared only with this thread's signal handlers, so compiler fences order it. */
struct guard {
	unsigned depth;
	volatile bool interrupted;  /* a signal has been postponed */
	volatile bool needs_eintr;  /* and its handler lacks SA_RESTART */
	volatile uint64_t blocked;  /* the signals that postponing blocked, bit 0 for signal 1 */
	bool cancels_at_once;	    /* the program chose PTHREAD_CANCEL_ASYNCHRONOUS */
	const sigset_t *sleep_mask; /* the mask under which the signal came, for ppoll() and kin */
	uintptr_t last_check;	    /* code address, for guard_cancellable_call() */
	struct undo *undo;
	volatile int handling;	 /* the signal whose handler was entered and has not returned */
	void *copy;		 /* where io_copy() goes on after a fault; NULL outside it */
	bool takes_faults;	 /* SIGSEGV and SIGBUS are known not to be blocked */
	uint64_t blocked_faults; /* those of them that are unblocked for this call alone */
	struct held_signal held;
};

extern _Thread_local struct guard guard __attribute__((visibility("hidden")));

#ifdef HAS_STATIC_TLS
#define this_guard() (&guard)
#else
/* Here each use of `guard` is a call. As with errno, a const function is called only once. */
__attribute__((const, visibility("hidden"))) struct guard *this_guard(void);
#endif

/* True once the preload wraps signal handlers. */
extern bool guard_sees_signals;

/* The preload keeps it false until just before the program's first pthread_cancel(). */
extern _Atomic bool guard_may_be_cancelled;

#define SIGNAL_BIT(signal) (UINT64_C(1) << ((signal)-1))

/* Changes the thread's signal mask, and returns the old one. */
static inline uint64_t change_signal_mask(int how, uint64_t mask)
{
	uint64_t before = 0;

	sys_call(SYS_rt_sigprocmask, how, &mask, &before, KERNEL_SIGSET_BYTES);
	return before;
}

void guard_defer_cancellation(void);
bool guard_leave_slowly(void);

/* For a call that is a cancellation point even if it never has to sleep, before its guard. */
static inline void guard_test_cancellation(void)
{
	if (unlikely(guard_may_be_cancelled) && !this_guard()->depth)
		pthread_testcancel();
}

static inline void guard_enter(void)
{
	if (unlikely(this_guard()->cancels_at_once) && !this_guard()->depth)
		guard_defer_cancellation();
	this_guard()->depth++;
	atomic_signal_fence(memory_order_seq_cst);
}

/* Runs the postponed handlers. False if one of them wants EINTR instead of a restart. */
static inline bool guard_leave(void)
{
	atomic_signal_fence(memory_order_seq_cst);
	INVARIANT(this_guard()->depth);
	if (--this_guard()->depth)
		return true;
	atomic_signal_fence(memory_order_seq_cst);
	return likely(!(this_guard()->interrupted | this_guard()->cancels_at_once)) ||
	       guard_leave_slowly();
}

/*
 * For a handler that finds guard.depth above zero. True if the kernel will deliver the
 * signal again; otherwise guard_leave() calls `handler`.
 */
bool guard_postpone(signal_fn *handler, siginfo_t *info, void *context, bool restarts);

/* For a handler: the thread goes on at that address when it returns. */
void guard_resume_at(void *context, uintptr_t address);

/* Whether this thread is inside one of the program's signal handlers. */
bool guard_is_in_handler(void);

static inline void undo_push(struct undo *undo, void (*run)(struct undo *undo))
{
	*undo = (struct undo){.run = run, .outer = this_guard()->undo};
	this_guard()->undo = undo;
}

/* Pops the innermost entry and runs it. */
static inline void undo_pop(void)
{
	struct undo *undo = this_guard()->undo;

	INVARIANT(undo);
	this_guard()->undo = undo->outer;
	undo->run(undo);
}

/*
 * A call that blocks outside any guard may never return: the thread is cancelled, or a signal
 * handler jumps away. libc runs this older kind of cleanup handler in both cases.
 */
typedef struct _pthread_cleanup_buffer abandon_handler;
void on_abandon(abandon_handler *handler, void (*run)(void *argument),
		void *argument) __asm__("_pthread_cleanup_push");
void on_abandon_end(abandon_handler *handler, int runs) __asm__("_pthread_cleanup_pop");

/* A call of the program's that is to be made as if we were not there. */
struct plain_call {
	int (*run)(const struct plain_call *call);
	bool was_made;
};

/* Makes it outside all guards, and gives a negative error number for -1. Hold no lock. */
MUST_CHECK int guard_step_out(struct plain_call *call);

/*
 * A system call that sleeps. The thread may be cancelled in it, and the undo entries then run. It
 * gives -EINTR if a signal is postponed at any time before the kernel is entered. The sixth
 * argument is the size of a signal set.
 */
MUST_CHECK long guard_cancellable_call(long number, long a, long b, long c, long d, long e);
