/* Forks that run no handlers, and so need ours to be called. */
#include "libc/internal.h"
#include "wait/service.h"

/* Two of our tables cannot follow one of the kernel's, nor a child outwait a frozen parent. */
#define BEYOND_A_FORK (CLONE_FILES | CLONE_SETTLS | CLONE_VFORK)

bool clone_prepare(uint64_t flags)
{
	if (flags & CLONE_VM && flags & CLONE_VFORK)
		fork_announce_borrower();
	/* A thread, or like the child of vfork(). */
	if (flags & CLONE_VM)
		return false;
	if (flags & BEYOND_A_FORK) {
		release_and_forget(REASON_SHARED);
		return false;
	}
	if (flags & NAMESPACES_THAT_PART)
		release_streams(REASON_CREDENTIALS);
	fork_prepare();
	return true;
}

static pid_t fork_without_handlers(void)
{
	if (!NEXT(_Fork))
		return (pid_t)with_errno(-ENOSYS);
	fork_prepare();
	pid_t child = NEXT(_Fork)();
	fork_finish(child == 0);
	return child;
}
ALIAS(_Fork, fork_without_handlers);

#ifdef __x86_64__
void *prepare_vfork(void);
__attribute__((used)) void *prepare_vfork(void)
{
	fork_announce_borrower();
	return NEXT(vfork);
}

/* It ends in a jump, since the child would overwrite a frame of ours. */
CALLED_BY_SANITIZERS WRAPPER __attribute__((naked)) pid_t vfork(void)
{
	__asm__("push %rax; call prepare_vfork; pop %rcx; jmp *%rax");
}
ALIAS(__vfork, vfork);
#endif

struct start {
	int (*function)(void *argument);
	void *argument;
};

/* The child has a copy of the parent's stack, and so of `start`. */
static int start_child(void *argument)
{
	struct start start = *(struct start *)argument;

	fork_finish(true);
	int status = start.function(start.argument);
	/* libc would end just this thread, with ours perhaps running and lanes unfinished. */
	_exit(status);
}

TAKES_ALL_ARGUMENTS WRAPPER int clone(int (*function)(void *argument), void *stack, int flags,
				      void *argument, ...)
{
	va_list rest;

	va_start(rest, argument);
	pid_t *parent_id = va_arg(rest, pid_t *);
	void *storage = va_arg(rest, void *);
	pid_t *child_id = va_arg(rest, pid_t *);
	va_end(rest);
	/* A bare thread of our own, which TSan's clone() would take for a fork. */
	if (service_is_current() && NEXT(__clone))
		return NEXT(__clone)(function, stack, flags, argument, parent_id, storage,
				     child_id);
	if (!function || !clone_prepare((unsigned)flags))
		return NEXT(clone)(function, stack, flags, argument, parent_id, storage, child_id);

	int child = NEXT(clone)(start_child, stack, flags, &(struct start){function, argument},
				parent_id, storage, child_id);
	fork_finish(false);
	return child;
}
ALIAS(__clone, clone);
