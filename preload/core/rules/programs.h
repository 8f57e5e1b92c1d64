/* The value of program=: globs with commas between them. */
#pragma once

#include <stdbool.h>

/* Cuts the first glob off `*list`, as strsep() does, without the blanks around it. */
char *program_glob_next(char **list);

/* What shows that `glob` was meant as something else, or NULL. */
const char *program_glob_flaw(const char *glob);
