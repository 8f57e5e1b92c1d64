#include "transport/verbs/device.h"

#include <sys/epoll.h>

#include "base/fork.h"
#include "base/heap.h"
#include "base/lock.h"
#include "base/log.h"
#include "base/own_fd.h"
#include "cm/internal.h"
#include "transport/verbs/channel.h"
#include "wait/service.h"
#include "wait/waiter.h"

/* Devices add an entry and round up to a power of two, so sizes are one short of such a power. */
#define FIRST_QUEUE_ENTRIES 1023U
#define QUEUE_ENTRY_LIMIT 65535U
#define COMPLETIONS_AT_ONCE 16
/* An event may trail its completion, so a queue counts as idle only after this many. */
#define EMPTY_READS 8

struct device_queue {
	/* Guards `cq`, and keeps completions in order. Taken before a lane's lock. */
	struct lock lock;
	struct ibv_cq *cq; /* NULL once the device is closed */
	uint32_t entries;
	struct device_queue *older;
	bool armed; /* for the source's functions, which run one at a time */
	/* Counts down from its last completion. Relaxed: `lock` orders it with the polls. */
	_Atomic int empty_reads_left;

	/* For the service thread. */
	struct device *device;
	uint32_t reserved;
	unsigned users; /* the device, and shares that have not left */
};

/* Belongs to the service thread, but for what the source's functions read. */
struct device {
	struct source source;
	struct ibv_context *context;
	struct ibv_comp_channel *channel;
	/* Its release and acquire publish a new queue to the source's functions. */
	struct device_queue *_Atomic newest;
	struct list shares;
	struct job failure, async_events;
	struct link link;
};

static struct list devices;
size_t device_share_count;

static struct device_share *share_of(const struct ibv_wc *completion)
{
	return (struct device_share *)(uintptr_t)(completion->wr_id & ~(uint64_t)DEVICE_SEND_TAG);
}

static void dispatch(const struct ibv_wc *completions, int count)
{
	for (int first = 0, end = 1; first < count; first = end++) {
		struct device_share *share = share_of(&completions[first]);

		while (end < count && share_of(&completions[end]) == share)
			end++;
		share->complete(share, completions + first, end - first);
	}
}

static void expect_event(struct device_queue *queue)
{
	atomic_store_explicit(&queue->empty_reads_left, EMPTY_READS, memory_order_relaxed);
}

/*
 * One queue's worth covers all that was there at the start, however fast more arrives. A device may
 * give fewer completions than it has, so only none means that the queue is empty.
 */
static void poll_queue(struct device_queue *queue)
{
	struct ibv_wc completions[COMPLETIONS_AT_ONCE];

	lock_acquire(&queue->lock);
	for (uint32_t taken = 0; queue->cq && taken < queue->entries;) {
		int count = ibv_poll_cq(queue->cq, COMPLETIONS_AT_ONCE, completions);

		if (count <= 0)
			break;
		expect_event(queue);
		dispatch(completions, count);
		taken += (uint32_t)count;
	}
	lock_release(&queue->lock);
}

void device_poll(const struct device_share *share)
{
	sources_attend();
	waiters_postpone();
	poll_queue(share->queue);
	waiters_resume();
}

static struct device_queue *newest_queue(struct device *device)
{
	return atomic_load_explicit(&device->newest, memory_order_acquire);
}

static void poll_source(struct source *source)
{
	struct device *device = container_of(source, struct device, source);

	for (struct device_queue *queue = newest_queue(device); queue; queue = queue->older)
		poll_queue(queue);
}

static void arm_source(struct source *source)
{
	struct device *device = container_of(source, struct device, source);
	int cancel_state = device_call_begin();

	for (struct device_queue *queue = newest_queue(device); queue; queue = queue->older) {
		if (!queue->armed && ibv_req_notify_cq(queue->cq, 0))
			service_post(&device->failure);
		queue->armed = true;
		poll_queue(queue);
	}
	device_call_end(cancel_state);
}

/* A queue that is idle or not armed has none, which spares the read that would say so. */
static bool may_have_event(struct device *device)
{
	for (struct device_queue *queue = newest_queue(device); queue; queue = queue->older)
		if (queue->armed && queue->empty_reads_left)
			return true;
	return false;
}

static void drain_source(struct source *source)
{
	struct device *device = container_of(source, struct device, source);
	int saved_errno = errno;
	int cancel_state = device_call_begin();
	struct ibv_cq *cq;
	void *fired;

	poll_source(source);
	do {
		if (ibv_get_cq_event(device->channel, &cq, &fired)) {
			if (errno != EAGAIN && errno != EINTR)
				service_post(&device->failure);
			for (struct device_queue *queue = newest_queue(device); queue;
			     queue = queue->older)
				queue->empty_reads_left -= queue->empty_reads_left > 0;
			break;
		}
		ibv_ack_cq_events(cq, 1);
		((struct device_queue *)fired)->armed = false;
	} while (may_have_event(device));
	device_call_end(cancel_state);
	errno = saved_errno;
}

static void lose_shares(struct job *job)
{
	struct device *device = container_of(job, struct device, failure);

	log_info("RDMA device %s has failed", ibv_get_device_name(device->context->device));
	list_each(share, &device->shares, struct device_share, link)
		share->lose(share);
}

static void take_async_event(struct job *job)
{
	struct device *device = container_of(job, struct device, async_events);
	struct ibv_async_event event;

	if (ibv_get_async_event(device->context, &event)) {
		if (errno == EAGAIN)
			return;
		service_unwatch(device->context->async_fd);
		service_post(&device->failure);
		return;
	}
	if (event.event_type == IBV_EVENT_DEVICE_FATAL || event.event_type == IBV_EVENT_CQ_ERR)
		service_post(&device->failure);
	ibv_ack_async_event(&event);
}

/* A program that uses the connection manager shares the context, and its events are its own. */
static int watch_async_events(struct device *device)
{
	if (!own_fd_claims_devices)
		return 0;
	int error = sys_fcntl(device->context->async_fd, F_SETFL, O_NONBLOCK);
	return error ? error
		     : service_watch(device->context->async_fd, EPOLLIN, &device->async_events);
}

static void put_queue(struct device_queue *queue)
{
	if (!--queue->users)
		heap_give(queue);
}

static void close_queue(struct device_queue *queue)
{
	struct ibv_cq *cq = queue->cq;

	lock_acquire(&queue->lock);
	queue->cq = NULL;
	lock_release(&queue->lock);
	ibv_destroy_cq(cq);
	put_queue(queue);
}

static void close_device(struct device *device)
{
	if (device->link.list)
		source_remove(&device->source);
	list_remove(&device->link);
	if (own_fd_claims_devices)
		service_unwatch(device->context->async_fd);
	service_cancel(&device->async_events);
	service_cancel(&device->failure);
	for (struct device_queue *queue = newest_queue(device), *older; queue; queue = older) {
		older = queue->older;
		close_queue(queue);
	}
	if (device->channel)
		cm_destroy_comp_channel(device->channel);
	heap_give(device);
}

static int open_channel(struct device *device)
{
	device->channel = fresh_errno(ibv_create_comp_channel(device->context));
	if (!device->channel)
		return cm_last_error();
	device->channel->fd = own_fd(device->channel->fd);
	device->source =
		(struct source){device->channel->fd, drain_source, poll_source, arm_source};

	int error = sys_fcntl(device->channel->fd, F_SETFL, O_NONBLOCK);
	if (!error)
		error = watch_async_events(device);
	return error ? error : source_add(&device->source);
}

static int find_device(struct ibv_context *context, struct device **found)
{
	list_each(device, &devices, struct device, link) {
		*found = device;
		if (device->context == context)
			return 0;
	}
	struct device *device = *found = heap_take(sizeof(*device));
	if (!device)
		return -ENOMEM;
	device->context = context;
	device->failure.run = lose_shares;
	device->async_events.run = take_async_event;

	int error = open_channel(device);
	if (error)
		close_device(device);
	else
		list_append(&devices, &device->link);
	return error;
}

/* Each is twice the last, so that few queues serve many lanes. */
static int add_queue(struct device *device, uint32_t needed)
{
	struct device_queue *older = newest_queue(device);
	struct device_queue *queue = heap_take(sizeof(*queue));
	uint32_t entries = older ? 2 * older->entries + 1 : FIRST_QUEUE_ENTRIES;

	if (!queue)
		return -ENOMEM;
	*queue = (struct device_queue){.older = older, .device = device, .users = 1, .armed = true};
	/* A smaller one may fit the device's limit, or what is left of the locked memory. */
	for (entries = entries < QUEUE_ENTRY_LIMIT ? entries : QUEUE_ENTRY_LIMIT;; entries /= 2) {
		queue->entries = entries > needed ? entries : needed;
		queue->cq = ibv_create_cq(device->context, (int)queue->entries, queue,
					  device->channel, 0);
		if (queue->cq || entries <= needed)
			break;
	}
	if (!queue->cq) {
		heap_give(queue);
		return -ENOBUFS;
	}
	/* A thread may be asleep on the channel already. */
	if (ibv_req_notify_cq(queue->cq, 0))
		service_post(&device->failure);
	atomic_store_explicit(&device->newest, queue, memory_order_release);
	return 0;
}

int device_reserve(struct device_share *share, struct ibv_context *context, uint32_t entries)
{
	struct device *device;
	int error = find_device(context, &device);

	if (error)
		return error;
	struct device_queue *queue = newest_queue(device);
	while (queue && queue->entries - queue->reserved < entries)
		queue = queue->older;
	if (!queue && (error = add_queue(device, entries))) {
		if (!device->shares.count)
			close_device(device);
		return error;
	}
	queue = queue ? queue : newest_queue(device);
	queue->reserved += entries;
	queue->users++;
	/* Whichever thread polls the share's first completion then sees it whole. */
	lock_acquire(&queue->lock);
	share->queue = queue;
	share->cq = queue->cq;
	lock_release(&queue->lock);
	share->entries = entries;
	list_append(&device->shares, &share->link);
	device_share_count++;
	return 0;
}

/* The iWARP providers erdma and cxgb4 free a queue pair without the lock that a poll takes. */
void device_destroy_queue_pair(const struct device_share *share, struct rdma_cm_id *cm)
{
	bool excludes = verbs_is_iwarp(cm);

	if (excludes)
		lock_acquire(&share->queue->lock);
	rdma_destroy_qp(cm);
	if (excludes)
		lock_release(&share->queue->lock);
}

void device_unreserve(struct device_share *share)
{
	if (!share->link.list)
		return;
	struct device *device = share->queue->device;

	/* Not every provider removes the completions of a queue pair that it destroys. */
	poll_queue(share->queue);
	expect_event(share->queue);
	share->queue->reserved -= share->entries;
	list_remove(&share->link);
	device_share_count--;
	if (!device->shares.count)
		close_device(device);
}

void device_leave(struct device_share *share)
{
	if (share->queue)
		put_queue(share->queue);
}

static void forget_in_child(void)
{
	devices = (struct list){0};
	device_share_count = 0;
	verbs_channels_forget();
	verbs_asides_forget();
}

__attribute__((constructor)) static void register_fork_hooks(void)
{
	fork_register(FORK_VERBS, (struct fork_hooks){.child = forget_in_child});
}
