/* Getting out of the program's way: handing lanes back in bulk. Each enters its own guard. */
#pragma once

#include "status/reason.h"

/* Streams whose descriptors an exec would leave open. */
void release_inherited(void);

/* Every stream that has a lane in this process. */
void release_lanes(enum reason reason);

/* Those on verbs, since the kernel ties a device's descriptors to the credentials that opened them.
 */
void release_verbs_lanes(void);

/* Every lane, and then our thread and its descriptors. Later connections may get lanes again. */
void release_everything(enum reason reason);

/* The same, and from now on every call goes straight to the kernel. */
void release_for_good(enum reason reason);
