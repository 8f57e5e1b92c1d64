/* Turns what processes have recorded into the packets that TCP would have shown, in a pcap file. */
#pragma once

#include "command/command.h"
#include "core/capture_format.h"

extern struct pcap {
	FILE *file;
	uint64_t connections, packets, bytes, gaps;
} pcap;

void pcap_begin(FILE *file);

/* Any contents are safe. */
void pcap_add(const struct capture_label *label, const char *bytes);

/* Shows a gap if an open connection has got further than its last cells. */
void pcap_catch_up(const struct table_slot *slot);
