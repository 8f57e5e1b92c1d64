/*
 * Watches TCP traffic through sock_diag, which needs no rights. A dump at the start and one at the
 * end give what open connections carried. The kernel's notice of each destroyed socket gives the
 * rest, however short they were. Dumps in between count the connections that are open.
 */
#pragma once

#include "command/survey_network.h"

/* The kernel counts segments, so requests and calls are estimates. */
struct load {
	uint64_t bytes; /* both ways */
	uint64_t requests, calls;
};

struct listener {
	const struct netns *netns;
	struct address address;
	uint32_t inode, user;
};

enum sighting {
	SEEN_IN_PASSING, /* open at one of the samples; it has no load */
	SEEN_OPEN,	 /* at the end */
	SEEN_CLOSING,	 /* older than the watch */
	SEEN_WHOLE,	 /* from its start to its end */
};

struct connection {
	enum sighting sighting;
	const struct netns *netns;
	const struct listener *listener; /* NULL if this end connected */
	struct address local, peer;
	uint32_t inode, user; /* while it is open */
	struct load load;     /* since the watch began */
	uint64_t pause;	      /* since its last data */
};

struct watch {
	/* The caller zeroes it and fills in this group. All but the first two may be NULL. */
	struct networks *networks;
	void (*see)(struct watch *watch, const struct connection *connection);
	void (*see_listener)(struct watch *watch, const struct listener *listener);
	/* Called some ten times a second. False ends the watch. */
	bool (*goes_on)(struct watch *watch, uint64_t left);

	uint64_t elapsed;
	unsigned samples;
	uint64_t missed_closings;
	bool misses_all_closings;

	void *listeners;	    /* a tsearch() tree */
	struct baseline *baselines; /* sorted by cookie */
	size_t baseline_count;
};

/* A namespace whose sockets cannot be listed gets its `error`. */
void watch_traffic(struct watch *watch, uint64_t duration);
void watch_release(struct watch *watch);

void load_add(struct load *sum, struct load more);

/* An order for sorting: by host, and then by port. */
int compare_addresses(const struct address *a, const struct address *b);
