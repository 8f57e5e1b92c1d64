/* The forms in which `rspreload status` prints. */
#pragma once

#include "command/process_tree.h"

/* A process, or a service under the name of its first process. */
struct entry {
	const struct process *process;
	const struct table_totals *so_far;
	struct table_totals open; /* without bytes */
	size_t members;
};

struct entries {
	struct entry *items;
	size_t count;
};

struct listing {
	struct entries processes, services;
	size_t unseen;	  /* processes that we may not look into */
	bool is_detailed; /* the table shows every rule */
	uint16_t port;	  /* if not 0, connections without it are not listed */
};

#define entries_each(each, entries)                                                                \
	for (const struct entry *(each) = (entries).items;                                         \
	     (each) < (entries).items + (entries).count; (each)++)

typedef void report_fn(const struct listing *listing);

report_fn report_table, report_json, report_prometheus;

/* A comma and a JSON member, whose value is a string, or null for NULL. */
void print_member(const char *name, const char *text);
