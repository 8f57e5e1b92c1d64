#include "stream/share.h"

#include <sys/mman.h>
#include <unistd.h>

#include "base/fork.h"
#include "base/log.h"
#include "base/pool.h"
#include "stream/remainder.h"
#include "wait/descriptor.h"

/* Address space for remainders; only what is used is ever resident. */
#define REMAINDER_SPACE ((size_t)16 * 1024 * 1024)
#define RING_INTERVAL (20 * MILLISECOND)

/* A share's state is one of these, with the user's process number above it for the middle two. */
enum {
	SHARE_FREE,
	SHARE_USED,
	SHARE_LANE,
	SHARE_PINNED,
	SHARE_USER_UNIT,
};

/* In shared memory. The plain fields are written before the state that gives them meaning. */
struct share {
	_Atomic uint32_t state; /* a futex */
	_Atomic int holders;	/* too high if one was killed, which costs a needless hand-back */
	_Atomic bool wanted;
	struct bell_address owner; /* with SHARE_LANE */
	uint64_t inode;
	struct remainder remainder; /* with SHARE_PINNED */
};

/* What one fork made. It is at the same address in every relative. */
struct share_region {
	_Atomic size_t used_bytes;
	struct share shares[];
};

/* This process's view of a region. */
struct share_block {
	_Atomic size_t references;
	struct share_region *region;
	size_t bytes, count, capacity;
};

static struct pool block_pool = {.size = sizeof(struct share_block)};

/* These are used only between the steps of a fork, which the service's lock keeps apart. */
static struct share_block *new_block;
static size_t unshared_count;
static unsigned fork_count;

/* The child of vfork() acts for its parent. */
static uint32_t own_state(uint32_t mode)
{
	return (uint32_t)fork_memory_owner() * SHARE_USER_UNIT + mode;
}

static bool change_state(struct share *share, uint32_t from, uint32_t to)
{
	return atomic_compare_exchange_strong(&share->state, &from, to);
}

static bool owner_has_died(uint32_t state)
{
	return sys_call(SYS_kill, state / SHARE_USER_UNIT, 0) == -ESRCH;
}

static void fetch_from_owner(struct stream *stream, uint32_t state)
{
	struct share *share = stream->share;
	uint64_t deadline = clock_after(HAND_BACK_LIMIT);

	share->wanted = true;
	while (share->state == state && clock_until(deadline) && !owner_has_died(state)) {
		bell_ring_once(&share->owner);
		futex_wait_until(&share->state, state, clock_after(RING_INTERVAL));
	}
	if (!change_state(share, state, SHARE_PINNED))
		return;
	log_error("resetting the connection on descriptor %d: its owner did not hand it back",
		  stream->machine.leg);
	leg_reset(stream->machine.leg);
}

/* True if this process is the only user. */
static bool become_user(struct stream *stream)
{
	struct share *share = stream->share;

	for (;;) {
		uint32_t state = share->state;

		if (state == SHARE_PINNED)
			return false;
		if (state == own_state(SHARE_USED) || state == own_state(SHARE_LANE))
			return true;
		if (state % SHARE_USER_UNIT == SHARE_LANE)
			fetch_from_owner(stream, state);
		else
			change_state(share, state,
				     state == SHARE_FREE ? own_state(SHARE_USED) : SHARE_PINNED);
	}
}

void share_claim(struct stream *stream)
{
	stream_lock(stream);
	bool loses_lane = false;
	if (!stream->claimed && !become_user(stream) && stream->stage != STAGE_LANE) {
		struct share *share = stream->share;

		stream_stay_on_tcp(stream, REASON_SHARED);
		stream->inode = share->inode;
		if (share->remainder.bytes)
			remainder_install(stream, &share->remainder);
		loses_lane = stream->endpoint.managed;
	}
	stream->claimed = true;
	stream_unlock(stream);
	if (loses_lane)
		endpoint_set_managed(&stream->endpoint, false);
}

static void describe_lane(const struct stream *stream)
{
	stream->share->owner = stream->bell.own;
	stream->share->inode = stream->inode;
}

bool share_take_for_lane(struct stream *stream)
{
	struct share *share = stream->share;

	if (!share)
		return true;
	change_state(share, SHARE_FREE, own_state(SHARE_USED));
	if (share->state != own_state(SHARE_USED))
		return false;
	describe_lane(stream);
	return change_state(share, own_state(SHARE_USED), own_state(SHARE_LANE));
}

bool share_is_wanted(const struct stream *stream)
{
	return stream->share && stream->share->wanted;
}

void share_pin(struct stream *stream)
{
	struct share *share = stream->share;

	if (share && atomic_exchange(&share->state, SHARE_PINNED) != SHARE_PINNED)
		futex_wake_all(&share->state);
}

void share_leave_remainder(struct stream *stream)
{
	struct share *share = stream->share;

	if (!share || share->state == SHARE_PINNED)
		return;
	const struct share_block *block = stream->share_block;
	size_t size = remainder_size(stream, stream->machine.leg);
	size_t offset = atomic_fetch_add(&block->region->used_bytes, size);
	bool fits = offset + size <= block->bytes;

	share->remainder = (struct remainder){.bytes = (char *)block->region + (fits ? offset : 0),
					      .size = fits ? size : 0};
	remainder_copy(stream, stream->machine.leg, &share->remainder);
	share_pin(stream);
}

bool share_set_held(struct stream *stream, bool held)
{
	struct share *share = stream->share;

	if (!share)
		return false;
	if (held != stream->holds_share)
		share->holders += held ? 1 : -1;
	stream->holds_share = held;
	if (!held && change_state(share, own_state(SHARE_USED), SHARE_FREE))
		stream->claimed = false;
	return share->holders > held;
}

static void put_block(struct share_block *block)
{
	if (!block || --block->references)
		return;
	munmap(block->region, block->bytes);
	pool_give(&block_pool, block);
}

void share_release(struct stream *stream)
{
	put_block(stream->share_block);
}

static struct share_block *make_block(size_t capacity)
{
	size_t used = sizeof(struct share_region) + capacity * sizeof(struct share);
	struct share_block *block = pool_take(&block_pool);
	struct share_region *region = mmap(NULL, used + REMAINDER_SPACE, PROT_READ | PROT_WRITE,
					   MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	if (block && region != MAP_FAILED) {
		region->used_bytes = used;
		block->references = 1;
		block->region = region;
		block->bytes = used + REMAINDER_SPACE;
		block->capacity = capacity;
		return block;
	}
	if (block)
		pool_give(&block_pool, block);
	if (region != MAP_FAILED)
		munmap(region, used + REMAINDER_SPACE);
	return NULL;
}

static bool needs_share(const struct stream *stream)
{
	return stream && !stream->share && stream->stage != STAGE_PINNED;
}

static void count_unshared(struct endpoint *endpoint, int fd)
{
	(void)fd;
	unshared_count += needs_share(stream_of(endpoint));
}

static void add_share(struct stream *stream)
{
	if (!new_block || new_block->count == new_block->capacity) {
		stream_stay_on_tcp(stream, REASON_NO_MEMORY);
		return;
	}
	struct share *share = &new_block->region->shares[new_block->count++];
	new_block->references++;
	stream->share_block = new_block;
	stream->share = share;
	stream->holds_share = true;
	share->holders = 1;
	share->state = own_state(SHARE_USED);
	if (stream->stage == STAGE_LANE) {
		describe_lane(stream);
		share->state = own_state(SHARE_LANE);
	}
}

static void prepare_stream(struct endpoint *endpoint, int fd)
{
	struct stream *stream = stream_of(endpoint);

	(void)fd;
	if (!stream || stream->fork_count == fork_count)
		return;
	stream_lock(stream);
	stream->fork_count = fork_count;
	if (needs_share(stream))
		add_share(stream);
	if (stream->share)
		stream->share->holders++;
	/* Either process may go on with it, unless another thread of ours is using it right now. */
	if (stream->share && stream->stage < STAGE_LANE) {
		stream->claimed = false;
		if (!stream->blind_sends && !endpoint->blind_waits)
			change_state(stream->share, own_state(SHARE_USED), SHARE_FREE);
	}
	stream_unlock(stream);
}

static void prepare_for_fork(void)
{
	int saved_errno = errno;

	fork_count++;
	unshared_count = 0;
	descriptor_visit(count_unshared);
	new_block = unshared_count ? make_block(unshared_count) : NULL;
	descriptor_visit(prepare_stream);
	put_block(new_block);
	errno = saved_errno;
}

/* The lane, the job and the other threads stay with the parent. */
static void restart_stream(struct endpoint *endpoint, int fd)
{
	struct stream *stream = stream_of(endpoint);

	if (!stream)
		return;
	struct machine *machine = &stream->machine;
	bool had_job = stream->stage == STAGE_PAIRING || stream->stage == STAGE_LANE;

	stream->rx_lock = stream->tx_lock = (struct lock){0};
	stream->blind_sends = 0;
	stream->pin_waiters = 0;
	machine->leg = fd;
	stream->claimed = !stream->share || (stream->stage == STAGE_PINNED && stream->claimed);
	if (!had_job)
		return;
	/* Without a share, nobody can fetch what the parent's lane holds. */
	bool is_lost = !stream->share && stream->stage == STAGE_LANE;
	*machine = (struct machine){.leg = fd,
				    .connected_here = machine->connected_here,
				    .tcp_sent = machine->tcp_sent,
				    .tcp_received = machine->tcp_received,
				    .tx = TX_DONE,
				    .rx = RX_DONE,
				    .error = is_lost ? ECONNRESET : 0};
	stream->job = (struct job){.run = stream_run_job};
	stream->rx_settled = stream->tx_settled = false;
	stream->is_pairing = stream->is_watched = stream->stopped = false;
	stream->wants_trim = false;
	stream->watched_events = 0;
	stream->tick_at = 0;
	stream->give_up_at = 0;
	stream->record->path = PATH_TCP;
	stream->record->reason = stream->stage == STAGE_LANE ? REASON_SHARED : REASON_NOT_BUSY;
	stream->stage = stream->share ? STAGE_COUNTING : STAGE_PINNED;
	endpoint_put(endpoint);
}

static void restart_in_child(void)
{
	streams_forget_draining();
	descriptor_visit(restart_stream);
}

__attribute__((constructor)) static void register_fork_hooks(void)
{
	static const struct fork_hooks hooks = {.prepare = prepare_for_fork,
						.child = restart_in_child};

	fork_register(FORK_STREAMS, &hooks);
}
