/*
 * Giving a young connection a spare lane (peer/spare.h), and teaching its history when it closes.
 * The search runs at the end of the first few calls on TCP, in the program's own thread.
 */
#include "base/fork.h"
#include "base/guard.h"
#include "stream/internal.h"
#include "stream/io_uring.h"

/* By then the peer has made its own first calls, and any message of its has come. */
#define RECEIVES_TO_SEARCH 3

static struct ends ends_of(const struct stream *stream)
{
	return (struct ends){stream->leg.connected_here, stream->reuse.local, stream->reuse.peer,
			     stream->route, stream->leg.fd};
}

/* A handler may have interrupted the allocator, and the child of vfork() has other descriptors. */
static bool may_touch_spares(void)
{
	return spares_exist() && !guard_is_in_handler() && !fork_memory_is_borrowed() &&
	       !io_uring_was_found();
}

void reuse_begin(struct stream *stream, const struct address *local, const struct address *peer)
{
	struct reuse *reuse = &stream->reuse;
	bool is_client = stream->leg.connected_here;

	reuse_end_search(stream);
	reuse->peer = peer ? *peer : (struct address){0};
	if (fallback_reason(stream) || !peer || (!is_client && !local))
		return;
	reuse->local = local ? *local : (struct address){0};
	reuse->history = is_client ? history_of(peer, NULL, true) : history_of(local, peer, false);
	reuse->pays = history_pays_for_leases(reuse->history);
	if (is_client && reuse->pays && may_touch_spares() &&
	    address_of_local_end(&reuse->local, stream->leg.fd)) {
		const struct ends ends = ends_of(stream);

		reuse->ticket = spare_propose(&ends);
	}
	/* A worker follows its clients, which know their own histories better. */
	reuse->is_searching = is_client ? reuse->ticket != 0 : spares_exist();
	if (reuse->pays && !reuse->is_searching)
		schedule_hurry(stream);
}

void reuse_end_search(struct stream *stream)
{
	struct reuse *reuse = &stream->reuse;

	if (reuse->ticket) {
		const struct ends ends = ends_of(stream);

		spare_withdraw(&ends, reuse->ticket);
	}
	reuse->ticket = 0;
	reuse->is_searching = false;
}

static void search(struct stream *stream, enum direction direction)
{
	struct reuse *reuse = &stream->reuse;
	const struct ends ends = ends_of(stream);
	struct spare *spare = NULL;

	if (stream->stage != STAGE_TCP || fallback_reason(stream) || stream->requests.closed) {
		reuse_end_search(stream);
		return;
	}
	if (may_touch_spares())
		spare = ends.is_client ? spare_collect(&ends, reuse->ticket) : spare_claim(&ends);
	if (spare) {
		reuse->ticket = 0;
		reuse->is_searching = false;
		lane_job_take_spare(stream, spare);
	} else if (direction == RECEIVING && ++reuse->receives == RECEIVES_TO_SEARCH) {
		reuse_end_search(stream);
		/* There are too few spares, and this connection's lane can be one more. */
		if (reuse->pays)
			schedule_hurry(stream);
	}
}

void reuse_search(struct stream *stream, enum direction direction)
{
	/* Nobody can have answered a client's first request before it was sent. */
	if (direction == SENDING && stream->leg.connected_here && stream->schedule.calls <= 1)
		return;
	stream_lock(stream);
	if (stream->reuse.is_searching)
		search(stream, direction);
	stream_unlock(stream);
}

void reuse_note_close(struct stream *stream)
{
	struct usage usage = stream_lane_usage(stream);

	reuse_end_search(stream);
	usage.calls += stream->schedule.calls;
	usage.bytes += stream->record->tcp_sent + stream->record->tcp_received;
	if (stream->reuse.history)
		history_note_close(stream->reuse.history, usage);
}

void reuse_note_pairing(struct stream *stream, bool became_spare)
{
	bool has_paid = became_spare || history_repays_pairing(stream_lane_usage(stream));

	/* Waiting would not have spared an attempt on a connection that lasted. */
	if (stream->reuse.history && (has_paid || schedule_is_young(stream)))
		history_note_pairing(stream->reuse.history, !has_paid);
}
