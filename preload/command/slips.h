/* Rules that are valid, and hardly what their writer meant. */
#pragma once

#include "core/rules/reader.h"

/* The first slip in the rule, from malloc(), and its hint; or NULL. */
char *find_slip(const struct rule *rule, const char **hint);
