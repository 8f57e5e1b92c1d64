#include "base/log.h"

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/private_table.h"
#include "base/sys.h"

#define LINE_BYTES 1024
#define ESCAPE_BYTES sizeof("\\xff")

enum log_level log_threshold;

static char log_path[PATH_MAX];

void log_configure(void)
{
	static const char *const names[] = {[LOG_LEVEL_ERROR] = "error",
					    [LOG_LEVEL_INFO] = "info",
					    [LOG_LEVEL_DEBUG] = "debug"};
	const char *level = secure_getenv("RSPRELOAD_LOG");
	const char *path = secure_getenv("RSPRELOAD_LOG_FILE");

	for (size_t i = LOG_LEVEL_ERROR; level && i < ARRAY_SIZE(names); i++)
		if (strcasecmp(level, names[i]) == 0)
			log_threshold = (enum log_level)i;
	if (path && strlen(path) < sizeof(log_path))
		memcpy(log_path, path, strlen(path) + 1);
}

/* The file is opened for each line: no descriptor is held, and rotation needs no signal. */
static int write_to_file(void *line)
{
	int fd = sys_open(log_path, O_WRONLY | O_CREAT | O_APPEND | O_NOCTTY | O_NONBLOCK, 0644);

	if (fd < 0)
		return fd;
	sys_write(fd, line, strlen(line));
	return sys_close(fd);
}

static int write_to_standard_error(void *line)
{
	return (int)sys_write(STDERR_FILENO, line, strlen(line));
}

void log_line(const char *format, ...)
{
	char text[LINE_BYTES], line[LINE_BYTES];
	int saved_errno = errno;
	va_list arguments;

	va_start(arguments, format);
	(void)vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);

	size_t length = (size_t)snprintf(line, sizeof(line), "rspreload[%d]: ", getpid());
	for (const char *c = text; *c && length + ESCAPE_BYTES < sizeof(line); c++) {
		unsigned char byte = (unsigned char)*c;

		if (byte < ' ' || byte == 0x7f)
			length += (size_t)snprintf(line + length, ESCAPE_BYTES, "\\x%02x", byte);
		else
			line[length++] = *c;
	}
	memcpy(line + length, "\n", sizeof("\n"));
	if (log_path[0])
		in_private_table(write_to_file, line);
	else
		in_programs_table(write_to_standard_error, line);
	errno = saved_errno;
}
