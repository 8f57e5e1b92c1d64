/* The rules that choose a connection's route. They do not change once loaded. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/address.h"

#define RULE_UNSET UINT64_MAX
#define KEY_BYTES 32

enum rule_action {
	RULE_TCP,
	RULE_AUTO,
	RULE_DIRECT,
};

enum rule_role {
	ROLE_LISTEN = 1,
	ROLE_CONNECT = 2,
	ROLE_ANY = ROLE_LISTEN | ROLE_CONNECT,
};

enum rule_via {
	VIA_ANY,
	VIA_VERBS,
	VIA_SHM,
};

/* How a direct connection begins. */
enum rule_handshake {
	HANDSHAKE_USUAL,
	HANDSHAKE_FORK, /* on TCP, as upstream's preload does under RDMAV_FORK_SAFE */
	HANDSHAKE_MPA,	/* as an rsocket even on iWARP, whose ports are TCP's own */
};

enum key_kind {
	KEY_MISSING, /* shared memory only */
	KEY_NONE,    /* the fabric is trusted; `key` is all zeros */
	KEY_SECRET,
};

/* What a matching rule decides. Numbers are RULE_UNSET where the rule is silent. */
struct route {
	enum rule_action action;
	enum rule_via via;
	bool names_peers; /* the rule names the peer's network, so it may be off our subnet */
	bool cleartext;	  /* verbs may carry what IPsec or a tunnel would have encrypted */
	enum rule_handshake handshake;
	bool names_class;
	uint8_t traffic_class;
	bool names_key; /* the rule says key=FILE */
	enum key_kind key_kind;
	uint8_t key[KEY_BYTES];
	uint64_t after, buffer; /* bytes */
	uint64_t spin, timeout; /* nanoseconds */
};

/* The calls below take NULL for no rules. */
struct rules;

/*
 * The first matching rule's route, or NULL. `service` is the accepted connection's local address or
 * the destination; `peer` is the other end, so for ROLE_CONNECT the destination again. A NULL
 * `peer` asks about a listener: `peer=` is then ignored, and a wildcard `service` matches any
 * address. Allocates nothing and makes no system call.
 */
const struct route *rules_match(const struct rules *rules, enum rule_role role,
				const struct address *service, const struct address *peer);

/* Whether any rule for this program has the action. */
bool rules_use(const struct rules *rules, enum rule_action action);

/* Whether upstream's preload_config is in force and sends this socket() to datagram rsockets. */
bool rules_want_datagram(const struct rules *rules, int domain, int protocol);
