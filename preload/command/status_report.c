/* The forms in which `rspreload status` prints. Those for machines must not change. */
#include "command/devices.h"
#include "command/status.h"
#include "core/status/option.h"

#define RULE_INDENT 41
#define WHO "%-7s %-15s"
#define CONNECTION_ROW WHO " %-*s %-*s %-9s %9s %9s %9s %9s%s\n"

/* A service's figures, or their sums over the listing. */
enum figure {
	PROCESSES,
	ON_LANES,
	ON_TCP,
	LANE_SENT,
	LANE_RECEIVED,
	TCP_SENT,
	TCP_RECEIVED,
	FIGURES
};

static const struct {
	const char *member, *heading;
	int width;
} columns[FIGURES] = {
	{"processes", "PROCESSES", 9},	   {"lane_connections", "ON-LANES", 8},
	{"tcp_connections", "ON-TCP", 6},  {"lane_sent", "LANE-SENT", 9},
	{"lane_received", "LANE-RECV", 9}, {"tcp_sent", "TCP-SENT", 9},
	{"tcp_received", "TCP-RECV", 9},
};

static int address_width;

static const uint64_t *figures_of(entry_list services)
{
	uint64_t *figures = zeroed(FIGURES, sizeof(*figures));

	entries_each(service, services) {
		figures[PROCESSES] += service->members;
		for (unsigned path = 0; path < PATH_COUNT; path++) {
			struct traffic bytes = service->so_far->bytes[path];
			bool is_tcp = path == PATH_TCP;

			figures[is_tcp ? ON_TCP : ON_LANES] += service->open.connections[path];
			figures[is_tcp ? TCP_SENT : LANE_SENT] += bytes.sent;
			figures[is_tcp ? TCP_RECEIVED : LANE_RECEIVED] += bytes.received;
		}
	}
	return figures;
}

static void each_connection(const struct listing *listing,
			    void (*visit)(const struct process *process,
					  const struct table_slot *slot))
{
	uint16_t port = listing->port;

	entries_each(each, listing->processes)
		entries_each(slot, each->process->table.slots) {
			RELEASED size_t mark = memory_mark();

			if (!port || slot->local.port == port || slot->peer.port == port)
				visit(each->process, slot);
		}
}

static const char *address_or(const struct address *address, const char *unknown)
{
	return address->port ? address_text(address) : unknown;
}

static const char *option_of(const struct record *record)
{
	return record->path == PATH_TCP && record->reason == REASON_SOCKET_OPTION
		       ? tcp_only_option_name(record->option)
		       : NULL;
}

static const char *explanation(const struct record *record)
{
	const char *text = reason_text(record->reason), *name = option_of(record);

	return name ? formatted("%s: %s", text, name) : text;
}

/* No port, unless it is on verbs now. */
static struct fabric fabric_of(const struct record *record)
{
	return record->path == PATH_VERBS ? record->fabric : (struct fabric){0};
}

static size_t count_in_force(struct shown_rules shown)
{
	return shown.rules && !shown.are_bad ? shown.rules->count : 0;
}

static bool is_off(const struct process *process)
{
	/* Before its first socket, a process has not yet looked at the host's switch. */
	return process->order.off || (!process->has_table && host_is_off());
}

static void widen(const struct process *process, const struct table_slot *slot)
{
	int local = (int)strlen(address_or(&slot->local, "?"));
	int peer = (int)strlen(address_or(&slot->peer, "?"));

	(void)process;
	address_width = MAX(address_width, MAX(local, peer));
}

static void print_connection(const struct process *process, const struct table_slot *slot)
{
	const struct record *record = &slot->record;
	bool is_counted = slot->state != SLOT_UNLISTED;
	const char *why = "";

	if (record->path == PATH_TCP)
		why = formatted("  %s (%s)", explanation(record), reason_name(record->reason));
	else if (fabric_of(record).port)
		why = formatted("  %s", fabric_text(record->fabric));
	printf(CONNECTION_ROW, formatted("%d", process->pid), process->name, address_width,
	       address_or(&slot->local, "?"), address_width, address_or(&slot->peer, "?"),
	       path_name(record->path), size_text(record->lane_sent),
	       size_text(record->lane_received), is_counted ? size_text(record->tcp_sent) : "?",
	       is_counted ? size_text(record->tcp_received) : "?", why);
}

static void print_process(const struct process *process, bool with_rules)
{
	struct shown_rules shown = process_rules_in_brief(process);
	const struct rules *rules = shown.rules;
	const char *summary = process->has_table ? "not shown" : "not yet in use";

	if (rules)
		summary = shown.are_bad ? formatted("none: %s has an error", rules->source)
					: formatted("%zu from %s", rules->count, rules->source);
	say(stdout, "%-7d %-15s %-5s %-7s %s", process->pid, process->name,
	    is_off(process) ? "off" : "on", process->library_is_old ? "old" : "current", summary);
	/* A worker mostly has its master's. */
	if (!with_rules ||
	    (process->master && bundle_equals(&process->rules, &process->master->rules)))
		return;
	for (size_t i = 0; i < count_in_force(shown); i++)
		say(stdout, "%*u: %s", RULE_INDENT, rules->list[i].line, rules->list[i].text);
}

/* Without figures, the headings. */
static void print_figures(const char *pid, const char *name, const uint64_t *figures)
{
	printf(WHO, pid, name);
	for (int i = 0; i < FIGURES; i++)
		printf(" %*s", columns[i].width,
		       !figures	       ? columns[i].heading
		       : i < LANE_SENT ? formatted("%" PRIu64, figures[i])
				       : size_text(figures[i]));
	putchar('\n');
}

void status_print_table(const struct listing *listing)
{
	address_width = strlen("LOCAL");
	each_connection(listing, widen);
	printf(CONNECTION_ROW, "PID", "PROGRAM", address_width, "LOCAL", address_width, "PEER",
	       "TRANSPORT", "LANE-SENT", "LANE-RECV", "TCP-SENT", "TCP-RECV",
	       "  WHY TCP, OR WHERE");
	each_connection(listing, print_connection);
	if (listing->processes.count)
		printf("\n" WHO " STATE LIBRARY RULES\n", "PID", "PROGRAM");
	entries_each(each, listing->processes)
		print_process(each->process, listing->is_detailed);
	if (listing->services.count)
		print_figures("\nPID    ", "SERVICE", NULL);
	entries_each(each, listing->services)
		print_figures(formatted("%d", each->process->pid), each->process->name,
			      figures_of((entry_list){each, 1}));
	if (listing->services.count > 1)
		print_figures("", "total", figures_of(listing->services));
	if (host_is_off())
		puts("\nThe whole host is turned off, until `rspreload on --host`.");
}

static void json_identity(const struct process *process)
{
	json_number("pid", process->pid, 0);
	json_text("program", process->name);
}

static void json_connection(const struct process *process, const struct table_slot *slot)
{
	const struct record *record = &slot->record;
	struct fabric fabric = fabric_of(record);
	bool on_tcp = record->path == PATH_TCP, is_counted = slot->state != SLOT_UNLISTED;
	bool has_lane = !on_tcp || record->lane_sent || record->lane_received;

	json_open(NULL, '{');
	json_identity(process);
	json_number("fd", slot->fd, 0);
	json_text("local", address_or(&slot->local, NULL));
	json_text("peer", address_or(&slot->peer, NULL));
	json_text("transport", path_name(record->path));
	json_text("lane", has_lane ? path_name(on_tcp ? record->lane_path : record->path) : NULL);
	json_text("reason", on_tcp ? reason_name(record->reason) : NULL);
	json_text("reason_text", on_tcp ? explanation(record) : NULL);
	json_text("option", option_of(record));
	json_text("device", fabric.port ? device_name(fabric.device) : NULL);
	json_number("port", fabric.port ? fabric.port : UNKNOWN, 0);
	json_number("mtu", fabric.port ? fabric_mtu_bytes(fabric.mtu) : UNKNOWN, 0);
	json_number("traffic_class", fabric.port ? fabric.traffic_class : UNKNOWN, 0);
	json_number("lane_sent", record->lane_sent, 0);
	json_number("lane_received", record->lane_received, 0);
	json_number("tcp_sent", is_counted ? record->tcp_sent : UNKNOWN, 0);
	json_number("tcp_received", is_counted ? record->tcp_received : UNKNOWN, 0);
	json_close('}');
}

static void json_process(const struct process *process)
{
	struct shown_rules shown = process_rules_in_brief(process);

	json_open(NULL, '{');
	json_identity(process);
	json_number("service", process->first->pid, 0);
	json_flag("off", is_off(process));
	json_text("library", process->library);
	json_flag("old_library", process->library_is_old);
	json_text("rules_source", shown.rules ? shown.rules->source : NULL);
	json_flag("bad_rules", shown.are_bad);
	if (shown.rules) {
		json_open("rules", '[');
		for (size_t i = 0; i < count_in_force(shown); i++)
			json_text(NULL, shown.rules->list[i].text);
		json_close(']');
	} else {
		json_text("rules", NULL);
	}
	json_close('}');
}

/* With a `name` the sums, and else one service. */
static void json_figures(const char *name, entry_list services)
{
	const uint64_t *figures = figures_of(services);

	json_open(name, '{');
	for (int i = 0; i < FIGURES; i++)
		json_number(columns[i].member, figures[i], 0);
	if (!name)
		json_identity(services.items->process);
	json_close('}');
}

void status_print_json(const struct listing *listing)
{
	json_open(NULL, '{');
	json_open("connections", '[');
	each_connection(listing, json_connection);
	json_close(']');
	json_open("processes", '[');
	entries_each(each, listing->processes)
		json_process(each->process);
	json_close(']');
	json_open("services", '[');
	entries_each(each, listing->services)
		json_figures(NULL, (entry_list){each, 1});
	json_close(']');
	json_figures("totals", listing->services);
	json_number("unseen_processes", listing->unseen, 0);
	json_flag("host_off", host_is_off());
	json_close('}');
}

/* The metric whose samples are being printed. */
static const char *metric;

static void begin_metric(const char *prefix, const char *name, const char *help)
{
	metric = formatted("rspreload_%s%s", prefix, name);
	printf("# HELP %s %s\n# TYPE %s %s\n", metric, help, metric,
	       strstr(name, "_total") ? "counter" : "gauge");
}

static void print_sample(const struct entry *of, const char *label, const char *text,
			 uint64_t value)
{
	bool is_service = has_prefix(metric, "rspreload_service_");

	printf(is_service ? "%s{first_pid=\"%d\",service=" : "%s{pid=\"%d\",program=", metric,
	       of->process->pid);
	print_quoted(of->process->name);
	if (label)
		printf(",%s=\"%s\"", label, text);
	printf("} %" PRIu64 "\n", value);
}

static void print_traffic(const char *prefix, entry_list entries)
{
	static const char *const metrics[][2] = {{"connections", "Open connections."},
						 {"sent_bytes_total", "Bytes sent."},
						 {"received_bytes_total", "Bytes received."}};

	for (size_t i = 0; i < ARRAY_SIZE(metrics); i++) {
		begin_metric(prefix, metrics[i][0], metrics[i][1]);
		entries_each(each, entries)
			for (unsigned path = 0; path < PATH_COUNT; path++) {
				const struct traffic *bytes = &each->so_far->bytes[path];
				const uint64_t values[] = {each->open.connections[path],
							   bytes->sent, bytes->received};

				print_sample(each, "transport", path_name(path), values[i]);
			}
	}
	begin_metric(prefix, "tcp_connections", "Open connections that are on TCP, by reason.");
	entries_each(each, entries)
		for (unsigned reason = 0; reason <= REASON_COUNT; reason++)
			if (each->open.reasons[reason])
				print_sample(each, "reason", reason_name(reason),
					     each->open.reasons[reason]);
}

/* Each process and each service has series of its own, so that one that ends makes none fall. */
void status_print_metrics(const struct listing *listing)
{
	entry_list lasting = {0};

	print_traffic("", listing->processes);
	begin_metric("", "off", "Whether the process is turned off.");
	entries_each(each, listing->processes)
		print_sample(each, NULL, NULL, is_off(each->process));
	begin_metric("", "old_library", "Whether it needs a restart to run the installed library.");
	entries_each(each, listing->processes)
		print_sample(each, NULL, NULL, each->process->library_is_old);
	/* A lone client would only repeat its own series, and clients come and go. */
	entries_each(each, listing->services)
		if (each->process->table.header.listens || each->process->workers_inode ||
		    each->members > 1)
			APPEND(lasting, *each);
	print_traffic("service_", lasting);
	begin_metric("service_", "processes", "Its processes that have had a TCP socket.");
	entries_each(each, lasting)
		print_sample(each, NULL, NULL, each->members);
	begin_metric("", "unseen_processes", "Processes that the caller may not look into.");
	printf("%s %zu\n", metric, listing->unseen);
	begin_metric("", "host_off", "Whether the whole host is turned off.");
	printf("%s %d\n", metric, host_is_off());
}
