#include "core/status/format.h"

/* Relaxed: each count stands alone. */
static uint64_t since(const _Atomic uint64_t *count, uint64_t before)
{
	uint64_t now = atomic_load_explicit(count, memory_order_relaxed);

	return now > before ? now - before : 0;
}

static struct traffic tcp_share(const struct table_slot *slot)
{
	return (struct traffic){since(&slot->record.tcp_sent, slot->tcp_before.sent),
				since(&slot->record.tcp_received, slot->tcp_before.received)};
}

static struct traffic lane_share(const struct table_slot *slot)
{
	return (struct traffic){since(&slot->record.lane_sent, slot->lane_before.sent),
				since(&slot->record.lane_received, slot->lane_before.received)};
}

static bool is_some(struct traffic traffic)
{
	return traffic.sent || traffic.received;
}

static void add(struct traffic *sum, struct traffic more)
{
	sum->sent += more.sent;
	sum->received += more.received;
}

bool table_slot_is_used(const struct table_slot *slot)
{
	return is_some(tcp_share(slot)) || is_some(lane_share(slot));
}

void table_count(struct table_totals *totals, const struct table_slot *slot)
{
	struct traffic lane = lane_share(slot);
	unsigned path = is_some(lane) ? slot->record.lane_path : slot->record.path;
	unsigned reason = slot->record.reason;

	/* A forking server's connection counts in the process that serves it. */
	if (path >= PATH_COUNT || (slot->state != SLOT_OPEN && !table_slot_is_used(slot)))
		return;
	add(&totals->bytes[PATH_TCP], tcp_share(slot));
	add(&totals->bytes[path], lane);
	totals->connections[path]++;
	if (path == PATH_TCP && reason < TABLE_REASONS)
		totals->reasons[reason]++;
}
