#include "command/rules.h"

#include <grp.h>

struct rules *read_rules(struct rules_reader *reader, const char *path)
{
	return allocated(path ? rules_read_file(reader, path) : rules_read_usual(reader));
}

void print_problem(struct rules_reader *reader, const struct rule_problem *problem)
{
	(void)reader;
	say(stderr, "%s:%u: %s: %s", problem->source, problem->line,
	    problem->is_error ? "error" : "warning", problem->cause);
	say(stderr, "    hint: %s", problem->hint);
}

void ignore_problem(struct rules_reader *reader, const struct rule_problem *problem)
{
	(void)reader, (void)problem;
}

const char *closed_to_others(const struct rules *rules)
{
	char folder[] = SETTINGS_DIR, *slash;
	struct bundle_entry entry;
	struct stat file;

	if (rules && bundle_find(&rules->bundle, rules->source, &entry) && !entry.head.error &&
	    !(entry.head.mode & S_IROTH))
		return formatted("other users cannot read %s", rules->source);
	if (rules && strcmp(rules->source, BUILT_IN_SOURCE) != 0 && !strstr(rules->source, folder))
		return NULL;
	for (; (slash = strrchr(folder, '/')); *slash = '\0')
		if (!stat(folder, &file) && !(file.st_mode & S_IXOTH))
			return formatted("other users cannot enter %s", folder);
	return NULL;
}

void make_settings_dir(void)
{
	const char *path = SETTINGS_DIR "/";
	mode_t mask = umask(S_IWGRP | S_IWOTH);

	for (const char *slash = path; (slash = strchr(slash + 1, '/'));)
		mkdir(formatted("%.*s", (int)(slash - path), path), ACCESSPERMS);
	umask(mask);
}

struct rules *process_rules_shown(const struct process *process, struct rules_reader *reader)
{
	reader->only_shows = true;
	reader->files = (struct files){.instead = &process->rules};
	return process->rules.size ? allocated(rules_read_again(reader)) : NULL;
}

struct shown_rules process_rules_in_brief(const struct process *process)
{
	static struct rules *last;
	static bool are_bad;

	if (!last || !bundle_equals(&last->bundle, &process->rules)) {
		struct rules_reader reader = {.report = ignore_problem};

		rules_free(last);
		last = process_rules_shown(process, &reader);
		are_bad = reader.errors;
	}
	return (struct shown_rules){last, are_bad};
}

/* Rules name a program by how it was started. Servers then write a title over that. */
const char *process_program_name(pid_t pid)
{
	char *title = process_line(pid, "cmdline", "");

	return title ? basename(strsep(&title, " :")) : "?";
}

/* For a process that shows no bundle: its settings, as far as /proc has them. */
static struct bundle guess_settings(pid_t pid)
{
	const char *directory = process_link(pid, "cwd");
	const char *const settings[][2] = {
		{PROGRAM_ENTRY, process_program_name(pid)},
		{SETTINGS_ENTRY, SETTINGS_DIR},
		{DIRECTORY_ENTRY, directory[0] ? directory : NULL},
		{"=" RULES_VARIABLE, process_variable(pid, RULES_VARIABLE)},
		{"=" CONFIG_VARIABLE, process_variable(pid, CONFIG_VARIABLE)},
	};
	struct files files = {0};

	for (size_t i = 0; i < ARRAY_SIZE(settings); i++)
		if (!files_note(&files, settings[i][0], settings[i][1]))
			allocated(NULL);
	return files.seen;
}

/* A descriptor for the root under which it started, or -1 if that is ours. */
static int open_first_root(pid_t pid)
{
	const char *root = process_link(pid, "root");

	if (!root[0] || !has_prefix(process_link(pid, "exe"), root))
		return -1;
	return open(process_path(pid, "root"), O_PATH | O_DIRECTORY | O_CLOEXEC);
}

struct identity {
	id_list users, groups, more_groups;
};

static struct identity identity_of(pid_t pid)
{
	return (struct identity){process_ids(pid, "Uid:"), process_ids(pid, "Gid:"),
				 process_ids(pid, "Groups:")};
}

/* Takes the real ids: a set-uid program's own rights are not those of whoever runs it. */
static bool become(struct identity identity)
{
	errno = ESRCH;
	return identity.users.count && identity.groups.count && !seteuid(0) &&
	       !setgroups(identity.more_groups.count, identity.more_groups.items) &&
	       !setegid(identity.groups.items[0]) && !seteuid(identity.users.items[0]);
}

struct rules *process_rules_on_disk(const struct process *process, struct rules_reader *reader)
{
	struct identity ours = identity_of(getpid()), theirs = identity_of(process->pid);
	struct bundle settings =
		process->rules.size ? process->rules : guess_settings(process->pid);
	CLOSED int root = open_first_root(process->pid);
	/* Only root changes: anybody else can see into none but their own processes. */
	bool changes = !getuid() && (!theirs.users.count || theirs.users.items[0]);

	reader->only_shows = true;
	reader->files =
		(struct files){.earlier = &settings,
			       .root = root < 0 ? NULL : formatted("/proc/self/fd/%d", root)};
	struct rules *rules =
		!changes || become(theirs) ? allocated(rules_read_again(reader)) : NULL;
	int error = errno;
	if (changes && !become(ours) && geteuid())
		fail("cannot become root again: %s", strerror(errno));
	errno = error;
	return rules;
}
