/* What the library for Go exports. Call these before Go's runtime starts. */
#pragma once

#include "go/plan.h"

#define GO_EXPORT __attribute__((visibility("default")))

/*
 * Sends the system calls of a program that is mapped at `base` to the preload. `program` is its
 * path if the loader runs it. Gives NULL, or the reason why the program has been left as it was.
 */
GO_EXPORT const char *rspreload_go_divert(const struct go_plan *plan, uintptr_t base,
					  const char *program);

/* The same for the program that the kernel has started. */
GO_EXPORT const char *rspreload_go_divert_self(void);
