#include <ctype.h>
#include <stdarg.h>
#include <stdlib.h>

#include "command/command.h"

void *allocated(void *memory)
{
	if (!memory) {
		fputs("rspreload: out of memory\n", stderr);
		exit(EXIT_FAILURE);
	}
	return memory;
}

static char *format_list(const char *format, va_list arguments)
{
	char *text;

	return allocated(vasprintf(&text, format, arguments) < 0 ? NULL : text);
}

char *formatted(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	char *text = format_list(format, arguments);
	va_end(arguments);
	return text;
}

void say(FILE *to, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	char *text = format_list(format, arguments);
	va_end(arguments);
	for (const char *at = text; *at;) {
		int plain = 0;

		while (!iscntrl((unsigned char)at[plain]))
			plain++;
		at += plain;
		fprintf(to, "%.*s", plain, at - plain);
		if (*at)
			fprintf(to, "\\x%02x", *at++);
	}
	fputc('\n', to);
	free(text);
}

void print_problem(struct rules_reader *reader, const struct rule_problem *problem)
{
	(void)reader;
	say(stderr, "%s:%u: %s: %s", problem->source, problem->line,
	    problem->is_error ? "error" : "warning", problem->cause);
	say(stderr, "    hint: %s", problem->hint);
}
