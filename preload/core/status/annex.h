/* The two bundles of rules in a ledger's file. The process and the command both use these. */
#pragma once

#include "base/check.h"
#include "core/rules/bundle.h"
#include "core/status/ledger_format.h"

/* A copy of one of them, in pages of its own: no malloc() is needed. */
struct annex_copy {
	struct bundle bundle;
	uint32_t stamp;
};

/* False if the part is empty, or is being written. Any contents are safe. */
MUST_CHECK bool annex_read(int fd, enum annex_part part, struct annex_copy *copy);

/* Overwrites what was there. One writer at a time. False if the file has no room. */
MUST_CHECK bool annex_write(int fd, enum annex_part part, const struct annex_copy *copy);

/* Wipes the copy, which may be zeroed. */
void annex_release(struct annex_copy *copy);
