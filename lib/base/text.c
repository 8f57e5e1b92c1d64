#include "base/text.h"

#include <dirent.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>

#include "base/private_table.h"
#include "base/sys.h"

#define ENTRIES_BYTES 4096
#define LINE_BYTES 4096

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

struct line_reading {
	const char *path;
	void (*visit)(const char *line, void *context);
	void *context;
};

static int read_lines(void *argument)
{
	const struct line_reading *reading = argument;
	char text[LINE_BYTES];
	int fd = sys_open(reading->path, O_RDONLY | O_NONBLOCK, 0);

	if (fd < 0)
		return fd;
	for (long kept = 0, size; (size = sys_read(fd, text + kept, sizeof(text) - kept)) > 0;) {
		char *line = text, *limit = text + kept + size;

		for (char *end; (end = memchr(line, '\n', limit - line)); line = end + 1) {
			*end = '\0';
			reading->visit(line, reading->context);
		}
		kept = (limit - line) % LINE_BYTES;
		memmove(text, line, kept);
	}
	return sys_close(fd);
}

void text_file_lines(const char *path, void (*visit)(const char *line, void *context),
		     void *context)
{
	in_private_table(read_lines, &(struct line_reading){path, visit, context});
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
