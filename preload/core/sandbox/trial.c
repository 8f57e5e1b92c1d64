#include "core/sandbox/trial.h"

#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/guard.h"

/* A sanitizer knows nothing of the child, which has no other threads to release its locks. */
#define IN_CHILD __attribute__((no_sanitize("address", "thread", "undefined")))

/* Each death forbids one more need. */
#define MOST_CHILDREN 12
#define KERNEL_SA_RESTORER 0x04000000

/* Shared with the child. The parent's thread is suspended while that lives. */
struct progress {
	volatile bool began;
	const struct trial_call *volatile trying; /* NULL once all have been tried */
	volatile struct verdict verdict;
};

static IN_CHILD void forbid(struct progress *progress, const char *name, unsigned needs)
{
	progress->verdict.forbidden |= needs;
	if (!progress->verdict.call && needs & NEED_ALL)
		progress->verdict.call = name;
}

/* Skips the calls that only forbidden needs make. With SIGSYS blocked, a trap kills too. */
static IN_CHILD _Noreturn void be_child(struct progress *progress)
{
	progress->began = true;
	sys_call(SYS_rt_sigprocmask, SIG_SETMASK, &(uint64_t){UINT64_MAX}, NULL,
		 KERNEL_SIGSET_BYTES);
	for (const struct trial_call *call = trial_calls; call->name; call++) {
		const long *a = call->arguments;

		if (!(call->needed_by & ~progress->verdict.forbidden))
			continue;
		progress->trying = call;
		long result = sys_call6(call->number, a[0], a[1], a[2], a[3], a[4], a[5]);
		if (call->outcome != MAY_FAIL && (result < 0 ? -result : 0) != call->outcome)
			forbid(progress, call->name, call->needed_by);
	}
	/* Our thread ends by this call. The child's status tells whether it worked. */
	progress->trying = NULL;
	sys_call(SYS_exit, 0);
	__builtin_trap();
}

static sigjmp_buf escape;
static _Thread_local bool is_cloning;

/* It runs once. In another thread, the signal goes on to end the process, as it would have. */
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

	if (!(progress->verdict.forbidden & NEED_WAIT4))
		sys_call(SYS_wait4, child, &status, __WALL);
	else if (!(progress->verdict.forbidden & NEED_WAITID))
		sys_call(SYS_waitid, P_PID, child, &ending, __WALL | WEXITED);
	return !status && ending.si_code == CLD_EXITED;
}

static bool run_children(struct progress *progress)
{
	long children[MOST_CHILDREN], child;
	size_t count = 0;
	bool exited = true;

	do {
		progress->began = false;
		child = count < MOST_CHILDREN ? start_child(progress) : -EPERM;
		if (child < 0)
			break;
		children[count++] = child;
		if (progress->trying)
			forbid(progress, progress->trying->name, progress->trying->needed_by);
	} while (progress->trying && !(progress->verdict.forbidden & NEED_BASICS));
	for (size_t i = 0; i < count; i++)
		exited = reap(progress, children[i]);
	if (child < 0 || (!exited && !progress->trying))
		forbid(progress, child < 0 ? "clone" : "exit", NEED_ALL);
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
	uint64_t all_but_traps = ~SIGNAL_BIT(SIGSYS), mask;
	struct kernel_sigaction programs = {0};

	if (sys_call(SYS_rt_sigprocmask, SIG_SETMASK, &all_but_traps, &mask, KERNEL_SIGSET_BYTES)) {
		forbid(progress, "rt_sigprocmask", NEED_ALL);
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
	verdict->forbidden =
		verdict->forbidden & NEED_BASICS ? NEED_ALL : verdict->forbidden & NEED_ALL;
	return is_final;
}
