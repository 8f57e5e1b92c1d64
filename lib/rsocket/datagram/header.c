#include "rsocket/datagram/header.h"

#include <string.h>

#define UDP_TAG 0x55555555
#define QUEUE_PAIR_MASK 0xffffff

struct udp_layout {
	uint32_t tag;
	uint8_t version, operation, length, reserved;
	uint32_t queue_pair;
	struct in6_addr host; /* for IPv4, only its first four bytes are there */
};

struct ud_layout {
	uint8_t version, length;
	uint16_t port;
	uint32_t v4_or_flow;
	struct in6_addr v6;
};

static uint8_t ip_version(bool v4)
{
	return v4 ? 4 : 6;
}

size_t udp_header_length(bool v4)
{
	return v4 ? offsetof(struct udp_layout, host) + sizeof(uint32_t)
		  : sizeof(struct udp_layout);
}

size_t udp_header_encode(uint8_t *packet, bool v4, struct udp_header header,
			 const struct address *source)
{
	struct udp_layout layout = {UDP_TAG, ip_version(v4), header.operation,
				    udp_header_length(v4), .queue_pair = htonl(header.queue_pair)};

	address_to_host(source, &layout.host);
	memcpy(packet, &layout, layout.length);
	return layout.length;
}

size_t udp_header_decode(const uint8_t *packet, size_t size, bool v4, struct udp_header *header)
{
	size_t length = udp_header_length(v4);
	struct udp_layout layout;

	if (size < length)
		return 0;
	memcpy(&layout, packet, length);
	if (layout.tag != UDP_TAG || layout.version != ip_version(v4) || layout.length != length ||
	    (layout.operation != UDP_DATA && layout.operation != UDP_REPLY))
		return 0;
	*header = (struct udp_header){layout.operation, ntohl(layout.queue_pair) & QUEUE_PAIR_MASK};
	return length;
}

static size_t ud_header_length(bool v4)
{
	return v4 ? offsetof(struct ud_layout, v6) : sizeof(struct ud_layout);
}

size_t ud_header_encode(uint8_t *packet, const struct address *source)
{
	bool v4 = address_is_v4(source);
	struct ud_layout layout = {ip_version(v4), ud_header_length(v4),
				   .port = htons(source->port)};

	address_to_host(source, v4 ? (void *)&layout.v4_or_flow : &layout.v6);
	memcpy(packet, &layout, layout.length);
	return layout.length;
}

size_t ud_header_decode(const uint8_t *packet, size_t size, struct address *source)
{
	bool v4 = size && packet[0] == ip_version(true);
	size_t length = ud_header_length(v4);
	struct ud_layout layout = {0};

	if (size < length)
		return 0;
	memcpy(&layout, packet, length);
	if (layout.version != ip_version(v4) || layout.length != length)
		return 0;
	*source = address_from_host(v4 ? (void *)&layout.v4_or_flow : &layout.v6, v4);
	source->port = ntohs(layout.port);
	return length;
}
