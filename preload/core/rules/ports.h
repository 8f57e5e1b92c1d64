/* Ports as a rule writes them: numbers, ranges and service names. */
#pragma once

#include <stdint.h>

#include "core/rules/files.h"

struct port_range {
	uint16_t first, last;
};

/*
 * One member of a list. NULL, or what is wrong. Names come from /etc/services by way of `files`,
 * since getservbyname() would load NSS modules into the program.
 */
const char *port_range_parse(struct port_range *range, const char *text, struct files *files);
