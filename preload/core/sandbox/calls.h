/* Every system call that the preload, or a library on its behalf, makes unasked. */
#pragma once

#include <sched.h>
#include <stddef.h>

#define CALL_ARGUMENTS 6

/*
 * How the trial's child is made. It sends no SIGCHLD, so wait() never sees it. It has memory of its
 * own, since older kernels end all who share the memory of a process that a filter kills.
 */
#define TRIAL_CLONE_FLAGS (CLONE_VFORK | CLONE_FILES)

enum {
	SUCCEEDS = 0,
	MAY_FAIL = -1, /* its callers cope with an error, so only death counts */
};

/* The arguments are what a filter would look at, spoilt so that the call does nothing. */
struct trial_call {
	const char *name;
	long number;
	unsigned needed_by; /* enum sandbox_need */
	int outcome;	    /* the error that the kernel itself gives, or one of the above */
	long arguments[CALL_ARGUMENTS];
};

extern const struct trial_call trial_calls[];
extern const size_t trial_call_count;
