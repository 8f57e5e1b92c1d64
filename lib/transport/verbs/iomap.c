/* riomap() and riowrite(): writes that land in the program's own memory, beside the stream. */
#include <byteswap.h>

#include "base/heap.h"
#include "transport/verbs/state.h"

/* Below this, a copy costs less than waiting for the device to finish with the buffer. */
#define IN_PLACE_MIN (16 * 1024U)
#define WRITE_MAX (1024 * 1024 * 1024U)
#define LOCAL_ONLY UINT32_MAX

/* The list of these changes only under the owner's send lock, so its holder may read it. */
struct mapping {
	struct link link;
	struct region region;
	uint64_t offset;
	uint32_t index; /* in the peer's table, or LOCAL_ONLY */
	bool unpublished;
};

/* Upstream never returns the credit of a mapping, so it is charged none. */
void verbs_post_mappings(struct verbs_lane *lane)
{
	struct outbound *out = &lane->out;

	list_each(mapping, &lane->iomap.mappings, struct mapping, link) {
		const struct area *area = &mapping->region.area;
		struct wire_mapping entry = {
			mapping->offset, {(uintptr_t)area->bytes, area->remote_key, area->size}};

		if (!mapping->unpublished)
			continue;
		if (!verbs_can_post(lane) || (lane->peer.ours && out->messages == out->limit))
			return;
		if (verbs_peer_swaps(lane))
			entry = (struct wire_mapping){bswap_64(entry.offset),
						      wire_swap_buffer(entry.buffer)};
		out->messages += lane->peer.ours;
		mapping->unpublished = false;
		lane->iomap.unpublished--;
		verbs_post_control(
			lane, wire_encode(WIRE_TYPE_MAPPING, mapping->index), &entry, sizeof(entry),
			verbs_peer_table_offset(lane) + mapping->index * sizeof(entry), false);
	}
}

static uint32_t lowest_free_index(const struct verbs_lane *lane)
{
	uint64_t used[WIRE_MAPPING_LIMIT / 64] = {0};
	uint32_t index = 0;

	list_each(mapping, &lane->iomap.mappings, struct mapping, link)
		if (mapping->index != LOCAL_ONLY)
			used[mapping->index / 64] |= UINT64_C(1) << mapping->index % 64;
	while (index < lane->peer.mappings && used[index / 64] >> index % 64 & 1)
		index++;
	return index;
}

static int add_mapping(struct verbs_lane *lane, struct mapping *mapping)
{
	int access = IBV_ACCESS_LOCAL_WRITE | (mapping->unpublished ? IBV_ACCESS_REMOTE_WRITE : 0);
	int error = verbs_region_register(lane, &mapping->region, access);

	/* Only a read-only source is pinned for reading, since a write may move such pages. */
	if (error == -EFAULT && !mapping->unpublished)
		error = verbs_region_register(lane, &mapping->region, 0);
	if (error)
		return error;
	lock_acquire(&lane->lock);
	list_append(&lane->iomap.mappings, &mapping->link);
	lane->iomap.unpublished += mapping->unpublished;
	verbs_settle(lane);
	lock_release(&lane->lock);
	return 0;
}

static int lock_resources(struct verbs_lane *lane)
{
	lock_acquire(&lane->resources_lock);
	return device_call_begin();
}

static void unlock_resources(struct verbs_lane *lane, int cancel_state)
{
	device_call_end(cancel_state);
	lock_release(&lane->resources_lock);
}

int64_t verbs_lane_map(struct lane *base, void *buffer, size_t size, bool remote, int64_t offset)
{
	struct verbs_lane *lane = verbs_lane_of(base);
	uint32_t index = remote ? lowest_free_index(lane) : LOCAL_ONLY;

	if (!size || size > UINT32_MAX || offset < -1)
		return -EINVAL;
	if (index == lane->peer.mappings)
		return -ENOMEM;
	struct mapping *mapping = heap_take(sizeof(*mapping));
	if (!mapping)
		return -ENOMEM;
	if (offset == -1)
		offset = (int64_t)(uintptr_t)buffer;
	*mapping = (struct mapping){
		.region.area = {.bytes = buffer, .size = (uint32_t)size},
		.offset = (uint64_t)offset,
		.index = index,
		.unpublished = remote,
	};

	int cancel_state = lock_resources(lane);
	int error = add_mapping(lane, mapping);
	unlock_resources(lane, cancel_state);
	if (error)
		heap_give(mapping);
	return error ? error : offset;
}

int verbs_lane_unmap(struct lane *base, void *buffer, size_t size)
{
	struct verbs_lane *lane = verbs_lane_of(base);

	list_each(mapping, &lane->iomap.mappings, struct mapping, link) {
		if (mapping->region.area.bytes != buffer || mapping->region.area.size != size)
			continue;
		int cancel_state = lock_resources(lane);
		lock_acquire(&lane->lock);
		list_remove(&mapping->link);
		lane->iomap.unpublished -= mapping->unpublished;
		verbs_settle(lane);
		lock_release(&lane->lock);
		verbs_region_deregister(&mapping->region);
		unlock_resources(lane, cancel_state);
		heap_give(mapping);
		return 0;
	}
	return -EINVAL;
}

void verbs_iomap_deregister(struct verbs_lane *lane)
{
	list_each(mapping, &lane->iomap.mappings, struct mapping, link)
		verbs_region_deregister(&mapping->region);
	verbs_region_deregister(&lane->iomap.bounce);
}

void verbs_iomap_free(struct verbs_lane *lane)
{
	list_each(mapping, &lane->iomap.mappings, struct mapping, link)
		heap_give(mapping);
}

/* Aims the work at the first of the peer's mappings that covers the offset. */
static bool aim(const struct verbs_lane *lane, struct work *work, uint64_t offset)
{
	const volatile struct wire_mapping *table = lane->table;

	for (uint32_t i = 0; i < lane->settings.iomap_entries; i++) {
		struct wire_mapping entry = table[i];
		uint64_t skipped = offset - entry.offset;

		if (offset < entry.offset || skipped >= entry.buffer.length)
			continue;
		work->address = entry.buffer.address + skipped;
		work->remote_key = entry.buffer.key;
		work->size = (uint32_t)size_min(work->size, entry.buffer.length - skipped);
		return true;
	}
	return false;
}

static bool can_go_in_place(const struct verbs_lane *lane, struct work *work)
{
	if (work->size < IN_PLACE_MIN)
		return false;
	list_each(mapping, &lane->iomap.mappings, struct mapping, link) {
		const struct area *area = &mapping->region.area;
		uintptr_t skipped = (uintptr_t)work->bytes - (uintptr_t)area->bytes;

		if (skipped < area->size && work->size <= area->size - skipped) {
			work->local_key = area->local_key;
			return true;
		}
	}
	return false;
}

static int open_bounce_ring(struct verbs_lane *lane)
{
	int cancel_state = lock_resources(lane);
	int error = verbs_region_open(lane, &lane->iomap.bounce, lane->settings.send_buffer, 0);

	unlock_resources(lane, cancel_state);
	return error;
}

/* Points the work at a copy of as much of it as fits. */
static bool bounce(struct verbs_lane *lane, struct work *work)
{
	struct iomap *iomap = &lane->iomap;
	const struct area *area = &iomap->bounce.area;
	size_t offset = iomap->bounced & (area->size - 1);
	size_t room = area->size - (iomap->bounced - lane->queue.done.bounce);

	if (!room)
		return false;
	work->size = (uint32_t)size_min(size_min(work->size, area->size / 2),
					size_min(room, area->size - offset));
	work->bytes = memcpy(area->bytes + offset, work->bytes, work->size);
	work->local_key = area->local_key;
	iomap->bounced += work->size;
	work->signalled = iomap->bounced - lane->queue.signalled.bounce >= area->size / 2;
	return true;
}

/* Returns the count, or 0 if it must wait. */
static uint32_t try_write(struct verbs_lane *lane, struct work work, bool in_place)
{
	struct outbound *out = &lane->out;
	bool copies = !in_place && work.size > lane->settings.inline_bytes;

	lock_acquire(&lane->lock);
	if (verbs_can_post(lane) && (!copies || bounce(lane, &work))) {
		work.signalled |= in_place;
		verbs_post(lane, &work);
		if (in_place)
			lane->iomap.in_place_request = lane->queue.requests;
	} else {
		work.size = 0;
		lane->iomap.blocked = out->lacked = true;
	}
	lock_release(&lane->lock);
	return work.size;
}

ssize_t verbs_lane_write(struct lane *base, const void *buffer, size_t size, uint64_t offset,
			 bool lent)
{
	struct verbs_lane *lane = verbs_lane_of(base);
	struct work work = {.bytes = buffer, .size = (uint32_t)size_min(size, WRITE_MAX)};

	if (verbs_news(lane) & LANE_BROKEN)
		return -EPIPE;
	if (!size)
		return 0;
	if (!aim(lane, &work, offset))
		return -EINVAL;

	bool in_place = lent && can_go_in_place(lane, &work);
	if (!in_place && work.size > lane->settings.inline_bytes &&
	    !lane->iomap.bounce.area.bytes) {
		int error = open_bounce_ring(lane);

		if (error)
			return error;
	}
	uint32_t written = try_write(lane, work, in_place);
	if (!written) {
		device_poll(&lane->share);
		written = try_write(lane, work, in_place);
	}
	return written ? (ssize_t)written : -EAGAIN;
}

bool verbs_lane_writing(struct lane *base)
{
	struct verbs_lane *lane = verbs_lane_of(base);

	lock_acquire(&lane->lock);
	bool writing = lane->iomap.in_place_request && !(verbs_news(lane) & LANE_BROKEN);
	lock_release(&lane->lock);
	return writing;
}
