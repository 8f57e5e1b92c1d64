/*
 * What the ends of a verbs lane say to each other (docs/protocols/verbs.md): version 1 of the
 * rsockets wire, and the extension for recoverable lanes. Pure functions, which take any input.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "transport/lane.h"

#define WIRE_HELLO_BYTES 40
/* On AF_IB, a request's private data starts with room for the IP connection manager's header. */
#define WIRE_IP_HEADER_BYTES 36
#define WIRE_GREETING_BYTES 32
#define WIRE_MAPPING_LIMIT (127 * 256)
#define WIRE_HOST_IS_BIG_ENDIAN (__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__)

/* A slot. In a table, these two are in the byte order of the table's owner. */
struct wire_buffer {
	uint64_t address;
	uint32_t key, length;
};

struct wire_mapping {
	uint64_t offset;
	struct wire_buffer buffer;
};

/* On a recoverable lane this follows the slots, in place of mappings. */
struct wire_mailbox {
	uint64_t notes[LANE_NOTE_COUNT]; /* little-endian, like the next */
	uint64_t consumed;		 /* written with no message, so it needs no receive */
	uint8_t greeting[WIRE_GREETING_BYTES];
};

/* The private data of a request or a reply. */
struct wire_hello {
	bool big_endian;
	bool ours; /* returns the credits of mappings, and takes data across adjacent buffers */
	bool recoverable;
	bool readable; /* a plain lane answers RDMA reads, as a recoverable one always does */
	uint8_t mtu; /* enum ibv_mtu: the most that a request allows, or what a reply chose; or 0 */
	uint16_t credits;
	uint32_t mappings;
	struct wire_buffer slots; /* `length` counts them */
	struct wire_buffer first;
};

void wire_encode_hello(uint8_t bytes[WIRE_HELLO_BYTES], const struct wire_hello *hello);
/* 0, -ENOTSUP for another version, or -EPROTO. */
int wire_decode_hello(struct wire_hello *hello, const void *bytes, size_t size);

/* The largest table of at most `entries` mappings that a hello can describe. */
uint32_t wire_round_mappings(uint32_t entries);

struct wire_buffer wire_swap_buffer(struct wire_buffer buffer);

/* A message is a type in the top three bits, and a value. No message is 0. */
#define WIRE_VALUE_BITS 29
#define WIRE_VALUE_MASK ((UINT32_C(1) << WIRE_VALUE_BITS) - 1)

enum wire_type {
	WIRE_TYPE_DATA = 0,
	WIRE_TYPE_DATA_AND_CREDIT = 1, /* recoverable */
	WIRE_TYPE_SIGNAL = 2,	       /* recoverable */
	WIRE_TYPE_CREDIT = 4,
	WIRE_TYPE_GRANT = 5, /* recoverable */
	WIRE_TYPE_MAPPING = 6,
	WIRE_TYPE_CONTROL = 7,
};

/* WIRE_TYPE_DATA_AND_CREDIT has the low bits of the send limit above the byte count. */
#define WIRE_SHORT_COUNT_BITS 17
#define WIRE_SHORT_COUNT_MASK ((UINT32_C(1) << WIRE_SHORT_COUNT_BITS) - 1)
#define WIRE_SHORT_LIMIT_MASK 0xfffU

/* WIRE_TYPE_SIGNAL has one of these above an argument. */
#define WIRE_ARGUMENT_BITS 8
enum wire_signal {
	WIRE_SIGNAL_NOTE,
	WIRE_SIGNAL_GROW, /* to 2 to the power of the argument, in bytes */
	WIRE_SIGNAL_CRAMPED,
	WIRE_SIGNAL_GREETING,
};

enum wire_control {
	WIRE_CONTROL_DISCONNECT = 0,
	WIRE_CONTROL_SHUTDOWN = 2,
};

static inline uint32_t wire_encode(enum wire_type type, uint32_t value)
{
	return (uint32_t)type << WIRE_VALUE_BITS | (value & WIRE_VALUE_MASK);
}

static inline uint32_t wire_encode_data_and_credit(uint32_t count, uint16_t limit)
{
	return wire_encode(WIRE_TYPE_DATA_AND_CREDIT,
			   (uint32_t)limit << WIRE_SHORT_COUNT_BITS | count);
}

static inline uint32_t wire_encode_signal(enum wire_signal signal, uint8_t argument)
{
	return wire_encode(WIRE_TYPE_SIGNAL, (uint32_t)signal << WIRE_ARGUMENT_BITS | argument);
}

static inline uint32_t wire_encode_note(enum lane_note note)
{
	if (note == LANE_NOTE_END)
		return wire_encode(WIRE_TYPE_CONTROL, WIRE_CONTROL_SHUTDOWN);
	if (note == LANE_NOTE_CLOSED)
		return wire_encode(WIRE_TYPE_CONTROL, WIRE_CONTROL_DISCONNECT);
	return wire_encode_signal(WIRE_SIGNAL_NOTE, (uint8_t)note);
}
