/* What keeps one running process off its lanes. */
#include <inttypes.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "command/command.h"
#include "command/doctor.h"

#define DROP_IN "add the systemd drop-in, " DROP_IN_PATH

static void examine_sandbox(const struct process_tree *tree, bool has_devices)
{
	const struct process *process = tree->processes;
	pid_t pid = process->pid;
	const char *forbidden = process->table.forbidden_call;
	bool was_refused = tree->totals.reasons[REASON_SANDBOX];
	bool filtered = process_file_has(pid, "status", "Seccomp:\t2");
	bool few_users = process_file_has(pid, "uid_map", "") &&
			 !process_file_has(pid, "uid_map", " 4294967295");
	bool no_devices =
		has_devices && access(process_path(pid, "root" DEVICE_DIR "/rdma_cm"), F_OK);

	if (no_devices)
		finding(VERDICT_PROBLEM,
			DROP_IN ", or pass the devices into its container or chroot",
			"sandbox: it cannot see " DEVICE_DIR " (PrivateDevices)");
	if (was_refused)
		finding(VERDICT_PROBLEM, DROP_IN,
			"sandbox: a call that pairing needs has been refused");
	if (forbidden[0])
		finding(VERDICT_NOTE, "allow that call, as with SystemCallFilter=",
			"sandbox: its seccomp filter forbids %s", forbidden);
	else if (filtered && !process->has_table)
		finding(VERDICT_NOTE,
			"start it with RSPRELOAD_LOG=info, which names a forbidden call",
			"sandbox: it has a seccomp filter, and shows no connection");
	else if (filtered)
		finding(VERDICT_NOTE, "allow AF_UNIX and AF_NETLINK, or " DROP_IN,
			"sandbox: it has a seccomp filter (RestrictAddressFamilies, "
			"SystemCallFilter)");
	if (few_users)
		finding(VERDICT_NOTE, DROP_IN,
			"sandbox: its user namespace (PrivateUsers) hides other users, whose local "
			"connections need the shared directory");
	if (!no_devices && !was_refused && !filtered && !few_users)
		finding(VERDICT_OK, NULL, "sandbox: none found");
}

/* What is wrong with one process. `text` follows its name, and is NULL if nothing is. */
struct fault {
	const char *text, *remedy;
};

static struct fault loading_fault(const struct process *process)
{
	struct fault fault = {0};

	/* Where the preload was lost is the one place to mend. One that is ending has no maps. */
	if (!process->parent || process->library ||
	    (process->parent->library && process_file_has(process->pid, "maps", "/")))
		fault.text = process_obstacle(process, &fault.remedy);
	return fault;
}

static bool has_mixed_ids(pid_t pid, const char *label)
{
	unsigned ids[3] = {0};

	process_ids(pid, label, ids, ARRAY_SIZE(ids));
	return ids[0] != ids[1] || ids[0] != ids[2];
}

static struct fault switch_fault(const struct process *process)
{
	pid_t pid = process->pid;
	struct rlimit limit;

	if (!process->library)
		return (struct fault){0};
	if (process->has_table && process->table.release == RELEASE_WITHOUT_ORDERS)
		return (struct fault){"cannot be turned off: its library takes no orders",
				      "restart it"};
	if (process_limit(pid, "Max file locks", true) <
	    order_to_limit((struct standing_order){.off = true}))
		return (struct fault){"cannot be turned off: it has a hard limit on file locks",
				      "restart it without LimitLOCKS= or `ulimit -x`"};
	/* Root can take a process's ids to reach its limits, but only one set of them. */
	if (prlimit(pid, RLIMIT_LOCKS, NULL, &limit) && errno == EPERM &&
	    (geteuid() || has_mixed_ids(pid, "Uid:") || has_mixed_ids(pid, "Gid:")))
		return (struct fault){"cannot be turned off from here: it has changed its user",
				      "run rspreload as root, with CAP_SYS_RESOURCE"};
	return (struct fault){0};
}

static struct fault age_fault(const struct process *process)
{
	return (struct fault){process_library_is_old(process) ? "still runs an old library" : NULL,
			      "restart it"};
}

static struct fault off_fault(const struct process *process)
{
	return (struct fault){process->order.off ? "is turned off" : NULL,
			      "run `rspreload on` for it"};
}

/* One finding for all the processes that have the same fault. Returns whether there was any. */
static bool examine_each(const struct process_tree *tree, enum verdict verdict,
			 struct fault (*examine)(const struct process *process))
{
	FREED struct fault *faults = allocated(calloc(tree->count, sizeof(*faults)));
	bool has_any = false;

	for (size_t i = 0; i < tree->count; i++)
		faults[i] = examine(&tree->processes[i]);
	for (size_t i = 0; i < tree->count; i++) {
		const struct process *process = &tree->processes[i];
		size_t others = 0;

		if (!faults[i].text)
			continue;
		for (size_t j = i + 1; j < tree->count; j++)
			if (faults[j].text == faults[i].text) {
				faults[j].text = NULL;
				others++;
			}
		FREED char *more = others ? formatted(" (and %zu more)", others) : NULL;
		finding(verdict, faults[i].remedy, "process: %s%d (%s) %s%s",
			i ? "its descendant " : "", process->pid, process->name, faults[i].text,
			more ? more : "");
		has_any = true;
	}
	return has_any;
}

static void examine_connections(const struct process_tree *tree)
{
	struct table_totals totals = tree->totals;

	tree_each(process, tree) {
		if (process->library)
			process_match_sockets(process);
		for (size_t i = 0; i < process->table.count; i++)
			if (process->table.slots[i].state == SLOT_UNLISTED) {
				totals.connections[PATH_TCP]++;
				totals.reasons[process->table.slots[i].record.reason]++;
			}
	}
	finding(VERDICT_OK, NULL,
		"process: connections so far: %" PRIu64 " verbs, %" PRIu64 " shm, %" PRIu64 " tcp",
		totals.connections[PATH_VERBS], totals.connections[PATH_SHM],
		totals.connections[PATH_TCP]);
	struct traffic *bytes = totals.bytes;
	char sizes[PATH_COUNT][SIZE_TEXT_BYTES];
	for (unsigned path = 0; path < PATH_COUNT; path++)
		format_size(bytes[path].sent + bytes[path].received, sizes[path]);
	finding(VERDICT_OK, NULL, "process: bytes so far: %s verbs, %s shm, %s tcp",
		sizes[PATH_VERBS], sizes[PATH_SHM], sizes[PATH_TCP]);
	for (unsigned reason = 0; reason < TABLE_REASONS; reason++)
		if (totals.reasons[reason])
			finding(VERDICT_NOTE, NULL, "process: %" PRIu64 " on tcp: %s (%s)",
				totals.reasons[reason], reason_text(reason), reason_name(reason));
}

void examine_tree(const struct process_tree *tree, bool has_devices)
{
	if (!examine_each(tree, VERDICT_PROBLEM, loading_fault))
		finding(VERDICT_OK, NULL, "process: %d has loaded the preload%s",
			tree->processes->pid,
			tree->count > 1 ? ", and so have its descendants" : "");
	if (tree->unseen)
		finding(VERDICT_NOTE, "run this as root",
			"process: %zu of its descendants could not be examined", tree->unseen);
	examine_each(tree, VERDICT_PROBLEM, switch_fault);
	examine_each(tree, VERDICT_NOTE, age_fault);
	examine_each(tree, VERDICT_NOTE, off_fault);
	if (tree->processes->library || tree->count > 1)
		examine_connections(tree);
	examine_sandbox(tree, has_devices);
}
