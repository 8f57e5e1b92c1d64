/*
 * Each lane has a protection domain of its own, so no peer can use another lane's keys. A lane that
 * breaks gives everything back to the device at once, and keeps just its plain memory.
 */
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "base/clock.h"
#include "base/heap.h"
#include "base/log.h"
#include "base/pool.h"
#include "transport/budget.h"
#include "transport/verbs/state.h"

#define QUEUE_MIN 16
#define QUEUE_MAX 65534
/* A recoverable lane's messages have room for only the low bits of a limit. */
#define RECOVERABLE_QUEUE_MAX ((WIRE_SHORT_LIMIT_MASK + 1) / 2)
#define RING_MIN 4096U
#define RING_MAX (64 * 1024 * 1024U)
#define INLINE_MAX 1024
/* More than an adapter locks for the queues of one recoverable lane. */
#define QUEUES_BYTES ((size_t)64 * 1024)
/* How long a stopped queue pair gets to flush its receives. */
#define FLUSH_TIME (20 * MILLISECOND)
/* The most that fits a 256-byte request on ConnectX. A larger message costs a read over PCIe. */
#define INLINE_BYTES 220
#define INLINE_STEP 32

/*
 * A process's first recoverable lanes are roomy: they take what TCP would, at once. The rest lock
 * little, so that 200 fit in 8 MiB, and take less, as TCP does when memory is short.
 */
#define ROOMY_RING_BYTES (64 * 1024U)
#define ROOMY_LANE_BYTES (2ULL * ROOMY_RING_BYTES + QUEUES_BYTES)
#define ROOMY_SHARE 4 /* of the limit on locked memory */
#define MOST_ROOMY_LANES 1024

static const struct usual_sizes {
	uint32_t send_queue, recv_queue, buffer, first_ring;
} plain = {384, 384, 128 * 1024, 0}, roomy = {128, 256, 256 * 1024, ROOMY_RING_BYTES},
  lean = {32, 56, 256 * 1024, LEAST_RING_BYTES};

static bool may_be_roomy(void)
{
	struct rlimit limit = {0};

	sys_call(SYS_prlimit64, 0, RLIMIT_MEMLOCK, NULL, &limit);
	return device_share_count <
	       size_min(limit.rlim_cur / ROOMY_SHARE / ROOMY_LANE_BYTES, MOST_ROOMY_LANES);
}

static uint32_t choose(uint32_t asked, uint32_t usual, uint32_t least, uint32_t most)
{
	uint32_t value = asked ? asked : usual;

	return value < least ? least : (uint32_t)size_min(value, most);
}

/* A recoverable lane's size is a limit, so it rounds down; a plain one's rounds up. */
static uint32_t choose_ring(uint32_t asked, uint32_t usual, bool recoverable)
{
	uint32_t size =
		choose(asked, usual, recoverable ? 2 * LEAST_RING_BYTES : RING_MIN, RING_MAX);

	return UINT32_C(1) << (31 - __builtin_clz(recoverable ? size : 2 * size - 1));
}

static int fit_settings(struct verbs_lane *lane, struct ibv_context *context)
{
	struct verbs_settings *settings = &lane->settings;
	bool recoverable = settings->recoverable;
	const struct usual_sizes *usual = !recoverable ? &plain : may_be_roomy() ? &roomy : &lean;
	struct ibv_device_attr device;
	int error = verb_error(ibv_query_device(context, &device));

	if (error)
		return error;
	uint32_t most = (uint32_t)size_min(size_min(device.max_qp_wr, device.max_cqe / 2),
					   recoverable ? RECOVERABLE_QUEUE_MAX : QUEUE_MAX);
	settings->send_queue = choose(settings->send_queue, usual->send_queue, QUEUE_MIN, most);
	settings->recv_queue = choose(settings->recv_queue, usual->recv_queue, QUEUE_MIN, most);
	settings->inline_bytes = choose(settings->inline_bytes, INLINE_BYTES, 1, INLINE_MAX);
	settings->send_buffer = choose_ring(settings->send_buffer, usual->buffer, recoverable);
	settings->recv_buffer = choose_ring(settings->recv_buffer, usual->buffer, recoverable);
	settings->iomap_entries = recoverable ? 0 : wire_round_mappings(settings->iomap_entries);
	lane->first_ring = (uint32_t)size_min(
		usual->first_ring, size_min(settings->send_buffer, settings->recv_buffer));
	return 0;
}

/* Fresh pages show the peer nothing, and a fork must not copy them because they are pinned. */
static int map_region(const struct verbs_lane *lane, struct region *region, size_t size)
{
	region->area = (struct area){.bytes = pages_take(size), .size = (uint32_t)size};
	bool may_be_mapped = budget_charge_lane(size), may_be_resident = budget_charge_memory(size);

	if (!region->area.bytes ||
	    (lane->settings.recoverable && !(may_be_mapped && may_be_resident)))
		return -ENOMEM;
	/* Under mlockall() they would count against the limit that is the program's. */
	sys_call(SYS_munlock, region->area.bytes, size);
	sys_call(SYS_madvise, region->area.bytes, size, MADV_DONTDUMP);
	return (int)sys_call(SYS_madvise, region->area.bytes, size, MADV_DONTFORK);
}

int verbs_region_register(struct verbs_lane *lane, struct region *region, int access)
{
	if (!lane->domain)
		return -EPIPE;
	region->registration = fresh_errno(
		ibv_reg_mr(lane->domain, region->area.bytes, region->area.size, access));
	if (!region->registration)
		return cm_last_error();
	region->area.local_key = region->registration->lkey;
	region->area.remote_key = region->registration->rkey;
	return 0;
}

void verbs_region_deregister(struct region *region)
{
	if (region->registration)
		ibv_dereg_mr(region->registration);
	region->registration = NULL;
}

void verbs_region_unmap(struct region *region)
{
	if (!region->area.size)
		return;
	budget_refund_lane(region->area.size);
	budget_refund_memory(region->area.size);
	pages_give(region->area.bytes, region->area.size);
	region->area = (struct area){0};
}

/* Pinned for reading only, an untouched page could be replaced at our first write. */
int verbs_region_open(struct verbs_lane *lane, struct region *region, size_t size, int access)
{
	int error = map_region(lane, region, size);

	if (!error)
		error = verbs_region_register(lane, region, access | IBV_ACCESS_LOCAL_WRITE);
	if (error)
		verbs_region_unmap(region);
	return error;
}

void verbs_fail(struct verbs_lane *lane, const char *why)
{
	if (lane->failing)
		return;
	lane->failing = true;
	lane->failure = why;
	lane->allowance.sends = 0;
	service_post(&lane->chores);
}

void verbs_fail_unlocked(struct verbs_lane *lane, const char *why)
{
	lock_acquire(&lane->lock);
	verbs_fail(lane, why);
	lock_release(&lane->lock);
}

/*
 * The queue pair stops first, so that it acknowledges nothing that we do not take in. A device
 * that has gone flushes nothing, and `patience` is then 0.
 */
static void stop(struct verbs_lane *lane, const char *why, uint64_t patience)
{
	lock_acquire(&lane->resources_lock);
	uint64_t deadline = clock_after(patience);

	verbs_fail_unlocked(lane, why);
	if (!lane->qp ||
	    ibv_modify_qp(lane->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE))
		deadline = 0;
	for (;; sched_yield()) {
		bool last_look = !clock_until(deadline);

		device_poll(&lane->share);
		lock_acquire(&lane->lock);
		bool ended = lane->ended |= last_look;
		verbs_settle(lane);
		lock_release(&lane->lock);
		if (ended)
			break;
	}
	lock_release(&lane->resources_lock);
}

void verbs_lane_abandon(struct lane *base)
{
	struct verbs_lane *lane = verbs_lane_of(base);
	int saved_errno = errno;
	int cancel_state = device_call_begin();

	stop(lane, "it was abandoned", FLUSH_TIME);
	device_call_end(cancel_state);
	errno = saved_errno;
}

static int destroy_queue_pair(struct verbs_lane *lane)
{
	device_destroy_queue_pair(&lane->share, lane->cm);
	return 0;
}

/* Once nothing can be posted. Closing the id tells the peer. It stops at a call aside. */
static void release_resources(struct verbs_lane *lane, bool path_is_in_doubt)
{
	if (lane->aside.call)
		return;
	lock_acquire(&lane->resources_lock);
	lock_acquire(&lane->doorbell_lock);
	bool had_queue_pair = lane->qp;
	lane->qp = NULL;
	lock_release(&lane->doorbell_lock);
	if (had_queue_pair && path_is_in_doubt) {
		lock_release(&lane->resources_lock);
		verbs_call_aside(lane, destroy_queue_pair);
		return;
	}
	if (had_queue_pair)
		destroy_queue_pair(lane);
	device_unreserve(&lane->share);
	verbs_iomap_deregister(lane);
	verbs_region_deregister(&lane->memory);
	verbs_region_deregister(&lane->out.ring.grown);
	verbs_region_deregister(&lane->in.ring.grown);
	if (lane->domain)
		ibv_dealloc_pd(lane->domain);
	lane->domain = NULL;
	lock_release(&lane->resources_lock);
	verbs_id_close(&lane->id);
}

/* Without `why`, the lane has failed by itself. */
static void break_and_release(struct verbs_lane *lane, const char *why, uint64_t patience)
{
	if (lane->qp) {
		stop(lane, why, patience);
		log_debug("a verbs lane has ended: %s", lane->failure);
	}
	release_resources(lane, !why);
}

void verbs_lane_leave_device(struct lane *base)
{
	break_and_release(verbs_lane_of(base), "it has to give up its device", FLUSH_TIME);
}

void verbs_lane_event(struct verbs_id *id, const struct rdma_cm_event *event)
{
	struct verbs_lane *lane = container_of(id, struct verbs_lane, id);

	switch (event->event) {
	case RDMA_CM_EVENT_DEVICE_REMOVAL:
		break_and_release(lane, "its device was removed", 0);
		break;
	case RDMA_CM_EVENT_DISCONNECTED:
	case RDMA_CM_EVENT_REJECTED:
	case RDMA_CM_EVENT_CONNECT_ERROR:
	case RDMA_CM_EVENT_UNREACHABLE:
		break_and_release(lane, "the peer disconnected", FLUSH_TIME);
		break;
	case RDMA_CM_EVENT_ADDR_CHANGE:
		/* A bond has changed its port. Some devices carry the queue pair over. */
		verbs_post_soon(lane, PENDING_PROBE);
		break;
	default:
		break;
	}
}

static void lose_device(struct device_share *share)
{
	verbs_fail_unlocked(container_of(share, struct verbs_lane, share), "its device failed");
}

/* The sender grows first and then asks, so its ring always covers what the receiver grants. */
static void grow(struct verbs_lane *lane, struct ring *ring, size_t size)
{
	bool sends = ring == &lane->out.ring;

	if (!size || ring->has_tried_to_grow)
		return;
	ring->has_tried_to_grow = true;
	if (size <= ring->capacity)
		return;
	int error =
		verbs_region_open(lane, &ring->grown, size, sends ? 0 : IBV_ACCESS_REMOTE_WRITE);
	uint32_t answer = 0;

	lock_acquire(&lane->lock);
	if (error) {
		verbs_add_news(lane, LANE_CRAMPED);
		answer = sends ? 0 : wire_encode_signal(WIRE_SIGNAL_CRAMPED, 0);
	} else if (sends) {
		ring_grow(ring, lane->out.released + ring->capacity);
		answer = wire_encode_signal(WIRE_SIGNAL_GROW, (uint8_t)__builtin_ctzl(size));
	} else {
		ring_grow(ring, lane->in.granted);
		atomic_store(&lane->in.attend_at, 0);
	}
	if (answer)
		verbs_queue_signal(lane, (struct signal){.message = answer});
	verbs_settle(lane);
	lock_release(&lane->lock);
}

void verbs_do_chores(struct job *job)
{
	struct verbs_lane *lane = container_of(job, struct verbs_lane, chores);

	lock_acquire(&lane->lock);
	bool failing = lane->failing;
	size_t send_size = lane->out.ring.wanted;
	size_t recv_size = size_min(lane->in.ring.wanted, lane->settings.recv_buffer);
	lock_release(&lane->lock);

	if (lane->started && failing) {
		break_and_release(lane, NULL, FLUSH_TIME);
	} else if (lane->started) {
		grow(lane, &lane->out.ring, send_size);
		grow(lane, &lane->in.ring, recv_size);
	} else if (!failing) {
		/* A message proves the connection, even if the peer's confirmation was lost. */
		rdma_notify(lane->cm, IBV_EVENT_COMM_EST);
	}
}

void verbs_lane_destroy(struct lane *base)
{
	struct verbs_lane *lane = verbs_lane_of(base);

	lock_acquire(&lane->lock);
	base->notify = NULL;
	bool is_unanswered = lane->failure || lane->queue.marks_made != lane->queue.marks_done;
	lane->failing = lane->ended = true;
	lock_release(&lane->lock);

	lane->is_destroyed = true;
	/* A connect that still waits for its thread is of no use now. */
	if (lane->qp && lane->aside.link.list) {
		list_remove(&lane->aside.link);
		lane->aside.call = NULL;
	}
	release_resources(lane, is_unanswered);
	if (lane->aside.call)
		return;
	device_leave(&lane->share);
	service_cancel(&lane->chores);
	service_cancel(&lane->probe);
	service_cancel(&lane->late_confirmation);
	service_cancel(&lane->watch.job);
	verbs_iomap_free(lane);
	verbs_region_unmap(&lane->iomap.bounce);
	verbs_region_unmap(&lane->memory);
	verbs_region_unmap(&lane->out.ring.grown);
	verbs_region_unmap(&lane->in.ring.grown);
	heap_give(lane);
	service_release();
}

/*
 * No call tells how much a device takes inline. Some refuse too much, with no one error for that,
 * and others grant less in silence.
 */
static int create_queue_pair(struct verbs_lane *lane)
{
	struct verbs_settings *settings = &lane->settings;

	for (uint32_t size = settings->inline_bytes;; size = (size - 1) & -INLINE_STEP) {
		struct ibv_qp_init_attr attributes = {
			.send_cq = lane->share.cq,
			.recv_cq = lane->share.cq,
			.cap = {settings->send_queue, settings->recv_queue, 1, 1, size},
			.qp_type = IBV_QPT_RC,
		};

		if (!rdma_create_qp(lane->cm, lane->domain, &attributes)) {
			const struct ibv_qp_cap *granted = &attributes.cap;

			settings->inline_bytes = (uint32_t)size_min(size, granted->max_inline_data);
			settings->send_queue =
				(uint32_t)size_min(settings->send_queue, granted->max_send_wr);
			settings->recv_queue =
				(uint32_t)size_min(settings->recv_queue, granted->max_recv_wr);
			lane->qp = lane->cm->qp;
			return 0;
		}
		if (!size)
			return cm_last_error();
	}
}

/*
 * An adapter's queues lock memory too, and it gives the same error when it has run out of either.
 */
static enum verbs_shortage why_no_queue(struct verbs_lane *lane)
{
	struct region trial = {0};
	bool is_unlockable = !map_region(lane, &trial, QUEUES_BYTES) &&
			     verbs_region_register(lane, &trial, IBV_ACCESS_LOCAL_WRITE);

	verbs_region_deregister(&trial);
	verbs_region_unmap(&trial);
	return is_unlockable ? VERBS_SHORT_OF_LOCKED_MEMORY : VERBS_SHORT_OF_QUEUES;
}

static int create_queues(struct verbs_lane *lane, enum verbs_shortage *shortage)
{
	struct ibv_context *context = lane->cm->verbs;
	int error = fit_settings(lane, context);

	if (error)
		return error;
	lane->domain = fresh_errno(ibv_alloc_pd(context));
	if (!lane->domain) {
		*shortage = VERBS_SHORT_OF_QUEUES;
		return cm_last_error();
	}
	error = device_reserve(&lane->share, context,
			       lane->settings.send_queue + lane->settings.recv_queue);
	if (error && error != -ENOBUFS)
		return error;
	if (!error)
		error = create_queue_pair(lane);
	/* EINVAL comes from a request that its sender has withdrawn. */
	if (error && error != -EINVAL)
		*shortage = why_no_queue(lane);
	return error;
}

static int create_resources(struct verbs_lane *lane, enum verbs_shortage *shortage)
{
	int error = create_queues(lane, shortage);

	if (error)
		return error;
	error = map_region(lane, &lane->memory, verbs_memory_size(lane));
	if (error)
		return error;
	error = verbs_region_register(
		lane, &lane->memory,
		IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
			(lane->settings.recoverable || lane->iwarp ? IBV_ACCESS_REMOTE_READ : 0));
	if (error) {
		*shortage = VERBS_SHORT_OF_LOCKED_MEMORY;
		return error;
	}
	lock_acquire(&lane->lock);
	verbs_lay_out(lane);
	error = verbs_post_receives(lane);
	lock_release(&lane->lock);
	return error;
}

int verbs_lane_create(struct verbs_setup *setup, bool passive)
{
	struct rdma_cm_id *cm = setup->id.cm;

	if (!cm->verbs)
		return -ENODEV;
	struct verbs_lane *lane = heap_take(sizeof(*lane));
	if (!lane)
		return -ENOMEM;
	/* A hold cannot fail on the thread itself. */
	service_hold();
	lane->settings = setup->settings;
	lane->passive = passive;
	lane->iwarp = verbs_is_iwarp(cm);
	lane->cm = cm;
	lane->setup = setup;
	lane->share.complete = verbs_complete;
	lane->share.lose = lose_device;
	lane->chores.run = verbs_do_chores;
	verbs_watch_init(lane, setup->patience);

	int error = create_resources(lane, &setup->shortage);
	if (error) {
		verbs_lane_destroy(&lane->base);
		return error;
	}
	setup->settings = lane->settings;
	setup->lane = lane;
	return 0;
}
