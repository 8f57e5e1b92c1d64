/* rspreload status: the connections of the processes that we may see into. */
#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "command/command.h"
#include "command/report.h"

#define CLEAR_SCREEN "\033[H\033[2J"

static void present(report_fn *report, struct process *processes, size_t count, bool clears)
{
	for (size_t i = 0; report != report_prometheus && i < count; i++)
		process_find_addresses(&processes[i]);
	if (clears)
		fputs(CLEAR_SCREEN, stdout);
	report(processes, count);
	for (size_t i = 0; i < count; i++)
		free(processes[i].ledger.slots);
}

static bool show_one(report_fn *report, pid_t pid, bool clears)
{
	struct process process;
	int error = process_read(&process, pid);

	if (error == -ENODATA && !process_has_preload(pid)) {
		complain("process %d does not run the preload", pid);
		return false;
	}
	if (error && error != -ENODATA) {
		process_complain(pid, error);
		return false;
	}
	present(report, &process, error ? 0 : 1, clears);
	return true;
}

static bool show_all(report_fn *report, bool clears)
{
	DIR *proc = opendir("/proc");
	struct process *processes = NULL, process;
	size_t count = 0;

	if (!proc) {
		complain("cannot read /proc: %s", strerror(errno));
		return false;
	}
	for (struct dirent *entry; (entry = readdir(proc));) {
		uint64_t pid;

		if (!word_number(entry->d_name, INT_MAX, &pid))
			continue;
		int error = process_read(&process, (pid_t)pid);
		if (error == -EPROTO)
			process_complain((pid_t)pid, error);
		if (error)
			continue;
		processes = allocated(reallocarray(processes, count + 1, sizeof(process)));
		processes[count++] = process;
	}
	closedir(proc);
	present(report, processes, count, clears);
	free(processes);
	return true;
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
	"Users see their own processes, and root sees all.\n"
	"  --json        print one JSON object, on one line\n"
	"  --watch       print again every second\n"
	"  --prometheus  print each process's totals, for a textfile collector\n",
	status};
