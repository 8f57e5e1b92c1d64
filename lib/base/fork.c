#include "base/fork.h"

#include <pthread.h>
#include <unistd.h>

#include "base/guard.h"
#include "base/own_fd.h"

static const struct fork_hooks *stages[FORK_STAGE_COUNT];
static pid_t memory_owner;

void fork_prepare(void)
{
	guard_enter();
	for (int stage = 0; stage < FORK_STAGE_COUNT; stage++)
		if (stages[stage] && stages[stage]->prepare)
			stages[stage]->prepare();
}

static void fork_parent(void)
{
	for (int stage = FORK_STAGE_COUNT; stage--;)
		if (stages[stage] && stages[stage]->parent)
			stages[stage]->parent();
	guard_leave();
}

static void fork_child(void)
{
	if (memory_owner)
		memory_owner = getpid();
	own_fd_close_all();
	for (int stage = FORK_STAGE_COUNT; stage--;)
		if (stages[stage] && stages[stage]->child)
			stages[stage]->child();
	guard_leave();
}

void fork_finish(bool is_child)
{
	int saved_errno = errno;

	if (is_child)
		fork_child();
	else
		fork_parent();
	errno = saved_errno;
}

void fork_register(enum fork_stage stage, const struct fork_hooks *hooks)
{
	if (!memory_owner) {
		memory_owner = getpid();
		pthread_atfork(fork_prepare, fork_parent, fork_child);
	}
	stages[stage] = hooks;
}

bool fork_memory_is_borrowed(void)
{
	return memory_owner && getpid() != memory_owner;
}

pid_t fork_memory_owner(void)
{
	return memory_owner;
}
