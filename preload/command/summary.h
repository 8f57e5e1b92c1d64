/* Gathers the status tables that processes announce (status/announce.h), and adds them up. */
#pragma once

#include <stdio.h>

#include "core/status/announce.h"
#include "core/status/format.h"

struct summary {
	int socket;
	char ticket[SUMMARY_TICKET_BYTES + 1];
	struct announced *tables; /* of processes that may still be running */
	size_t count, sweep_at;
	struct table_totals ended;
	size_t missed;
};

/* Starts listening, and sets the variable for our children. False with errno. */
bool summary_open(struct summary *summary);

/* Takes what has arrived, without waiting. */
void summary_collect(struct summary *summary);

void summary_finish(struct summary *summary, FILE *to);
