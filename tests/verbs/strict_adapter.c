/*
 * A layer over Soft-RoCE that forgives as little as a real adapter may. It is preloaded, and
 * `scripts/lab --device strict` does that for every program.
 *
 *	- A poll gives one completion at a time, and no length for a write with an immediate.
 *	- A message that finds no receive is not sent again.
 *	- Nothing goes inline: queue pairs in turn refuse it, and grant none in silence.
 *	- The limits are small, and a lost packet is resent after half a second at the soonest.
 *	- A key of 0 is refused, even for an empty write.
 *	- A receive's list of parts is read, however long it is said to be.
 *	- A failure leaves errno stale or negative, in turn.
 *	- Queues lock memory.
 *	- ECE options take effect at the next transition, and ends that disagree cannot talk.
 *	- The kernel seems to be one that shares pinned pages at fork().
 *
 * Words in $TEST_STRICT add what would defeat other tests:
 *
 *	gone        destroying gives EIO, as after a device has been removed by force
 *	lenient     plain Soft-RoCE, for a program that cannot run on such an adapter
 *	hns         32 bytes go inline, and more are cut to that in silence
 *	slow        destroying a queue pair takes until the word is taken back
 *	unlocked    a poll beside the destruction of a queue pair aborts the program
 *	infiniband  ports are InfiniBand's, so that ibacm is asked
 *
 * The distribution's librdmacm is a peer and not under test, so its programs get plain Soft-RoCE.
 */
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr

#define MOST_REQUESTS 128
#define MOST_COMPLETIONS 511
#define COMPLETION_BYTES 64
#define QUEUE_PAIR_BYTES (8 * 1024)
#define VENDOR 0x15B3
#define QUEUE_LIMIT 4096
#define CLAMPED_INLINE 32
/* 4.096 microseconds times 2 to this power. */
#define LEAST_TIMEOUT 17

static void *real_dlopen(const char *file, int mode)
{
	return ((__typeof__(dlopen) *)dlsym(RTLD_NEXT, "dlopen"))(file, mode);
}

/* With RTLD_NOLOAD the handle is the true one, even if a second copy of this layer is loaded. */
static void *libibverbs(void)
{
	static void *_Atomic handle;

	if (!handle)
		handle = real_dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD);
	return handle;
}

#define REAL(name)                                                                                 \
	({                                                                                         \
		static void *_Atomic real;                                                         \
		if (!real)                                                                         \
			real = dlsym(libibverbs(), #name);                                         \
		(__typeof__(&(name)))atomic_load(&real);                                           \
	})

/* The preload looks for libibverbs' functions in the handle that it gets here. */
void *dlopen(const char *file, int mode)
{
	if (!file || mode & RTLD_NOLOAD || strcmp(file, "libibverbs.so.1") != 0)
		return real_dlopen(file, mode);
	return real_dlopen(file, RTLD_NOW | RTLD_GLOBAL) && libibverbs() ? real_dlopen(NULL, mode)
									 : NULL;
}

static bool plays(const char *word)
{
	const char *words = getenv("TEST_STRICT");

	return words && strstr(words, word);
}

static bool is_lenient;

__attribute__((constructor)) static void look_for_upstream(void)
{
	/* Later, a test of shortages may make this fail. */
	libibverbs();
	is_lenient = plays("lenient");
	for (const struct link_map *map = _r_debug.r_map; map; map = map->l_next)
		is_lenient |= strstr(map->l_name, "-linux-gnu/librdmacm.so") != NULL;
}

static void *refuse(int error, int stale)
{
	static _Atomic unsigned turn;

	errno = turn++ % 2 ? -error : stale;
	return NULL;
}

/* What a queue has beside the device's own part. */
static struct queue {
	void *_Atomic owner;
	struct ibv_mr *locked;
	uint32_t options, asked_options, inline_bytes;
} queues[QUEUE_LIMIT];

static struct queue *queue_of(const void *owner)
{
	for (struct queue *queue = queues; queue < queues + QUEUE_LIMIT; queue++)
		if (queue->owner == owner)
			return queue;
	return NULL;
}

static struct queue *lock_memory(struct ibv_context *context, size_t size)
{
	void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct ibv_pd *domain = pages == MAP_FAILED ? NULL : REAL(ibv_alloc_pd)(context);
	struct ibv_mr *locked =
		domain ? REAL(ibv_reg_mr)(domain, pages, size, IBV_ACCESS_LOCAL_WRITE) : NULL;

	for (struct queue *queue = queues; locked && queue < queues + QUEUE_LIMIT; queue++) {
		if (atomic_compare_exchange_strong(&queue->owner, &(void *){NULL}, queue)) {
			queue->locked = locked;
			return queue;
		}
	}
	if (domain)
		REAL(ibv_dealloc_pd)(domain);
	if (pages != MAP_FAILED)
		munmap(pages, size);
	return NULL;
}

static void unlock_memory(struct queue *queue)
{
	if (!queue)
		return;
	struct ibv_mr locked = *queue->locked;

	REAL(ibv_dereg_mr)(queue->locked);
	REAL(ibv_dealloc_pd)(locked.pd);
	munmap(locked.addr, locked.length);
	queue->owner = NULL;
}

static void *give_to(struct queue *queue, void *owner)
{
	int error = errno;

	if (owner)
		queue->owner = owner;
	else
		unlock_memory(queue);
	errno = error;
	return owner;
}

static struct ibv_context_ops device;
static struct ibv_cq *_Atomic losing_a_queue_pair;

static int poll_one(struct ibv_cq *cq, int room, struct ibv_wc *completion)
{
	if (cq == losing_a_queue_pair)
		abort();
	int count = device.poll_cq(cq, room > 0, completion);

	if (count > 0 && completion->opcode == IBV_WC_RECV_RDMA_WITH_IMM)
		completion->byte_len = 0;
	return count;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **refused)
{
	for (*refused = first; *refused; *refused = (*refused)->next) {
		const struct ibv_send_wr *request = *refused;

		if (request->send_flags & IBV_SEND_INLINE &&
		    (!request->num_sge || request->sg_list->length > queue_of(qp)->inline_bytes))
			return -EINVAL;
		if (request->opcode == IBV_WR_RDMA_WRITE && !request->wr.rdma.rkey)
			return -EINVAL;
	}
	return device.post_send(qp, first, refused);
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *first, struct ibv_recv_wr **refused)
{
	for (*refused = first; *refused; *refused = (*refused)->next)
		if ((*refused)->sg_list && !(*refused)->num_sge)
			return -EINVAL;
	return device.post_recv(qp, first, refused);
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */

struct ibv_context *ibv_open_device(struct ibv_device *which)
{
	struct ibv_context *context = REAL(ibv_open_device)(which);

	if (!context || is_lenient)
		return context;
	if (!device.poll_cq)
		device = context->ops;
	context->ops.poll_cq = poll_one;
	context->ops.post_send = post_send;
	context->ops.post_recv = post_recv;
	return context;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *limits)
{
	int result = REAL(ibv_query_device)(context, limits);

	if (!is_lenient) {
		limits->max_qp_wr = MOST_REQUESTS;
		limits->max_cqe = MOST_COMPLETIONS;
	}
	return result;
}

int ibv_query_port(struct ibv_context *context, uint8_t number, struct _compat_ibv_port_attr *port)
{
	int result = REAL(ibv_query_port)(context, number, port);

	if (plays("infiniband"))
		((struct ibv_port_attr *)port)->link_layer = IBV_LINK_LAYER_INFINIBAND;
	return result;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *owner,
			     struct ibv_comp_channel *channel, int vector)
{
	int stale = errno;

	if (is_lenient)
		return REAL(ibv_create_cq)(context, entries, owner, channel, vector);
	if (entries > MOST_COMPLETIONS)
		return refuse(EINVAL, stale);
	struct queue *queue = lock_memory(context, ((size_t)entries + 1) * COMPLETION_BYTES);
	if (!queue)
		return refuse(ENOMEM, stale);
	return give_to(queue, REAL(ibv_create_cq)(context, entries, owner, channel, vector));
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
	struct ibv_comp_channel *channel = cq->channel;
	struct queue *queue = queue_of(cq);
	int error = REAL(ibv_destroy_cq)(cq);

	if (error)
		return error;
	unlock_memory(queue);
	if (!plays("gone"))
		return 0;
	/* libibverbs takes a queue that it could not destroy to be using its channel still. */
	if (channel)
		channel->refcnt++;
	return EIO;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *wanted)
{
	const struct ibv_qp_cap *sizes = &wanted->cap;
	int stale = errno;

	if (is_lenient)
		return REAL(ibv_create_qp)(domain, wanted);
	static _Atomic unsigned turn;
	bool refuses_inline = sizes->max_inline_data && !plays("hns") && turn++ % 3 == 0;
	uint32_t inline_bytes = plays("hns") ? CLAMPED_INLINE : 0;

	if (sizes->max_inline_data < inline_bytes)
		inline_bytes = sizes->max_inline_data;
	if (refuses_inline || sizes->max_send_wr > MOST_REQUESTS ||
	    sizes->max_recv_wr > MOST_REQUESTS)
		return refuse(EINVAL, stale);
	struct queue *queue = lock_memory(domain->context, QUEUE_PAIR_BYTES);
	if (!queue)
		return refuse(ENOMEM, stale);
	struct ibv_qp *qp = REAL(ibv_create_qp)(domain, wanted);
	wanted->cap.max_inline_data = queue->inline_bytes = inline_bytes;
	/* Queue pairs differ in what they can do. */
	queue->options = queue->asked_options = qp && qp->qp_num % 2 ? 0x3 : 0x5;
	return give_to(queue, qp);
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
	struct queue *queue = queue_of(qp);

	while (plays("slow"))
		usleep(1000);
	if (plays("unlocked")) {
		losing_a_queue_pair = qp->recv_cq;
		usleep(100000);
		losing_a_queue_pair = NULL;
	}
	int error = REAL(ibv_destroy_qp)(qp);

	if (error)
		return error;
	unlock_memory(queue);
	return plays("gone") ? EIO : 0;
}

int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
	const struct queue *queue = queue_of(qp);

	if (!queue)
		return EOPNOTSUPP;
	*ece = (struct ibv_ece){.vendor_id = VENDOR, .options = queue->options};
	return 0;
}

int ibv_set_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
	struct queue *queue = queue_of(qp);

	if (!queue)
		return EOPNOTSUPP;
	queue->asked_options = ece->options;
	return 0;
}

/* The options shift the packets' numbers, so ends that disagree take no packet of each other's. */
int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int mask)
{
	struct queue *queue = queue_of(qp);

	if (!queue || qp->qp_type != IBV_QPT_RC)
		return REAL(ibv_modify_qp)(qp, attributes, mask);
	struct ibv_qp_attr changed = *attributes;
	if (mask & IBV_QP_STATE && attributes->qp_state <= IBV_QPS_RTR)
		queue->options &= queue->asked_options;
	changed.rq_psn ^= queue->options << 16;
	changed.sq_psn ^= queue->options << 16;
	changed.rnr_retry = 0;
	if (changed.timeout && changed.timeout < LEAST_TIMEOUT)
		changed.timeout = LEAST_TIMEOUT;
	return REAL(ibv_modify_qp)(qp, &changed, mask);
}

static _Atomic bool guards_against_fork;

enum ibv_fork_status ibv_is_fork_initialized(void)
{
	return guards_against_fork ? IBV_FORK_ENABLED : IBV_FORK_DISABLED;
}

int ibv_fork_init(void)
{
	guards_against_fork = true;
	return 0;
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
