/* Tries our calls in a child, which a filter may kill at no cost to the program. */
#pragma once

#include <sched.h>

#include "base/sys.h"
#include "core/sandbox/sandbox.h"

/*
 * How the child is made. It sends no SIGCHLD, so wait() never sees it. It has memory of its own,
 * since older kernels end all who share the memory of a process that a filter kills.
 */
#define TRIAL_CLONE_FLAGS (CLONE_VFORK | CLONE_FILES)

/* What only the trial itself needs, beside enum sandbox_need. */
enum {
	NEED_CORE_LIMIT = (NEED_ALL + 1),
	NEED_NO_CORE = (NEED_ALL + 1) << 1,
	NEED_WAIT4 = (NEED_ALL + 1) << 2,
	NEED_WAITID = (NEED_ALL + 1) << 3,
};

enum {
	SUCCEEDS = 0,
	MAY_FAIL = -1, /* its callers cope with an error, so only death counts */
};

/* The arguments are what a filter would look at, spoilt so that the call does nothing. */
struct trial_call {
	const char *name;
	long number;
	unsigned needed_by;
	int outcome; /* the error that the kernel itself gives, or one of the above */
	long arguments[6];
};

/* The last has no name. */
extern const struct trial_call trial_calls[];

struct verdict {
	unsigned forbidden; /* enum sandbox_need */
	const char *call;   /* the first that was forbidden, or NULL */
};

/* False if no child can be made for now. One thread at a time, inside a guard. */
MUST_CHECK bool trial_run(struct verdict *verdict);
