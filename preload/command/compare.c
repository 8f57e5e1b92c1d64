/*
 * rspreload compare: measures a running service with its lanes off and on.
 *
 * Work is counted in the bytes that the service's own calls move, which its status tables give
 * alike for TCP and for lanes. The kernel's segments are looked at once, to learn how many of those
 * bytes make a request. That scales the figures of both sides, and so cannot tilt the verdict.
 */
#include "command/compare.h"

#include <sys/random.h>

#include "base/text.h"
#include "command/order.h"
#include "command/watch.h"

#define USUAL_DURATION (20 * SECOND)
/* Two more go to warming up, and to sizing a request. */
#define TURNS (2 * PAIRS + 2)
/* This part of each turn is not counted, while connections move. */
#define SETTLING 4
#define GLANCE (50 * MILLISECOND)
#define SHORTEST_SIZING (250 * MILLISECOND)
#define TRAFFIC_PATIENCE (2 * SECOND)
/* A peer on another host cannot be told of `on`, and tries again every two seconds at first. */
#define LANE_PATIENCE (5 * SECOND)
/* Lanes are back when they carry this much of their greatest share so far. */
#define LANES_BACK 0.8
/* Past this, the traffic is a stream with a message now and then. */
#define LARGEST_REQUEST (16 << 20)

struct comparison comparison;

static uint64_t turn;
static bool lanes_are_off, has_waited_in_vain;
static double awaited_share; /* of the bytes, on lanes */
static bool served_ports[UINT16_MAX + 1], used_ports[UINT16_MAX + 1];

static void catch_signals(void)
{
	static const int caught[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM};

	for (size_t i = 0; i < ARRAY_SIZE(caught); i++)
		if (signal(caught[i], SIG_IGN) != SIG_IGN)
			catch_signal(caught[i], SA_RESTART);
	/* While we were suspended, the service might stay off. */
	signal(SIGTSTP, SIG_IGN);
	signal(SIGTTOU, SIG_IGN);
}

/* Puts the service back, and returns whether that has worked. After a signal, we die of that. */
static bool finish(void)
{
	bool is_restored = service_give_back();

	erase_progress();
	if (interruption) {
		complain("interrupted%s", is_restored ? "; the service is as it was found" : "");
		signal(interruption, SIG_DFL);
		raise(interruption);
	}
	return is_restored;
}

static void give_up_unless(bool may_go_on)
{
	if (may_go_on && !interruption)
		return;
	finish();
	exit(EXIT_FAILURE);
}

static void pause_for(uint64_t duration)
{
	for (uint64_t end = clock_after(duration); !interruption && clock_until(end);)
		clock_sleep(MIN(clock_until(end), SECOND));
	give_up_unless(true);
}

static uint64_t host_cpu(void)
{
	unsigned long long user = 0, nice = 0, system = 0, irq = 0, softirq = 0;
	char text[LINE_MAX];

	/* NOLINTNEXTLINE(cert-err34-c): the kernel wrote it */
	sscanf(text_file_read("/proc/stat", text, sizeof(text)),
	       "cpu %llu %llu %llu %*u %*u %llu %llu", &user, &nice, &system, &irq, &softirq);
	return (user + nice + system + irq + softirq) * CLOCK_TICK;
}

/* Only an accepted connection has its local address in the status table. */
static void note_connection(const struct table_slot *slot)
{
	const struct record *record = &slot->record;

	if (slot->local.port)
		served_ports[slot->local.port] = true;
	else
		used_ports[slot->peer.port] = true;
	if (!lanes_are_off && record->path == PATH_TCP && record->reason < TABLE_REASONS)
		comparison.reasons[record->reason] += record->tcp_sent + record->tcp_received;
}

static struct reading take_reading(void)
{
	RELEASED size_t mark = memory_mark();
	struct process_tree tree;
	int error = process_tree_read(&tree, comparison.pid);
	struct reading reading = {.time = clock_now(), .host_cpu = host_cpu()};

	if (error == -ENOENT || error == -ESRCH)
		complain("process %d has ended", comparison.pid);
	else if (error)
		complain("%s", process_error(comparison.pid, error));
	give_up_unless(!error);
	reading.cpu = service_cpu();
	for (int path = 0; path < PATH_COUNT; path++) {
		uint64_t bytes = tree.totals.bytes[path].sent + tree.totals.bytes[path].received;

		reading.bytes += bytes;
		reading.connections += tree.totals.connections[path];
		reading.lane_bytes += path == PATH_TCP ? 0 : bytes;
	}
	entries_each(process, tree)
		entries_each(slot, process->table.slots)
			if (table_slot_is_used(slot))
				note_connection(slot);
	return reading;
}

static uint64_t growth(uint64_t before, uint64_t after)
{
	return after - MIN(before, after);
}

static struct reading measure(uint64_t duration)
{
	struct reading start = take_reading();

	pause_for(duration);
	struct reading end = take_reading();
	return (struct reading){end.time - start.time,
				growth(start.bytes, end.bytes),
				growth(start.lane_bytes, end.lane_bytes),
				end.cpu - start.cpu,
				growth(start.host_cpu, end.host_cpu),
				growth(start.connections, end.connections)};
}

static void await_lanes(void)
{
	uint64_t deadline = clock_after(LANE_PATIENCE);

	for (struct reading glance = {0}; lane_share(&glance) < LANES_BACK * awaited_share;) {
		glance = measure(GLANCE);
		/* Lanes come and go, or the traffic has changed. Later rounds wait for no more. */
		if (!clock_until(deadline)) {
			awaited_share = lane_share(&glance);
			has_waited_in_vain = true;
		}
	}
}

static void begin_turn(enum side side)
{
	give_up_unless(service_switch(side));
	lanes_are_off = side == SIDE_OFF;
	if (side == SIDE_ON)
		await_lanes();
	pause_for(turn / SETTLING);
}

static struct reading play_round(enum side side)
{
	begin_turn(side);
	struct reading round = measure(turn - turn / SETTLING);
	if (side == SIDE_ON && !has_waited_in_vain)
		awaited_share = MAX(awaited_share, lane_share(&round));
	return round;
}

/* A server's requests are those that it answers. What it asks of others is part of their size. */
static void size_request(void)
{
	struct load served = {0}, used = {0};
	struct watch watch = {0};

	begin_turn(SIDE_OFF);
	networks_add(&watch.networks, comparison.pid, false);
	watch_traffic(&watch, MAX(turn - turn / SETTLING, SHORTEST_SIZING));
	list_each(service, &watch.services, struct service, link) {
		bool listens = service->role == ROLE_LISTEN;

		if ((listens ? served_ports : used_ports)[service->address.port])
			load_add(listens ? &served : &used, &service->all);
	}
	index_clear(&watch.index);
	uint64_t requests = served.requests ?: used.requests, bytes = served.bytes + used.bytes;
	if (bytes < requests * LARGEST_REQUEST)
		comparison.bytes_per_request = (double)bytes / (double)requests;
}

static bool has_traffic(void)
{
	struct reading start = take_reading(), now = start;

	while (now.bytes == start.bytes && now.time < start.time + TRAFFIC_PATIENCE) {
		pause_for(GLANCE);
		now = take_reading();
	}
	return now.bytes != start.bytes;
}

static void play(void)
{
	uint32_t coins = 0;

	play_round(SIDE_ON);
	size_request();
	/* Chance orders each pair, so that no rhythm or drift of the load can favour one side. */
	IGNORE_RESULT(getrandom(&coins, sizeof(coins), 0));
	for (size_t pair = 0; pair < PAIRS; pair++)
		for (unsigned i = 0; i < SIDES; i++) {
			enum side side = (i ^ coins >> pair) & 1;

			show_progress("round %zu of %d: lanes %s", SIDES * pair + i + 1,
				      SIDES * PAIRS, side == SIDE_ON ? "on" : "off");
			comparison.rounds[pair][side] = play_round(side);
		}
	comparison.pairs = PAIRS;
	/* The ports of very short connections may have shown only since. */
	if (comparison.bytes_per_request <= 0)
		size_request();
}

static void examine_service(pid_t pid)
{
	struct process_tree tree;
	int error = process_tree_read(&tree, pid);

	if (!error && !tree.items->library)
		error = -ENOPKG;
	if (!error && process_limit(pid, LOCKS_LIMIT, true) != UINT64_MAX)
		error = -ENOLCK;
	if (error)
		fail("%s", process_error(pid, error));
	if (tree.unseen)
		fail("only root can see into %zu of the processes that %d has started", tree.unseen,
		     pid);
	if (host_is_off())
		fail(HOST_IS_OFF);
	comparison.name = tree.items->name;
	/* If it is off, its lanes have yet to be made, so the first round waits for them. */
	awaited_share = tree.items->order.off;
}

static int compare(void)
{
	turn = duration_option(USUAL_DURATION) / TURNS;
	comparison.pid = pid_operand(operands(1, 1)[0]);
	catch_signals();
	examine_service(comparison.pid);
	service_take(comparison.pid);
	show_progress("warming up");
	if (has_traffic())
		play();
	bool is_restored = finish();
	return comparison_print(option("json")) && is_restored ? EXIT_SUCCESS : EXIT_FAILURE;
}

const struct command compare_command = {
	"compare",
	"[--seconds N] [--json] PID",
	"Measure a running service with lanes off and on: gain, loss or tie",
	"The service needs steady traffic. It covers the process's descendants, and leaves them\n"
	"as it found them, even if it is killed. The exit status is 1 if there is no verdict.\n"
	"  --seconds N  take about this long, and not 20\n"
	"  --json       print one JSON object, on one line\n",
	compare,
	.options = {"seconds=", "json"}};
