/* The processes of the host, and what anybody may learn of each. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

struct listed_process {
	pid_t pid, parent, session;
	bool is_only_forked;	  /* it has not called exec since */
	unsigned long long stack; /* where that starts: a fork keeps it; 0 if we may not know */
	unsigned long long start; /* in clock ticks */
	unsigned long long children_ticks; /* the processor time of those that it has reaped */
};

struct process_list {
	struct listed_process *items; /* from malloc(), oldest first, so parents before children */
	size_t count;
};

/* All but zombies, the kernel's threads and this command. It leaves the program if /proc is
 * missing. */
struct process_list process_list_read(void);

/* Reads one entry. False if it would not be on the list. */
bool process_list_one(struct listed_process *process, pid_t pid);
