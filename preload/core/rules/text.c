#include "core/rules/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/sys.h"

static int read_whole(struct text *text, int fd, size_t size)
{
	text->bytes = heap_take(size + 1);
	if (!text->bytes)
		return -ENOMEM;
	while (text->size < size) {
		ssize_t count = sys_read(fd, text->bytes + text->size, size - text->size);

		if (count == 0)
			break;
		if (count < 0 && count != -EINTR) {
			heap_give(text->bytes);
			*text = (struct text){0};
			return (int)count;
		}
		if (count > 0)
			text->size += (size_t)count;
	}
	text->bytes[text->size] = '\0';
	return 0;
}

static int examine(int fd, const char *path, int flags, struct stat *file)
{
	int error = (int)sys_call(SYS_newfstatat, fd, path, file, flags);

	if (error)
		return error;
	if (!S_ISREG(file->st_mode))
		return S_ISDIR(file->st_mode) ? -EISDIR : -ESPIPE;
	return (size_t)file->st_size > TEXT_MAX_BYTES ? -EFBIG : 0;
}

int text_read(struct text *text, const char *path)
{
	struct stat file = {0};

	*text = (struct text){0};
	/* Merely opening a device can act on it, so look first, and again at what was opened. */
	int error = examine(AT_FDCWD, path, 0, &file);
	if (error)
		return error;
	int fd = sys_open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY, 0);
	if (fd < 0)
		return fd;
	error = examine(fd, "", AT_EMPTY_PATH, &file);
	text->mode = file.st_mode;
	if (!error)
		error = read_whole(text, fd, (size_t)file.st_size);
	sys_close(fd);
	return error;
}

const char *text_error(int error)
{
	if (error == -ESPIPE)
		return "it is not a regular file";
	if (error == -EFBIG)
		return "it is larger than 1 MiB";
	return strerror(-error);
}

char *text_format(const char *format, ...)
{
	va_list arguments, again;

	va_start(arguments, format);
	va_copy(again, arguments);
	size_t size = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
	char *text = heap_take(size);
	if (text)
		(void)vsnprintf(text, size, format, again);
	va_end(again);
	va_end(arguments);
	return text;
}

static bool starts_with(const char *at, const char *end, const char *prefix)
{
	return (size_t)(end - at) >= strlen(prefix) && memcmp(at, prefix, strlen(prefix)) == 0;
}

void lines_start(struct lines *lines, const char *bytes, size_t size)
{
	lines->next = bytes;
	lines->end = bytes + size;
	lines->semicolons = false;
	lines->number = 0;
}

/* The length of the one of `choices` that the text starts with, or 0. They end with NULL. */
static size_t match_any(const char *at, const char *end, const char *const *choices)
{
	for (; *choices; choices++)
		if (at < end && *at == **choices && starts_with(at, end, *choices))
			return strlen(*choices);
	return 0;
}

/* Text copied from web pages has odd spaces, and joined files have byte order marks inside. */
static size_t blank_length(const char *at, const char *end)
{
	static const char *const blanks[] = {"\u00a0", "\u2002", "\u2003", "\u2007", "\u2009",
					     "\u200b", "\u202f", "\u3000", "\ufeff", NULL};

	if (*at == ' ' || *at == '\t' || *at == '\f' || *at == '\v')
		return 1;
	return (unsigned char)*at < 0x80 ? 0 : match_any(at, end, blanks);
}

/* Whether only blanks, semicolons and a comment are left. */
static bool is_spent(const char *at, const char *end)
{
	while (at < end && (*at == ';' || blank_length(at, end)))
		at += *at == ';' ? 1 : blank_length(at, end);
	return at == end || *at == '#';
}

static size_t soft_quote_length(const char *at, const char *end)
{
	static const char *const quotes[] = {"'",      "\u2018", "\u2019", "\u201a", "\u201c",
					     "\u201d", "\u201e", "\u00ab", "\u00bb", NULL};

	return match_any(at, end, quotes);
}

/*
 * Single and typographic quotation marks may also be part of a path. They quote only around a whole
 * word, value or member of a list. Returns the closing one, or NULL.
 */
static const char *end_of_soft_quote(const char *at, const char *end)
{
	size_t opening = soft_quote_length(at, end);

	for (at += opening; opening && at < end; at++) {
		const char *after = at + soft_quote_length(at, end);

		if (after > at &&
		    (is_spent(after, end) || *after == ',' || blank_length(after, end)))
			return at;
	}
	return NULL;
}

/* Copies a word without its quotation marks. Returns its end, or NULL if a " is not closed. */
static const char *copy_word(const char *at, const char *end, char **out)
{
	for (const char *start = at; at < end && !blank_length(at, end) && !is_spent(at, end);) {
		bool is_value = at == start || at[-1] == '=' || at[-1] == ',';
		const char *close = is_value ? end_of_soft_quote(at, end) : NULL;

		if (close) {
			at += soft_quote_length(at, end);
			*out = mempcpy(*out, at, (size_t)(close - at));
			at = close + soft_quote_length(close, end);
		} else if (*at == '"') {
			close = memchr(at + 1, '"', (size_t)(end - at - 1));
			if (!close)
				return NULL;
			*out = mempcpy(*out, at + 1, (size_t)(close - at - 1));
			at = close + 1;
		} else {
			*(*out)++ = *at++;
		}
	}
	*(*out)++ = '\0';
	return at;
}

static const char *split(struct lines *lines, const char *at, const char *end)
{
	char *out = lines->storage;

	if (end - at > LINE_MAX_BYTES)
		return "the line is longer than 4096 bytes";
	while (!is_spent(at, end)) {
		while (blank_length(at, end))
			at += blank_length(at, end);
		if (lines->count == LINE_MAX_WORDS)
			return "the line has more than 32 words";
		lines->words[lines->count++] = out;
		at = copy_word(at, end, &out);
		if (!at)
			return "a quotation mark is not closed";
	}
	return NULL;
}

static bool ends_line(const struct lines *lines, char c)
{
	return c == '\n' || c == '\r' || c == '\0' || (c == ';' && lines->semicolons);
}

bool lines_next(struct lines *lines)
{
	while (lines->next < lines->end) {
		const char *start = lines->next, *stop = start;

		while (stop < lines->end && !ends_line(lines, *stop))
			stop++;
		lines->number++;
		lines->count = 0;
		if (stop < lines->end && *stop == '\0') {
			lines->flaw = "a zero byte: the file is binary or UTF-16, not UTF-8 text";
			lines->next = lines->end;
			return true;
		}
		lines->next = stop + (stop < lines->end) + starts_with(stop, lines->end, "\r\n");
		lines->flaw = split(lines, start, stop);
		if (lines->flaw)
			lines->count = 0;
		if (lines->flaw || lines->count)
			return true;
	}
	return false;
}

int word_index(const char *word, const char *const *names, size_t count)
{
	for (size_t i = 0; i < count; i++)
		if (names[i] && strcasecmp(word, names[i]) == 0)
			return (int)i;
	return -1;
}

const char *word_number(const char *word, uint64_t limit, uint64_t *value)
{
	size_t digits = strspn(word, DECIMAL_DIGITS);

	*value = 0;
	for (size_t i = 0; i < digits; i++)
		if (__builtin_mul_overflow(*value, 10, value) ||
		    __builtin_add_overflow(*value, word[i] - '0', value) || *value > limit)
			return NULL;
	return digits ? word + digits : NULL;
}

size_t list_length(const char *list)
{
	size_t length = 1;

	for (; *list; list++)
		length += *list == ',';
	return length;
}
