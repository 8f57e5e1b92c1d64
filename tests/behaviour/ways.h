/* The ways in which a program can do with a socket what a lane cannot follow. */
#pragma once

#include <stdbool.h>

#include "errand.h"

enum outcome {
	HANDED_BACK,
	UNDISTURBED, /* the lane must go on carrying everything */
	EITHER,
};

/* `take` sees to it that the errand is run, and returns an exit status unless it execs. */
struct way {
	const char *name;
	int (*take)(struct errand *errand);
	enum outcome outcome;
	bool reads_first; /* it needs unread bytes, and reads some before the errand */
};

#define WAY(function, outcome)                                                                     \
	{                                                                                          \
#function, function, outcome, false                                                \
	}

/* Each ends with an empty entry. */
extern const struct way ways_of_forking[], ways_of_executing[], ways_within_a_process[];
