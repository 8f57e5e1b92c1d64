#include "base/fork.h"

#include <pthread.h>
#include <unistd.h>

#include "base/guard.h"
#include "base/lock.h"
#include "base/own_fd.h"

static struct fork_hooks stages[FORK_STAGE_COUNT];
static pid_t memory_owner;

/* The child of vfork() runs on its parent's thread, whose next call finds this set and clears it.
 */
static _Thread_local bool was_borrowed;

static void prepare(int first, int end)
{
	for (int stage = first; stage < end; stage++) {
		if (stages[stage].lock)
			lock_acquire(stages[stage].lock);
		if (stages[stage].prepare)
			stages[stage].prepare();
	}
}

static void finish(int first, int end, bool is_child)
{
	int saved_errno = errno;

	for (int stage = end; stage-- > first;) {
		void (*hook)(void) = is_child ? stages[stage].child : stages[stage].parent;

		if (hook)
			hook();
		if (stages[stage].lock)
			lock_release(stages[stage].lock);
	}
	errno = saved_errno;
}

static void prepare_outer(void)
{
	guard_enter();
	prepare(0, FORK_STREAMS);
}

static void prepare_inner(void)
{
	prepare(FORK_STREAMS, FORK_STAGE_COUNT);
}

static void finish_inner_in_parent(void)
{
	finish(FORK_STREAMS, FORK_STAGE_COUNT, false);
}

static void finish_inner_in_child(void)
{
	memory_owner = getpid();
	own_fd_close_all();
	finish(FORK_STREAMS, FORK_STAGE_COUNT, true);
}

static void finish_outer_in_parent(void)
{
	finish(0, FORK_STREAMS, false);
	guard_leave();
}

static void finish_outer_in_child(void)
{
	finish(0, FORK_STREAMS, true);
	guard_leave();
}

void fork_prepare(void)
{
	prepare_outer();
	prepare_inner();
}

void fork_finish(bool is_child)
{
	int saved_errno = errno;

	(is_child ? finish_inner_in_child : finish_inner_in_parent)();
	(is_child ? finish_outer_in_child : finish_outer_in_parent)();
	errno = saved_errno;
}

void fork_register(enum fork_stage stage, struct fork_hooks hooks)
{
	if (!memory_owner) {
		memory_owner = getpid();
		/* The preload's first stage gives the first of these the innermost place. */
		pthread_atfork(prepare_inner, finish_inner_in_parent, finish_inner_in_child);
		pthread_atfork(prepare_outer, finish_outer_in_parent, finish_outer_in_child);
	}
	stages[stage] = hooks;
}

bool fork_memory_is_borrowed(void)
{
	return was_borrowed = memory_owner && getpid() != memory_owner;
}

bool fork_memory_was_borrowed(void)
{
	return unlikely(was_borrowed) && fork_memory_is_borrowed();
}

void fork_announce_borrower(void)
{
	was_borrowed = true;
}

pid_t fork_memory_owner(void)
{
	return memory_owner;
}
