/*
 * A new descriptor gets the lowest free number, on which the program may be counting. So our
 * service thread opens its own in a private descriptor table. A table belongs to a thread, and the
 * service thread needs the program's for the legs, so a second thread holds it. The two take turns:
 * one sleeps while the other runs, and what is for the "service thread only" suits both.
 *
 * A number means nothing in the other table, but for that of the service thread's epoll set.
 */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "base/check.h"

typedef int table_fn(void *argument);

/*
 * Runs `function` in the private table, and returns its result. On a thread of the program's, or
 * where there is no such table, it is a plain call.
 */
int in_private_table(table_fn *function, void *argument);

/* The way back, from inside such a function. Anywhere else it is a plain call. */
int in_programs_table(table_fn *function, void *argument);

bool private_table_is_open(void);

enum thread_role {
	THREAD_OF_PROGRAM,
	THREAD_SERVICE,
	THREAD_PRIVATE,
};

extern _Thread_local enum thread_role thread_role;

/* The rest is for service.c, under its lock. */

/*
 * Starts the thread, unless it runs, with `kept` as its one descriptor. The table begins as a copy
 * that holds the program's files open, so the caller waits until it is empty. Where the kernel has
 * no close_range(), this succeeds without a table.
 */
MUST_CHECK int private_table_open(int kept);

/* Service thread only. Has the thread end. Returns its id, or 0 if there was none. */
pid_t private_table_close(void);

void private_table_forget_in_child(void);
