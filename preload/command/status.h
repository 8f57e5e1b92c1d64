/* What `rspreload status` has chosen to show, and the forms in which it prints. */
#pragma once

#include "command/rules.h"

/* A process, or a service under the name of its first process. */
struct entry {
	const struct process *process;
	const struct table_totals *so_far;
	struct table_totals open; /* without bytes */
	size_t members;
};

typedef ARRAY_OF(struct entry) entry_list;

struct listing {
	entry_list processes, services;
	size_t unseen;	  /* processes that we may not look into */
	bool is_detailed; /* the table shows every rule */
	uint16_t port;	  /* if not 0, connections without it are not listed */
};

void status_print_table(const struct listing *listing);
void status_print_json(const struct listing *listing);
void status_print_metrics(const struct listing *listing);
