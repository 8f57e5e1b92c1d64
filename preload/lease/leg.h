/* The TCP socket under a stream. None of these waits. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/io.h"

ssize_t leg_send(int fd, struct io *io, int flags);
ssize_t leg_recv(int fd, struct io *io, size_t limit, int flags);

size_t leg_unread(int fd);
size_t leg_unacknowledged(int fd);
size_t leg_send_buffer(int fd);

/* How many unread bytes it is sure to hold. */
size_t leg_sure_capacity(int fd);

/* Whether the kernel has seen just the bytes that we counted. If not, I/O is hidden from us. */
bool leg_has_sent(int fd, uint64_t bytes, bool connected_here);
bool leg_has_received(int fd, uint64_t bytes);

bool leg_is_established(int fd);

/* Sends what TCP_CORK or MSG_MORE holds back, since no later write on the leg will. */
void leg_push(int fd);

/* Enlarges the send buffer, if the kernel allows, to take `bytes` more. */
void leg_make_room(int fd, size_t bytes);

/* Enlarges the receive buffer, if the kernel allows, so that `bytes` can arrive unread. */
void leg_take_in(int fd, size_t bytes);

/* Resets the connection, and leaves the socket as one that has received a reset. */
void leg_reset(int fd);

/* Makes the next close an orderly one, whatever is unread and whatever SO_LINGER says. */
void leg_prevent_reset(int fd);

/* Options that we change for a while. The program's values are kept here meanwhile. */
struct leg_options {
	bool aborts, keeps_alive;
	bool aborted; /* before leg_reveal_options() */
	struct linger linger;
	int keepalive_idle;
};

/* While on, a close or the death of the process resets the connection. */
void leg_set_aborting(int fd, struct leg_options *options, bool on);

/* While on, an idle leg stays known to firewalls, and a dead one is found. */
void leg_set_keepalive(int fd, struct leg_options *options, bool on);

/* These bracket a call of the program's that must meet its own values. */
void leg_reveal_options(int fd, struct leg_options *options);
void leg_cover_options(int fd, struct leg_options *options, bool keeps_alive);
