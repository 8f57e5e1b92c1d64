#include "command/process.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <unistd.h>

#include "command/command.h"
#include "command/program.h"

#define DELETED " (deleted)"
#define SOCKET_LINK "socket:["
#define MUSL_LIBRARY "librspreload-musl.so"
#define LINK_BYTES 64
#define PRELOAD_NAME "/librspreload.so"

const char *process_path(pid_t pid, const char *format, ...)
{
	static char path[PATH_MAX];
	FREED char *rest = FORMATTED_ARGUMENTS(format);

	snprintf(path, sizeof(path), "/proc/%d/%s", pid, rest);
	return path;
}

FILE *process_file(pid_t pid, const char *name)
{
	return fopen(process_path(pid, "%s", name), "re");
}

/* The first record that has `text` in it; or with `is_label`, what follows it at a record's start.
 */
static char *find_record(pid_t pid, const char *name, char end, const char *text, bool is_label)
{
	FILE *file = process_file(pid, name);
	FREED char *record = NULL;
	char *found = NULL;

	for (size_t size; file && !found && getdelim(&record, &size, end, file) > 0;)
		if (is_label ? strstr(record, text) == record : strstr(record, text) != NULL) {
			*strchrnul(record, end) = '\0';
			found = formatted("%s", record + (is_label ? strlen(text) : 0));
		}
	if (file)
		fclose(file);
	return found;
}

char *process_field(pid_t pid, const char *name, const char *label)
{
	return find_record(pid, name, '\n', label, true);
}

char *process_variable(pid_t pid, const char *name)
{
	FREED char *label = formatted("%s=", name);

	return find_record(pid, "environ", '\0', label, true);
}

bool process_file_has(pid_t pid, const char *name, const char *text)
{
	FREED char *line = find_record(pid, name, '\n', text, false);

	return line;
}

int process_ids(pid_t pid, const char *label, unsigned *ids, int most)
{
	FREED char *line = process_field(pid, "status", label);
	int count = 0;

	for (char *at = line, *end; at && count < most; at = end, count++) {
		ids[count] = (unsigned)strtoul(at, &end, 10);
		if (end == at)
			break;
	}
	return line ? count : -1;
}

char *process_link(pid_t pid, const char *name)
{
	char target[PATH_MAX] = "";

	return readlink(process_path(pid, "%s", name), target, sizeof(target) - 1) > 0
		       ? formatted("%s", target)
		       : NULL;
}

bool process_has_preload(pid_t pid)
{
	return process_file_has(pid, "maps", PRELOAD_NAME);
}

static void read_name(struct process *process)
{
	FREED char *name = process_field(process->pid, "comm", "");

	for (size_t i = 0; name && name[i] && i + 1 < sizeof(process->name); i++)
		process->name[i] = isprint((unsigned char)name[i]) ? name[i] : '?';
}

/* By now the number may name a device, which O_PATH does not disturb. */
static int open_if(const char *path, mode_t type, int flags)
{
	int place = open(path, O_PATH | O_CLOEXEC);

	if (place < 0)
		return -1;
	int fd = reopen_if(place, type, flags);
	close(place);
	return fd;
}

static bool names_memfd(const char *target, const char *name)
{
	static const char start[] = "/memfd:";

	return strncmp(target, start, strlen(start)) == 0 &&
	       strncmp(target += strlen(start), name, strlen(name)) == 0 &&
	       strcmp(target + strlen(name), DELETED) == 0;
}

int process_open_memfd(pid_t pid, int number, const char *name, int flags)
{
	const char *path = process_path(pid, "fd/%d", number);
	char target[LINK_BYTES] = "";
	struct stat link;

	/* A process that has it open only for reading is another reader. */
	if (readlink(path, target, sizeof(target) - 1) < 0 || !names_memfd(target, name) ||
	    lstat(path, &link) || !(link.st_mode & S_IWUSR))
		return -1;
	int fd = open_if(path, S_IFREG, flags);
	/* Only memory files have these seals, and those never keep a reader waiting. */
	int seals = fd < 0 ? 0 : fcntl(fd, F_GET_SEALS);
	if (seals > 0 && seals & F_SEAL_SHRINK)
		return fd;
	if (fd >= 0)
		close(fd);
	return -1;
}

static int open_if_table(pid_t pid, int number, int flags)
{
	int fd = process_open_memfd(pid, number, TABLE_NAME, flags);
	int error = fd < 0 ? -EINVAL : table_view_check(fd);

	if (fd >= 0 && error)
		close(fd);
	return !error ? fd : error == -EINVAL ? -ENODATA : error;
}

static unsigned long inode_in(const char *target)
{
	return strncmp(target, SOCKET_LINK, strlen(SOCKET_LINK)) == 0
		       ? strtoul(target + strlen(SOCKET_LINK), NULL, 10)
		       : 0;
}

unsigned long process_socket_inode(pid_t pid, int number)
{
	char target[LINK_BYTES] = "";

	return readlink(process_path(pid, "fd/%d", number), target, sizeof(target) - 1) > 0
		       ? inode_in(target)
		       : 0;
}

static void note_descriptor(struct process *process, int number, const char *target)
{
	if (inode_in(target)) {
		process->sockets = with_room(process->sockets, process->socket_count,
					     sizeof(*process->sockets));
		process->sockets[process->socket_count++] =
			(struct socket_link){number, inode_in(target)};
	} else if (names_memfd(target, WORKERS_NAME)) {
		int fd = process_open_memfd(process->pid, number, WORKERS_NAME, O_RDONLY);
		struct stat file;

		if (fd < 0)
			return;
		if (!fstat(fd, &file) &&
		    read(fd, &process->of_workers, sizeof(process->of_workers)) > 0)
			process->workers_inode = file.st_ino;
		close(fd);
	}
}

/* As process_open_table(). With `process`, it also notes the other descriptors there. */
static int scan_descriptors(pid_t pid, int flags, struct process *process)
{
	DIR *descriptors = opendir(process_path(pid, "fd"));
	int result = descriptors ? -ENODATA : -errno;

	if (!descriptors)
		return result;
	for (struct dirent *entry;
	     (result == -ENODATA || (process && result >= 0)) && (entry = readdir(descriptors));) {
		char target[LINK_BYTES] = "";
		int number = (int)strtol(entry->d_name, NULL, 10);

		if (readlinkat(dirfd(descriptors), entry->d_name, target, sizeof(target) - 1) < 0 &&
		    errno == EACCES && result < 0)
			result = -EACCES;
		if (result < 0 && names_memfd(target, TABLE_NAME)) {
			result = open_if_table(pid, number, flags);
			if (process)
				process->table_number = number;
		} else if (process) {
			note_descriptor(process, number, target);
		}
	}
	closedir(descriptors);
	return result;
}

int process_open_table(pid_t pid, int flags)
{
	return scan_descriptors(pid, flags, NULL);
}

int process_open_pipe(pid_t pid, int number)
{
	FREED char *name = formatted("fd/%d", number);
	FREED char *target = process_link(pid, name);

	if (!target || strncmp(target, "pipe:", strlen("pipe:")) != 0)
		return -1;
	return open_if(process_path(pid, "%s", name), S_IFIFO, O_WRONLY);
}

static void read_library(struct process *process)
{
	FREED char *line = find_record(process->pid, "maps", '\n', PRELOAD_NAME, false);

	if (!line)
		return;
	char *path = strchr(line, '/'), *deleted = strstr(path, DELETED);
	if (deleted)
		*deleted = '\0';
	process->library = formatted("%s", path);
	process->library_is_replaced = deleted;
}

uint64_t process_limit(pid_t pid, const char *label, bool is_hard)
{
	FREED char *values = process_field(pid, "limits", label);
	char *rest, *word = values ? strtok_r(values, " ", &rest) : NULL;

	if (word && is_hard)
		word = strtok_r(NULL, " ", &rest);
	return word && isdigit((unsigned char)*word) ? strtoull(word, NULL, 10) : UINT64_MAX;
}

/* New rules that it has not yet taken will be in force at its next call. */
static void read_rules_in_force(struct process *process, int table)
{
	struct stamped_rules sent;

	if (!stamped_rules_read(table, RULES_IN_FORCE, &process->rules) ||
	    !stamped_rules_read(table, RULES_NEW, &sent))
		return;
	if (sent.stamp == process->rules.stamp || sent.stamp != process->order.stamp) {
		bundle_free(&sent.bundle);
		return;
	}
	bundle_free(&process->rules.bundle);
	bundle_hide_secrets(&sent.bundle);
	process->rules = sent;
}

int process_read(struct process *process, pid_t pid)
{
	*process = (struct process){.pid = pid};
	int table = scan_descriptors(pid, O_RDONLY, process);
	if (table < 0 && table != -ENODATA)
		return table;
	read_name(process);
	read_library(process);
	process->order = order_from_limit(process_limit(pid, "Max file locks", false));
	if (table < 0)
		return 0;
	process->has_table = table_view_read(&process->table, table) == 0;
	read_rules_in_force(process, table);
	close(table);
	return 0;
}

void process_release(struct process *process)
{
	free(process->table.slots);
	free(process->library);
	free(process->sockets);
	bundle_free(&process->rules.bundle);
}

bool process_library_is_old(const struct process *process)
{
	return process->library_is_replaced ||
	       (process->has_table && process->table.release < RELEASE_CURRENT);
}

const char *process_obstacle(const struct process *process, const char **remedy)
{
	pid_t pid = process->pid;
	const char *obstacle = process->has_table ? NULL : running_program_obstacle(pid);

	*remedy = obstacle && strcmp(obstacle, GO_UNASKED) == 0
			  ? "start it with `rspreload run --go`, or if it is dynamically linked "
			    "set RSPRELOAD_GO=1"
			  : NULL;
	/* /etc/ld.so.preload does reach a set-uid program. */
	if (obstacle && (!process->library || !strstr(obstacle, "LD_PRELOAD")))
		return obstacle;
	*remedy = process->parent ? "keep LD_PRELOAD in its environment"
				  : "start it with `rspreload run`";
	if (!process->library)
		return "has not loaded the preload";
	if (process->has_table)
		return NULL;
	*remedy = "put that file, which scripts/musl builds, beside librspreload.so";
	/* Alpine's name for it, and Debian's. */
	if (process_file_has(pid, "maps", "/ld-musl-") ||
	    process_file_has(pid, "maps", "-linux-musl/libc.so"))
		return process_file_has(pid, "maps", MUSL_LIBRARY)
			       ? NULL
			       : "uses musl, and has not loaded " MUSL_LIBRARY;
	*remedy = "see \"A program is not listed\" in the manual";
	if (!process_file_has(pid, "maps", MAIN_LIBRARY))
		return "has not loaded " MAIN_LIBRARY ": a sanitizer, an old glibc or a seccomp "
		       "filter keeps it out, or it runs release 0.1.0";
	return NULL;
}

void process_complain(pid_t pid, int error)
{
	static const char *const causes[] = {
		[EPERM] = ("has changed its user or group, so an order takes root, with "
			   "CAP_SYS_RESOURCE"),
		[ENOLCK] = ("has a hard limit on file locks (LimitLOCKS=), where orders are kept; "
			    "restart it without"),
		[ENOSYS] = "runs an old library, which takes no orders; restart it",
		[ENOPKG] = "does not run the preload",
		[EPROTO] = "runs another version of the preload; use that one's command",
	};

	if (error == -ENOENT)
		complain("there is no process %d", pid);
	else if (error == -EACCES)
		complain("only root can see into process %d: it is another user's, or has changed "
			 "user",
			 pid);
	else if ((size_t)-error < ARRAY_SIZE(causes) && causes[-error])
		complain("process %d %s", pid, causes[-error]);
	else
		complain("cannot read process %d: %s", pid, strerror(-error));
}
