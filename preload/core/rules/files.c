#include "core/rules/files.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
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
	char whole[PATH_MAX];

	if (!directory) {
		if (getcwd(whole, sizeof(whole)) && !files_note(files, DIRECTORY_ENTRY, whole))
			return -ENOMEM;
		return text_read(text, path);
	}
	if (!files->earlier)
		return text_read(text, path);
	if ((size_t)snprintf(whole, sizeof(whole), "%s%s/%s", files->root ? files->root : "",
			     directory, path) >= sizeof(whole))
		return -ENAMETOOLONG;
	return text_read(text, whole);
}

static int read_from_bundle(const struct bundle *bundle, struct text *text, const char *path)
{
	struct bundle_entry entry;

	if (!bundle_find(bundle, path, &entry))
		return -ENOENT;
	if (entry.head.error)
		return entry.head.error;
	*text = (struct text){malloc(entry.head.size + 1), entry.head.size, entry.head.mode};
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
	free(text->bytes);
	*text = (struct text){0};
	return -ENOMEM;
}

bool files_have(const struct files *files, const char *path)
{
	char whole[PATH_MAX];
	struct stat file;

	if (files->instead)
		return bundle_text(files->instead, path);
	if (files->root)
		(void)snprintf(whole, sizeof(whole), "%s%s", files->root, path);
	long error = sys_call(SYS_newfstatat, AT_FDCWD, files->root ? whole : path, &file,
			      AT_SYMLINK_NOFOLLOW);
	return error != -ENOENT && error != -ENOTDIR;
}
