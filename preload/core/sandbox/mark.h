/* Tells the programs that will inherit a seccomp filter that even a trial is unsafe under it. */
#pragma once

#include <linux/filter.h>

/* The program is about to install `filter`, by the call `number`: prctl() or seccomp(). */
void mark_if_needed(long number, const struct sock_fprog *filter);
