#include "command/table_view.h"

#include <infiniband/verbs.h>
#include <string.h>
#include <unistd.h>

#include "base/io.h"
#include "command/command.h"

#define BLOCK_SLOTS 512
#define TRIES 8
#define KIB 1024

void *with_room(void *array, size_t count, size_t item_size)
{
	/* The capacity is the next power of two. */
	return count & (count - 1)
		       ? array
		       : allocated(reallocarray(array, count ? 2 * count : 1, item_size));
}

void table_view_add(struct table_view *view, const struct table_slot *slot)
{
	view->slots = with_room(view->slots, view->count, sizeof(*slot));
	memcpy(&view->slots[view->count], slot, sizeof(*slot));
	view->slots[view->count++].record.reason = (uint8_t)table_slot_reason(slot);
}

static void read_slots(struct table_view *view, int fd, size_t end)
{
	static struct table_slot block[BLOCK_SLOTS];

	for (size_t first = TABLE_FIRST_SLOT; first < end; first += BLOCK_SLOTS) {
		ssize_t size = pread(fd, block, size_min(end - first, BLOCK_SLOTS) * sizeof(*block),
				     (off_t)(first * sizeof(*block)));

		if (size <= 0)
			return;
		for (const struct table_slot *slot = block; slot < block + size / sizeof(*block);
		     slot++) {
			if (slot->state == SLOT_FREE)
				continue;
			table_count(&view->totals, slot);
			table_view_add(view, slot);
			/* The process could have written the command's own state. */
			if (slot->state == SLOT_UNLISTED)
				view->slots[view->count - 1].state = SLOT_OPEN;
		}
	}
}

static int read_header(struct table_header *header, int fd)
{
	if (pread(fd, header, sizeof(*header), 0) != sizeof(*header) ||
	    header->magic != TABLE_MAGIC)
		return -EINVAL;
	return header->version == TABLE_VERSION ? 0 : -EPROTO;
}

int table_view_check(int fd)
{
	struct table_header header;

	/* Only memory files have seals, and reading those never waits. */
	return fcntl(fd, F_GET_SEALS) < 0 ? -EINVAL : read_header(&header, fd);
}

int table_view_read(struct table_view *view, int fd)
{
	struct table_header before, after;

	*view = (struct table_view){0};
	if (table_view_check(fd) == -EINVAL)
		return -EINVAL;
	/* Under constant churn the last try stands, and may be off by the connections closing. */
	for (int try = 0; try < TRIES; try++) {
		int error = read_header(&before, fd);

		free(view->slots);
		memset(view, 0, sizeof(*view));
		if (error)
			return error;
		view->birth = before.birth;
		view->release = before.release;
		view->has_unread_notice = before.notices != before.notices_read;
		memcpy(view->forbidden_call, before.forbidden_call, TABLE_CALL_NAME_BYTES - 1);
		view->listens = before.listens;
		view->totals = before.closed;
		memcpy(view->given, before.given, sizeof(view->given));
		memcpy(view->taken, before.taken, sizeof(view->taken));
		/* These pair with the writer's, whose core may be another. */
		atomic_thread_fence(memory_order_acquire);
		read_slots(view, fd, size_min(before.slots, TABLE_MAX_SLOTS));
		atomic_thread_fence(memory_order_acquire);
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
	FREED char *path = formatted("/proc/self/fd/%d", fd);
	return open(path, flags | O_CLOEXEC | O_NONBLOCK);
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

static const char *find_device(struct ibv_device **devices, uint16_t index)
{
	for (; devices && *devices; devices++)
		if ((uint16_t)ibv_get_device_index(*devices) == index)
			return ibv_get_device_name(*devices);
	return NULL;
}

const char *device_name(uint16_t index, char text[FABRIC_TEXT_BYTES])
{
	static struct ibv_device **devices;

	if (!find_device(devices, index)) {
		if (devices)
			ibv_free_device_list(devices);
		devices = ibv_get_device_list(NULL);
	}
	const char *name = find_device(devices, index);
	if (name)
		snprintf(text, FABRIC_TEXT_BYTES, "%s", name);
	else
		snprintf(text, FABRIC_TEXT_BYTES, "#%u", index);
	return text;
}

const char *format_fabric(struct fabric fabric, char text[FABRIC_TEXT_BYTES])
{
	size_t length = strlen(device_name(fabric.device, text));

	snprintf(text + length, FABRIC_TEXT_BYTES - length, " port %u, MTU %u, class %u (DSCP %u)",
		 fabric.port, fabric_mtu_bytes(fabric.mtu), fabric.traffic_class,
		 fabric.traffic_class >> 2);
	return text;
}
