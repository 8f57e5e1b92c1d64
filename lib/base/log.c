#include "base/log.h"

#include <limits.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/private_table.h"
#include "base/sys.h"

#define LINE_BYTES 1024
#define ESCAPE_BYTES sizeof("\\xff")

enum log_level log_threshold;

static char log_path[PATH_MAX];

void log_configure(void)
{
	static const char *const names[] = {[LOG_LEVEL_NONE] = "none",
					    [LOG_LEVEL_ERROR] = "error",
					    [LOG_LEVEL_INFO] = "info",
					    [LOG_LEVEL_DEBUG] = "debug"};
	const char *level = secure_getenv("RSPRELOAD_LOG");
	const char *path = secure_getenv("RSPRELOAD_LOG_FILE");

	if (path && strlen(path) < sizeof(log_path))
		memcpy(log_path, path, strlen(path) + 1);
	if (!level || !level[0] || strcmp(level, "0") == 0 || strcasecmp(level, "off") == 0)
		return;
	for (size_t i = 0; i < ARRAY_SIZE(names); i++)
		if (strcasecmp(level, names[i]) == 0) {
			log_threshold = (enum log_level)i;
			return;
		}
	log_threshold = LOG_LEVEL_INFO;
	log_line("RSPRELOAD_LOG is '%s', and not none, error, info or debug; using info", level);
}

/* In UTC, and by hand: gmtime_r() takes a lock, which a signal handler may have interrupted. */
static int format_time(char *text, size_t size)
{
	static const unsigned char month_days[] = {31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31};
	uint64_t now = clock_of_day();
	unsigned day = now / SECOND / 86400, second = now / SECOND % 86400, year = 1970, month = 0;

	for (;;) {
		bool is_leap = year % 4 == 0 && (year % 100 || year % 400 == 0);
		unsigned length = month_days[month] + (month == 1 && is_leap);

		if (day < length)
			break;
		day -= length;
		month = (month + 1) % ARRAY_SIZE(month_days);
		year += !month;
	}
	return snprintf(text, size, "%u-%02u-%02uT%02u:%02u:%02u.%06uZ ", year, month + 1, day + 1,
			second / 3600, second / 60 % 60, second % 60,
			(unsigned)(now % SECOND / MICROSECOND));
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

/* Once, and not into a pipe or a socket, which may lead to the program's client. */
static int say_that_file_fails(void *unused)
{
	static _Atomic bool has_said;
	static char line[] = "rspreload: cannot write to RSPRELOAD_LOG_FILE\n";
	struct stat file = {0};

	(void)unused;
	sys_call(SYS_fstat, STDERR_FILENO, &file);
	return (S_ISCHR(file.st_mode) || S_ISREG(file.st_mode)) && !atomic_exchange(&has_said, true)
		       ? write_to_standard_error(line)
		       : 0;
}

void log_line(const char *format, ...)
{
	char text[LINE_BYTES], line[LINE_BYTES];
	int saved_errno = errno;
	va_list arguments;

	va_start(arguments, format);
	(void)vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);

	/* Errors alone, on standard error, are messages to whoever started the program. */
	size_t length = log_threshold >= LOG_LEVEL_INFO || log_path[0]
				? (size_t)format_time(line, sizeof(line))
				: 0;
	length +=
		(size_t)snprintf(line + length, sizeof(line) - length, "rspreload[%d]: ", getpid());
	for (const char *c = text; *c && length + ESCAPE_BYTES < sizeof(line); c++) {
		unsigned char byte = (unsigned char)*c;

		if (byte < ' ' || byte == 0x7f)
			length += (size_t)snprintf(line + length, ESCAPE_BYTES, "\\x%02x", byte);
		else
			line[length++] = *c;
	}
	memcpy(line + length, "\n", sizeof("\n"));
	if (!log_path[0])
		in_programs_table(write_to_standard_error, line);
	else if (in_private_table(write_to_file, line) < 0)
		in_programs_table(say_that_file_fails, NULL);
	errno = saved_errno;
}
