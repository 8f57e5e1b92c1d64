/* The rules of another process: those that it has, and those that it would get from a reload. */
#pragma once

#include "command/process.h"
#include "core/rules/reader.h"

/*
 * Those in force, or NULL if the process does not show them. The caller gives the reader its
 * `report`.
 */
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

/* The name by which rules know it, as far as /proc has that. From malloc(). */
char *process_program_name(pid_t pid);

/* A rules_reader's `report` that says nothing. */
void ignore_problem(struct rules_reader *reader, const struct rule_problem *problem);
