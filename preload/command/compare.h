/* What `rspreload compare` has measured. */
#pragma once

#include "command/process.h"

/* Each has a round with lanes off and one with lanes on. */
#define PAIRS 12

enum side {
	SIDE_OFF,
	SIDE_ON,
	SIDES,
};

/* Running totals, or what they grew by in a round. Times are in nanoseconds. */
struct reading {
	uint64_t time, bytes, lane_bytes, cpu, host_cpu, connections;
};

static inline double lane_share(const struct reading *round)
{
	return round->bytes ? (double)round->lane_bytes / (double)round->bytes : 0;
}

struct comparison {
	pid_t pid;
	char name[PROCESS_NAME_BYTES];
	size_t processes;
	struct reading rounds[PAIRS][SIDES];
	size_t pairs;			 /* that are complete */
	double bytes_per_request;	 /* 0 if the traffic shows no requests */
	uint64_t reasons[TABLE_REASONS]; /* bytes of the connections on TCP while lanes were on */
};

/* These return whether there is a verdict. */
bool compare_print_text(const struct comparison *comparison);
bool compare_print_json(const struct comparison *comparison);
