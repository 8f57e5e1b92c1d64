/*
 * Stream rsockets as endpoints, for the r* calls and for the preload's `direct` mode.
 *
 * The program's descriptor is a kernel TCP socket that carries nothing, but checks and keeps the
 * ordinary options. Binding, listening, connecting and ending run on the service thread. Call these
 * functions inside a guard, with a reference and no lock; `fd` is the program's descriptor. Errors
 * are negative numbers.
 */
#pragma once

#include "rsocket/common/settings.h"
#include "rsocket/fold.h"
#include "rsocket/local.h"
#include "wait/endpoint.h"

enum rsocket_state {
	RSOCKET_IDLE, /* new, bound, or after a connect that failed */
	RSOCKET_LISTENING,
	RSOCKET_CONNECTING,
	RSOCKET_ARRIVING, /* a listener is setting it up */
	RSOCKET_CONNECTED,
	RSOCKET_CLOSED,	   /* the service thread is ending it */
	RSOCKET_INHERITED, /* it belongs to the parent process */
};

/* What riomap() has mapped at either end of a shared-memory lane. */
struct local_iomap {
	struct lock lock; /* guards the lists, and reading from the Unix socket */
	struct list own, peers;
	_Atomic bool expects_writes;
};

struct rsocket {
	struct endpoint endpoint;

	/* Changing this group takes both locks, `recv_lock` first, so either is enough to read. */
	struct lock send_lock, recv_lock;
	_Atomic enum rsocket_state state;
	struct lane *lane;
	int family;
	union name local, peer;
	struct rsocket_settings settings;
	uint64_t keep_alive;   /* nanoseconds between probes, or 0 */
	uint8_t traffic_class; /* the socket's, which `settings` may override */
	void *route;	       /* RDMA_ROUTE, in pages */
	size_t route_bytes;
	bool tended; /* the service thread has a reference, and we have a hold on it */
	bool reads_ended, writes_ended, exiting, resets_on_close;
	uint64_t changes; /* of this group, for edge-triggered waiters */

	/* A listener's, guarded by `recv_lock`. */
	struct list accepted;
	uint64_t arrivals;
	size_t backlog;

	/* Each of these stands alone. */
	_Atomic int error;		/* of a connect, until it is reported */
	_Atomic bool owes_success;	/* a connect has not reported its end yet */
	_Atomic bool wrote_to_nobody;	/* after the peer had closed */
	_Atomic bool reset_is_reported; /* so now it reads as the end of the file */
	_Atomic bool listens_on_verbs;
	_Atomic bool lacked_room;
	_Atomic bool iowrite_pending; /* holds POLLOUT back */
	_Atomic uint64_t room_returns;

	struct local_iomap iomap;
	struct fold fold;

	/* The service thread's. */
	struct job job, trimmer;
	struct local_port port;
	bool bound;
	/* Holds the name, then shows that the peer lives; or -1. A fold changes it under all locks.
	 */
	int unix_fd;
	struct verbs_id id; /* holds the port */
	struct verbs_setup setup;
	struct lane *offered_lane;
	union name source; /* `local` as it was before the connect */
	bool has_met_peer, peer_is_local;
	uint64_t deadline;
	struct rsocket *listener; /* while it is arriving */
	struct list arriving;
	struct link queued; /* in the listener's `arriving`, then its `accepted` */

	struct link registered;

	/*
	 * For the preload; these run on the service thread. `settled` learns first how a connect
	 * has ended, with a lane or an error, and returns the error that the program is to see.
	 */
	int (*settled)(struct rsocket *rsocket, const struct lane *lane, int error);
	/* If set, it is the job of a connecting rsocket, until it calls rsocket_dial(). */
	void (*prelude)(struct rsocket *rsocket);
	bool (*admits)(const struct address *local, const struct address *peer);
	void *context;
};

extern const struct endpoint_ops rsocket_ops;

static inline struct rsocket *rsocket_of(struct endpoint *endpoint)
{
	return container_of(endpoint, struct rsocket, endpoint);
}

static inline void rsocket_lock(struct rsocket *rsocket)
{
	lock_acquire(&rsocket->recv_lock);
	lock_acquire(&rsocket->send_lock);
}

static inline void rsocket_unlock(struct rsocket *rsocket)
{
	lock_release(&rsocket->send_lock);
	lock_release(&rsocket->recv_lock);
}

/* Gives one reference, or NULL. One that never gets a descriptor ends with rsocket_discard(). */
struct rsocket *rsocket_create(int family, const struct rsocket_settings *settings);
void rsocket_discard(struct rsocket *rsocket);

/* Makes `fd` name it, taking over both. Returns `fd`, or an error after closing both. */
int rsocket_install(struct rsocket *rsocket, int fd);

/* Makes one that was inherited a new one, unbound. */
void rsocket_renew(struct rsocket *rsocket);

/* A new kernel socket to stand for an rsocket. `flags` are SOCK_NONBLOCK and SOCK_CLOEXEC. */
int rsocket_open_placeholder(int family, int flags);

int rsocket_bind(struct rsocket *rsocket, int fd, const struct sockaddr *address, socklen_t length);
int rsocket_listen(struct rsocket *rsocket, int fd, int backlog);

/* The next connection, with a reference, and a descriptor that the caller installs; or -EAGAIN. */
int rsocket_take_connection(struct rsocket *listener, int fd, int flags, struct rsocket **accepted);

/* Runs `take`, waiting for clients as accept() does. May give -ERESTART (wait/blocking.h). */
int rsocket_accept(struct rsocket *listener, int fd,
		   int (*take)(struct rsocket *listener, int fd, void *argument), void *argument);

/* 0 if it has begun, or has ended well. `settled` runs only after that result. */
int rsocket_begin_connect(struct rsocket *rsocket, int fd, const struct sockaddr *address,
			  socklen_t length);

/* Waits as connect() does; `first` says that this call began the attempt. May give -ERESTART. */
int rsocket_await_connect(struct rsocket *rsocket, int fd, bool first);

/* The two above, and connect()'s answers in every other state. */
int rsocket_connect(struct rsocket *rsocket, int fd, const struct sockaddr *address,
		    socklen_t length);

int rsocket_shutdown(struct rsocket *rsocket, int how);
int rsocket_name(struct rsocket *rsocket, bool of_peer, struct sockaddr *to, socklen_t *length);

int rsocket_set_option(struct rsocket *rsocket, int fd, int level, int name, const void *value,
		       socklen_t length);
int rsocket_get_option(struct rsocket *rsocket, int fd, int level, int name, void *value,
		       socklen_t *length);

/* Takes up the options that the kernel's socket keeps for us. */
void rsocket_load_options(struct rsocket *rsocket, int fd);

/* Bytes that wait to be read, and bytes that the peer is not known to have read. */
void rsocket_queued(struct rsocket *rsocket, int *input, int *output);

/* These three wait as a send does, and may give -ERESTART. */
int64_t rsocket_map(struct rsocket *rsocket, int fd, void *buffer, size_t size, bool remote,
		    int64_t offset);
int rsocket_unmap(struct rsocket *rsocket, int fd, void *buffer, size_t size);
ssize_t rsocket_write_mapped(struct rsocket *rsocket, int fd, const void *buffer, size_t size,
			     uint64_t offset, int flags);

/*
 * The process is about to end: closes every connection, and waits a bounded time until the peers
 * have what was sent. exit() does this by itself. Call it outside any guard.
 */
void rsockets_finish(void);
