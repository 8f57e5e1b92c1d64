#include "core/next.h"

#include <stdbool.h>

#include "loader/lookup.h"

struct next_functions next_functions;

CALLED_BY_SANITIZERS void *next_definition(const char *name)
{
	return loader_find_after(loader_first_of_ours(), name);
}

/* The first to fill it wins, since a slower thread may have found libc's table changed. */
CALLED_BY_SANITIZERS __attribute__((cold)) void *next_fill(void *slot, const char *name)
{
	void *earlier = NULL, *found = next_definition(name);

	return __atomic_compare_exchange_n((void **)slot, &earlier, found, false, __ATOMIC_SEQ_CST,
					   __ATOMIC_SEQ_CST)
		       ? found
		       : earlier;
}

void next_resolve(void)
{
#define RESOLVE(name) next_fill(&next_functions.next_##name, #name);
	NEXT_FUNCTIONS(RESOLVE)
	UNDECLARED_FUNCTIONS(RESOLVE)
#undef RESOLVE
}
