#include "command/process_list.h"

#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <string.h>
#include <unistd.h>

#include "command/command.h"
#include "command/process.h"

/* The fields of /proc/PID/stat, as proc(5) numbers them, and some of its flags. */
enum {
	FIELD_STATE = 3,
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

bool process_list_one(struct listed_process *process, pid_t pid)
{
	unsigned long long fields[FIELD_STACK + 1] = {0};
	char text[LINE_MAX] = "";
	FILE *file = process_file(pid, "stat");

	if (!file)
		return false;
	/* The name before the fields may hold any character. */
	char *rest = fread(text, 1, sizeof(text) - 1, file) ? strrchr(text, ')') : NULL;
	fclose(file);
	if (!rest || strlen(rest) < strlen(") Z "))
		return false;
	bool has_ended = rest[2] == 'Z';
	rest += strlen(") Z ");
	for (int field = FIELD_STATE + 1; field <= FIELD_STACK; field++)
		fields[field] = strtoull(rest, &rest, 10);
	has_ended |= fields[FIELD_FLAGS] & PF_EXITING;
	*process = (struct listed_process){pid,
					   (pid_t)fields[FIELD_PARENT],
					   (pid_t)fields[FIELD_SESSION],
					   fields[FIELD_FLAGS] & PF_FORKNOEXEC,
					   fields[FIELD_STACK],
					   fields[FIELD_START],
					   fields[FIELD_CHILDREN_USER] +
						   fields[FIELD_CHILDREN_SYSTEM]};
	return !(fields[FIELD_FLAGS] & PF_KTHREAD) && !(has_ended && fields[FIELD_THREADS] <= 1);
}

static int compare_ages(const void *first, const void *second)
{
	const struct listed_process *a = first, *b = second;

	return a->start != b->start ? (a->start > b->start) - (a->start < b->start)
				    : a->pid - b->pid;
}

struct process_list process_list_read(void)
{
	struct process_list list = {0};
	struct listed_process process;
	DIR *proc = opendir("/proc");

	if (!proc) {
		complain("cannot read /proc: %s", strerror(errno));
		exit(EXIT_FAILURE);
	}
	for (struct dirent *entry; (entry = readdir(proc));) {
		uint64_t pid;

		if (!word_number(entry->d_name, INT_MAX, &pid) || (pid_t)pid == getpid() ||
		    !process_list_one(&process, (pid_t)pid))
			continue;
		list.items = with_room(list.items, list.count, sizeof(process));
		list.items[list.count++] = process;
	}
	closedir(proc);
	if (list.count)
		qsort(list.items, list.count, sizeof(process), compare_ages);
	return list;
}
