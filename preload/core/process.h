/* The preload's state in this process. */
#pragma once

#include "core/rules/rules.h"

/* Call it once, before there are threads. Rules with an error match nothing, until a reload. */
void process_load_rules(void);

/*
 * False once released, or under a seccomp filter that forbids our calls. The first call may take a
 * while, so ask only about a descriptor that would be followed.
 */
bool process_may_follow(void);

/* NULL before start-up, and if a socket may not be followed. Rules are never freed. */
const struct rules *process_rules(void);

/* The same whether or not sockets are followed. */
const struct rules *process_rules_in_force(void);

/* Takes over `rules`, on our thread; or with NULL keeps the old. `stamp` names the reload. */
void process_replace_rules(struct rules *rules, uint32_t stamp);

/* Whether this socket() is to give a datagram rsocket. */
bool process_routes_datagrams(int domain, int protocol);

/* Whether a new connection may follow a `direct` rule. */
bool process_allows_direct(void);

/* Whether `rspreload off` keeps every connection on TCP. Setting returns whether that changed. */
bool process_is_off(void);
bool process_set_off(bool off);

/* After this, nothing new is followed. */
void process_mark_released(void);
bool process_is_released(void);
