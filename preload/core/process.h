/* The preload's state in this process. */
#pragma once

#include "core/rules/rules.h"

/* Call it once, before there are threads. */
void process_load_rules(void);

/*
 * NULL while no new socket is to be followed: before start-up, after an error, under a seccomp
 * filter that forbids it, or once released. Call it only for a socket that the rules may concern.
 */
const struct rules *process_rules(void);

/* Whether this socket() is to give a datagram rsocket. */
bool process_routes_datagrams(int domain, int protocol);

/* After this, nothing new is followed. */
void process_mark_released(void);
bool process_is_released(void);
