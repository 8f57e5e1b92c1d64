#include "command/process_rules.h"

#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <limits.h>
#include <string.h>
#include <unistd.h>

#include "command/command.h"

void ignore_problem(struct rules_reader *reader, const struct rule_problem *problem)
{
	(void)reader, (void)problem;
}

struct rules *process_rules_shown(const struct process *process, struct rules_reader *reader)
{
	if (!process->rules.bundle.size)
		return NULL;
	reader->only_shows = true;
	reader->files = (struct files){.instead = &process->rules.bundle};
	return allocated(rules_read_again(reader));
}

struct shown_rules process_rules_in_brief(const struct process *process)
{
	static struct bundle last;
	static struct rules *rules;
	static bool are_bad;
	const struct bundle *bundle = &process->rules.bundle;

	if (!bundle->size)
		return (struct shown_rules){0};
	if (!bundle_equals(&last, bundle)) {
		struct rules_reader reader = {.report = ignore_problem};

		rules_free(rules);
		rules = process_rules_shown(process, &reader);
		are_bad = reader.errors;
		last = (struct bundle){allocated(realloc(last.bytes, bundle->size)), bundle->size};
		memcpy(last.bytes, bundle->bytes, bundle->size);
	}
	return (struct shown_rules){rules, are_bad};
}

/* Rules name a program by how it was started. Servers then write a title over that. */
char *process_program_name(pid_t pid)
{
	FREED char *title = process_field(pid, "cmdline", "");

	return formatted("%s", title ? basename(strsep(&(char *){title}, " :")) : "?");
}

static void note_and_free(struct files *files, const char *name, char *value)
{
	if (!files_note(files, name, value))
		allocated(NULL);
	free(value);
}

/* For a process that shows no bundle: its settings, as far as /proc has them. */
static struct bundle guess_settings(pid_t pid)
{
	struct files files = {0};

	note_and_free(&files, PROGRAM_ENTRY, process_program_name(pid));
	note_and_free(&files, SETTINGS_ENTRY, formatted(SETTINGS_DIR));
	note_and_free(&files, DIRECTORY_ENTRY, process_link(pid, "cwd"));
	note_and_free(&files, "=" RULES_VARIABLE, process_variable(pid, RULES_VARIABLE));
	note_and_free(&files, "=" CONFIG_VARIABLE, process_variable(pid, CONFIG_VARIABLE));
	return files.seen;
}

/* A descriptor for the root under which it started, or -1 if that is ours. */
static int open_first_root(pid_t pid)
{
	FREED char *root = process_link(pid, "root"), *program = process_link(pid, "exe");

	if (!root || !program || strncmp(program, root, strlen(root)) != 0)
		return -1;
	return open(process_path(pid, "root"), O_PATH | O_DIRECTORY | O_CLOEXEC);
}

struct identity {
	uid_t user;
	gid_t group, groups[NGROUPS_MAX];
	int group_count;
};

/* Its real user and group: a set-uid program's own rights are not those of whoever runs it. */
static bool read_identity(pid_t pid, struct identity *identity)
{
	identity->group_count = process_ids(pid, "Groups:", identity->groups, NGROUPS_MAX);
	errno = ESRCH;
	return identity->group_count >= 0 && process_ids(pid, "Uid:", &identity->user, 1) == 1 &&
	       process_ids(pid, "Gid:", &identity->group, 1) == 1;
}

/* Only root changes: anybody else can see into none but their own processes. */
static bool become(const struct identity *identity)
{
	return getuid() ||
	       (!seteuid(0) && !setgroups((size_t)identity->group_count, identity->groups) &&
		!setegid(identity->group) && !seteuid(identity->user));
}

struct rules *process_rules_on_disk(const struct process *process, struct rules_reader *reader)
{
	static struct identity ours, theirs;
	struct rules *rules = NULL;

	if (!read_identity(getpid(), &ours) || !read_identity(process->pid, &theirs))
		return NULL;
	bool is_shown = process->rules.bundle.size;
	bool changes = ours.user != theirs.user;
	struct bundle guessed = is_shown ? (struct bundle){0} : guess_settings(process->pid);
	int root = open_first_root(process->pid);
	FREED char *prefix = root < 0 ? NULL : formatted("/proc/self/fd/%d", root);

	reader->only_shows = true;
	reader->files = (struct files){.earlier = is_shown ? &process->rules.bundle : &guessed,
				       .root = prefix};
	if (!changes || become(&theirs))
		rules = allocated(rules_read_again(reader));
	int error = errno;
	if (changes && !become(&ours) && geteuid()) {
		complain("cannot become root again: %s", strerror(errno));
		exit(EXIT_FAILURE);
	}
	if (root >= 0)
		close(root);
	bundle_free(&guessed);
	errno = error;
	return rules;
}
