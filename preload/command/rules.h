/* The rules as the command reads them: from here, and as another process has or would get them. */
#pragma once

#include "command/process.h"

/* Reads `path`, or with NULL what a program would. */
struct rules *read_rules(struct rules_reader *reader, const char *path);

/* Two of a reader's ways to report. */
void print_problem(struct rules_reader *reader, const struct rule_problem *problem);
void ignore_problem(struct rules_reader *reader, const struct rule_problem *problem);

/* What keeps other users from these rules, or with NULL from the settings' folder; or NULL. */
const char *closed_to_others(const struct rules *rules);
#define OPEN_TO_OTHERS                                                                             \
	"make the file readable with `chmod o+r`, and its folders open with `chmod o+x`"

/* Open to all, whatever the umask, because every program looks there. */
void make_settings_dir(void);

/* Those in force, or NULL if the process does not show them. */
struct rules *process_rules_shown(const struct process *process, struct rules_reader *reader);

struct shown_rules {
	const struct rules *rules;
	bool are_bad; /* they have an error, and so match nothing */
};

/* The same in silence. They last until the next call, and a worker's cost no second reading. */
struct shown_rules process_rules_in_brief(const struct process *process);

/*
 * Reads its rules and keys anew. A process chooses their paths itself, so they are read with its
 * rights and not with ours. NULL with errno if we cannot act for it.
 */
struct rules *process_rules_on_disk(const struct process *process, struct rules_reader *reader);

/* The name by which rules know it, as far as /proc has that. */
const char *process_program_name(pid_t pid);
