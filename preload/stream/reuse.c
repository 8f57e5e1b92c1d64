/*
 * Giving a young connection a spare lane (peer/spare.h), and teaching its history when it closes.
 * The search runs at accept() and before the first few calls on TCP, in the program's own thread.
 */
#include "base/fork.h"
#include "base/guard.h"
#include "stream/internal.h"
#include "stream/io_uring.h"

/* By then the peer has made its own first calls, and any message of its has come. */
#define RECEIVES_TO_SEARCH 3

static struct ends ends_of(struct stream *stream)
{
	return (struct ends){stream->leg.connected_here,
			     stream->reuse.local,
			     stream->reuse.peer,
			     stream->route,
			     stream->leg.fd,
			     &stream->syn_secret};
}

/* A handler may have interrupted the allocator, and the child of vfork() has other descriptors. */
static bool may_touch_spares(void)
{
	return spares_exist() && !guard_is_in_handler() && !fork_memory_is_borrowed() &&
	       !io_uring_was_found();
}

history_key reuse_history(const struct stream *stream)
{
	const struct reuse *reuse = &stream->reuse;

	if (!reuse->has_history)
		return 0;
	return stream->leg.connected_here ? history_of(&reuse->peer, NULL, true)
					  : history_of(&reuse->local, &reuse->peer, false);
}

static void begin_search(struct stream *stream)
{
	struct reuse *reuse = &stream->reuse;
	bool is_client = stream->leg.connected_here;

	reuse->pays = history_pays_for_leases(reuse_history(stream));
	if (is_client && reuse->pays && may_touch_spares() &&
	    address_of_local_end(&reuse->local, stream->leg.fd)) {
		const struct ends ends = ends_of(stream);

		reuse->ticket = spare_propose(&ends);
	}
	/* A worker follows its clients, which know their own histories better. */
	reuse->is_searching = is_client ? reuse->ticket != 0 : spares_exist();
	if (reuse->pays && !reuse->is_searching)
		schedule_hurry(stream);
	if (reuse->pays && (!reuse->ticket || reuse->ticket == SPARE_LATER))
		syn_secret_ask(&stream->syn_secret, false);
}

void reuse_begin(struct stream *stream, const struct address *local, const struct address *peer)
{
	struct reuse *reuse = &stream->reuse;

	reuse_end_search(stream);
	if (peer)
		reuse->peer = *peer;
	if (local)
		reuse->local = *local;
	reuse->has_history =
		!fallback_reason(stream) && peer && (local || stream->leg.connected_here);
	if (reuse->has_history && history_is_in_use())
		begin_search(stream);
}

__attribute__((noinline)) static void withdraw(struct stream *stream)
{
	const struct ends ends = ends_of(stream);

	if (stream->reuse.ticket != SPARE_LATER)
		spare_withdraw(&ends, stream->reuse.ticket);
	stream->reuse.ticket = 0;
}

void reuse_end_search(struct stream *stream)
{
	if (unlikely(stream->reuse.ticket))
		withdraw(stream);
	atomic_store_explicit(&stream->reuse.is_searching, false, memory_order_relaxed);
}

static void search(struct stream *stream)
{
	struct reuse *reuse = &stream->reuse;
	const struct ends ends = ends_of(stream);
	struct spare *spare = NULL;

	if (stream->stage != STAGE_TCP || fallback_reason(stream) || stream->requests.closed) {
		reuse_end_search(stream);
		return;
	}
	if (may_touch_spares() && reuse->ticket == SPARE_LATER)
		reuse->ticket = spare_propose(&ends);
	else if (may_touch_spares() && (reuse->ticket || !ends.is_client))
		spare = ends.is_client ? spare_collect(&ends, reuse->ticket) : spare_claim(&ends);
	if (spare) {
		reuse->ticket = 0;
		reuse->is_searching = false;
		lane_job_take_spare(stream, spare);
	} else if (stream->schedule.receives >= RECEIVES_TO_SEARCH) {
		reuse_end_search(stream);
		/* There are too few spares, and this connection's lane can be one more. */
		if (reuse->pays)
			schedule_hurry(stream);
	}
}

__attribute__((noinline)) void reuse_search(struct stream *stream)
{
	stream_lock(stream);
	if (stream->reuse.is_searching)
		search(stream);
	stream_unlock(stream);
}

void reuse_note_close(struct stream *stream)
{
	struct usage usage = stream_lane_usage(stream);
	uint64_t receives = stream->lane_calls.receives + stream->schedule.receives;

	reuse_end_search(stream);
	usage.calls += stream->schedule.calls;
	usage.bytes += stream->record->tcp_sent + stream->record->tcp_received;
	usage.calls = policy_calls_that_gain(usage.calls, receives, usage.bytes);
	/* A connection that could gain nothing starts no history, and so costs next to nothing. */
	if (stream->reuse.has_history &&
	    (usage.calls > CALLS_BEFORE_LEASE || usage.bytes >= BUSY_BYTES || history_is_in_use()))
		history_note_close(reuse_history(stream), usage);
}

void reuse_note_pairing(struct stream *stream, bool became_spare)
{
	bool has_paid = became_spare || history_repays_pairing(stream_lane_usage(stream));

	/* Waiting would not have spared an attempt on a connection that lasted. */
	if (stream->reuse.has_history && (has_paid || schedule_is_young(stream)))
		history_note_pairing(reuse_history(stream), !has_paid);
}
