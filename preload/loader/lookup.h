/*
 * Finds functions by reading the dynamic linker's own tables. Unlike dlsym(), this exists under
 * every libc, allocates nothing, takes no lock, and may run in a signal handler.
 */
#pragma once

#include <link.h>
#include <stdbool.h>

/* The soname of what users load. */
#define LOADER_NAME "librspreload.so"

/* The first loaded object that is called LOADER_NAME, or that holds this code. May be NULL. */
const struct link_map *loader_first_of_ours(void);

/* The object that holds this code. */
const struct link_map *loader_self(void);

/* The default version of a function in one object, or NULL. */
void *loader_find_in(const struct link_map *object, const char *name);

/* The same in the objects that were loaded after `object`, but for copies of ours. */
void *loader_find_after(const struct link_map *object, const char *name);

bool loader_is_musl(void);

bool loader_names_equal(const char *a, const char *b);
