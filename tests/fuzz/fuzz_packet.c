/* Any bytes as a packet's headers. What lies past them must not change the result. */
#include <string.h>

#include "peer/packet.h"
#include "script.h"

#define IPV4_AND_TCP_BYTES 40

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	uint8_t *exact = malloc(size + !size), *padded = malloc(size + PACKET_HEADER_BYTES);
	struct packet packet, again;

	REQUIRE(exact && padded);
	memcpy(exact, data, size);
	memset(padded, 0xff, size + PACKET_HEADER_BYTES);
	memcpy(padded, data, size);
	bool is_tcp = packet_parse(&packet, exact, size);
	REQUIRE(packet_parse(&again, padded, size) == is_tcp);
	if (is_tcp) {
		REQUIRE(size >= IPV4_AND_TCP_BYTES);
		REQUIRE(packet.label < (packet.is_v4 ? 1U << 16 : 1U << 20));
		REQUIRE(again.sequence == packet.sequence && again.timestamp == packet.timestamp);
	}
	free(exact);
	free(padded);
	return 0;
}
