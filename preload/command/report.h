/* The forms in which `rspreload status` prints. */
#pragma once

#include "command/process.h"

struct listing {
	struct process *processes;
	size_t count;
	size_t unseen;	  /* processes that we may not look into */
	bool is_detailed; /* the table shows every rule */
};

typedef void report_fn(const struct listing *listing);

report_fn report_table, report_json, report_prometheus;

/* A comma and a JSON member, whose value is a string, or null for NULL. */
void print_member(const char *name, const char *text);
