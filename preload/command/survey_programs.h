/* Which process holds each socket, and what would keep its program off lanes. */
#pragma once

#include "command/process.h"

#define MOST_OBSTACLES 6

struct obstacle {
	const char *name;   /* fixed, for machines */
	const char *text;   /* follows the program's name */
	const char *remedy; /* NULL if there is none, and so no lane */
};

struct program {
	pid_t pid;
	char *name; /* NULL until it has been examined */
	bool has_preload, has_io_uring, sees_no_devices;
	size_t obstacle_count;
	struct obstacle obstacles[MOST_OBSTACLES];
};

struct programs {
	struct program *list; /* of those that hold a socket, oldest first */
	size_t count;
	struct holding *holdings; /* sorted by inode */
	size_t holding_count;
	size_t unseen; /* processes that we may not look into */
};

void programs_read(struct programs *programs);
void programs_release(struct programs *programs);

/* The oldest or the youngest holder of a socket, examined; or NULL. */
const struct program *programs_holder(struct programs *programs, uint32_t inode, bool youngest);

/* Whether it has an obstacle without a remedy. */
bool program_is_barred(const struct program *program);
