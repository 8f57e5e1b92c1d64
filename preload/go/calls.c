/* Go's system calls, once on a C stack. Nearly all go to the preload's syscall(). */
#include "go/calls.h"

#include <linux/seccomp.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <ucontext.h>
#include <unistd.h>

#include "base/sys.h"

/* NOLINTBEGIN(performance-no-int-to-ptr): registers hold addresses as numbers */

/* Not a result of any call: Go's own instruction is to make it. */
#define LEFT_TO_GO (-4096L)
/* Go stores this through its new thread pointer, and expects to find it in the block it gave. */
#define TLS_TEST_VALUE 0x123
#define FRAME_ROOM 1024

_Thread_local struct go_thread go_thread;
uintptr_t go_sites[GO_SITE_COUNT];

_Static_assert(offsetof(struct go_thread, go.site) == THREAD_SITE &&
		       offsetof(struct go_thread, go.stack) == THREAD_GO_STACK &&
		       offsetof(struct go_thread, c_stack) == THREAD_C_STACK &&
		       offsetof(struct go_thread, is_busy) == THREAD_IS_BUSY &&
		       offsetof(struct go_thread, serving) == THREAD_SERVING,
	       "entry.S must agree");

typedef void signal_fn(int signal, siginfo_t *info, void *context);

struct kernel_sigaction {
	signal_fn *handler;
	unsigned long flags, restorer, mask;
};

static pthread_key_t stack_key;
static const char *program_path;
static char link_by_id[sizeof("/proc/2147483647/exe")];

/* Neither publishes other data. */
static signal_fn *_Atomic profiler;
static _Atomic bool is_filtered;

static long call_preload(long number, const long *a)
{
	long result = syscall(number, a[0], a[1], a[2], a[3], a[4], a[5]);

	return result == -1 ? -errno : result;
}

/* Go cannot unwind C, so a profile is shown the instruction that it would have seen without us. */
static void on_profile_signal(int signal, siginfo_t *info, void *context)
{
	greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
	greg_t place = registers[REG_RIP], stack = registers[REG_RSP];

	if (go_thread_pointer() && go_thread.serving) {
		registers[REG_RIP] = (greg_t)go_thread.serving;
		registers[REG_RSP] = (greg_t)go_thread.go.stack;
	}
	profiler(signal, info, context);
	registers[REG_RIP] = place;
	registers[REG_RSP] = stack;
}

static long set_profiler(const struct kernel_sigaction *action, struct kernel_sigaction *previous)
{
	signal_fn *before = profiler;
	struct kernel_sigaction ours;

	if (action && (uintptr_t)action->handler > (uintptr_t)SIG_IGN) {
		profiler = action->handler;
		ours = *action;
		ours.handler = on_profile_signal;
		action = &ours;
	}
	long result = sys_call(SYS_rt_sigaction, SIGPROF, action, previous, KERNEL_SIGSET_BYTES);
	if (!result && previous && previous->handler == on_profile_signal)
		previous->handler = before;
	return result;
}

/* Goes on as the child of Go's clone(). This thread's own stack serves for C. */
static void *run_thread(void *registers)
{
	jmp_buf end;

	go_thread =
		(struct go_thread){.go = *(struct go_registers *)registers,
				   .c_stack = (char *)((uintptr_t)end & -FRAME_ROOM) - FRAME_ROOM,
				   .has_served = true,
				   .end = &end};
	if (!setjmp(end))
		go_resume();
	return NULL;
}

/* The preload needs libc's thread-local state, which a thread from a bare clone() lacks. */
static long start_thread(const struct go_registers *parent)
{
	uintptr_t stack = (uintptr_t)parent->arguments[1];
	struct go_registers *child = (struct go_registers *)stack - 1;
	pthread_attr_t attributes;
	pthread_t thread;

	*child = *parent;
	child->rax = 0;
	child->site += GO_SYSCALL_BYTES;
	child->stack = stack;
	pthread_attr_init(&attributes);
	pthread_attr_setstacksize(&attributes, C_STACK_BYTES);
	pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
	int error = pthread_create(&thread, &attributes, run_thread, child);
	pthread_attr_destroy(&attributes);
	/* Go only asks whether the result is positive. */
	return error ? -error : 1;
}

/*
 * The program's own seccomp filter has ended all lanes for good, and may kill for libc's way of
 * starting a thread. So Go starts its own again, and the preload's handler must not run in them.
 */
static long add_filter(long number, const long *a)
{
	static const int faults[] = {SIGSEGV, SIGBUS};
	long result = call_preload(number, a);
	struct sigaction action;

	if (result < 0 || is_filtered)
		return result;
	for (size_t i = 0; program_path && i < ARRAY_SIZE(faults); i++)
		if (sigaction(faults[i], NULL, &action) == 0)
			sigaction(faults[i], &action, NULL);
	is_filtered = true;
	return result;
}

/*
 * Go has had each of its threads change its rights, in a signal handler. One that was slow may have
 * started the preload's thread meanwhile, with the old rights. This prctl() changes nothing, as the
 * kernel refuses it, but the preload ends its threads first.
 */
static long end_stale_threads(void)
{
	if (!is_filtered)
		syscall(SYS_prctl, PR_SET_KEEPCAPS, -1L, 0L, 0L, 0L);
	return -ENOSYS;
}

static bool is_own_link(const char *path)
{
	return path &&
	       (strcmp(path, "/proc/self/exe") == 0 || strcmp(path, "/proc/thread-self/exe") == 0 ||
		strcmp(path, link_by_id) == 0);
}

/* The kernel's link leads to the loader. We read a path only once the kernel has accepted it. */
static long call_with_path(long number, const long *a)
{
	bool is_exec = number == SYS_execve;
	long result =
		is_exec ? sys_call(SYS_faccessat, AT_FDCWD, a[0], F_OK) : call_preload(number, a);
	long changed[6];

	if (result < 0 || !is_own_link((const char *)a[!is_exec]))
		return is_exec ? call_preload(number, a) : result;
	if (number == SYS_readlinkat) {
		size_t size = strnlen(program_path, (size_t)a[3]);

		memcpy((char *)a[2], program_path, size);
		return (long)size;
	}
	if (number == SYS_openat)
		sys_close((int)result);
	memcpy(changed, a, sizeof(changed));
	changed[!is_exec] = (long)program_path;
	return call_preload(number, changed);
}

static long serve(const struct go_registers *go)
{
	const long *a = go->arguments;

	switch (go->rax) {
	case ALL_THREADS_DONE:
		return end_stale_threads();
	case SYS_rt_sigaction:
		return go->site == go_sites[GO_SIGACTION] && a[0] == SIGPROF
			       ? set_profiler((void *)a[1], (void *)a[2])
			       : LEFT_TO_GO;
	case SYS_arch_prctl:
		if (go->site != go_sites[GO_SET_TLS])
			return LEFT_TO_GO;
		/* libc's thread pointer stays. The word below it is Go's all the same. */
		((long *)a[1])[-1] = TLS_TEST_VALUE;
		return 0;
	case SYS_clone:
		if (go->site == go_sites[GO_NEW_THREAD] && !is_filtered)
			return start_thread(go);
		return a[0] & CLONE_VM || a[1] ? LEFT_TO_GO : call_preload(go->rax, a);
	case SYS_vfork:
	case SYS_rt_sigreturn:
		return LEFT_TO_GO;
	case SYS_exit:
		if (go->site == go_sites[GO_END_THREAD] && go_thread.end)
			longjmp(*go_thread.end, 1);
		return LEFT_TO_GO;
	case SYS_exit_group:
		_exit((int)a[0]);
	case SYS_seccomp:
		if (a[0] == SECCOMP_SET_MODE_FILTER)
			return add_filter(go->rax, a);
		break;
	case SYS_prctl:
		if (a[0] == PR_SET_SECCOMP && a[1] == SECCOMP_MODE_FILTER)
			return add_filter(go->rax, a);
		break;
	case SYS_execve:
	case SYS_openat:
	case SYS_newfstatat:
	case SYS_readlinkat:
		if (program_path && !(go->rax == SYS_newfstatat && a[3] & AT_SYMLINK_NOFOLLOW))
			return call_with_path(go->rax, a);
		break;
	default:
		break;
	}
	return call_preload(go->rax, a);
}

static void free_stack(void *bottom)
{
	go_thread.c_stack = NULL;
	go_thread.has_served = false;
	munmap(bottom, C_STACK_BYTES);
}

/* go_enter() has mapped this thread's C stack. It still needs a guard page, and to be freed. */
static void adopt_stack(void)
{
	char *bottom = go_thread.c_stack - C_STACK_BYTES;

	go_thread.has_served = true;
	mprotect(bottom, (size_t)getpagesize(), PROT_NONE);
	pthread_setspecific(stack_key, bottom);
}

void go_serve(void)
{
	struct go_registers *go = &go_thread.go;
	/* C code may have called Go, or been interrupted by its signal handler. */
	int saved_errno = errno;

	if (unlikely(!go_thread.has_served))
		adopt_stack();
	go_thread.serving = go->site;
	long result = serve(go);
	go_thread.serving = 0;
	errno = saved_errno;
	if (result != LEFT_TO_GO) {
		go->rax = result;
		go->site += GO_SYSCALL_BYTES;
	}
}

/* NOLINTEND(performance-no-int-to-ptr) */

bool go_prepare_calls(const char *program)
{
	program_path = program;
	(void)snprintf(link_by_id, sizeof(link_by_id), "/proc/%d/exe", getpid());
	return pthread_key_create(&stack_key, free_stack) == 0;
}
