#include <wchar.h>
#include <wctype.h>

#include "command/command.h"

#define UNICODE_LAST 0x10ffff
#define KIB 1024

static int progress_width, json_depth;
static bool json_needs_comma;

/* Returns the length of the UTF-8 character at `text`, or 0 if there is none. */
static int read_character(const char *text, wchar_t *character)
{
	size_t length = mbrtowc(character, text, strnlen(text, MB_LEN_MAX), &(mbstate_t){0});

	return length <= MB_LEN_MAX && *character <= UNICODE_LAST ? (int)length : 0;
}

void show_progress(const char *format, ...)
{
	RELEASED size_t mark = memory_mark();
	/* A job in the background must not write over the shell's prompt. */
	pid_t foreground = tcgetpgrp(STDERR_FILENO);

	if (isatty(STDERR_FILENO) && (foreground <= 0 || foreground == getpgrp()))
		progress_width =
			fprintf(stderr, "\r%-*s", progress_width, FORMATTED_ARGUMENTS(format)) - 1;
}

void erase_progress(void)
{
	if (progress_width > 0)
		fprintf(stderr, "\r%*s\r", progress_width, "");
	progress_width = 0;
}

void say(FILE *to, const char *format, ...)
{
	erase_progress();
	for (const char *at = FORMATTED_ARGUMENTS(format); *at;) {
		wchar_t character = 0;
		int plain = 0, length;

		while ((length = read_character(at + plain, &character)) && !iswcntrl(character))
			plain += length;
		fprintf(to, "%.*s", plain, at);
		at += plain;
		if (*at)
			fprintf(to, "\\x%02x", (unsigned char)*at++);
	}
	fputc('\n', to);
}

const char *size_text(uint64_t bytes)
{
	const char *unit = "KMGTPE";
	double scaled = (double)bytes / KIB;

	for (; scaled >= KIB; unit++)
		scaled /= KIB;
	return bytes < KIB ? formatted("%" PRIu64, bytes) : formatted("%.1f%c", scaled, *unit);
}

const char *address_text(const struct address *address)
{
	return address_format(address, zeroed(1, ADDRESS_TEXT_BYTES));
}

const char *counted(size_t count, const char *noun)
{
	const char *plural = noun[strlen(noun) - 1] == 's' ? "es" : "s";

	return formatted("%zu %s%s", count, noun, count == 1 ? "" : plural);
}

const char *joined(strings parts, const char *separator)
{
	char *text = NULL;
	size_t size;
	FILE *to = allocated(open_memstream(&text, &size));

	entries_each(part, parts)
		fprintf(to, "%s%s", part > parts.items ? separator : "", *part);
	fclose(to);
	return kept(allocated(text));
}

void print_quoted(const char *text)
{
	putchar('"');
	for (int length; *text; text += MAX(length, 1)) {
		wchar_t character = 0;

		length = read_character(text, &character);
		if (!length)
			fputs("\\ufffd", stdout);
		else if (character < ' ')
			printf("\\u%04x", (unsigned)character);
		else
			printf(*text == '"' || *text == '\\' ? "\\%.*s" : "%.*s", length, text);
	}
	putchar('"');
}

void json_literal(const char *name, const char *literal)
{
	if (json_needs_comma)
		putchar(',');
	if (name)
		printf("\"%s\":", name);
	fputs(literal, stdout);
	json_needs_comma = true;
}

void json_open(const char *name, char bracket)
{
	json_literal(name, (char[]){bracket, '\0'});
	json_needs_comma = false;
	json_depth++;
}

void json_close(char bracket)
{
	json_needs_comma = --json_depth;
	printf(json_depth ? "%c" : "%c\n", bracket);
}

void json_text(const char *name, const char *text)
{
	json_literal(name, text ? "" : "null");
	if (text)
		print_quoted(text);
}

void json_flag(const char *name, bool value)
{
	json_literal(name, value ? "true" : "false");
}

void json_number(const char *name, long double value, int decimals)
{
	json_literal(name, isnan(value) ? "null" : formatted("%.*Lf", decimals, value));
}
