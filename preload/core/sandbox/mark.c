/*
 * Tells the programs that will inherit a seccomp filter that even a trial is unsafe under it. The
 * mark is one more filter, so it passes through fork() and exec() exactly as the program's does.
 * It gives an odd error to one call that does nothing: mprotect() of no bytes.
 */
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include "core/sandbox/trial.h"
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

/* Runs the filter on a call. `otherwise` if it takes a kind of step that filters hardly use. */
static bool allows(const struct sock_fprog *filter, const struct seccomp_data *call, bool otherwise)
{
	uint32_t word = 0;

	for (size_t at = 0; at < filter->len; at++) {
		struct sock_filter step = filter->filter[at];

		switch (step.code) {
		case BPF_LD | BPF_W | BPF_ABS:
			if (step.k <= sizeof(*call) - sizeof(word))
				memcpy(&word, (const char *)call + step.k, sizeof(word));
			break;
		case BPF_ALU | BPF_AND:
			word &= step.k;
			break;
		case BPF_JMP | BPF_JA:
			at += step.k;
			break;
		case BPF_JMP | BPF_JEQ:
			at += word == step.k ? step.jt : step.jf;
			break;
		case BPF_JMP | BPF_JGT:
			at += word > step.k ? step.jt : step.jf;
			break;
		case BPF_JMP | BPF_JGE:
			at += word >= step.k ? step.jt : step.jf;
			break;
		case BPF_JMP | BPF_JSET:
			at += word & step.k ? step.jt : step.jf;
			break;
		case BPF_RET:
			word = step.k & SECCOMP_RET_ACTION_FULL;
			return word == SECCOMP_RET_ALLOW || word == SECCOMP_RET_LOG ||
			       word == SECCOMP_RET_TRACE || word == SECCOMP_RET_USER_NOTIF;
		default:
			return otherwise;
		}
	}
	/* The kernel will refuse this filter. */
	return true;
}

/* In doubt it does, since the mark costs only speed. */
static bool needs_mark(const struct sock_fprog *filter)
{
	if (!allows(filter, &(struct seccomp_data)CALL(execve, 0), true) &&
	    !allows(filter, &(struct seccomp_data)CALL(execveat, 0), true))
		return false;
	for (size_t i = 0; i < ARRAY_SIZE(untried); i++)
		if (!allows(filter, &untried[i], false))
			return true;
	return false;
}

void sandbox_mark_if_needed(long number, const struct sock_fprog *filter)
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
