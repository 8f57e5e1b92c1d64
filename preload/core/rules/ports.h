/* Ports as a rule writes them: numbers, ranges and service names. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "core/rules/files.h"

struct port_range {
	uint16_t first, last;
};

/*
 * The TCP names of /etc/services, read at the first need. getservbyname() would load NSS modules
 * into a program that has not started yet. Zero all but `files` to begin.
 */
struct services {
	struct files *files;
	struct service_name *names;
	size_t count;
	char *storage;
	bool looked;
};

/* One member of a list. NULL, or what is wrong. */
const char *port_range_parse(struct port_range *range, const char *text, struct services *services);

void services_free(struct services *services);
