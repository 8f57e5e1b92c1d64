/* Rules that are valid, and hardly what their writer meant. */
#pragma once

#include "core/rules/reader.h"

/* The first mistake in the rule, from malloc(), and its hint; or NULL. */
char *find_mistake(const struct rule *rule, const char **hint);

bool networks_overlap(const struct network *a, const struct network *b);
