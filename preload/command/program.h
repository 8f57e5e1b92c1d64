/* The files that `run` brings together. Paths come from malloc(). */
#pragma once

/* The preload that was built or installed with this command, or NULL. */
char *find_preload(void);

/* Why the preload cannot serve the program that execvp() would start for `name`, or NULL. */
const char *program_obstacle(const char *name);
#define OTHER_CLASS "is a 32-bit program"

/* An installed preload's name with $LIB in it, which a 32-bit program can load too. */
char *preload_for_any_class(const char *preload);
