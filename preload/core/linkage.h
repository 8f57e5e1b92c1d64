/*
 * A loaded object reaches another's symbols through slots that the loader has filled. Filling them
 * again changes what it reaches, without our exporting a name that could collide with a program's.
 */
#pragma once

#include <stdbool.h>

#include "base/check.h"

/*
 * In each loaded object with `part` in its path, makes the slots for `symbol` that hold `from` hold
 * `to`. False if one could not be changed.
 */
bool linkage_refill(const char *part, const char *symbol, const void *from, const void *to);

/*
 * Makes every use of the exported function `symbol`, which is at `from`, reach `to`: also by lazy
 * binding, by dlsym(), and from objects that are loaded later. False if some may still not.
 */
MUST_CHECK bool linkage_redirect(const char *symbol, const void *from, const void *to);
