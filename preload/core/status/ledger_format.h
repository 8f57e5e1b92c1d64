/*
 * The ledger as the command reads it: a memfd that holds a header and then slots. The command
 * finds it under /proc/PID/fd, so the kernel decides who may look. Past the last possible slot lies
 * the annex, with a bundle of rules in each part. The file is sparse.
 */
#pragma once

#include "core/status/ledger.h"

#define LEDGER_NAME "rspreload-ledger"
#define LEDGER_MAGIC UINT32_C(0x6c707372)
#define LEDGER_VERSION 1
#define LEDGER_REASONS 96
#define LEDGER_SLOT_BYTES 128
/* The header lies over the first slots. */
#define LEDGER_FIRST_SLOT 8
#define LEDGER_MAX_SLOTS (1U << 21)

struct traffic {
	uint64_t sent, received;
};

/* A connection counts under the lane that it used, if any, and else under TCP and its reason. */
struct ledger_totals {
	uint64_t connections[PATH_COUNT];
	struct traffic bytes[PATH_COUNT];
	uint64_t reasons[LEDGER_REASONS];
};

enum annex_part {
	ANNEX_IN_FORCE, /* from the process, with its keys hidden */
	ANNEX_NEW,	/* from `rspreload reload`; in force from now, if its stamp is another */
	ANNEX_PARTS,
};

struct annex_label {
	uint32_t stamp; /* of the reload that brought the rules, or 0 */
	uint32_t size;	/* 0 while the part is empty, or being written */
};

#define LEDGER_CALL_NAME_BYTES 24

enum release {
	RELEASE_WITHOUT_ORDERS,
	RELEASE_0_1,
	RELEASE_CURRENT,
};

struct ledger_header {
	uint32_t magic, version;
	uint32_t slots; /* those from here on were never used */
	/* Odd while a slot moves into `closed`, so that a reader can avoid counting it twice. */
	_Atomic uint32_t closings;
	uint64_t birth; /* tells a process's ledgers apart across exec */
	struct ledger_totals closed;

	/* Each word from here on stands alone. */
	uint8_t release; /* enum release */
	_Atomic uint32_t knocks, knocks_heard;
	_Atomic int32_t knocker; /* a pipe that wakes the process's thread, or -1 without one */
	struct annex_label annex[ANNEX_PARTS];
	char forbidden_call[LEDGER_CALL_NAME_BYTES]; /* by an inherited seccomp filter */
};

enum slot_state {
	SLOT_FREE,
	SLOT_OPEN,
	SLOT_FORKED,	/* a child has a copy */
	SLOT_INHERITED, /* this is the child's copy */
};

struct ledger_slot {
	struct record record;
	struct traffic tcp_before, lane_before; /* the counts at fork, which are the parent's */
	struct address local, peer;		/* an unknown address has port 0 */
	int32_t fd;
	uint32_t link : 24; /* its own index, or while it is free the next free one */
	uint32_t state : 8; /* enum slot_state */
};

_Static_assert(sizeof(struct ledger_slot) == LEDGER_SLOT_BYTES, "the format is fixed");
_Static_assert(sizeof(struct ledger_header) <= (size_t)LEDGER_FIRST_SLOT * LEDGER_SLOT_BYTES,
	       "the header overlaps a slot");
_Static_assert(REASON_COUNT <= LEDGER_REASONS, "the totals lack room for a reason");

/* Whether this process has moved bytes on the slot's connection. */
bool ledger_slot_is_used(const struct ledger_slot *slot);

/* Adds this process's share of a slot that is not free. Any contents are safe. */
void ledger_count(struct ledger_totals *totals, const struct ledger_slot *slot);
