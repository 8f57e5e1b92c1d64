/*
 * Preloaded after ASan's runtime, to start it before any other library's constructor. Left to start
 * at the first malloc(), it may do so inside newlocale() and spoil libc's locale lock: every
 * program that links libpq then hangs.
 */
#include <stdlib.h>

__attribute__((constructor)) static void start_sanitizer(void)
{
	void *volatile first = malloc(1);

	free(first);
}
