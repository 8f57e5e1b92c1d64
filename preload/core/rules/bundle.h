/*
 * A bundle holds all that one reading of the rules looked at: the program's name, its settings, and
 * the files. Reading from it gives the same rules again, in any process and under any root. So a
 * process shows the command its rules in one, and gets new ones from it in another.
 *
 * It is a run of entries: a struct bundle_head, a name, a NUL, the bytes, and a NUL.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/check.h"

#define BUNDLE_MAX_BYTES ((size_t)4 << 20)

struct bundle {
	char *bytes;
	size_t size;
};

struct bundle_head {
	uint32_t name_size, size; /* without their NULs */
	int32_t error;		  /* negative if the file could not be read */
	uint16_t mode, is_secret;
};

struct bundle_entry {
	struct bundle_head head;
	const char *name, *bytes;
};

/* `bytes` comes from the heap. False if there is no room. The name's size is filled in. */
MUST_CHECK bool bundle_add(struct bundle *bundle, struct bundle_entry entry);

/* Any contents are safe, and `bundle` may be NULL. */
MUST_CHECK bool bundle_find(const struct bundle *bundle, const char *name,
			    struct bundle_entry *entry);

/* The entry's bytes as a string, or NULL. */
const char *bundle_text(const struct bundle *bundle, const char *name);

/* Wipes each secret, and gives it the error ENOKEY. */
void bundle_hide_secrets(struct bundle *bundle);

bool bundle_equals(const struct bundle *a, const struct bundle *b);
void bundle_free(struct bundle *bundle);
