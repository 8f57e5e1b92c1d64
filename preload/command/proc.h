/* What /proc tells about any process. The kernel refuses much of it to other users than root. */
#pragma once

#include "command/command.h"

#define PROCESS_NAME_BYTES 16
#define PRELOAD_FILE "librspreload.so"

/* What anybody may learn of a process. */
struct listed_process {
	pid_t pid, parent, session;
	bool is_running;	  /* and no zombie, and no thread of the kernel's */
	bool is_only_forked;	  /* it has not called exec since */
	uint64_t stack;		  /* where that starts: a fork keeps it; 0 if we may not know */
	uint64_t start;		  /* since boot */
	uint64_t cpu_of_children; /* those that it has reaped */
};

typedef ARRAY_OF(struct listed_process) process_list;

/* The unit of the times in /proc, in nanoseconds as all times here are. */
#define CLOCK_TICK (SECOND / (uint64_t)sysconf(_SC_CLK_TCK))

/* If there is no such process, all but its pid is zero. */
struct listed_process process_stat(pid_t pid);

/* All that are running but this command, oldest first, and so parents before their children. */
process_list list_processes(void);

/* Whether /proc is mounted so that it hides other users' processes. */
bool processes_are_hidden(void);

/* /proc/PID/NAME: its path; the file, or NULL; and its target, or "" with errno. */
char *process_path(pid_t pid, const char *name);
FILE *process_file(pid_t pid, const char *name);
char *process_link(pid_t pid, const char *name);

/* Lasts until any file is next read. At the end it closes the file, if any, and gives NULL. */
char *next_record(FILE *file, char end);

/* The first line there that has `text` in it, or NULL. */
char *process_line(pid_t pid, const char *name, const char *text);

/* The rest of the line there that starts with `label`, or "". */
char *process_field(pid_t pid, const char *name, const char *label);

/* A variable that it started with, or NULL. */
char *process_variable(pid_t pid, const char *name);

/* A line of /proc/PID/limits. UINT64_MAX if unlimited. */
uint64_t process_limit(pid_t pid, const char *label, bool is_hard);

/* The numbers on a line of /proc/PID/status. For users and groups the real one is first. */
typedef ARRAY_OF(unsigned) id_list;
id_list process_ids(pid_t pid, const char *label);

/* A number for its network namespace, or 0. */
ino_t process_netns(pid_t pid);

bool process_has_preload(pid_t pid);
bool process_uses_musl(pid_t pid);
bool process_has_seccomp(pid_t pid);

struct descriptor {
	int number;
	const char *target;
	ino_t socket;		   /* its inode, or 0 for any other file */
	struct kernel_socket *tcp; /* see process_sockets.c */
};

typedef ARRAY_OF(struct descriptor) descriptor_list;

struct descriptor process_descriptor(pid_t pid, int number);

/* Lists them by number. 0 or a negative error number. */
int process_descriptors(pid_t pid, descriptor_list *found);

/* Opens a file only if it has the type, such as S_IFREG, and without waiting; else gives -1. */
int open_if(const char *path, mode_t type, int flags);
