/* Turns what processes have recorded into the packets that TCP would have shown, in a pcap file. */
#pragma once

#include <stdio.h>

#include "core/capture_format.h"

struct pcap {
	FILE *file;
	void *flows; /* for tsearch() */
	uint64_t connections, packets, bytes, gaps;
};

void pcap_begin(struct pcap *pcap, FILE *file);

/* Any contents are safe. */
void pcap_add(struct pcap *pcap, const struct capture_label *label, const char *bytes);

/* Shows a gap if an open connection has got further than its last cells. */
void pcap_catch_up(struct pcap *pcap, const struct table_slot *slot);

/* The file stays open. */
void pcap_release(struct pcap *pcap);
