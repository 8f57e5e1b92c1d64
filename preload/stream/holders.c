/*
 * Other processes that hold a stream's socket. They know only the leg, and must be able to use it
 * while we are stopped or dead. So a fork or a spawn first moves the connection to TCP, where it
 * stays until every other holder is known to have let go:
 *
 * - Forked processes keep a count in shared memory, from which each takes itself as it closes.
 * - One that is killed, or runs another program, leaves the count too high. /proc then decides.
 * - One that passes the socket on marks it, for good (passing.c).
 */
#include <sys/mman.h>

#include "base/fork.h"
#include "base/pool.h"
#include "stream/internal.h"
#include "wait/descriptor.h"

/* They are looked for again after this part of the time that they have had the socket. */
#define PAUSE_SHARE 4
#define SHORTEST_PAUSE (2 * MILLISECOND)
#define LONGEST_PAUSE (2 * SECOND)

/* In shared memory. Sequentially consistent: an edit is counted before its maker lets go. */
struct shared_counts {
	_Atomic int holders;	/* the forked ones, and this one */
	_Atomic unsigned edits; /* of the socket's events in their epoll sets */
};

/* This process's view of the counts that one fork made. Its references keep the mapping. */
struct count_block {
	_Atomic size_t references;
	struct shared_counts *counts;
	size_t used, capacity;
};

static struct pool block_pool = {.size = sizeof(struct count_block)};

/* Under way. Sequentially consistent: a lease that begins sees it, or is seen by the fork. */
static _Atomic unsigned forks;

/* These are used only between the steps of a fork, which the service's lock keeps apart. */
static struct count_block *new_block;
static size_t uncounted;
static unsigned fork_number;
static struct suspects this_fork;

void holders_add(struct stream *stream, struct suspects suspects, enum reason reason)
{
	struct holders *holders = &stream->holders;

	if (!holders->reason) {
		holders->suspects = suspects;
		holders->reason = reason;
	}
	holders->has_uncounted |= reason != REASON_SHARED;
	suspects_merge(&holders->suspects, suspects);
	schedule_pause(stream, SHORTEST_PAUSE);
	fallback_leave(stream, reason, true);
}

static void put_block(struct count_block *block)
{
	if (!block || --block->references)
		return;
	munmap(block->counts, block->capacity * sizeof(*block->counts));
	pool_give(&block_pool, block);
}

void holders_forget(struct stream *stream)
{
	put_block(stream->holders.block);
	stream->holders = (struct holders){0};
}

void holders_let_go(struct stream *stream)
{
	struct holders *holders = &stream->holders;

	/* Whatever we have started, or passed the socket to, takes our place. */
	if (holders->counts && !holders->has_uncounted && !stream->fallback.for_good)
		holders->counts->holders--;
	holders->counts = NULL;
}

void stream_note_shared_edit(struct stream *stream)
{
	stream_lock(stream);
	if (stream->holders.counts) {
		stream->holders.counts->edits++;
		stream->holders.known_edits++;
	}
	stream_unlock(stream);
}

static bool are_counted_out(const struct stream *stream)
{
	const struct holders *holders = &stream->holders;

	return holders->counts && holders->counts->holders == 1 && !holders->has_uncounted &&
	       !spawn_is_under_way();
}

void holders_look(struct stream *stream)
{
	struct holders *holders = &stream->holders;
	const struct suspects suspects = holders->suspects;

	if (holders->reason && !are_counted_out(stream)) {
		uint64_t inode = stream_inode(stream);

		stream_unlock(stream);
		bool may_hold = suspects_may_hold(&suspects, inode);
		stream_lock(stream);
		if (may_hold || holders->suspects.latest != suspects.latest) {
			uint64_t pause = (clock_now() - holders->suspects.latest) / PAUSE_SHARE;

			holders->were_sought = true;
			fallback_show(stream);
			schedule_pause(stream, size_min(SHORTEST_PAUSE + pause, LONGEST_PAUSE));
			return;
		}
	}
	if (!holders->reason)
		return;
	/* On a lane, we would go by our own copy of the registration. */
	if (holders->counts && holders->counts->edits != holders->known_edits)
		fallback_for_good(stream, REASON_FOREIGN_EPOLL);
	holders_forget(stream);
	stream->leg.sent_is_stale = stream->leg.received_is_stale = true;
	passing_check(stream);
}

/* Forking. */

bool fork_is_under_way(void)
{
	return forks;
}

static void end_fork(void)
{
	forks--;
	spawn_end();
}

static void hand_over_for_fork(void)
{
	forks++;
	spawn_begin();
	streams_release(STREAMS_WITH_LANES, WHILE_FORK_HOLDS, AWAIT_HAND_OVER, REASON_SHARED);
}

static struct count_block *make_block(size_t capacity)
{
	struct count_block *block = capacity ? pool_take(&block_pool) : NULL;

	if (!block)
		return NULL;
	block->counts = mmap(NULL, capacity * sizeof(*block->counts), PROT_READ | PROT_WRITE,
			     MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	if (block->counts == MAP_FAILED) {
		pool_give(&block_pool, block);
		return NULL;
	}
	block->references = 1;
	block->capacity = capacity;
	return block;
}

static void tally(struct endpoint *endpoint, int fd)
{
	const struct stream *stream = stream_of(endpoint);

	(void)fd;
	uncounted += stream && stream->stage != STAGE_PINNED && !stream->holders.counts;
}

/* With both locks. False for one that has been met under another descriptor. */
static bool is_new_to_fork(struct stream *stream)
{
	bool is_new = stream->fork_number != fork_number;

	stream->fork_number = fork_number;
	return is_new && stream->stage != STAGE_PINNED;
}

static void count_child(struct endpoint *endpoint, int fd)
{
	struct stream *stream = stream_of(endpoint);

	(void)fd;
	if (!stream)
		return;
	stream_lock(stream);
	if (is_new_to_fork(stream)) {
		struct holders *holders = &stream->holders;

		holders_add(stream, this_fork, REASON_SHARED);
		if (!holders->block && new_block && new_block->used < new_block->capacity) {
			holders->block = new_block;
			holders->block->references++;
			holders->counts = &new_block->counts[new_block->used++];
			holders->counts->holders = 1;
		}
		if (holders->counts)
			holders->counts->holders++;
		else
			holders->has_uncounted = true;
	}
	stream_unlock(stream);
}

static void count_children(void)
{
	int saved_errno = errno;

	fork_number++;
	this_fork = suspects_of_fork();
	uncounted = 0;
	descriptor_visit(tally);
	new_block = make_block(uncounted);
	descriptor_visit(count_child);
	put_block(new_block);
	errno = saved_errno;
}

/* Another thread has made it between the count and the fork itself. */
static void note_latecomer(struct endpoint *endpoint, int fd)
{
	struct stream *stream = stream_of(endpoint);

	(void)fd;
	if (!stream || stream->fork_number == fork_number)
		return;
	stream_lock(stream);
	if (is_new_to_fork(stream)) {
		holders_add(stream, this_fork, REASON_SHARED);
		stream->holders.has_uncounted = true;
	}
	stream_unlock(stream);
}

static void finish_in_parent(void)
{
	descriptor_visit(note_latecomer);
}

static void restart_stream(struct endpoint *endpoint, int fd)
{
	if (stream_of(endpoint))
		stream_restart_in_child(stream_of(endpoint), fd);
	note_latecomer(endpoint, fd);
}

static void finish_in_child(void)
{
	forks = 0;
	closing_forget_in_child();
	freshness_forget_in_child();
	descriptor_visit(restart_stream);
}

__attribute__((constructor)) static void register_fork_hooks(void)
{
	fork_register(FORK_HAND_OVER,
		      (struct fork_hooks){.prepare = hand_over_for_fork, .parent = end_fork});
	fork_register(FORK_STREAMS, (struct fork_hooks){.prepare = count_children,
							.parent = finish_in_parent,
							.child = finish_in_child});
}
