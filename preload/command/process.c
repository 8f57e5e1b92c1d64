#include "command/process.h"

#include <ctype.h>

#include "command/program.h"

#define DELETED " (deleted)"

static void read_name(struct process *process)
{
	const char *name = process_field(process->pid, "comm", "");

	for (size_t i = 0; name[i] && i + 1 < PROCESS_NAME_BYTES; i++)
		process->name[i] = isprint((unsigned char)name[i]) ? name[i] : '?';
}

static void read_library(struct process *process)
{
	char *line = process_line(process->pid, "maps", "/" PRELOAD_FILE);
	char *deleted = line ? strstr(line, DELETED) : NULL;

	if (deleted)
		*deleted = '\0';
	process->library = line ? strchr(line, '/') : NULL;
	process->library_is_old = deleted;
}

static void read_workers(struct process *process)
{
	CLOSED int fd = memfd_open(process->pid, process->descriptors, WORKERS_NAME, O_RDONLY);
	struct stat file;

	if (!fstat(fd, &file) && read(fd, &process->of_workers, sizeof(process->of_workers)) > 0)
		process->workers_inode = file.st_ino;
}

/* New rules that it has not yet taken will be in force at its next call. */
static void read_rules_in_force(struct process *process, int table)
{
	struct stamped_rules old, sent = {0};

	if (!stamped_rules_read(table, RULES_IN_FORCE, &old))
		return;
	bool is_due = stamped_rules_read(table, RULES_NEW, &sent) && sent.stamp != old.stamp &&
		      sent.stamp == process->order.stamp;
	struct bundle *due = is_due ? &sent.bundle : &old.bundle;

	if (is_due)
		bundle_hide_secrets(due);
	process->rules =
		(struct bundle){memcpy(zeroed(1, due->size), due->bytes, due->size), due->size};
	bundle_free(&old.bundle);
	bundle_free(&sent.bundle);
}

struct standing_order process_order(pid_t pid)
{
	return order_from_limit(process_limit(pid, LOCKS_LIMIT, false));
}

int process_read(struct process *process, pid_t pid)
{
	*process = (struct process){.pid = pid};
	CLOSED int table = process_descriptors(pid, &process->descriptors)
				   ?: table_open_among(pid, process->descriptors, O_RDONLY);
	if (table < 0 && table != -ENODATA)
		return table;
	read_name(process);
	read_library(process);
	read_workers(process);
	process->order = process_order(pid);
	if (table < 0)
		return 0;
	process->has_table = true;
	process->table = table_read(table);
	process->library_is_old |= process->table.header.release < RELEASE_CURRENT;
	read_rules_in_force(process, table);
	return 0;
}

bool process_takes_no_orders(const struct process *process)
{
	return process->has_table && process->table.header.release == RELEASE_WITHOUT_ORDERS;
}

struct fault process_obstacle(const struct process *process)
{
	pid_t pid = process->pid;

	if (process->library && process->has_table)
		return (struct fault){0};
	struct obstacle obstacle =
		process->has_table ? (struct obstacle){0} : running_obstacle(pid);
	if (obstacle.kind == OBSTACLE_GO_UNASKED)
		return (struct fault){obstacle.text,
				      "start it with `rspreload run --go`, or if it is "
				      "dynamically linked set RSPRELOAD_GO=1"};
	/* /etc/ld.so.preload does reach a set-uid program. */
	if (obstacle.kind && (obstacle.kind != OBSTACLE_PRIVILEGE || !process->library))
		return (struct fault){obstacle.text, NULL};
	if (!process->library)
		return (struct fault){"has not loaded the preload",
				      process->parent ? "keep LD_PRELOAD in its environment"
						      : "start it with `rspreload run`"};
	bool uses_musl = process_uses_musl(pid);
	if (process_line(pid, "maps", uses_musl ? MUSL_LIBRARY : MAIN_LIBRARY))
		return (struct fault){0};
	if (uses_musl)
		return (struct fault){
			"uses musl, and has not loaded " MUSL_LIBRARY,
			"put that file, which scripts/musl builds, beside " PRELOAD_FILE};
	return (struct fault){"has not loaded " MAIN_LIBRARY
			      ": a sanitizer, an old glibc or a seccomp "
			      "filter keeps it out, or it runs release 0.1.0",
			      "see \"A program is not listed\" in the manual"};
}

const char *process_error(pid_t pid, int error)
{
	static const char *const causes[] = {
		[EPERM] = ("has changed its user or group, so an order takes root, with "
			   "CAP_SYS_RESOURCE"),
		[ENOLCK] = ("has a hard limit on file locks (LimitLOCKS=), where orders are kept; "
			    "restart it without"),
		[ENOSYS] = "runs an old library, which takes no orders; restart it",
		[ENOPKG] = "does not run the preload",
		[EPROTO] = "runs another version of the preload; use that one's command",
		[EBUSY] = "is being captured already",
	};

	if (error == -ENOENT || error == -ESRCH)
		return formatted("there is no process %d", pid);
	if (error == -EACCES)
		return formatted("only root can see into process %d: it is another user's, or has "
				 "changed user",
				 pid);
	if ((size_t)-error < ARRAY_SIZE(causes) && causes[-error])
		return formatted("process %d %s", pid, causes[-error]);
	return formatted("cannot read process %d: %s", pid, strerror(-error));
}
