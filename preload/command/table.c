#include "command/table.h"

#include <sys/file.h>

#define BLOCK_SLOTS 512
#define TRIES 8
#define LOOK_INTERVAL (200 * MICROSECOND)

int memfd_open(pid_t pid, descriptor_list descriptors, const char *name, int flags)
{
	const char *target = formatted("/memfd:%s (deleted)", name);

	entries_each(each, descriptors) {
		if (strcmp(each->target, target) != 0)
			continue;
		const char *path = formatted("/proc/%d/fd/%d", pid, each->number);
		struct stat link;
		/* A process that has it open only for reading is another reader. */
		if (lstat(path, &link) || !(link.st_mode & S_IWUSR))
			continue;
		CLOSED int fd = open_if(path, S_IFREG, flags);
		/* Only memory files have seals, and those never keep a reader waiting. */
		if (MAX(fcntl(fd, F_GET_SEALS), 0) & F_SEAL_SHRINK)
			return fcntl(fd, F_DUPFD_CLOEXEC, 0);
	}
	return -1;
}

int table_open_among(pid_t pid, descriptor_list descriptors, int flags)
{
	int fd = memfd_open(pid, descriptors, TABLE_NAME, flags);
	int error = table_check(fd);

	if (error)
		close_variable(&fd);
	return error ?: fd;
}

int table_open(pid_t pid, int flags)
{
	RELEASED size_t mark = memory_mark();
	descriptor_list descriptors;

	return process_descriptors(pid, &descriptors) ?: table_open_among(pid, descriptors, flags);
}

struct table_header table_header(int fd)
{
	struct table_header header = {.wake_pipe = -1};

	if (fcntl(fd, F_GET_SEALS) >= 0)
		IGNORE_RESULT(pread(fd, &header, sizeof(header), 0));
	header.forbidden_call[TABLE_CALL_NAME_BYTES - 1] = '\0';
	return header;
}

int table_check(int fd)
{
	struct table_header header = table_header(fd);

	if (header.magic != TABLE_MAGIC)
		return -ENODATA;
	return header.version == TABLE_VERSION ? 0 : -EPROTO;
}

static void read_slots(struct table_view *view, int fd)
{
	static struct table_slot block[BLOCK_SLOTS];
	size_t end = MIN(view->header.slots, TABLE_MAX_SLOTS);

	for (size_t first = TABLE_FIRST_SLOT; first < end; first += BLOCK_SLOTS) {
		ssize_t size = pread(fd, block, MIN(end - first, BLOCK_SLOTS) * TABLE_SLOT_BYTES,
				     (off_t)first * TABLE_SLOT_BYTES);

		for (struct table_slot *slot = block; slot < block + size / TABLE_SLOT_BYTES;
		     slot++) {
			if (slot->state == SLOT_FREE)
				continue;
			table_count(&view->totals, slot);
			slot->record.reason = (uint8_t)table_slot_reason(slot);
			/* That state is for the command alone to give. */
			if (slot->state == SLOT_UNLISTED)
				slot->state = SLOT_OPEN;
			APPEND(view->slots, *slot);
		}
	}
}

/* Under constant churn the last try stands, and may be off by the connections that are closing. */
struct table_view table_read(int fd)
{
	for (size_t try = 1, mark = memory_mark();; try++) {
		struct table_view view = {.header = table_header(fd)};

		view.totals = view.header.closed;
		/* These pair with the writer's, whose core may be another. */
		atomic_thread_fence(memory_order_acquire);
		read_slots(&view, fd);
		atomic_thread_fence(memory_order_acquire);
		struct table_header after = table_header(fd);
		if (try == TRIES ||
		    (after.closings % 2 == 0 && after.closings == view.header.closings))
			return view;
		memory_release(&mark);
	}
}

/* The process could hold the lock too, so this does not wait long. */
void table_lock(int fd)
{
	uint64_t deadline = clock_after(ANSWER_LIMIT);

	while (flock(fd, LOCK_EX | LOCK_NB) && clock_until(deadline))
		clock_sleep(LOOK_INTERVAL);
}

uint32_t table_notify(pid_t pid, int fd, uint32_t count)
{
	struct table_header header = table_header(fd);
	uint32_t sum = header.notices + count;

	IGNORE_RESULT(pwrite(fd, &sum, sizeof(sum), offsetof(struct table_header, notices)));
	/* The pipe's number is read after the count has changed; the process does the opposite. */
	header = table_header(fd);
	const char *name = formatted("fd/%d", header.wake_pipe);
	if (!has_prefix(process_link(pid, name), "pipe:"))
		return 0;
	/* The thread wakes when this writing end closes. */
	CLOSED int pipe = open_if(process_path(pid, name), S_IFIFO, O_WRONLY);
	return pipe < 0 ? 0 : sum;
}

void table_await(pid_t pid, int fd, uint32_t notice, uint64_t deadline)
{
	for (;; clock_sleep(LOOK_INTERVAL)) {
		struct table_header header = table_header(fd);

		if (!notice || header.wake_pipe < 0 || (int32_t)(header.notices_read - notice) >= 0)
			return;
		if (!clock_until(deadline))
			break;
	}
	if (process_has_preload(pid))
		complain("process %d has not answered, and will obey when it next runs", pid);
}

const char *path_name(unsigned path)
{
	static const char *const names[] = {
		[PATH_TCP] = "tcp", [PATH_SHM] = "shm", [PATH_VERBS] = "verbs"};

	return path < PATH_COUNT ? names[path] : "unknown";
}
