/* What direct connections and listeners share. Call these inside a guard. */
#pragma once

#include "core/capture.h"
#include "core/rules/rules.h"
#include "core/status/table.h"
#include "rsocket/socket.h"

/* An rsocket's `context`. */
struct direct {
	const struct route *route;

	struct record *record; /* set before the connection can be used */
	struct tap tap;	       /* likewise */
	int tcp_fd;	       /* polled once it has fallen back; set before `fell_back` */
	_Atomic bool fell_back, is_replaced;

	/* For a connection that began on TCP (handshake.c). */
	void (*_Atomic handshake)(struct rsocket *rsocket); /* until it is first used */
	bool began_on_tcp, was_accepted;

	/* A listener's. None of the atomics publishes other data. */
	_Atomic bool gave_up_tcp;
	int backlog;
	_Atomic bool was_used;
	_Atomic uint64_t accepts;
	_Atomic pid_t tcp_taker;     /* this process, while one of its threads takes a TCP client */
	_Atomic uint64_t next_start; /* the earliest time to try listening again */
};

extern const struct endpoint_ops direct_connection_ops, direct_listener_ops;

static inline struct direct *direct_of(struct endpoint *endpoint)
{
	return rsocket_of(endpoint)->context;
}

/* Gives the rsocket its context and `ops`. False if there is no memory. */
bool direct_adopt(struct rsocket *rsocket, const struct route *route,
		  const struct endpoint_ops *ops);

/* An rsocket to stand behind the kernel's TCP socket `fd`, with a reference; or NULL. */
struct rsocket *direct_create(int fd, const struct route *route, const struct endpoint_ops *ops);

/* Binds the rsocket where the kernel's socket is bound, if it is. */
int direct_bind_alike(struct rsocket *rsocket, int fd);

/* Makes it an ordinary TCP socket again. */
void direct_fall_back(struct rsocket *rsocket, int fd, int error);

/* The program is about to use a connection: begins its handshake, if one is waiting. */
void direct_begin_handshake(struct endpoint *endpoint);
/* The same, and waits for its end, since a shutdown must go the way that the bytes would. */
void direct_finish_handshake(struct endpoint *endpoint);

/* While this holds, the kernel's socket answers for names and options. */
static inline bool direct_is_in_handshake(struct endpoint *endpoint)
{
	enum rsocket_state state = rsocket_of(endpoint)->state;

	return direct_of(endpoint)->began_on_tcp &&
	       (state == RSOCKET_IDLE || state == RSOCKET_CONNECTING);
}

void direct_open_record(struct rsocket *rsocket, const struct lane *lane);

/*
 * Has our thread watch for the command's orders, since calls on a direct connection do not. Call it
 * on a thread of the program's.
 */
void direct_watch_notices(void);

void direct_free(struct endpoint *endpoint);
