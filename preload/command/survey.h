/* What `rspreload survey` has found. */
#pragma once

#include "command/watch.h"

struct program_obstacle {
	const char *name;   /* fixed, for machines */
	const char *text;   /* follows the program's name */
	const char *remedy; /* NULL if there is none, and so no lane */
};

/* A process that holds a socket. */
struct program {
	pid_t pid;
	const char *name; /* NULL until it has been examined */
	bool has_preload, has_io_uring, is_barred;
	ARRAY_OF(struct program_obstacle) obstacles;
};

/* Finds the holders of all sockets. Returns how many processes it may not look into. */
size_t programs_read(void);

/* The oldest or the youngest holder of a socket, examined; or NULL. */
const struct program *socket_holder(uint32_t inode, bool youngest);

/* In the order of the report. */
enum outlook {
	OUTLOOK_GAIN,
	OUTLOOK_LITTLE,
	OUTLOOK_PRELOADED,
	OUTLOOK_BARRED,
	OUTLOOK_CLIENTS_BARRED,
	OUTLOOK_TCP_RULE,
	OUTLOOK_ELSEWHERE,
	OUTLOOK_SHORT,
	OUTLOOK_NOT_BUSY,
	OUTLOOK_IDLE,
};

/* A service, and what lanes would do for it. */
struct prospect {
	struct service service;
	const struct program *program; /* or NULL */
	ARRAY_OF(struct program) clients;
	struct prospect *merged_into; /* the same program's other listener on this port */
	bool is_seen_from_server;     /* its connections are counted under their server too */
	uint64_t barred_gain;	      /* of connections whose clients can have no lane */

	enum outlook outlook;
	uint64_t gain;	      /* what is left once places and obstacles are considered */
	const char *rule;     /* the one that matches today, as FILE:LINE: TEXT; or NULL */
	const char *new_rule; /* the one to offer, or NULL */
};

typedef ARRAY_OF(struct prospect) prospect_list;

extern struct survey {
	struct watch watch;
	prospect_list ranking;
	size_t unseen_networks, unseen_processes;
} survey;

void survey_print_text(void);
void survey_print_json(void);
