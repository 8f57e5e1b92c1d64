/*
 * Slots live in chunks that double in size and never move. While the ledger is published, the
 * chunks map consecutive parts of one memfd. Without a descriptor they are private memory, which
 * nobody else sees until publishing is tried again.
 */
#include "core/status/ledger.h"

#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "base/fork.h"
#include "base/io.h"
#include "base/lock.h"
#include "base/own_fd.h"
#include "base/pool.h"
#include "core/sandbox/sandbox.h"
#include "core/status/annex.h"
#include "core/status/announce.h"
#include "core/status/ledger_format.h"

/* 64 KiB, a whole number of pages everywhere. */
#define FIRST_CHUNK_SLOTS 512U
#define MAX_CHUNKS 12
#define OPENS_BETWEEN_TRIES 64

_Static_assert(FIRST_CHUNK_SLOTS << MAX_CHUNKS <= LEDGER_MAX_SLOTS, "a reader would stop short");

/* The lock guards all of this, the header, and every part of a slot but its record. */
static struct {
	struct lock lock;
	struct ledger_slot *chunks[MAX_CHUNKS];
	unsigned chunk_count;
	/* Kept here because the process's user can write to the memfd. */
	uint32_t slots, first_free, open;
	_Atomic int fd, knocker; /* also read without the lock; they carry nothing else */
	ino_t inode;
	unsigned opens_until_try;
	bool announced, restricted, listens;
	struct annex_copy shown;
	struct annex_copy unread;     /* new rules that a parent had not taken at fork() */
	struct ledger_slot *snapshot; /* the slots as they were at fork() */
} ledger = {.slots = LEDGER_FIRST_SLOT, .fd = -1, .knocker = -1};

static struct record scratch;

static const _Atomic uint32_t no_knocks;
const _Atomic uint32_t *_Atomic ledger_knocks = &no_knocks;

static uint32_t slots_before(unsigned chunk)
{
	return (FIRST_CHUNK_SLOTS << chunk) - FIRST_CHUNK_SLOTS;
}

static size_t bytes_before(unsigned chunk)
{
	return (size_t)slots_before(chunk) * LEDGER_SLOT_BYTES;
}

static size_t bytes_of(unsigned chunk)
{
	return bytes_before(chunk + 1) - bytes_before(chunk);
}

static size_t used_bytes(void)
{
	return (size_t)ledger.slots * LEDGER_SLOT_BYTES;
}

static size_t used_bytes_of(unsigned chunk)
{
	size_t start = bytes_before(chunk);

	return used_bytes() > start ? size_min(used_bytes() - start, bytes_of(chunk)) : 0;
}

static struct ledger_slot *slot_at(uint32_t index)
{
	unsigned chunk = 0;

	while (index >= slots_before(chunk + 1))
		chunk++;
	return &ledger.chunks[chunk][index - slots_before(chunk)];
}

static struct ledger_header *header(void)
{
	return (struct ledger_header *)ledger.chunks[0];
}

static void start_header(uint32_t knocks)
{
	const char *forbidden = sandbox_forbidden_call();

	*header() = (struct ledger_header){.magic = LEDGER_MAGIC,
					   .version = LEDGER_VERSION,
					   .slots = ledger.slots,
					   .birth = clock_now(),
					   .release = RELEASE_CURRENT,
					   .knocks = knocks,
					   .knocker = ledger.knocker};
	if (forbidden)
		memcpy(header()->forbidden_call, forbidden,
		       strnlen(forbidden, LEDGER_CALL_NAME_BYTES - 1));
	ledger_knocks = &header()->knocks;
}

/* Maps a chunk from `fd`, or from private memory if that is -1, over its old self if any. */
static bool map_chunk(unsigned chunk, int fd)
{
	void *place = ledger.chunks[chunk];
	int flags = (fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED) | (place ? MAP_FIXED : 0);
	int saved_errno = errno;

	place = mmap(place, bytes_of(chunk), PROT_READ | PROT_WRITE, flags, fd,
		     fd < 0 ? 0 : (off_t)bytes_before(chunk));
	errno = saved_errno;
	if (place != MAP_FAILED)
		ledger.chunks[chunk] = place;
	return place != MAP_FAILED;
}

static struct stat status_of(int fd)
{
	struct stat file = {0};

	sys_call(SYS_fstat, fd, &file);
	return file;
}

/* The descriptor, or -1. If its number was closed behind our back, it may now be the program's. */
static int usable_fd(void)
{
	if (ledger.restricted)
		return -1;
	if (ledger.fd >= 0 && status_of(ledger.fd).st_ino != ledger.inode) {
		own_fd_disown(ledger.fd);
		ledger.fd = -1;
	}
	return ledger.fd;
}

/* Growing past RLIMIT_FSIZE would kill the program with SIGXFSZ. */
static bool make_room(int fd, unsigned chunks)
{
	struct rlimit limit = {0};

	if (header()->annex[ANNEX_IN_FORCE].size)
		return true;
	sys_call(SYS_prlimit64, 0, RLIMIT_FSIZE, NULL, &limit);
	return bytes_before(chunks) <= limit.rlim_cur &&
	       sys_call(SYS_ftruncate, fd, bytes_before(chunks)) == 0;
}

static void write_annex(int fd, enum annex_part part, const struct annex_copy *copy)
{
	if (fd >= 0 && copy->bundle.size)
		IGNORE_RESULT(annex_write(fd, part, copy));
}

/* A store to a record that races with this may go unseen, which only a failure can bring about. */
static bool move_into(int fd)
{
	memset(header()->annex, 0, sizeof(header()->annex));
	if (!make_room(fd, ledger.chunk_count) ||
	    sys_fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL))
		return false;
	for (unsigned chunk = 0; chunk < ledger.chunk_count; chunk++)
		if (sys_call(SYS_pwrite64, fd, ledger.chunks[chunk], used_bytes_of(chunk),
			     bytes_before(chunk)) != (long)used_bytes_of(chunk) ||
		    !map_chunk(chunk, fd))
			return false;
	return true;
}

static void publish(void)
{
	ledger.opens_until_try = OPENS_BETWEEN_TRIES;
	if (ledger.restricted || !ledger.chunk_count || !sandbox_allows(NEED_LEDGER))
		return;
	if (ledger.fd < 0) {
		int fd = own_fd((int)sys_call(SYS_memfd_create, LEDGER_NAME,
					      MFD_CLOEXEC | MFD_ALLOW_SEALING));

		if (fd < 0 || !move_into(fd)) {
			own_fd_close(fd);
			return;
		}
		ledger.fd = fd;
		ledger.inode = status_of(fd).st_ino;
		ledger.announced = false;
		write_annex(fd, ANNEX_IN_FORCE, &ledger.shown);
		if (!header()->annex[ANNEX_NEW].size)
			write_annex(fd, ANNEX_NEW, &ledger.unread);
		/* Until now, the command could not knock. */
		header()->knocks++;
	}
	if (!ledger.announced)
		ledger.announced = announce_ledger(ledger.fd);
}

static bool grow(void)
{
	unsigned chunk = ledger.chunk_count;

	if (chunk == MAX_CHUNKS)
		return false;
	int fd = usable_fd();
	if (fd >= 0 && !make_room(fd, chunk + 1))
		fd = -1;
	if (!map_chunk(chunk, fd))
		return false;
	if (ledger.chunk_count++ == 0)
		start_header(0);
	return true;
}

static bool is_slot(uint32_t index)
{
	return index >= LEDGER_FIRST_SLOT && index < ledger.slots;
}

/* An index, or 0. */
static uint32_t take_slot(void)
{
	uint32_t index = ledger.first_free;

	if (is_slot(index)) {
		ledger.first_free = slot_at(index)->link;
		return index;
	}
	if (ledger.slots >= slots_before(ledger.chunk_count) && !grow())
		return 0;
	header()->slots = ++ledger.slots;
	return ledger.slots - 1;
}

struct record *ledger_open(int fd, const struct address *local, const struct address *peer)
{
	struct record *record = &scratch;

	lock_acquire(&ledger.lock);
	uint32_t index = take_slot();
	if (index) {
		struct ledger_slot *slot = slot_at(index);

		*slot = (struct ledger_slot){.fd = fd, .link = index, .state = SLOT_OPEN};
		if (local)
			slot->local = *local;
		if (peer)
			slot->peer = *peer;
		record = &slot->record;
		ledger.open++;
	}
	if (unlikely(ledger.fd < 0 || !ledger.announced) && ledger.opens_until_try-- == 0)
		publish();
	lock_release(&ledger.lock);
	return record;
}

void ledger_note_listener(void)
{
	lock_acquire(&ledger.lock);
	ledger.listens = true;
	if (ledger.fd < 0 && (ledger.chunk_count || grow()))
		publish();
	lock_release(&ledger.lock);
}

/* Only the lock's holder writes it. The fences keep a slot's move between the two steps. */
static void step_closings(void)
{
	_Atomic uint32_t *closings = &header()->closings;

	atomic_store_explicit(closings, atomic_load_explicit(closings, memory_order_relaxed) + 1,
			      memory_order_release);
	atomic_thread_fence(memory_order_release);
}

void ledger_close(struct record *record)
{
	if (record == &scratch)
		return;
	struct ledger_slot *slot = container_of(record, struct ledger_slot, record);

	lock_acquire(&ledger.lock);
	if (slot->state != SLOT_FREE) {
		uint32_t index = slot->link;

		step_closings();
		ledger_count(&header()->closed, slot);
		slot->state = SLOT_FREE;
		slot->link = ledger.first_free;
		step_closings();
		ledger.first_free = index;
	}
	ledger.open--;
	lock_release(&ledger.lock);
}

void ledger_report(void)
{
	lock_acquire(&ledger.lock);
	bool has_news = ledger.chunk_count && (ledger.open || header()->closings);
	if (has_news && !ledger.restricted && (ledger.fd < 0 || !ledger.announced) &&
	    !fork_memory_is_borrowed())
		publish();
	lock_release(&ledger.lock);
}

void ledger_vacate(int fd)
{
	lock_acquire(&ledger.lock);
	if (fd >= 0 && fd == ledger.fd) {
		int moved = ledger.restricted ? -1 : own_fd_duplicate(fd);

		own_fd_close(fd);
		ledger.fd = moved < 0 ? -1 : moved;
	}
	lock_release(&ledger.lock);
}

void ledger_restrict(void)
{
	lock_acquire(&ledger.lock);
	ledger.restricted = true;
	lock_release(&ledger.lock);
}

bool ledger_is_published(void)
{
	return ledger.fd >= 0;
}

void ledger_note_heard(uint32_t knocks)
{
	if (ledger_is_published())
		header()->knocks_heard = knocks;
}

int ledger_knocker(void)
{
	return ledger.knocker;
}

static void set_knocker(int fd)
{
	ledger.knocker = fd < 0 ? -1 : fd;
	if (ledger.chunk_count)
		header()->knocker = ledger.knocker;
}

void ledger_open_knocker(void)
{
	int ends[2] = {-1, -1};

	lock_acquire(&ledger.lock);
	if (ledger.knocker < 0 && !sys_call(SYS_pipe2, ends, O_CLOEXEC | O_NONBLOCK)) {
		sys_close(ends[1]);
		set_knocker(own_fd_if_spare(ends[0]));
	}
	lock_release(&ledger.lock);
}

void ledger_close_knocker(void)
{
	lock_acquire(&ledger.lock);
	int fd = ledger.knocker;
	set_knocker(-1);
	own_fd_close(fd);
	lock_release(&ledger.lock);
}

void ledger_show_rules(const struct annex_copy *rules)
{
	lock_acquire(&ledger.lock);
	ledger.shown = *rules;
	annex_release(&ledger.unread);
	write_annex(usable_fd(), ANNEX_IN_FORCE, rules);
	lock_release(&ledger.lock);
}

static void fetch_new_rules(void)
{
	struct annex_copy sent;

	if (ledger.fd < 0 || header()->annex[ANNEX_NEW].stamp == ledger.shown.stamp ||
	    !annex_read(usable_fd(), ANNEX_NEW, &sent))
		return;
	annex_release(&ledger.unread);
	ledger.unread = sent;
}

bool ledger_take_new_rules(struct annex_copy *copy)
{
	lock_acquire(&ledger.lock);
	fetch_new_rules();
	*copy = ledger.unread;
	ledger.unread = (struct annex_copy){0};
	lock_release(&ledger.lock);
	return copy->bundle.size;
}

/* The child cannot copy from the memfd itself: by then the parent may have reused a slot. */
static void before_fork(void)
{
	lock_acquire(&ledger.lock);
	fetch_new_rules();
	ledger.snapshot = ledger.open ? pages_take(used_bytes()) : NULL;
	for (uint32_t index = LEDGER_FIRST_SLOT; ledger.snapshot && index < ledger.slots; index++) {
		struct ledger_slot *slot = slot_at(index), *copy = &ledger.snapshot[index];
		const struct record *from = &slot->record;

		copy->link = slot->link;
		if (slot->state == SLOT_FREE)
			continue;
		if (slot->state == SLOT_OPEN)
			slot->state = SLOT_FORKED;
		/* Field by field, since other threads go on writing the record. */
		copy->tcp_before = (struct traffic){from->tcp_sent, from->tcp_received};
		copy->lane_before = (struct traffic){from->lane_sent, from->lane_received};
		copy->record = (struct record){copy->tcp_before.sent,
					       copy->tcp_before.received,
					       copy->lane_before.sent,
					       copy->lane_before.received,
					       from->path,
					       from->lane_path,
					       from->reason,
					       from->option,
					       from->fabric};
		copy->local = slot->local;
		copy->peer = slot->peer;
		copy->fd = slot->fd;
		copy->state = SLOT_INHERITED;
	}
}

static void after_fork(void)
{
	if (ledger.snapshot)
		pages_give(ledger.snapshot, used_bytes());
	lock_release(&ledger.lock);
}

static void after_fork_in_child(void)
{
	uint32_t knocks = *ledger_knocks;

	ledger.fd = ledger.knocker = -1;
	ledger.opens_until_try = 0;
	for (unsigned chunk = 0; chunk < ledger.chunk_count; chunk++)
		if (map_chunk(chunk, -1) && ledger.snapshot)
			memcpy(ledger.chunks[chunk], ledger.snapshot + slots_before(chunk),
			       used_bytes_of(chunk));
	if (!ledger.snapshot)
		ledger.first_free = 0;
	if (!ledger.open)
		ledger.slots = LEDGER_FIRST_SLOT;
	if (ledger.chunk_count)
		start_header(knocks);
	if (ledger.snapshot || ledger.listens)
		publish();
	after_fork();
}

__attribute__((constructor)) static void start_ledger(void)
{
	static const struct fork_hooks hooks = {before_fork, after_fork, after_fork_in_child};

	announce_configure();
	fork_register(FORK_LEDGER, &hooks);
}
