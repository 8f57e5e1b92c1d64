/* The two bundles of rules in a status table's file. The process and the command both use these. */
#pragma once

#include "base/check.h"
#include "core/rules/bundle.h"
#include "core/status/format.h"

/* A copy of one of them. */
struct stamped_rules {
	struct bundle bundle;
	uint32_t stamp;
};

/* False if the part is empty, or is being written. Any contents are safe. */
MUST_CHECK bool stamped_rules_read(int fd, enum rules_part part, struct stamped_rules *copy);

/* Overwrites what was there. One writer at a time. False if the file has no room. */
MUST_CHECK bool stamped_rules_write(int fd, enum rules_part part, const struct stamped_rules *copy);
