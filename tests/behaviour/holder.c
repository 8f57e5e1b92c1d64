/* The program that a socket is left to. Its argument is an errand. */
#include <stdlib.h>

#include "errand.h"

int main(int count, char **arguments)
{
	if (count != 2)
		return EXIT_FAILURE;
	struct errand errand = errand_from_text(arguments[1]);
	return errand_run(&errand, &through_libc);
}
