/*
 * The status table as the command reads it: a memfd that holds a header and then slots. The command
 * finds it under /proc/PID/fd, so the kernel decides who may look. Past the last possible slot lies
 * room for two bundles of rules. The file is sparse.
 */
#pragma once

#include "core/status/table.h"

#define TABLE_NAME "rspreload-ledger"
#define WORKERS_NAME "rspreload-workers" /* see workers.h */
#define TABLE_MAGIC UINT32_C(0x6c707372)
#define TABLE_VERSION 1
#define TABLE_REASONS 96
#define TABLE_SLOT_BYTES 128
/* The header lies over the first slots. */
#define TABLE_FIRST_SLOT 8
#define TABLE_MAX_SLOTS (1U << 21)

struct traffic {
	uint64_t sent, received;
};

/* A connection counts under the lane that it used, if any, and else under TCP and its reason. */
struct table_totals {
	uint64_t connections[PATH_COUNT];
	struct traffic bytes[PATH_COUNT];
	uint64_t reasons[TABLE_REASONS];
};

enum rules_part {
	RULES_IN_FORCE, /* from the process, with its keys hidden */
	RULES_NEW,	/* from `rspreload reload`; in force from now, if its stamp is another */
	RULES_PARTS,
};

struct rules_label {
	uint32_t stamp; /* of the reload that brought the rules, or 0 */
	uint32_t size;	/* 0 while the part is empty, or being written */
};

#define TABLE_CALL_NAME_BYTES 24

enum release {
	RELEASE_WITHOUT_ORDERS,
	RELEASE_0_1,
	RELEASE_CURRENT,
};

struct table_header {
	uint32_t magic, version;
	uint32_t slots; /* those from here on were never used */
	/* Odd while a slot moves into `closed`, so that a reader can avoid counting it twice. */
	_Atomic uint32_t closings;
	uint64_t birth; /* tells a process's status tables apart across exec */
	struct table_totals closed;

	/* Each word from here on stands alone. */
	uint8_t release; /* enum release */
	uint8_t listens, can_capture;
	_Atomic uint32_t notices, notices_read;
	_Atomic int32_t wake_pipe; /* a pipe that wakes the process's thread, or -1 without one */
	struct rules_label rules[RULES_PARTS];
	char forbidden_call[TABLE_CALL_NAME_BYTES]; /* by an inherited seccomp filter */
	/*
	 * `given` is how much of this process's bytes, its workers' included, its parent has. A
	 * worker gives them as connections close and at exit. The command does so whenever it
	 * reads, into the parent's `taken`, so that no sum falls when a worker is killed.
	 */
	struct traffic given[PATH_COUNT], taken[PATH_COUNT];
};

enum slot_state {
	SLOT_FREE,
	SLOT_OPEN,
	SLOT_FORKED,	/* a child has a copy */
	SLOT_INHERITED, /* this is the child's copy */
};

struct table_slot {
	struct record record;
	struct traffic tcp_before, lane_before; /* the counts at fork, which are the parent's */
	struct address local, peer;		/* an unknown address has port 0 */
	int32_t fd;
	uint32_t link : 24; /* its own index, or while it is free the next free one */
	uint32_t state : 8; /* enum slot_state */
};

_Static_assert(sizeof(struct table_slot) == TABLE_SLOT_BYTES, "the format is fixed");
_Static_assert(sizeof(struct table_header) <= (size_t)TABLE_FIRST_SLOT * TABLE_SLOT_BYTES,
	       "the header overlaps a slot");
_Static_assert(REASON_COUNT <= TABLE_REASONS, "the totals lack room for a reason");

/* Whether this process has moved bytes on the slot's connection. */
bool table_slot_is_used(const struct table_slot *slot);

/* The record's, made exact by its byte counts. */
enum reason table_slot_reason(const struct table_slot *slot);

/* Adds this process's share of a slot that is not free. Any contents are safe. */
void table_count(struct table_totals *totals, const struct table_slot *slot);

/* Traffic comes in arrays, by enum path. Other processes may add to the same sums meanwhile. */
void traffic_add(struct traffic *sum, const struct traffic *more);
void totals_add_connections(struct table_totals *sum, const struct table_totals *more);
void totals_add(struct table_totals *sum, const struct table_totals *more);

/* Raises `given` to `bytes`, and adds the rise to `sum`. So whoever calls, a byte counts once. */
void traffic_pass_on(const struct traffic *bytes, struct traffic *given, struct traffic *sum);
