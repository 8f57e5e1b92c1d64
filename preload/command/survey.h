/* What `rspreload survey` has found. */
#pragma once

#include "command/survey_programs.h"
#include "command/survey_watch.h"
#include "core/rules/reader.h"

/* In the order of the report. */
enum outlook {
	OUTLOOK_GAIN,
	OUTLOOK_LITTLE,
	OUTLOOK_PRELOADED,
	OUTLOOK_BARRED,
	OUTLOOK_CLIENTS_BARRED,
	OUTLOOK_TCP_RULE,
	OUTLOOK_ELSEWHERE,
	OUTLOOK_SHORT,
	OUTLOOK_NOT_BUSY,
	OUTLOOK_IDLE,
	OUTLOOK_COUNT,
};

/* A service's connections with the peers in one place. */
struct share {
	struct load load;
	uint64_t connections, closed;
	uint64_t sightings; /* of an open connection, over all samples */
	uint64_t gain;	    /* what lanes would have saved during the watch, in nanoseconds */
	struct address local, peer; /* of one connection, for the rules */
};

/* A port that is served on this host, or one of another host's that is used from here. */
struct service {
	const struct netns *netns;
	enum rule_role role;
	struct address address;
	const struct listener *listener;
	struct service *merged_into; /* the same program's other listener on this port */
	bool is_seen_from_server;    /* its connections are counted under their server too */

	struct share shares[PLACE_COUNT], all;
	uint32_t busiest_inode, user;
	uint64_t busiest_bytes;
	bool knows_user;
	const struct program *program; /* or NULL */
	const struct program **clients;
	size_t client_count;
	uint64_t barred_gain; /* of connections whose clients can have no lane */

	enum outlook outlook;
	uint64_t gain; /* what is left once places and obstacles are considered */
	char *rule;    /* the one that matches today, as FILE:LINE: TEXT; or NULL */
	bool needs_rule;
};

struct survey {
	struct watch watch;
	struct networks networks;
	struct programs programs;
	void *index; /* a tsearch() tree of the services, which owns them */
	struct service **services;
	size_t count;
	struct open_end *ends; /* of the connections that are open and had traffic */
	size_t end_count;
};

void survey_print_text(const struct survey *survey);
void survey_print_json(const struct survey *survey);
