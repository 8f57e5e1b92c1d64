/* Rules that are valid, and hardly what their writer meant. */
#pragma once

#include "command/rules.h"

/* The cause is NULL if there is nothing to warn of. */
struct mistake {
	const char *cause, *hint;
};

/* The first that the rule has in itself. */
struct mistake find_mistake(const struct rule *rule);

bool networks_overlap(const struct network *a, const struct network *b);
