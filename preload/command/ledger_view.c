#include "command/ledger_view.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/io.h"
#include "command/command.h"

#define BLOCK_SLOTS 512
#define TRIES 8
#define KIB 1024

static void keep(struct ledger_view *view, const struct ledger_slot *slot)
{
	/* The capacity is the next power of two. */
	if (!(view->count & (view->count - 1)))
		view->slots = allocated(reallocarray(view->slots, view->count ? 2 * view->count : 1,
						     sizeof(*slot)));
	memcpy(&view->slots[view->count++], slot, sizeof(*slot));
}

static void read_slots(struct ledger_view *view, int fd, size_t end)
{
	static struct ledger_slot block[BLOCK_SLOTS];

	for (size_t first = LEDGER_FIRST_SLOT; first < end; first += BLOCK_SLOTS) {
		ssize_t size = pread(fd, block, size_min(end - first, BLOCK_SLOTS) * sizeof(*block),
				     (off_t)(first * sizeof(*block)));

		if (size <= 0)
			return;
		for (const struct ledger_slot *slot = block; slot < block + size / sizeof(*block);
		     slot++) {
			if (slot->state == SLOT_FREE)
				continue;
			ledger_count(&view->totals, slot);
			/* A child that ignores a connection does not have it, to a user's mind. */
			if (slot->state != SLOT_INHERITED || ledger_slot_is_used(slot))
				keep(view, slot);
		}
	}
}

static int read_header(struct ledger_header *header, int fd)
{
	if (pread(fd, header, sizeof(*header), 0) != sizeof(*header) ||
	    header->magic != LEDGER_MAGIC)
		return -EINVAL;
	return header->version == LEDGER_VERSION ? 0 : -EPROTO;
}

int ledger_view_check(int fd)
{
	struct ledger_header header;

	/* Only memory files have seals, and reading those never waits. */
	return fcntl(fd, F_GET_SEALS) < 0 ? -EINVAL : read_header(&header, fd);
}

int ledger_view_read(struct ledger_view *view, int fd)
{
	struct ledger_header before, after;

	*view = (struct ledger_view){0};
	if (ledger_view_check(fd) == -EINVAL)
		return -EINVAL;
	/* Under constant churn the last try stands, and may be off by the connections closing. */
	for (int try = 0; try < TRIES; try++) {
		int error = read_header(&before, fd);

		free(view->slots);
		memset(view, 0, sizeof(*view));
		if (error)
			return error;
		view->birth = before.birth;
		view->takes_orders = before.takes_orders;
		view->has_unheard_knock = before.knocks != before.knocks_heard;
		memcpy(view->forbidden_call, before.forbidden_call, LEDGER_CALL_NAME_BYTES - 1);
		view->totals = before.closed;
		read_slots(view, fd, size_min(before.slots, LEDGER_MAX_SLOTS));
		if (!read_header(&after, fd) && after.closings == before.closings &&
		    after.closings % 2 == 0)
			break;
	}
	return 0;
}

int reopen_if(int fd, mode_t type, int flags)
{
	struct stat file;

	if (fstat(fd, &file) || (file.st_mode & S_IFMT) != type)
		return -1;
	char *path = formatted("/proc/self/fd/%d", fd);
	int copy = open(path, flags | O_CLOEXEC | O_NONBLOCK);
	free(path);
	return copy;
}

void totals_add(struct ledger_totals *sum, const struct ledger_totals *more)
{
	for (size_t path = 0; path < PATH_COUNT; path++) {
		sum->connections[path] += more->connections[path];
		sum->bytes[path].sent += more->bytes[path].sent;
		sum->bytes[path].received += more->bytes[path].received;
	}
	for (size_t reason = 0; reason < LEDGER_REASONS; reason++)
		sum->reasons[reason] += more->reasons[reason];
}

const char *path_name(unsigned path)
{
	static const char *const names[] = {
		[PATH_TCP] = "tcp", [PATH_SHM] = "shm", [PATH_VERBS] = "verbs"};

	return path < PATH_COUNT ? names[path] : "unknown";
}

const char *format_size(uint64_t bytes, char text[SIZE_TEXT_BYTES])
{
	const char *unit = "KMGTPE";
	double scaled = (double)bytes / KIB;

	for (; scaled >= KIB; unit++)
		scaled /= KIB;
	if (bytes < KIB)
		snprintf(text, SIZE_TEXT_BYTES, "%u", (unsigned)bytes);
	else
		snprintf(text, SIZE_TEXT_BYTES, "%.1f%c", scaled, *unit);
	return text;
}
