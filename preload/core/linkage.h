/*
 * A loaded object reaches another's symbols through slots that the loader has filled. Filling them
 * again changes what it reaches, without our exporting a name that could collide with a program's.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/*
 * In each loaded object with `part` in its path, makes the slots for `symbol` that hold `from` hold
 * `to`. False if one could not be changed.
 */
bool linkage_refill(const char *part, const char *symbol, const void *from, const void *to);

struct linkage_change {
	const char *symbol;
	const void *from, *to;
	void *const *slot; /* optional: a pointer to it that no relocation names */
};

/*
 * Makes every use of each exported function, which is at `from`, reach `to`: also by lazy binding,
 * by dlsym(), and from objects that are loaded later. False if some may still not. Only data is
 * written, and a refusal leaves it as it was.
 */
bool linkage_redirect(const struct linkage_change *changes, size_t count);

/* Fills in `symbol` and `to` for each function that this library exports. Returns how many. */
size_t linkage_list_own(struct linkage_change *changes, size_t room);

/* Of the object that holds the address. Empty for the program itself, and for none. */
const char *linkage_path_of(const void *address);
