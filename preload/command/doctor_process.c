/* What keeps one running process off its lanes. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "command/command.h"
#include "command/doctor.h"
#include "command/process.h"

#define DROP_IN "add the systemd drop-in, " DROP_IN_PATH

static void adopt_variable(pid_t pid, const char *entry)
{
	static const char rules[] = RULES_VARIABLE "=", config[] = CONFIG_VARIABLE "=";

	if (strncmp(entry, rules, strlen(rules)) == 0)
		setenv(RULES_VARIABLE, entry + strlen(rules), 1);
	if (strncmp(entry, config, strlen(config)) != 0 || !entry[strlen(config)])
		return;
	const char *name = entry + strlen(config);
	char *path =
		name[0] == '/' ? formatted("%s", name) : formatted("/proc/%d/cwd/%s", pid, name);
	setenv(CONFIG_VARIABLE, path, 1);
	free(path);
}

/* Rules name a program by how it was started. Servers then write a title over that. */
static char *program_name(pid_t pid)
{
	char *title = process_line(pid, "cmdline", "");

	if (!title)
		return formatted("?");
	title[strcspn(title, " :")] = '\0';
	char *name = formatted("%s", basename(title));
	free(title);
	return name;
}

char *adopt_settings(pid_t pid)
{
	FILE *environment = process_file(pid, "environ");
	char *entry = NULL;
	size_t size = 0;
	bool intact = false;

	if (!environment)
		return NULL;
	unsetenv(RULES_VARIABLE);
	unsetenv(CONFIG_VARIABLE);
	while (getdelim(&entry, &size, '\0', environment) > 0) {
		intact |= strncmp(entry, "LD_PRELOAD=", strlen("LD_PRELOAD=")) == 0;
		adopt_variable(pid, entry);
	}
	free(entry);
	fclose(environment);
	if (!intact && process_has_preload(pid))
		finding(VERDICT_NOTE, NULL,
			"process: its environment is overwritten, so the rules below may not be "
			"its own");
	return program_name(pid);
}

static bool file_has(pid_t pid, const char *name, const char *text)
{
	char *line = process_line(pid, name, text);
	bool found = line;

	free(line);
	return found;
}

static bool sees_devices(pid_t pid)
{
	char *path = formatted("/proc/%d/root" DEVICE_DIR "/rdma_cm", pid);
	bool seen = access(path, F_OK) == 0;

	free(path);
	return seen;
}

static void examine_sandbox(pid_t pid, bool has_devices, bool was_refused)
{
	bool filtered = file_has(pid, "status", "Seccomp:\t2");
	bool few_users = file_has(pid, "uid_map", "") && !file_has(pid, "uid_map", " 4294967295");
	bool no_devices = has_devices && !sees_devices(pid);

	if (no_devices)
		finding(VERDICT_PROBLEM,
			DROP_IN ", or pass the devices into its container or chroot",
			"sandbox: it cannot see " DEVICE_DIR " (PrivateDevices)");
	if (was_refused)
		finding(VERDICT_PROBLEM, DROP_IN,
			"sandbox: a call that pairing needs has been refused");
	if (filtered)
		finding(VERDICT_NOTE, "allow AF_UNIX, AF_NETLINK and memfd_create, or " DROP_IN,
			"sandbox: it has a seccomp filter (RestrictAddressFamilies, "
			"SystemCallFilter)");
	if (few_users)
		finding(VERDICT_NOTE, DROP_IN,
			"sandbox: its user namespace (PrivateUsers) hides other users, whose local "
			"connections stay on TCP");
	if (!no_devices && !was_refused && !filtered && !few_users)
		finding(VERDICT_OK, NULL, "sandbox: none found");
}

void examine_process(pid_t pid, bool has_devices)
{
	struct process process;
	const struct ledger_totals *totals = &process.ledger.totals;

	if (process_has_preload(pid))
		finding(VERDICT_OK, NULL, "process: %d has loaded the preload", pid);
	else
		finding(VERDICT_PROBLEM,
			"start it with `rspreload run`, which also says if it is static, set-uid "
			"or Go",
			"process: %d has not loaded the preload", pid);
	if (process_read(&process, pid) == 0)
		finding(VERDICT_OK, NULL,
			"process: connections so far: %" PRIu64 " verbs, %" PRIu64 " shm, %" PRIu64
			" tcp",
			totals->connections[PATH_VERBS], totals->connections[PATH_SHM],
			totals->connections[PATH_TCP]);
	for (unsigned reason = 0; reason < LEDGER_REASONS; reason++)
		if (totals->reasons[reason])
			finding(VERDICT_NOTE, NULL, "process: %" PRIu64 " on tcp: %s (%s)",
				totals->reasons[reason], reason_text(reason), reason_name(reason));
	examine_sandbox(pid, has_devices, totals->reasons[REASON_SANDBOX]);
	free(process.ledger.slots);
}
