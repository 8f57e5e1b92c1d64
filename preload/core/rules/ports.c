/* Ports as a rule writes them: numbers, ranges and service names. */
#include <netdb.h>
#include <string.h>

#include "core/rules/reader.h"

static const char *read_port(const char *text, uint16_t *port)
{
	uint64_t value;
	const char *rest = word_number(text, UINT16_MAX, &value);

	*port = (uint16_t)value;
	return value ? rest : NULL;
}

static bool names_service(const struct lines *line, const char *name, uint16_t *port)
{
	const char *protocol = line->count > 1 ? read_port(line->words[1], port) : NULL;

	for (size_t i = 0; protocol && strcmp(protocol, "/tcp") == 0 && i < line->count; i++)
		if (i != 1 && strcasecmp(line->words[i], name) == 0)
			return true;
	return false;
}

/* Only the lines that hold the name somewhere are split. */
static bool find_service(struct files *files, const char *name, uint16_t *port)
{
	struct bundle_entry file;
	const char *all = files_read(files, &file, _PATH_SERVICES, false) ? NULL : file.bytes;

	for (const char *at = all; at && (at = strcasestr(at, name)); at = strchr(at, '\n')) {
		while (at > all && at[-1] != '\n')
			at--;
		lines_start(&files->lines, at, strcspn(at, "\n"));
		if (lines_next(&files->lines) && names_service(&files->lines, name, port))
			return true;
	}
	return false;
}

const char *port_range_parse(struct port_range *range, const char *text, struct files *files)
{
	if (strcmp(text, "*") == 0) {
		*range = (struct port_range){0, UINT16_MAX};
		return NULL;
	}
	if (!text[0])
		return "a port is missing";
	if (text[strspn(text, DECIMAL_DIGITS "-")]) {
		if (!find_service(files, text, &range->first))
			return "it is neither a number nor a TCP service in " _PATH_SERVICES;
		range->last = range->first;
		return NULL;
	}
	const char *rest = read_port(text, &range->first);
	range->last = range->first;
	if (rest && *rest == '-')
		rest = read_port(rest + 1, &range->last);
	if (!rest || *rest)
		return "a port is a number from 1 to 65535";
	return range->first <= range->last ? NULL : "the range ends before it starts";
}
