/* Only the service thread touches any of this, so nothing is locked. */
#include "transport/verbs/channel.h"

#include <string.h>
#include <sys/epoll.h>

#include "base/clock.h"
#include "base/heap.h"
#include "base/own_fd.h"
#include "cm/internal.h"
#include "wait/service.h"

/* So that a flood of requests leaves time for other jobs. */
#define EVENTS_AT_ONCE 16
#define DESCRIPTORS_TO_FIND_A_DEVICE 8
/* An idle device stays open this long for the next id. Its removal may have to wait as long. */
#define LINGER (500 * MILLISECOND)

struct channel {
	struct rdma_event_channel *events;
	struct list ids;
	struct job job;
	struct link link;
};

static struct channels {
	struct list all;
	struct channel *current; /* gets new ids; the others date from earlier credentials */
	struct rdma_cm_id *unclaimed_request;
	struct channel *requested_on;
	struct job linger, stop;
	bool lingers;
} channels;

static void close_channel(struct channel *channel)
{
	service_unwatch(channel->events->fd);
	service_cancel(&channel->job);
	own_fd_disown(channel->events->fd);
	rdma_destroy_event_channel(channel->events);
	list_remove(&channel->link);
	if (channels.current == channel)
		channels.current = NULL;
	heap_give(channel);
}

static void close_what_is_idle(struct job *job)
{
	(void)job;
	service_cancel(&channels.linger);
	channels.lingers = false;
	list_each(channel, &channels.all, struct channel, link)
		if (!channel->ids.count)
			close_channel(channel);
	if (own_fd_claims_devices)
		cm_close_idle_devices();
}

static void tidy_later(void)
{
	channels.linger.run = channels.stop.run = close_what_is_idle;
	if (!channels.lingers)
		service_post_at(&channels.linger, clock_after(LINGER));
	channels.lingers = true;
	service_on_stop(&channels.stop);
}

static void dispatch_request(struct channel *channel, const struct rdma_cm_event *request)
{
	struct verbs_id *listener = request->listen_id->context;

	channels.unclaimed_request = request->id;
	channels.requested_on = channel;
	listener->handle(listener, request);
	if (!channels.unclaimed_request)
		return;
	rdma_reject(request->id, NULL, 0);
	rdma_destroy_id(request->id);
	tidy_later();
}

static void dispatch(struct channel *channel, struct rdma_cm_event *original)
{
	struct rdma_cm_event event = *original;
	uint8_t private_data[UINT8_MAX];

	/* The parameters of a datagram event begin with the same two members. */
	if (event.param.conn.private_data) {
		memcpy(private_data, event.param.conn.private_data,
		       event.param.conn.private_data_len);
		event.param.conn.private_data = private_data;
	} else {
		event.param.conn.private_data_len = 0;
	}
	rdma_ack_cm_event(original);

	if (event.event == RDMA_CM_EVENT_CONNECT_REQUEST) {
		dispatch_request(channel, &event);
		return;
	}
	struct verbs_id *id = event.id->context;
	id->handle(id, &event);
}

static void tell_all(struct channel *channel, enum rdma_cm_event_type type, int status)
{
	for (size_t left = channel->ids.count; left && channel->ids.first; left--) {
		struct verbs_id *id = list_first(&channel->ids, struct verbs_id, link);

		list_remove(&id->link);
		list_append(&channel->ids, &id->link);
		id->handle(id,
			   &(struct rdma_cm_event){.id = id->cm, .event = type, .status = status});
	}
}

/* After a change of credentials the kernel withholds the events, so the ids are of no use. */
static void give_up(struct channel *channel)
{
	service_unwatch(channel->events->fd);
	if (channels.current == channel)
		channels.current = NULL;
	tell_all(channel, RDMA_CM_EVENT_DEVICE_REMOVAL, -EACCES);
}

static void take_events(struct job *job)
{
	struct channel *channel = container_of(job, struct channel, job);
	struct rdma_cm_event *event;

	for (int i = 0; i < EVENTS_AT_ONCE; i++) {
		if (rdma_get_cm_event(channel->events, &event)) {
			if (errno == EACCES)
				give_up(channel);
			/* This ends the set-ups, which need events. A lane ignores it. */
			else if (errno == ENOMEM)
				tell_all(channel, RDMA_CM_EVENT_ADDR_ERROR, -ENOMEM);
			return;
		}
		dispatch(channel, event);
	}
}

bool descriptors_are_scarce(void)
{
	int fds[DESCRIPTORS_TO_FIND_A_DEVICE];
	bool scarce = false;

	for (size_t i = 0; i < ARRAY_SIZE(fds); i++) {
		fds[i] = own_fd(sys_open("/", O_PATH, 0));
		scarce |= fds[i] == -EMFILE || fds[i] == -ENFILE;
	}
	for (size_t i = 0; i < ARRAY_SIZE(fds); i++)
		own_fd_close(fds[i]);
	return scarce;
}

/*
 * Before Linux 5.12 a fork() shares pinned pages, and the parent's next write parts it from the
 * device. libibverbs can keep them from the child, if it is told before the first registration.
 */
static int guard_against_fork(void)
{
	if (ibv_is_fork_initialized() != IBV_FORK_DISABLED || !ibv_fork_init())
		return 0;
	/* A program that registered memory by itself knows the risk. */
	return own_fd_claims_devices ? -ENODEV : 0;
}

static int open_channel(void)
{
	struct channel *channel = heap_take(sizeof(*channel));

	if (!channel)
		return -ENOMEM;
	/* A device may date from earlier credentials too. */
	if (own_fd_claims_devices)
		cm_close_idle_devices();
	channel->events = rdma_create_event_channel();
	if (!channel->events) {
		int error = cm_last_error();

		heap_give(channel);
		return error;
	}
	if (!own_fd_is(channel->events->fd))
		channel->events->fd = own_fd(channel->events->fd);
	channel->job.run = take_events;
	list_append(&channels.all, &channel->link);

	int error = guard_against_fork();
	if (!error)
		error = sys_fcntl(channel->events->fd, F_SETFL, O_NONBLOCK);
	if (!error)
		error = service_watch(channel->events->fd, EPOLLIN, &channel->job);
	if (error)
		close_channel(channel);
	else
		channels.current = channel;
	return error;
}

static void enlist(struct verbs_id *id, struct rdma_cm_id *cm, struct list *ids,
		   verbs_event_fn *handle)
{
	*id = (struct verbs_id){.cm = cm, .handle = handle};
	cm->context = id;
	list_append(ids, &id->link);
}

static int create_id(struct rdma_cm_id **cm, enum rdma_port_space space)
{
	int error = channels.current ? 0 : open_channel();

	if (error)
		return error;
	return rdma_create_id(channels.current->events, cm, NULL, space) ? cm_last_error() : 0;
}

int verbs_id_open(struct verbs_id *id, enum rdma_port_space space, verbs_event_fn *handle)
{
	struct rdma_cm_id *cm = NULL;
	int error = create_id(&cm, space);

	if (error == -EACCES && channels.current) {
		channels.current = NULL;
		error = create_id(&cm, space);
	}
	if (error) {
		tidy_later();
		return error;
	}
	/* A hold cannot fail on the thread itself. */
	service_hold();
	enlist(id, cm, &channels.current->ids, handle);
	return 0;
}

void verbs_id_adopt(struct verbs_id *id, const struct rdma_cm_event *request,
		    verbs_event_fn *handle)
{
	channels.unclaimed_request = NULL;
	service_hold();
	enlist(id, request->id, &channels.requested_on->ids, handle);
}

void verbs_id_move(struct verbs_id *to, struct verbs_id *from, verbs_event_fn *handle)
{
	struct rdma_cm_id *cm = from->cm;
	struct list *ids = from->link.list;

	list_remove(&from->link);
	from->cm = NULL;
	enlist(to, cm, ids, handle);
}

void verbs_id_close(struct verbs_id *id)
{
	if (!id->cm)
		return;
	rdma_destroy_id(id->cm);
	id->cm = NULL;
	list_remove(&id->link);
	tidy_later();
	service_release();
}

void verbs_channels_forget(void)
{
	/* The service's own hook has taken the two jobs off its lists, or is about to. */
	channels.all = (struct list){0};
	channels.lingers = false;
	channels.current = NULL;
}
