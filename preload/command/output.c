#include <limits.h>
#include <string.h>
#include <unistd.h>
#include <wchar.h>
#include <wctype.h>

#include "command/command.h"

#define UNICODE_LAST 0x10ffff

void *allocated(void *memory)
{
	if (!memory) {
		fputs("rspreload: out of memory\n", stderr);
		exit(EXIT_FAILURE);
	}
	return memory;
}

char *format_list(const char *format, va_list arguments)
{
	char *text;

	return allocated(vasprintf(&text, format, arguments) < 0 ? NULL : text);
}

char *formatted(const char *format, ...)
{
	return FORMATTED_ARGUMENTS(format);
}

int read_character(const char *text, wchar_t *character)
{
	size_t length = mbrtowc(character, text, strnlen(text, MB_LEN_MAX), &(mbstate_t){0});

	return length <= MB_LEN_MAX && *character <= UNICODE_LAST ? (int)length : 0;
}

static int progress_width;

void show_progress(const char *format, ...)
{
	/* A job in the background must not write over the shell's prompt. */
	pid_t foreground = tcgetpgrp(STDERR_FILENO);

	if (!isatty(STDERR_FILENO) || (foreground > 0 && foreground != getpgrp()))
		return;
	FREED char *text = FORMATTED_ARGUMENTS(format);
	progress_width = fprintf(stderr, "\r%-*s", progress_width, text) - 1;
}

void erase_progress(void)
{
	if (progress_width > 0)
		fprintf(stderr, "\r%*s\r", progress_width, "");
	progress_width = 0;
}

void say(FILE *to, const char *format, ...)
{
	FREED char *text = FORMATTED_ARGUMENTS(format);

	erase_progress();
	for (const char *at = text; *at;) {
		wchar_t character = 0;
		int plain = 0, length;

		while ((length = read_character(at + plain, &character)) && !iswcntrl(character))
			plain += length;
		at += plain;
		fprintf(to, "%.*s", plain, at - plain);
		if (*at)
			fprintf(to, "\\x%02x", (unsigned char)*at++);
	}
	fputc('\n', to);
}

void print_problem(struct rules_reader *reader, const struct rule_problem *problem)
{
	(void)reader;
	say(stderr, "%s:%u: %s: %s", problem->source, problem->line,
	    problem->is_error ? "error" : "warning", problem->cause);
	say(stderr, "    hint: %s", problem->hint);
}
