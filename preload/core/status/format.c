#include "core/status/format.h"

#include "core/policy.h"
#include "core/status/option.h"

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

enum reason table_slot_reason(const struct table_slot *slot)
{
	struct traffic tcp = tcp_share(slot);
	enum reason reason = slot->record.reason;

	if (slot->record.option == OPTION_AFTER)
		return reason;
	if (tcp.sent + tcp.received >= BUSY_BYTES)
		return reason == REASON_NOT_BUSY ? REASON_BRIEF : reason;
	/* Many programs shut every connection down before they close it. */
	return reason == REASON_SHUT_DOWN && !is_some(lane_share(slot)) ? REASON_NOT_BUSY : reason;
}

void table_count(struct table_totals *totals, const struct table_slot *slot)
{
	struct traffic lane = lane_share(slot);
	unsigned path = is_some(lane) ? slot->record.lane_path : slot->record.path;
	unsigned reason = table_slot_reason(slot);

	/* A forking server's connection counts in the process that serves it. */
	if (path >= PATH_COUNT || (slot->state != SLOT_OPEN && !table_slot_is_used(slot)))
		return;
	add(&totals->bytes[PATH_TCP], tcp_share(slot));
	add(&totals->bytes[path], lane);
	totals->connections[path]++;
	if (path == PATH_TCP && reason < TABLE_REASONS)
		totals->reasons[reason]++;
}

/* Relaxed, here and below: each count stands alone. */
static void add_shared(uint64_t *sum, const uint64_t *more)
{
	uint64_t amount = __atomic_load_n(more, __ATOMIC_RELAXED);

	if (amount)
		atomic_fetch_add_explicit((_Atomic uint64_t *)sum, amount, memory_order_relaxed);
}

void traffic_add(struct traffic *sum, const struct traffic *more)
{
	for (size_t path = 0; path < PATH_COUNT; path++) {
		add_shared(&sum[path].sent, &more[path].sent);
		add_shared(&sum[path].received, &more[path].received);
	}
}

void totals_add_connections(struct table_totals *sum, const struct table_totals *more)
{
	for (size_t path = 0; path < PATH_COUNT; path++)
		add_shared(&sum->connections[path], &more->connections[path]);
	for (size_t reason = 0; reason < TABLE_REASONS; reason++)
		add_shared(&sum->reasons[reason], &more->reasons[reason]);
}

void totals_add(struct table_totals *sum, const struct table_totals *more)
{
	totals_add_connections(sum, more);
	traffic_add(sum->bytes, more->bytes);
}

static void pass_on(uint64_t count, _Atomic uint64_t *given, uint64_t *sum)
{
	uint64_t old = atomic_load_explicit(given, memory_order_relaxed);

	while (old < count)
		if (atomic_compare_exchange_weak(given, &old, count)) {
			add_shared(sum, &(uint64_t){count - old});
			return;
		}
}

void traffic_pass_on(const struct traffic *bytes, struct traffic *given, struct traffic *sum)
{
	for (size_t path = 0; path < PATH_COUNT; path++) {
		pass_on(bytes[path].sent, (_Atomic uint64_t *)&given[path].sent, &sum[path].sent);
		pass_on(bytes[path].received, (_Atomic uint64_t *)&given[path].received,
			&sum[path].received);
	}
}
