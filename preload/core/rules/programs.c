/* The value of program=: globs with commas between them. */
#include <string.h>

#include "base/sys.h"
#include "core/rules/reader.h"

/* The `]` that closes the class at `open`, or NULL. A `]` that comes first is a member. */
static char *end_of_class(const char *open)
{
	const char *first = open + 1 + (open[1] == '!' || open[1] == '^');

	return *first ? strchr(first + 1, ']') : NULL;
}

char *program_glob_next(char **list)
{
	if (!*list)
		return NULL;
	char *glob = *list + strspn(*list, " \t"), *end = glob;
	for (; *end && *end != ','; end++)
		if (*end == '\\' && end[1])
			end++;
		else if (*end == '[' && end_of_class(end))
			end = end_of_class(end);
	*list = *end ? end + 1 : NULL;
	while (end > glob && (end[-1] == ' ' || end[-1] == '\t'))
		end--;
	*end = '\0';
	return glob;
}

/* What word processors put for plain punctuation: in UTF-8, or alone as Windows' bytes. */
static bool starts_with_typography(const char *at, bool follows_ascii)
{
	static const char *const starts[] = {"\xe2\x80", "\xe2\x81", "\xe2\x88",
					     "\xe3\x80", "\xef\xbc", "\xc2\xab",
					     "\xc2\xad", "\xc2\xb4", "\xc2\xbb"};

	for (size_t i = 0; i < ARRAY_SIZE(starts); i++)
		if (strncmp(at, starts[i], strlen(starts[i])) == 0)
			return true;
	return follows_ascii && ((unsigned char)*at & 0xc0) == 0x80;
}

static const char *character_flaw(const char *at)
{
	if ((unsigned char)*at < ' ')
		return "has a control character";
	if (strchr("'\"`", *at))
		return "has a stray quotation mark";
	if (strchr(";|&", *at))
		return "separates names with something other than a comma";
	if (strchr("{}()<>", *at))
		return "has brackets that a glob does not know";
	if (strchr("^$", *at))
		return "is a regular expression or a variable, not a glob";
	return *at == '=' ? "has a second =" : NULL;
}

const char *program_glob_flaw(const char *glob)
{
	size_t length = strlen(glob);

	if (!length)
		return "is empty";
	if (strchr(glob, '/'))
		return "has a directory";
	if (glob[0] == '!')
		return "cannot be negated; put a tcp rule for it first";
	if (strncmp(glob, ".*", 2) == 0 || strstr(glob, ".+"))
		return "is a regular expression, not a glob";
	if (glob[0] == '[' && end_of_class(glob) == glob + length - 1)
		return "is a class, which matches one character";
	if (strchr(".:\\", glob[length - 1]))
		return "ends in punctuation";
	for (const char *at = glob; *at; at++) {
		if (*at == '\\')
			at++;
		else if (*at == '[' && end_of_class(at))
			at = end_of_class(at);
		else if (*at == '[')
			return "has a [ that is not closed";
		else if (starts_with_typography(at, at == glob || (unsigned char)at[-1] < 0x80))
			return "has a typographic dash, quotation mark or other sign";
		else if (character_flaw(at))
			return character_flaw(at);
	}
	return NULL;
}
