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
	struct lane *lane = rsocket->lane;
	if (lane && lane->ops->trim && !lane->ops->trim(lane))
		service_post_at(job, clock_after(TRIM_INTERVAL));
	lock_release(&rsocket->send_lock);
}

int rsocket_tend(struct rsocket *rsocket)
{
	int error = 0;

	rsocket_lock(rsocket);
	if (rsocket->state == RSOCKET_CLOSED || rsocket->state == RSOCKET_INHERITED) {
		error = -EBADF;
	} else if (!rsocket->tended && !(error = service_hold())) {
		rsocket->tended = true;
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

void rsocket_stop_tending(struct rsocket *rsocket)
{
	rsocket_lock(rsocket);
	bool stops = rsocket->tended && rsocket->state == RSOCKET_IDLE;
	rsocket->tended &= !stops;
	rsocket_unlock(rsocket);
	if (stops)
		leave_service(rsocket);
}

void rsocket_prepare_setup(struct rsocket *rsocket,
			   void (*done)(struct verbs_setup *setup, struct lane *lane, int error))
{
	lock_acquire(&rsocket->send_lock);
	rsocket->setup = (struct verbs_setup){.settings = rsocket->settings.sizes,
					      .timeout = clock_until(rsocket->deadline),
					      .route = rsocket->route,
					      .route_bytes = rsocket->route_bytes,
					      .notify = rsocket_notify,
					      .owner = rsocket,
					      .done = done};
	if (!rsocket->setup.settings.traffic_class)
		rsocket->setup.settings.traffic_class = rsocket->traffic_class;
	lock_release(&rsocket->send_lock);

	uint32_t *buffer = &rsocket->setup.settings.recv_buffer;
	if (*buffer && *buffer < 2 * LOW_WATER_LIMIT)
		*buffer = 2 * LOW_WATER_LIMIT;
}

void rsocket_establish(struct rsocket *rsocket, struct lane *lane, const union name *local,
		       const union name *peer)
{
	service_post_at(&rsocket->job, FOREVER);
	rsocket_lock(rsocket);
	rsocket->lane = lane;
	rsocket->local = *local;
	rsocket->peer = *peer;
	if (lane->ops->transport == LANE_VERBS) {
		rsocket->settings.sizes = rsocket->setup.settings;
		verbs_lane_keep_alive(lane, rsocket->keep_alive);
	}
	if (rsocket->state == RSOCKET_CLOSED)
		rsocket_say_farewell(rsocket);
	else
		rsocket->state = RSOCKET_CONNECTED;
	rsocket->changes++;
	rsocket_unlock(rsocket);
}

void rsocket_close_unix(struct rsocket *rsocket)
{
	/* A prelude keeps the program's own TCP socket there, which must not be shut down. */
	if (rsocket->prelude && rsocket->unix_fd >= 0) {
		service_unwatch(rsocket->unix_fd);
		own_fd_close(rsocket->unix_fd);
		rsocket->unix_fd = -1;
	}
	meeting_close(&rsocket->unix_fd);
}

void rsocket_release_transports(struct rsocket *rsocket)
{
	if (rsocket->offered_lane)
		rsocket->offered_lane->ops->destroy(rsocket->offered_lane);
	rsocket->offered_lane = NULL;
	rsocket_close_unix(rsocket);
	verbs_cancel(&rsocket->setup);
	verbs_id_close(&rsocket->id);
}

/* The Unix socket stays open until the end, since the program's threads use it too. */
static void attend_to_local_peer(struct rsocket *rsocket)
{
	bool lives = local_iomap_receive(rsocket);

	lock_acquire(&rsocket->send_lock);
	if (!lives) {
		service_unwatch(rsocket->unix_fd);
		rsocket->lane->ops->abandon(rsocket->lane);
	} else if (rsocket->iowrite_pending && sys_poll_now(rsocket->unix_fd, POLLOUT)) {
		service_watch(rsocket->unix_fd, EPOLLIN, &rsocket->job);
		rsocket->iowrite_pending = false;
		endpoint_notify(&rsocket->endpoint);
	}
	lock_release(&rsocket->send_lock);
}

/* Hold a lock. */
static bool is_delivering(struct rsocket *rsocket)
{
	struct lane *lane = rsocket->lane;

	return lane && !(lane->ops->news(lane) & LANE_BROKEN) && !lane->ops->delivered(lane);
}

static void end(struct rsocket *rsocket)
{
	rsocket_lock(rsocket);
	struct lane *lane = rsocket->lane;
	if (is_delivering(rsocket) && clock_until(rsocket->deadline)) {
		service_post_at(&rsocket->job, rsocket->deadline);
		rsocket_unlock(rsocket);
		return;
	}
	rsocket->lane = NULL;
	rsocket->tended = false;
	rsocket_unlock(rsocket);

	if (lane)
		lane->ops->destroy(lane);
	rsocket_dismiss_clients(rsocket);
	rsocket_release_transports(rsocket);
	leave_service(rsocket);
}

static void run_end(struct job *job)
{
	end(container_of(job, struct rsocket, job));
}

static void run(struct job *job)
{
	struct rsocket *rsocket = container_of(job, struct rsocket, job);

	switch (atomic_load(&rsocket->state)) {
	case RSOCKET_LISTENING:
		rsocket_admit_clients(rsocket);
		break;
	case RSOCKET_CONNECTING:
		(rsocket->prelude ? rsocket->prelude : rsocket_continue_connect)(rsocket);
		break;
	case RSOCKET_ARRIVING:
		rsocket_continue_arrival(rsocket);
		break;
	case RSOCKET_CONNECTED:
		if (rsocket->lane->ops->transport != LANE_VERBS)
			attend_to_local_peer(rsocket);
		break;
	case RSOCKET_CLOSED:
		rsocket->deadline = clock_after(CLOSE_LIMIT);
		job->run = run_end;
		end(rsocket);
		break;
	default:
		break;
	}
}

static void forget_fd(struct endpoint *endpoint, int fd)
{
	struct rsocket *rsocket = rsocket_of(endpoint);

	(void)fd;
	lock_acquire(&rsocket->fold.lock);
	rsocket_lock(rsocket);
	fold_let_go(rsocket, true);
	rsocket_unlock(rsocket);
	lock_release(&rsocket->fold.lock);
}

static void close_rsocket(struct endpoint *endpoint)
{
	struct rsocket *rsocket = rsocket_of(endpoint);

	lock_acquire(&rsocket->fold.lock);
	rsocket_lock(rsocket);
	if (rsocket->state == RSOCKET_CONNECTED)
		rsocket_say_farewell(rsocket);
	rsocket->state = RSOCKET_CLOSED;
	fold_let_go(rsocket, false);
	if (rsocket->tended)
		service_post(&rsocket->job);
	rsocket_unlock(rsocket);
	lock_release(&rsocket->fold.lock);
}

static void free_rsocket(struct endpoint *endpoint)
{
	struct rsocket *rsocket = rsocket_of(endpoint);

	lock_acquire(&registry.lock);
	list_remove(&rsocket->registered);
	lock_release(&registry.lock);
	local_iomap_clear(&rsocket->iomap);
	pages_give(rsocket->route, rsocket->route_bytes);
	pool_give(&rsocket_pool, rsocket);
}

const struct endpoint_ops rsocket_ops = {
	.kind = ENDPOINT_RSOCKET,
	.poll = rsocket_poll,
	.send = rsocket_send,
	.recv = rsocket_recv,
	.forget_fd = forget_fd,
	.close = close_rsocket,
	.free = free_rsocket,
};

struct rsocket *rsocket_create(int family, const struct rsocket_settings *settings)
{
	struct rsocket *rsocket = pool_take(&rsocket_pool);

	if (!rsocket)
		return NULL;
	rsocket->family = rsocket->local.any.sa_family = family;
	rsocket->settings = *settings;
	rsocket->unix_fd = rsocket->fold.fd = -1;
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
	close_rsocket(&rsocket->endpoint);
	endpoint_put(&rsocket->endpoint);
}

int rsocket_install(struct rsocket *rsocket, int fd)
{
	int error = descriptor_install(fd, &rsocket->endpoint);

	if (!error) {
		endpoint_put(&rsocket->endpoint);
		return fd;
	}
	rsocket_discard(rsocket);
	sys_close(fd);
	return error;
}

void rsocket_renew(struct rsocket *rsocket)
{
	rsocket_lock(rsocket);
	if (rsocket->state == RSOCKET_INHERITED) {
		rsocket->state = RSOCKET_IDLE;
		rsocket->bound = false;
	}
	rsocket_unlock(rsocket);
}

int rsocket_open_placeholder(int family, int flags)
{
	return (int)sys_call(SYS_socket, family == AF_IB ? AF_INET : family, SOCK_STREAM | flags,
			     0);
}

/* Closes what is still open, for the peer. True if any of them has bytes on their way. */
static bool say_all_farewells(void)
{
	bool delivering = false;

	lock_acquire(&registry.lock);
	list_each(rsocket, &registry.all, struct rsocket, registered) {
		rsocket_lock(rsocket);
		if (rsocket->state == RSOCKET_CONNECTED && !rsocket->exiting) {
			rsocket->exiting = true;
			rsocket_say_farewell(rsocket);
		}
		if (rsocket->lane)
			rsocket->lane->ops->refresh(rsocket->lane);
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
	for (uint64_t deadline = clock_after(EXIT_LIMIT);
	     say_all_farewells() && clock_until(deadline);)
		clock_sleep(MILLISECOND);
	guard_leave();
}

static void lock_registry(void)
{
	lock_acquire(&registry.lock);
}

static void unlock_registry(void)
{
	lock_release(&registry.lock);
}

/* Lanes, ids and lists may be in the middle of a change: the child drops them unread. */
static void disown_in_child(void)
{
	list_each(rsocket, &registry.all, struct rsocket, registered) {
		fold_disown_in_child(rsocket);
		rsocket->send_lock = rsocket->recv_lock = (struct lock){0};
		rsocket->iomap = (struct local_iomap){0};
		rsocket->accepted = rsocket->arriving = (struct list){0};
		rsocket->id = (struct verbs_id){0};
		rsocket->setup = (struct verbs_setup){0};
		rsocket->lane = rsocket->offered_lane = NULL;
		rsocket->unix_fd = -1;
		rsocket->tended = false;
		if (rsocket->state != RSOCKET_IDLE || rsocket->bound)
			rsocket->state = RSOCKET_INHERITED;
	}
	unlock_registry();
}

__attribute__((constructor)) static void register_fork_hooks(void)
{
	static const struct fork_hooks hooks = {lock_registry, unlock_registry, disown_in_child};

	fork_register(FORK_RSOCKETS, &hooks);
}
