/* rspreload status: the connections of the processes that we may see into. */
#include <errno.h>
#include <linux/capability.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "command/command.h"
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
	if (!process->table.has_unread_notice)
		return;
	struct shown_rules shown = process_rules_in_brief(process);
	for (size_t i = 0; shown.rules && i < process->table.count; i++) {
		struct table_slot *slot = &process->table.slots[i];
		enum reason old = slot->record.reason;
		enum reason next = reason_under(shown.are_bad ? NULL : shown.rules, slot);

		if (next == REASON_NOT_BUSY && process->order.off)
			next = REASON_OFF;
		if (slot->record.path == PATH_TCP &&
		    (old == REASON_NOT_BUSY || old == REASON_BRIEF || old == REASON_OFF ||
		     old == REASON_NO_RULE || old == REASON_TCP_RULE ||
		     (old == REASON_PEER_SILENT && next != REASON_NOT_BUSY)))
			slot->record.reason = (uint8_t)next;
		slot->record.reason = (uint8_t)table_slot_reason(slot);
	}
}

/* What the operand asks for. At most one is set. */
struct choice {
	pid_t pid;
	uint16_t port;
	const char *name;
};

static struct choice parse_choice(const char *word)
{
	if (!word)
		return (struct choice){0};
	if (word[0] == ':')
		return (struct choice){.port = port_operand(word + 1)};
	if (word[strspn(word, DECIMAL_DIGITS)])
		return (struct choice){.name = word};
	return (struct choice){.pid = pid_operand(word)};
}

static bool is_named(const struct process *process, const char *name)
{
	/* The kernel cuts a name short. */
	if (strncmp(process->name, name, PROCESS_NAME_BYTES - 1) == 0)
		return true;
	FREED char *program = process_program_name(process->pid);
	return strcmp(program, name) == 0;
}

/* A flag for each process of the tree, from malloc(). A port chooses whole services. */
static bool *choose(const struct process_tree *tree, const struct choice *choice)
{
	const struct process *all = tree->processes;
	bool *is_chosen = allocated(calloc(tree->count + 1, sizeof(bool)));

	tree_each(process, tree)
		if (choice->port && process->library && process_has_port(process, choice->port))
			is_chosen[process->first - all] = true;
	tree_each(process, tree)
		is_chosen[process - all] =
			choice->port
				? is_chosen[process->first - all]
				: !choice->name || is_named(process, choice->name) ||
					  (process->parent && is_chosen[process->parent - all]);
	return is_chosen;
}

static void count_open(struct entry *entry, const struct table_view *table)
{
	entry->members++;
	for (size_t i = 0; i < table->count; i++) {
		const struct record *record = &table->slots[i].record;

		if (record->path < PATH_COUNT)
			entry->open.connections[record->path]++;
		if (record->path == PATH_TCP)
			entry->open.reasons[MIN(record->reason, REASON_COUNT)]++;
	}
}

/* The caller frees both lists. */
static struct listing make_listing(const struct process_tree *tree, const struct choice *choice)
{
	bool is_particular = choice->pid || choice->name || choice->port;
	struct listing listing = {{allocated(calloc(tree->count + 1, sizeof(struct entry))), 0},
				  {allocated(calloc(tree->count + 1, sizeof(struct entry))), 0},
				  tree->unseen,
				  is_particular,
				  choice->port};
	FREED bool *is_chosen = choose(tree, choice);
	/* For each process, the index of its service. */
	FREED size_t *services = allocated(calloc(tree->count + 1, sizeof(size_t)));

	tree_each(process, tree) {
		size_t index = (size_t)(process - tree->processes);
		size_t master =
			process->master ? (size_t)(process->master - tree->processes) : index;

		if (!is_chosen[index] || !(process->library || process->has_table))
			continue;
		anticipate_order(process);
		process_match_sockets(process);
		bool is_idle = !process->has_table && !process->table.count;
		if (is_idle && !is_particular && !process->order.off)
			continue;
		if (master != index && is_chosen[master]) {
			services[index] = services[master];
		} else if (!is_idle) {
			services[index] = listing.services.count++;
			listing.services.items[services[index]] =
				(struct entry){.process = process, .so_far = &process->sums};
		}
		struct entry *own = &listing.processes.items[listing.processes.count++];
		*own = (struct entry){.process = process, .so_far = &process->table.totals};
		count_open(own, &process->table);
		if (!is_idle)
			count_open(&listing.services.items[services[index]], &process->table);
	}
	return listing;
}

/* What is hidden even from such a caller is not for any other to show either. */
static bool has_every_right(void)
{
	FREED char *rights = process_field(getpid(), "status", "CapEff:");

	return rights && strtoull(rights, NULL, 16) >> CAP_SYS_PTRACE & 1;
}

/* Says what the listing lacks. False if it is not worth printing. */
static bool review(const struct listing *listing, const struct choice *choice, report_fn *report)
{
	bool is_partial = listing->unseen && !has_every_right();

	if (is_partial && (listing->is_detailed || !listing->processes.count))
		complain("only root can see into %zu of the processes%s", listing->unseen,
			 listing->is_detailed ? "" : ", and no other has a connection");
	if (listing->processes.count)
		return true;
	if (choice->pid)
		process_complain(choice->pid, -ENOPKG);
	else if (choice->port)
		complain("no process under the preload uses port %u", choice->port);
	else if (choice->name)
		complain("no process under the preload is called '%s'", choice->name);
	/* A collector would take no samples for no connections. */
	return !listing->is_detailed && !(is_partial && report == report_prometheus);
}

static bool show(report_fn *report, const struct choice *choice, bool clears)
{
	struct process_tree tree;
	int error = process_tree_read(&tree, choice->pid);

	if (error) {
		process_complain(choice->pid, error);
		if (error == -ENOENT && choice->pid <= UINT16_MAX)
			complain("for a port, write :%d", choice->pid);
		return false;
	}
	struct listing listing = make_listing(&tree, choice);
	if (clears)
		fputs(CLEAR_SCREEN, stdout);
	bool is_good = review(&listing, choice, report);
	if (is_good)
		report(&listing);
	free(listing.processes.items);
	free(listing.services.items);
	process_tree_release(&tree);
	return is_good;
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
	struct choice choice = parse_choice(argv[optind]);
	report_fn *report = json ? report_json : prometheus ? report_prometheus : report_table;
	bool clears = watches && !json && isatty(STDOUT_FILENO);

	while (show(report, &choice, clears)) {
		if (!watches || fflush(stdout))
			return EXIT_SUCCESS;
		sleep(1);
	}
	return EXIT_FAILURE;
}

const struct command status_command = {
	"status", "[PID|NAME|:PORT] [--json] [--watch] [--prometheus]",
	"Show each connection's transport, and why any is on TCP",
	"It also shows whether each process is on, and each service's totals. PID or NAME chooses\n"
	"processes with their descendants, and :PORT services; the rules are then given in full.\n"
	"Users see their own processes, and root sees all.\n"
	"  --json        print one JSON object, on one line\n"
	"  --watch       print again every second\n"
	"  --prometheus  print the totals of processes and services, for a textfile collector\n",
	status};
