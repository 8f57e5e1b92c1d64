/* What keeps one running process off its lanes. */
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "command/command.h"
#include "command/doctor.h"
#include "command/process_list.h"
#include "command/program.h"

#define DROP_IN "add the systemd drop-in, " DROP_IN_PATH

static void examine_sandbox(const struct process *process, bool has_devices)
{
	pid_t pid = process->pid;
	const char *forbidden = process->table.forbidden_call;
	bool was_refused = process->table.totals.reasons[REASON_SANDBOX];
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

static void examine_loading(const struct process *process)
{
	pid_t pid = process->pid;
	const char *obstacle = process->has_table ? NULL : running_program_obstacle(pid);

	/* /etc/ld.so.preload does reach a set-uid program. */
	if (obstacle && (!process->library || !strstr(obstacle, "LD_PRELOAD")))
		finding(VERDICT_PROBLEM, NULL, "process: %d cannot use the preload: it %s", pid,
			obstacle);
	else if (!process->library)
		finding(VERDICT_PROBLEM, "start it with `rspreload run`",
			"process: %d has not loaded the preload", pid);
	else if (!process->has_table && !process_file_has(pid, "maps", MAIN_LIBRARY))
		finding(VERDICT_PROBLEM, "see \"A program is not listed\" in the manual",
			"process: %d has not loaded " MAIN_LIBRARY ": a sanitizer, another libc or "
			"a seccomp filter keeps it out, or it runs release 0.1.0",
			pid);
	else
		finding(VERDICT_OK, NULL, "process: %d has loaded the preload", pid);
	if (process->library && process_limit(pid, "Max file locks", true) != UINT64_MAX)
		finding(VERDICT_NOTE, "restart it without LimitLOCKS=",
			"process: it cannot be turned off, since its limit on file locks is fixed");
}

static void examine_children(const struct process *process)
{
	struct process_list all = process_list_read();

	for (size_t i = 0; process->library && i < all.count; i++) {
		pid_t child = all.items[i].pid;

		if (all.items[i].parent == process->pid && process_file_has(child, "maps", "/") &&
		    !process_has_preload(child))
			finding(VERDICT_PROBLEM, "keep LD_PRELOAD in its environment",
				"process: its child %d has not loaded the preload", child);
	}
	free(all.items);
}

void examine_process(const struct process *process, bool has_devices)
{
	const struct table_totals *totals = &process->table.totals;

	examine_loading(process);
	examine_children(process);
	if (process_library_is_old(process))
		finding(VERDICT_NOTE, "restart it", "process: it still runs an old library: %s%s",
			process->library, process->library_is_replaced ? " has been replaced" : "");
	if (process->order.off)
		finding(VERDICT_NOTE, "run `rspreload on` for it", "process: it is turned off");
	if (process->has_table)
		finding(VERDICT_OK, NULL,
			"process: connections so far: %" PRIu64 " verbs, %" PRIu64 " shm, %" PRIu64
			" tcp",
			totals->connections[PATH_VERBS], totals->connections[PATH_SHM],
			totals->connections[PATH_TCP]);
	for (unsigned reason = 0; reason < TABLE_REASONS; reason++)
		if (totals->reasons[reason])
			finding(VERDICT_NOTE, NULL, "process: %" PRIu64 " on tcp: %s (%s)",
				totals->reasons[reason], reason_text(reason), reason_name(reason));
	examine_sandbox(process, has_devices);
}
