#include "peer/packet.h"

#include <net/ethernet.h>
#include <netinet/ip.h>
#include <netinet/ip6.h>
#include <netinet/tcp.h>
#include <string.h>

#define WORD_BYTES 4
#define FLOW_LABEL_MASK 0xfffff
#define EXTENSION_UNIT_BYTES 8

struct cursor {
	const uint8_t *bytes;
	size_t left;
};

static bool peek(const struct cursor *cursor, void *to, size_t size)
{
	if (size > cursor->left)
		return false;
	memcpy(to, cursor->bytes, size);
	return true;
}

static bool skip(struct cursor *cursor, size_t size)
{
	if (size > cursor->left)
		return false;
	*cursor = (struct cursor){cursor->bytes + size, cursor->left - size};
	return true;
}

static bool read_ipv4(struct packet *packet, struct cursor *cursor)
{
	struct iphdr header;

	if (!peek(cursor, &header, sizeof(header)) || header.version != IPVERSION)
		return false;
	size_t size = (size_t)header.ihl * WORD_BYTES;
	*packet = (struct packet){.is_v4 = true,
				  .destination.s6_addr32 = {0, 0, htonl(0xffff), header.daddr},
				  .label = ntohs(header.id)};
	return header.protocol == IPPROTO_TCP && size >= sizeof(header) && skip(cursor, size);
}

static bool read_ipv6(struct packet *packet, struct cursor *cursor)
{
	struct ip6_hdr header;
	struct ip6_ext extension;

	if (!peek(cursor, &header, sizeof(header)) || header.ip6_vfc >> 4 != 6)
		return false;
	skip(cursor, sizeof(header));
	*packet = (struct packet){.destination = header.ip6_dst,
				  .label = ntohl(header.ip6_flow) & FLOW_LABEL_MASK};
	uint8_t next = header.ip6_nxt;
	while ((next == IPPROTO_HOPOPTS || next == IPPROTO_ROUTING || next == IPPROTO_DSTOPTS) &&
	       peek(cursor, &extension, sizeof(extension)) &&
	       skip(cursor, ((size_t)extension.ip6e_len + 1) * EXTENSION_UNIT_BYTES))
		next = extension.ip6e_nxt;
	return next == IPPROTO_TCP;
}

static uint32_t find_timestamp(struct cursor options)
{
	uint8_t option[2 + sizeof(uint32_t)]; /* kind, length, value */
	uint32_t value;

	while (peek(&options, option, sizeof(option)) && option[0] != TCPOPT_EOL) {
		size_t size = option[0] == TCPOPT_NOP ? 1 : option[1];

		memcpy(&value, option + 2, sizeof(value));
		if (option[0] == TCPOPT_TIMESTAMP && size == TCPOLEN_TIMESTAMP)
			return ntohl(value);
		if (!size || !skip(&options, size))
			break;
	}
	return 0;
}

static bool read_tcp(struct packet *packet, const struct cursor *cursor)
{
	struct tcphdr header;

	if (!peek(cursor, &header, sizeof(header)))
		return false;
	struct cursor options = {cursor->bytes, (size_t)header.doff * WORD_BYTES};
	if (options.left > cursor->left || !skip(&options, sizeof(header)))
		return false;
	packet->is_syn = header.syn;
	packet->sequence = ntohl(header.seq);
	packet->timestamp = find_timestamp(options);
	return true;
}

static bool read_ip_and_tcp(struct packet *packet, struct cursor cursor)
{
	struct cursor again = cursor;

	return (read_ipv4(packet, &cursor) && read_tcp(packet, &cursor)) ||
	       (read_ipv6(packet, &again) && read_tcp(packet, &again));
}

bool packet_parse(struct packet *packet, const uint8_t *bytes, size_t size)
{
	struct cursor whole = {bytes, size}, framed = whole;
	struct ether_header link;

	if (peek(&framed, &link, sizeof(link)) && skip(&framed, sizeof(link)) &&
	    (ntohs(link.ether_type) == ETHERTYPE_IP || ntohs(link.ether_type) == ETHERTYPE_IPV6) &&
	    read_ip_and_tcp(packet, framed))
		return true;
	return read_ip_and_tcp(packet, whole);
}
