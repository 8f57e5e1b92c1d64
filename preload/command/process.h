/* Processes as the preload shows them, alone and in trees. */
#pragma once

#include "command/table.h"
#include "core/status/orders.h"
#include "core/status/stamped_rules.h"

#define LOCKS_LIMIT "Max file locks"

struct process {
	pid_t pid;
	char name[PROCESS_NAME_BYTES]; /* printable ASCII */
	const char *library;	       /* the preload that it has loaded, or NULL */
	bool library_is_old;	       /* an earlier release, or a file that has been replaced */
	struct standing_order order;
	descriptor_list descriptors;
	bool has_table; /* it gets one when it first listens or connects */
	struct table_view table;
	struct bundle rules; /* in force; empty if it shows none */
	ino_t workers_inode; /* of the memfd that holds the next, or 0 if it has never forked */
	struct table_totals of_workers; /* what its forked children have given it */

	/* For a process in a tree. */
	struct process *parent;	  /* its nearest ancestor there, or NULL */
	struct process *master;	  /* its nearest in the same service that has a status table */
	struct process *first;	  /* of its service, perhaps itself */
	bool is_chosen;		  /* by `status` */
	struct table_totals sums; /* its own, and those of its workers, past and present */
};

/* 0 or a negative error number, which process_error() puts into words. */
int process_read(struct process *process, pid_t pid);
const char *process_error(pid_t pid, int error);

struct standing_order process_order(pid_t pid);
bool process_takes_no_orders(const struct process *process);

/* Why the preload cannot work in it, as words that follow its name; and what to do, if anything. */
struct fault {
	const char *text, *remedy;
};
struct fault process_obstacle(const struct process *process);

/*
 * A process and its descendants, grouped into services. A service is a process that has a status
 * table, and its workers: the descendants that it forks, and those that run another program but
 * stay in its session and do not listen.
 */
struct process_tree {
	struct process *items; /* parents before their children */
	size_t count;
	size_t unseen;		    /* processes that we may not look into */
	struct table_totals totals; /* of all services, with the workers that have ended */
};

/* With `pid` 0, every process. Returns as process_read() does. */
int process_tree_read(struct process_tree *tree, pid_t pid);

/*
 * Makes each process's slots a list of its connections: adds local addresses and the sockets that
 * its status table lacks, and drops those that it has inherited and never used.
 */
void process_tree_match_sockets(struct process_tree *tree);

/* After that: whether it listens on the port, or has a connection with it at either end. */
bool process_has_port(const struct process *process, uint16_t port);
