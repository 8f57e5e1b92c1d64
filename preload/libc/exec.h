#pragma once

/* execveat(), which an older libc does not declare. */
int execveat_of_program(int directory, const char *path, char *const argv[], char *const envp[],
			int flags);
