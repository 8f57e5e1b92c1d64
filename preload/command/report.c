#include "command/report.h"

#include <inttypes.h>
#include <string.h>
#include <sys/param.h>

#include "command/command.h"
#include "command/process_rules.h"
#include "core/status/option.h"

#define RULE_INDENT 41
#define TABLE_ROW "%-7s %-15s %-*s %-*s %-9s %9s %9s %9s %9s%s%s\n"
#define TOTALS_ROW "%-7s %-15s %9s %8s %6s %9s %9s %9s %9s\n"

static const char *known_address(const struct address *address, char text[ADDRESS_TEXT_BYTES])
{
	return address->port ? address_format(address, text) : "?";
}

static int wider(int width, const struct table_slot *slot)
{
	char text[ADDRESS_TEXT_BYTES];
	int local = (int)strlen(known_address(&slot->local, text));
	int peer = (int)strlen(known_address(&slot->peer, text));

	return MAX(width, MAX(local, peer));
}

static const char *option_of(const struct record *record)
{
	return record->path == PATH_TCP && record->reason == REASON_SOCKET_OPTION
		       ? tcp_only_option_name(record->option)
		       : NULL;
}

static const char *explanation(const struct record *record, char text[BUFSIZ])
{
	const char *option = option_of(record);

	snprintf(text, BUFSIZ, "%s%s%s", reason_text(record->reason), option ? ": " : "",
		 option ? option : "");
	return text;
}

/* No port, unless it is on verbs now. */
static struct fabric fabric_of(const struct record *record)
{
	return record->path == PATH_VERBS ? record->fabric : (struct fabric){0};
}

static bool is_wanted(const struct listing *listing, const struct table_slot *slot)
{
	return !listing->port || slot->local.port == listing->port ||
	       slot->peer.port == listing->port;
}

#define connections_each(each, slot, listing)                                                      \
	entries_each(each, (listing)->processes)                                                   \
		for (const struct table_slot *(slot) = (each)->process->table.slots;               \
		     (slot) &&                                                                     \
		     (slot) < (each)->process->table.slots + (each)->process->table.count;         \
		     (slot)++)                                                                     \
			if (is_wanted(listing, slot))

/* A service's figures, or their sum over the listing, in the order of the table's columns. */
enum {
	PROCESSES,
	ON_LANES,
	ON_TCP,
	LANE_SENT,
	LANE_RECEIVED,
	TCP_SENT,
	TCP_RECEIVED,
	FIGURES
};

static void add_figures(uint64_t figures[FIGURES], const struct entry *service)
{
	figures[PROCESSES] += service->members;
	for (unsigned path = 0; path < PATH_COUNT; path++) {
		bool is_tcp = path == PATH_TCP;

		figures[is_tcp ? ON_TCP : ON_LANES] += service->open.connections[path];
		figures[is_tcp ? TCP_SENT : LANE_SENT] += service->so_far->bytes[path].sent;
		figures[is_tcp ? TCP_RECEIVED : LANE_RECEIVED] +=
			service->so_far->bytes[path].received;
	}
}

/* Gives `print` each service's figures, and then with NULL their sum. */
static void print_services(const struct listing *listing,
			   void (*print)(const struct process *first, const uint64_t *figures,
					 size_t index))
{
	uint64_t sum[FIGURES] = {0};

	entries_each(each, listing->services) {
		uint64_t figures[FIGURES] = {0};

		add_figures(figures, each);
		add_figures(sum, each);
		print(each->process, figures, (size_t)(each - listing->services.items));
	}
	print(NULL, sum, listing->services.count);
}

static void print_totals(const struct process *first, const uint64_t *figures, size_t index)
{
	char pid[SIZE_TEXT_BYTES] = "", texts[FIGURES][2 * SIZE_TEXT_BYTES];

	if (first)
		snprintf(pid, sizeof(pid), "%d", first->pid);
	for (int i = 0; i < FIGURES; i++)
		if (i < LANE_SENT)
			snprintf(texts[i], sizeof(texts[i]), "%" PRIu64, figures[i]);
		else
			format_size(figures[i], texts[i]);
	if (first && !index)
		printf("\n" TOTALS_ROW, "PID", "SERVICE", "PROCESSES", "ON-LANES", "ON-TCP",
		       "LANE-SENT", "LANE-RECV", "TCP-SENT", "TCP-RECV");
	if (first || index > 1)
		printf(TOTALS_ROW, pid, first ? first->name : "total", texts[PROCESSES],
		       texts[ON_LANES], texts[ON_TCP], texts[LANE_SENT], texts[LANE_RECEIVED],
		       texts[TCP_SENT], texts[TCP_RECEIVED]);
}

static void print_row(const struct process *process, const struct table_slot *slot, int width)
{
	const struct record *record = &slot->record;
	char pid[SIZE_TEXT_BYTES], sizes[4][SIZE_TEXT_BYTES], ends[2][ADDRESS_TEXT_BYTES];
	char why[2 * BUFSIZ] = "", words[BUFSIZ];
	bool is_counted = slot->state != SLOT_UNLISTED;

	snprintf(pid, sizeof(pid), "%d", process->pid);
	if (record->path == PATH_TCP)
		snprintf(why, sizeof(why), "%s (%s)", explanation(record, words),
			 reason_name(record->reason));
	else if (fabric_of(record).port)
		format_fabric(record->fabric, why);
	printf(TABLE_ROW, pid, process->name, width, known_address(&slot->local, ends[0]), width,
	       known_address(&slot->peer, ends[1]), path_name(record->path),
	       format_size(record->lane_sent, sizes[0]),
	       format_size(record->lane_received, sizes[1]),
	       is_counted ? format_size(record->tcp_sent, sizes[2]) : "?",
	       is_counted ? format_size(record->tcp_received, sizes[3]) : "?", why[0] ? "  " : "",
	       why);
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

static void print_process(const struct process *process, bool with_rules)
{
	struct shown_rules shown = process_rules_in_brief(process);
	const struct rules *rules = shown.rules;
	FREED char *summary =
		!rules		? formatted(process->has_table ? "not shown" : "not yet in use")
		: shown.are_bad ? formatted("none: %s has an error", rules->source)
				: formatted("%zu from %s", rules->count, rules->source);

	say(stdout, "%-7d %-15s %-5s %-7s %s", process->pid, process->name,
	    is_off(process) ? "off" : "on", process_library_is_old(process) ? "old" : "current",
	    summary);
	/* A worker mostly has its master's. */
	if (process->master &&
	    bundle_equals(&process->rules.bundle, &process->master->rules.bundle))
		return;
	for (size_t i = 0; with_rules && i < count_in_force(shown); i++)
		say(stdout, "%*u: %s", RULE_INDENT, rules->list[i].line, rules->list[i].text);
}

void report_table(const struct listing *listing)
{
	int width = (int)strlen("LOCAL");

	connections_each(each, slot, listing)
		width = wider(width, slot);
	printf(TABLE_ROW, "PID", "PROGRAM", width, "LOCAL", width, "PEER", "TRANSPORT", "LANE-SENT",
	       "LANE-RECV", "TCP-SENT", "TCP-RECV", "  ", "WHY TCP, OR WHERE");
	connections_each(each, slot, listing)
		print_row(each->process, slot, width);
	if (listing->processes.count)
		printf("\n%-7s %-15s STATE LIBRARY RULES\n", "PID", "PROGRAM");
	entries_each(each, listing->processes)
		print_process(each->process, listing->is_detailed);
	print_services(listing, print_totals);
	if (host_is_off())
		puts("\nThe whole host is turned off, until `rspreload on --host`.");
}

/* For printable ASCII, JSON and Prometheus quote alike. What is not UTF-8 is replaced. */
static void print_quoted(const char *text)
{
	putchar('"');
	for (int length; *text; text += MAX(length, 1)) {
		wchar_t character = 0;

		length = read_character(text, &character);
		if (!length)
			fputs("\\ufffd", stdout);
		else if (character < ' ')
			printf("\\u%04x", (unsigned)character);
		else
			printf(*text == '"' || *text == '\\' ? "\\%.*s" : "%.*s", length, text);
	}
	putchar('"');
}

void print_member(const char *name, const char *text)
{
	printf(",\"%s\":", name);
	if (text)
		print_quoted(text);
	else
		fputs("null", stdout);
}

static void print_json_fabric(struct fabric fabric)
{
	char name[FABRIC_TEXT_BYTES];

	print_member("device", fabric.port ? device_name(fabric.device, name) : NULL);
	if (fabric.port)
		printf(",\"port\":%u,\"mtu\":%u,\"traffic_class\":%u", fabric.port,
		       fabric_mtu_bytes(fabric.mtu), fabric.traffic_class);
	else
		fputs(",\"port\":null,\"mtu\":null,\"traffic_class\":null", stdout);
}

static void print_json_connection(const struct process *process, const struct table_slot *slot)
{
	const struct record *record = &slot->record;
	bool on_tcp = record->path == PATH_TCP;
	bool had_lane = record->lane_sent || record->lane_received;
	char text[ADDRESS_TEXT_BYTES], words[BUFSIZ];

	printf("{\"pid\":%d", process->pid);
	print_member("program", process->name);
	printf(",\"fd\":%d", slot->fd);
	print_member("local", slot->local.port ? address_format(&slot->local, text) : NULL);
	print_member("peer", slot->peer.port ? address_format(&slot->peer, text) : NULL);
	print_member("transport", path_name(record->path));
	print_member("lane", !on_tcp	? path_name(record->path)
			     : had_lane ? path_name(record->lane_path)
					: NULL);
	print_member("reason", on_tcp ? reason_name(record->reason) : NULL);
	print_member("reason_text", on_tcp ? explanation(record, words) : NULL);
	print_member("option", option_of(record));
	print_json_fabric(fabric_of(record));
	printf(",\"lane_sent\":%" PRIu64 ",\"lane_received\":%" PRIu64, record->lane_sent,
	       record->lane_received);
	if (slot->state == SLOT_UNLISTED)
		fputs(",\"tcp_sent\":null,\"tcp_received\":null}", stdout);
	else
		printf(",\"tcp_sent\":%" PRIu64 ",\"tcp_received\":%" PRIu64 "}", record->tcp_sent,
		       record->tcp_received);
}

static void print_flag(const char *name, bool value)
{
	printf(",\"%s\":%s", name, value ? "true" : "false");
}

static void print_json_process(const struct process *process)
{
	struct shown_rules shown = process_rules_in_brief(process);
	const struct rules *rules = shown.rules;

	printf("{\"pid\":%d", process->pid);
	print_member("program", process->name);
	printf(",\"service\":%d", process->first->pid);
	print_flag("off", is_off(process));
	print_member("library", process->library);
	print_flag("old_library", process_library_is_old(process));
	print_member("rules_source", rules ? rules->source : NULL);
	print_flag("bad_rules", shown.are_bad);
	fputs(rules ? ",\"rules\":[" : ",\"rules\":null", stdout);
	for (size_t i = 0; i < count_in_force(shown); i++) {
		fputs(i ? "," : "", stdout);
		print_quoted(rules->list[i].text);
	}
	fputs(rules ? "]}" : "}", stdout);
}

static void print_json_totals(const struct process *first, const uint64_t *figures, size_t index)
{
	static const char *const names[FIGURES] = {
		"processes",	 "lane_connections", "tcp_connections", "lane_sent",
		"lane_received", "tcp_sent",	     "tcp_received"};

	fputs(!first ? "],\"totals\":{" : index ? ",{" : "{", stdout);
	for (int i = 0; i < FIGURES; i++)
		printf("%s\"%s\":%" PRIu64, i ? "," : "", names[i], figures[i]);
	if (first) {
		printf(",\"pid\":%d", first->pid);
		print_member("program", first->name);
	}
	putchar('}');
}

void report_json(const struct listing *listing)
{
	const char *separator = "";

	fputs("{\"connections\":[", stdout);
	connections_each(each, slot, listing) {
		fputs(separator, stdout);
		print_json_connection(each->process, slot);
		separator = ",";
	}
	fputs("],\"processes\":[", stdout);
	entries_each(each, listing->processes) {
		fputs(each > listing->processes.items ? "," : "", stdout);
		print_json_process(each->process);
	}
	fputs("],\"services\":[", stdout);
	print_services(listing, print_json_totals);
	printf(",\"unseen_processes\":%zu", listing->unseen);
	print_flag("host_off", host_is_off());
	puts("}");
}

/* The metrics of processes, or those of services. */
struct family {
	const char *prefix, *pid_label, *name_label;
	struct entries entries;
};

static void print_sample(const struct family *family, const char *metric, const struct entry *of,
			 const char *label, const char *label_value, uint64_t value)
{
	printf("rspreload_%s%s{%s=\"%d\",%s=", family->prefix, metric, family->pid_label,
	       of->process->pid, family->name_label);
	print_quoted(of->process->name);
	if (label)
		printf(",%s=\"%s\"", label, label_value);
	printf("} %" PRIu64 "\n", value);
}

static void print_heading(const struct family *family, const char *metric, const char *help)
{
	printf("# HELP rspreload_%s%s %s\n# TYPE rspreload_%s%s %s\n", family->prefix, metric, help,
	       family->prefix, metric, strstr(metric, "_total") ? "counter" : "gauge");
}

static void print_traffic(const struct family *family)
{
	static const char *const metrics[][2] = {{"connections", "Open connections."},
						 {"sent_bytes_total", "Bytes sent."},
						 {"received_bytes_total", "Bytes received."}};

	for (size_t i = 0; i < ARRAY_SIZE(metrics); i++) {
		print_heading(family, metrics[i][0], metrics[i][1]);
		entries_each(each, family->entries)
			for (unsigned path = 0; path < PATH_COUNT; path++) {
				const struct traffic *bytes = &each->so_far->bytes[path];
				const uint64_t values[] = {each->open.connections[path],
							   bytes->sent, bytes->received};

				print_sample(family, metrics[i][0], each, "transport",
					     path_name(path), values[i]);
			}
	}
	print_heading(family, "tcp_connections", "Open connections that are on TCP, by reason.");
	entries_each(each, family->entries)
		for (unsigned reason = 0; reason <= REASON_COUNT; reason++)
			if (each->open.reasons[reason])
				print_sample(family, "tcp_connections", each, "reason",
					     reason_name(reason), each->open.reasons[reason]);
}

static void print_state(const struct family *family, const char *metric, const char *help,
			bool (*holds)(const struct process *process))
{
	print_heading(family, metric, help);
	entries_each(each, family->entries)
		print_sample(family, metric, each, NULL, NULL, holds(each->process));
}

/* Each process and each service has series of its own, so that one that ends makes none fall. */
void report_prometheus(const struct listing *listing)
{
	const struct family processes = {"", "pid", "program", listing->processes};
	FREED struct entry *lasting =
		allocated(calloc(listing->services.count + 1, sizeof(*lasting)));
	struct family services = {"service_", "first_pid", "service", {lasting, 0}};

	print_traffic(&processes);
	print_state(&processes, "off", "Whether the process is turned off.", is_off);
	print_state(&processes, "old_library",
		    "Whether it needs a restart to run the installed library.",
		    process_library_is_old);
	/* A lone client would only repeat its own series, and clients come and go. */
	entries_each(each, listing->services)
		if (each->process->table.listens || each->process->workers_inode ||
		    each->members > 1)
			lasting[services.entries.count++] = *each;
	print_traffic(&services);
	print_heading(&services, "processes", "Its processes that have had a TCP socket.");
	entries_each(each, services.entries)
		print_sample(&services, "processes", each, NULL, NULL, each->members);
	print_heading(&processes, "unseen_processes",
		      "Processes that the caller may not look into.");
	printf("rspreload_unseen_processes %zu\n", listing->unseen);
	print_heading(&processes, "host_off", "Whether the whole host is turned off.");
	printf("rspreload_host_off %d\n", host_is_off());
}
