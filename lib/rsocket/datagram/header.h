/* The headers in front of a datagram's payload, one for each path. */
#pragma once

#include <stddef.h>

#include "base/address.h"

/* Header and payload together. */
#define PACKET_BYTES 2048

enum udp_operation {
	UDP_DATA = 0,
	UDP_REPLY = 7,
};

struct udp_header {
	enum udp_operation operation;
	uint32_t queue_pair; /* the sender's; 0 if it has none */
};

/* Each returns the header's length; decoding gives 0 for a packet that is to be dropped. */

size_t udp_header_length(bool v4);
size_t udp_header_encode(uint8_t *packet, bool v4, struct udp_header header,
			 const struct address *source);
size_t udp_header_decode(const uint8_t *packet, size_t size, bool v4, struct udp_header *header);

size_t ud_header_encode(uint8_t *packet, const struct address *source);
size_t ud_header_decode(const uint8_t *packet, size_t size, struct address *source);
