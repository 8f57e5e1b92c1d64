#include "core/next.h"

#include <stdbool.h>

#include "loader/lookup.h"

struct next_functions next_functions;

CALLED_BY_SANITIZERS void *next_definition(const char *name)
{
	return loader_find_after(loader_first_of_ours(), name);
}

CALLED_BY_SANITIZERS void next_resolve(void)
{
	/* Later, libc's table may lead back to us. Threads that race here store the same values. */
	static _Atomic bool is_done;

	if (is_done)
		return;
#define RESOLVE(name) next_functions.next_##name = next_definition(#name);
	NEXT_FUNCTIONS(RESOLVE)
	UNDECLARED_FUNCTIONS(RESOLVE)
#undef RESOLVE
	is_done = true;
}
