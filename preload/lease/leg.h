/* The leg: the kernel's TCP socket under a connection. None of these waits. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/io.h"

enum keepalive {
	KEEPALIVE_THEIRS, /* whatever the program has chosen */
	KEEPALIVE_SLOW,	  /* an idle leg stays known to firewalls, and a dead one is found */
	KEEPALIVE_FAST,	  /* leg_is_cut_off() tells within seconds */
};

#define KEEPALIVE_OPTION_COUNT 5

/* Options that we change for a while. The program's values are kept here meanwhile. */
struct leg_options {
	bool aborts;
	struct linger linger;
	enum keepalive keepalive;
	int keepalive_values[KEEPALIVE_OPTION_COUNT];
};

/* It lasts as long as the connection, whose locks guard what is not atomic. */
struct leg {
	int fd;
	bool connected_here;
	/* Offsets, as the kernel counts them. Calls that bypass the locks add to them. */
	_Atomic uint64_t sent, received;
	/* Another process may have moved bytes, so the kernel's offset is to be believed once. */
	bool sent_is_stale, received_is_stale;
	/* It was closed unseen, so the service thread could not stop watching it. */
	bool has_stray_watch;
	int error; /* one of our making, which the program is to get once */
	struct leg_options options;
	struct syn_secret *syn_secret; /* may be NULL */
};

/* What poll() reports now, but for an error that is only a stamp of ours. */
uint32_t leg_poll(const struct leg *leg, uint32_t events);

/* The program's bytes. These two count them. */
ssize_t leg_send(struct leg *leg, struct io *io, int flags);
ssize_t leg_recv(struct leg *leg, struct io *io, size_t limit, int flags);

/* Bytes that had been on the lane. leg_skip() drops up to `limit`, and returns how many. */
ssize_t leg_resend(struct leg *leg, const void *bytes, size_t size);
size_t leg_skip(struct leg *leg, size_t limit);

/* Takes the error of our making, and the kernel's with it, as a negative error number. */
int leg_take_error(struct leg *leg);

size_t leg_unread(int fd);
size_t leg_unacknowledged(int fd);
size_t leg_send_buffer(int fd);
bool leg_is_at_mark(int fd);

/* How many unread bytes it is sure to hold. */
size_t leg_sure_capacity(int fd);

/* Whether the kernel has seen just the bytes that we counted. If not, I/O is hidden from us. */
bool leg_has_sent(struct leg *leg);
bool leg_has_received(struct leg *leg, bool has_other_readers);

bool leg_is_established(int fd);

/* Whether the peer has sent a FIN, and has not acknowledged all that we sent. */
bool leg_was_ended_early(const struct leg *leg);

/* Whether keepalive probes go unanswered, as behind a firewall rule that drops them. */
bool leg_is_cut_off(int fd);

/* Whether segments are on their way, and have not timed out. */
bool leg_is_in_transit(int fd);

/* Whether the peer's kernel has answered in the last `period` nanoseconds. */
bool leg_has_answered(int fd, uint64_t period);

/* How many bytes an empty leg is sure to take from a writer whose reader is not reading. */
size_t leg_sure_room(int fd);

/* Sends what TCP_CORK or MSG_MORE holds back, since no later write on the leg will. */
void leg_push(int fd);

/* Sends a delayed acknowledgement, since no reply on the leg will carry it. */
void leg_acknowledge(int fd);

/* These bracket sends of `bytes` that the leg would refuse, as far as the kernel allows. */
struct leg_room {
	size_t send_buffer;
	int locks, notsent_lowat;
};

struct leg_room leg_make_room(int fd, size_t bytes);
void leg_restore_room(int fd, const struct leg_room *before);

/* Enlarges the receive buffer, if the kernel allows, so that `bytes` can arrive unread. */
void leg_take_in(int fd, size_t bytes);

/* The same, as the kernel's own tuning would: not once the program has set SO_RCVBUF. */
void leg_tune_receive_buffer(int fd, size_t bytes);

/* Resets the connection, and leaves the socket as one that has received a reset. */
void leg_reset(int fd);

/* While on, a close or the death of the process resets the connection. */
void leg_set_aborting(struct leg *leg, bool on);

/* Whether a close would reset the connection, by the program's own SO_LINGER. */
bool leg_would_abort(const struct leg *leg);

void leg_set_keepalive(struct leg *leg, enum keepalive keepalive);

/* These bracket a call of the program's that must meet its own values. */
struct leg_options leg_reveal_options(struct leg *leg);
void leg_cover_options(struct leg *leg, const struct leg_options *ours);
