/*
 * A stream is a TCP socket under `auto`: the kernel's socket, the leg, and for a while perhaps a
 * lane beside it. Call these inside a guard, with a reference and no lock.
 */
#pragma once

#include <stdbool.h>

#include "base/address.h"
#include "core/rules/rules.h"
#include "core/status/reason.h"
#include "wait/endpoint.h"

struct stream;

enum direction {
	SENDING,
	RECEIVING,
};

/* NULL for an endpoint of another kind, and for NULL. */
static inline struct stream *stream_of(struct endpoint *endpoint)
{
	return endpoint && endpoint->ops->kind == ENDPOINT_STREAM ? (struct stream *)endpoint
								  : NULL;
}

/* Starts to follow the new TCP socket `fd`. With a reference, or NULL: it then stays plain. */
struct endpoint *stream_create(int fd);

/* The same, for descriptor_replace(): no descriptor names it yet. */
struct endpoint *stream_prepare(int fd);

/* Whether it has not begun to connect, and nothing keeps it on TCP. */
bool stream_is_new(struct stream *stream);

/* It has been accepted, or has begun to connect. `route` may be NULL, and so may `local`. */
void stream_set_route(struct stream *stream, const struct route *route, bool connected_here,
		      const struct address *local, const struct address *peer);

/* This process is about to use it: after a fork, that may take it from another. */
void stream_use(struct stream *stream);

/*
 * A blind call goes straight to the kernel, outside any guard, and no switch happens under it.
 * begin is false if the stream is managed; otherwise it takes a reference, which end drops.
 */
bool stream_begin_blind_call(struct stream *stream, enum direction direction);
void stream_end_blind_call(struct stream *stream, enum direction direction, size_t bytes);

/* Keeps it on TCP for good, handing it back if need be. The first asks; the second waits too. */
void stream_request_pin(struct stream *stream, enum reason reason);
void stream_pin(struct stream *stream, enum reason reason);

/* Whether it was pinned for an option, which a listener passes on. */
bool stream_has_tcp_only_option(struct stream *stream);

/* False if `fd` is known to name another file, as it may in the child of vfork(). */
bool stream_may_be_behind(struct stream *stream, int fd);

bool stream_has_verbs_lane(struct stream *stream);
bool stream_has_lane(struct stream *stream);

/* Counts this process in or out of those that hold the socket, around an exec. */
void stream_set_held(struct stream *stream, bool held);

int stream_shutdown(struct stream *stream, int fd, int how);

/* What the lane changes in the kernel's answers to FIONREAD, SIOCOUTQ and SO_ERROR. */
size_t stream_unread(struct stream *stream, int fd);
size_t stream_unsent(struct stream *stream);
int stream_take_error(struct stream *stream);

/* As in the kernel, setting SO_RCVLOWAT is an edge: the bytes that are there may now be enough. */
void stream_note_low_water(struct stream *stream);

/* Brackets a call that gets or sets an option, so that it meets the program's own values. */
void stream_begin_option_call(struct stream *stream);
void stream_end_option_call(struct stream *stream);

/* Waits until the streams that were closed owe their peers nothing. */
void streams_await_closed(uint64_t deadline);

/* The process is ending: closes every stream, and waits likewise. */
void streams_finish(uint64_t deadline);
