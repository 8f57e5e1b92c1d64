/*
 * Watches TCP traffic, and adds it up by service. A dump at the start and one at the end give what
 * open connections carried. The kernel's notice of each destroyed socket gives the rest, however
 * short they were. Dumps in between count the connections that are open.
 */
#pragma once

#include "base/list.h"
#include "command/networks.h"

/* Of some connections. The kernel counts segments, so requests and calls are estimates. */
struct load {
	uint64_t bytes; /* both ways */
	uint64_t requests, calls;
	uint64_t connections, closed;
	uint64_t sightings; /* of an open connection, over all samples */
	uint64_t gain;	    /* what lanes would have saved during the watch, in nanoseconds */
	struct address local, peer; /* of one connection, for the rules */
};

void load_add(struct load *sum, const struct load *more);

/* A port that is served on this host, or one of another host's that is used from here. */
struct service {
	const struct netns *netns;
	enum rule_role role;
	struct address address;
	struct link link;
	size_t number; /* its place on the list */
	struct load loads[PLACE_COUNT], all;
	uint32_t listener_inode, busiest_inode, user;
	uint64_t busiest_bytes;
	bool knows_user;
};

/* One end of a connection that is still open, and has had traffic. */
struct open_end {
	struct address client;
	const struct netns *loopback_of; /* NULL unless each namespace has that address */
	const struct service *service;
	uint32_t inode;
	uint64_t gain;
};

struct watch {
	/* The caller fills in this group, and zeroes the rest. */
	struct networks networks;
	bool shows_progress;

	struct list services;
	struct index index; /* owns the services, so the caller clears it */
	ARRAY_OF(struct open_end) ends;
	uint64_t elapsed, missed_closings;
	unsigned samples;
	bool misses_all_closings;
};

/* An `interruption` ends it. A namespace whose sockets cannot be listed gets its `error`. */
void watch_traffic(struct watch *watch, uint64_t duration);
