/* Listeners. The service thread sets connections up, and queues them for the program. */
#include <sys/epoll.h>

#include "cm/internal.h"
#include "rsocket/internal.h"
#include "transport/shm/meeting.h"
#include "transport/shm/shm_lane.h"
#include "wait/blocking.h"

/* A verbs client that finds the queue full is refused, where TCP's would try again. */
#define BACKLOG_MIN 128
#define BACKLOG_LIMIT 4096
#define ARRIVAL_LIMIT (10 * SECOND)
/* A listener that is full, or out of descriptors, looks again this often. */
#define PAUSE (20 * MILLISECOND)

struct listen_call {
	struct rsocket *rsocket;
	struct bind_options options;
	int backlog;
};

static bool is_full(struct rsocket *listener)
{
	lock_acquire(&listener->recv_lock);
	bool full = listener->accepted.count + listener->arriving.count >= listener->backlog;
	lock_release(&listener->recv_lock);
	return full;
}

static struct rsocket *begin_arrival(struct rsocket *listener)
{
	lock_acquire(&listener->recv_lock);
	struct rsocket_settings settings = listener->settings;
	uint8_t traffic_class = listener->traffic_class;
	lock_release(&listener->recv_lock);

	struct rsocket *client = rsocket_create(listener->family, &settings);
	if (!client)
		return NULL;
	if (rsocket_tend(client)) {
		rsocket_discard(client);
		return NULL;
	}
	client->state = RSOCKET_ARRIVING;
	client->traffic_class = traffic_class;
	client->listener = listener;
	client->deadline = clock_after(ARRIVAL_LIMIT);
	list_append(&listener->arriving, &client->queued);
	return client;
}

static void dismiss(struct rsocket *client)
{
	list_remove(&client->queued);
	verbs_cancel(&client->setup);
	rsocket_lock(client);
	client->resets_on_close = true;
	rsocket_unlock(client);
	rsocket_discard(client);
}

static void queue(struct rsocket *client, struct lane *lane, const union name *local,
		  const union name *peer)
{
	struct rsocket *listener = client->listener;

	rsocket_establish(client, lane, local, peer);
	list_remove(&client->queued);
	lock_acquire(&listener->recv_lock);
	list_append(&listener->accepted, &client->queued);
	listener->arrivals++;
	lock_release(&listener->recv_lock);
	endpoint_notify(&listener->endpoint);
}

static bool admits(const struct rsocket *listener, const union name *local, const union name *peer)
{
	if (!listener->admits)
		return true;

	struct address ours = name_to_address(local), theirs = name_to_address(peer);
	return listener->admits(&ours, &theirs);
}

void rsocket_continue_arrival(struct rsocket *client)
{
	struct lane *lane = NULL;
	int error = 0;

	if (!client->has_met_peer) {
		struct address local = {0}, peer = {0};

		error = local_meet(client->unix_fd, &client->listener->port, &local, &peer);
		client->has_met_peer = !error;
		client->local = name_of_address(&local, client->family);
		client->peer = name_of_address(&peer, client->family);
	}
	if (!error && !admits(client->listener, &client->local, &client->peer))
		error = -EACCES;
	if (!error)
		error = shm_lane_accept(client->unix_fd, SHM_PLAIN, rsocket_notify, client, &lane);
	if (!error)
		queue(client, lane, &client->local, &client->peer);
	else if (error != -EAGAIN || !clock_until(client->deadline))
		dismiss(client);
}

static int admit_client(struct rsocket *listener)
{
	if (is_full(listener))
		return -ENOBUFS;

	int fd = meeting_accept(listener->unix_fd);
	if (fd < 0)
		return fd;

	struct rsocket *client = begin_arrival(listener);
	if (!client) {
		meeting_close(&fd);
		return -ENOMEM;
	}
	client->unix_fd = fd;
	service_post_at(&client->job, client->deadline);
	if (service_watch(fd, EPOLLIN, &client->job))
		dismiss(client);
	return 0;
}

void rsocket_admit_clients(struct rsocket *listener)
{
	if (listener->unix_fd < 0 || listener->settings.via == RSOCKET_VIA_VERBS)
		return;

	int error = admit_client(listener);
	if ((error && error != -EAGAIN) ||
	    service_watch(listener->unix_fd, EPOLLIN, &listener->job)) {
		service_unwatch(listener->unix_fd);
		service_post_at(&listener->job, clock_after(PAUSE));
	}
}

static void arrived_by_verbs(struct verbs_setup *setup, struct lane *lane, int error)
{
	struct rsocket *client = setup->owner;

	if (error) {
		dismiss(client);
		return;
	}
	union name local = name_from_cm((struct sockaddr *)&setup->local, client->family);
	union name peer = name_from_cm((struct sockaddr *)&setup->peer, client->family);
	queue(client, lane, &local, &peer);
}

void rsocket_on_listener_event(struct verbs_id *id, const struct rdma_cm_event *event)
{
	struct rsocket *listener = container_of(id, struct rsocket, id);

	if (event->event == RDMA_CM_EVENT_DEVICE_REMOVAL)
		verbs_id_close(id);
	if (event->event != RDMA_CM_EVENT_CONNECT_REQUEST || listener->state != RSOCKET_LISTENING ||
	    is_full(listener))
		return;

	union name local = name_from_cm(rdma_get_local_addr(event->id), listener->family);
	union name peer = name_from_cm(rdma_get_peer_addr(event->id), listener->family);
	struct rsocket *client = admits(listener, &local, &peer) ? begin_arrival(listener) : NULL;
	if (!client)
		return;
	rsocket_prepare_setup(client, arrived_by_verbs);
	if (verbs_accept(&client->setup, event))
		dismiss(client);
}

static struct rsocket *dequeue(struct rsocket *listener)
{
	lock_acquire(&listener->recv_lock);
	struct rsocket *client = list_first(&listener->accepted, struct rsocket, queued);
	if (client)
		list_remove(&client->queued);
	lock_release(&listener->recv_lock);
	return client;
}

void rsocket_dismiss_clients(struct rsocket *listener)
{
	struct rsocket *client;

	while ((client = list_first(&listener->arriving, struct rsocket, queued)) ||
	       (client = dequeue(listener)))
		dismiss(client);
}

static int open_doors(struct rsocket *listener)
{
	bool local = listener->unix_fd >= 0 && listener->settings.via != RSOCKET_VIA_VERBS;

	if (listener->id.cm && rdma_listen(listener->id.cm, BACKLOG_LIMIT) != 0) {
		bool is_tcps = listener->settings.spares_tcp && cm_saw_iwarp();

		if ((errno == EADDRINUSE && !is_tcps) || !local)
			return -errno;
		verbs_id_close(&listener->id);
	}
	listener->listens_on_verbs = listener->id.cm != NULL;
	if (!local)
		return 0;

	int error = (int)sys_call(SYS_listen, listener->unix_fd, BACKLOG_MIN);
	return error ? error : service_watch(listener->unix_fd, EPOLLIN, &listener->job);
}

static int run_listen(void *argument)
{
	const struct listen_call *call = argument;
	struct rsocket *listener = call->rsocket;
	int error = rsocket_tend(listener);

	if (!error && listener->state != RSOCKET_IDLE && listener->state != RSOCKET_LISTENING)
		error = -EINVAL;
	if (!error && !listener->bound)
		error = rsocket_claim_port(listener, &listener->local, call->options);
	if (!error && listener->state == RSOCKET_IDLE)
		error = open_doors(listener);
	if (error)
		return error;
	rsocket_lock(listener);
	if (listener->state == RSOCKET_IDLE)
		listener->state = RSOCKET_LISTENING;
	listener->backlog = size_min((unsigned)call->backlog, BACKLOG_LIMIT);
	if (listener->backlog < BACKLOG_MIN)
		listener->backlog = BACKLOG_MIN;
	rsocket_publish(listener);
	return 0;
}

int rsocket_listen(struct rsocket *rsocket, int fd, int backlog)
{
	struct listen_call call = {rsocket, rsocket_bind_options(rsocket, fd), backlog};

	return service_call(run_listen, &call);
}

int rsocket_take_connection(struct rsocket *listener, int fd, int flags, struct rsocket **accepted)
{
	lock_acquire(&listener->recv_lock);
	enum rsocket_state state = listener->state;
	bool any = listener->accepted.count;
	lock_release(&listener->recv_lock);
	if (state != RSOCKET_LISTENING)
		return state == RSOCKET_INHERITED ? -EBADF : -EINVAL;
	if (!any)
		return -EAGAIN;

	/* The descriptor comes first, so that without one the client stays in the queue. */
	int client_fd = rsocket_open_placeholder(listener->family, flags);
	if (client_fd < 0)
		return client_fd;
	*accepted = dequeue(listener);
	if (!*accepted) {
		sys_close(client_fd);
		return -EAGAIN;
	}

	struct usual_options options;
	usual_options_read(&options, fd);
	usual_options_write(&options, client_fd);
	rsocket_load_options(*accepted, client_fd);
	return client_fd;
}

int rsocket_accept(struct rsocket *listener, int fd,
		   int (*take)(struct rsocket *listener, int fd, void *argument), void *argument)
{
	uint64_t timeout = listener->endpoint.recv_timeout;
	uint64_t deadline = timeout ? clock_after(timeout) : FOREVER;
	int result;

	while ((result = take(listener, fd, argument)) == -EAGAIN &&
	       !listener->endpoint.nonblocking)
		if ((result = blocking_wait(&listener->endpoint, fd, POLLIN, deadline)))
			break;
	return result;
}
