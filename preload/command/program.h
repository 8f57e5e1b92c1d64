/* The preload's files, and what in a program's file would keep them out. */
#pragma once

#include "command/proc.h"

#define MUSL_LIBRARY "librspreload-musl.so"

/* The preload that was built or installed with this command, or NULL. */
const char *find_preload(void);

/* The path of a file in its folder. */
const char *beside_preload(const char *name);

/* An installed preload's name with $LIB in it, which a 32-bit program can load too. */
#define PRELOAD_FOR_ANY_CLASS "$LIB/" PRELOAD_FILE

enum obstacle_kind {
	OBSTACLE_NONE,
	OBSTACLE_STATIC,
	OBSTACLE_32_BIT,
	OBSTACLE_PRIVILEGE,
	OBSTACLE_MUSL,
	OBSTACLE_GO,
	OBSTACLE_GO_UNASKED, /* it would get lanes under `run --go` */
};

struct obstacle {
	enum obstacle_kind kind;
	const char *text;	     /* follows the program's name */
	const char *go_without_libc; /* the path of such a program, which needs the loader */
};

/* Of the program that execvp() would start for `name`. */
struct obstacle program_obstacle(const char *name);

/* Of a process, which may be a Go program that has been asked. */
struct obstacle running_obstacle(pid_t pid);
