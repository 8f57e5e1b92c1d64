/*
 * The buffer through which a process gives its bytes to `rspreload capture`. For each capture the
 * command appends a new one to the status table's file, and then counts a notice. Neither side
 * trusts what the other writes there.
 *
 * Forked children write to their parent's buffer, and a writer may be stopped or killed at any
 * point. So the buffer is no ring but a set of cells, of which such a writer holds up only one.
 */
#pragma once

#include <linux/futex.h>

#include "core/rules/bundle.h"
#include "core/status/format.h"

#define CAPTURE_CELL_BYTES 2048
#define CAPTURE_WORD_CELLS 64
#define CAPTURE_BIT(index) (UINT64_C(1) << (index) % CAPTURE_WORD_CELLS)
#define CAPTURE_WORDS 256
/* A whole number of pages everywhere. */
#define CAPTURE_HEAD_BYTES ((size_t)64 * 1024)
#define CAPTURE_FIRST_OFFSET                                                                       \
	((off_t)TABLE_MAX_SLOTS * TABLE_SLOT_BYTES + (off_t)(RULES_PARTS * BUNDLE_MAX_BYTES))

enum capture_direction {
	CAPTURE_SENT,
	CAPTURE_RECEIVED,
};

struct capture_label {
	uint64_t time;	     /* clock_of_day(), read after the writer's last cell was full */
	uint64_t offsets[2]; /* by direction: what the program had moved before these bytes */
	uint64_t first[2];   /* the offsets at the first call that was recorded or dropped */
	uint64_t id;	     /* of the socket: the same in all its holders */
	struct address local, peer;
	int32_t pid;
	uint16_t size;
	uint8_t direction;
	uint8_t ends : 1; /* no byte follows in that direction */
	uint8_t connected_here : 1;
};

#define CAPTURE_PAYLOAD_BYTES (CAPTURE_CELL_BYTES - sizeof(struct capture_label))

struct capture_cell {
	struct capture_label label;
	char bytes[CAPTURE_PAYLOAD_BYTES];
};

struct capture_buffer {
	/* The command's id, as a robust futex: the kernel clears it if the command dies. */
	_Atomic uint32_t reader;
	_Atomic uint64_t dropped; /* bytes; it stands alone */
	/*
	 * A bit for each cell. A writer sets `taken`, fills the cell and sets `full`. The command
	 * reads the cell, and clears `full` and then `taken`. Each change releases the cell to the
	 * side that acquires it by seeing the change.
	 */
	_Atomic uint64_t taken[CAPTURE_WORDS], full[CAPTURE_WORDS];
};

/* The cells follow. A process that is short of room maps only the first few words' worth. */
#define CAPTURE_BYTES(words)                                                                       \
	(CAPTURE_HEAD_BYTES + (size_t)(words)*CAPTURE_WORD_CELLS * CAPTURE_CELL_BYTES)
#define CAPTURE_BUFFER_BYTES CAPTURE_BYTES(CAPTURE_WORDS)

static inline struct capture_cell *capture_cell(struct capture_buffer *buffer, size_t index)
{
	return (struct capture_cell *)((char *)buffer + CAPTURE_HEAD_BYTES) + index;
}

_Static_assert(CAPTURE_FIRST_OFFSET % CAPTURE_HEAD_BYTES == 0, "a buffer starts on a page");

/* Where the file's last buffer lies, if a command is reading it; else 0. */
static inline off_t capture_find_buffer(int table)
{
	off_t offset = sys_call(SYS_lseek, table, 0, SEEK_END) - (off_t)CAPTURE_BUFFER_BYTES;
	uint32_t reader = 0;

	if (offset >= CAPTURE_FIRST_OFFSET)
		sys_call(SYS_pread64, table, &reader, sizeof(reader), offset);
	return reader & FUTEX_TID_MASK ? offset : 0;
}
