#include "command/proc.h"

#include <ctype.h>
#include <dirent.h>

#include "base/text.h"

#define SOCKET_LINK "socket:["
/* Enough for the targets that we look for. */
#define LINK_BYTES 64

/* The fields of /proc/PID/stat, as proc(5) numbers them, and some of its flags. */
enum {
	FIELD_PARENT = 4,
	FIELD_SESSION = 6,
	FIELD_FLAGS = 9,
	FIELD_CHILDREN_USER = 16,
	FIELD_CHILDREN_SYSTEM = 17,
	FIELD_THREADS = 20,
	FIELD_START = 22,
	FIELD_STACK = 28,
};

#define PF_EXITING 0x4
#define PF_FORKNOEXEC 0x40
#define PF_KTHREAD 0x200000

char *process_path(pid_t pid, const char *name)
{
	return formatted("/proc/%d/%s", pid, name);
}

struct listed_process process_stat(pid_t pid)
{
	uint64_t fields[FIELD_STACK + 1];
	char text[LINE_MAX];
	/* The name before the fields may hold any character. */
	char *rest = strrchr(text_file_read(process_path(pid, "stat"), text, sizeof(text)), ')');

	if (!rest || strlen(rest) < strlen(") Z "))
		return (struct listed_process){.pid = pid};
	bool is_zombie = has_prefix(rest, ") Z ");
	rest += strlen(") Z ");
	for (int field = FIELD_PARENT; field <= FIELD_STACK; field++)
		fields[field] = strtoull(rest, &rest, 10);
	uint64_t flags = fields[FIELD_FLAGS];
	bool has_ended = (is_zombie || flags & PF_EXITING) && fields[FIELD_THREADS] <= 1;
	return (struct listed_process){
		pid,
		(pid_t)fields[FIELD_PARENT],
		(pid_t)fields[FIELD_SESSION],
		.is_running = !has_ended && !(flags & PF_KTHREAD),
		.is_only_forked = flags & PF_FORKNOEXEC,
		fields[FIELD_STACK],
		fields[FIELD_START] * CLOCK_TICK,
		(fields[FIELD_CHILDREN_USER] + fields[FIELD_CHILDREN_SYSTEM]) * CLOCK_TICK};
}

static int compare_ages(const void *first, const void *second)
{
	const struct listed_process *a = first, *b = second;

	return ORDER(a->start, b->start) ?: compare_int(a, b);
}

process_list list_processes(void)
{
	process_list list = {0};
	DIR *proc = opendir("/proc");
	pid_t own = getpid();

	if (!proc)
		fail("cannot read /proc: %s", strerror(errno));
	for (struct dirent *entry; (entry = readdir(proc));) {
		struct listed_process process =
			process_stat((pid_t)strtol(entry->d_name, NULL, 10));

		if (process.is_running && process.pid != own)
			APPEND(list, process);
	}
	closedir(proc);
	SORT(list, compare_ages);
	return list;
}

bool processes_are_hidden(void)
{
	return !process_stat(1).is_running;
}

FILE *process_file(pid_t pid, const char *name)
{
	return fopen(process_path(pid, name), "re");
}

char *next_record(FILE *file, char end)
{
	static char *record;
	static size_t size;

	if (file && getdelim(&record, &size, end, file) > 0) {
		*strchrnul(record, end) = '\0';
		return record;
	}
	if (file)
		fclose(file);
	return NULL;
}

/* The first that has `text` in it; or with `is_label`, the rest of one that starts so. */
static char *find_record(FILE *file, char end, const char *text, bool is_label)
{
	for (const char *record; (record = next_record(file, end));)
		if (is_label ? has_prefix(record, text) : strstr(record, text) != NULL) {
			fclose(file);
			return formatted("%s", record + (is_label ? strlen(text) : 0));
		}
	return NULL;
}

char *process_line(pid_t pid, const char *name, const char *text)
{
	return find_record(process_file(pid, name), '\n', text, false);
}

char *process_field(pid_t pid, const char *name, const char *label)
{
	return find_record(process_file(pid, name), '\n', label, true) ?: "";
}

char *process_variable(pid_t pid, const char *name)
{
	return find_record(process_file(pid, "environ"), '\0', formatted("%s=", name), true);
}

char *process_link(pid_t pid, const char *name)
{
	char target[PATH_MAX];
	int length = (int)readlink(process_path(pid, name), target, sizeof(target));

	return formatted("%.*s", MAX(length, 0), target);
}

uint64_t process_limit(pid_t pid, const char *label, bool is_hard)
{
	char soft[NAME_MAX] = "", hard[NAME_MAX] = "", *word = is_hard ? hard : soft;

	sscanf(process_field(pid, "limits", label), "%20s %20s", soft, hard);
	return isdigit((unsigned char)*word) ? strtoull(word, NULL, 10) : UINT64_MAX;
}

id_list process_ids(pid_t pid, const char *label)
{
	id_list ids = {0};

	for (char *at = process_field(pid, "status", label), *end;; at = end) {
		unsigned id = (unsigned)strtoul(at, &end, 10);

		if (end == at)
			return ids;
		APPEND(ids, id);
	}
}

/* Each namespace has its own files under /proc/PID/net, which unlike ns/net anybody may look at. */
ino_t process_netns(pid_t pid)
{
	struct stat file;

	return stat(process_path(pid, "net/dev"), &file) ? 0 : file.st_ino;
}

bool process_has_preload(pid_t pid)
{
	return process_line(pid, "maps", "/" PRELOAD_FILE);
}

/* Alpine's name for it, and Debian's. */
bool process_uses_musl(pid_t pid)
{
	return process_line(pid, "maps", "/ld-musl-") ||
	       process_line(pid, "maps", "-linux-musl/libc.so");
}

bool process_has_seccomp(pid_t pid)
{
	return has_prefix(process_field(pid, "status", "Seccomp:"), "\t2");
}

static struct descriptor read_descriptor(int folder, const char *path)
{
	char target[LINK_BYTES] = "";
	ino_t socket = 0;

	if (readlinkat(folder, path, target, sizeof(target) - 1) > 0 &&
	    has_prefix(target, SOCKET_LINK))
		socket = strtoul(target + strlen(SOCKET_LINK), NULL, 10);
	return (struct descriptor){(int)strtol(basename(path), NULL, 10),
				   kept(allocated(strdup(target))), socket, NULL};
}

struct descriptor process_descriptor(pid_t pid, int number)
{
	return read_descriptor(AT_FDCWD, formatted("/proc/%d/fd/%d", pid, number));
}

int process_descriptors(pid_t pid, descriptor_list *found)
{
	DIR *folder = opendir(process_path(pid, "fd"));
	int error = 0;

	*found = (descriptor_list){0};
	if (!folder)
		return -errno;
	for (struct dirent *entry; !error && (entry = readdir(folder));) {
		struct descriptor each = read_descriptor(dirfd(folder), entry->d_name);

		/* The folder may be open to us although its links are not. */
		if (each.target[0])
			APPEND(*found, each);
		else if (errno == EACCES)
			error = -EACCES;
	}
	closedir(folder);
	return error;
}

/* By now a descriptor's number may name a device, which O_PATH does not disturb. */
int open_if(const char *path, mode_t type, int flags)
{
	CLOSED int place = open(path, O_PATH | O_CLOEXEC);
	struct stat file;

	if (fstat(place, &file) || (file.st_mode & S_IFMT) != type)
		return -1;
	return open(formatted("/proc/self/fd/%d", place), flags | O_CLOEXEC | O_NONBLOCK);
}
