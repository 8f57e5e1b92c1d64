#include "base/text.h"

#include <stdlib.h>

#include "base/sys.h"

char *text_file_read(const char *path, char *text, size_t size)
{
	int fd = sys_open(path, O_RDONLY | O_NONBLOCK, 0);
	ssize_t length = fd < 0 ? 0 : sys_read(fd, text, size - 1);

	if (fd >= 0)
		sys_close(fd);
	text[length > 0 ? length : 0] = '\0';
	return text;
}

long text_file_number(const char *path, long otherwise)
{
	char text[32], *end;
	long number = strtol(text_file_read(path, text, sizeof(text)), &end, 10);

	return end == text ? otherwise : number;
}
