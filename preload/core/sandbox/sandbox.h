/*
 * What a seccomp filter that the process inherited lets us do. A filter may kill for any call that
 * the program itself never makes, and the kernel shows it to nobody. So before a descriptor is
 * followed, a short-lived child tries each call of ours: the trial. Without a filter there is none.
 *
 * The trial needs a few calls itself. A filter that forbids those can only be known by seeing it
 * installed, and it then gets a mark (mark.c), which later programs inherit with it.
 */
#pragma once

#include <stdbool.h>

#include "base/check.h"

/* Sets of calls. calls.c says which belong to each. */
enum sandbox_need {
	NEED_BASICS = 1, /* following sockets, waiting, our thread, and what all lanes use */
	NEED_STATUS = 2,
	NEED_SHM = 4,
	NEED_VERBS = 8,
	NEED_DIRECTORY = 16, /* meeting in the shared directory */
	NEED_ALL = 31,
};

/* Runs the trial, if it is due. False if that cannot be done just now. Keeps errno. */
MUST_CHECK bool sandbox_examine(void);

/* Whether all of `needs` are safe, once a socket is followed. It makes no call. */
bool sandbox_allows(unsigned needs);

/* The name of the first call that was found forbidden, or NULL. */
const char *sandbox_forbidden_call(void);

/* The program installs a filter of its own, so the trial's verdict no longer holds. */
void sandbox_forbid_all(void);

/* Marks that filter first, if need be. `number` is the call that installs it. */
struct sock_fprog;
void sandbox_mark_if_needed(long number, const struct sock_fprog *filter);
