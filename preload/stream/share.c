/* The fork protocol: share.h has its terms and states. */
#include "stream/share.h"

#include <sys/mman.h>
#include <unistd.h>

#include "base/fork.h"
#include "base/log.h"
#include "base/pool.h"
#include "stream/remainder.h"
#include "wait/descriptor.h"

/* For the remainders of one fork's streams. It is mapped only while one is copied. */
#define REMAINDER_SPACE ((size_t)64 * 1024 * 1024)
#define RING_INTERVAL (20 * MILLISECOND)

/* A share's state is one of these, with the user's process number above it for the middle two. */
enum {
	SHARE_FREE,
	SHARE_USED,
	SHARE_LEASED,
	SHARE_PINNED,
	SHARE_USER_UNIT,
};

/* In shared memory. The plain fields are written before the state that gives them meaning. */
struct share {
	_Atomic uint32_t state; /* a futex */
	_Atomic int holders;	/* too high if one was killed, which costs a needless resend */
	_Atomic bool wanted;
	struct bell_address owner; /* with SHARE_LEASED */
	uint64_t inode;
	/* With SHARE_PINNED. */
	bool has_remainder, remainder_is_cut;
	size_t remainder_offset, remainder_size;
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
	size_t mapped_bytes, total_bytes, count, capacity;
	struct heirs relatives;
};

/* Rung by a forked process that needs a socket back on TCP. It is open while there is a lane. */
static struct bell owners_bell;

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

/* A second view of the region, as far as the share's remainder; or NULL. */
static char *map_remainder(const struct sharing *sharing)
{
	const struct share *share = sharing->share;
	void *view = mremap(sharing->block->region, 0,
			    share->remainder_offset + share->remainder_size, MREMAP_MAYMOVE);

	return view == MAP_FAILED ? NULL : view;
}

static struct remainder remainder_in(const struct share *share, char *view)
{
	if (!view)
		return (struct remainder){.is_cut = true};
	return (struct remainder){view + share->remainder_offset, share->remainder_size,
				  share->remainder_is_cut};
}

static void take_remainder(struct stream *stream)
{
	const struct share *share = stream->sharing.share;
	char *view = map_remainder(&stream->sharing);
	const struct remainder remainder = remainder_in(share, view);

	stream->inode = share->inode;
	remainder_install(stream, &remainder);
	pages_give(view, share->remainder_offset + share->remainder_size);
	stay_for_good(stream, REASON_PEER_CLOSED);
}

void share_leave_remainder(struct stream *stream)
{
	struct share *share = stream->sharing.share;

	if (!share || share->state == SHARE_PINNED)
		return;
	const struct share_block *block = stream->sharing.block;
	size_t size = lease_remainder_size(stream->lease, stream->leg.fd);
	size_t offset = atomic_fetch_add(&block->region->used_bytes, size);
	bool fits = offset + size <= block->total_bytes;

	share->remainder_offset = fits ? offset : block->mapped_bytes;
	share->remainder_size = fits ? size : 0;
	char *view = map_remainder(&stream->sharing);
	struct remainder remainder = remainder_in(share, view);
	lease_copy_remainder(stream->lease, stream->leg.fd, &remainder);
	pages_give(view, share->remainder_offset + share->remainder_size);
	share->remainder_size = remainder.size;
	share->remainder_is_cut = remainder.is_cut;
	share->has_remainder = true;
	share_pin(stream);
}

/* Its bell goes with its descriptors, so before anybody has waited for it. */
static bool ring_owner(const struct share *share, uint32_t state)
{
	return bell_ring_once(&share->owner) &&
	       sys_call(SYS_kill, state / SHARE_USER_UNIT, 0) != -ESRCH;
}

static void fetch_from_owner(struct stream *stream, uint32_t state)
{
	struct share *share = stream->sharing.share;

	share->wanted = true;
	while (share->state == state && ring_owner(share, state))
		futex_wait_until(&share->state, state, clock_after(RING_INTERVAL));
	if (!change_state(share, state, SHARE_PINNED))
		return;
	log_error("resetting the connection on descriptor %d: the process with its lane has died",
		  stream->leg.fd);
	leg_reset(stream->leg.fd);
}

/* True if this process is the only user. */
static bool become_user(struct stream *stream)
{
	struct share *share = stream->sharing.share;

	for (;;) {
		uint32_t state = share->state;

		if (state == SHARE_PINNED)
			return false;
		if (state == own_state(SHARE_USED) || state == own_state(SHARE_LEASED))
			return true;
		if (state % SHARE_USER_UNIT == SHARE_LEASED)
			fetch_from_owner(stream, state);
		else
			change_state(share, state,
				     state == SHARE_FREE ? own_state(SHARE_USED) : SHARE_PINNED);
	}
}

void share_count_as_heirs(const struct stream *stream, struct heirs *heirs)
{
	if (stream->sharing.share)
		heirs_merge(heirs, &stream->sharing.block->relatives);
}

void share_give_up(struct stream *stream)
{
	if (stream->sharing.share)
		stay_for_heirs(stream, &stream->sharing.block->relatives, REASON_SHARED);
}

void share_claim(struct stream *stream)
{
	stream_lock(stream);
	bool was_copied_with_lease = !stream->claimed && !stream->lease && stream->endpoint.managed;
	if (!stream->claimed && stream->sharing.share && !become_user(stream) && !stream->lease) {
		share_give_up(stream);
		if (stream->sharing.share->has_remainder)
			take_remainder(stream);
	}
	stream->claimed = true;
	bool is_plain = was_copied_with_lease && !stream->leg.error && !stream->wishes.closed;
	stream_unlock(stream);
	if (is_plain)
		endpoint_set_managed(&stream->endpoint, false);
}

static bool is_wanted(const struct stream *stream)
{
	return stream->sharing.share && stream->sharing.share->wanted;
}

static void wake_if_wanted(struct endpoint *endpoint, int fd)
{
	struct stream *stream = stream_of(endpoint);

	(void)fd;
	if (!stream || stream->stage != STAGE_LANE)
		return;
	stream_lock(stream);
	if (is_wanted(stream))
		booking_wake(stream);
	stream_unlock(stream);
}

static void look_for_wanted(struct job *job)
{
	(void)job;
	descriptor_visit(wake_if_wanted);
}

static void answer_bell(struct bell *bell)
{
	static struct job look = {.run = look_for_wanted};

	(void)bell;
	service_post(&look);
}

/* The doorbell takes its bells with it when our thread goes. */
static void forget_bell(struct job *job)
{
	(void)job;
	owners_bell.rung = NULL;
}

int share_open_bell(void)
{
	static struct job cleanup = {.run = forget_bell};

	if (owners_bell.rung)
		return 0;
	owners_bell = (struct bell){.rung = answer_bell};
	int error = bell_open(&owners_bell);
	if (error)
		owners_bell.rung = NULL;
	else
		service_on_stop(&cleanup);
	return error;
}

static void describe_lease(struct stream *stream)
{
	stream->sharing.share->owner = owners_bell.own;
	stream->sharing.share->inode = stream_inode(stream);
}

bool share_take_for_lease(struct stream *stream)
{
	struct share *share = stream->sharing.share;

	if (!share)
		return true;
	change_state(share, SHARE_FREE, own_state(SHARE_USED));
	if (share->state == own_state(SHARE_USED)) {
		describe_lease(stream);
		if (change_state(share, own_state(SHARE_USED), own_state(SHARE_LEASED)))
			return true;
	}
	/* Our thread is not the program: it takes the socket from nobody, and waits for nobody. */
	stream->claimed = false;
	return false;
}

void share_end_lease(struct stream *stream)
{
	struct share *share = stream->sharing.share;

	if (!share)
		return;
	if (stream->stay.for_good || stream->stay.heirs_reason)
		share_pin(stream);
	else if (change_state(share, own_state(SHARE_LEASED), own_state(SHARE_USED)))
		futex_wake_all(&share->state);
}

void share_heed_relatives(struct stream *stream)
{
	if (is_wanted(stream) && !stream->stay.heirs_reason && !stream->wishes.closed)
		share_give_up(stream);
}

void share_serve_relatives(struct stream *stream)
{
	const struct machine *machine = lease_machine(stream->lease);

	if (!is_wanted(stream) && !stream->wishes.shared)
		return;
	if (machine_is_stranded(machine))
		share_leave_remainder(stream);
	else if (machine_is_released(machine))
		share_pin(stream);
}

void share_pin(struct stream *stream)
{
	struct share *share = stream->sharing.share;

	if (!share)
		return;
	/* Only its owner may say that a lease has let the socket go. */
	for (uint32_t state = share->state; state != SHARE_PINNED; state = share->state) {
		if (state % SHARE_USER_UNIT == SHARE_LEASED && state != own_state(SHARE_LEASED))
			return;
		if (change_state(share, state, SHARE_PINNED))
			futex_wake_all(&share->state);
	}
}

bool share_set_held(struct stream *stream, bool held)
{
	struct share *share = stream->sharing.share;

	if (!share)
		return false;
	if (held != stream->sharing.is_held)
		share->holders += held ? 1 : -1;
	stream->sharing.is_held = held;
	if (!held && change_state(share, own_state(SHARE_USED), SHARE_FREE))
		stream->claimed = false;
	return share->holders > held;
}

static void put_block(struct share_block *block)
{
	if (!block || --block->references)
		return;
	munmap(block->region, block->mapped_bytes);
	pool_give(&block_pool, block);
}

void share_release(struct stream *stream)
{
	put_block(stream->sharing.block);
	stream->sharing = (struct sharing){0};
}

/* Shared memory keeps its size when its end is unmapped, and mremap() can reach that end again. */
static bool map_region(struct share_block *block, size_t spare_bytes)
{
	char *region = mmap(NULL, block->mapped_bytes + spare_bytes, PROT_READ | PROT_WRITE,
			    MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	if (region == MAP_FAILED)
		return false;
	if (spare_bytes)
		munmap(region + block->mapped_bytes, spare_bytes);
	block->region = (struct share_region *)region;
	block->region->used_bytes = block->mapped_bytes;
	block->total_bytes = block->mapped_bytes + spare_bytes;
	return true;
}

static struct share_block *make_block(size_t capacity)
{
	size_t used = sizeof(struct share_region) + capacity * sizeof(struct share);
	size_t page = (size_t)getpagesize();
	struct share_block *block = pool_take(&block_pool);

	if (!block)
		return NULL;
	block->mapped_bytes = (used + page - 1) / page * page;
	if (!map_region(block, REMAINDER_SPACE) && !map_region(block, 0)) {
		pool_give(&block_pool, block);
		return NULL;
	}
	block->references = 1;
	block->capacity = capacity;
	block->relatives = heirs_from_now();
	block->relatives.forker = fork_memory_owner();
	return block;
}

static bool needs_share(const struct stream *stream)
{
	return stream && !stream->sharing.share && stream->stage != STAGE_PINNED;
}

static void count_unshared(struct endpoint *endpoint, int fd)
{
	(void)fd;
	unshared_count += needs_share(stream_of(endpoint));
}

static void add_share(struct stream *stream)
{
	if (!new_block || new_block->count == new_block->capacity) {
		stay_for_good(stream, REASON_NO_MEMORY);
		return;
	}
	struct share *share = &new_block->region->shares[new_block->count++];
	new_block->references++;
	stream->sharing.block = new_block;
	stream->sharing.share = share;
	stream->sharing.is_held = true;
	share->holders = 1;
	share->state = own_state(SHARE_USED);
	if (stream->lease) {
		describe_lease(stream);
		share->state = own_state(SHARE_LEASED);
	}
}

static void prepare_stream(struct endpoint *endpoint, int fd)
{
	struct stream *stream = stream_of(endpoint);

	(void)fd;
	if (!stream || stream->sharing.fork_count == fork_count)
		return;
	stream_lock(stream);
	stream->sharing.fork_count = fork_count;
	if (needs_share(stream))
		add_share(stream);
	struct share *share = stream->sharing.share;
	if (share)
		share->holders++;
	/* The child is one more heir. */
	if (stream->stay.heirs_reason)
		share_give_up(stream);
	/* Either process may go on with it, unless another thread of ours is using it right now. */
	if (share && !stream->lease && stream->stage != STAGE_PINNED) {
		stream->claimed = false;
		if (!stream->blind_sends && !endpoint->blind_waits)
			change_state(share, own_state(SHARE_USED), SHARE_FREE);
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

/* The booking, and the other threads, stay with the parent. */
static void restart_stream(struct endpoint *endpoint, int fd)
{
	struct stream *stream = stream_of(endpoint);

	if (!stream)
		return;
	bool had_lease = stream->lease;

	stream->rx_lock = stream->tx_lock = stream->witness.lock = (struct lock){0};
	stream->blind_sends = stream->progress_waiters = 0;
	stream->leg.fd = fd;
	stream->reuse.ticket = 0;
	stream->reuse.is_searching = false;
	stream->leg.options = (struct leg_options){0};
	stream->claimed =
		!stream->sharing.share || (stream->stage == STAGE_PINNED && stream->claimed);
	/* Without a share, nobody can fetch what the parent's lane holds. */
	if (had_lease && !stream->sharing.share)
		stream->leg.error = ECONNRESET;
	if (had_lease) {
		stream->stay.setback = REASON_SHARED;
		stream->leg.sent_is_stale = stream->leg.received_is_stale = true;
	}
	booking_forget(stream);
	stay_show(stream);
}

static void restart_in_child(void)
{
	closing_forget_in_child();
	owners_bell.rung = NULL;
	descriptor_visit(restart_stream);
}

__attribute__((constructor)) static void register_fork_hooks(void)
{
	static const struct fork_hooks hooks = {.prepare = prepare_for_fork,
						.child = restart_in_child};

	fork_register(FORK_STREAMS, &hooks);
}
