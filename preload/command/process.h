/* What /proc tells about a process. The kernel refuses other users' processes to all but root. */
#pragma once

#include <stdio.h>
#include <sys/types.h>

#include "command/table_view.h"
#include "core/status/orders.h"
#include "core/status/stamped_rules.h"

#define PROCESS_NAME_BYTES 16

struct socket_link {
	int fd;
	unsigned long inode;
};

struct process {
	pid_t pid;
	char name[PROCESS_NAME_BYTES]; /* printable ASCII */
	char *library;		       /* the preload that it has loaded, or NULL */
	bool library_is_replaced;
	struct standing_order order;
	bool has_table; /* it gets one when it first listens or connects */
	struct table_view table;
	struct stamped_rules rules; /* in force; empty if it shows none */
	int table_number;	    /* the status table's descriptor, in that process */
	ino_t workers_inode; /* of the memfd that holds the next, or 0 if it has never forked */
	struct table_totals of_workers; /* what its forked children have given it */
	struct socket_link *sockets;	/* of every family */
	size_t socket_count;

	/* For a process in a tree (process_tree.h). */
	struct process *parent;	  /* its nearest ancestor there, or NULL */
	struct process *master;	  /* its nearest in the same service that has a status table */
	struct process *first;	  /* of its service, perhaps itself */
	struct table_totals sums; /* its own, and those of its workers, past and present */
};

/* 0 or a negative error number. Either way it may be released. */
int process_read(struct process *process, pid_t pid);
void process_release(struct process *process);

/* Whether it runs an earlier release, or a file that has been replaced. */
bool process_library_is_old(const struct process *process);

/* A descriptor, -ENODATA if it has no status table, or another negative error number. */
int process_open_table(pid_t pid, int flags);

/* The writing end of the pipe that is its descriptor `number`, or -1. */
int process_open_pipe(pid_t pid, int number);

/* Opens its descriptor `number`, if that is the memfd `name` and it may write to it; or -1. */
int process_open_memfd(pid_t pid, int number, const char *name, int flags);

/* The inode of the socket that is its descriptor `number`, or 0. */
unsigned long process_socket_inode(pid_t pid, int number);

/*
 * Makes the slots a list of its connections: adds local addresses and the sockets that the status
 * table lacks, and drops those that it has inherited and never used. The kernel's tables are read
 * once, until process_forget_sockets(); so read every process first.
 */
void process_match_sockets(struct process *process);
bool process_has_port(const struct process *process, uint16_t port);
void process_forget_sockets(void);

/* Why the preload cannot work in it, as words that follow its name, or NULL. Sets a remedy. */
const char *process_obstacle(const struct process *process, const char **remedy);

/* A path under /proc/PID, which lasts until the next call of any function here. */
const char *process_path(pid_t pid, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* /proc/PID/NAME, or NULL with errno. */
FILE *process_file(pid_t pid, const char *name);

/* The rest of the line there that starts with `label`, from malloc(); or NULL. */
char *process_field(pid_t pid, const char *name, const char *label);

/* A variable that it started with, from malloc(); or NULL. */
char *process_variable(pid_t pid, const char *name);

/* Reads the numbers on a line of /proc/PID/status. Returns how many, or -1. */
int process_ids(pid_t pid, const char *label, unsigned *ids, int most);

/* A line of /proc/PID/limits. UINT64_MAX if unlimited. */
uint64_t process_limit(pid_t pid, const char *label, bool is_hard);

/* The target of /proc/PID/NAME, from malloc(); or NULL. */
char *process_link(pid_t pid, const char *name);

bool process_file_has(pid_t pid, const char *name, const char *text);
bool process_has_preload(pid_t pid);

/* Says why a process could not be read, or given an order. */
void process_complain(pid_t pid, int error);
