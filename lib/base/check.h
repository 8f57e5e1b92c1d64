/* Checks that cost a user nothing: the compiler's, and those that only test builds run. */
#pragma once

#include <stdbool.h>

/* For a function whose result tells of a failure, or hands over something to release. */
#define MUST_CHECK __attribute__((warn_unused_result))

/* Drops such a result on purpose. A cast to void does not satisfy GCC. */
#define IGNORE_RESULT(call) ((void)!(call))

/*
 * States what our own code guarantees, never what a peer or the program should do. With
 * -Dinvariants=true a false one aborts; otherwise the condition is compiled, and not run.
 */
#define INVARIANT(condition)                                                                       \
	(CHECKS_INVARIANTS && !(condition) ? invariant_failed(__FILE__, __LINE__, #condition)      \
					   : (void)0)

_Noreturn void invariant_failed(const char *file, int line, const char *condition);
