/* What the files of wrappers need of each other. */
#pragma once

#include "core/next.h"
#include "core/process.h"
#include "libc/release.h"
#include "libc/signals.h"
#include "stream/lookup.h"

/*
 * Before a TCP socket is followed, or a library is loaded: points at us the calls that are bound
 * straight to libc. False if another library has to see the program's reads and writes, and so no
 * socket may be followed.
 */
bool binding_prepare(void);

/*
 * Prepares for a process that is made with these CLONE_ flags, and without libc's fork handlers.
 * If true, both processes must call fork_finish() next.
 */
bool clone_prepare(uint64_t flags);

/* Before a system call that may change rights or limits. It ignores other numbers. */
void privileges_prepare(long number, const long *arguments);

/* Call just before libc closes `fd` out of our sight. Keeps errno. */
void forget_descriptor(int fd);

/* The program has changed O_NONBLOCK or a timeout. Call it in a guard. */
void options_changed(struct endpoint *endpoint, int fd);

/* Arranges for lanes to be finished at exit(). Call it from the constructor. */
void exit_watch(void);

/* A socket is now followed: its lane must not keep alive a process whose threads have all ended. */
void exit_mind_last_thread(void);

/* Starts our thread if the program has sockets, and keeps it for as long as the main thread. */
void exit_keep_our_thread(void);

/* The exit system call, which ends one thread. */
_Noreturn void exit_this_thread(int status);

/* The wrappers of functions that an older libc does not declare. */
int pidfd_getfd_of_program(int process, int fd, unsigned flags);
int close_range_of_program(unsigned first, unsigned last, int flags);
int execveat_of_program(int directory, const char *path, char *const argv[], char *const envp[],
			int flags);
