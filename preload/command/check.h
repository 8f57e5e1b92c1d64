/* The parts of `rspreload check`. */
#pragma once

#include "command/rules.h"

/* Of the rule that is being checked. */
void warn_of_rule(const char *hint, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Warns of the first that the rule has in itself. */
void find_mistake(const struct rule *rule);

bool networks_overlap(const struct network *a, const struct network *b);

enum rivalry {
	MAY_SHADOW,   /* takes all that the rule would, on some of its ports */
	MAY_OVERRIDE, /* is no tcp rule, and takes some of what the rule would */
};

void index_rules(const struct rules *rules);

/* After that: a bit for each earlier rule that may be such a rival, and for `rule` as the end. */
const uint64_t *find_rivals(const struct rules *rules, const struct rule *rule, enum rivalry kind);

/* The next rule from `from` on whose bit is set. Bit 0 is for `first`. */
const struct rule *next_rival(const struct rule *first, const uint64_t *rivals,
			      const struct rule *from);
