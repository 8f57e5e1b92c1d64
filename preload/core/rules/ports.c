#include "core/rules/ports.h"

#include <netdb.h>
#include <string.h>

#include "core/rules/text.h"

struct service_name {
	const char *name;
	uint16_t port;
};

static const char *read_port(const char *text, uint16_t *port)
{
	uint64_t value;
	const char *rest = word_number(text, UINT16_MAX, &value);

	*port = (uint16_t)value;
	return value ? rest : NULL;
}

static void add_names(struct services *services, const struct lines *line, char **spare)
{
	uint16_t port;
	const char *protocol = line->count > 1 ? read_port(line->words[1], &port) : NULL;

	if (!protocol || strcmp(protocol, "/tcp") != 0)
		return;
	for (size_t i = 0; i < line->count; i++) {
		if (i == 1 || !line->words[i][0])
			continue;
		services->names[services->count++] = (struct service_name){*spare, port};
		*spare = stpcpy(*spare, line->words[i]) + 1;
	}
}

static void read_services(struct services *services)
{
	struct text text;
	struct lines *lines = &services->files->lines;

	services->looked = true;
	if (files_read(services->files, &text, _PATH_SERVICES, false))
		return;
	/* A name takes at least two bytes of the file, with the blank after it. */
	services->names = heap_take((text.size / 2 + 1) * sizeof(*services->names));
	services->storage = heap_take(text.size + 1);
	if (services->names && services->storage) {
		char *spare = services->storage;

		for (lines_start(lines, text.bytes, text.size); lines_next(lines);)
			add_names(services, lines, &spare);
	}
	heap_give(text.bytes);
}

static bool find_service(struct services *services, const char *name, uint16_t *port)
{
	if (!services->looked)
		read_services(services);
	for (size_t i = 0; i < services->count; i++)
		if (strcasecmp(name, services->names[i].name) == 0) {
			*port = services->names[i].port;
			return true;
		}
	return false;
}

const char *port_range_parse(struct port_range *range, const char *text, struct services *services)
{
	if (strcmp(text, "*") == 0) {
		*range = (struct port_range){0, UINT16_MAX};
		return NULL;
	}
	if (!text[0])
		return "a port is missing";
	if (text[strspn(text, DECIMAL_DIGITS "-")]) {
		if (!find_service(services, text, &range->first))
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

void services_free(struct services *services)
{
	heap_give(services->names);
	heap_give(services->storage);
	*services = (struct services){0};
}
