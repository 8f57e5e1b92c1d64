/*
 * One descriptor for a connection over shared memory. It has two sockets: the program's placeholder
 * and our Unix socket. Folding notes the placeholder's settings, and puts the Unix socket under its
 * number. What the notes cannot express unfolds it for good: a duplicate, or a rare option.
 *
 * Only the r* calls fold, since under the preload the program also makes other calls on the number.
 */
#pragma once

#include "base/lock.h"
#include "rsocket/usual_options.h"

struct rsocket;

struct fold {
	/* Guards the rest, and keeps `fd` from being closed. Taken before the rsocket's locks. */
	struct lock lock;
	int fd; /* the program's only descriptor, or -1 if it must not fold */
	bool is_folded;
	int status_flags, descriptor_flags;
	struct usual_options options;
};

/* Folds if it may, and is connected over shared memory. */
void rsocket_fold(struct rsocket *rsocket);

/* Gives the program a placeholder again, for good. 0 or an error. */
MUST_CHECK int rsocket_unfold(struct rsocket *rsocket);

/*
 * The program's descriptor is about to close. With `goes_on`, calls are still blocked on it. Hold
 * the fold's lock and both of the rsocket's.
 */
void fold_let_go(struct rsocket *rsocket, bool goes_on);

/*
 * A socket that has the placeholder's options: `fd`, or a stand-in. Unless the result is an error,
 * the fold is locked until fold_return_placeholder().
 */
MUST_CHECK int fold_borrow_placeholder(struct rsocket *rsocket, int fd);
void fold_return_placeholder(struct rsocket *rsocket, int placeholder);

/* fcntl(), for getting and setting flags. */
int fold_control(struct rsocket *rsocket, int fd, int command, int value);

/* While a forked child held the Unix socket, the peer would not see its parent die. */
void fold_disown_in_child(struct rsocket *rsocket);
