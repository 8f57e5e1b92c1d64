/* rspreload status: the connections of the processes that we may see into. */
#include "command/status.h"

#include <linux/capability.h>

#define CLEAR_SCREEN "\033[H\033[2J"

/* What the operand asks for. At most one is set. */
static struct {
	pid_t pid;
	uint16_t port;
	const char *name;
} choice;

/* Only an accepted connection has its local address in the status table. */
static enum reason reason_under(const struct rules *rules, const struct table_slot *slot,
				bool is_off)
{
	const struct route *route =
		slot->local.port ? rules_match(rules, ROLE_LISTEN, &slot->local, &slot->peer)
				 : rules_match(rules, ROLE_CONNECT, &slot->peer, &slot->peer);

	if (!route)
		return REASON_NO_RULE;
	return route->action == RULE_TCP ? REASON_TCP_RULE : is_off ? REASON_OFF : REASON_NOT_BUSY;
}

/* An idle process without lanes notices an order at its next call. Its reasons will be these. */
static void anticipate_order(struct process *process)
{
	if (process->table.header.notices == process->table.header.notices_read ||
	    !process->rules.size)
		return;
	struct shown_rules shown = process_rules_in_brief(process);
	entries_each(slot, process->table.slots) {
		enum reason old = slot->record.reason;
		enum reason next =
			reason_under(shown.are_bad ? NULL : shown.rules, slot, process->order.off);

		if (slot->record.path == PATH_TCP &&
		    (old == REASON_NOT_BUSY || old == REASON_BRIEF || old == REASON_OFF ||
		     old == REASON_NO_RULE || old == REASON_TCP_RULE ||
		     (old == REASON_PEER_SILENT && next != REASON_NOT_BUSY)))
			slot->record.reason = (uint8_t)next;
		slot->record.reason = (uint8_t)table_slot_reason(slot);
	}
}

/* A name chooses processes with their descendants, and a port whole services. */
static void choose(struct process_tree *tree)
{
	entries_each(process, *tree)
		if (choice.port && process_has_port(process, choice.port))
			process->first->is_chosen = true;
	entries_each(process, *tree)
		if (choice.port)
			process->is_chosen = process->first->is_chosen;
		else
			process->is_chosen =
				!choice.name || (process->parent && process->parent->is_chosen) ||
				/* The kernel cuts a name short. */
				strncmp(process->name, choice.name, PROCESS_NAME_BYTES - 1) == 0 ||
				strcmp(process_program_name(process->pid), choice.name) == 0;
}

static void count_open(struct entry *entry, const struct process *process)
{
	entry->members++;
	entries_each(slot, process->table.slots) {
		if (slot->record.path < PATH_COUNT)
			entry->open.connections[slot->record.path]++;
		if (slot->record.path == PATH_TCP)
			entry->open.reasons[MIN(slot->record.reason, REASON_COUNT)]++;
	}
}

static void fill(struct listing *listing, const struct process_tree *tree)
{
	/* A service is counted at the place of its first chosen process. */
	entry_list services = {zeroed(tree->count, sizeof(struct entry)), tree->count};

	entries_each(process, *tree) {
		struct entry own = {.process = process, .so_far = &process->table.totals};
		bool is_idle = !process->has_table && !process->table.slots.count;
		const struct process *first = process;

		if (!process->is_chosen || !(process->library || process->has_table) ||
		    (is_idle && !listing->is_detailed && !process->order.off))
			continue;
		count_open(&own, process);
		APPEND(listing->processes, own);
		while (first->master && first->master->is_chosen)
			first = first->master;
		if (!is_idle)
			count_open(&services.items[first - tree->items], process);
	}
	entries_each(service, services) {
		service->process = &tree->items[service - services.items];
		service->so_far = &service->process->sums;
		if (service->members)
			APPEND(listing->services, *service);
	}
}

/* Says what the listing lacks, and leaves if it is not worth printing. */
static void review(const struct listing *listing)
{
	/* What is hidden from a caller with this right is hidden from all. */
	uint64_t rights = strtoull(process_field(getpid(), "status", "CapEff:"), NULL, 16);
	bool is_partial = listing->unseen && !(rights >> CAP_SYS_PTRACE & 1);

	if (is_partial && (listing->is_detailed || !listing->processes.count))
		complain("only root can see into %zu of the processes%s", listing->unseen,
			 listing->is_detailed ? "" : ", and no other has a connection");
	if (listing->processes.count)
		return;
	if (choice.pid)
		fail("%s", process_error(choice.pid, -ENOPKG));
	if (choice.port)
		fail("no process under the preload uses port %u", choice.port);
	if (choice.name)
		fail("no process under the preload is called '%s'", choice.name);
	/* A collector would take no samples for no connections. */
	if (is_partial && option("prometheus"))
		exit(EXIT_FAILURE);
}

static void show(bool is_detailed)
{
	RELEASED size_t mark = memory_mark();
	struct process_tree tree;
	int error = process_tree_read(&tree, choice.pid);
	struct listing listing = {.unseen = tree.unseen, is_detailed, choice.port};

	if (error) {
		complain("%s", process_error(choice.pid, error));
		if (error == -ENOENT && choice.pid <= UINT16_MAX)
			complain("for a port, write :%d", choice.pid);
		exit(EXIT_FAILURE);
	}
	entries_each(process, tree)
		anticipate_order(process);
	process_tree_match_sockets(&tree);
	choose(&tree);
	fill(&listing, &tree);
	if (option("watch") && !option("json") && isatty(STDOUT_FILENO))
		fputs(CLEAR_SCREEN, stdout);
	review(&listing);
	if (option("json"))
		status_print_json(&listing);
	else if (option("prometheus"))
		status_print_metrics(&listing);
	else
		status_print_table(&listing);
}

static int status(void)
{
	if (option("prometheus") && (option("json") || option("watch")))
		usage_error("--prometheus goes with neither --json nor --watch");
	const char *word = operands(0, 1)[0];
	if (word && word[0] == ':')
		choice.port = port_operand(word + 1);
	else if (word && word[strspn(word, DECIMAL_DIGITS)])
		choice.name = word;
	else if (word)
		choice.pid = pid_operand(word);
	for (show(word); option("watch") && !fflush(stdout); show(word))
		sleep(1);
	return EXIT_SUCCESS;
}

const struct command status_command = {
	"status",
	"[PID|NAME|:PORT] [--json] [--watch] [--prometheus]",
	"Show each connection's transport, and why any is on TCP",
	"It also shows whether each process is on, and each service's totals. PID or NAME chooses\n"
	"processes with their descendants, and :PORT services; the rules are then given in full.\n"
	"Users see their own processes, and root sees all.\n"
	"  --json        print one JSON object, on one line\n"
	"  --watch       print again every second\n"
	"  --prometheus  print the totals of processes and services, for a textfile collector\n",
	status,
	.options = {"json", "prometheus", "watch"}};
