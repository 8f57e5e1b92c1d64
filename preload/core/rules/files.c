#include "core/rules/files.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/sys.h"

bool files_note(struct files *files, const char *name, const char *value)
{
	return !value ||
	       bundle_add(&files->seen,
			  (struct bundle_entry){{.size = (uint32_t)strlen(value)}, name, value});
}

/* A later reading must find a relative path where the first did. */
static int read_from_disk(struct files *files, struct text *text, const char *path)
{
	const char *directory = path[0] == '/' ? "" : bundle_text(&files->seen, DIRECTORY_ENTRY);
	bool has_here = path[0] != '/' && getcwd(files->path, PATH_MAX);

	if (!directory && has_here && !files_note(files, DIRECTORY_ENTRY, files->path))
		return -ENOMEM;
	/* The user may have no way to its own directory from the root. */
	if (!directory || (has_here && !files->root && strcmp(directory, files->path) == 0))
		return text_read(text, path);
	if (snprintf(files->path, PATH_MAX, "%s%s/%s", files->root ? files->root : "", directory,
		     path + (path[0] == '/')) >= PATH_MAX)
		return -ENAMETOOLONG;
	return text_read(text, files->path);
}

static int read_from_bundle(const struct bundle *bundle, struct text *text, const char *path)
{
	struct bundle_entry entry;

	if (!bundle_find(bundle, path, &entry))
		return -ENOENT;
	if (entry.head.error)
		return entry.head.error;
	*text = (struct text){heap_take(entry.head.size + 1), entry.head.size, entry.head.mode};
	if (!text->bytes)
		return -ENOMEM;
	memcpy(text->bytes, entry.bytes, text->size + 1);
	return 0;
}

int files_read(struct files *files, struct text *text, const char *path, bool is_secret)
{
	*text = (struct text){0};
	int error = files->instead ? read_from_bundle(files->instead, text, path)
				   : read_from_disk(files, text, path);

	/* A server may have read its key as root, and then changed its user. */
	if (is_secret && (error == -EACCES || error == -ENOKEY)) {
		int lending = read_from_bundle(files->earlier, text, path);

		if (!lending || lending == -ENOKEY)
			error = lending;
	}
	struct bundle_head head = {.size = error ? 0 : (uint32_t)text->size,
				   .error = error,
				   .mode = (uint16_t)text->mode,
				   .is_secret = is_secret};
	if (bundle_text(&files->seen, path) ||
	    bundle_add(&files->seen, (struct bundle_entry){head, path, text->bytes}))
		return error;
	heap_give(text->bytes);
	*text = (struct text){0};
	return -ENOMEM;
}

bool files_have(struct files *files, const char *path)
{
	struct stat file;

	if (files->instead)
		return bundle_text(files->instead, path);
	(void)snprintf(files->path, PATH_MAX, "%s%s", files->root ? files->root : "", path);
	long error = sys_call(SYS_newfstatat, AT_FDCWD, files->path, &file, AT_SYMLINK_NOFOLLOW);
	return error != -ENOENT && error != -ENOTDIR;
}
