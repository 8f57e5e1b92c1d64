/* rspreload status: the connections of the processes that we may see into. */
#include <errno.h>
#include <linux/capability.h>
#include <string.h>
#include <unistd.h>

#include "command/command.h"
#include "command/process_list.h"
#include "command/process_rules.h"
#include "command/report.h"

#define CLEAR_SCREEN "\033[H\033[2J"

/* Only an accepted connection has its local address in the status table. */
static enum reason reason_under(const struct rules *rules, const struct table_slot *slot)
{
	const struct route *route =
		slot->local.port ? rules_match(rules, ROLE_LISTEN, &slot->local, &slot->peer)
				 : rules_match(rules, ROLE_CONNECT, &slot->peer, &slot->peer);

	if (!route)
		return REASON_NO_RULE;
	return route->action == RULE_TCP ? REASON_TCP_RULE : REASON_NOT_BUSY;
}

/* An idle process without lanes notices an order at its next call. Its reasons will be these. */
static void anticipate_order(struct process *process)
{
	struct rules_reader reader = {.report = ignore_problem};

	if (!process->table.has_unread_notice)
		return;
	struct rules *rules = process_rules_shown(process, &reader);
	for (size_t i = 0; rules && i < process->table.count; i++) {
		struct table_slot *slot = &process->table.slots[i];
		enum reason old = slot->record.reason;
		enum reason next = reason_under(reader.errors ? NULL : rules, slot);

		if (next == REASON_NOT_BUSY && process->order.off)
			next = REASON_OFF;
		if (slot->record.path == PATH_TCP &&
		    (old == REASON_NOT_BUSY || old == REASON_OFF || old == REASON_NO_RULE ||
		     old == REASON_TCP_RULE ||
		     (old == REASON_PEER_SILENT && next != REASON_NOT_BUSY)))
			slot->record.reason = (uint8_t)next;
	}
	rules_free(rules);
}

static void present(report_fn *report, const struct listing *listing, bool clears)
{
	for (size_t i = 0; i < listing->count; i++) {
		anticipate_order(&listing->processes[i]);
		if (report != report_prometheus)
			process_find_addresses(&listing->processes[i]);
	}
	if (clears)
		fputs(CLEAR_SCREEN, stdout);
	report(listing);
	for (size_t i = 0; i < listing->count; i++)
		process_release(&listing->processes[i]);
}

static bool show_one(report_fn *report, pid_t pid, bool clears)
{
	struct process process;
	int error = process_read(&process, pid);

	if (!error && !process.library && !process.has_table)
		error = -ENOPKG;
	if (error) {
		process_complain(pid, error);
		return false;
	}
	present(report, &(struct listing){&process, 1, .is_detailed = true}, clears);
	return true;
}

/* What is hidden even from such a caller is not for any other to show either. */
static bool has_every_right(void)
{
	FREED char *rights = process_field(getpid(), "status", "CapEff:");

	return rights && strtoull(rights, NULL, 16) >> CAP_SYS_PTRACE & 1;
}

static bool show_all(report_fn *report, bool clears)
{
	struct process_list all = process_list_read();
	struct listing listing = {allocated(calloc(all.count + 1, sizeof(struct process))), 0, 0,
				  false};

	/* /proc can be mounted so that it hides other users' processes, and then init too. */
	listing.unseen = !process_list_one(&(struct listed_process){0}, 1);
	for (size_t i = 0; i < all.count; i++) {
		struct process *process = &listing.processes[listing.count];
		int error = process_read(process, all.items[i].pid);

		if (error == -EPROTO)
			process_complain(process->pid, error);
		listing.unseen +=
			error == -EPROTO || ((error == -EACCES || error == -EPERM) &&
					     process_list_one(&all.items[i], process->pid));
		if (process->has_table || (process->library && process->order.off))
			listing.count++;
		else
			process_release(process);
	}
	/* A collector would take no samples for no connections. */
	bool sees_none = listing.unseen && !listing.count && !has_every_right();
	if (sees_none)
		complain("only root can see into %zu of the processes, and no other has a "
			 "connection",
			 listing.unseen);
	if (!sees_none || report != report_prometheus)
		present(report, &listing, clears);
	free(listing.processes);
	free(all.items);
	return !sees_none || report != report_prometheus;
}

static int status(int argc, char **argv)
{
	static const struct option options[] = {{"json", no_argument, NULL, 'j'},
						{"prometheus", no_argument, NULL, 'p'},
						{"watch", no_argument, NULL, 'w'},
						{0}};
	bool json = false, prometheus = false, watches = false;

	for (int option; (option = next_option(argc, argv, options, false)) != -1;) {
		json |= option == 'j';
		prometheus |= option == 'p';
		watches |= option == 'w';
	}
	if (prometheus && (json || watches))
		usage_error("--prometheus goes with neither --json nor --watch");
	expect_operands(argc, argv, 0, 1);
	pid_t pid = argv[optind] ? pid_operand(argv[optind]) : 0;
	report_fn *report = json ? report_json : prometheus ? report_prometheus : report_table;
	bool clears = watches && !json && isatty(STDOUT_FILENO);

	while (pid ? show_one(report, pid, clears) : show_all(report, clears)) {
		if (!watches || fflush(stdout))
			return EXIT_SUCCESS;
		sleep(1);
	}
	return EXIT_FAILURE;
}

const struct command status_command = {
	"status", "[PID] [--json] [--watch] [--prometheus]",
	"Show each connection's transport, and why any is on TCP",
	"It also shows whether each process is on, and its rules: in full, with PID.\n"
	"Users see their own processes, and root sees all.\n"
	"  --json        print one JSON object, on one line\n"
	"  --watch       print again every second\n"
	"  --prometheus  print each process's totals, for a textfile collector\n",
	status};
