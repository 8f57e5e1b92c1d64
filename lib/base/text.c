#include "base/text.h"

#include <dirent.h>
#include <stdalign.h>
#include <stdlib.h>

#include "base/private_table.h"
#include "base/sys.h"

#define ENTRIES_BYTES 4096

struct reading {
	const char *path;
	char *text;
	size_t size;
};

static int read_file(void *argument)
{
	const struct reading *reading = argument;
	int fd = sys_open(reading->path, O_RDONLY | O_NONBLOCK, 0);

	if (fd < 0)
		return fd;
	int length = (int)sys_read(fd, reading->text, reading->size);
	sys_close(fd);
	return length;
}

char *text_file_read(const char *path, char *text, size_t size)
{
	int length = in_private_table(read_file, &(struct reading){path, text, size - 1});

	text[length > 0 ? length : 0] = '\0';
	return text;
}

long text_file_number(const char *path, long otherwise)
{
	char text[32], *end;
	long number = strtol(text_file_read(path, text, sizeof(text)), &end, 10);

	return end == text ? otherwise : number;
}

struct listing {
	const char *path;
	folder_visitor *visit;
	void *context;
};

static int list_folder(void *argument)
{
	const struct listing *listing = argument;
	alignas(struct dirent64) char entries[ENTRIES_BYTES] = {0};
	int fd = sys_open(listing->path, O_RDONLY | O_DIRECTORY, 0);
	int result = 0;

	if (fd < 0)
		return fd;
	for (long size = 0, at = 0; !result;) {
		if (at == size) {
			at = 0;
			size = sys_call(SYS_getdents64, fd, entries, sizeof(entries));
		}
		if (size <= 0) {
			result = (int)size;
			break;
		}
		const struct dirent64 *entry = (const struct dirent64 *)(entries + at);

		at += entry->d_reclen;
		if (entry->d_name[0] != '.')
			result = listing->visit(fd, entry->d_name, listing->context);
	}
	sys_close(fd);
	return result;
}

int folder_list(const char *path, folder_visitor *visit, void *context)
{
	return in_private_table(list_folder, &(struct listing){path, visit, context});
}
