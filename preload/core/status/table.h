/*
 * The status table shows a process's connections to `rspreload status`, with no daemon and no work
 * on a lane beyond two plain stores. Call it inside a guard; it does not use malloc().
 */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#include "base/address.h"
#include "base/check.h"
#include "core/status/reason.h"
#include "transport/fabric.h"
#include "transport/lane.h"

enum path {
	PATH_TCP,
	PATH_SHM,
	PATH_VERBS,
	PATH_COUNT,
};

static inline enum path path_of_lane(const struct lane *lane)
{
	return lane->ops->transport == LANE_SHM ? PATH_SHM : PATH_VERBS;
}

/* The owner writes these with relaxed atomics: a reader needs no field to agree with another. */
struct record {
	_Atomic uint64_t tcp_sent, tcp_received;
	_Atomic uint64_t lane_sent, lane_received;
	_Atomic uint8_t path;	      /* enum path: where it is now */
	_Atomic uint8_t lane_path;    /* enum path: where the lane bytes went */
	_Atomic uint8_t reason;	      /* enum reason */
	_Atomic uint8_t option;	      /* enum tcp_only_option */
	_Atomic struct fabric fabric; /* while `path` is verbs */
};

/*
 * A zeroed record for the connection on `fd`; `local` may be NULL while it is not known. Never
 * NULL: without room, it is a scratch record that nobody reads. The pointer stays good in a forked
 * child, where it names the child's own copy.
 */
struct record *status_open(int fd, const struct address *local, const struct address *peer);

/* The process listens, so it and the children that it forks are shown even with no connection. */
void status_note_listener(void);

/* Adds the record to the process's totals and frees it. */
void status_close(struct record *record);

/* Before exec, or at exit: the parent and `rspreload run --summary` get what they still lack. */
void status_report(void);
void status_report_exit(void);

/* If `fd` is one of the status table's descriptors, frees that number. Not after vfork(). */
void status_vacate(int fd);

/*
 * The program is about to install a seccomp filter. From now on the status table calls only mmap()
 * and munmap(), so forked children and records past the present room are not shown.
 */
void status_restrict(void);

/* The rest is for core/control.c. */

struct stamped_rules;

/* The count of the command's notices. Its store and load also carry the header that it lies in. */
extern const _Atomic uint32_t *_Atomic status_notices;

/* Whether the command can find the status table. */
bool status_is_published(void);

void status_note_read(uint32_t notices);

/* Calls `use` with the file, if there is one, under the lock that keeps its number. */
void status_use_file(void (*use)(int fd));

/* The pipe through which the command wakes our thread: its reading end, or -1. */
int status_wake_pipe(void);
void status_open_wake_pipe(void);
void status_close_wake_pipe(void);

/* `rules` must stay as they are. It makes no system call while the status table is not published.
 */
void status_show_rules(const struct stamped_rules *rules);

/* False if the command has sent none that are not yet shown. The caller releases the copy. */
MUST_CHECK bool status_take_new_rules(struct stamped_rules *copy);
