/* What /proc tells about a process. The kernel refuses other users' processes to all but root. */
#pragma once

#include <stdio.h>
#include <sys/types.h>

#include "command/ledger_view.h"

#define PROCESS_NAME_BYTES 16

struct process {
	pid_t pid;
	char name[PROCESS_NAME_BYTES]; /* printable ASCII */
	struct ledger_view ledger;
};

/* 0, -ENODATA if it has no ledger, or another negative error number. The caller frees the slots. */
int process_read(struct process *process, pid_t pid);

/* Fills in the local addresses that the process did not stop to ask for. */
void process_find_addresses(struct process *process);

/* /proc/PID/NAME, or NULL with errno. */
FILE *process_file(pid_t pid, const char *name);

/* The first line of /proc/PID/NAME that has `text` in it, from malloc(); or NULL. */
char *process_line(pid_t pid, const char *name, const char *text);

bool process_has_preload(pid_t pid);

/* Says why process_read() failed. */
void process_complain(pid_t pid, int error);
