#pragma once

#include <stdbool.h>
#include <stdint.h>

/*
 * Prepares for a process that is made with these CLONE_ flags, and without libc's fork handlers.
 * If true, both processes must call fork_finish() next.
 */
bool clone_prepare(uint64_t flags);
