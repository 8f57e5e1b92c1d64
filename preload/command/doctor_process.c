/* What keeps one running process off its lanes. */
#include <sys/resource.h>

#include "command/doctor.h"

static void examine_sandbox(const struct process_tree *tree)
{
	const struct process *process = tree->items;
	pid_t pid = process->pid;
	const char *forbidden = process->table.header.forbidden_call;
	bool was_refused = tree->totals.reasons[REASON_SANDBOX];
	bool filtered = process_has_seccomp(pid);
	bool few_users =
		process_line(pid, "uid_map", "") && !process_line(pid, "uid_map", " 4294967295");
	bool no_devices = host_has_devices() && !process_sees_devices(pid);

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

static struct fault loading_fault(const struct process *process)
{
	/* Where the preload was lost is the one place to mend. One that is ending has no maps. */
	if (!process->parent || process->library ||
	    (process->parent->library && process_line(process->pid, "maps", "/")))
		return process_obstacle(process);
	return (struct fault){0};
}

static bool has_mixed_ids(pid_t pid, const char *label)
{
	id_list ids = process_ids(pid, label);

	return ids.count > 2 && (ids.items[0] != ids.items[1] || ids.items[0] != ids.items[2]);
}

static struct fault switch_fault(const struct process *process)
{
	pid_t pid = process->pid;
	struct rlimit limit;

	if (!process->library)
		return (struct fault){0};
	if (process_takes_no_orders(process))
		return (struct fault){"cannot be turned off: its library takes no orders",
				      "restart it"};
	if (process_limit(pid, LOCKS_LIMIT, true) <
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
	return (struct fault){process->library_is_old ? "still runs an old library" : NULL,
			      "restart it"};
}

static struct fault off_fault(const struct process *process)
{
	return (struct fault){process->order.off ? "is turned off" : NULL,
			      "run `rspreload on` for it"};
}

struct fault_kind {
	struct fault fault;
	const struct process *first;
	size_t others;
};

/* One finding for all the processes that have the same fault. Returns whether there was any. */
static bool examine_each(const struct process_tree *tree, enum verdict verdict,
			 struct fault (*examine)(const struct process *process))
{
	ARRAY_OF(struct fault_kind) kinds = {0};

	entries_each(process, *tree) {
		struct fault_kind found = {examine(process), process, 0};

		entries_each(kind, kinds)
			if (found.fault.text && strcmp(kind->fault.text, found.fault.text) == 0) {
				kind->others++;
				found.fault.text = NULL;
			}
		if (found.fault.text)
			APPEND(kinds, found);
	}
	entries_each(kind, kinds)
		finding(verdict, kind->fault.remedy, "process: %s%d (%s) %s%s",
			kind->first > tree->items ? "its descendant " : "", kind->first->pid,
			kind->first->name, kind->fault.text,
			kind->others ? formatted(" (and %zu more)", kind->others) : "");
	return kinds.count;
}

static const char *bytes_on(const struct process_tree *tree, enum path path)
{
	return size_text(tree->totals.bytes[path].sent + tree->totals.bytes[path].received);
}

static void examine_connections(struct process_tree *tree)
{
	struct table_totals totals = tree->totals;

	process_tree_match_sockets(tree);
	entries_each(process, *tree)
		entries_each(slot, process->table.slots)
			if (slot->state == SLOT_UNLISTED) {
				totals.connections[PATH_TCP]++;
				totals.reasons[slot->record.reason]++;
			}
	finding(VERDICT_OK, NULL,
		"process: connections so far: %" PRIu64 " verbs, %" PRIu64 " shm, %" PRIu64 " tcp",
		totals.connections[PATH_VERBS], totals.connections[PATH_SHM],
		totals.connections[PATH_TCP]);
	finding(VERDICT_OK, NULL, "process: bytes so far: %s verbs, %s shm, %s tcp",
		bytes_on(tree, PATH_VERBS), bytes_on(tree, PATH_SHM), bytes_on(tree, PATH_TCP));
	for (unsigned reason = 0; reason < TABLE_REASONS; reason++)
		if (totals.reasons[reason])
			finding(VERDICT_NOTE, NULL, "process: %" PRIu64 " on tcp: %s (%s)",
				totals.reasons[reason], reason_text(reason), reason_name(reason));
}

void examine_tree(struct process_tree *tree)
{
	if (!examine_each(tree, VERDICT_PROBLEM, loading_fault))
		finding(VERDICT_OK, NULL, "process: %d has loaded the preload%s", tree->items->pid,
			tree->count > 1 ? ", and so have its descendants" : "");
	if (tree->unseen)
		finding(VERDICT_NOTE, "run this as root",
			"process: %zu of its descendants could not be examined", tree->unseen);
	examine_each(tree, VERDICT_PROBLEM, switch_fault);
	examine_each(tree, VERDICT_NOTE, age_fault);
	examine_each(tree, VERDICT_NOTE, off_fault);
	if (tree->items->library || tree->count > 1)
		examine_connections(tree);
	examine_sandbox(tree);
}
