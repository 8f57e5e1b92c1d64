/* Threads of ours, which take as little from the program as they can. */
#pragma once

#include "base/check.h"

/* Enough for loading libibverbs. The default is RLIMIT_STACK, which may be gigabytes. */
#define THREAD_STACK_BYTES (192UL * 1024)

/*
 * Starts a detached thread, with a small stack and all signals blocked. libc allocates for it, so
 * call this on a thread of the program's. 0 or a negative error number; keeps errno.
 */
MUST_CHECK int thread_start(void *(*run)(void *argument), void *argument);

/* A new thread's first call: it takes a name, enters a guard, and drops an inherited policy. */
void thread_settle(const char *name);
