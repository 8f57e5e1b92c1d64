/*
 * One descriptor for a connection over shared memory, which has two sockets: the program's
 * placeholder and our Unix socket. We save the placeholder's settings, and put the Unix socket
 * under its number. What cannot be saved brings the placeholder back for good: a duplicate, or a
 * rare option.
 *
 * Only the r* calls allow it, since under the preload the program makes other calls on the number.
 */
#pragma once

#include "base/lock.h"
#include "rsocket/usual_options.h"

struct rsocket;

struct single_fd {
	/* Guards the rest, and keeps the program's descriptor open. Taken before the rsocket's. */
	struct lock lock;
	bool is_allowed, is_in_force;
	int status_flags, descriptor_flags;
	struct usual_options options;
};

/* Does nothing unless it is allowed, and the connection is over shared memory. */
void single_fd_begin(struct rsocket *rsocket);

/* Gives the program a placeholder again, for good. 0 or an error. */
MUST_CHECK int single_fd_end(struct rsocket *rsocket);

/*
 * The program's descriptor is about to close. With `goes_on`, calls are still blocked on it. Hold
 * this lock and both of the rsocket's.
 */
void single_fd_let_go(struct rsocket *rsocket, bool goes_on);

/*
 * A placeholder with the program's options: `fd`, or one made for the call. Unless the result is an
 * error, the lock is held until single_fd_return_placeholder().
 */
MUST_CHECK int single_fd_borrow_placeholder(struct rsocket *rsocket, int fd);
void single_fd_return_placeholder(struct rsocket *rsocket, int placeholder);

/* fcntl(), for getting and setting flags. */
int single_fd_control(struct rsocket *rsocket, int fd, int command, int value);

/* While a forked child held the Unix socket, the peer would not see its parent die. */
void single_fd_disown_in_child(struct rsocket *rsocket);
