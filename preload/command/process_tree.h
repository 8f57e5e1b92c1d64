/*
 * A process and its descendants, grouped into services. A service is a process that has a status
 * table, and its workers: the descendants that it forks, and those that run another program but
 * stay in its session and do not listen.
 */
#pragma once

#include "command/process.h"

struct process_tree {
	struct process *processes; /* parents before their children */
	size_t count;
	size_t unseen;		    /* processes that we may not look into */
	struct table_totals totals; /* of all services, with the workers that have ended */
};

/* With `pid` 0, every process. 0, or an error for process_complain(); then it needs no release. */
int process_tree_read(struct process_tree *tree, pid_t pid);
void process_tree_release(struct process_tree *tree);

#define tree_each(process, tree)                                                                   \
	for (struct process * (process) = (tree)->processes;                                       \
	     (process) < (tree)->processes + (tree)->count; (process)++)
