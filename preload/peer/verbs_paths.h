/*
 * The ways in which two hosts' devices may reach each other. A lane need not run between the
 * addresses of its TCP connection: when that port fails, another may do. Service thread only.
 */
#pragma once

#include "peer/pairing.h"
#include "peer/verbs_hosts.h"

#define PATH_LIMIT 8

struct verbs_paths {
	struct verbs_path {
		struct address from, to; /* `to` has the offer's port */
	} all[PATH_LIMIT];
	size_t count;
};

/* REASON_NONE if the peer is on the local address's subnet, or the rule allows another. */
enum reason verbs_check_subnet(const struct pairing *pairing);

/* This host's addresses that have a device, or have had one, but for the connection's own. */
void verbs_other_addresses(const struct pairing *pairing, struct addresses *others);

/* The paths for a claim. The first joins the connection's own addresses. */
void verbs_list_paths(const struct pairing *pairing, const struct verbs_host *host,
		      struct verbs_paths *list);
