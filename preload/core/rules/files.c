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

static int read_from_bundle(const struct bundle *bundle, struct bundle_entry *file,
			    const char *path)
{
	return bundle_find(bundle, path, file) ? file->head.error : -ENOENT;
}

int files_read(struct files *files, struct bundle_entry *file, const char *path, bool is_secret)
{
	struct text text = {0};

	if (bundle_find(&files->seen, path, file))
		return file->head.error;
	int error = files->instead ? read_from_bundle(files->instead, file, path)
				   : read_from_disk(files, &text, path);
	if (!files->instead)
		*file = (struct bundle_entry){
			{.size = (uint32_t)text.size, .mode = (uint16_t)text.mode},
			path,
			text.bytes};
	/* A server may have read its key as root, and then changed its user. */
	if (is_secret && (error == -EACCES || error == -ENOKEY)) {
		int lending = read_from_bundle(files->earlier, file, path);

		if (!lending || lending == -ENOKEY)
			error = lending;
	}
	if (error)
		*file = (struct bundle_entry){{.error = error}, path, NULL};
	file->head.is_secret = is_secret;

	bool is_added = bundle_add(&files->seen, *file);
	if (text.bytes)
		explicit_bzero(text.bytes, text.size);
	heap_give(text.bytes);
	return is_added ? read_from_bundle(&files->seen, file, path) : -ENOMEM;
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
