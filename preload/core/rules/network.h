/* A set of IP addresses as a rule writes it. */
#pragma once

#include "base/address.h"

enum network_families {
	NETWORK_V4 = 1,
	NETWORK_V6 = 2,
	NETWORK_ANY = NETWORK_V4 | NETWORK_V6,
};

struct network {
	struct in6_addr host; /* IPv4 in its mapped form */
	uint8_t prefix;	      /* bits of `host` that count; 0 for all of `families` */
	uint8_t families;
};

/* `*`, or an address with an optional /prefix; IPv6 may be in brackets. NULL, or what is wrong. */
const char *network_parse(struct network *network, const char *text);

bool network_has(const struct network *network, const struct address *address);

/* Whether every address of `inner` is in `outer`. */
bool network_covers(const struct network *outer, const struct network *inner);
