/* A program under a seccomp filter that is unsafe for us gets this error for mprotect() here. */
#pragma once

#define MARK_ADDRESS 0x72737000
#define MARK_ERROR EDOTDOT
