#include "command/survey_programs.h"

#include <dirent.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"
#include "command/command.h"
#include "command/doctor.h"
#include "command/process_list.h"
#include "command/program.h"

#define SOCKET_LINK "socket:["
#define IO_URING_LINK "anon_inode:[io_uring]"
#define DROP_IN "add the systemd drop-in, " DROP_IN_PATH

struct holding {
	uint32_t inode, program;
};

static void read_descriptors(struct programs *programs, pid_t pid)
{
	DIR *descriptors = opendir(process_path(pid, "fd"));
	struct program program = {.pid = pid};
	size_t before = programs->holding_count;
	bool is_refused = !descriptors && errno != ENOENT;

	for (struct dirent *entry; descriptors && !is_refused && (entry = readdir(descriptors));) {
		char link[sizeof(IO_URING_LINK) + 1] = "";

		if (readlinkat(dirfd(descriptors), entry->d_name, link, sizeof(link) - 1) < 0)
			is_refused = errno == EACCES;
		program.has_io_uring |= strcmp(link, IO_URING_LINK) == 0;
		if (strncmp(link, SOCKET_LINK, strlen(SOCKET_LINK)) != 0)
			continue;
		struct holding holding = {(uint32_t)strtoul(link + strlen(SOCKET_LINK), NULL, 10),
					  (uint32_t)programs->count};
		APPEND(programs->holdings, programs->holding_count, holding);
	}
	if (descriptors)
		closedir(descriptors);
	if (programs->holding_count > before)
		APPEND(programs->list, programs->count, program);
	programs->unseen += is_refused;
}

static int compare_inodes(const void *a, const void *b)
{
	return ORDER(((const struct holding *)a)->inode, ((const struct holding *)b)->inode);
}

static int compare_holdings(const void *first, const void *second)
{
	const struct holding *a = first, *b = second;

	return compare_inodes(a, b) ?: ORDER(a->program, b->program);
}

void programs_read(struct programs *programs)
{
	struct process_list all = process_list_read();

	/* /proc can be mounted so that it hides other users' processes, and then init too. */
	programs->unseen = !process_list_one(&(struct listed_process){0}, 1);
	for (size_t i = 0; i < all.count; i++)
		read_descriptors(programs, all.items[i].pid);
	free(all.items);
	SORT(programs->holdings, programs->holding_count, compare_holdings);
}

void programs_release(struct programs *programs)
{
	for (size_t i = 0; i < programs->count; i++)
		free(programs->list[i].name);
	free(programs->list);
	free(programs->holdings);
}

static void add_obstacle(struct program *program, const char *name, const char *text,
			 const char *remedy)
{
	program->obstacles[program->obstacle_count++] = (struct obstacle){name, text, remedy};
}

static void examine_file(struct program *program)
{
	const char *obstacle = running_program_obstacle(program->pid);

	if (obstacle && strcmp(obstacle, GO_UNASKED) == 0)
		add_obstacle(program, "go", "is a Go program",
			     "start it with `rspreload run --go`");
	else if (obstacle && strstr(obstacle, "Go program"))
		add_obstacle(program, "go", obstacle, NULL);
	else if (obstacle && strstr(obstacle, "LD_PRELOAD"))
		add_obstacle(program, "privileged", obstacle,
			     "name the library in /etc/ld.so.preload");
	else if (obstacle)
		add_obstacle(program, strcmp(obstacle, OTHER_CLASS) == 0 ? "32-bit" : "static",
			     obstacle, NULL);
	else if (process_file_has(program->pid, "maps", "/ld-musl-") ||
		 process_file_has(program->pid, "maps", "-linux-musl/libc.so"))
		add_obstacle(program, "musl", "uses musl",
			     "set LD_PRELOAD, with librspreload-musl.so beside the library");
}

static void examine_surroundings(struct program *program)
{
	pid_t pid = program->pid;

	if (program->has_io_uring)
		add_obstacle(
			program, "io-uring", "uses io_uring",
			"sockets that it serves that way stay on TCP, so choose epoll if it can");
	if (process_file_has(pid, "status", "Seccomp:\t2"))
		add_obstacle(program, "sandbox", "has a seccomp filter",
			     "if `rspreload doctor` then finds a call refused, " DROP_IN);
	program->sees_no_devices = access(process_path(pid, "root" DEVICE_DIR "/rdma_cm"), F_OK);
}

/* The kernel cuts the name short, and servers overwrite their arguments. */
static char *name_of(pid_t pid)
{
	FREED char *file = process_link(pid, "exe");
	char name[PROCESS_NAME_BYTES + 1];
	size_t length = strlen(text_file_read(process_path(pid, "comm"), name, sizeof(name)));

	name[length ? length - 1 : 0] = '\0';
	if (strlen(name) < PROCESS_NAME_BYTES - 1 || !file ||
	    strncmp(basename(file), name, strlen(name)) != 0)
		return formatted("%s", name);
	return formatted("%s", basename(file));
}

const struct program *programs_holder(struct programs *programs, uint32_t inode, bool youngest)
{
	const struct holding key = {.inode = inode}, *all = programs->holdings;
	const struct holding *found = SEARCH(&key, all, programs->holding_count, compare_inodes);

	if (!found)
		return NULL;
	while (!youngest && found > all && found[-1].inode == inode)
		found--;
	while (youngest && found + 1 < all + programs->holding_count && found[1].inode == inode)
		found++;
	struct program *program = &programs->list[found->program];
	if (!program->name) {
		program->name = name_of(program->pid);
		program->has_preload = process_has_preload(program->pid);
		examine_file(program);
		examine_surroundings(program);
	}
	return program;
}

bool program_is_barred(const struct program *program)
{
	return program && program->obstacle_count && !program->obstacles[0].remedy;
}
