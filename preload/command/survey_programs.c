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
		descriptor_list descriptors = {0};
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

static void add_obstacle(struct program *program, struct program_obstacle obstacle)
{
	APPEND(program->obstacles, obstacle);
	program->is_barred |= !obstacle.remedy;
}

static void find_obstacles(struct program *program)
{
	static const struct program_obstacle in_file[] = {
		[OBSTACLE_STATIC] = {.name = "static"},
		[OBSTACLE_32_BIT] = {.name = "32-bit"},
		[OBSTACLE_PRIVILEGE] = {"privileged", NULL,
					"name the library in /etc/ld.so.preload"},
		[OBSTACLE_MUSL] = {"musl", "uses musl",
				   "set LD_PRELOAD, with " MUSL_LIBRARY " beside the library"},
		[OBSTACLE_GO] = {.name = "go"},
		[OBSTACLE_GO_UNASKED] = {"go", "is a Go program",
					 "start it with `rspreload run --go`"},
	};
	struct obstacle found = running_obstacle(program->pid);

	if (!found.kind && process_uses_musl(program->pid))
		found.kind = OBSTACLE_MUSL;
	struct program_obstacle known = in_file[found.kind];
	if (found.kind)
		add_obstacle(program, (struct program_obstacle){
					      known.name, known.text ?: found.text, known.remedy});
	if (program->has_io_uring)
		add_obstacle(program,
			     (struct program_obstacle){"io-uring", "uses io_uring",
						       "sockets that it serves that way stay on "
						       "TCP, so choose epoll if it can"});
	if (process_has_seccomp(program->pid))
		add_obstacle(program,
			     (struct program_obstacle){
				     "sandbox", "has a seccomp filter",
				     "if `rspreload doctor` then finds a call refused, " DROP_IN});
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
