/* The lane operations over two rings. */
#include <sys/mman.h>

#include "base/check.h"
#include "base/heap.h"
#include "base/lock.h"
#include "base/pool.h"
#include "transport/budget.h"
#include "transport/shm/shm_region.h"
#include "wait/epoll.h"
#include "wait/service.h"
#include "wait/spin.h"
#include "wait/waiter.h"

/* On a lane that serves one short connection after another, these wake nobody. */
#define SWITCHING_NOTES                                                                            \
	(LANE_HEARD(LANE_NOTE_READY) | LANE_HEARD(LANE_NOTE_SWITCH) | LANE_HEARD(LANE_NOTE_REACHED))

/* Under a lease these wake nobody either, since another note follows at once. */
#define LEADING_NOTES                                                                              \
	(LANE_HEARD(LANE_NOTE_CLOSED) | LANE_HEARD(LANE_NOTE_FOLLOW) | LANE_HEARD(LANE_NOTE_RESEND))
#define BETWEEN_CONNECTIONS (LANE_HEARD(LANE_NOTE_CLOSED) | LANE_HEARD(LANE_NOTE_HELLO))
#define ALL_NOTES (LANE_HEARD(LANE_NOTE_COUNT) - 1)
/* A ring that has never gone past this is not worth trimming. */
#define UNTRIMMED_BYTES (2 * RING_PAGE)

struct shm_lane {
	struct lane lane;
	struct shm_end *own, *peer;
	enum shm_kind kind;
	_Atomic bool is_reused; /* it has served another connection; relaxed would do */
	bool is_odd;		/* the epoch; changed under both of the owner's locks */
	_Atomic uint32_t news;	/* all that this epoch has heard, whatever the peer writes later */
	_Atomic uint32_t told;	/* what our end's news must say */
	_Atomic bool wants_times; /* likewise */

	alignas(POOL_ALIGNMENT) struct ring_writer writer;
	bool asked_for_trim;
	size_t charged; /* to the memory budget, for the pages that the writer has touched */
	uint64_t written_at_last_trim;

	alignas(POOL_ALIGNMENT) struct ring_reader reader;
	uint64_t written_at_last_read;

	alignas(POOL_ALIGNMENT) struct bell bell;
	uint32_t announced; /* the peer's news at the last ring */
	/* Guards `announced`, and keeps a ring apart from a change of owner or epoch. */
	struct lock notify_lock;
	void *region;
	struct wake_word words[SHM_WAKE_WORDS];
	struct job unmapping;
};

static struct shm_lane *shm_of(struct lane *lane)
{
	return container_of(lane, struct shm_lane, lane);
}

static unsigned notes_shift(bool is_odd)
{
	return is_odd * SHM_ODD_NOTES_SHIFT;
}

/* The news of this epoch in an end's word. */
static uint32_t news_in(const struct shm_lane *shm, uint32_t word)
{
	return (word >> notes_shift(shm->is_odd) & ALL_NOTES) |
	       (word & SHM_NEWS_BROKEN ? LANE_BROKEN : 0);
}

static uint32_t news(struct lane *lane)
{
	struct shm_lane *shm = shm_of(lane);
	uint32_t said = news_in(shm, shm->peer->news);
	uint32_t known = atomic_load_explicit(&shm->news, memory_order_acquire);

	return likely(!(said & ~known)) ? known : atomic_fetch_or(&shm->news, said) | said;
}

static uint32_t in_every_way(uint32_t event)
{
	return event | SHM_WORD_WANTS(0, event) | SHM_WORD_WANTS(1, event);
}

/*
 * The fence pairs with the one in arm(): we have stored a position and now load `wants`, while a
 * sleeper stores `wants` and then loads the position. At least one of us sees the other's store.
 */
static bool peer_wants(struct shm_lane *shm, uint32_t event)
{
	atomic_thread_fence(memory_order_seq_cst);
	return atomic_load_explicit(&shm->peer->wants, memory_order_relaxed) & in_every_way(event);
}

/* Returns whether it took the doorbell, or found a thread asleep. */
static bool wake_peer(struct shm_lane *shm, uint32_t event)
{
	uint32_t wanted = atomic_fetch_and(&shm->peer->wants, ~in_every_way(event));
	bool has_woken = false;

	for (int word = 0; word < SHM_WAKE_WORDS; word++)
		if (wanted & SHM_WORD_WANTS(word, event))
			has_woken |= wake_word_ring(&shm->peer->wake_words[word]);
	if (wanted & in_every_way(event))
		spin_note_woken_peer();
	if (!(wanted & event))
		return has_woken;
	/* A ring has every waiter look again, and arm again if it goes back to sleep. */
	if (wanted & ~event & SHM_WANTS_NEWS)
		shm->peer->wants &= ~SHM_WANTS_NEWS;
	bell_ring_peer(&shm->bell);
	return true;
}

/*
 * Sequentially consistent, like the load in news(): of two ends that each tell a note and then
 * look, at least one hears the other.
 */
static void publish(struct shm_lane *shm, uint32_t bits)
{
	shm->own->news |= atomic_fetch_or(&shm->told, bits) | bits;
}

static void wake_peer_for_news(struct shm_lane *shm)
{
	if (peer_wants(shm, SHM_WANTS_NEWS))
		wake_peer(shm, SHM_WANTS_NEWS);
}

/* For news that the peer's process must act on, even if none of its threads is waiting. */
static void announce(struct shm_lane *shm, uint32_t bits)
{
	publish(shm, bits);
	if (shm->bell.peer.name)
		shm->peer->wants |= SHM_WANTS_NEWS;
	wake_peer_for_news(shm);
}

static void abandon(struct lane *lane)
{
	struct shm_lane *shm = shm_of(lane);

	if (atomic_fetch_or(&shm->news, LANE_BROKEN) & LANE_BROKEN)
		return;
	announce(shm, SHM_NEWS_BROKEN);
	lane->notify(lane->owner, LANE_EVENT_NEWS);
}

static void arm(struct shm_lane *shm, uint32_t events)
{
	int word = !(events & POLLIN);

	events |= SHM_WANTS_NEWS;
	if (wake_word_offer(&shm->words[word]))
		events = SHM_WORD_WANTS(word, events);
	if ((atomic_load_explicit(&shm->own->wants, memory_order_relaxed) & events) != events)
		shm->own->wants |= events;
	atomic_thread_fence(memory_order_seq_cst);
}

/* The pages are in use already, so a refusal can only ask the owner to give the lane up. */
static void charge_touched_pages(struct shm_lane *shm)
{
	size_t more = size_min(2 * shm->writer.touched, shm->writer.size) - shm->charged;

	shm->charged += more;
	if (!budget_charge_memory(more) && shm->kind == SHM_RECOVERABLE) {
		shm->news |= LANE_CRAMPED;
		shm->lane.notify(shm->lane.owner, LANE_EVENT_NEWS);
	}
	if (shm->writer.touched > UNTRIMMED_BYTES && !shm->asked_for_trim) {
		shm->asked_for_trim = true;
		shm->lane.notify(shm->lane.owner, LANE_EVENT_TRIM);
	}
}

/*
 * A look at the peer's own position costs each end a cache miss, which its last answer may spare.
 * Relaxed: the position or the note that follows publishes the time.
 */
static void stamp_if_empty(struct shm_lane *shm)
{
	struct ring_header *header = shm->writer.header;
	uint64_t written = ring_position(&shm->writer.written);

	if (ring_position(&shm->reader.header->answered) == written ||
	    ring_position(&header->consumed) == written)
		atomic_store_explicit(&header->filled_at, clock_now(), memory_order_relaxed);
}

static ssize_t send_bytes(struct lane *lane, struct io *io)
{
	struct shm_lane *shm = shm_of(lane);
	ssize_t total = 0, size = 0;
	bool woke_reader = false;

	if (unlikely(atomic_load_explicit(&shm->news, memory_order_relaxed) & LANE_BROKEN))
		return -EPIPE;
	if (atomic_load_explicit(&shm->peer->wants_times, memory_order_relaxed))
		stamp_if_empty(shm);
	atomic_store_explicit(&shm->writer.header->answered, ring_position(&shm->reader.consumed),
			      memory_order_relaxed);
	while (io->left && (size = ring_write(&shm->writer, io)) > 0) {
		total += size;
		if (peer_wants(shm, POLLIN))
			woke_reader |= wake_peer(shm, POLLIN);
	}
	atomic_store_explicit(&lane->woke_reader, woke_reader, memory_order_relaxed);
	if (unlikely(shm->writer.touched > shm->charged))
		charge_touched_pages(shm);
	if (unlikely(size < 0))
		abandon(lane);
	if (total || !io->left)
		return total;
	return size < 0 ? -EPIPE : io->has_faulted ? -EFAULT : -EAGAIN;
}

static ssize_t consume(struct shm_lane *shm, struct io *io, bool discard)
{
	struct ring_reader *ring = &shm->reader;
	uint64_t written = ring_position(&shm->writer.written);
	size_t total = 0, size;

	/* An answer is being waited for, and must not be held up. */
	if (written != shm->written_at_last_read)
		ring->small_batches = 0;
	shm->written_at_last_read = written;
	if (!ring_look(ring, io->left))
		return -EPROTO;
	while (io->left && (size = ring_read(ring, io, discard))) {
		total += size;
		if (peer_wants(shm, POLLOUT) && ring_has_room(ring_position(&ring->header->window),
							      ring_position(&ring->header->written),
							      ring_position(&ring->consumed)))
			wake_peer(shm, POLLOUT);
	}
	return (ssize_t)total;
}

static ssize_t recv_bytes(struct lane *lane, struct io *io, int flags)
{
	struct shm_lane *shm = shm_of(lane);
	bool discard = flags & MSG_TRUNC;
	ssize_t size =
		flags & MSG_PEEK ? ring_peek(&shm->reader, io, discard) : consume(shm, io, discard);

	if (unlikely(size < 0))
		abandon(lane);
	return size > 0 ? size : io->has_faulted ? -EFAULT : -EAGAIN;
}

static bool is_writable(const struct ring_writer *ring)
{
	uint64_t written = ring_position(&ring->written);

	return ring_has_room(ring->window, written, ring_position(&ring->released)) ||
	       ring_has_room(ring->window, written, ring_position(&ring->header->consumed));
}

static void status(struct lane *lane, uint32_t wanted, bool arms, struct lane_status *status)
{
	struct shm_lane *shm = shm_of(lane);

	status->writable = wanted & POLLOUT && is_writable(&shm->writer);
	if (arms) {
		arm(shm, wanted & (status->writable ? POLLIN : POLLIN | POLLOUT));
		status->writable = wanted & POLLOUT && is_writable(&shm->writer);
	}
	/* The time costs the writer a look at the clock and at our position, so only epoll asks. */
	if (atomic_load_explicit(&epoll_wants_arrival_times, memory_order_relaxed) &&
	    !atomic_load_explicit(&shm->wants_times, memory_order_relaxed)) {
		shm->own->wants_times = true;
		shm->wants_times = true;
	}
	if (wanted & POLLIN)
		ring_prefetch(&shm->reader);
	status->news = news(lane);
	status->arrived = atomic_load_explicit(&shm->reader.header->written, memory_order_acquire);
	status->unread_since = ring_position(&shm->reader.header->filled_at);
	status->consumed = ring_position(&shm->reader.consumed);
	/* A recv beside us has overtaken the first load; or the peer lies, as a recv will find. */
	if (unlikely(status->arrived - status->consumed > shm->reader.size))
		status->arrived = status->consumed + (status->arrived > status->consumed &&
						      !(status->news & LANE_BROKEN));
}

/* For refresh and report: each end sees the other's words as soon as they are stored. */
static void do_nothing(struct lane *lane)
{
	(void)lane;
}

static void keep_alive(struct lane *lane, uint64_t interval)
{
	(void)lane;
	(void)interval;
}

static _Atomic uint64_t *value_of(struct shm_end *end, enum lane_note note, bool is_odd)
{
	INVARIANT(lane_note_has_value(note));
	return note == LANE_NOTE_SWITCH ? &end->switch_offset[is_odd] : &end->resend_from[is_odd];
}

/* The notes of this epoch, from either end. */
static uint32_t said(struct shm_lane *shm)
{
	return (shm->told >> notes_shift(shm->is_odd) & ALL_NOTES) | news(&shm->lane);
}

/*
 * The notes that are left to the program's own calls. After CLOSED that is all of them, since the
 * leg's FIN will wake the peer's process in any case.
 */
static uint32_t routine_notes(const struct shm_lane *shm, uint32_t notes)
{
	if (!shm->is_reused)
		return 0;
	return notes & LANE_HEARD(LANE_NOTE_CLOSED) ? ALL_NOTES : SWITCHING_NOTES;
}

/* A spare is looked at when it is next needed, unless the peer waits for it now. */
static void renew_as_spare(struct shm_lane *shm)
{
	shm->own->wants = 0;
	publish(shm, LANE_HEARD(LANE_NOTE_RENEW) << notes_shift(shm->is_odd));
	if (news(&shm->lane) & LANE_HEARD(LANE_NOTE_RENEW))
		wake_peer(shm, POLLIN);
}

static void tell(struct lane *lane, enum lane_note note, uint64_t value)
{
	struct shm_lane *shm = shm_of(lane);
	uint32_t bits = LANE_HEARD(note);

	if (lane_note_has_value(note))
		atomic_store_explicit(value_of(shm->own, note, shm->is_odd), value,
				      memory_order_relaxed);
	if (note <= LANE_NOTE_CLOSED)
		stamp_if_empty(shm);
	/* The peer is in this epoch, and reads the other half only once it has heard RENEW. */
	if (note == LANE_NOTE_RENEW) {
		uint32_t stale = ALL_NOTES << notes_shift(!shm->is_odd);

		shm->told &= ~stale;
		shm->own->news &= ~stale;
	}
	bits <<= notes_shift(shm->is_odd);
	if (note == LANE_NOTE_RENEW && said(shm) & BETWEEN_CONNECTIONS) {
		renew_as_spare(shm);
	} else if (shm->kind == SHM_RECOVERABLE && LANE_HEARD(note) & LEADING_NOTES) {
		publish(shm, bits);
	} else if (LANE_HEARD(note) & routine_notes(shm, said(shm))) {
		publish(shm, bits);
		if (!(LANE_HEARD(note) & SWITCHING_NOTES))
			wake_peer_for_news(shm);
	} else {
		announce(shm, bits);
	}
}

static uint64_t heard(struct lane *lane, enum lane_note note)
{
	struct shm_lane *shm = shm_of(lane);

	return ring_position(value_of(shm->peer, note, shm->is_odd));
}

static bool delivered(struct lane *lane)
{
	(void)lane;
	return true;
}

static void sent(struct lane *lane, uint64_t *written, uint64_t *released)
{
	const struct ring_writer *ring = &shm_of(lane)->writer;
	uint64_t consumed = ring_position(&ring->header->consumed);

	*released = ring_position(&ring->released);
	*written = ring_position(&ring->written);
	if (consumed > *released && consumed <= *written)
		*released = consumed;
}

static struct iovec kept(struct lane *lane, uint64_t from)
{
	return ring_kept(&shm_of(lane)->writer, from);
}

static void renew(struct lane *lane)
{
	struct shm_lane *shm = shm_of(lane);

	lane_drop_unread(lane);
	shm->is_reused = said(shm) & BETWEEN_CONNECTIONS;
	lock_acquire(&shm->notify_lock);
	shm->is_odd = !shm->is_odd;
	shm->announced = 0;
	lock_release(&shm->notify_lock);
	shm->news &= ~ALL_NOTES;
}

static void limit(struct lane *lane, size_t bytes)
{
	ring_set_window(&shm_of(lane)->writer, bytes);
}

static bool is_unattended(struct lane *lane)
{
	const struct ring_writer *ring = &shm_of(lane)->writer;

	return !ring_has_room(ring->window, ring_position(&ring->written),
			      ring->written_at_release);
}

static bool trim(struct lane *lane)
{
	struct shm_lane *shm = shm_of(lane);
	uint64_t written = ring_position(&shm->writer.written);
	bool idle = written == shm->written_at_last_trim;

	shm->written_at_last_trim = written;
	if (!shm->asked_for_trim)
		return true;
	if (!idle || !ring_trim(&shm->writer))
		return false;
	shm->asked_for_trim = false;
	budget_refund_memory(shm->charged - UNTRIMMED_BYTES);
	shm->charged = UNTRIMMED_BYTES;
	return true;
}

static void hand_over(struct lane *lane, lane_notify_fn *notify, void *owner)
{
	struct shm_lane *shm = shm_of(lane);

	lock_acquire(&shm->notify_lock);
	lane->notify = notify;
	lane->owner = owner;
	lock_release(&shm->notify_lock);
}

/* A thread that was asleep on a wake word may not have left it yet. */
static void unmap(struct job *job)
{
	struct shm_lane *shm = container_of(job, struct shm_lane, unmapping);

	for (int word = 0; word < SHM_WAKE_WORDS; word++)
		if (shm->words[word].users) {
			wake_word_ring(shm->words[word].futex);
			job->run = unmap;
			service_post_at(job, clock_after(MILLISECOND));
			return;
		}
	munmap(shm->region, shm_region_bytes(shm->writer.size));
	heap_give(shm);
	service_release();
}

static void destroy(struct lane *lane)
{
	struct shm_lane *shm = shm_of(lane);
	uint32_t last_words =
		said(shm) & (LANE_HEARD(LANE_NOTE_CLOSED) | LANE_HEARD(LANE_NOTE_RENEW));

	/* After CLOSED, the peer has no more use for the lane either, unless it became a spare. */
	if (last_words != LANE_HEARD(LANE_NOTE_CLOSED) && !(news(lane) & LANE_BROKEN))
		announce(shm, SHM_NEWS_BROKEN);
	bell_close(&shm->bell);
	budget_refund_memory(shm->charged - UNTRIMMED_BYTES);
	budget_refund_lane(shm_region_bytes(shm->writer.size));
	unmap(&shm->unmapping);
}

static const struct lane_ops shm_ops = {
	.transport = LANE_SHM,
	.name = "shm",
	.is_lossless = true,
	.send = send_bytes,
	.recv = recv_bytes,
	.news = news,
	.status = status,
	.refresh = do_nothing,
	.tell = tell,
	.heard = heard,
	.delivered = delivered,
	.sent = sent,
	.kept = kept,
	.report = do_nothing,
	.renew = renew,
	.limit = limit,
	.is_unattended = is_unattended,
	.trim = trim,
	.keep_alive = keep_alive,
	.hand_over = hand_over,
	.abandon = abandon,
	.destroy = destroy,
};

static void rung(struct bell *bell)
{
	struct shm_lane *shm = container_of(bell, struct shm_lane, bell);
	lock_acquire(&shm->notify_lock);
	uint32_t now = news_in(shm, shm->peer->news);
	bool has_news = now & ~routine_notes(shm, now) & ~shm->announced;

	shm->lane.notify(shm->lane.owner, has_news ? LANE_EVENT_NEWS : LANE_EVENT_IO);
	shm->announced = now;
	lock_release(&shm->notify_lock);
}

static void lay_out(struct shm_lane *shm, size_t ring_bytes, int end)
{
	struct shm_header *header = shm->region;
	char *rings = (char *)shm->region + SHM_HEADER_BYTES;

	shm->own = &header->ends[end];
	shm->peer = &header->ends[!end];
	shm->writer.header = &shm->own->ring;
	shm->writer.bytes = rings + (end ? ring_bytes : 0);
	shm->reader.header = &shm->peer->ring;
	shm->reader.bytes = rings + (end ? 0 : ring_bytes);
	for (int word = 0; word < SHM_WAKE_WORDS; word++)
		shm->words[word].futex = &shm->own->wake_words[word];
	shm->charged = UNTRIMMED_BYTES;
	shm->writer.size = shm->reader.size = ring_bytes;
	ring_set_window(&shm->writer, ring_bytes);
	shm->bell = (struct bell){
		.rung = rung, .own_missed = &shm->own->missed, .peer_missed = &shm->peer->missed};
}

int shm_lane_map(int memfd, enum shm_kind kind, size_t ring_bytes, int end, lane_notify_fn *notify,
		 void *owner, struct lane **lane)
{
	size_t bytes = shm_region_bytes(ring_bytes);

	if (!budget_charge_lane(bytes) && kind == SHM_RECOVERABLE) {
		budget_refund_lane(bytes);
		return -ENOMEM;
	}
	/*
	 * Under mlockall(), the kernel would fill all the pages of a mapping that can be used. An
	 * interposed mmap() would take `memfd` for a number in the program's table.
	 */
	long mapped = sys_call(SYS_mmap, NULL, bytes, PROT_NONE, MAP_SHARED, memfd, 0);
	if (mapped < 0) {
		budget_refund_lane(bytes);
		return mapped == -EAGAIN ? -ENOMEM : (int)mapped;
	}
	void *region = (void *)mapped; /* NOLINT(performance-no-int-to-ptr) */
	munlock(region, bytes);
	madvise(region, bytes, MADV_DONTFORK);
	madvise(region, bytes, MADV_DONTDUMP);

	struct shm_lane *shm = heap_take(sizeof(*shm));
	int error = -ENOMEM;
	if (shm && !mprotect(region, bytes, PROT_READ | PROT_WRITE)) {
		*shm = (struct shm_lane){
			.lane = {.ops = &shm_ops, .notify = notify, .owner = owner},
			.kind = kind,
			.region = region};
		lay_out(shm, ring_bytes, end);
		error = bell_open(&shm->bell);
	}
	if (error) {
		heap_give(shm);
		munmap(region, bytes);
		budget_refund_lane(bytes);
		return error;
	}
	*lane = &shm->lane;
	return service_hold();
}

struct bell *shm_lane_bell(struct lane *lane)
{
	return &shm_of(lane)->bell;
}
