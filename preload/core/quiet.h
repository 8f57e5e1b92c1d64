/* Libraries that we load must not print on the program's standard error. */
#pragma once

/*
 * Gives each loaded library with `name` in its path a `stderr` of its own, whose lines go to our
 * log. Nothing changes for the program, or for any other library.
 */
void quiet_libraries(const char *name);
