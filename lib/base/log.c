#include "base/log.h"

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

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
static void emit(const char *line, size_t length)
{
	if (!log_path[0]) {
		sys_write(STDERR_FILENO, line, length);
		return;
	}
	int fd = sys_open(log_path, O_WRONLY | O_CREAT | O_APPEND | O_NOCTTY | O_NONBLOCK, 0644);
	if (fd < 0)
		return;
	sys_write(fd, line, length);
	sys_close(fd);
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
	line[length++] = '\n';
	emit(line, length);
	errno = saved_errno;
}
