/* An rsocket's life: its creation, its job on the service thread, and its end. */
#include <sys/epoll.h>

#include "base/fork.h"
#include "base/guard.h"
#include "base/own_fd.h"
#include "base/pool.h"
#include "rsocket/internal.h"
#include "transport/shm/meeting.h"
#include "wait/descriptor.h"

/* How long a closed rsocket tries to deliver what it had sent, and how long exit waits for it. */
#define CLOSE_LIMIT (30 * SECOND)
#define EXIT_LIMIT (5 * SECOND)
#define TRIM_INTERVAL SECOND

static struct pool rsocket_pool = {.size = sizeof(struct rsocket)};

static struct {
	struct lock lock; /* guards `all`; an rsocket's locks are taken under it */
	struct list all;
	_Atomic bool was_used; /* spares other programs any system call at exit */
} registry;

void rsocket_publish(struct rsocket *rsocket)
{
	rsocket->changes++;
	rsocket_unlock(rsocket);
	endpoint_notify(&rsocket->endpoint);
}

void rsocket_notify(void *owner, enum lane_event event)
{
	struct rsocket *rsocket = owner;

	if (event == LANE_EVENT_TRIM) {
		service_post_at(&rsocket->trimmer, clock_after(TRIM_INTERVAL));
		return;
	}
	endpoint_notify(&rsocket->endpoint);
	if (event == LANE_EVENT_NEWS && rsocket->state == RSOCKET_CLOSED)
		service_post(&rsocket->job);
}

static void trim(struct job *job)
{
	struct rsocket *rsocket = container_of(job, struct rsocket, trimmer);

	lock_acquire(&rsocket->send_lock);
	struct lane *lane = rsocket->flow.lane;
	if (lane && lane->ops->trim && !lane->ops->trim(lane))
		service_post_at(job, clock_after(TRIM_INTERVAL));
	lock_release(&rsocket->send_lock);
}

int rsocket_hold_service(struct rsocket *rsocket)
{
	int error = 0;

	rsocket_lock(rsocket);
	if (rsocket->state == RSOCKET_CLOSED || rsocket->state == RSOCKET_INHERITED) {
		error = -EBADF;
	} else if (!rsocket->holds_service && !(error = service_hold())) {
		rsocket->holds_service = true;
		endpoint_get(&rsocket->endpoint);
	}
	rsocket_unlock(rsocket);
	return error;
}

static void leave_service(struct rsocket *rsocket)
{
	service_cancel(&rsocket->job);
	service_cancel(&rsocket->trimmer);
	service_release();
	endpoint_put(&rsocket->endpoint);
}

void rsocket_release_service(struct rsocket *rsocket)
{
	rsocket_lock(rsocket);
	bool stops = rsocket->holds_service && rsocket->state == RSOCKET_IDLE;
	rsocket->holds_service &= !stops;
	rsocket_unlock(rsocket);
	if (stops)
		leave_service(rsocket);
}

void rsocket_prepare_setup(struct rsocket *rsocket,
			   void (*done)(struct verbs_setup *setup, struct lane *lane, int error))
{
	lock_acquire(&rsocket->send_lock);
	rsocket->setup.verbs = (struct verbs_setup){.settings = rsocket->settings.sizes,
						    .timeout = clock_until(rsocket->setup.deadline),
						    .route = rsocket->route.iov_base,
						    .route_bytes = rsocket->route.iov_len,
						    .notify = rsocket_notify,
						    .owner = rsocket,
						    .done = done};
	if (!rsocket->setup.verbs.settings.traffic_class)
		rsocket->setup.verbs.settings.traffic_class = rsocket->options.traffic_class;
	lock_release(&rsocket->send_lock);

	uint32_t *buffer = &rsocket->setup.verbs.settings.recv_buffer;
	if (*buffer && *buffer < 2 * LOW_WATER_LIMIT)
		*buffer = 2 * LOW_WATER_LIMIT;
}

void rsocket_establish(struct rsocket *rsocket, struct lane *lane)
{
	service_post_at(&rsocket->job, FOREVER);
	rsocket_lock(rsocket);
	rsocket->flow.lane = lane;
	if (rsocket_is_on_verbs(rsocket))
		rsocket->settings.sizes = rsocket->setup.verbs.settings;
	lane->ops->keep_alive(lane, rsocket->options.keep_alive);
	if (rsocket->state == RSOCKET_CLOSED)
		rsocket_tell_closed(rsocket);
	else
		rsocket->state = RSOCKET_CONNECTED;
	rsocket->changes++;
	rsocket_unlock(rsocket);
}

void rsocket_close_unix(struct rsocket *rsocket)
{
	/* A handshake keeps the program's own TCP socket there, which must not be shut down. */
	if (rsocket->setup.handshake && rsocket->unix_fd >= 0) {
		service_unwatch(rsocket->unix_fd);
		own_fd_close(rsocket->unix_fd);
		rsocket->unix_fd = -1;
	}
	meeting_close(&rsocket->unix_fd);
}

void rsocket_release_transports(struct rsocket *rsocket)
{
	if (rsocket->setup.offered_lane)
		rsocket->setup.offered_lane->ops->destroy(rsocket->setup.offered_lane);
	rsocket->setup.offered_lane = NULL;
	rsocket_close_unix(rsocket);
	verbs_cancel(&rsocket->setup.verbs);
	verbs_id_close(&rsocket->id);
}

/* The Unix socket stays open until the end, since the program's threads use it too. */
static void attend_to_local_peer(struct rsocket *rsocket)
{
	bool lives = local_iomap_receive(rsocket);

	lock_acquire(&rsocket->send_lock);
	if (!lives) {
		service_unwatch(rsocket->unix_fd);
		rsocket->flow.lane->ops->abandon(rsocket->flow.lane);
	} else if (rsocket->iomap.write_is_pending && sys_poll_now(rsocket->unix_fd, POLLOUT)) {
		service_watch(rsocket->unix_fd, EPOLLIN, &rsocket->job);
		rsocket->iomap.write_is_pending = false;
		endpoint_notify(&rsocket->endpoint);
	}
	lock_release(&rsocket->send_lock);
}

/* Hold a lock. */
static bool is_delivering(struct rsocket *rsocket)
{
	struct lane *lane = rsocket->flow.lane;

	return lane && !(lane->ops->news(lane) & LANE_BROKEN) && !lane->ops->delivered(lane);
}

static void end(struct rsocket *rsocket)
{
	rsocket_lock(rsocket);
	struct lane *lane = rsocket->flow.lane;
	if (is_delivering(rsocket) && clock_until(rsocket->ending.deadline)) {
		service_post_at(&rsocket->job, rsocket->ending.deadline);
		rsocket_unlock(rsocket);
		return;
	}
	rsocket->flow.lane = NULL;
	rsocket->holds_service = false;
	rsocket_unlock(rsocket);

	if (lane)
		lane->ops->destroy(lane);
	rsocket_dismiss_clients(rsocket);
	rsocket_release_transports(rsocket);
	leave_service(rsocket);
}

static void run(struct job *job)
{
	struct rsocket *rsocket = container_of(job, struct rsocket, job);

	switch (atomic_load(&rsocket->state)) {
	case RSOCKET_LISTENING:
		rsocket_admit_clients(rsocket);
		break;
	case RSOCKET_CONNECTING:
		(rsocket->setup.handshake ? rsocket->setup.handshake
					  : rsocket_continue_connect)(rsocket);
		break;
	case RSOCKET_ARRIVING:
		rsocket_continue_arrival(rsocket);
		break;
	case RSOCKET_CONNECTED:
		if (!rsocket_is_on_verbs(rsocket))
			attend_to_local_peer(rsocket);
		break;
	case RSOCKET_CLOSED:
		end(rsocket);
		break;
	default:
		break;
	}
}

void rsocket_forget_fd(struct endpoint *endpoint, int fd)
{
	struct rsocket *rsocket = rsocket_of(endpoint);

	lock_acquire(&rsocket->single_fd.lock);
	rsocket_lock(rsocket);
	single_fd_let_go(rsocket, true);
	if (rsocket->fd == fd)
		rsocket->fd = descriptor_next(0, endpoint);
	rsocket_unlock(rsocket);
	lock_release(&rsocket->single_fd.lock);
}

void rsocket_close(struct endpoint *endpoint)
{
	struct rsocket *rsocket = rsocket_of(endpoint);

	lock_acquire(&rsocket->single_fd.lock);
	rsocket_lock(rsocket);
	if (rsocket->state == RSOCKET_CONNECTED)
		rsocket_tell_closed(rsocket);
	rsocket->state = RSOCKET_CLOSED;
	rsocket->ending.deadline = clock_after(CLOSE_LIMIT);
	single_fd_let_go(rsocket, false);
	rsocket->fd = -1;
	if (rsocket->holds_service)
		service_post(&rsocket->job);
	rsocket_unlock(rsocket);
	lock_release(&rsocket->single_fd.lock);
}

static void free_rsocket(struct endpoint *endpoint)
{
	struct rsocket *rsocket = rsocket_of(endpoint);

	lock_acquire(&registry.lock);
	list_remove(&rsocket->registered);
	lock_release(&registry.lock);
	local_iomap_clear(&rsocket->iomap);
	pages_give(rsocket->route.iov_base, rsocket->route.iov_len);
	pool_give(&rsocket_pool, rsocket);
}

const struct endpoint_ops rsocket_ops = {
	.kind = ENDPOINT_RSOCKET,
	.poll = rsocket_poll,
	.send = rsocket_send,
	.recv = rsocket_recv,
	.forget_fd = rsocket_forget_fd,
	.close = rsocket_close,
	.free = free_rsocket,
};

struct rsocket *rsocket_create(int fd, int family, const struct rsocket_settings *settings)
{
	struct rsocket *rsocket = pool_take(&rsocket_pool);

	if (!rsocket)
		return NULL;
	rsocket->family = family;
	rsocket->local = name_from_socket(&(union socket_name){{.sib_family = family}});
	rsocket->settings = *settings;
	rsocket->fd = fd;
	rsocket->unix_fd = -1;
	rsocket->job.run = run;
	rsocket->trimmer.run = trim;
	endpoint_init(&rsocket->endpoint, &rsocket_ops, true);
	rsocket->endpoint.spin = settings->spin;
	registry.was_used = true;
	lock_acquire(&registry.lock);
	list_append(&registry.all, &rsocket->registered);
	lock_release(&registry.lock);
	return rsocket;
}

void rsocket_discard(struct rsocket *rsocket)
{
	rsocket_close(&rsocket->endpoint);
	endpoint_put(&rsocket->endpoint);
}

int rsocket_install(struct rsocket *rsocket)
{
	int fd = rsocket->fd;
	int error = descriptor_install(fd, &rsocket->endpoint);

	if (!error) {
		endpoint_put(&rsocket->endpoint);
		return fd;
	}
	rsocket_discard(rsocket);
	sys_close(fd);
	return error;
}

int rsocket_open_placeholder(int family, int flags)
{
	return (int)sys_call(SYS_socket, family == AF_IB ? AF_INET : family, SOCK_STREAM | flags,
			     0);
}

/* Closes what is still open, for the peer. True if any of them has bytes on their way. */
static bool close_all(void)
{
	bool delivering = false;

	lock_acquire(&registry.lock);
	list_each(rsocket, &registry.all, struct rsocket, registered) {
		rsocket_lock(rsocket);
		if (rsocket->state == RSOCKET_CONNECTED && !rsocket->ending.exiting) {
			rsocket->ending.exiting = true;
			rsocket_tell_closed(rsocket);
		}
		if (rsocket->flow.lane)
			rsocket->flow.lane->ops->refresh(rsocket->flow.lane);
		delivering |= is_delivering(rsocket);
		rsocket_unlock(rsocket);
	}
	lock_release(&registry.lock);
	return delivering;
}

__attribute__((destructor)) void rsockets_finish(void)
{
	/* A handler that exits in the middle of an r* call may hold any of the locks. */
	if (!registry.was_used || guard.depth || fork_memory_is_borrowed())
		return;
	guard_enter();
	for (uint64_t deadline = clock_after(EXIT_LIMIT); close_all() && clock_until(deadline);)
		clock_sleep(MILLISECOND);
	guard_leave();
}

/* Lanes, ids and lists may be in the middle of a change: the child drops them unread. */
static void disown_in_child(void)
{
	list_each(rsocket, &registry.all, struct rsocket, registered) {
		/* The preload's listener has a kernel socket to serve, and may bind anew. */
		if (rsocket->listener.admits)
			rsocket->state = RSOCKET_IDLE;
		else if (rsocket->state != RSOCKET_IDLE || rsocket_is_bound(rsocket))
			rsocket->state = RSOCKET_INHERITED;
		single_fd_disown_in_child(rsocket);
		rsocket->send_lock = rsocket->recv_lock = (struct lock){0};
		rsocket->iomap = (struct rsocket_iomap){0};
		rsocket->listener.accepted = rsocket->listener.arriving = (struct list){0};
		rsocket->id = (struct verbs_id){0};
		rsocket->setup.verbs = (struct verbs_setup){0};
		rsocket->flow.lane = rsocket->setup.offered_lane = NULL;
		rsocket->unix_fd = -1;
		rsocket->holds_service = false;
	}
}

__attribute__((constructor)) static void register_fork_hooks(void)
{
	fork_register(FORK_RSOCKETS,
		      (struct fork_hooks){.lock = &registry.lock, .child = disown_in_child});
}
