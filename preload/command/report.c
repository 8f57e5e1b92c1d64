#include "command/report.h"

#include <inttypes.h>
#include <string.h>
#include <sys/param.h>

#define TABLE_ROW "%-7s %-15s %-*s %-*s %-9s %9s %9s %9s %9s%s%s\n"

static const char *known_address(const struct address *address, char text[ADDRESS_TEXT_BYTES])
{
	return address->port ? address_format(address, text) : "?";
}

static int wider(int width, const struct ledger_slot *slot)
{
	char text[ADDRESS_TEXT_BYTES];
	int local = (int)strlen(known_address(&slot->local, text));
	int peer = (int)strlen(known_address(&slot->peer, text));

	return MAX(width, MAX(local, peer));
}

static void print_row(const struct process *process, const struct ledger_slot *slot, int width)
{
	const struct record *record = &slot->record;
	char pid[SIZE_TEXT_BYTES], sizes[4][SIZE_TEXT_BYTES], ends[2][ADDRESS_TEXT_BYTES];
	char why[BUFSIZ] = "";

	snprintf(pid, sizeof(pid), "%d", process->pid);
	if (record->path == PATH_TCP)
		snprintf(why, sizeof(why), "%s (%s)", reason_text(record->reason),
			 reason_name(record->reason));
	printf(TABLE_ROW, pid, process->name, width, known_address(&slot->local, ends[0]), width,
	       known_address(&slot->peer, ends[1]), path_name(record->path),
	       format_size(record->lane_sent, sizes[0]),
	       format_size(record->lane_received, sizes[1]),
	       format_size(record->tcp_sent, sizes[2]), format_size(record->tcp_received, sizes[3]),
	       why[0] ? "  " : "", why);
}

void report_table(const struct process *processes, size_t count)
{
	int width = (int)strlen("LOCAL");

	for (size_t i = 0; i < count; i++)
		for (size_t j = 0; j < processes[i].ledger.count; j++)
			width = wider(width, &processes[i].ledger.slots[j]);
	printf(TABLE_ROW, "PID", "PROGRAM", width, "LOCAL", width, "PEER", "TRANSPORT", "LANE-SENT",
	       "LANE-RECV", "TCP-SENT", "TCP-RECV", "  ", "WHY TCP");
	for (size_t i = 0; i < count; i++)
		for (size_t j = 0; j < processes[i].ledger.count; j++)
			print_row(&processes[i], &processes[i].ledger.slots[j], width);
}

/* For printable ASCII, JSON and Prometheus quote alike. */
static void print_quoted(const char *text)
{
	putchar('"');
	for (; *text; text++)
		printf(*text == '"' || *text == '\\' ? "\\%c" : "%c", *text);
	putchar('"');
}

static void print_member(const char *name, const char *text)
{
	printf(",\"%s\":", name);
	if (text)
		print_quoted(text);
	else
		fputs("null", stdout);
}

static void print_json_connection(const struct process *process, const struct ledger_slot *slot)
{
	const struct record *record = &slot->record;
	bool on_tcp = record->path == PATH_TCP;
	bool had_lane = record->lane_sent || record->lane_received;
	char text[ADDRESS_TEXT_BYTES];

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
	print_member("reason_text", on_tcp ? reason_text(record->reason) : NULL);
	printf(",\"lane_sent\":%" PRIu64 ",\"lane_received\":%" PRIu64 ",\"tcp_sent\":%" PRIu64
	       ",\"tcp_received\":%" PRIu64 "}",
	       record->lane_sent, record->lane_received, record->tcp_sent, record->tcp_received);
}

void report_json(const struct process *processes, size_t count)
{
	const char *separator = "";

	fputs("{\"connections\":[", stdout);
	for (size_t i = 0; i < count; i++) {
		for (size_t j = 0; j < processes[i].ledger.count; j++) {
			fputs(separator, stdout);
			print_json_connection(&processes[i], &processes[i].ledger.slots[j]);
			separator = ",";
		}
	}
	puts("]}");
}

static void print_sample(const char *metric, const struct process *process, const char *label,
			 const char *label_value, uint64_t value)
{
	printf("rspreload_%s{pid=\"%d\",program=", metric, process->pid);
	print_quoted(process->name);
	printf(",%s=\"%s\"} %" PRIu64 "\n", label, label_value, value);
}

static uint64_t open_on(const struct process *process, unsigned path)
{
	uint64_t open = 0;

	for (size_t i = 0; i < process->ledger.count; i++)
		open += process->ledger.slots[i].record.path == path;
	return open;
}

static uint64_t sent_on(const struct process *process, unsigned path)
{
	return process->ledger.totals.bytes[path].sent;
}

static uint64_t received_on(const struct process *process, unsigned path)
{
	return process->ledger.totals.bytes[path].received;
}

static void print_reasons(const char *metric, const struct process *process)
{
	uint64_t open[REASON_COUNT + 1] = {0};

	for (size_t i = 0; i < process->ledger.count; i++) {
		const struct record *record = &process->ledger.slots[i].record;

		if (record->path == PATH_TCP)
			open[MIN(record->reason, REASON_COUNT)]++;
	}
	for (unsigned reason = 0; reason <= REASON_COUNT; reason++)
		if (open[reason])
			print_sample(metric, process, "reason", reason_name(reason), open[reason]);
}

/* Each process has series of its own, so that one that ends makes no counter fall. */
void report_prometheus(const struct process *processes, size_t count)
{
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
		printf("# HELP rspreload_%s %s\n# TYPE rspreload_%s %s\n", metric->name,
		       metric->help, metric->name, metric->type);
		for (size_t i = 0; i < count; i++) {
			if (!metric->by_transport)
				print_reasons(metric->name, &processes[i]);
			for (unsigned path = 0; metric->by_transport && path < PATH_COUNT; path++)
				print_sample(metric->name, &processes[i], "transport",
					     path_name(path),
					     metric->by_transport(&processes[i], path));
		}
	}
}
