/* What the wrappers of libc's functions and of syscall() both do first. These keep errno. */
#pragma once

#include <linux/filter.h>
#include <sys/resource.h>
#include <sys/types.h>

/* `pid` is 0 for this process, and `limit` is NULL if the call only reads. */
void before_limit(pid_t pid, unsigned resource, const struct rlimit *limit);

/* `number` is the call that installs it. `filter` is NULL for seccomp's strict mode. */
void before_filter(long number, const struct sock_fprog *filter);

/* Before a change of rights that libc does not repeat in our threads, or mlockall(). It ignores
 * most numbers. */
void before_rights_change(long number, const long *arguments);
