/* Which process holds each socket, and what would keep its program off lanes. */
#include "base/text.h"
#include "command/devices.h"
#include "command/program.h"
#include "command/survey.h"

struct holders {
	ino_t socket;
	struct program *oldest, *youngest;
};

static struct index sockets = {compare_uint64, sizeof(struct holders), NULL};

size_t programs_read(void)
{
	process_list all = list_processes();
	size_t unseen = processes_are_hidden();

	entries_each(process, all) {
		struct program *program = zeroed(1, sizeof(*program));
		RELEASED size_t mark = memory_mark();
		descriptor_list descriptors;
		int error = process_descriptors(process->pid, &descriptors);

		unseen += error && error != -ENOENT;
		program->pid = process->pid;
		entries_each(each, descriptors) {
			struct holders first = {each->socket, program, NULL};

			program->has_io_uring |= strcmp(each->target, "anon_inode:[io_uring]") == 0;
			if (each->socket)
				((struct holders *)index_add(&sockets, &first))->youngest = program;
		}
	}
	return unseen;
}

static void add_obstacle(struct program *program, const char *name, const char *text,
			 const char *remedy)
{
	APPEND(program->obstacles, ((struct program_obstacle){name, text, remedy}));
	program->is_barred |= !remedy;
}

static void find_obstacles(struct program *program)
{
	static const char *const names[] = {
		[OBSTACLE_STATIC] = "static", [OBSTACLE_32_BIT] = "32-bit", [OBSTACLE_GO] = "go"};
	struct obstacle found = running_obstacle(program->pid);

	if (found.kind == OBSTACLE_GO_UNASKED)
		add_obstacle(program, "go", "is a Go program",
			     "start it with `rspreload run --go`");
	else if (found.kind == OBSTACLE_PRIVILEGE)
		add_obstacle(program, "privileged", found.text,
			     "name the library in /etc/ld.so.preload");
	else if (found.kind)
		add_obstacle(program, names[found.kind], found.text, NULL);
	else if (process_uses_musl(program->pid))
		add_obstacle(program, "musl", "uses musl",
			     "set LD_PRELOAD, with " MUSL_LIBRARY " beside the library");
	if (program->has_io_uring)
		add_obstacle(
			program, "io-uring", "uses io_uring",
			"sockets that it serves that way stay on TCP, so choose epoll if it can");
	if (process_has_seccomp(program->pid))
		add_obstacle(program, "sandbox", "has a seccomp filter",
			     "if `rspreload doctor` then finds a call refused, " DROP_IN);
}

/* The kernel cuts the name short, and servers overwrite their arguments. */
static const char *name_of(pid_t pid)
{
	const char *file = basename(process_link(pid, "exe"));
	char text[PROCESS_NAME_BYTES + 1];
	int length = (int)strlen(text_file_read(process_path(pid, "comm"), text, sizeof(text)));
	const char *name = formatted("%.*s", MAX(length - 1, 0), text);

	return length == PROCESS_NAME_BYTES && has_prefix(file, name) ? file : name;
}

const struct program *socket_holder(uint32_t inode, bool youngest)
{
	const struct holders *holders = index_find(&sockets, &(uint64_t){inode});
	struct program *program = !holders ? NULL : youngest ? holders->youngest : holders->oldest;

	if (program && !program->name) {
		program->name = name_of(program->pid);
		program->has_preload = process_has_preload(program->pid);
		find_obstacles(program);
	}
	return program;
}
