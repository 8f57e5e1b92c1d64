#include "command/report.h"

#include <inttypes.h>
#include <string.h>
#include <sys/param.h>

#include "command/command.h"
#include "command/process_rules.h"
#include "core/status/option.h"

#define RULE_INDENT 41
#define TABLE_ROW "%-7s %-15s %-*s %-*s %-9s %9s %9s %9s %9s%s%s\n"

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

static void print_row(const struct process *process, const struct table_slot *slot, int width)
{
	const struct record *record = &slot->record;
	char pid[SIZE_TEXT_BYTES], sizes[4][SIZE_TEXT_BYTES], ends[2][ADDRESS_TEXT_BYTES];
	char why[2 * BUFSIZ] = "", words[BUFSIZ];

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
	       format_size(record->tcp_sent, sizes[2]), format_size(record->tcp_received, sizes[3]),
	       why[0] ? "  " : "", why);
}

/* NULL if the process does not show them. Rules with an error are not in force. */
static struct rules *rules_of(const struct process *process, size_t *count, bool *are_bad)
{
	struct rules_reader reader = {.report = ignore_problem};
	struct rules *rules = process_rules_shown(process, &reader);

	*are_bad = reader.errors;
	*count = rules && !reader.errors ? rules->count : 0;
	return rules;
}

static bool is_off(const struct process *process)
{
	/* Before its first socket, a process has not yet looked at the host's switch. */
	return process->order.off || (!process->has_table && host_is_off());
}

static void print_process(const struct process *process, bool with_rules)
{
	size_t count;
	bool are_bad;
	struct rules *rules = rules_of(process, &count, &are_bad);
	FREED char *summary =
		!rules	  ? formatted(process->has_table ? "not shown" : "not yet in use")
		: are_bad ? formatted("none: %s has an error", rules->source)
			  : formatted("%zu from %s", count, rules->source);

	say(stdout, "%-7d %-15s %-5s %-7s %s", process->pid, process->name,
	    is_off(process) ? "off" : "on", process_library_is_old(process) ? "old" : "current",
	    summary);
	for (size_t i = 0; with_rules && i < count; i++)
		say(stdout, "%*u: %s", RULE_INDENT, rules->list[i].line, rules->list[i].text);
	rules_free(rules);
}

void report_table(const struct listing *listing)
{
	const struct process *processes = listing->processes;
	size_t count = listing->count;
	int width = (int)strlen("LOCAL");

	for (size_t i = 0; i < count; i++)
		for (size_t j = 0; j < processes[i].table.count; j++)
			width = wider(width, &processes[i].table.slots[j]);
	printf(TABLE_ROW, "PID", "PROGRAM", width, "LOCAL", width, "PEER", "TRANSPORT", "LANE-SENT",
	       "LANE-RECV", "TCP-SENT", "TCP-RECV", "  ", "WHY TCP, OR WHERE");
	for (size_t i = 0; i < count; i++)
		for (size_t j = 0; j < processes[i].table.count; j++)
			print_row(&processes[i], &processes[i].table.slots[j], width);
	if (count)
		printf("\n%-7s %-15s STATE LIBRARY RULES\n", "PID", "PROGRAM");
	for (size_t i = 0; i < count; i++)
		print_process(&processes[i], listing->is_detailed);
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
	printf(",\"lane_sent\":%" PRIu64 ",\"lane_received\":%" PRIu64 ",\"tcp_sent\":%" PRIu64
	       ",\"tcp_received\":%" PRIu64 "}",
	       record->lane_sent, record->lane_received, record->tcp_sent, record->tcp_received);
}

static void print_flag(const char *name, bool value)
{
	printf(",\"%s\":%s", name, value ? "true" : "false");
}

static void print_json_process(const struct process *process)
{
	size_t count;
	bool are_bad;
	struct rules *rules = rules_of(process, &count, &are_bad);

	printf("{\"pid\":%d", process->pid);
	print_member("program", process->name);
	print_flag("off", is_off(process));
	print_member("library", process->library);
	print_flag("old_library", process_library_is_old(process));
	print_member("rules_source", rules ? rules->source : NULL);
	print_flag("bad_rules", are_bad);
	fputs(rules ? ",\"rules\":[" : ",\"rules\":null", stdout);
	for (size_t i = 0; i < count; i++) {
		fputs(i ? "," : "", stdout);
		print_quoted(rules->list[i].text);
	}
	fputs(rules ? "]}" : "}", stdout);
	rules_free(rules);
}

void report_json(const struct listing *listing)
{
	const struct process *processes = listing->processes;
	size_t count = listing->count;
	const char *separator = "";

	fputs("{\"connections\":[", stdout);
	for (size_t i = 0; i < count; i++) {
		for (size_t j = 0; j < processes[i].table.count; j++) {
			fputs(separator, stdout);
			print_json_connection(&processes[i], &processes[i].table.slots[j]);
			separator = ",";
		}
	}
	fputs("],\"processes\":[", stdout);
	for (size_t i = 0; i < count; i++) {
		fputs(i ? "," : "", stdout);
		print_json_process(&processes[i]);
	}
	printf("],\"unseen_processes\":%zu", listing->unseen);
	print_flag("host_off", host_is_off());
	puts("}");
}

static void print_sample(const char *metric, const struct process *process, const char *label,
			 const char *label_value, uint64_t value)
{
	printf("rspreload_%s{pid=\"%d\",program=", metric, process->pid);
	print_quoted(process->name);
	if (label)
		printf(",%s=\"%s\"", label, label_value);
	printf("} %" PRIu64 "\n", value);
}

static void print_heading(const char *metric, const char *type, const char *help)
{
	printf("# HELP rspreload_%s %s\n# TYPE rspreload_%s %s\n", metric, help, metric, type);
}

static void print_state(const struct listing *listing, const char *metric, const char *help,
			bool (*holds)(const struct process *process))
{
	print_heading(metric, "gauge", help);
	for (size_t i = 0; i < listing->count; i++)
		print_sample(metric, &listing->processes[i], NULL, NULL,
			     holds(&listing->processes[i]));
}

static uint64_t open_on(const struct process *process, unsigned path)
{
	uint64_t open = 0;

	for (size_t i = 0; i < process->table.count; i++)
		open += process->table.slots[i].record.path == path;
	return open;
}

static uint64_t sent_on(const struct process *process, unsigned path)
{
	return process->table.totals.bytes[path].sent;
}

static uint64_t received_on(const struct process *process, unsigned path)
{
	return process->table.totals.bytes[path].received;
}

static void print_reasons(const char *metric, const struct process *process)
{
	uint64_t open[REASON_COUNT + 1] = {0};

	for (size_t i = 0; i < process->table.count; i++) {
		const struct record *record = &process->table.slots[i].record;

		if (record->path == PATH_TCP)
			open[MIN(record->reason, REASON_COUNT)]++;
	}
	for (unsigned reason = 0; reason <= REASON_COUNT; reason++)
		if (open[reason])
			print_sample(metric, process, "reason", reason_name(reason), open[reason]);
}

/* Each process has series of its own, so that one that ends makes no counter fall. */
void report_prometheus(const struct listing *listing)
{
	const struct process *processes = listing->processes;
	size_t count = listing->count;
	static const struct metric {
		const char *name, *type, *help;
		uint64_t (*by_transport)(const struct process *process, unsigned path);
	} metrics[] = {
		{"connections", "gauge", "Open connections.", open_on},
		{"sent_bytes_total", "counter", "Bytes sent.", sent_on},
		{"received_bytes_total", "counter", "Bytes received.", received_on},
		{"tcp_connections", "gauge", "Open connections that are on TCP, by reason.", NULL},
		{0},
	};

	for (const struct metric *metric = metrics; metric->name; metric++) {
		print_heading(metric->name, metric->type, metric->help);
		for (size_t i = 0; i < count; i++) {
			if (!metric->by_transport)
				print_reasons(metric->name, &processes[i]);
			for (unsigned path = 0; metric->by_transport && path < PATH_COUNT; path++)
				print_sample(metric->name, &processes[i], "transport",
					     path_name(path),
					     metric->by_transport(&processes[i], path));
		}
	}
	print_state(listing, "off", "Whether the process is turned off.", is_off);
	print_state(listing, "old_library",
		    "Whether it needs a restart to run the installed library.",
		    process_library_is_old);
	print_heading("unseen_processes", "gauge", "Processes that the caller may not look into.");
	printf("rspreload_unseen_processes %zu\n", listing->unseen);
	print_heading("host_off", "gauge", "Whether the whole host is turned off.");
	printf("rspreload_host_off %d\n", host_is_off());
}
