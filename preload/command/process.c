#include "command/process.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "command/command.h"

#define DELETED " (deleted)"
#define LEDGER_LINK "/memfd:" LEDGER_NAME DELETED
#define PRELOAD_NAME "/librspreload.so"

FILE *process_file(pid_t pid, const char *name)
{
	char *path = formatted("/proc/%d/%s", pid, name);
	FILE *file = fopen(path, "re");

	free(path);
	return file;
}

char *process_line(pid_t pid, const char *name, const char *text)
{
	FILE *file = process_file(pid, name);
	char *line = NULL;
	size_t size = 0;
	bool found = false;

	if (!file)
		return NULL;
	while (!found && getline(&line, &size, file) > 0)
		found = strstr(line, text);
	fclose(file);
	if (found) {
		line[strcspn(line, "\n")] = '\0';
		return line;
	}
	free(line);
	return NULL;
}

int process_ids(pid_t pid, const char *label, unsigned *ids, int most)
{
	FILE *status = process_file(pid, "status");
	char *line = NULL, *end;
	size_t size = 0;
	int count = -1;

	while (status && count < 0 && getline(&line, &size, status) > 0) {
		if (strncmp(line, label, strlen(label)) != 0)
			continue;
		count = 0;
		for (char *at = line + strlen(label); count < most; at = end, count++) {
			ids[count] = (unsigned)strtoul(at, &end, 10);
			if (end == at)
				break;
		}
	}
	free(line);
	if (status)
		fclose(status);
	return count;
}

char *process_link(pid_t pid, const char *name)
{
	char *path = formatted("/proc/%d/%s", pid, name), target[PATH_MAX] = "";
	bool found = readlink(path, target, sizeof(target) - 1) > 0;

	free(path);
	return found ? formatted("%s", target) : NULL;
}

bool process_file_has(pid_t pid, const char *name, const char *text)
{
	char *line = process_line(pid, name, text);

	if (!line)
		return false;
	free(line);
	return true;
}

bool process_has_preload(pid_t pid)
{
	return process_file_has(pid, "maps", PRELOAD_NAME);
}

static void read_name(struct process *process)
{
	char *name = process_line(process->pid, "comm", "");

	for (size_t i = 0; name && name[i] && i + 1 < sizeof(process->name); i++)
		process->name[i] = isprint((unsigned char)name[i]) ? name[i] : '?';
	free(name);
}

/* By now the number may name a device, which O_PATH does not disturb. */
static int open_if(int directory, const char *name, mode_t type, int flags)
{
	int place = openat(directory, name, O_PATH | O_CLOEXEC);

	if (place < 0)
		return -1;
	int fd = reopen_if(place, type, flags);
	close(place);
	return fd;
}

static int open_if_ledger(int directory, const char *number, int flags)
{
	char target[sizeof(LEDGER_LINK) + 1] = "";
	struct stat link;

	if (readlinkat(directory, number, target, sizeof(target) - 1) < 0)
		return errno == EACCES ? -EACCES : -ENODATA;
	/* A process that has it open only for reading is another reader. */
	if (strcmp(target, LEDGER_LINK) != 0 ||
	    fstatat(directory, number, &link, AT_SYMLINK_NOFOLLOW) || !(link.st_mode & S_IWUSR))
		return -ENODATA;
	int fd = open_if(directory, number, S_IFREG, flags);
	if (fd < 0)
		return -ENODATA;
	int error = ledger_view_check(fd);
	if (!error)
		return fd;
	close(fd);
	return error == -EINVAL ? -ENODATA : error;
}

int process_open_ledger(pid_t pid, int flags)
{
	char *path = formatted("/proc/%d/fd", pid);
	DIR *descriptors = opendir(path);
	int result = descriptors ? -ENODATA : -errno;

	free(path);
	if (!descriptors)
		return result;
	for (struct dirent *entry; result == -ENODATA && (entry = readdir(descriptors));)
		result = open_if_ledger(dirfd(descriptors), entry->d_name, flags);
	closedir(descriptors);
	return result;
}

int process_open_pipe(pid_t pid, int number)
{
	char *name = formatted("fd/%d", number), *path = formatted("/proc/%d/%s", pid, name);
	char *target = process_link(pid, name);
	bool is_unnamed = target && strncmp(target, "pipe:", strlen("pipe:")) == 0;
	int fd = is_unnamed ? open_if(AT_FDCWD, path, S_IFIFO, O_WRONLY) : -1;

	free(name);
	free(path);
	free(target);
	return fd;
}

static void read_library(struct process *process)
{
	char *line = process_line(process->pid, "maps", PRELOAD_NAME);

	if (!line)
		return;
	char *path = strchr(line, '/'), *deleted = strstr(path, DELETED);
	if (deleted)
		*deleted = '\0';
	process->library = formatted("%s", path);
	process->library_is_replaced = deleted;
	free(line);
}

uint64_t process_limit(pid_t pid, const char *label, bool is_hard)
{
	char *line = process_line(pid, "limits", label), values[2][sizeof("18446744073709551615")];
	bool is_number = line &&
			 sscanf(line + strlen(label), "%20s %20s", values[0], values[1]) == 2 &&
			 isdigit((unsigned char)values[is_hard][0]);

	free(line);
	return is_number ? strtoull(values[is_hard], NULL, 10) : UINT64_MAX;
}

/* New rules that it has not yet taken will be in force at its next call. */
static void read_rules_in_force(struct process *process, int ledger)
{
	struct annex_copy sent;

	if (!annex_read(ledger, ANNEX_IN_FORCE, &process->rules) ||
	    !annex_read(ledger, ANNEX_NEW, &sent))
		return;
	if (sent.stamp == process->rules.stamp || sent.stamp != process->order.stamp) {
		annex_release(&sent);
		return;
	}
	annex_release(&process->rules);
	bundle_hide_secrets(&sent.bundle);
	process->rules = sent;
}

int process_read(struct process *process, pid_t pid)
{
	int ledger = process_open_ledger(pid, O_RDONLY);

	*process = (struct process){.pid = pid};
	if (ledger < 0 && ledger != -ENODATA)
		return ledger;
	read_name(process);
	read_library(process);
	process->order = order_from_limit(process_limit(pid, "Max file locks", false));
	if (ledger < 0)
		return 0;
	process->has_ledger = ledger_view_read(&process->ledger, ledger) == 0;
	read_rules_in_force(process, ledger);
	close(ledger);
	return 0;
}

void process_release(struct process *process)
{
	free(process->ledger.slots);
	free(process->library);
	annex_release(&process->rules);
}

bool process_takes_orders(const struct process *process)
{
	return !process->has_ledger || process->ledger.release != RELEASE_WITHOUT_ORDERS;
}

bool process_library_is_old(const struct process *process)
{
	return process->library_is_replaced ||
	       (process->has_ledger && process->ledger.release < RELEASE_CURRENT);
}

void process_complain(pid_t pid, int error)
{
	if (error == -ENOENT)
		complain("there is no process %d", pid);
	else if (error == -EACCES)
		complain("only root can see into process %d: it is another user's, or has changed "
			 "user",
			 pid);
	else if (error == -EPERM)
		complain("process %d has changed its user or group, so an order takes root, with "
			 "CAP_SYS_RESOURCE",
			 pid);
	else if (error == -ENOPKG)
		complain("process %d does not run the preload", pid);
	else if (error == -ENOSYS)
		complain("process %d runs an old library, which takes no orders; restart it", pid);
	else if (error == -ENOLCK)
		complain(
			"process %d has a hard limit on file locks (LimitLOCKS=), where orders are "
			"kept; restart it without",
			pid);
	else if (error == -EPROTO)
		complain("process %d runs another version of the preload; use that one's command",
			 pid);
	else
		complain("cannot read process %d: %s", pid, strerror(-error));
}
