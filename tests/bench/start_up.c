/*
 * Usage: start_up COUNT [VARIABLE=VALUE...]
 * Runs /bin/true that many times with just those variables, and prints the seconds that it took.
 */
#include <spawn.h>
#include <stdio.h>
#include <sys/wait.h>

#include "common.h"

int main(int argc, char **argv)
{
	char *command[] = {"/bin/true", NULL};
	double start = seconds_now();

	for (int left = argc > 1 ? number_from(argv[1]) : 0; left; left--) {
		pid_t child;
		int status;

		if (posix_spawn(&child, command[0], NULL, NULL, command, argv + 2) ||
		    waitpid(child, &status, 0) != child || status)
			errx(EXIT_FAILURE, "%s failed", command[0]);
	}
	printf("%f\n", seconds_now() - start);
	return EXIT_SUCCESS;
}
