/* The preload's state in this process. */
#pragma once

#include "core/rules/rules.h"

/* Keeps what the rules will be read from, since a program may overwrite its environment. */
void process_note_settings(void);

/*
 * Reads the rules, the keys and the host's switch in silence, unless that is done. The first TCP
 * socket does it too; this is for a program that is about to lose sight of them. Keeps errno.
 */
void process_read_settings(void);

/*
 * False once released, or under a seccomp filter that forbids our calls. The first call may take a
 * while, so ask only about a descriptor that would be followed.
 */
bool process_may_follow(void);

/*
 * NULL if a socket may not be followed. Ask only about a TCP socket, since the first call reads the
 * rules. With an error they match nothing, until a reload. Rules are never freed.
 */
const struct rules *process_rules(void);

/* The same whether or not sockets are followed, and NULL until they have been read. */
const struct rules *process_rules_in_force(void);

/* Takes up `rspreload off`, `on` and `reload`. True if connections have to be fitted to a change.
 */
bool process_obey_order(void);

/* Whether this socket() is to give a datagram rsocket. */
bool process_routes_datagrams(int domain, int protocol);

/* Whether a new connection may follow a `direct` rule. */
bool process_allows_direct(void);

/* From now on, none may. Call it before there are threads. */
void process_forgo_direct(void);

/* Whether `rspreload off` keeps every connection on TCP. */
bool process_is_off(void);

/* After this, nothing new is followed. */
void process_mark_released(void);
bool process_is_released(void);
