/*
 * The mark is one more filter, so it passes through fork() and exec() exactly as the program's
 * does. It gives an odd error to one call that does nothing: mprotect() of no bytes.
 */
#include "core/sandbox/mark.h"

#include <linux/audit.h>
#include <signal.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include "base/sys.h"
#include "core/sandbox/calls.h"
#include "core/sandbox/filter.h"
#include "loader/mark.h"

#define SOME_POINTER 0x10000

#ifdef __x86_64__
#define OWN_ARCHITECTURE AUDIT_ARCH_X86_64
#else
#define OWN_ARCHITECTURE AUDIT_ARCH_AARCH64
#endif

/* clang-format off */
#define CALL(name, ...) {.nr = SYS_##name, .arch = OWN_ARCHITECTURE, .args = {__VA_ARGS__}}
/* clang-format on */

/* What is called before a trial has ended: by the trial, and in programs that have no socket. */
static const struct seccomp_data untried[] = {
	CALL(getrandom, 0), /* by the first malloc() */
	CALL(getcwd, 0),
	CALL(getpid, 0),
	CALL(gettid, 0),
	CALL(clone, TRIAL_CLONE_FLAGS),
	CALL(mmap, 0, 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1),
	CALL(prlimit64, 0, RLIMIT_CORE, SOME_POINTER),
	CALL(rt_sigaction, SIGSYS, SOME_POINTER, 0, KERNEL_SIGSET_BYTES),
	CALL(rt_sigprocmask, SIG_SETMASK, SOME_POINTER, SOME_POINTER, KERNEL_SIGSET_BYTES),
	CALL(rt_tgsigqueueinfo, 0),
};

static bool allows(const struct sock_fprog *filter, const struct seccomp_data *call)
{
	uint32_t action = filter_decide(filter, call) & SECCOMP_RET_ACTION_FULL;

	return action == SECCOMP_RET_ALLOW || action == SECCOMP_RET_LOG ||
	       action == SECCOMP_RET_TRACE || action == SECCOMP_RET_USER_NOTIF;
}

static bool needs_mark(const struct sock_fprog *filter)
{
	if (!allows(filter, &(struct seccomp_data)CALL(execve, 0)) &&
	    !allows(filter, &(struct seccomp_data)CALL(execveat, 0)))
		return false;
	for (size_t i = 0; i < ARRAY_SIZE(untried); i++)
		if (!allows(filter, &untried[i]))
			return true;
	return false;
}

void mark_if_needed(long number, const struct sock_fprog *filter)
{
	struct sock_filter steps[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_mprotect, 0, 5),
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[0])),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, MARK_ADDRESS, 0, 3),
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[1])),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, 0, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | MARK_ERROR),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	struct sock_fprog mark = {ARRAY_SIZE(steps), steps};

	if (!filter || !filter->filter || filter->len > BPF_MAXINSNS || !needs_mark(filter))
		return;
	if (number == SYS_prctl)
		sys_call(SYS_prctl, PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &mark);
	else
		sys_call(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &mark);
}
