#include "base/check.h"

#include <stdlib.h>

#include "base/log.h"

void invariant_failed(const char *file, int line, const char *condition)
{
	log_line("%s:%d: this does not hold: %s", file, line, condition);
	abort();
}
