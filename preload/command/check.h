/* The parts of `rspreload check`. */
#pragma once

#include "command/rules.h"

/* Of the rule that is being checked. */
void warn_of_rule(const char *hint, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Warns of the first that the rule has in itself. */
void find_mistake(const struct rule *rule);

bool networks_overlap(const struct network *a, const struct network *b);
