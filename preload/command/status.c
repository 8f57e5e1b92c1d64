/* rspreload status: the connections of the processes that we may see into. */
#include <errno.h>
#include <linux/capability.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "command/command.h"
#include "command/process_list.h"
#include "command/report.h"

#define CLEAR_SCREEN "\033[H\033[2J"

/* An idle process without lanes has not yet noticed its order, and needs to no sooner. */
static void anticipate_order(struct process *process)
{
	for (size_t i = 0; process->ledger.takes_orders && i < process->ledger.count; i++) {
		struct record *record = &process->ledger.slots[i].record;

		if (record->reason == (process->order.off ? REASON_NOT_BUSY : REASON_OFF))
			record->reason = process->order.off ? REASON_OFF : REASON_NOT_BUSY;
	}
}

static void present(report_fn *report, const struct survey *survey, bool clears)
{
	for (size_t i = 0; i < survey->count; i++) {
		anticipate_order(&survey->processes[i]);
		if (report != report_prometheus)
			process_find_addresses(&survey->processes[i]);
	}
	if (clears)
		fputs(CLEAR_SCREEN, stdout);
	report(survey);
	for (size_t i = 0; i < survey->count; i++)
		process_release(&survey->processes[i]);
}

static bool show_one(report_fn *report, pid_t pid, bool clears)
{
	struct process process;
	int error = process_read(&process, pid);

	if (!error && !process.library && !process.has_ledger)
		error = -ENOPKG;
	if (error) {
		process_complain(pid, error);
		return false;
	}
	present(report, &(struct survey){&process, 1, .is_detailed = true}, clears);
	return true;
}

/* What is hidden even from such a caller is not for any other to show either. */
static bool has_every_right(void)
{
	static const char label[] = "CapEff:";
	char *line = process_line(getpid(), "status", label);
	bool has = line && strtoull(line + strlen(label), NULL, 16) >> CAP_SYS_PTRACE & 1;

	free(line);
	return has;
}

static bool show_all(report_fn *report, bool clears)
{
	struct process_list all = process_list_read();
	struct survey survey = {allocated(calloc(all.count + 1, sizeof(struct process))), 0, 0,
				false};

	/* /proc can be mounted so that it hides other users' processes, and then init too. */
	survey.unseen = getpid() != 1 && !process_list_find(&all, 1);
	for (size_t i = 0; i < all.count; i++) {
		struct process *process = &survey.processes[survey.count];
		int error = process_read(process, all.items[i].pid);

		if (error == -EPROTO)
			process_complain(process->pid, error);
		survey.unseen += error == -EPROTO || ((error == -EACCES || error == -EPERM) &&
						      process_is_listed(process->pid));
		if (process->has_ledger || (process->library && process->order.off))
			survey.count++;
		else
			process_release(process);
	}
	/* A collector would take no samples for no connections. */
	bool is_blind = survey.unseen && !survey.count && !has_every_right();
	if (is_blind)
		complain("only root can see into %zu of the processes, and no other has a "
			 "connection",
			 survey.unseen);
	if (!is_blind || report != report_prometheus)
		present(report, &survey, clears);
	free(survey.processes);
	free(all.items);
	return !is_blind || report != report_prometheus;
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
