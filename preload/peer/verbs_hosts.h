/*
 * What pairing over verbs has learnt about other hosts. Only the service thread touches it, and it
 * holds in a forked child too.
 */
#pragma once

#include "core/status/reason.h"
#include "peer/verbs_proof.h"

struct verbs_host {
	struct address address;
	uint64_t last_use;

	bool has_paired;
	/* Its other addresses that have a device, as its proved replies named them. */
	struct addresses others;
	unsigned turn; /* which of the paths to it is tried first */

	/* Attempts in a row that met only silence, or only rejections that were not ours. */
	unsigned silences, rejections;
	/* Until then it gets no claim. */
	uint64_t shunned_until;
	enum reason shunned_for;

	/* Until then, larger packets are taken to be dropped on the way. */
	uint64_t mtu_until;
	enum ibv_mtu mtu;
	enum ibv_mtu dropped_mtu; /* of the last trial that failed, until as large a one passes */
};

/* Its record, which is new if need be. Keep it no longer than the present job. */
struct verbs_host *verbs_host(const struct address *address);

/* REASON_NONE if it may get a claim now. */
enum reason verbs_host_refusal(const struct verbs_host *host);
/* Whether it seems to have a device and no rspreload, and so is worth only one claim. */
bool verbs_host_seems_plain(const struct verbs_host *host);
/* The largest MTU to use, or 0. */
enum ibv_mtu verbs_host_mtu(const struct verbs_host *host);

/* How an attempt ended. */
void verbs_host_paired(struct verbs_host *host, const struct addresses *others);
void verbs_host_was_silent(struct verbs_host *host);
void verbs_host_only_rejected(struct verbs_host *host);
void verbs_host_dropped(struct verbs_host *host, enum ibv_mtu mtu);
void verbs_host_carried(struct verbs_host *host, enum ibv_mtu mtu);

/* Puts an address first in the list. The last makes way if there is no room. */
void addresses_add(struct addresses *list, const struct in6_addr *host);
