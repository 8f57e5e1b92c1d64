/* Tries our calls in a child, which a filter may kill at no cost to the program. */
#pragma once

#include <stdbool.h>

#include "base/check.h"

struct verdict {
	unsigned forbidden; /* enum sandbox_need */
	const char *call;   /* the first that was forbidden, or NULL */
};

/* False if no child can be made for now. One thread at a time, inside a guard. */
MUST_CHECK bool trial_run(struct verdict *verdict);
