/* The directory in which processes of different network namespaces meet. */
#pragma once

#include <stdbool.h>

#include "base/check.h"

#define DIRECTORY_VARIABLE "RSPRELOAD_DIR"
#define DIRECTORY_DEFAULT "/run/rspreload"

/*
 * Whether the variable names one, or else the default exists; an empty variable means none. Safe
 * on any thread, and makes a system call at most once a second.
 */
bool directory_is_in_use(void);

/* A descriptor of ours, or a negative error number. */
MUST_CHECK int directory_open(void);

/* Whether the file is a socket of ours that nobody holds any more. */
bool directory_entry_is_stale(int directory, const char *name);

/* Removes such files, as far as this user may. Its work is bounded, whatever is there. */
void directory_sweep(void);
