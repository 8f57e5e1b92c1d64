#include "transport/verbs/wire.h"

#include <byteswap.h>
#include <endian.h>
#include <errno.h>
#include <string.h>

#define VERSION 1
#define FLAG_BIG_ENDIAN 0x01
#define FLAG_MAPPINGS 0x02
#define EXTENSION_OURS 0x01
#define EXTENSION_RECOVERABLE 0x02
#define EXTENSION_READABLE 0x04
#define MAPPINGS_SCALED 0x80
#define MAPPINGS_SCALE 256

/* Big-endian throughout. */
struct hello_layout {
	uint8_t version, flags;
	uint16_t credits;
	uint8_t extensions; /* the first of three bytes that version 1 reserves and ignores */
	uint8_t mtu, reserved;
	uint8_t mappings;
	struct wire_buffer slots, first;
};

_Static_assert(sizeof(struct hello_layout) == WIRE_HELLO_BYTES, "the hello has no padding");

struct wire_buffer wire_swap_buffer(struct wire_buffer buffer)
{
	return (struct wire_buffer){bswap_64(buffer.address), bswap_32(buffer.key),
				    bswap_32(buffer.length)};
}

static struct wire_buffer swap_big_endian(struct wire_buffer buffer)
{
	return WIRE_HOST_IS_BIG_ENDIAN ? buffer : wire_swap_buffer(buffer);
}

/* 128 is written literally and so looks scaled, by nothing. */
static uint8_t encode_mappings(uint32_t entries)
{
	if (entries < MAPPINGS_SCALE)
		return (uint8_t)size_min(entries, MAPPINGS_SCALED);
	return (uint8_t)(MAPPINGS_SCALED | size_min(entries, WIRE_MAPPING_LIMIT) / MAPPINGS_SCALE);
}

static uint32_t decode_mappings(uint8_t byte)
{
	return byte <= MAPPINGS_SCALED ? byte : (uint32_t)(byte - MAPPINGS_SCALED) * MAPPINGS_SCALE;
}

uint32_t wire_round_mappings(uint32_t entries)
{
	return decode_mappings(encode_mappings(entries));
}

void wire_encode_hello(uint8_t bytes[WIRE_HELLO_BYTES], const struct wire_hello *hello)
{
	struct hello_layout layout = {
		.version = VERSION,
		.flags = FLAG_MAPPINGS | (hello->big_endian ? FLAG_BIG_ENDIAN : 0),
		.credits = htobe16(hello->credits),
		.extensions = (hello->ours ? EXTENSION_OURS : 0) |
			      (hello->recoverable ? EXTENSION_RECOVERABLE : 0) |
			      (hello->readable ? EXTENSION_READABLE : 0),
		.mtu = hello->mtu,
		.mappings = encode_mappings(hello->mappings),
		.slots = swap_big_endian(hello->slots),
		.first = swap_big_endian(hello->first),
	};

	memcpy(bytes, &layout, sizeof(layout));
}

int wire_decode_hello(struct wire_hello *hello, const void *bytes, size_t size)
{
	struct hello_layout layout;

	if (size < sizeof(layout))
		return -EPROTO;
	memcpy(&layout, bytes, sizeof(layout));
	if (layout.version != VERSION)
		return -ENOTSUP;
	*hello = (struct wire_hello){
		.big_endian = layout.flags & FLAG_BIG_ENDIAN,
		.ours = layout.extensions & EXTENSION_OURS,
		.recoverable = layout.extensions & EXTENSION_RECOVERABLE,
		.readable = layout.extensions & EXTENSION_READABLE,
		.mtu = layout.mtu,
		.credits = be16toh(layout.credits),
		.mappings = layout.flags & FLAG_MAPPINGS ? decode_mappings(layout.mappings) : 0,
		.slots = swap_big_endian(layout.slots),
		.first = swap_big_endian(layout.first),
	};
	return hello->credits && hello->slots.length && hello->first.length ? 0 : -EPROTO;
}
