/* Another process's status table. That process may have written anything in it. */
#pragma once

#include "command/proc.h"
#include "core/status/format.h"

/* The state of a slot that the command adds, for a socket that the status table lacks. */
#define SLOT_UNLISTED UINT8_MAX

struct table_view {
	struct table_header header;
	struct table_totals totals;	   /* of closed and open connections */
	ARRAY_OF(struct table_slot) slots; /* the open ones */
};

/* Opens the memfd `name` among a process's descriptors, or gives -1. */
int memfd_open(pid_t pid, descriptor_list descriptors, const char *name, int flags);

/* A descriptor, -ENODATA if it has no status table, or another negative error number. */
int table_open(pid_t pid, int flags);
int table_open_among(pid_t pid, descriptor_list descriptors, int flags);

/* 0, -EPROTO for another version's status table, or -ENODATA for any other file. */
int table_check(int fd);

/* With a negative descriptor these give an empty one. */
struct table_header table_header(int fd);
struct table_view table_read(int fd);

/* Two commands take turns at a status table, until the descriptor is closed or unlocked. */
void table_lock(int fd);

/* How long a process is given to read a notice. */
#define ANSWER_LIMIT SECOND

/* Adds to the count of notices. Returns the sum if a thread was woken to read it, and else 0. */
uint32_t table_notify(pid_t pid, int fd, uint32_t count);
void table_await(pid_t pid, int fd, uint32_t notice, uint64_t deadline);

const char *path_name(unsigned path);
