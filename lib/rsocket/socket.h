/*
 * Stream rsockets as endpoints, for the r* calls and for the preload's `direct` mode.
 *
 * The program's descriptor is a placeholder: a kernel TCP socket that carries nothing, but checks
 * and keeps the ordinary options. Binding, listening, connecting and ending run on the service
 * thread. Call these functions inside a guard, with a reference and no lock; `fd` is the descriptor
 * that the program passed. Errors are negative numbers.
 */
#pragma once

#include "rsocket/common/settings.h"
#include "rsocket/flow.h"
#include "rsocket/local.h"
#include "rsocket/single_fd.h"

enum rsocket_state {
	RSOCKET_IDLE, /* new, bound, or after a connect that failed */
	RSOCKET_LISTENING,
	RSOCKET_CONNECTING,
	RSOCKET_ARRIVING, /* a listener is setting it up */
	RSOCKET_CONNECTED,
	RSOCKET_CLOSED,	   /* the service thread is ending it */
	RSOCKET_INHERITED, /* it belongs to the parent process */
};

/* Our copy of those of the placeholder's options that we act on. */
struct rsocket_options {
	uint64_t keep_alive;   /* nanoseconds between probes, or 0 */
	uint8_t traffic_class; /* the settings' own comes first */
	bool resets_on_close, v6_only, reuses_address;
};

/* How far a connection has ended. A change takes both locks, unless the member is atomic. */
struct rsocket_ending {
	bool reads_ended, writes_ended, exiting;
	uint64_t deadline;		/* for delivery, once it is closed */
	_Atomic bool wrote_to_nobody;	/* after the peer had closed */
	_Atomic bool reset_is_reported; /* so now it reads as the end of the file */
};

/* What riomap() has mapped. A verbs lane keeps its own lists. */
struct rsocket_iomap {
	struct lock lock; /* guards the lists, and reading from the Unix socket */
	struct list own, peers;
	_Atomic bool expects_writes;
	_Atomic bool write_is_pending; /* holds POLLOUT back */
};

struct rsocket_listener {
	struct list arriving; /* the service thread's */
	struct list accepted; /* under `recv_lock` */
	_Atomic size_t backlog;
	_Atomic bool is_on_verbs;
	/* For the preload: whether a client may come. It runs on the service thread. */
	bool (*admits)(const struct address *local, const struct address *peer);
};

/* A connection in the making, at either end. The service thread's, but for what is atomic. */
struct rsocket_setup {
	uint64_t deadline;
	struct verbs_setup verbs;
	struct lane *offered_lane;
	struct name source; /* `local` as it was before the connect */
	bool peer_is_local;
	_Atomic int error;	   /* of a connect, until it is reported */
	_Atomic bool owes_success; /* a connect has not reported its end yet */
	struct rsocket *listener;  /* while it is arriving */
	struct link queued;	   /* in the listener's `arriving`, then its `accepted` */

	/* For the preload: hears how a connect ended, before the program, and returns its error. */
	int (*ended)(struct rsocket *rsocket, const struct lane *lane, int error);
	/* For the preload: runs instead of the connect's job, until it calls rsocket_dial(). */
	void (*handshake)(struct rsocket *rsocket);
};

struct rsocket {
	struct endpoint endpoint;
	int family;
	void *context; /* the preload's */
	struct link registered;

	/* Changing this group takes both locks, `recv_lock` first, so either is enough to read. */
	struct lock send_lock, recv_lock;
	_Atomic enum rsocket_state state;
	uint64_t changes; /* for edge-triggered waiters */
	_Atomic int fd;	  /* one of the program's descriptors, or -1 */
	struct name local, peer;
	struct rsocket_settings settings;
	struct rsocket_options options;
	struct iovec route; /* RDMA_ROUTE, in pages */
	bool holds_service; /* it keeps that thread running, which has a reference to it */
	struct flow flow;

	struct rsocket_ending ending;
	struct rsocket_iomap iomap;
	struct rsocket_listener listener;
	struct rsocket_setup setup;
	struct single_fd single_fd;

	/* The service thread's. */
	struct job job, trimmer;
	struct local_port port;
	struct verbs_id id; /* holds the port in the connection manager */
	/* Holds the port's local name, then shows that the peer lives; or -1. See single_fd.h. */
	int unix_fd;
};

extern const struct endpoint_ops rsocket_ops;

/* Its members, which `direct` wraps in operations of its own. */
ssize_t rsocket_send(struct endpoint *endpoint, struct io *io, int flags);
ssize_t rsocket_recv(struct endpoint *endpoint, struct io *io, int flags);
void rsocket_poll(struct endpoint *endpoint, uint32_t wanted, bool arm, struct readiness *ready);
void rsocket_forget_fd(struct endpoint *endpoint, int fd);
void rsocket_close(struct endpoint *endpoint);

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

/* Gives one reference, or NULL. One that is never installed ends with rsocket_discard(). */
struct rsocket *rsocket_create(int fd, int family, const struct rsocket_settings *settings);

/* Both take the reference. The first returns the descriptor, or closes it and gives an error. */
int rsocket_install(struct rsocket *rsocket);
void rsocket_discard(struct rsocket *rsocket);

/* A new placeholder. `flags` are SOCK_NONBLOCK and SOCK_CLOEXEC. */
int rsocket_open_placeholder(int family, int flags);

int rsocket_bind(struct rsocket *rsocket, struct name name);
int rsocket_listen(struct rsocket *rsocket, int backlog);

/* The arguments of accept4(), and its result: a connection that the caller installs. */
struct accept_call {
	struct sockaddr *from;
	socklen_t *length;
	int flags;
	struct rsocket *accepted;
};

/* -EAGAIN if no client waits. */
int rsocket_take_connection(struct rsocket *listener, int fd, struct accept_call *call);

/* 0 if it has begun, or has ended well. `setup.ended` runs only after that result. */
int rsocket_begin_connect(struct rsocket *rsocket, struct name peer);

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

/* Takes up the options that the placeholder keeps for us. */
void rsocket_load_options(struct rsocket *rsocket, int fd);

/* What FIONREAD gives. */
int rsocket_unread(struct rsocket *rsocket);

/*
 * The process is about to end: closes every connection, and waits a bounded time until the peers
 * have what was sent. exit() does this by itself. Call it outside any guard.
 */
void rsockets_finish(void);
