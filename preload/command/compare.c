/*
 * rspreload compare: measures a running service with its lanes off and on.
 *
 * Work is counted in the bytes that the service's own calls move, which its status tables give
 * alike for TCP and for lanes. The kernel's segments are looked at once, to learn how many of those
 * bytes make a request. That scales the figures of both sides, and so cannot tilt the verdict.
 */
#include "command/compare.h"

#include <signal.h>
#include <string.h>
#include <sys/param.h>
#include <sys/random.h>
#include <unistd.h>

#include "command/command.h"
#include "command/compare_service.h"
#include "command/process_tree.h"
#include "command/survey_watch.h"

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
#define PORT_SET_BYTES ((UINT16_MAX + 1) / NBBY)

struct run {
	struct watch watch;
	struct comparison found;
	struct tree tree;
	uint64_t turn;
	double lane_share; /* what a round with lanes on waits for */
	bool has_waited_in_vain;
	uint8_t served_ports[PORT_SET_BYTES], used_ports[PORT_SET_BYTES];
	struct load served, used; /* on those ports, by the kernel's counts */
};

static volatile sig_atomic_t interruption;

static void note_interruption(int number)
{
	interruption = number;
}

static void catch_signals(void)
{
	static const int caught[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM};

	for (size_t i = 0; i < ARRAY_SIZE(caught); i++)
		if (signal(caught[i], note_interruption) == SIG_IGN)
			signal(caught[i], SIG_IGN);
	/* While we were suspended, the service might stay off. */
	signal(SIGTSTP, SIG_IGN);
	signal(SIGTTOU, SIG_IGN);
}

static bool pause_for(uint64_t duration)
{
	for (uint64_t end = clock_after(duration); !interruption && clock_until(end);)
		clock_sleep(MIN(clock_until(end), SECOND));
	return !interruption;
}

static uint64_t host_cpu(void)
{
	unsigned long long user = 0, nice = 0, system = 0, irq = 0, softirq = 0;
	FILE *file = fopen("/proc/stat", "re");

	if (file) {
		/* NOLINTNEXTLINE(cert-err34-c): the kernel wrote it */
		IGNORE_RESULT(fscanf(file, "cpu %llu %llu %llu %*u %*u %llu %llu", &user, &nice,
				     &system, &irq, &softirq));
		fclose(file);
	}
	return (user + nice + system + irq + softirq) * (SECOND / (uint64_t)sysconf(_SC_CLK_TCK));
}

/* Only an accepted connection has its local address in the status table. */
static void note_connections(struct run *run, const struct table_view *table)
{
	for (const struct table_slot *slot = table->slots; slot < table->slots + table->count;
	     slot++) {
		const struct record *record = &slot->record;

		if (!table_slot_is_used(slot))
			continue;
		if (slot->local.port)
			setbit(run->served_ports, slot->local.port);
		else
			setbit(run->used_ports, slot->peer.port);
		if (!run->tree.is_off && record->path == PATH_TCP && record->reason < TABLE_REASONS)
			run->found.reasons[record->reason] +=
				record->tcp_sent + record->tcp_received;
	}
}

static bool take_reading(struct run *run, struct reading *reading)
{
	struct process_tree tree;
	int error = process_tree_read(&tree, run->found.pid);

	*reading = (struct reading){.time = clock_now(), .host_cpu = host_cpu()};
	reading->cpu = tree_cpu(&run->tree);
	for (int path = 0; !error && path < PATH_COUNT; path++) {
		uint64_t bytes = tree.totals.bytes[path].sent + tree.totals.bytes[path].received;

		reading->bytes += bytes;
		reading->connections += tree.totals.connections[path];
		reading->lane_bytes += path == PATH_TCP ? 0 : bytes;
	}
	for (size_t i = 0; !error && i < tree.count; i++)
		note_connections(run, &tree.processes[i].table);
	run->found.processes = MAX(run->found.processes, run->tree.count);
	process_tree_release(&tree);
	if (error == -ENOENT || error == -ESRCH)
		complain("process %d has ended", run->found.pid);
	else if (error)
		process_complain(run->found.pid, error);
	return !error;
}

static uint64_t growth(uint64_t before, uint64_t after)
{
	return after - MIN(before, after);
}

static bool measure(struct run *run, uint64_t duration, struct reading *round)
{
	struct reading start, end;

	if (!take_reading(run, &start) || !pause_for(duration) || !take_reading(run, &end))
		return false;
	*round = (struct reading){end.time - start.time,
				  growth(start.bytes, end.bytes),
				  growth(start.lane_bytes, end.lane_bytes),
				  end.cpu - start.cpu,
				  growth(start.host_cpu, end.host_cpu),
				  growth(start.connections, end.connections)};
	return true;
}

static bool await_lanes(struct run *run)
{
	uint64_t deadline = clock_after(LANE_PATIENCE);
	struct reading glance = {0};

	while (lane_share(&glance) < LANES_BACK * run->lane_share) {
		if (!measure(run, GLANCE, &glance))
			return false;
		/* Lanes come and go, or the traffic has changed. Later rounds wait for no more. */
		if (!clock_until(deadline)) {
			run->lane_share = lane_share(&glance);
			run->has_waited_in_vain = true;
		}
	}
	return true;
}

static bool play_round(struct run *run, enum side side, struct reading *round)
{
	uint64_t settling = run->turn / SETTLING;

	if (!tree_switch(&run->tree, side == SIDE_OFF) || (side == SIDE_ON && !await_lanes(run)) ||
	    !pause_for(settling) || !measure(run, run->turn - settling, round))
		return false;
	if (side == SIDE_ON && !run->has_waited_in_vain)
		run->lane_share = MAX(run->lane_share, lane_share(round));
	return true;
}

static void see(struct watch *watch, const struct connection *connection)
{
	struct run *run = container_of(watch, struct run, watch);

	if (connection->listener && isset(run->served_ports, connection->local.port))
		load_add(&run->served, connection->load);
	else if (!connection->listener && isset(run->used_ports, connection->peer.port))
		load_add(&run->used, connection->load);
}

static bool goes_on(struct watch *watch, uint64_t left)
{
	(void)watch;
	(void)left;
	return !interruption;
}

/* A server's requests are those that it answers, and what it asks of others is part of their size.
 */
static bool size_request(struct run *run)
{
	struct networks networks = {0};

	if (!tree_switch(&run->tree, true) || !pause_for(run->turn / SETTLING))
		return false;
	networks_add_process(&networks, run->found.pid);
	run->served = run->used = (struct load){0};
	run->watch = (struct watch){.networks = &networks, .see = see, .goes_on = goes_on};
	watch_traffic(&run->watch, MAX(run->turn - run->turn / SETTLING, SHORTEST_SIZING));
	watch_release(&run->watch);
	networks_release(&networks);

	uint64_t requests = run->served.requests ? run->served.requests : run->used.requests;
	uint64_t bytes = run->served.bytes + run->used.bytes;
	if (bytes < requests * LARGEST_REQUEST)
		run->found.bytes_per_request = (double)bytes / (double)requests;
	return !interruption;
}

static bool await_traffic(struct run *run, bool *has_traffic)
{
	struct reading start, now;

	if (!take_reading(run, &start))
		return false;
	for (now = start; now.bytes == start.bytes && now.time < start.time + TRAFFIC_PATIENCE;)
		if (!pause_for(GLANCE) || !take_reading(run, &now))
			return false;
	*has_traffic = now.bytes != start.bytes;
	return true;
}

static bool play(struct run *run)
{
	struct comparison *found = &run->found;
	struct reading warm_up;
	bool has_traffic;
	uint32_t coins = 0;

	show_progress("warming up");
	if (!await_traffic(run, &has_traffic))
		return false;
	if (!has_traffic)
		return true;
	if (!play_round(run, SIDE_ON, &warm_up) || !size_request(run))
		return false;
	/* Chance orders each pair, so that no rhythm or drift of the load can favour one side. */
	IGNORE_RESULT(getrandom(&coins, sizeof(coins), 0));
	for (; found->pairs < PAIRS; found->pairs++)
		for (unsigned i = 0; i < SIDES; i++) {
			enum side side = (i ^ coins >> found->pairs) & 1;

			show_progress("round %zu of %d: lanes %s", SIDES * found->pairs + i + 1,
				      SIDES * PAIRS, side == SIDE_ON ? "on" : "off");
			if (!play_round(run, side, &found->rounds[found->pairs][side]))
				return false;
		}
	/* The ports of very short connections may have shown only since. */
	return found->bytes_per_request > 0 || size_request(run);
}

static bool may_compare(struct run *run)
{
	pid_t pid = run->found.pid;
	struct process_tree tree;
	int error = process_tree_read(&tree, pid);
	size_t unseen = error ? 0 : tree.unseen;

	if (!error && !tree.processes[0].library)
		error = -ENOPKG;
	if (!error && process_limit(pid, "Max file locks", true) != UINT64_MAX)
		error = -ENOLCK;
	if (error) {
		process_complain(pid, error);
	} else {
		memcpy(run->found.name, tree.processes[0].name, sizeof(run->found.name));
		/* Its lanes have yet to be made, so the first round waits for them. */
		run->lane_share = tree.processes[0].order.off;
	}
	process_tree_release(&tree);
	if (!error && unseen)
		complain("only root can see into %zu of the processes that %d has started", unseen,
			 pid);
	else if (!error && host_is_off())
		complain("the whole host is turned off; run `rspreload on --host`");
	return !error && !unseen && !host_is_off();
}

static int compare(int argc, char **argv)
{
	static const struct option options[] = {
		{"seconds", required_argument, NULL, 's'}, {"json", no_argument, NULL, 'j'}, {0}};
	static struct run run = {.turn = USUAL_DURATION / TURNS};
	bool json = false;

	for (int option; (option = next_option(argc, argv, options, false)) != -1;) {
		json |= option == 'j';
		if (option == 's')
			run.turn = seconds_operand(optarg) / TURNS;
	}
	expect_operands(argc, argv, 1, 1);
	run.found.pid = pid_operand(argv[optind]);
	catch_signals();
	if (!may_compare(&run) || !tree_take(&run.tree, run.found.pid))
		return EXIT_FAILURE;
	bool is_complete = play(&run);
	bool is_restored = tree_give_back(&run.tree);
	erase_progress();
	if (interruption) {
		complain("interrupted%s", is_restored ? "; the service is as it was found" : "");
		signal(interruption, SIG_DFL);
		raise(interruption);
	}
	bool has_verdict =
		is_complete && (json ? compare_print_json : compare_print_text)(&run.found);
	return has_verdict && is_restored ? EXIT_SUCCESS : EXIT_FAILURE;
}

const struct command compare_command = {
	"compare", "[--seconds N] [--json] PID",
	"Measure a running service with lanes off and on: gain, loss or tie",
	"The service needs steady traffic. It covers the process's descendants, and leaves them\n"
	"as it found them, even if it is killed. The exit status is 1 if there is no verdict.\n"
	"  --seconds N  take about this long, and not 20\n"
	"  --json       print one JSON object, on one line\n",
	compare};
