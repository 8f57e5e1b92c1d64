/* A copy of another process's status table. That process may have written anything in it. */
#pragma once

#include <stddef.h>
#include <sys/types.h>

#include "core/status/format.h"

struct table_view {
	uint64_t birth;
	enum release release;
	bool has_unread_notice, listens;
	char forbidden_call[TABLE_CALL_NAME_BYTES];
	struct table_totals totals; /* of closed and open connections */
	struct traffic given[PATH_COUNT], taken[PATH_COUNT];
	struct table_slot *slots; /* the open ones, from malloc() */
	size_t count;
};

/* The state of a slot that the command adds, for a socket that the status table lacks. */
#define SLOT_UNLISTED UINT8_MAX

void table_view_add(struct table_view *view, const struct table_slot *slot);

/* Returns `array`, which has `count` items, with room for one more. */
void *with_room(void *array, size_t count, size_t item_size);

/* 0, -EPROTO for another version's status table, or -EINVAL for something else. */
int table_view_check(int fd);
int table_view_read(struct table_view *view, int fd);

/* A new descriptor for what `fd` names, if that has the type, such as S_IFREG; else -1. */
int reopen_if(int fd, mode_t type, int flags);

const char *path_name(unsigned path);

#define SIZE_TEXT_BYTES 16
/* Such as "512" or "1.5M". Returns `text`. */
const char *format_size(uint64_t bytes, char text[SIZE_TEXT_BYTES]);

#define FABRIC_TEXT_BYTES 128

/* These return `text`. A device that we cannot see goes by its index, as in "#3". */
const char *device_name(uint16_t index, char text[FABRIC_TEXT_BYTES]);
const char *format_fabric(struct fabric fabric, char text[FABRIC_TEXT_BYTES]);
