/*
 * The headers of a TCP packet that the kernel has shown us. Pure functions, which take any input.
 */
#pragma once

#include <netinet/in.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/check.h"

/* Room for a link's header, and those of IP and TCP with all their usual options. */
#define PACKET_HEADER_BYTES 160

struct packet {
	bool is_v4, is_syn;
	struct in6_addr destination; /* IPv4 in its mapped form */
	uint32_t label;		     /* IPv4's identification, or IPv6's flow label */
	uint32_t sequence;
	uint32_t timestamp; /* the sender's, or 0 */
};

/* `bytes` start at the IP header, or at an Ethernet header. False if they are not TCP's. */
MUST_CHECK bool packet_parse(struct packet *packet, const uint8_t *bytes, size_t size);
