/* The files that `run` brings together. Paths come from malloc(). */
#pragma once

/* The preload that was built or installed with this command, or NULL. */
char *find_preload(void);

/* Why the preload cannot serve the program that execvp() would start for `name`, or NULL. */
const char *program_obstacle(const char *name);
