/* The parts of `rspreload compare`. */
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

extern struct comparison {
	pid_t pid;
	const char *name;
	size_t processes;
	struct reading rounds[PAIRS][SIDES];
	size_t pairs;			 /* 0 if the service had no traffic */
	double bytes_per_request;	 /* 0 if the traffic shows no requests */
	uint64_t reasons[TABLE_REASONS]; /* bytes of the connections on TCP while lanes were on */
} comparison;

/* compare_report.c. Returns whether there is a verdict. */
bool comparison_print(bool as_json);

/* compare_service.c. The last two say what is wrong, and then return false. */
void service_take(pid_t root);
/* It also fails if somebody else has given an order meanwhile, which then stands. */
bool service_switch(enum side side);
bool service_give_back(void);

/* A running total, with all threads and with the children that have ended. */
uint64_t service_cpu(void);
