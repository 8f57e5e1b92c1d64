/* Listeners. The service thread sets connections up, and queues them for the program. */
#include <sys/epoll.h>

#include "cm/internal.h"
#include "rsocket/internal.h"
#include "transport/shm/meeting.h"
#include "transport/shm/shm_lane.h"

/* A verbs client that finds the queue full is refused, where TCP's would try again. */
#define BACKLOG_MIN 128
#define BACKLOG_LIMIT 4096
#define ARRIVAL_LIMIT (10 * SECOND)
/* A listener that is full, or out of descriptors, looks again this often. */
#define PAUSE (20 * MILLISECOND)

static bool is_full(struct rsocket *listener)
{
	lock_acquire(&listener->recv_lock);
	bool full = listener->listener.accepted.count + listener->listener.arriving.count >=
		    listener->listener.backlog;
	lock_release(&listener->recv_lock);
	return full;
}

static struct rsocket *begin_arrival(struct rsocket *listener)
{
	lock_acquire(&listener->recv_lock);
	struct rsocket_settings settings = listener->settings;
	struct rsocket_options options = listener->options;
	lock_release(&listener->recv_lock);

	struct rsocket *client = rsocket_create(-1, listener->family, &settings);
	if (!client)
		return NULL;
	if (rsocket_hold_service(client)) {
		rsocket_discard(client);
		return NULL;
	}
	client->state = RSOCKET_ARRIVING;
	client->options = options;
	client->setup.listener = listener;
	client->setup.deadline = clock_after(ARRIVAL_LIMIT);
	list_append(&listener->listener.arriving, &client->setup.queued);
	return client;
}

static void dismiss(struct rsocket *client)
{
	list_remove(&client->setup.queued);
	verbs_cancel(&client->setup.verbs);
	rsocket_lock(client);
	client->options.resets_on_close = true;
	rsocket_unlock(client);
	rsocket_discard(client);
}

static void queue(struct rsocket *client, struct lane *lane)
{
	struct rsocket *listener = client->setup.listener;

	rsocket_establish(client, lane);
	list_remove(&client->setup.queued);
	rsocket_lock(listener);
	list_append(&listener->listener.accepted, &client->setup.queued);
	rsocket_publish(listener);
}

static bool admits(const struct rsocket *listener, const struct name *local,
		   const struct name *peer)
{
	return !listener->listener.admits || listener->listener.admits(&local->ip, &peer->ip);
}

void rsocket_continue_arrival(struct rsocket *client)
{
	struct lane *lane = NULL;
	int error = 0;

	/* The client names itself first, and then offers a lane. */
	if (!client->local.ip.port)
		error = local_meet(client->unix_fd, &client->setup.listener->port,
				   &client->local.ip, &client->peer.ip);
	if (!error && !admits(client->setup.listener, &client->local, &client->peer))
		error = -EACCES;
	if (!error)
		error = shm_lane_accept(client->unix_fd, SHM_PLAIN, rsocket_notify, client, &lane);
	if (!error)
		queue(client, lane);
	else if (error != -EAGAIN || !clock_until(client->setup.deadline))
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
	service_post_at(&client->job, client->setup.deadline);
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
	if (error)
		dismiss(setup->owner);
	else
		queue(setup->owner, lane);
}

void rsocket_on_listener_event(struct verbs_id *id, const struct rdma_cm_event *event)
{
	struct rsocket *listener = container_of(id, struct rsocket, id);

	if (event->event == RDMA_CM_EVENT_DEVICE_REMOVAL)
		verbs_id_close(id);
	if (event->event != RDMA_CM_EVENT_CONNECT_REQUEST || listener->state != RSOCKET_LISTENING ||
	    is_full(listener))
		return;

	struct name local = name_from_socket(rdma_get_local_addr(event->id));
	struct name peer = name_from_socket(rdma_get_peer_addr(event->id));
	struct rsocket *client = admits(listener, &local, &peer) ? begin_arrival(listener) : NULL;
	if (!client)
		return;
	client->local = local;
	client->peer = peer;
	rsocket_prepare_setup(client, arrived_by_verbs);
	if (verbs_accept(&client->setup.verbs, event))
		dismiss(client);
}

static struct rsocket *dequeue(struct rsocket *listener)
{
	lock_acquire(&listener->recv_lock);
	struct rsocket *client =
		list_first(&listener->listener.accepted, struct rsocket, setup.queued);
	if (client)
		list_remove(&client->setup.queued);
	lock_release(&listener->recv_lock);
	return client;
}

void rsocket_dismiss_clients(struct rsocket *listener)
{
	struct rsocket *client;

	while ((client = list_first(&listener->listener.arriving, struct rsocket, setup.queued)) ||
	       (client = dequeue(listener)))
		dismiss(client);
}

static int start_listening(struct rsocket *listener)
{
	bool local = listener->unix_fd >= 0 && listener->settings.via != RSOCKET_VIA_VERBS;

	if (listener->id.cm && rdma_listen(listener->id.cm, BACKLOG_LIMIT) != 0) {
		bool is_tcps = listener->settings.avoids_tcp_ports && cm_saw_iwarp();

		if ((errno == EADDRINUSE && !is_tcps) || !local)
			return -errno;
		verbs_id_close(&listener->id);
	}
	listener->listener.is_on_verbs = listener->id.cm != NULL;
	if (!local)
		return 0;

	int error = (int)sys_call(SYS_listen, listener->unix_fd, BACKLOG_MIN);
	return error ? error : service_watch(listener->unix_fd, EPOLLIN, &listener->job);
}

static int run_listen(void *argument)
{
	struct rsocket *listener = argument;
	int error = rsocket_hold_service(listener);

	if (!error && listener->state != RSOCKET_IDLE && listener->state != RSOCKET_LISTENING)
		error = -EINVAL;
	if (!error && listener->state == RSOCKET_IDLE && !rsocket_is_bound(listener))
		error = rsocket_claim_port(listener, listener->local);
	if (!error && listener->state == RSOCKET_IDLE)
		error = start_listening(listener);
	if (error)
		return error;
	rsocket_lock(listener);
	if (listener->state == RSOCKET_IDLE)
		listener->state = RSOCKET_LISTENING;
	rsocket_publish(listener);
	return 0;
}

int rsocket_listen(struct rsocket *rsocket, int backlog)
{
	rsocket->listener.backlog = (unsigned)backlog < BACKLOG_MIN
					    ? BACKLOG_MIN
					    : size_min((unsigned)backlog, BACKLOG_LIMIT);
	return service_call(run_listen, rsocket);
}

int rsocket_take_connection(struct rsocket *listener, int fd, struct accept_call *call)
{
	struct usual_options options;

	lock_acquire(&listener->recv_lock);
	bool any = listener->listener.accepted.count;
	lock_release(&listener->recv_lock);
	if (listener->state != RSOCKET_LISTENING)
		return rsocket_refusal(listener, -EINVAL);

	/* The descriptor comes first, so that without one the client stays in the queue. */
	int client_fd = any ? rsocket_open_placeholder(listener->family, call->flags) : -EAGAIN;
	if (client_fd < 0)
		return client_fd;
	struct rsocket *client = call->accepted = dequeue(listener);
	if (!client) {
		sys_close(client_fd);
		return -EAGAIN;
	}
	client->fd = client_fd;
	usual_options_read(&options, fd);
	usual_options_write(&options, client_fd);
	rsocket_load_options(client, client_fd);

	/* As in the kernel, a name that cannot be given costs the connection. */
	int error =
		call->from ? name_give(&client->peer, client->family, call->from, call->length) : 0;
	if (error) {
		rsocket_discard(client);
		sys_close(client_fd);
	}
	return error;
}
