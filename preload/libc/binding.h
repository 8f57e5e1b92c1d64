#pragma once

#include <stdbool.h>

/*
 * Before a TCP socket is followed, or a library is loaded: points at us the calls that are bound
 * straight to libc. False if another library has to see the program's reads and writes, and so no
 * socket may be followed.
 */
bool binding_prepare(void);
