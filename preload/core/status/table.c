/*
 * Slots live in chunks that never move. While the status table is published, the chunks map
 * consecutive parts of one memfd. Without a descriptor they are private memory, which nobody else
 * sees until publishing is tried again.
 */
#include "core/status/table.h"

#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "base/clock.h"
#include "base/fork.h"
#include "base/io.h"
#include "base/lock.h"
#include "base/own_fd.h"
#include "base/pool.h"
#include "core/sandbox/sandbox.h"
#include "core/status/announce.h"
#include "core/status/format.h"
#include "core/status/stamped_rules.h"
#include "core/status/workers.h"

/* 64 KiB, a whole number of pages everywhere. */
#define CHUNK_SLOTS 512U
#define CHUNK_BYTES ((size_t)CHUNK_SLOTS * TABLE_SLOT_BYTES)
#define MAX_CHUNKS (TABLE_MAX_SLOTS / CHUNK_SLOTS)
#define OPENS_BETWEEN_TRIES 64

/* The lock guards all of this, the header, and every part of a slot but its record. */
static struct {
	struct lock lock;
	unsigned chunk_count;
	/* Kept here because the process's user can write to the memfd. */
	uint32_t slots, first_free, open;
	_Atomic int fd, wake_pipe; /* also read without the lock; they carry nothing else */
	unsigned opens_until_try;
	bool announced, restricted, listens, has_exited;
	struct stamped_rules shown;
	struct stamped_rules unread; /* new rules that a parent had not taken at fork() */
	struct table_slot *snapshot; /* the slots as they were at fork() */
} table = {.slots = TABLE_FIRST_SLOT, .fd = -1, .wake_pipe = -1};

static struct table_slot *chunks[MAX_CHUNKS]; /* under the same lock */
static struct record scratch;

static const _Atomic uint32_t no_notices;
const _Atomic uint32_t *_Atomic status_notices = &no_notices;

static size_t used_bytes(void)
{
	return (size_t)table.slots * TABLE_SLOT_BYTES;
}

static size_t used_bytes_of(unsigned chunk)
{
	size_t start = chunk * CHUNK_BYTES;

	return used_bytes() > start ? size_min(used_bytes() - start, CHUNK_BYTES) : 0;
}

static struct table_slot *slot_at(uint32_t index)
{
	return &chunks[index / CHUNK_SLOTS][index % CHUNK_SLOTS];
}

static struct table_header *header(void)
{
	return (struct table_header *)chunks[0];
}

static void start_header(uint32_t notices)
{
	const char *forbidden = sandbox_forbidden_call();

	*header() = (struct table_header){.magic = TABLE_MAGIC,
					  .version = TABLE_VERSION,
					  .slots = table.slots,
					  .birth = clock_now(),
					  .release = RELEASE_CURRENT,
					  .listens = table.listens,
					  .can_capture = true,
					  .notices = notices,
					  .wake_pipe = table.wake_pipe};
	if (forbidden)
		memcpy(header()->forbidden_call, forbidden,
		       strnlen(forbidden, TABLE_CALL_NAME_BYTES - 1));
	status_notices = &header()->notices;
}

/* Maps a chunk from `fd`, or from private memory if that is -1, over its old self if any. */
static bool map_chunk(unsigned chunk, int fd)
{
	void *place = chunks[chunk];
	int flags = (fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED) | (place ? MAP_FIXED : 0);
	int saved_errno = errno;

	place = mmap(place, CHUNK_BYTES, PROT_READ | PROT_WRITE, flags, fd,
		     fd < 0 ? 0 : (off_t)(chunk * CHUNK_BYTES));
	errno = saved_errno;
	if (place != MAP_FAILED)
		chunks[chunk] = place;
	return place != MAP_FAILED;
}

/* Not by its inode, which changes when CRIU restores it. Only memory files have seals. */
static bool holds_table(int fd)
{
	uint64_t birth = 0;

	if (sys_fcntl(fd, F_GET_SEALS, 0) >= 0)
		sys_call(SYS_pread64, fd, &birth, sizeof(birth),
			 offsetof(struct table_header, birth));
	return birth == header()->birth;
}

/* The descriptor, or -1. If its number was closed behind our back, it may now be the program's. */
static int usable_fd(void)
{
	if (table.restricted)
		return -1;
	if (table.fd >= 0 && !holds_table(table.fd)) {
		own_fd_disown(table.fd);
		table.fd = -1;
	}
	return table.fd;
}

/* Growing past RLIMIT_FSIZE would kill the program with SIGXFSZ. */
static bool make_room(int fd, unsigned count)
{
	struct rlimit limit = {0};

	/* Rules, or the buffer of a capture, lie past the last slot. */
	if (header()->rules[RULES_IN_FORCE].size ||
	    sys_call(SYS_lseek, fd, 0, SEEK_END) >= (long)(count * CHUNK_BYTES))
		return true;
	sys_call(SYS_prlimit64, 0, RLIMIT_FSIZE, NULL, &limit);
	return count * CHUNK_BYTES <= limit.rlim_cur &&
	       sys_call(SYS_ftruncate, fd, count * CHUNK_BYTES) == 0;
}

static void write_rules(int fd, enum rules_part part, const struct stamped_rules *copy)
{
	if (fd >= 0 && copy->bundle.size)
		IGNORE_RESULT(stamped_rules_write(fd, part, copy));
}

/* A store to a record that races with this may go unseen, which only a failure can bring about. */
static bool move_into(int fd)
{
	memset(header()->rules, 0, sizeof(header()->rules));
	if (!make_room(fd, table.chunk_count) ||
	    sys_fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL))
		return false;
	for (unsigned chunk = 0; chunk < table.chunk_count; chunk++)
		if (sys_call(SYS_pwrite64, fd, chunks[chunk], used_bytes_of(chunk),
			     chunk * CHUNK_BYTES) != (long)used_bytes_of(chunk) ||
		    !map_chunk(chunk, fd))
			return false;
	return true;
}

static void publish(void)
{
	table.opens_until_try = OPENS_BETWEEN_TRIES;
	if (table.restricted || !table.chunk_count || !sandbox_allows(NEED_STATUS))
		return;
	if (table.fd < 0) {
		int fd = own_fd((int)sys_call(SYS_memfd_create, TABLE_NAME,
					      MFD_CLOEXEC | MFD_ALLOW_SEALING));

		if (fd < 0 || !move_into(fd)) {
			own_fd_close(fd);
			return;
		}
		table.fd = fd;
		table.announced = false;
		write_rules(fd, RULES_IN_FORCE, &table.shown);
		if (!header()->rules[RULES_NEW].size)
			write_rules(fd, RULES_NEW, &table.unread);
		/* Until now, the command could leave no notice. */
		header()->notices++;
	}
	if (!table.announced)
		table.announced = announce_table(table.fd);
}

static bool grow(void)
{
	unsigned chunk = table.chunk_count;

	if (chunk == MAX_CHUNKS)
		return false;
	int fd = usable_fd();
	if (fd >= 0 && !make_room(fd, chunk + 1))
		fd = -1;
	if (!map_chunk(chunk, fd))
		return false;
	if (table.chunk_count++ == 0)
		start_header(0);
	return true;
}

/* An index, or 0. */
static uint32_t take_slot(void)
{
	uint32_t index = table.first_free;

	if (index >= TABLE_FIRST_SLOT && index < table.slots) {
		table.first_free = slot_at(index)->link;
		return index;
	}
	if (table.slots >= table.chunk_count * CHUNK_SLOTS && !grow())
		return 0;
	header()->slots = ++table.slots;
	return table.slots - 1;
}

struct record *status_open(int fd, const struct address *local, const struct address *peer)
{
	struct record *record = &scratch;

	lock_acquire(&table.lock);
	uint32_t index = take_slot();
	if (index) {
		struct table_slot *slot = slot_at(index);

		*slot = (struct table_slot){.fd = fd, .link = index, .state = SLOT_OPEN};
		if (local)
			slot->local = *local;
		if (peer)
			slot->peer = *peer;
		record = &slot->record;
		table.open++;
	}
	if (unlikely(table.fd < 0 || !table.announced) && table.opens_until_try-- == 0)
		publish();
	lock_release(&table.lock);
	return record;
}

void status_note_listener(void)
{
	lock_acquire(&table.lock);
	table.listens = true;
	if (table.chunk_count || grow())
		header()->listens = true;
	if (table.fd < 0)
		publish();
	lock_release(&table.lock);
}

/* Only the lock's holder writes it. The fences keep a slot's move between the two steps. */
static void step_closings(void)
{
	_Atomic uint32_t *closings = &header()->closings;

	atomic_store_explicit(closings, atomic_load_explicit(closings, memory_order_relaxed) + 1,
			      memory_order_release);
	atomic_thread_fence(memory_order_release);
}

void status_close(struct record *record)
{
	if (record == &scratch)
		return;
	struct table_slot *slot = container_of(record, struct table_slot, record);

	lock_acquire(&table.lock);
	if (slot->state != SLOT_FREE) {
		uint32_t index = slot->link;

		step_closings();
		table_count(&header()->closed, slot);
		slot->state = SLOT_FREE;
		slot->link = table.first_free;
		step_closings();
		table.first_free = index;
		workers_report_closed(header());
	}
	table.open--;
	lock_release(&table.lock);
}

static void report(bool at_exit)
{
	/* Under the lock. A thread may end the process on a very small stack. */
	static struct table_totals totals;

	lock_acquire(&table.lock);
	if (table.chunk_count && !table.has_exited && !fork_memory_is_borrowed()) {
		totals = header()->closed;
		for (uint32_t index = TABLE_FIRST_SLOT; index < table.slots; index++)
			if (slot_at(index)->state != SLOT_FREE)
				table_count(&totals, slot_at(index));
		workers_report(header(), &totals, at_exit);
		table.has_exited = at_exit;
		if ((table.open || header()->closings) && (table.fd < 0 || !table.announced))
			publish();
	}
	lock_release(&table.lock);
}

void status_report(void)
{
	report(false);
}

void status_report_exit(void)
{
	report(true);
}

void status_vacate(int fd)
{
	lock_acquire(&table.lock);
	workers_vacate(fd, !table.restricted);
	if (fd >= 0 && fd == table.fd) {
		int moved = table.restricted ? -1 : own_fd_duplicate(fd);

		own_fd_close(fd);
		table.fd = moved < 0 ? -1 : moved;
	}
	lock_release(&table.lock);
}

void status_restrict(void)
{
	lock_acquire(&table.lock);
	table.restricted = true;
	lock_release(&table.lock);
}

bool status_is_published(void)
{
	return table.fd >= 0;
}

void status_note_read(uint32_t notices)
{
	if (status_is_published())
		header()->notices_read = notices;
}

void status_use_file(void (*use)(int fd))
{
	lock_acquire(&table.lock);
	if (usable_fd() >= 0)
		use(table.fd);
	lock_release(&table.lock);
}

int status_wake_pipe(void)
{
	return table.wake_pipe;
}

static void set_wake_pipe(int fd)
{
	table.wake_pipe = fd < 0 ? -1 : fd;
	if (table.chunk_count)
		header()->wake_pipe = table.wake_pipe;
}

void status_open_wake_pipe(void)
{
	int ends[2] = {-1, -1};

	lock_acquire(&table.lock);
	if (table.wake_pipe < 0 && !sys_call(SYS_pipe2, ends, O_CLOEXEC | O_NONBLOCK)) {
		sys_close(ends[1]);
		set_wake_pipe(own_fd_if_spare(ends[0]));
	}
	lock_release(&table.lock);
}

void status_close_wake_pipe(void)
{
	lock_acquire(&table.lock);
	int fd = table.wake_pipe;
	set_wake_pipe(-1);
	own_fd_close(fd);
	lock_release(&table.lock);
}

void status_show_rules(const struct stamped_rules *rules)
{
	lock_acquire(&table.lock);
	table.shown = *rules;
	bundle_free(&table.unread.bundle);
	write_rules(usable_fd(), RULES_IN_FORCE, rules);
	lock_release(&table.lock);
}

static void fetch_new_rules(void)
{
	struct stamped_rules sent;

	if (table.fd < 0 || header()->rules[RULES_NEW].stamp == table.shown.stamp ||
	    !stamped_rules_read(usable_fd(), RULES_NEW, &sent))
		return;
	bundle_free(&table.unread.bundle);
	table.unread = sent;
}

bool status_take_new_rules(struct stamped_rules *copy)
{
	lock_acquire(&table.lock);
	fetch_new_rules();
	*copy = table.unread;
	table.unread = (struct stamped_rules){0};
	lock_release(&table.lock);
	return copy->bundle.size;
}

/* The child cannot copy from the memfd itself: by then the parent may have reused a slot. */
static void before_fork(void)
{
	lock_acquire(&table.lock);
	fetch_new_rules();
	if (table.fd >= 0 && !table.restricted)
		workers_expect();
	table.snapshot = table.open ? pages_take(used_bytes()) : NULL;
	for (uint32_t index = TABLE_FIRST_SLOT; table.snapshot && index < table.slots; index++) {
		struct table_slot *slot = slot_at(index), *copy = &table.snapshot[index];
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
	if (table.snapshot)
		pages_give(table.snapshot, used_bytes());
	lock_release(&table.lock);
}

static void after_fork_in_child(void)
{
	uint32_t notices = *status_notices;

	table.fd = table.wake_pipe = -1;
	table.opens_until_try = 0;
	table.has_exited = false;
	workers_start_in_child();
	for (unsigned chunk = 0; chunk < table.chunk_count; chunk++)
		if (map_chunk(chunk, -1) && table.snapshot)
			memcpy(chunks[chunk], table.snapshot + (size_t)chunk * CHUNK_SLOTS,
			       used_bytes_of(chunk));
	if (!table.snapshot)
		table.first_free = 0;
	if (!table.open)
		table.slots = TABLE_FIRST_SLOT;
	if (table.chunk_count)
		start_header(notices);
	if (table.snapshot || table.listens)
		publish();
	after_fork();
}

__attribute__((constructor)) static void start_table(void)
{
	announce_configure();
	fork_register(FORK_STATUS, (struct fork_hooks){.prepare = before_fork,
						       .parent = after_fork,
						       .child = after_fork_in_child});
}
