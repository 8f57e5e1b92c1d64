/* The files that `run` brings together. Paths come from malloc(). */
#pragma once

#include <sys/types.h>

/* The preload that was built or installed with this command, or NULL. */
char *find_preload(void);

/* The path of a file in its folder. */
char *beside_preload(const char *name);

/* Why the preload cannot serve the program that execvp() would start for `name`, or NULL. */
const char *program_obstacle(const char *name);
#define OTHER_CLASS "is a 32-bit program"
#define NO_MUSL_LIBRARY "uses musl, and there is no librspreload-musl.so beside the preload"
/* One that would get lanes, if asked. */
#define GO_UNASKED "is a Go program, which gets lanes only under `rspreload run --go`"

/* The same for a process, which may be a Go program that has been asked. */
const char *running_program_obstacle(pid_t pid);

/* The path of that program, if it is a Go program that gets lanes only through the loader. */
char *program_for_go_loader(const char *name);

/* An installed preload's name with $LIB in it, which a 32-bit program can load too. */
char *preload_for_any_class(const char *preload);
