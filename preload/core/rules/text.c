#include "core/rules/text.h"

#include <stdlib.h>
#include <string.h>

#include "base/sys.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define NO_BREAK_SPACE "\xc2\xa0"

static int read_whole(struct text *text, int fd, size_t size)
{
	text->bytes = malloc(size + 1);
	if (!text->bytes)
		return -ENOMEM;
	while (text->size < size) {
		ssize_t count = sys_read(fd, text->bytes + text->size, size - text->size);

		if (count == 0)
			break;
		if (count < 0 && count != -EINTR) {
			free(text->bytes);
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

/* Text copied from web pages has no-break spaces, and joined files have marks in the middle. */
static size_t blank_length(const char *at, const char *end)
{
	if (*at == ' ' || *at == '\t' || *at == '\f' || *at == '\v')
		return 1;
	if ((unsigned char)*at < 0x80)
		return 0;
	if (starts_with(at, end, NO_BREAK_SPACE))
		return strlen(NO_BREAK_SPACE);
	return starts_with(at, end, BYTE_ORDER_MARK) ? strlen(BYTE_ORDER_MARK) : 0;
}

static const char *split(struct lines *lines, const char *at, const char *end)
{
	char *out = lines->storage;
	bool quoted = false, in_word = false;

	if (end - at > LINE_MAX_BYTES)
		return "the line is longer than 4096 bytes";
	while (at < end && (quoted || *at != '#')) {
		size_t blank = quoted ? 0 : blank_length(at, end);

		if (blank) {
			if (in_word)
				*out++ = '\0';
			in_word = false;
			at += blank;
			continue;
		}
		if (!in_word) {
			if (lines->count == LINE_MAX_WORDS)
				return "the line has more than 32 words";
			lines->words[lines->count++] = out;
			in_word = true;
		}
		if (*at == '"')
			quoted = !quoted;
		else
			*out++ = *at;
		at++;
	}
	*out = '\0';
	return quoted ? "a quotation mark is not closed" : NULL;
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
