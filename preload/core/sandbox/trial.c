#include "core/sandbox/trial.h"

#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/sys.h"
#include "core/sandbox/calls.h"
#include "core/sandbox/sandbox.h"

/* A sanitizer knows nothing of the child, which has no other threads to release its locks. */
#define IN_CHILD __attribute__((no_sanitize("address", "thread", "undefined")))

/* Each death settles a step of the preamble, or a need. */
#define MOST_CHILDREN 12
#define KERNEL_SA_RESTORER 0x04000000
#define ALL_SIGNALS UINT64_MAX

/* What a child does before the calls of the table. */
enum step {
	STEP_LIMIT_CORE,
	STEP_FORBID_CORE,
	STEP_WAIT4,
	STEP_WAITID,
	STEP_CALLS,
};

/* Shared with the child. The parent's thread is suspended while that lives. */
struct progress {
	volatile size_t step; /* an enum step, or past STEP_CALLS an index into the table */
	volatile bool began;
	volatile unsigned fatal_steps, working_steps; /* a bit for each enum step */
	volatile struct verdict verdict;
};

static IN_CHILD void forbid(struct progress *progress, const struct trial_call *call)
{
	progress->verdict.forbidden |= call->needed_by;
	if (!progress->verdict.call)
		progress->verdict.call = call->name;
}

static IN_CHILD bool take_step(enum step step)
{
	switch (step) {
	case STEP_LIMIT_CORE:
		/* A limit of 1, unlike 0, also keeps the kernel from starting a core handler. */
		return !sys_call(SYS_prlimit64, 0, RLIMIT_CORE, &((struct rlimit){1, 1}));
	case STEP_FORBID_CORE:
		return !sys_call(SYS_prctl, PR_SET_DUMPABLE, 0);
	case STEP_WAIT4:
		return sys_call(SYS_wait4, -1, NULL, __WALL) == -ECHILD;
	default:
		return sys_call(SYS_waitid, P_ALL, 0, NULL, __WALL | WEXITED) == -ECHILD;
	}
}

static IN_CHILD void try_call(struct progress *progress, const struct trial_call *call)
{
	const long *a = call->arguments;

	if (!(call->needed_by & ~progress->verdict.forbidden))
		return;
	long result = sys_call6(call->number, a[0], a[1], a[2], a[3], a[4], a[5]);
	if (call->outcome == SUCCEEDS ? result < 0
				      : call->outcome != MAY_FAIL && result != -call->outcome)
		forbid(progress, call);
}

/* Goes on where the last child died. With SIGSYS blocked, a trap kills too. */
static IN_CHILD _Noreturn void be_child(struct progress *progress)
{
	size_t first = progress->step;

	progress->began = true;
	sys_call(SYS_rt_sigprocmask, SIG_SETMASK, &(uint64_t){ALL_SIGNALS}, NULL,
		 KERNEL_SIGSET_BYTES);
	for (enum step step = 0; step < STEP_CALLS; step++) {
		progress->step = step;
		if (!(progress->fatal_steps & 1U << step) && take_step(step))
			progress->working_steps |= 1U << step;
	}
	for (size_t i = first > STEP_CALLS ? first - STEP_CALLS : 0; i < trial_call_count; i++) {
		progress->step = STEP_CALLS + i;
		try_call(progress, &trial_calls[i]);
	}
	/* Our thread ends by this call. Its status tells whether it worked. */
	progress->step = STEP_CALLS + trial_call_count;
	sys_call(SYS_exit, 0);
	__builtin_trap();
}

static sigjmp_buf escape;
static _Thread_local bool is_cloning;

/* It runs once, and never returns. Another thread's signal was to end the process. */
static void catch_trap(int signal)
{
	if (is_cloning)
		siglongjmp(escape, 1);
	for (;;)
		sys_call(SYS_kill, getpid(), signal);
}

static IN_CHILD long start_child(struct progress *progress)
{
	if (sigsetjmp(escape, 0)) {
		is_cloning = false;
		return -EPERM;
	}
	pid_t parent = getpid();
	is_cloning = true;
	long child = sys_call(SYS_clone, TRIAL_CLONE_FLAGS);
	is_cloning = false;
	/* A filter can make a call return 0 without making it. */
	if (!child && sys_call(SYS_getpid) != parent)
		be_child(progress);
	return child < 0 || progress->began ? child : -EPERM;
}

/* Returns whether it exited, which is assumed if there is no way to ask. */
static bool reap(const struct progress *progress, long child)
{
	siginfo_t ending = {.si_code = CLD_EXITED};
	int status = 0;

	if (progress->working_steps & 1U << STEP_WAIT4)
		sys_call(SYS_wait4, child, &status, __WALL);
	else if (progress->working_steps & 1U << STEP_WAITID)
		sys_call(SYS_waitid, P_PID, child, &ending, __WALL | WEXITED);
	return !status && ending.si_code == CLD_EXITED;
}

static bool run_children(struct progress *progress)
{
	long children[MOST_CHILDREN], child = 0;
	size_t count = 0, end = STEP_CALLS + trial_call_count;
	bool exited = true;

	while (progress->step < end && !(progress->verdict.forbidden & NEED_BASICS)) {
		progress->began = false;
		child = count < MOST_CHILDREN ? start_child(progress) : -EPERM;
		if (child < 0)
			break;
		children[count++] = child;
		if (progress->step < STEP_CALLS)
			progress->fatal_steps |= 1U << progress->step;
		else if (progress->step < end)
			forbid(progress, &trial_calls[progress->step - STEP_CALLS]);
	}
	for (size_t i = 0; i < count; i++)
		exited = reap(progress, children[i]);
	if (child < 0)
		forbid(progress, &(struct trial_call){"clone", .needed_by = NEED_ALL});
	else if (!exited && progress->step == end)
		forbid(progress, &(struct trial_call){"exit", .needed_by = NEED_ALL});
	if (!(progress->working_steps & 1U << STEP_WAIT4))
		progress->verdict.forbidden |= NEED_HELPER;
	return child != -EAGAIN && child != -ENOMEM;
}

struct kernel_sigaction {
	void (*handler)(int signal);
	unsigned long flags;
	void (*restorer)(int signal);
	uint64_t mask;
};

static long swap_trap_action(const struct kernel_sigaction *next, struct kernel_sigaction *previous)
{
	return sys_call(SYS_rt_sigaction, SIGSYS, next, previous, KERNEL_SIGSET_BYTES);
}

/* No handler of the program's may run in the child, and a trap at clone() must not be fatal. */
static bool run_undisturbed(struct progress *progress)
{
	static const struct kernel_sigaction catching = {
		catch_trap, KERNEL_SA_RESTORER | SA_NODEFER | SA_RESETHAND, catch_trap, 0};
	uint64_t all_but_traps = ALL_SIGNALS & ~(UINT64_C(1) << (SIGSYS - 1)), mask;
	struct kernel_sigaction programs = {0};

	if (sys_call(SYS_rt_sigprocmask, SIG_SETMASK, &all_but_traps, &mask, KERNEL_SIGSET_BYTES)) {
		forbid(progress, &(struct trial_call){"rt_sigprocmask", .needed_by = NEED_ALL});
		return true;
	}
	bool catches = !swap_trap_action(NULL, &programs) &&
		       (programs.handler == SIG_DFL || programs.handler == SIG_IGN) &&
		       !swap_trap_action(&catching, NULL);
	bool is_final = run_children(progress);
	if (catches)
		swap_trap_action(&programs, NULL);
	sys_call(SYS_rt_sigprocmask, SIG_SETMASK, &mask, NULL, KERNEL_SIGSET_BYTES);
	return is_final;
}

bool trial_run(struct verdict *verdict)
{
	struct progress *progress = mmap(NULL, sizeof(*progress), PROT_READ | PROT_WRITE,
					 MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	if (progress == MAP_FAILED)
		return false;
	bool is_final = run_undisturbed(progress);
	*verdict = progress->verdict;
	munmap(progress, sizeof(*progress));
	if (verdict->forbidden & NEED_BASICS)
		verdict->forbidden = NEED_ALL;
	return is_final;
}
