/* Getting out of the program's way: leaving lanes in bulk. Each enters its own guard. */
#pragma once

#include <sched.h>

#include "core/status/reason.h"

/* From a new one of these, a process cannot reach its peers or see the other holders. */
#define NAMESPACES_THAT_PART (CLONE_NEWNET | CLONE_NEWPID)

/* Streams that a new program would inherit, until it has let go of them. */
void release_for_spawn(void);

/* The same, and every other lease too, until the exec has failed. */
void release_for_exec(void);
void release_undo_exec(void);

/* Every lane of this process. Its streams may pair again. */
void release_lanes(enum reason reason);

/* Every stream, even if it has no lane yet. */
void release_streams(enum reason reason);

/* Those on verbs: the kernel ties a device's descriptors to the credentials that opened them. */
void release_verbs_lanes(void);

/* Every lane, and then our thread and its descriptors. Later connections may get lanes again. */
void release_everything(enum reason reason);

/* The same, and no connection gets a lane any more. */
void release_for_good(enum reason reason);

/* The same, and plain sockets are not even counted: each call goes straight to the kernel. */
void release_and_forget(enum reason reason);
