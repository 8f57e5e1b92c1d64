/*
 * A stream is a TCP socket under `auto`: the kernel's socket, the leg, and now and then a lease on
 * a lane beside it. Call these inside a guard, with a reference and no lock.
 */
#pragma once

#include <stdbool.h>

#include "base/address.h"
#include "base/check.h"
#include "core/capture.h"
#include "core/rules/rules.h"
#include "core/status/option.h"
#include "core/status/reason.h"
#include "lease/leg.h"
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
MUST_CHECK struct endpoint *stream_create(int fd);

/* The same, for descriptor_replace(): no descriptor names it yet. */
MUST_CHECK struct endpoint *stream_prepare(int fd);

struct syn_secret *stream_syn_secret(struct stream *stream);

/* Whether it has not begun to connect, and nothing keeps it on TCP. */
bool stream_is_new(struct stream *stream);

/* It has been accepted, or has begun to connect. `route` may be NULL, and so may `local`. */
void stream_set_route(struct stream *stream, const struct route *route, bool connected_here,
		      const struct address *local, const struct address *peer);

/* Fits it to the rules that are in force now, and to `rspreload off`. It waits for nothing. */
void stream_heed_orders(struct stream *stream);

/*
 * These bracket connect(AF_UNSPEC). The second puts a new stream behind the socket's descriptors.
 */
void stream_prepare_dissolving(struct stream *stream);
void stream_start_over(struct stream *stream, int fd);

/*
 * A plain call goes straight to the kernel, outside any guard, and no switch happens under it.
 * begin is false if the stream has to carry the call; otherwise end drops the caller's reference.
 */
MUST_CHECK bool stream_begin_plain_call(struct stream *stream, enum direction direction);
void stream_end_plain_call(struct stream *stream, enum direction direction, size_t bytes);

/* Before that end, during a capture. */
struct tap *stream_tap(struct stream *stream);

/* For how long a stream is to stay on TCP. */
enum release_term {
	FOR_GOOD,
	WHILE_OTHERS_HOLD, /* a process that is being started now, or any of its own */
	WHILE_FORK_HOLDS,  /* the same for the fork() that is under way */
	UNTIL_RESUMED,	   /* by NO_LONGER, for the same reason */
	NO_LONGER,
	UNTIL_IT_PAIRS, /* the lane itself is given up */
	AS_ASKED_BEFORE,
};

enum release_wait {
	AWAIT_NOTHING,
	AWAIT_LEAVING, /* until the lease has gone, if that takes no stopped writer's bytes from us
			*/
	AWAIT_HAND_OVER, /* until the socket is fit for a holder that cannot see the lane */
	AWAIT_NO_LEASE,	 /* until the lease has gone in any case */
	AWAIT_NO_DEVICE, /* the same, but a stopped writer's bytes may stay, in plain memory */
};

void stream_release(struct stream *stream, enum release_term term, enum release_wait wait,
		    enum reason reason);

/* For good, with the wait that the reason calls for. */
void stream_pin(struct stream *stream, enum reason reason);

enum stream_choice {
	STREAMS_ALL,
	STREAMS_WITH_LANES, /* or pairing */
	STREAMS_ON_VERBS,
	STREAMS_DROPPING_LANES,
	STREAMS_INHERITED, /* by a new program */
};

/* Enters its own guard. */
void streams_release(enum stream_choice choice, enum release_term term, enum release_wait wait,
		     enum reason reason);

/* The first option that it was pinned for, which a listener passes on. Note it before pinning. */
void stream_note_tcp_only_option(struct stream *stream, enum tcp_only_option option);
enum tcp_only_option stream_tcp_only_option(struct stream *stream);

/* A spawn may give it to the child whatever FD_CLOEXEC says, once a file action has named it. */
void stream_note_spawn_action(struct stream *stream);

/* Its events have been set in an epoll set that other holders may share. */
void stream_note_shared_edit(struct stream *stream);

/* False if `fd` is known to name another file, as it may in the child of vfork(). */
bool stream_may_be_behind(struct stream *stream, int fd);

/* Or is pairing. */
bool stream_has_lane(struct stream *stream);

MUST_CHECK int stream_shutdown(struct stream *stream, int fd, int how);

/* What the lane changes in the kernel's answers to FIONREAD, SIOCOUTQ and SO_ERROR. */
size_t stream_unread(struct stream *stream, int fd);
size_t stream_unsent(struct stream *stream);
MUST_CHECK int stream_take_error(struct stream *stream);

/*
 * After a recvmsg() that we carried: adds TCP_INQ's control message, in `room` bytes, if it is on.
 */
void stream_add_hint(struct stream *stream, int fd, struct msghdr *message, size_t room);
void stream_load_hint_wish(struct stream *stream, int fd);

/* Makes the times in TCP_INFO's answer count the lane's traffic too. */
void stream_correct_info(struct stream *stream, void *info, socklen_t length);

void stream_note_class(struct stream *stream);

/* endpoint_load_settings(), in step with the start of a lease. */
void stream_load_settings(struct stream *stream, int fd);

/* Brackets a call that gets or sets an option, so that it meets the program's own values. */
struct option_call {
	bool resizes; /* it sets SO_SNDBUF */
	struct leg_options ours;
};

void stream_begin_option_call(struct stream *stream, struct option_call *call);
void stream_end_option_call(struct stream *stream, const struct option_call *call);

/* Waits until the streams that were closed owe their peers nothing. */
void streams_await_closed(uint64_t deadline);

/* After a port has been refused: waits for those streams, whose legs may have it. False if none. */
bool streams_free_ports(void);

/* The process is ending: closes every stream, and waits likewise. */
void streams_finish(uint64_t deadline);

/* Before RLIMIT_NOFILE is set: a number past that limit would be of no use to close(). */
void streams_prepare_for_descriptor_limit(size_t limit);
