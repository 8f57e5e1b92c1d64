/* Where one reading of the rules gets its files: from the disk, or from a bundle. */
#pragma once

#include <limits.h>

#include "core/rules/bundle.h"
#include "core/rules/text.h"

/* The name of the entry that says where relative paths start. */
#define DIRECTORY_ENTRY "=directory"

/* Zeroed, it reads from the disk. */
struct files {
	const struct bundle *instead; /* of the disk */
	const struct bundle *earlier; /* lends its keys, if they can no longer be read */
	const char *root;	      /* goes before every path */
	struct bundle seen;	      /* what has been read */

	/* Room to work in. A program's first socket may be made on a very small stack. */
	char path[PATH_MAX];
	struct lines lines;
};

/*
 * Gives the file's entry in `seen`, which lasts until the next is added; or an error of
 * text_read()'s. A secret that is hidden, or lent and hidden, gives -ENOKEY.
 */
MUST_CHECK int files_read(struct files *files, struct bundle_entry *file, const char *path,
			  bool is_secret);

/* A dangling link counts: its owner meant there to be a file. */
bool files_have(struct files *files, const char *path);

/* Adds a setting to what has been seen, unless it is NULL. False if there is no room. */
MUST_CHECK bool files_note(struct files *files, const char *name, const char *value);
