#include "core/status/reason.h"

static const struct {
	const char *name, *text;
} reasons[] = {
#define WORDS(constant, name, text) {name, text},
	REASONS(WORDS)};

const char *reason_name(enum reason reason)
{
	return (unsigned)reason < REASON_COUNT ? reasons[reason].name : "unknown";
}

const char *reason_text(enum reason reason)
{
	return (unsigned)reason < REASON_COUNT ? reasons[reason].text
					       : "a reason that this version does not know";
}
